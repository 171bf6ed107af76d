"""What a split is, and how the best one is read from a histogram.

A cut is a cell of the histogram: the rows in its column's cells up to it go left, and the others
go right. Running sums give both sides of every cut, and a criterion scores them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxreg.runtime.linalg import eps_of, per_row
from jaxreg.runtime.prefix import running_sums, take
from jaxreg.runtime.tracing import with_block
from jaxreg.runtime.uniform import repeat
from jaxreg.solvers.tree.histogram import STRIP, Histogram
from jaxreg.solvers.tree.table import COUNT, TARGET, WEIGHT, Table, column_mask, resolution

T = TypeVar("T")


class Splits(eqx.Module):
    """A test for each of some nodes.

    A row goes left if its value is below `threshold - margin`, or, in a nominal column, if the bit
    of `left_levels` that its code numbers is set. Without nominal columns there are no such bits.
    """

    feature: Int[Array, " nodes"]
    threshold: Float[Array, " nodes"]
    margin: Float[Array, " nodes"]
    missing_left: Bool[Array, " nodes"]
    left_levels: UInt8[Array, "nodes bytes"]

    @classmethod
    def blank(cls, nodes: int, table: Table) -> "Splits":
        n_bytes = -(-table.n_bins // 8) if table.nominal else 0
        return cls(
            feature=jnp.zeros(nodes, jnp.int32),
            threshold=jnp.zeros(nodes, table.X.dtype),
            margin=jnp.zeros(nodes, table.X.dtype),
            missing_left=jnp.zeros(nodes, bool),
            left_levels=jnp.zeros((nodes, n_bytes), jnp.uint8),
        )

    def send_left(self, node: Array, X: Array, rows: Array, nominal: tuple[int, ...]) -> Array:
        """Whether each of the given rows of X passes the test of its node."""
        feature = self.feature[node]
        x = take(X.reshape(-1), rows * X.shape[1] + feature) if X.size < 2**31 else X[rows, feature]
        left = x < self.threshold[node] - self.margin[node]
        if nominal:
            code = x.astype(jnp.int32)
            byte = self.left_levels[node, code >> 3].astype(jnp.int32)
            in_set = (byte >> (code & 7)) & 1 == 1
            left = jnp.where(column_mask(nominal, X.shape[1])[feature], in_set, left)
        return jnp.where(jnp.isnan(x), self.missing_left[node], left)


class Scored(NamedTuple):
    """A split for each node, and its gain. A negative gain means that there is no split."""

    splits: Splits
    gain: Float[Array, " nodes"]


class Sides(NamedTuple):
    """The sums on both sides of some cuts, and the node and the column that each belongs to."""

    left: Float[Array, "channels strips strip"]
    right: Float[Array, "channels strips strip"]
    slot: Int[Array, "strips 1"]
    column: Int[Array, "strips strip"]


Criterion = Callable[[Sides], Float[Array, "strips strip"]]
"""The gain of each cut."""


class OwnBins(NamedTuple):
    """For a histogram of one column: the feature that it is in each node, and its bins' bounds."""

    feature: Int[Array, " slots"]
    low: Float[Array, "slots n_bins"]
    high: Float[Array, "slots n_bins"]


class _Cuts(NamedTuple):
    """Each node's best cut by each criterion, and the side on which it puts missing values."""

    gain: Float[Array, "*criteria slots"]
    cell: Int[Array, "*criteria slots"]
    missing_left: Bool[Array, "*criteria slots"]


class _Running(NamedTuple):
    """A histogram whose cells hold the sums of their column up to themselves."""

    histogram: Histogram
    occupied: Bool[Array, " capacity"]

    @classmethod
    def of(cls, histogram: Histogram) -> "_Running":
        layout = histogram.layout
        in_use = histogram.nodes * layout.per_node
        sums = running_sums(histogram.sums, layout.place, in_use, longest=layout.widest + 1)
        return cls(dataclasses.replace(histogram, sums=sums), histogram.sums[:, COUNT] > 0)


def variance_gain(sides: Sides, channel: int = TARGET) -> Array:
    """The squared error that two means save over one."""
    left, right = sides.left, sides.right
    step = left[channel] / left[WEIGHT] - right[channel] / right[WEIGHT]
    return left[WEIGHT] * right[WEIGHT] / (left[WEIGHT] + right[WEIGHT]) * step * step


