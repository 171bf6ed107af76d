"""Passes over the rows of a batch of nodes, in tiles of a static size.

A batch has a static number of slots, each for one node. A node's rows are padded to whole blocks,
and a tile is a static number of blocks. So a pass takes time in proportion to the batch's rows.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime import memory, sequential
from jaxreg.runtime.device import profile
from jaxreg.runtime.prefix import add_at, take
from jaxreg.runtime.sequential import Lists
from jaxreg.runtime.tracing import with_row
from jaxreg.runtime.uniform import repeat
from jaxreg.solvers.tree.histogram import Histogram, Layout
from jaxreg.solvers.tree.table import COUNT, SQUARES, WEIGHT, resolution

T = TypeVar("T")

_ARRAYS_A_BATCH = 8
"""A search holds about this many arrays as large as its largest."""


class Tile(NamedTuple):
    """Rows in blocks that each belong to one slot. The terms of padding are 0.

    Attributes:
        variables: What a `Passes` was asked to store with the rows, if anything.
    """

    slot: Int[Array, " blocks"]
    rows: Int[Array, "blocks block"]
    terms: Float[Array, "blocks block 4"]
    variables: Float[Array, "blocks q block"]

    @property
    def copies(self) -> Float[Array, "blocks block"]:
        return self.terms[..., COUNT]

    @property
    def w(self) -> Float[Array, "blocks block"]:
        return self.terms[..., WEIGHT]


class Batch(NamedTuple):
    """Some nodes of one level. Slot i holds the rows `order[start[i]:stop[i]]`.

    Attributes:
        terms: The rows' terms, in that order too. Deviations are from the first row of the node.
        totals: Each node's sums of them.
        nodes: How many of the slots are filled.
    """

    order: Int[Array, " n"]
    terms: Float[Array, "n 4"]
    start: Int[Array, " slots"]
    stop: Int[Array, " slots"]
    totals: Float[Array, "slots 4"]
    nodes: Int[Array, ""]

    @property
    def origin(self) -> Int[Array, " slots"]:
        """A row of each node. Sums of differences from it are accurate beside any offset."""
        return self.order[self.start]

    @property
    def spread(self) -> Float[Array, " slots"]:
        """Each node's squared error about its origin."""
        return self.totals[:, SQUARES]

    @property
    def noise(self) -> Float[Array, " slots"]:
        """The gain that rounding alone can give a split."""
        return resolution(self.spread) ** 2 * self.spread

    def tile(self, slot: Array, first: Int[Array, " blocks"], block: int) -> Tile:
        """Blocks that start at the given places in the order, and end with their slots."""
        places = first[:, None] + jnp.arange(block, dtype=jnp.int32)[None]
        real = places < self.stop[slot][:, None]
        # Padding repeats the last row, which, unlike a row of weight 0, holds sound values.
        places = jnp.where(real, places, len(self.order) - 1)
        return Tile(
            slot=jnp.where(real[:, 0], slot, 0),
            rows=take(self.order, places),
            terms=jnp.where(real[..., None], take(self.terms, places), 0),
            variables=jnp.zeros((len(slot), 0, block), self.terms.dtype),
        )


Column = Callable[[Array], tuple[Int[Array, "blocks block"], Float[Array, "blocks block channels"]]]
"""From a column's number to each row's cell within its node, and the values to add there."""


