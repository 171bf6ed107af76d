"""Choose a model tree's splits by the error that a linear fit on each side leaves.

Fitting both sides of every cut would cost d³ for each row and level. Three criteria that cost d²
each propose a cut instead. The proposals are fitted in full, and the best one is then moved.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.core.linalg import matmul, safe_divide, weighted_mean
from jaxreg.solvers.tree import growth, moments
from jaxreg.solvers.tree.bins import column_mask, column_range, resolution, tabulate
from jaxreg.solvers.tree.growth import Batch, Growth, Problem, Search
from jaxreg.solvers.tree.splits import (
    COUNT,
    TARGET,
    WEIGHT,
    Histogram,
    Splits,
    best_splits,
    keep_where,
    variance_gain,
)

_PROPOSALS, _MOVES = 3, 2
_Y, _X, _XX, _XR, _CHANNELS = range(3, 8)
"""Further channels of the histogram, whose target is the residual r of the node's own model."""


class Variables(eqx.Module):
    """The features with their missing values filled in, then the target; and each one's range."""

    values: Float[Array, "n d+1"]
    scale: Float[Array, " d+1"]
    fill: Float[Array, " d"]

    @classmethod
    def of(cls, X: Array, y: Array, w: Array) -> "Variables":
        known = ~jnp.isnan(X) & (w[:, None] > 0)
        weights = jnp.where(known, (w / w.max())[:, None], 0)
        weights = jnp.where(known.any(axis=0)[None], weights, 1)
        fill = jax.vmap(weighted_mean, 1)(jnp.where(known, X, 0), weights)
        values = jnp.column_stack([jnp.where(known, X, fill[None]), jnp.where(w > 0, y, 0)])
        return cls(values, column_range(values, w), fill)

    def about(self, origin: Float[Array, "m d+1"], rows: Array) -> Float[Array, "m d+2"]:
        """The rows as scaled differences from `origin`, followed by a 1."""
        u = (self.values[rows] - origin) * (1 / self.scale)[None]
        return jnp.pad(u, ((0, 0), (0, 1)), constant_values=1)


def _plane(raw: Array, count: Array, numeric: Array) -> tuple[Array, Array]:
    """The v for which v·[x, y, 1] is a lightly regularised fit's residual, and that fit's error."""
    _, mean, scatter = moments.centred(raw)
    R, inverse = moments.correlations(scatter, numeric)
    ridge = safe_divide(1.0, count)
    A = moments.swept(R, ridge)
    # A second step undoes the shrinkage in the directions that the data determine well.
    b = A[-1, :-1] - ridge * jnp.sum(A[:-1, :-1] * A[-1:, :-1], axis=1)
    v = jnp.append(-b * inverse[:-1] * jnp.sqrt(scatter[-1, -1]), 1)
    return jnp.append(v, -jnp.sum(v * mean)), moments.unexplained(R, b) * scatter[-1, -1]


def _line_gain(side: Array) -> Array:
    """The error that a line in the cut feature removes from the residuals on one side."""
    mean = side[..., _X] / side[..., WEIGHT]
    variance = side[..., _XX] - mean * side[..., _X]
    covariance = side[..., _XR] - mean * side[..., TARGET]
    varies = variance > resolution(side) ** 0.5 * side[..., _XX]
    return side[..., TARGET] ** 2 / side[..., WEIGHT] + jnp.where(
        varies, covariance**2 / variance, 0
    )


