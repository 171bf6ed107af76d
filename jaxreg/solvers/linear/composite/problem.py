"""The inputs of a linear model with any loss and penalty, and the loss of given residuals."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo
from jaxreg.design import Matrix, centred_product, centred_sums
from jaxreg.losses import Huber, Loss
from jaxreg.penalties import Penalty
from jaxreg.runtime.linalg import eps_of, per_row, safe_divide, safe_sqrt

T = TypeVar("T")
Rows = Float[Array, "n *targets"]
Coef = Float[Array, "d *targets"]
PerTarget = Float[Array, "*targets"]


class Problem(eqx.Module):
    """The data, the two parts of the objective, and when to stop."""

    X: Matrix
    y: Rows
    w: Float[Array, " n"]
    loss: Loss
    penalty: Penalty
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]
    fit_intercept: bool = eqx.field(static=True)
    fit_scale: bool = eqx.field(static=True)
    start: tuple[Coef, PerTarget] | None = None
    """For a smooth loss, the coefficients and the intercept of an earlier fit to go on from."""


class Result(NamedTuple):
    coef: Coef
    intercept: PerTarget
    scale: PerTarget | None
    info: FitInfo


def each_target(function: Callable[..., T], *arrays: Array) -> T:
    """A function of vectors, applied to each column if the first array has columns."""
    return (function if arrays[0].ndim == 1 else jax.vmap(function, -1, -1))(*arrays)


def place_of_target(
    level: PerTarget, spread: PerTarget, fit_intercept: bool
) -> tuple[PerTarget, PerTarget]:
    """The origin from which a target is measured, and a positive unit for it."""
    if not fit_intercept:
        level, spread = jnp.zeros_like(level), jnp.hypot(level, spread)
    return level, jnp.where(spread > 0, spread, jnp.where(level == 0, 1, jnp.abs(level)))


def slope_of(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of a function that acts on each entry alone."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


class Centred(NamedTuple):
    """A = X - centre, which is never stored."""

    X: Matrix
    centre: Float[Array, " d"]
    late: Bool[Array, ""] | None = None
    """As for `design.centred_product`."""

    def times(self, coef: Coef) -> Rows:
        return each_target(lambda v: centred_product(self.X, self.centre, v, self.late), coef)

    def transposed_times(self, rows: Rows) -> Coef:
        return each_target(lambda u: centred_sums(self.X, self.centre, u, self.late), rows)


class Misfit(eqx.Module):
    """The weighted mean of loss(r) or, with a concomitant scale σ, of σ (1/2 + loss(r / σ)).

    The second is convex in r and σ together. σ is always at its minimum for the residuals.
    """

    loss: Loss
    share: Float[Array, " n"]
    """The weights, which sum to 1."""
    least_scale: PerTarget | None
    """None if there is no scale, which is then 1."""

    def weighted(self, values: Rows) -> Rows:
        return per_row(self.share, values) * values

    def mean(self, values: Rows) -> PerTarget:
        return jnp.sum(self.weighted(values), axis=0)

    def scale(self, residual: Rows) -> PerTarget:
        """For Huber's loss, the root of σ² = mean of min(r², delta² σ²).

        Given the rows within delta σ it has a closed form. Repeating that from above the root is
        Newton's method on a concave function of σ², so rows only leave, and it ends.
        """
        if self.least_scale is None:
            return jnp.ones_like(residual[0])
        assert isinstance(self.loss, Huber)
        least = self.least_scale

        def given(within: Bool[Array, "n *targets"], misfit: Misfit, r: Rows) -> PerTarget:
            room = 1 - misfit.loss.delta**2 * misfit.mean(~within)  # type: ignore[attr-defined]
            squares = misfit.mean(jnp.where(within, r / least[None], 0) ** 2)
            return least * jnp.maximum(safe_sqrt(safe_divide(squares, room)), 1)

        fixed, r, delta = lax.stop_gradient((self, residual, self.loss.delta))

        def narrow(scales: tuple[Array, Array]) -> tuple[Array, Array]:
            _, scale = scales
            return scale, jnp.fmin(scale, given(jnp.abs(r) <= delta * scale[None], fixed, r))

        # min(r², delta² σ²) ≤ delta σ |r|, so the root is at most delta times the mean of |r|.
        start = jnp.full_like(least, jnp.inf), jnp.maximum(delta * fixed.mean(jnp.abs(r)), least)
        _, found = lax.while_loop(lambda s: jnp.any(s[1] < s[0]), narrow, start)
        return given(jnp.abs(r) <= delta * found[None], self, residual)

    def by_row(self, residual: Rows, scale: PerTarget) -> Rows:
        if self.least_scale is None:
            return self.loss(residual)
        return scale[None] * (0.5 + self.loss(residual / scale[None]))

    def slope(self, residual: Rows, scale: PerTarget) -> Rows:
        """The derivative of `by_row` in the residual."""
        return slope_of(self.loss)(residual / scale[None])

    def curvature(self, residual: Rows, scale: PerTarget, damping: Array | float = 0) -> Rows:
        """The second derivative, moved by the share `damping` towards slope / residual.

        The latter is the weight of iteratively reweighted least squares. Where a loss is straight,
        as Huber's is in its tails, it still gives a quadratic model that has a minimum.
        """
        second = slope_of(lambda r: self.slope(r, scale))(residual)
        secant = jnp.abs(safe_divide(self.slope(residual, scale), residual))
        return second + damping * jnp.maximum(secant - second, 0)

    def change(self, residual: Rows, scale: PerTarget, move: Rows) -> tuple[Array, Array]:
        """How much the misfit rises as the residuals move, and a bound on that figure's rounding.

        A row that hardly moves takes the midpoint rule. A difference would lose the change in the
        rounding of an outlier's loss.
        """
        new_scale = self.scale(residual + move)
        growth = new_scale - scale
        middle = residual + move / 2, scale + growth / 2
        _, by_midpoint = jax.jvp(self.by_row, middle, (move, growth))
        before, after = self.by_row(residual, scale), self.by_row(residual + move, new_scale)
        small = jnp.abs(move) + jnp.abs(growth)[None] <= 1e-3 * jnp.abs(residual)
        change = jnp.where(small, by_midpoint, after - before)
        terms = jnp.where(small, jnp.abs(by_midpoint), jnp.abs(before) + jnp.abs(after))
        return jnp.sum(self.mean(change)), 4 * eps_of(move) * jnp.sum(self.mean(terms))
