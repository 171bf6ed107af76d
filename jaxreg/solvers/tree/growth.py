"""Grow a tree one level at a time, by greedy binary splits.

The rows of each node are kept together, and a level is searched in batches of nodes. So a level
takes time in proportion to its rows and nodes, and memory for only one batch. What makes a split
good is left to a `Search`.
"""

import abc
import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.runtime.prefix import counts_before, take
from jaxreg.runtime.tracing import first_indices
from jaxreg.runtime.uniform import repeat
from jaxreg.solvers import driver
from jaxreg.solvers.tree.batch import Batch
from jaxreg.solvers.tree.splits import Scored, Splits
from jaxreg.solvers.tree.table import COUNT, SQUARES, Table


class Search(eqx.Module):
    """A way to choose the splits of up to `slots` nodes at a time."""

    slots: int = eqx.field(static=True)

    @abc.abstractmethod
    def choose(self, table: Table, batch: Batch, min_leaf: Array) -> Scored:
        """A split for each slot."""

    def nodes_a_batch(self) -> Int[Array, ""]:
        """How many of the slots can be filled, on this table."""
        return jnp.int32(self.slots)

    def takes(self, rows: Int[Array, " nodes"]) -> Bool[Array, " nodes"]:
        """Whether it searches nodes of that many rows."""
        return jnp.ones(len(rows), bool)


class Problem(eqx.Module):
    """The rows and the limits. A node goes to the first of the searches that takes it."""

    table: Table
    min_leaf: Float[Array, ""]
    max_depth: Int[Array, ""]
    searches: tuple[Search, ...]
    min_split: Float[Array, ""] | int = 2


class Nodes(NamedTuple):
    """Each node's split, the error that it saves, and its children, which are -1 in a leaf."""

    splits: Splits
    gain: Float[Array, " nodes"]
    left: Int[Array, " nodes"]
    right: Int[Array, " nodes"]


class Level(NamedTuple):
    """The newest level. Its node `first + i` holds the rows `order[start[i]:stop[i]]`."""

    first: Int[Array, ""]
    start: Int[Array, " width"]
    stop: Int[Array, " width"]


class Growth(driver.State):
    """A tree so far. Nodes are numbered level by level, and `size` of them exist.

    Attributes:
        order: The rows, grouped by the leaf that holds them. Those of weight 0 come first.
        leaf: That leaf, or -1 for a row of weight 0.
    """

    nodes: Nodes
    level: Level
    order: Int[Array, " n"]
    leaf: Int[Array, " n"]

    @property
    def depth(self) -> Int[Array, ""]:
        """A bound on the depth of the tree."""
        return self.info.n_iter

    @property
    def room(self) -> int:
        return len(self.nodes.left)


def most_nodes(leaves: int, max_depth: int | None) -> int:
    """The most nodes in a tree with these limits."""
    return 2 * min(leaves, 1 << min(31 if max_depth is None else max_depth, 31)) - 1


