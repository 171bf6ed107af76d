"""CART: a tree with a mean in each leaf, grown by least squares and pruned by cost-complexity.

The method is that of Breiman, Friedman, Olshen and Stone, "Classification and Regression Trees"
(1984), as the docstring of scikit-learn's `DecisionTreeRegressor` gives it, with the cuts read from
a histogram. R(t) is the weighted squared error of the rows in node t about their mean.

| symbol | meaning | code |
| --- | --- | --- |
| ΔR(s, t) | R(t) - R(left) - R(right): what the split s saves | `variance_gain`, `Nodes.gain` |
| R(root) | The unit of `min_gain` and `complexity` | `_root_error` |
| a | The cost of a leaf, in R(T) + a leaves(T) | `complexity * _root_error` |
| T(a) | The smallest subtree that minimises that sum | `prune` |
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxreg.design.products import weighted_variance
from jaxreg.runtime import memory, program
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import safe_divide
from jaxreg.runtime.prefix import add_at, set_in_place
from jaxreg.solvers.tree import growth
from jaxreg.solvers.tree.batch import Batch, RowCells, list_cells, slots_for, sum_terms
from jaxreg.solvers.tree.growth import Growth, Nodes, Problem, Search, Sweep
from jaxreg.solvers.tree.histogram import Histogram, Layout, padded_cells
from jaxreg.solvers.tree.splits import (
    Criterion,
    Scored,
    Sides,
    best_splits,
    keep_where,
    variance_gain,
)
from jaxreg.solvers.tree.table import COUNT, Repeats, Table, resolution, tabulate

_CHANNELS = 3
"""`COUNT`, `WEIGHT` and `TARGET` are all that ΔR and the limits need."""
_TILE_ENTRIES_A_CELL = 32
"""A histogram has this many times fewer cells than a tile has entries."""


class Lottery(NamedTuple):
    """Each node tries `n_features` features, drawn at random."""

    key: PRNGKeyArray
    n_features: Int[Array, ""]

    def drawn(self, table: Table, batch: Batch) -> Bool[Array, "slots d"]:
        """The features of each node. Those that are constant in the whole table come last."""
        n, d = table.X.shape
        varies = (table.bins.distinct > 1) | table.census.has_missing

        def of_node(start: Array, stop: Array) -> Array:
            # Rows of weight 0 come first, so a place that is counted from the end ignores them.
            key = jax.random.fold_in(jax.random.fold_in(self.key, n - start), n - stop)
            tickets = jnp.where(varies, jax.random.uniform(key, (d,), jnp.float32), 1)
            return tickets <= jnp.sort(tickets)[jnp.minimum(self.n_features, d) - 1]

        return jax.vmap(of_node)(batch.start, batch.stop)


class _LeastSquares(Search):
    """A search for the split of greatest ΔR, which must be at least `least_gain`."""

    layout: Layout
    least_gain: Float[Array, ""]
    lottery: Lottery | None

    def best_in(self, histogram: Histogram, table: Table, batch: Batch, min_leaf: Array) -> Scored:
        criteria: list[Criterion] = [variance_gain]
        if self.lottery is not None:
            drawn = self.lottery.drawn(table, batch)

            def if_drawn(sides: Sides) -> Array:
                return jnp.where(drawn[sides.slot, sides.column], variance_gain(sides), -jnp.inf)

            criteria.append(if_drawn)
        found = best_splits(histogram, table, criteria, min_leaf=min_leaf, noise=batch.noise)
        splits, gain = of_all = jax.tree.map(lambda a: a[0], found)
        if self.lottery is not None:  # a node that no drawn feature can split tries them all
            of_drawn = jax.tree.map(lambda a: a[1], found)
            splits, gain = keep_where(of_drawn.gain > -jnp.inf, of_drawn, of_all)
        # A split that gains nothing can still open the way to one that does, as in XOR.
        enough = gain >= self.least_gain * (1 - resolution(gain))
        return Scored(splits, jnp.where(enough, jnp.where(gain > batch.noise, gain, 0), -1))


def _commoner_bin(table: Table) -> Int[Array, " d"]:
    """For the two-valued features, the bin to which no row adds. For the others, -1."""
    distinct = table.bins.distinct
    commoner = (table.census.mostly_greatest & (distinct == 2)).astype(jnp.int32)
    return jnp.where(table.census.two_valued & (distinct > 0), commoner, -1)


def _cells_of_rows(table: Table, layout: Layout) -> RowCells:
    d = table.X.shape[1]
    dtype = jnp.uint16 if padded_cells(d * (table.n_bins + 1)) <= 1 << 16 else jnp.int32
    bins = table.bins.of_row.astype(jnp.int32)
    cells = layout.first[None] + jnp.minimum(bins, layout.size[None])
    return list_cells(layout, cells.astype(dtype), adds=bins != _commoner_bin(table)[None])


class _ByBins(_LeastSquares):
    """The search with a cell for each bin.

    A row adds nothing to the commoner value of a two-valued feature: that cell is what the others
    leave of the node's totals. So a row of many indicators adds to few cells.
    """

    cells_of_rows: RowCells

    def nodes_a_batch(self) -> Int[Array, ""]:
        return jnp.minimum(self.layout.most_nodes, self.slots)

    def choose(self, table: Table, batch: Batch, min_leaf: Array) -> Scored:
        histogram = sum_terms(batch, self.layout, self.cells_of_rows, _CHANNELS)
        histogram = _with_commoner_values(histogram, table, batch)
        return self.best_in(histogram, table, batch, min_leaf)


def _with_commoner_values(histogram: Histogram, table: Table, batch: Batch) -> Histogram:
    """Fill in the cells to which no row added."""
    layout = histogram.layout
    commoner = _commoner_bin(table)
    features = jnp.arange(len(commoner))
    own, rarer, missing = (
        layout.cell_in_node(features, bins) for bins in (commoner, 1 - commoner, layout.size)
    )

    def fill_node(slot: Array, sums: Array) -> tuple[Array, Array]:
        start = slot * layout.per_node
        # A constant feature has no rarer value, and its cell for missing values must count once.
        others = sums[start + missing] + jnp.where(
            (rarer < missing)[:, None], sums[start + rarer], 0
        )
        rest = batch.totals[slot, None, :_CHANNELS] - others
        # A row counts as at least 1, so anything less is rounding.
        occupied = (commoner >= 0) & (rest[:, COUNT] > 0.5)
        return jnp.where(occupied, start + own, layout.capacity), rest

    slots = jnp.arange(len(batch.start), dtype=jnp.int32)
    cells, rest = jax.vmap(fill_node, (0, None))(slots, histogram.sums)
    return dataclasses.replace(histogram, sums=set_in_place(histogram.sums, cells, rest))


class _ByRanks(_LeastSquares):
    """The search with a cell for each row, for the tiny nodes that most of a deep tree consists of.

    Attributes:
        pays: Whether a node takes far fewer cells so than by bins.
    """

    pays: Bool[Array, ""]

    def takes(self, rows: Int[Array, " nodes"]) -> Bool[Array, " nodes"]:
        return self.pays & (rows <= self.layout.widest)

    def choose(self, table: Table, batch: Batch, min_leaf: Array) -> Scored:
        layout = self.layout
        slot = jnp.arange(self.slots, dtype=jnp.int32)
        feature = jnp.arange(table.X.shape[1], dtype=jnp.int32)[None, None]
        tile = batch.tile(slot, batch.start, layout.widest)
        bins = table.bins_at(feature, tile.rows[..., None])
        bins = jnp.where(tile.copies[..., None] > 0, bins, table.n_bins)
        rank = sum((bins[:, i, None] < bins).astype(jnp.int32) for i in range(layout.widest))
        place = jnp.where(bins == table.n_bins, layout.widest, rank)
        cells = slot[:, None, None] * layout.per_node + layout.first[feature] + place
        sums = jnp.zeros((layout.capacity, _CHANNELS), tile.terms.dtype)
        sums = add_at(sums, cells, tile.terms[:, :, None, :_CHANNELS])
        labels = jnp.zeros(layout.capacity, jnp.int32).at[cells].set(bins)
        return self.best_in(Histogram(layout, sums, labels, batch.nodes), table, batch, min_leaf)


def _root_error(table: Table) -> Float[Array, ""]:
    u = jnp.where(table.w > 0, table.y - table.y[jnp.argmax(table.w)], 0) / table.y_scale
    if table.merged is None:
        return weighted_variance(u, table.w) * table.w.sum()
    between = weighted_variance(u + table.merged.shift, table.w) * table.w.sum()
    return between + table.merged.scatter.sum()


def _searches(
    table: Table, least_gain: Array, room: int, lottery: Lottery | None
) -> tuple[Search, ...]:
    n, d = table.X.shape
    choices = profile().tree
    most_per_node = padded_cells(d * (table.n_bins + 1))
    # Every slot pays for sorting the levels of each nominal column, filled or not.
    entries = _CHANNELS * table.n_bins * (d if table.nominal else 1)
    slots = min(slots_for(entries, n), choices.most_slots, -(-choices.most_columns_a_batch // d))
    cells = min(slots * most_per_node, memory.tile_entries() // _TILE_ENTRIES_A_CELL)
    layout = Layout.of(table.bins_used, table.n_bins, cells)
    by_bins = _ByBins(slots, layout, least_gain, lottery, _cells_of_rows(table, layout))
    if room <= 2 * choices.least_leaves_to_rank:
        return (by_bins,)
    slots = slots_for(_CHANNELS * d * choices.most_rows_to_rank, n)
    ranks = Layout.even(d, choices.most_rows_to_rank, slots)
    return _ByRanks(
        slots, ranks, least_gain, lottery, pays=2 * ranks.per_node < layout.per_node
    ), by_bins


@program
def prepare(
    X: Float[Array, "n d"],
    y: Float[Array, " n"],
    w: Float[Array, " n"],
    *,
    repeats: Repeats | None,
    nominal: tuple[int, ...],
    max_bins: int,
    room: int,
    max_depth: Array,
    min_leaf: Array,
    min_split: Array,
    min_gain: Array,
    lottery: Lottery | None,
) -> tuple[Problem, Growth]:
    """What `growth.grow` needs, for a tree of at most `room` nodes."""
    table = tabulate(X, y, w, nominal=nominal, max_bins=max_bins, repeats=repeats)
    least_gain = lax.stop_gradient(min_gain) * _root_error(table)
    searches = _searches(table, least_gain, room, lottery)
    problem = Problem(
        table, min_leaf.astype(X.dtype), max_depth, searches, min_split.astype(X.dtype)
    )
    return problem, growth.seed(problem, room)


@program
def best_first(tree: Growth, most_leaves: Int[Array, ""]) -> Growth:
    """The subtree that grows by always splitting the leaf of greatest ΔR, up to so many leaves."""
    nodes = tree.nodes
    offer = jnp.where(nodes.left >= 0, nodes.gain, -1)

    def split_one(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, keep = state
        best = jnp.argmax(waiting)
        children = jnp.stack([nodes.left[best], nodes.right[best]])
        return waiting.at[best].set(-1).at[children].set(offer[children]), keep.at[best].set(True)

    splits = jnp.minimum(most_leaves - 1, jnp.sum(nodes.left >= 0, dtype=most_leaves.dtype))
    start = jnp.full_like(offer, -1).at[0].set(offer[0]), jnp.zeros(tree.room, bool)
    return growth.prune(tree, lax.fori_loop(jnp.zeros_like(splits), splits, split_one, start)[1])


def prune(table: Table, tree: Growth, complexity: Array) -> Growth:
    """The smallest subtree that minimises R(T) / R(root) + complexity * leaves(T)."""
    nodes = tree.nodes
    leaf_cost = lax.stop_gradient(complexity) * _root_error(table) * (1 + resolution(nodes.gain))

    def lift(sweep: Sweep) -> Sweep:
        """What the best subtree under each node saves, against a leaf in its place."""
        below = sweep.values[nodes.left] + sweep.values[nodes.right]
        saving = jnp.where(nodes.left >= 0, jnp.maximum(nodes.gain - leaf_cost + below, 0), 0)
        return Sweep(saving, (saving > sweep.values).any())

    start = Sweep(jnp.zeros_like(nodes.gain), jnp.bool_(True))
    saving = lax.while_loop(lambda sweep: sweep.changed, lift, start).values
    return growth.prune(tree, saving > 0)


def leaf_means(leaf: Int[Array, " n"], y: Array, w: Array, room: int) -> tuple[Array, Array]:
    """Each leaf's mean and weight, differentiable in y and w. Both are 0 in other nodes."""
    # Differences from any one row of a leaf keep its mean accurate beside an offset.
    origin = jnp.zeros(room, y.dtype)
    origin = origin.at[leaf].set(lax.stop_gradient(y), mode="drop", wrap_negative_indices=False)
    weight = jax.ops.segment_sum(w, leaf, room)
    terms = jnp.where(leaf >= 0, y - origin[leaf], 0) * safe_divide(w, weight[leaf])
    return origin + jax.ops.segment_sum(terms, leaf, room), weight


def importances(nodes: Nodes, d: int) -> Float[Array, " d"]:
    """Each feature's share of the error that the splits remove."""
    by_feature = jax.ops.segment_sum(nodes.gain, nodes.splits.feature, d)
    return safe_divide(by_feature, by_feature.sum())
