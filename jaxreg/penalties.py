"""Penalties on the coefficients of a linear model. Their parameters are hyperparameters.

`coef` has a row for each feature, and with several targets a column for each. A parameter that is
an array has a value for each feature, which holds for every target.
"""

import abc
import dataclasses
import math
from collections.abc import Iterable
from numbers import Integral
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg.core.hyper import (
    NON_NEGATIVE,
    POSITIVE,
    UNIT,
    Domain,
    Hyper,
    Tunable,
    hyper,
    hyperparameters,
)
from jaxreg.runtime.linalg import per_row, safe_divide, safe_sqrt
from jaxreg.runtime.tracing import is_traced

__all__ = [
    "L1",
    "L2",
    "MCP",
    "SCAD",
    "Bounds",
    "ElasticNet",
    "GroupLasso",
    "MultiTaskLasso",
    "Penalty",
    "SparseGroupLasso",
]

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


def _by_feature(value: Hyper, coef: Coef) -> Array:
    return per_row(jnp.asarray(value), coef) if np.ndim(value) else value


def _soft_threshold(point: Array, threshold: Array) -> Array:
    return jnp.where(jnp.abs(point) >= threshold, point - jnp.sign(point) * threshold, 0)


def _shrinkage(norm: Array, threshold: Array) -> Array:
    """The factor that takes `threshold` off a vector's norm."""
    return jnp.where(norm >= threshold, 1 - safe_divide(threshold, norm), 0)


def _row_squares(coef: Coef) -> Float[Array, " d"]:
    return jnp.sum(coef.reshape(len(coef), -1) ** 2, axis=1)


class _ByFeature(Penalty):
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
        # A user's subclass may hold arrays that are not by feature.
        return type(self).__module__ == __name__


class Unpenalised(_ByFeature):
    """What a solver is given in place of None."""

    def __call__(self, coef: Coef) -> Array:
        return jnp.zeros((), coef.dtype)

    def prox(self, point: Coef, step: Array) -> Coef:
        return point

    def _is_sparse(self) -> bool:
        return False

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral()


class _Thresholding(_ByFeature):
    """A penalty whose convex part is alpha |coef|₁."""

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0, vector=True)

    def __call__(self, coef: Coef) -> Array:
        return jnp.sum(_by_feature(self.alpha, coef) * jnp.abs(coef) + self.concave(coef))

    def prox(self, point: Coef, step: Array) -> Coef:
        return _soft_threshold(point, step * _by_feature(self.alpha, point))

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral(l1=self.alpha)


class L1(_Thresholding):
    """alpha |coef|₁, the penalty of the lasso.

    Args:
        alpha: The strength, or one for each feature. 0 leaves a feature unpenalised.
    """


class L2(_ByFeature):
    """alpha |coef|² / 2, the penalty of ridge regression.

    Args:
        alpha: The strength, or one for each feature.
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0, vector=True)

    def __call__(self, coef: Coef) -> Array:
        return jnp.sum(_by_feature(self.alpha, coef) * coef**2) / 2

    def prox(self, point: Coef, step: Array) -> Coef:
        return point / (1 + step * _by_feature(self.alpha, point))

    def _is_sparse(self) -> bool:
        return False

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral(l2=self.alpha)


class ElasticNet(_ByFeature):
    """alpha (l1_ratio |coef|₁ + (1 - l1_ratio) |coef|² / 2).

    Args:
        alpha: The strength, or one for each feature.
        l1_ratio: The share of the L1 term.
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0, vector=True)
    l1_ratio: Hyper = hyper(UNIT, 0.5)

    def __call__(self, coef: Coef) -> Array:
        mixture = self.l1_ratio * jnp.abs(coef) + (1 - self.l1_ratio) * coef**2 / 2
        return jnp.sum(_by_feature(self.alpha, coef) * mixture)

    def prox(self, point: Coef, step: Array) -> Coef:
        strength = step * _by_feature(self.alpha, point)
        kept = _soft_threshold(point, strength * self.l1_ratio)
        return kept / (1 + strength * (1 - self.l1_ratio))

    def _polyhedral(self) -> Polyhedral:
        return Polyhedral(l1=self.alpha * self.l1_ratio, l2=self.alpha * (1 - self.l1_ratio))


def _ramp(x: Array, width: Array) -> Array:
    """The integral up to x of a slope that rises from 0 at x = 0 to `width`, and stays there."""
    return jnp.where(x > width, width * (x - width / 2), jnp.where(x > 0, x**2 / 2, 0))