def keep_where(chosen: Bool[Array, " nodes"], new: T, old: T) -> T:
    """`jnp.where` by node, over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(per_row(chosen, a), a, b), new, old)


def best_splits(
    histogram: Histogram,
    table: Table,
    criteria: Sequence[Criterion],
    *,
    min_leaf: Float[Array, ""],
    noise: Float[Array, " slots"],
    own_bins: OwnBins | None = None,
) -> Scored:
    """Each node's best split, with a leading axis for the criteria. No split has the gain -inf.

    Gains that differ by rounding, or by less than `noise`, are tied. The first column and the first
    cut then win, whatever the units.
    """
    slots = len(noise)
    if table.nominal and own_bins is None:
        everywhere = jnp.ones((slots, len(table.nominal)), bool)
        histogram = histogram.with_levels_sorted(table.nominal, everywhere)
    elif table.nominal and own_bins is not None:
        histogram = histogram.with_levels_sorted((0,), table.is_nominal[own_bins.feature, None])
    layout = histogram.layout
    running = _Running.of(histogram)

    def try_side(side: Array, best: _Cuts) -> _Cuts:
        missing_left = side == 1
        gains = _gains(running, criteria, min_leaf=min_leaf, missing_left=missing_left)
        gain, cell = jax.vmap(lambda one: _first_best(one, layout.per_node, noise))(gains)
        wins = _less_slack(gain, noise[None]) > best.gain
        found = _Cuts(gain, cell, missing_left)
        return jax.tree.map(lambda a, b: jnp.where(wins, a, b), found, best)

    shape = len(criteria), slots
    nothing = _Cuts(
        gain=jnp.full(shape, -jnp.inf, noise.dtype),
        cell=jnp.zeros(shape, jnp.int32),
        missing_left=jnp.zeros(shape, bool),
    )
    cuts = repeat(1 + table.census.has_missing.any().astype(jnp.int32), try_side, nothing)
    return jax.vmap(lambda one: _as_splits(one, running, table, own_bins))(cuts)


class _Gains(NamedTuple):
    by_cell: Float[Array, "*criteria strips strip"]
    best_in_strip: Float[Array, "*criteria strips"]


def _gains(
    running: _Running,
    criteria: Sequence[Criterion],
    *,
    min_leaf: Array,
    missing_left: Bool[Array, ""],
) -> _Gains:
    """The gain of every cut, or -inf where it is not allowed."""
    histogram = running.histogram
    layout = histogram.layout
    strips = layout.chunk // STRIP

    def score_chunk(i: Array, gains: _Gains) -> _Gains:
        def chunk_of(by_cell: Array) -> Array:
            part = lax.dynamic_slice_in_dim(by_cell, i * layout.chunk, layout.chunk)
            return part.reshape(strips, STRIP, *by_cell.shape[1:])

        strip = i * strips + jnp.arange(strips, dtype=jnp.int32)[:, None]
        cell = strip * STRIP + jnp.arange(STRIP, dtype=jnp.int32)[None]
        last = chunk_of(layout.last)

        left = chunk_of(histogram.sums)
        whole = take(histogram.sums, last)
        # The cell before a column's last has the sums of all rows whose value is known.
        missing = whole - take(histogram.sums, jnp.maximum(last - 1, 0))
        left = jnp.where(missing_left, left + missing, left)
        left, right = jnp.moveaxis(left, -1, 0), jnp.moveaxis(whole - left, -1, 0)
        sides = Sides(left, right, strip * STRIP // layout.per_node, chunk_of(layout.column))
        allowed = (cell < last) & chunk_of(running.occupied)
        # Weights make counts fractional, and a side is a difference of their rounded sums.
        rounding = jnp.minimum(16 * eps_of(whole) * whole[..., COUNT], 0.25)
        for side in (left, right):
            allowed &= (side[WEIGHT] > 0) & (side[COUNT] >= min_leaf - rounding)
        for k, criterion in enumerate(criteria):
            gain = jnp.where(allowed, criterion(sides), -jnp.inf)[None]
            corner = jnp.int32(k), i * strips, jnp.int32(0)
            by_cell = with_block(gains.by_cell, gain, corner)
            # Read back, or XLA would compute the gains once more for their maximum.
            best = lax.dynamic_slice(by_cell, corner, gain.shape).max(axis=-1)
            gains = _Gains(by_cell, with_block(gains.best_in_strip, best, corner[:2]))
        return gains

    none = jnp.full((len(criteria), layout.capacity // STRIP, STRIP), -jnp.inf, min_leaf.dtype)
    chunks = -(-histogram.nodes * layout.per_node // layout.chunk)
    only_one = layout.chunk == layout.capacity
    return repeat(1 if only_one else chunks, score_chunk, _Gains(none, none[..., 0]))


def _less_slack(gain: Array, noise: Array) -> Array:
    """The least gain that is tied with this one."""
    return gain - (resolution(gain) * jnp.abs(gain) + noise)


def _first_best(gains: _Gains, per_node: Array, noise: Array) -> tuple[Array, Array]:
    """Each node's best gain, and the first cell that is tied with it."""
    slots = len(noise)
    strips = jnp.arange(len(gains.best_in_strip), dtype=jnp.int32)
    slot = strips * STRIP // per_node
    best = jax.ops.segment_max(gains.best_in_strip, slot, slots)
    enough = _less_slack(best, noise)
    tied = jnp.where(gains.best_in_strip >= enough[slot], strips, len(strips))
    strip = jnp.minimum(jax.ops.segment_min(tied, slot, slots), len(strips) - 1)
    in_strip = lax.argmax(gains.by_cell[strip] >= enough[:, None], 1, jnp.int32)
    return best, strip * STRIP + in_strip


