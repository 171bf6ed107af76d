"""A fit that minimises Σ w loss(eta) + penalty(coef), where eta = features(x)·coef + intercept."""

from typing import NamedTuple, Protocol

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime.linalg import eps_of, matmul


class HeldOut(NamedTuple):
    """For each row, what the fit without it gives there."""

    predictor: Float[Array, "n *targets"]
    """The prediction, before any link."""
    doubtful: Bool[Array, " n"]
    """Where the full fit does not tell, so that only a refit can."""
    std: Float[Array, " n"] | None = None
    """The standard deviation of the row's target, for a model that has one."""
    off_active_set: Bool[Array, " n"] | None = None
    """Where coefficients met their limits. Others may then leave theirs, which no step sees."""


def is_lost(room: Array) -> Bool[Array, "..."]:
    """Whether `room`, which is 1 - leverage, has too few digits left to divide by."""
    return ~(room > eps_of(room) ** 0.5)


class Features(Protocol):
    """A pytree that maps each row to k features."""

    def __call__(self, X: Float[Array, "n d"], /) -> Float[Array, "n k"]: ...


class Columns(eqx.Module):
    """The features that are some columns of X, or with no `index`, all of them."""

    index: Int[Array, " k"] | None = None

    def __call__(self, X: Array) -> Array:
        return X if self.index is None else X[:, self.index]


class Derivatives(NamedTuple):
    """Of each row's loss in its eta, times its weight. Several targets share one curvature."""

    slope: Float[Array, "n *targets"]
    curvature: Float[Array, " n"]


class CurvedLoss(Protocol):
    """A pytree that gives the derivatives at any eta. They are NaN where the loss is infinite."""

    def __call__(self, eta: Float[Array, " n"], /) -> Derivatives: ...


class Limits(NamedTuple):
    """The interval around each coefficient in which the penalty is smooth."""

    low: Float[Array, " k"]
    high: Float[Array, " k"]


class Problem(eqx.Module):
    """The fit, and its objective to second order."""

    features: Features
    X: Float[Array, "n d"]
    w: Float[Array, " n"]
    eta: Float[Array, "n *targets"]
    derivatives: Derivatives
    coef: Float[Array, "k *targets"]
    active: Bool[Array, " k"]
    """The coefficients that can move."""
    stiffness: Float[Array, " k"] | Float[Array, "k k"]
    """The penalty's Hessian, or its diagonal."""
    fit_intercept: bool = eqx.field(static=True)
    averaged: bool = eqx.field(static=True, default=False)
    """Whether the penalty is proportional to Σw, and so weakens when a row leaves."""
    quadratic: bool = eqx.field(static=True, default=False)
    """Whether the penalty is the quadratic form of `stiffness`, so that its slope is known."""
    limits: Limits | None = None
    """For a penalty with kinks or bounds, on one target."""
    loss: CurvedLoss | None = None
    """For a loss whose curvature changes smoothly, on one target."""

    def stiffness_times(self, V: Float[Array, "k+1 m"]) -> Float[Array, "k+1 m"]:
        """The penalty's Hessian times V, in which the intercept comes first."""
        V = V[1:] * self.active[:, None]
        full = self.stiffness.ndim == 2
        product = matmul(self.stiffness, V) if full else self.stiffness[:, None] * V
        return jnp.pad(jnp.where(self.active[:, None], product, 0), ((1, 0), (0, 0)))

    def design(self, X: Float[Array, "m d"], centre: Float[Array, " k"]) -> Float[Array, "m k+1"]:
        """The constant and the centred features of some rows, with 0 for what cannot move."""
        columns = jnp.where(self.active[None], self.features(X) - centre[None], 0)
        return jnp.pad(columns, ((0, 0), (1, 0)), constant_values=int(self.fit_intercept))


class Inverse(NamedTuple):
    """The inverse of the objective's Hessian, and two moves that do not depend on the row."""

    centre: Float[Array, " k"]
    """What `Problem.design` takes from the features."""
    root: Float[Array, "k+1 k+1"]
    """The inverse is rootᵀ root."""
    jitter: Float[Array, ""]
    """What was added to the Hessian, as a share of its diagonal."""
    polish: Float[Array, "k+1 targets"]
    """The Newton step that removes the solver's own error."""
    drift: Float[Array, "k+1 targets"]
    """The move for each unit of weight by which an averaged penalty weakens."""

    def is_lost(self, room: Array) -> Bool[Array, "..."]:
        """`is_lost`, or whether the room may be only the jitter's doing."""
        return is_lost(room) | (room < 30 * self.jitter)