class _Folded(_Thresholding):
    """`L1` plus a concave term, whose sum is flat beyond gamma alpha."""

    gamma: eqx.AbstractVar[Hyper]

    convex = False

    def __call__(self, coef: Coef) -> Array:
        # Far out, the two terms would cancel each other's digits.
        reach = self.gamma * _by_feature(self.alpha, coef)
        return super().__call__(jnp.minimum(jnp.abs(coef), reach))


class MCP(_Folded):
    """The minimax concave penalty. It is not convex, and leaves large coefficients unshrunk.

    Its slope in |coef| falls in a line from alpha at 0, to 0 at gamma alpha.

    Args:
        alpha: The slope at 0, or one for each feature.
        gamma: How far the slope lasts. As it grows, the penalty becomes `L1`.
    """

    gamma: Hyper = hyper(POSITIVE, 3.0)

    def concave(self, coef: Coef) -> Coef:
        return -_ramp(jnp.abs(coef), self.gamma * _by_feature(self.alpha, coef)) / self.gamma


class SCAD(_Folded):
    """The smoothly clipped absolute deviation. Like `MCP`, it is not convex.

    Its slope in |coef| is alpha up to alpha, and then falls in a line to 0 at gamma alpha.

    Args:
        alpha: The slope at 0, or one for each feature.
        gamma: How far the slope lasts. As it grows, the penalty becomes `L1`.
    """

    gamma: Hyper = hyper(Domain("above 1, and finite", low=1.0), 3.7)

    def concave(self, coef: Coef) -> Coef:
        alpha = _by_feature(self.alpha, coef)
        return -_ramp(jnp.abs(coef) - alpha, (self.gamma - 1) * alpha) / (self.gamma - 1)


class MultiTaskLasso(_ByFeature):
    """alpha Σ |coef[j]|₂ over the features j, so that all targets keep the same features.

    Args:
        alpha: The strength, or one for each feature.
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0, vector=True)

    separable = False

    def __call__(self, coef: Coef) -> Array:
        return jnp.sum(self.alpha * safe_sqrt(_row_squares(coef)))

    def prox(self, point: Coef, step: Array) -> Coef:
        norm = per_row(safe_sqrt(_row_squares(point)), point)
        return point * _shrinkage(norm, step * _by_feature(self.alpha, point))

    def _pooled(self, curvature: Array) -> Array:
        return curvature


def _as_groups(groups: object) -> int | tuple[int, ...]:
    """A size as it is. Anything else as each feature's group, numbered from 0."""
    if isinstance(groups, Integral) and int(groups) >= 1:
        return int(groups)
    listed = list(groups) if isinstance(groups, Iterable) and not isinstance(groups, str) else []
    if not listed:
        raise ValueError(
            "groups must be a positive size, a label for each feature, or a list of columns for "
            f"each group; got {groups!r}."
        )
    if np.ndim(listed[0]) == 0:
        return tuple(np.unique(np.asarray(listed), return_inverse=True)[1].tolist())
    columns = np.concatenate(listed)
    sizes = [len(group) for group in listed]
    if not (all(sizes) and np.array_equal(np.sort(columns), np.arange(len(columns)))):
        raise ValueError("groups must list each column exactly once, and no group may be empty.")
    return tuple(np.repeat(np.arange(len(listed)), sizes)[np.argsort(columns)].tolist())


class _Norms(Penalty):
    """Σ l1 |coef| + Σ strength |coef[group]|₂, with each feature's group and its strength."""

    group: Int[Array, " d"]
    """Numbers below d."""
    strength: Float[Array, " d"]
    l1: Hyper

    def _norms(self, coef: Coef) -> Float[Array, " d"]:
        return safe_sqrt(jax.ops.segment_sum(_row_squares(coef), self.group, len(coef)))

    def __call__(self, coef: Coef) -> Array:
        strength = jnp.zeros_like(self.strength).at[self.group].max(self.strength)
        return jnp.sum(strength * self._norms(coef)) + self.l1 * jnp.sum(jnp.abs(coef))

    def prox(self, point: Coef, step: Array) -> Coef:
        point = _soft_threshold(point, step * self.l1)
        norm = per_row(self._norms(point)[self.group], point)
        return point * _shrinkage(norm, step * per_row(self.strength, point))

    def _pooled(self, curvature: Array) -> Array:
        return jax.ops.segment_max(curvature, self.group, len(curvature))[self.group]

    def _on_columns(self, index: Array, n_features: int) -> "_Norms":
        group, places = self.group[index], jnp.arange(len(index), dtype=self.group.dtype)
        first_member = jax.ops.segment_min(places, group, n_features)
        return _Norms(first_member[group], self.strength[index], self.l1)