def slots_for(entries: int, n: int) -> int:
    """How many nodes of a table of n rows fit a batch, when each takes that many entries."""
    by_memory = memory.tile_entries() // (_ARRAYS_A_BATCH * entries)
    return max(1, min(by_memory, n // profile().tree.least_rows_a_slot))


class Passes:
    """Sums over a batch's rows.

    Args:
        d: The number of features, which limits the rows of a tile.
        variables: Further values for a tile's rows. With it, all tiles are built once and stored,
            because gathering rows costs more than the arithmetic of a pass.
    """

    def __init__(
        self,
        batch: Batch,
        d: int,
        variables: Callable[[Tile], Array] | None = None,
    ) -> None:
        n = len(batch.order)
        choices = profile().tree
        block = choices.rows_a_block
        most_rows = memory.tile_entries() // (choices.row_tiles_a_tile * (d + 2))
        most_blocks = -(-n // block) + len(batch.start)
        useful_rows = most_blocks * block if choices.tile_holds_a_batch else n
        self._batch = batch
        self._block = block
        self._blocks_a_tile = max(1, min(most_rows, useful_rows) // block)
        self._most_tiles = -(-most_blocks // self._blocks_a_tile)
        blocks = (batch.stop - batch.start + block - 1) // block
        self._stop_block = jnp.cumsum(blocks, dtype=jnp.int32)
        self._first_block = self._stop_block - blocks
        self._stored = None if variables is None else self._store(variables)

    def _gather(self, i: Array) -> Tile:
        block = i * self._blocks_a_tile + jnp.arange(self._blocks_a_tile, dtype=jnp.int32)
        slot = jnp.sum(self._stop_block[None, :-1] <= block[:, None], axis=1, dtype=jnp.int32)
        first = self._batch.start[slot] + (block - self._first_block[slot]) * self._block
        return self._batch.tile(slot, first, self._block)

    def _each_tile(self, update: Callable[[Array, T], T], start: T) -> T:
        tiles = -(-self._stop_block[-1] // self._blocks_a_tile)
        return repeat(1 if self._most_tiles == 1 else tiles, update, start)

    def _store(self, variables: Callable[[Tile], Array]) -> Tile:
        def build(i: Array) -> Tile:
            tile = self._gather(i)
            return tile._replace(variables=variables(tile))

        def put(i: Array, stored: Tile) -> Tile:
            return jax.tree.map(lambda a, b: with_row(a, i, b), stored, build(i))

        shapes = jax.eval_shape(build, jnp.int32(0))
        empty = jax.tree.map(lambda a: jnp.zeros((self._most_tiles, *a.shape), a.dtype), shapes)
        return self._each_tile(put, empty)

    def _tile(self, i: Array) -> Tile:
        if self._stored is None:
            return self._gather(i)
        return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, i, 0, False), self._stored)

    def total(
        self, add: Callable[[Array, Tile], Array], shape: tuple[int, ...], start: float = 0
    ) -> Array:
        """Fold `add` over the tiles, from an array that is filled with `start`."""
        first = jnp.full(shape, start, self._batch.terms.dtype)
        return self._each_tile(lambda i, total: add(total, self._tile(i)), first)

    def histogram(
        self, layout: Layout, term: Callable[[Tile], Column], columns: int, channels: int
    ) -> Histogram:
        """Sum values by cell, where `term` gives each column's cells and values."""

        def add(sums: Array, tile: Tile) -> Array:
            column = term(tile)
            node_start = tile.slot[:, None] * layout.per_node

            def add_column(j: Array, sums: Array) -> Array:
                cells, values = column(j)
                return add_at(sums, node_start + cells, values)

            if not profile().tree.scatters_all_columns:
                return repeat(columns, add_column, sums)
            cells, values = jax.vmap(column)(jnp.arange(columns, dtype=jnp.int32))
            return add_at(sums, node_start[None] + cells, values)

        sums = self.total(add, (layout.capacity, channels))
        return Histogram(layout, sums, layout.place, self._batch.nodes)


RowCells: TypeAlias = Lists | Array
"""A list for each row, or a (d, n) array in which a row that adds nothing has the spare cell."""


def list_cells(layout: Layout, cells: Int[Array, "n d"], adds: Bool[Array, "n d"]) -> RowCells:
    """For `sum_terms`: the cells to which each row adds, counted from the start of its node."""
    spare = (layout.per_node - 1).astype(cells.dtype)
    if profile().tree.lists_cells(*cells.shape):
        return Lists(*sequential.listed(cells, adds, spare))
    return jnp.where(adds, cells, spare).T


def sum_terms(batch: Batch, layout: Layout, cells: RowCells, channels: int) -> Histogram:
    """The histogram of the first few terms, where each row adds them to the cells that it lists."""
    if isinstance(cells, Lists):
        runs = sequential.Runs(
            rows=batch.order,
            values=batch.terms,
            start=batch.start,
            stop=batch.stop,
            offset=jnp.arange(len(batch.start), dtype=jnp.int32) * layout.per_node,
        )
        empty = jnp.zeros((layout.capacity, channels), batch.terms.dtype)
        return Histogram(layout, sequential.add_runs(empty, cells, runs), layout.place, batch.nodes)

    def term(tile: Tile) -> Column:
        values = tile.terms[..., :channels]
        return lambda j: (take(cells, (j, tile.rows)).astype(jnp.int32), values)

    d = len(cells)
    return Passes(batch, d).histogram(layout, term, d, channels)
