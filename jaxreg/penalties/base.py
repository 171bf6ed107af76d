"""What a penalty supplies, and the parts that the built-in ones share."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.core.hyper import Hyper, Tunable, hyperparameters
from jaxreg.runtime.linalg import per_row

Coef = Float[Array, "d *targets"]


class Polyhedral(NamedTuple):
    """Σ l1 |coef| + l2 coef² / 2 between bounds, as in a quadratic program. None is absent."""

    l1: Hyper = None
    l2: Hyper = None
    lower: Hyper = None
    upper: Hyper = None


class Penalty(Tunable):
    """A function of the coefficients. Subclass it and write `__call__` and `prox`.

    Attributes:
        separable: Whether it is a sum of one term for each coefficient. Each feature then takes a
            step of its own size, so that the units of the columns do not slow the solver.
        convex: Whether it is convex. If not, a fit says that it is local.
    """

    separable: ClassVar[bool] = False
    convex: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A user's subclass of a built-in penalty may be another function, which these would belie.
        if not cls.__module__.startswith("jaxreg."):
            for shortcut in ("_pooled", "_is_sparse", "_polyhedral"):
                setattr(cls, shortcut, vars(Penalty)[shortcut])

    @abc.abstractmethod
    def __call__(self, coef: Coef) -> Float[Array, ""]:
        """The penalty's value.

        Args:
            coef: The coefficients.
        """

    @abc.abstractmethod
    def prox(self, point: Coef, step: Array) -> Coef:
        """The x that minimises g(x) + |x - point|² / (2 step), for the penalty's convex part g.

        That part is the penalty less the sum of `concave`, and so as a rule the whole penalty.

        Args:
            point: Coefficients after a gradient step.
            step: The length of that step. It broadcasts against `point`, and its entries differ
                only if the penalty is `separable`.
        """

    def concave(self, coef: Coef) -> Coef:
        """For each coefficient, a concave term with a continuous slope, which `prox` leaves out.

        Args:
            coef: The coefficients.
        """
        return jnp.zeros_like(coef)

    def _check(self, n_features: int) -> None:
        """Refuse parameters that do not suit so many features."""

    def _pooled(self, curvature: Float[Array, " d"]) -> Float[Array, " d"]:
        """For each feature, the largest curvature among those with which it must share a step."""
        return curvature if self.separable else jnp.full_like(curvature, jnp.max(curvature))

    def _is_sparse(self) -> bool:
        """Whether it holds coefficients at 0, and `_on_columns` can leave those out."""
        return False

    def _on_columns(self, index: Int[Array, " m"], n_features: int) -> "Penalty":
        """The penalty on those features, while the others are 0."""
        return jax.tree.map(lambda value: value[index] if jnp.ndim(value) else value, self)

    def _polyhedral(self) -> Polyhedral | None:
        """The penalty's convex part in that form, if it has it."""
        return None


def by_feature(value: Hyper, coef: Coef) -> Array:
    """A number as it is, and a value for each feature shaped to broadcast against `coef`."""
    return per_row(jnp.asarray(value), coef) if np.ndim(value) else value


def soft_threshold(point: Array, threshold: Array) -> Array:
    """The proximal map of threshold |x|. At a threshold of 0, its slope is 1 everywhere."""
    return jnp.where(jnp.abs(point) >= threshold, point - jnp.sign(point) * threshold, 0)


class ByFeature(Penalty):
    """A penalty each of whose parameters is a number, or has a value for each feature."""

    separable = True

    def _check(self, n_features: int) -> None:
        for name, (value, _) in hyperparameters(self).items():
            if np.shape(value) not in ((), (n_features,)):
                raise ValueError(
                    f"{type(self).__name__}: {name} has {np.size(value)} values, "
                    f"but X has {n_features} features."
                )

    def _is_sparse(self) -> bool:
        return True


class Unpenalised(ByFeature):
    """What a solver is given in place of None."""

    def __call__(self, coef: Coef) -> Array:
        return jnp.zeros((), coef.dtype)

    def prox(self, point: Coef, step: Array) -> Coef:
        return point

    def _is_sparse(self) -> bool:
        return False

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral()