class GroupLasso(Penalty):
    """alpha Σ weights[g] |coef[g]|₂ over groups g, each of which is kept or dropped whole.

    Args:
        groups: A label for each feature, a list of columns for each group, or the size of
            consecutive groups.
        alpha: The strength.
        weights: A factor for each group, in the order of the sorted labels or of the lists. By
            default, the square root of its size. 0 leaves a group unpenalised.
    """

    groups: int | tuple[int, ...] = eqx.field(static=True, converter=_as_groups)
    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    weights: Hyper = hyper(NON_NEGATIVE, None, vector=True)

    def __call__(self, coef: Coef) -> Array:
        return self._as_norms(len(coef))(coef)

    def prox(self, point: Coef, step: Array) -> Coef:
        return self._as_norms(len(point)).prox(point, step)

    def _l1_ratio(self) -> Hyper:
        return 0

    def _labels(self, n_features: int) -> np.ndarray:
        if isinstance(self.groups, int):
            return np.arange(n_features, dtype=np.int32) // self.groups
        return np.array(self.groups, np.int32)

    def _as_norms(self, n_features: int) -> _Norms:
        self._check(n_features)
        labels, alpha = self._labels(n_features), jnp.asarray(self.alpha)
        sizes = np.bincount(labels)
        weights = np.sqrt(sizes) if self.weights is None else self.weights
        weights = jnp.broadcast_to(jnp.asarray(weights, alpha.dtype), sizes.shape)
        l1 = alpha * self._l1_ratio()
        return _Norms(jnp.asarray(labels), (alpha - l1) * weights[labels], l1)

    def _check(self, n_features: int) -> None:
        name, labels = type(self).__name__, self._labels(n_features)
        if len(labels) != n_features:
            raise ValueError(f"{name}: groups has {len(labels)} features, but X has {n_features}.")
        if np.shape(self.weights) not in ((), (labels.max() + 1,)):
            raise ValueError(
                f"{name}: weights has {np.size(self.weights)} values, "
                f"but there are {labels.max() + 1} groups."
            )

    def _pooled(self, curvature: Array) -> Array:
        return self._as_norms(len(curvature))._pooled(curvature)

    def _is_sparse(self) -> bool:
        return type(self).__module__ == __name__

    def _on_columns(self, index: Array, n_features: int) -> Penalty:
        return self._as_norms(n_features)._on_columns(index, n_features)


class SparseGroupLasso(GroupLasso):
    """l1_ratio of `L1` and the rest of `GroupLasso`, so that a kept group may have zeros too.

    Args:
        groups: As for `GroupLasso`.
        alpha: The strength.
        weights: As for `GroupLasso`. They do not scale the L1 term.
        l1_ratio: The share of the L1 term.
    """

    l1_ratio: Hyper = hyper(UNIT, 0.5)

    def _l1_ratio(self) -> Hyper:
        return self.l1_ratio


@dataclasses.dataclass(frozen=True)
class _Extended(Domain):
    """The real line and one infinity, which stands for no bound."""

    unbounded: float = math.inf

    def contains(self, value: Hyper) -> ArrayLike:
        return super().contains(value) | (value == self.unbounded)


class Bounds(_ByFeature):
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
        lower = -jnp.inf if self.lower is None else _by_feature(self.lower, coef)
        upper = jnp.inf if self.upper is None else _by_feature(self.upper, coef)
        coef = jnp.where(coef < lower, lower, jnp.where(coef > upper, upper, coef))
        return jnp.where(lower > upper, jnp.nan, coef)  # traced bounds cannot be refused

    def __call__(self, coef: Coef) -> Array:
        return jnp.where(jnp.all(self._clipped(coef) == coef), self._inner(coef), jnp.inf)

    def prox(self, point: Coef, step: Array) -> Coef:
        return self._clipped(self._inner.prox(point, step))

    def concave(self, coef: Coef) -> Coef:
        return self._inner.concave(coef)

    def _check(self, n_features: int) -> None:
        _ByFeature._check(dataclasses.replace(self, penalty=None), n_features)
        self._inner._check(n_features)

    def _is_sparse(self) -> bool:
        return super()._is_sparse() and type(self._inner).__module__ == __name__

    def _polyhedral(self) -> Polyhedral | None:
        inner = self._inner._polyhedral()
        return None if inner is None else inner._replace(lower=self.lower, upper=self.upper)
