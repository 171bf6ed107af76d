"""Bounds on each coefficient."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxreg.core.hyper import Domain, Hyper, hyper
from jaxreg.core.padding import is_built_in
from jaxreg.penalties.base import ByFeature, Coef, Penalty, Polyhedral, Unpenalised, by_feature
from jaxreg.runtime.tracing import is_traced


@dataclasses.dataclass(frozen=True)
class _Extended(Domain):
    """The real line and one infinity, which stands for no bound."""

    unbounded: float = math.inf

    def contains(self, value: Hyper) -> ArrayLike:
        return super().contains(value) | (value == self.unbounded)


class Bounds(ByFeature):
    """Keeps each coefficient between two bounds, and may add another penalty between them.

    Args:
        lower: The least value, or one for each feature. None or -inf is no bound.
        upper: The greatest value, likewise.
        penalty: A `separable` penalty, or None.
    """

    lower: Hyper = hyper(_Extended("finite or -inf", unbounded=-math.inf), None, vector=True)
    upper: Hyper = hyper(_Extended("finite or inf"), None, vector=True)
    penalty: Penalty | None = None

    def __check_init__(self) -> None:
        inner = self._inner
        if not (isinstance(inner, Penalty) and inner.separable) or isinstance(inner, Bounds):
            raise ValueError(
                "Bounds: penalty must be None, or a separable penalty such as L1() that has no "
                f"bounds of its own; got {type(inner).__name__}."
            )
        ends = self.lower, self.upper
        if any(end is None or isinstance(end, str) or is_traced(end) for end in ends):
            return
        comparable = np.size(self.lower) == np.size(self.upper) or 0 in map(np.ndim, ends)
        if comparable and np.any(np.asarray(self.lower) > np.asarray(self.upper)):
            raise ValueError(f"Bounds: lower must not exceed upper; got {ends[0]} and {ends[1]}.")

    @property
    def _inner(self) -> Penalty:
        return Unpenalised() if self.penalty is None else self.penalty

    @property
    def convex(self) -> bool:  # type: ignore[override]
        """Whether the penalty between the bounds is convex."""
        return self._inner.convex

    def _clipped(self, coef: Coef) -> Coef:
        lower = -jnp.inf if self.lower is None else by_feature(self.lower, coef)
        upper = jnp.inf if self.upper is None else by_feature(self.upper, coef)
        coef = jnp.where(coef < lower, lower, jnp.where(coef > upper, upper, coef))
        return jnp.where(lower > upper, jnp.nan, coef)  # traced bounds cannot be refused

    def __call__(self, coef: Coef) -> Array:
        return jnp.where(jnp.all(self._clipped(coef) == coef), self._inner(coef), jnp.inf)

    def prox(self, point: Coef, step: Array) -> Coef:
        return self._clipped(self._inner.prox(point, step))

    def concave(self, coef: Coef) -> Coef:
        return self._inner.concave(coef)

    def _check(self, n_features: int) -> None:
        ByFeature._check(dataclasses.replace(self, penalty=None), n_features)
        self._inner._check(n_features)

    def _is_sparse(self) -> bool:
        return is_built_in(self._inner)

    def _polyhedral(self) -> Polyhedral | None:
        inner = self._inner._polyhedral()
        return None if inner is None else inner._replace(lower=self.lower, upper=self.upper)
