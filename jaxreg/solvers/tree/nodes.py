"""What the training rows say of every node of a finished tree, and its weakest links.

The symbols are those of `cart`. A split t with the subtree T_t under it is worth
g(t) = (R(t) - R(T_t)) / (leaves(T_t) - 1) a leaf. Pruning the split of least g, again and again,
gives every T(a): that is Breiman, Friedman, Olshen and Stone's weakest-link cutting.

A tree is two arrays, `left` and `right`, which are -1 in a leaf and in an unused node.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime import program
from jaxreg.runtime.linalg import per_row, safe_divide
from jaxreg.solvers.tree.cart import leaf_means


class Statistics(NamedTuple):
    rows: Int[Array, " nodes"]
    weight: Float[Array, " nodes"]
    mean: Float[Array, " nodes"]
    error: Float[Array, " nodes"]
    """R(t)."""
    depth: Int[Array, " nodes"]
    place: Int[Array, " nodes"]
    """Its number when each node is followed by its left subtree, and then by its right one."""


def _settled(update: Callable[[Array], Array], start: Array) -> Array:
    """Repeat `update` until nothing changes. Each pass settles one more level of the tree."""

    def changed(pair: tuple[Array, Array]) -> Array:
        return ~jnp.array_equal(*pair, equal_nan=True)

    return lax.while_loop(changed, lambda pair: (pair[1], update(pair[1])), (start, update(start)))[
        1
    ]


def _subtree_sums(left: Array, right: Array, own: Array) -> Array:
    is_split = per_row(left >= 0, own)
    return _settled(lambda sums: own + jnp.where(is_split, sums[left] + sums[right], 0), own)


def _parents(left: Array, right: Array) -> Int[Array, " nodes"]:
    """-1 for the root and for unused nodes."""
    numbers = jnp.arange(len(left), dtype=left.dtype)
    children = jnp.stack([left, right])
    none = jnp.full_like(left, -1)
    return none.at[children].set(numbers[None], mode="drop", wrap_negative_indices=False)


@program
def statistics(left: Array, right: Array, leaf: Int[Array, " n"], y: Array, w: Array) -> Statistics:
    """Of each node, given the leaf of each row."""
    room = len(left)
    is_split = left >= 0
    leaf = jnp.where(w > 0, leaf, -1)
    mean, weight = leaf_means(leaf, y, w, room)
    within = jax.ops.segment_sum(w * (y - mean[leaf]) ** 2, leaf, room)
    weight = _subtree_sums(left, right, weight)
    share = jnp.where(is_split, safe_divide(weight[right], weight), 0)
    mean = _settled(lambda m: jnp.where(is_split, m[left] + share * (m[right] - m[left]), m), mean)
    between = weight[left] * share * (mean[right] - mean[left]) ** 2

    ones = jnp.ones_like(left)
    rows = jax.ops.segment_sum(jnp.ones_like(leaf, left.dtype), leaf, room)
    count, size = _subtree_sums(left, right, jnp.stack([rows, ones], axis=1)).T
    parent = _parents(left, right)
    is_right = right[parent] == jnp.arange(room)
    steps = jnp.stack([ones, 1 + jnp.where(is_right, size[left[parent]], 0)], axis=1)
    has_parent = parent[:, None] >= 0
    depth, place = _settled(lambda a: jnp.where(has_parent, a[parent] + steps, 0), 0 * steps).T
    error = _subtree_sums(left, right, within + between)
    return Statistics(count, weight, mean, error, depth, place)


class Forks(NamedTuple):
    """How each split divides rows, if they may lack its feature."""

    is_known: Bool[Array, " nodes"]
    column: Int[Array, " nodes"]
    """Where the points hold its feature, if that is known."""
    threshold: Float[Array, " nodes"]
    weight: Float[Array, " nodes"]


@program
def partial_dependence(
    left: Array, right: Array, value: Array, forks: Forks, points: Float[Array, "m known"]
) -> Float[Array, " m"]:
    """The mean prediction at each point, if a split on an unknown feature divides it by weight."""
    by_weight = safe_divide(forks.weight[left], forks.weight)

    def at(point: Array) -> Array:
        to_left = jnp.where(forks.is_known, point[forks.column] <= forks.threshold, by_weight)

        def lift(mean: Array) -> Array:
            return jnp.where(left >= 0, to_left * mean[left] + (1 - to_left) * mean[right], mean)

        return _settled(lift, value)[0]

    return lax.map(at, points)


class Path(NamedTuple):
    """Its first `length` entries are the whole tree and then each pruned one, down to the root."""

    cost: Float[Array, " nodes"]
    """The least a at which that tree is T(a)."""
    error: Float[Array, " nodes"]
    """R(T)."""
    length: Int[Array, ""]


class _Cutting(NamedTuple):
    saving: Float[Array, " nodes"]
    """R(t) - R(T_t)."""
    splits: Int[Array, " nodes"]
    """leaves(T_t) - 1, or 0 for a node that has been cut off."""
    path: Path


@program
def weakest_links(left: Array, right: Array, error: Float[Array, " nodes"]) -> Path:
    """The path of cost-complexity pruning, given each R(t). The nodes are in depth-first order."""
    is_split = left >= 0
    numbers = jnp.arange(len(left), dtype=left.dtype)
    gain = jnp.where(is_split, jnp.maximum(error - error[left] - error[right], 0), 0)
    splits = _subtree_sums(left, right, is_split.astype(left.dtype))
    last_below = numbers + 2 * splits

    def cut(state: _Cutting) -> _Cutting:
        worth = jnp.where(state.splits > 0, state.saving / state.splits, jnp.inf)
        t = jnp.argmin(worth)
        above = (numbers < t) & (t <= last_below)
        below = (t <= numbers) & (numbers <= last_below[t])
        cost, total, k = state.path
        return _Cutting(
            saving=state.saving - above * state.saving[t],
            splits=jnp.where(below, 0, state.splits - above * state.splits[t]),
            path=Path(
                cost.at[k].set(jnp.maximum(worth[t], cost[k - 1])),
                total.at[k].set(total[k - 1] + state.saving[t]),
                k + 1,
            ),
        )

    zero = jnp.zeros_like(error)
    whole = Path(zero, zero.at[0].set(jnp.sum(jnp.where(is_split, 0, error))), jnp.int32(1))
    start = _Cutting(_subtree_sums(left, right, gain), splits, whole)
    return lax.while_loop(lambda state: state.splits[0] > 0, cut, start).path