def seed(problem: Problem, room: int) -> Growth:
    """One leaf, with room for that many nodes."""
    table = problem.table
    n = len(table.y)
    rows = jnp.arange(n, dtype=jnp.int32)
    absent = table.count == 0
    absent_before = counts_before(absent)
    n_absent = absent_before[-1]
    place = jnp.where(absent, absent_before[:-1], n_absent + rows - absent_before[:-1])
    childless = jnp.full(room, -1, jnp.int32)
    empty = jnp.zeros((room + 1) // 2, jnp.int32)
    return Growth(
        info=_verdict(jnp.int32(0), problem.max_depth > 0, table),
        size=jnp.int32(1),
        nodes=Nodes(
            Splits.blank(room, table), jnp.zeros(room, table.y.dtype), childless, childless
        ),
        level=Level(jnp.int32(0), empty.at[0].set(n_absent), empty.at[0].set(n)),
        order=_moved(rows, place),
        leaf=jnp.where(rows < n_absent, jnp.int32(-1), 0),
    )


def grow(problem: Problem, tree: Growth) -> Growth:
    """Add levels until no node can split. A tree that a time limit stops is still whole."""
    return driver.run(_add_level, problem, tree)


def _verdict(depth: Array, more: Array, table: Table) -> FitInfo:
    status = jnp.where(more, Status.RUNNING, Status.CONVERGED)
    return FitInfo.of(status, depth, jnp.zeros((), table.y.dtype))


def _moved(values: Array, place: Int[Array, " n"]) -> Array:
    """`values`, each at its place in a permutation."""
    return jnp.zeros_like(values).at[place].set(values, unique_indices=True)


def _search_level(problem: Problem, tree: Growth, member: Int[Array, " n"]) -> Scored:
    """The split of each node of the newest level. `member` is each row's node in that level."""
    table, level = problem.table, tree.level
    width = len(level.start)
    origin = table.y[tree.order[level.start]]
    terms = table.terms(tree.order, origin[member])
    totals = jax.ops.segment_sum(terms, member, width)

    def run(search: Search, chosen: Array, found: Scored) -> Scored:
        queue = first_indices(chosen, width)
        at_once = search.nodes_a_batch()
        slot = jnp.arange(search.slots, dtype=jnp.int32)

        def one_batch(i: Array, found: Scored) -> Scored:
            turn = jnp.where(slot < at_once, i * at_once + slot, width)
            nodes = queue.at[turn].get(mode="fill", fill_value=width)
            batch = Batch(
                order=tree.order,
                terms=terms,
                start=level.start.at[nodes].get(mode="fill", fill_value=0),
                stop=level.stop.at[nodes].get(mode="fill", fill_value=0),
                totals=totals.at[nodes].get(mode="fill", fill_value=0),
                nodes=jnp.sum(nodes < width, dtype=jnp.int32),
            )
            new = search.choose(table, batch, problem.min_leaf)
            return jax.tree.map(lambda a, b: a.at[nodes].set(b, mode="drop"), found, new)

        return repeat(-(-chosen.sum(dtype=jnp.int32) // at_once), one_batch, found)

    rows = level.stop - level.start
    least_count = jnp.maximum(2 * problem.min_leaf, problem.min_split)
    waiting = (rows > 1) & (totals[:, SQUARES] > 0) & (totals[:, COUNT] >= least_count)
    found = Scored(Splits.blank(width, table), jnp.full(width, -1, terms.dtype))
    for search in problem.searches:
        chosen = waiting & search.takes(rows)
        found = run(search, chosen, found)
        waiting &= ~chosen
    return found


def _add_level(problem: Problem, tree: Growth, capacity: int) -> Growth:
    """Split the nodes of the newest level, and move the rows of each to its two children."""
    table = problem.table
    first, start, stop = tree.level
    width = len(start)
    in_level = tree.leaf >= first
    member = jnp.where(in_level, tree.leaf - first, width)
    splits, gain = _search_level(problem, tree, member)

    leftward = splits.send_left(member, table.X, tree.order, table.nominal)
    left_before = counts_before(leftward)
    middle = start + left_before[stop] - left_before[start]
    divides = (gain >= 0) & (start < middle) & (middle < stop)
    rank = counts_before(divides)[:-1]
    divides &= tree.size + 2 * (rank + 1) <= tree.room
    pairs = divides.sum(dtype=jnp.int32)

    # In the next level, all left children come before all right ones.
    children = Nodes(splits, gain, left=tree.size + rank, right=tree.size + pairs + rank)
    parents = jnp.where(divides, first + jnp.arange(width, dtype=jnp.int32), tree.room)
    nodes = jax.tree.map(lambda a, b: a.at[parents].set(b, mode="drop"), tree.nodes, children)
    in_next_level = jnp.where(divides[None], jnp.stack([rank, pairs + rank]), width)

    def by_child(of_left: Array, of_right: Array) -> Array:
        values = jnp.stack([of_left, of_right])
        return jnp.zeros_like(start).at[in_next_level].set(values, mode="drop")

    # A stable partition within each node's rows.
    own = jnp.minimum(member, width - 1)
    moves = in_level & take(divides, own)
    position = jnp.arange(len(own), dtype=jnp.int32)
    left_rank = left_before[:-1] - take(left_before[start], own)
    right_rank = position - take(start, own) - left_rank
    place = jnp.where(leftward, take(start, own) + left_rank, take(middle, own) + right_rank)
    child = jnp.where(position < take(middle, own), 0, pairs) + take(children.left, own)

    depth = tree.depth + 1
    return Growth(
        info=_verdict(depth, (pairs > 0) & (depth < problem.max_depth), table),
        size=tree.size + 2 * pairs,
        nodes=nodes,
        level=Level(tree.size, by_child(start, middle), by_child(middle, stop)),
        order=_moved(tree.order, jnp.where(moves, place, position)),
        leaf=jnp.where(moves, child, tree.leaf),
    )


def leaf_of_each_row(table: Table, tree: Growth) -> Int[Array, " n"]:
    """The leaf of each row as it was given, or -1 for a row of weight 0."""
    leaf = _moved(tree.leaf, tree.order)
    if table.merged is None:
        return leaf
    return leaf.at[table.merged.row].get(mode="fill", fill_value=-1)


def parents_of(nodes: Nodes) -> Int[Array, " nodes"]:
    """Each node's parent. The root, and any unused node, is its own."""
    numbers = jnp.arange(len(nodes.left), dtype=jnp.int32)
    children = jnp.stack([nodes.left, nodes.right])
    return numbers.at[children].set(numbers[None], mode="drop", wrap_negative_indices=False)


class Sweep(NamedTuple):
    """A value for each node, and whether the last pass over the tree changed any."""

    values: Array
    changed: Bool[Array, ""]


def prune(tree: Growth, keep: Bool[Array, " nodes"]) -> Growth:
    """Make a leaf of each highest node whose split is not kept."""
    nodes = tree.nodes
    numbers = jnp.arange(len(keep), dtype=jnp.int32)
    parent = parents_of(nodes)

    def descend(sweep: Sweep) -> Sweep:
        above = sweep.values[parent]
        home = jnp.where((above == parent) & keep[parent], numbers, above)
        return Sweep(home, (home != sweep.values).any())

    # A node's home is itself if it stays, or else the ancestor that becomes a leaf.
    home = lax.while_loop(lambda s: s.changed, descend, Sweep(numbers, jnp.bool_(True))).values
    keep &= (home == numbers) & (nodes.left >= 0)
    nodes = nodes._replace(
        gain=jnp.where(keep, nodes.gain, 0),
        left=jnp.where(keep, nodes.left, -1),
        right=jnp.where(keep, nodes.right, -1),
    )
    return dataclasses.replace(
        tree, nodes=nodes, leaf=jnp.where(tree.leaf >= 0, home[tree.leaf], -1)
    )