class _Nodes:
    """The passes over one batch's rows."""

    def __init__(self, problem: Problem, batch: Batch) -> None:
        self.problem, self.table, self.batch = problem, problem.table, batch
        self.slots, self.d = len(batch.start), problem.table.X.shape[1]
        self.origin = problem.extra.values[batch.origin]
        self.numeric = ~column_mask(self.table.nominal, self.d)
        self.noise = resolution(batch.spread) ** 2 * batch.spread

    def _variables(self, rows: Array, slot: Array) -> Array:
        return self.problem.extra.about(self.origin[slot], rows)  # type: ignore[no-any-return]

    def products(self, groups: int, assign: Any) -> Float[Array, "groups q q"]:
        """Sums of weight * u uᵀ, where `assign(rows, slot, u)` gives each group and weight."""
        q = self.d + 2

        def term(rows: Array, slot: Array) -> tuple[Array, Array]:
            u = self._variables(rows, slot)
            group, weight = assign(rows, slot, u)
            outer = (u * weight[:, None])[:, :, None] * u[:, None, :]
            return group[:, None], outer.reshape(-1, 1, q * q)

        return self.batch.total(term, (groups, q * q), q * q).reshape(groups, q, q)

    def planes(self, splits: Splits | None) -> tuple[Array, Array, Array]:
        """The raw moments, residual vector and error of each node, or of each side of its split."""
        table, sides = self.table, 1 if splits is None else 2

        def assign(rows: Array, slot: Array, u: Array) -> tuple[Array, Array]:
            if splits is not None:
                slot = 2 * slot + ~splits.send_left(slot, table.X, rows, table.nominal)
            return slot, table.w[rows]

        raw = self.products(sides * self.slots, assign)
        count = raw[:, -1, -1] * (table.count.sum() / table.w.sum())
        return raw, *jax.vmap(_plane, (0, 0, None))(raw, count, self.numeric)

    def interactions(self, raw: Array, plane: Array) -> Float[Array, "slots d"]:
        """How strongly the residuals follow each feature's products with the others."""

        def assign(rows: Array, slot: Array, u: Array) -> tuple[Array, Array]:
            return slot, self.table.w[rows] * jnp.sum(u * plane[slot], axis=1)

        def strength(raw: Array, third: Array) -> Array:
            _, mean, scatter = moments.centred(raw)
            shift = jnp.column_stack([jnp.eye(self.d, self.d + 1, dtype=raw.dtype), -mean[:-1]])
            inverse = moments.correlations(scatter, jnp.ones(self.d, bool))[1][:-1]
            shift *= inverse[:, None]
            squares = matmul(matmul(shift, third), shift.T) ** 2
            return jnp.sum(jnp.where(self.numeric[None], squares, 0), axis=1)

        return jax.vmap(strength)(raw, self.products(self.slots, assign))

    def proposals(self, raw: Array, plane: Array) -> tuple[Splits, Array]:
        """CART's cut, the best bend or step in the residuals, and a halving for an interaction."""
        table, slots, d = self.table, self.slots, self.d
        strength = self.interactions(raw, plane)
        strength = safe_divide(strength, strength.max(axis=1, keepdims=True))

        def term(rows: Array, slot: Array) -> tuple[Array, Array]:
            u, w = self._variables(rows, slot), table.w[rows][:, None]
            r, x = jnp.sum(u * plane[slot], axis=1)[:, None], u[:, :d] * self.numeric[None]
            count, y = table.count[rows][:, None], u[:, d : d + 1]
            channels = jnp.broadcast_arrays(count, w, w * r, w * y, w * x, w * x * x, w * x * r)
            cell = table.bins[rows].astype(jnp.int32) * slots + slot[:, None]
            return cell * d + jnp.arange(d, dtype=jnp.int32)[None], jnp.stack(channels, axis=-1)

        def gains(left: Array, right: Array) -> Array:
            share = left[..., COUNT] / (left[..., COUNT] + right[..., COUNT])
            halving = (strength * self.batch.spread[:, None])[None] * share * (1 - share)
            bend = _line_gain(left) + _line_gain(right)
            return jnp.stack([variance_gain(left, right, _Y), bend, halving])

        sums = self.batch.total(term, (table.n_bins + 1, slots, d, _CHANNELS), _CHANNELS * d)
        return best_splits(
            Histogram.of(sums, table), table, gains, self.problem.min_leaf, self.noise
        )

    def moved(self, splits: Splits, planes: Float[Array, "slots 2 q"]) -> tuple[Splits, Array]:
        """The cut of the same feature that best shares the rows between two given models."""
        table, slots = self.table, self.slots

        def term(rows: Array, slot: Array) -> tuple[Array, Array]:
            errors = jnp.sum(self._variables(rows, slot)[:, None] * planes[slot], axis=2) ** 2
            w, bins = table.w[rows], table.bins[rows, splits.feature[slot]].astype(jnp.int32)
            values = jnp.stack([table.count[rows], w, w * (errors[:, 0] - errors[:, 1])], axis=-1)
            return (bins * slots + slot)[:, None], values[:, None]

        sums = self.batch.total(term, (table.n_bins + 1, slots, 1, 3), (self.d + 2) ** 2)
        found = best_splits(
            Histogram.of(sums, table, column=splits.feature),
            table,
            lambda left, right: -left[None, ..., TARGET],
            self.problem.min_leaf,
            self.noise,
        )
        return jax.tree.map(lambda a: a[0], found)  # type: ignore[no-any-return]


def _search(problem: Problem, batch: Batch) -> tuple[Splits, Array]:
    nodes = _Nodes(problem, batch)
    raw, plane, error = nodes.planes(None)
    proposals = nodes.proposals(raw, plane)
    negligible = resolution(raw) * jax.vmap(moments.centred)(raw)[2][:, -1, -1]

    def attempt(i: Array, best: tuple[Splits, Array, Array]) -> tuple[Splits, Array, Array]:
        splits, score = lax.cond(
            i < _PROPOSALS,
            lambda: jax.tree.map(lambda a: a[i], proposals),
            lambda: nodes.moved(*best[:2]),
        )
        _, planes, errors = nodes.planes(splits)
        planes, left = planes.reshape(nodes.slots, 2, -1), errors.reshape(-1, 2).sum(axis=1)
        wins = (score > -jnp.inf) & (left < best[2] - negligible)
        return keep_where(wins, (splits, planes, left), best)

    blank = Splits.blank(nodes.slots, problem.table)
    start = blank, jnp.stack([plane, plane], axis=1), jnp.full_like(error, jnp.inf)
    splits, _, left = lax.fori_loop(0, _PROPOSALS + _MOVES, attempt, start)
    return splits, jnp.where(
        (error > negligible) & (left < jnp.inf), jnp.maximum(error - left, 0), -1
    )


@eqx.filter_jit
def prepare(
    X: Array,
    y: Array,
    w: Array,
    nominal: tuple[int, ...],
    max_bins: int,
    nodes: int,
    max_depth: Array,
    min_leaf: Array,
    max_leaves: Array,
) -> tuple[Problem, Growth]:
    """What `growth.grow` needs. No leaf will have less than 1 / `max_leaves` of the rows."""
    table, (n, d) = tabulate(X, y, w, nominal, max_bins), X.shape
    slots = growth.slots_for(d * max(_CHANNELS * table.n_bins // 2, 4 * d), n)
    min_leaf = jnp.maximum(min_leaf.astype(X.dtype), table.count.sum() / max_leaves)
    variables = Variables.of(table.X, table.y, table.w)
    problem = Problem(table, min_leaf, max_depth, variables, (Search(_search, slots, n),))
    return problem, growth.seed(problem, nodes)
