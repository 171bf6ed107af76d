"""The device's choices for growing trees."""

import dataclasses

from jaxreg.runtime.profiles.choice import choice


@dataclasses.dataclass(frozen=True)
class TreeChoices:
    """How rows, nodes and the cells of histograms are taken in turn."""

    least_rows_to_merge: int = choice(cpu=8192, gpu=1 << 62)
    """From this many rows, an eager `RegressionTree` looks for repeated rows. Not measured."""
    most_columns_to_merge: int = choice(cpu=16, gpu=16)
    """With more columns it does not look, as the search reads all of X. Not measured."""
    least_merged_rows: int = choice(cpu=2048, gpu=2048)
    """Merged rows are padded to a power of two, and at least to this. Not measured."""

    skips_idle_work: bool = choice(cpu=True, gpu=False)
    """Whether a loop over columns ends where the data allow, or always takes every column.

    A GPU waits for the host at each step of a loop whose length is not static.
    """
    entries_a_summary: int = choice(cpu=1 << 13, gpu=1 << 26)
    """Entries of X in one step of a pass that sums up every column. Not measured."""
    rows_to_pair_sorts: int = choice(cpu=20_000, gpu=20_000)
    """With more rows, columns are binned two at a time: XLA gives one sort only one thread."""

    sums_in_sequence: bool = choice(cpu=True, gpu=False)
    """Whether running sums are a plain loop, or a parallel scan.

    XLA makes one kernel of such a loop on a CPU. A GPU would launch a kernel for each step.
    """
    least_rows_to_scatter: int = choice(cpu=1 << 16, gpu=0)
    """From this many rows, CART fills a narrow table's histograms by XLA's scatter, not a loop.

    JAX 0.10 gives large programs a code generator that is quick at scatters and slow at such loops.
    The threshold is not measured.
    """
    most_columns_to_scatter: int = choice(cpu=16, gpu=16)
    """What counts as narrow there. Not measured."""
    scatters_all_columns: bool = choice(cpu=False, gpu=True)
    """Whether one scatter fills a histogram, or one for each column.

    On a CPU, XLA would first copy the rows' values for every column.
    """
    unrolled_sweeps: int = choice(cpu=1, gpu=12)
    """The pivots of a model tree's linear fits that are compiled as one step of their loop."""
    cells_a_chunk: int = choice(cpu=1 << 11, gpu=1 << 26)
    """Cells of a histogram whose cuts are scored at once. Not measured."""

    least_rows_a_slot: int = choice(cpu=32, gpu=8)
    """A batch has room for at most one node for this many rows of the table.

    A CPU pays for every slot, and most levels of a short table's tree have few nodes.
    """
    most_slots: int = choice(cpu=64, gpu=2048)
    """The most nodes in one batch of CART's search by bins. Not measured."""
    most_columns_a_batch: int = choice(cpu=4096, gpu=1 << 20)
    """The same bound on nodes times columns, as empty slots cost for each column. Not measured."""
    most_rows_to_rank: int = choice(cpu=16, gpu=16)
    """A node of up to this many rows can take a cell for each row, not each bin. Not measured."""
    least_leaves_to_rank: int = choice(cpu=1024, gpu=1024)
    """With room for no more leaves, that search takes longer to compile than it could save."""

    rows_a_block: int = choice(cpu=32, gpu=32)
    """In a tile, each node's rows are padded to a multiple of this. Not measured."""
    row_tiles_a_tile: int = choice(cpu=48, gpu=8)
    """Rows take tiles this many times smaller than `tile_entries`.

    A CPU's must stay in its cache, with all that is computed from them. Not measured.
    """
    tile_holds_a_batch: bool = choice(cpu=False, gpu=True)
    """Whether a tile grows to hold any batch with its padding, so that a pass needs no loop."""

    def lists_cells(self, n: int, d: int) -> bool:
        """Whether CART fills the histograms of an n by d table by a loop over each row's cells."""
        long_and_narrow = n >= self.least_rows_to_scatter and d <= self.most_columns_to_scatter
        return self.sums_in_sequence and not long_and_narrow