def _as_splits(cuts: _Cuts, running: _Running, table: Table, own_bins: OwnBins | None) -> Scored:
    """The tests that make these cuts."""
    histogram = running.histogram
    layout = histogram.layout
    slot = jnp.arange(len(cuts.cell), dtype=jnp.int32)
    column = layout.column[cuts.cell]
    last = layout.last[cuts.cell]
    cells = layout.cells_of(slot, column)
    occupied = running.occupied.at[cells].get(mode="fill", fill_value=False)
    goes_left = cells <= cuts.cell[:, None]
    first_right = jnp.where(occupied & ~goes_left, cells, layout.capacity).min(axis=1)
    any_right = first_right < last

    # If training sent no missing value through a node, one will follow most of the rows.
    any_missing = running.occupied[last]
    larger_left = 2 * histogram.sums[cuts.cell, COUNT] >= histogram.sums[last, COUNT]
    missing_left = jnp.where(any_missing, cuts.missing_left, larger_left)

    feature = column if own_bins is None else own_bins.feature
    bounds, owner = (table.bins, feature) if own_bins is None else (own_bins, slot)
    threshold, margin = _between(
        bounds.high[owner, histogram.labels[cuts.cell]],
        bounds.low[owner, histogram.labels[first_right]],
    )

    # A level that the node never saw goes the way of a missing value.
    levels = jnp.repeat(missing_left[:, None], table.n_bins if table.nominal else 0, axis=1)
    if table.nominal:
        seen = jnp.where(occupied, histogram.labels[cells], table.n_bins)
        levels = levels.at[slot[:, None], seen].set(goes_left, mode="drop")

    splits = Splits(
        feature=feature,
        threshold=jnp.where(any_right, threshold, jnp.inf),
        margin=jnp.where(any_right, margin, 0),
        missing_left=missing_left,
        left_levels=jnp.packbits(levels, axis=1, bitorder="little"),
    )
    # Rounding in very large counts can make an empty side look occupied.
    divides = any_right | (any_missing & ~missing_left)
    return Scored(splits, jnp.where(divides, cuts.gain, -jnp.inf))


def _between(low: Array, high: Array) -> tuple[Array, Array]:
    """The midpoint, and a margin of a few roundings: a query on it then goes right in any units."""
    middle = low / 2 + high / 2
    margin = 2 * eps_of(low) * jnp.maximum(jnp.abs(low), jnp.abs(high))
    return jnp.where(middle > low, middle, high), jnp.where(middle - 2 * margin > low, margin, 0)
