"""Sums of Euclidean norms, which keep or drop several coefficients together."""

from collections.abc import Iterable
from numbers import Integral

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.core.hyper import NON_NEGATIVE, UNIT, Hyper, hyper
from jaxreg.penalties.base import ByFeature, Coef, Penalty, by_feature, soft_threshold
from jaxreg.runtime.linalg import per_row, safe_divide, safe_sqrt


def _shrinkage(norm: Array, threshold: Array) -> Array:
    """The factor that takes `threshold` off a vector's norm."""
    return jnp.where(norm >= threshold, 1 - safe_divide(threshold, norm), 0)


def _row_squares(coef: Coef) -> Float[Array, " d"]:
    return jnp.sum(coef.reshape(len(coef), -1) ** 2, axis=1)


class MultiTaskLasso(ByFeature):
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
        return point * _shrinkage(norm, step * by_feature(self.alpha, point))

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
    if all(np.ndim(label) == 0 for label in listed):
        return tuple(np.unique(np.asarray(listed), return_inverse=True)[1].tolist())
    sizes = [len(group) if np.ndim(group) == 1 else 0 for group in listed]
    columns = np.concatenate(listed) if all(sizes) else None
    if columns is None or not np.array_equal(np.sort(columns), np.arange(len(columns))):
        raise ValueError(
            "groups must list each column exactly once, by number, in lists that are not empty; "
            f"got {groups!r}."
        )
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
        point = soft_threshold(point, step * self.l1)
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
        return True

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
