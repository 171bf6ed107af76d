"""The rules for trees. The splits stay as they are, and the leaves are fitted without the row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.core.checks import Data
from jaxreg.core.hyper import cast
from jaxreg.design import sum_over_tiles
from jaxreg.models.model_tree import ModelTree, ModelTreeFit
from jaxreg.models.tree import RegressionTree, RegressionTreeFit
from jaxreg.models.tree_base import TreeFit
from jaxreg.runtime import program
from jaxreg.runtime.linalg import eps_of, safe_divide
from jaxreg.selection.study import Side
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.held_out.problem import HeldOut, is_lost
from jaxreg.solvers.tree import moments
from jaxreg.solvers.tree.splits import keep_where
from jaxreg.solvers.tree.table import column_mask, row_counts


def _parents(tree: TreeFit) -> Int[Array, " nodes"]:
    """Each node's parent. The root is its own, and so is a node that is not in the tree."""
    nodes = jnp.arange(len(tree.left), dtype=jnp.int32)

    def adopt(parent: Array) -> Array:
        reached = (nodes == 0) | (parent != nodes)
        for child in (tree.left, tree.right):
            parent = parent.at[jnp.where(reached & (child > 0), child, len(nodes))].set(
                nodes, mode="drop"
            )
        return parent

    # A pruned node may still name its children, so only a walk from the root can tell.
    start = nodes, adopt(nodes)
    return lax.while_loop(lambda p: jnp.any(p[0] != p[1]), lambda p: (p[1], adopt(p[1])), start)[1]


@program
def _means_without(tree: RegressionTreeFit, data: Data) -> HeldOut:
    leaf = tree._leaves(data.X)
    alone = jax.ops.segment_sum((data.w > 0).astype(jnp.int32), leaf, len(tree.left))[leaf] == 1
    others = jnp.where(alone, 0, tree.weight[leaf] - data.w)
    mean = tree.value[leaf] + (tree.value[leaf] - data.y) * safe_divide(data.w, others)
    # A row that is a leaf by itself takes its split with it, and goes down the other side.
    parent = _parents(tree)[leaf]
    sibling = jnp.where(leaf == 0, 0, tree.left[parent] + tree.right[parent] - leaf)
    mean = jnp.where(alone, tree.value[tree._leaves(data.X, start=sibling)], mean)
    return HeldOut(mean, doubtful=~alone & is_lost(safe_divide(others, tree.weight[leaf])))


def regression_tree(model: RegressionTree, fitted: RegressionTreeFit, rows: Side) -> HeldOut:
    return _means_without(fitted, rows.data)


class _Nodes(NamedTuple):
    """Each node's own linear model, in the variables [x, y] over their ranges."""

    rows: Float[Array, " nodes"]
    weight: Float[Array, " nodes"]
    mean: Float[Array, "nodes d+1"]
    slopes: Float[Array, "nodes d"]
    inverse: Float[Array, "nodes d d"]
    """Of the scatter of the model's terms, with its ridge."""


def _node_models(
    model: ModelTree, tree: ModelTreeFit, U: Array, w: Array, leaf: Array, depth: int
) -> _Nodes:
    """The fit keeps only the blend of these, so they are found again."""
    room, q = len(tree.left), U.shape[1]
    weight = jax.ops.segment_sum(w, leaf, room)
    mean = safe_divide(jax.ops.segment_sum(w[:, None] * U, leaf, room), weight[:, None])

    def products(w: Array, U: Array, leaf: Array) -> Array:
        U = U - mean[leaf]
        return jax.ops.segment_sum((U * w[:, None])[:, :, None] * U[:, None, :], leaf, room)

    def merge_children(
        _: Array, state: tuple[Array, moments.Moments]
    ) -> tuple[Array, moments.Moments]:
        (left_rows, left), (right_rows, right) = (
            jax.tree.map(lambda a, side=side: a[side], state) for side in (tree.left, tree.right)
        )
        share = safe_divide(right.weight, left.weight + right.weight)
        gap = right.mean - left.mean
        between = (gap * (left.weight * share)[:, None])[:, :, None] * gap[:, None, :]
        merged = moments.Moments(
            weight=left.weight + right.weight,
            mean=left.mean + share[:, None] * gap,
            scatter=left.scatter + right.scatter + between,
        )
        return keep_where(tree.left >= 0, (left_rows + right_rows, merged), state)

    scatter = sum_over_tiles(products, w, U, leaf, width=q * q // 4)
    leaves = jax.ops.segment_sum(row_counts(w), leaf, room), moments.Moments(weight, mean, scatter)
    rows, (weight, mean, scatter) = lax.fori_loop(0, depth, jax.checkpoint(merge_children), leaves)
    numeric = ~column_mask(tree.nominal, q - 1)

    def fit(scatter: Array, rows: Array, weight: Array) -> tuple[Array, Array]:
        varies = jnp.diagonal(scatter) > 16 * eps_of(w) ** 2 * weight
        scatter = jnp.where(varies[:, None] & varies[None], scatter, 0)
        found = moments.node_model(scatter, rows, numeric, model.alpha)
        R, unit = moments.correlations(scatter, found.slopes != 0)
        ridge = safe_divide(model.alpha * found.error, rows * scatter[-1, -1])
        unit = jnp.where(found.slopes != 0, unit[:-1], 0)
        return found.slopes, -moments.swept(R, ridge)[:-1, :-1] * unit[:, None] * unit[None]

    return _Nodes(rows, weight, mean, *jax.vmap(fit)(scatter, rows, weight))


@program
def _lines_without(model: ModelTree, tree: ModelTreeFit, data: Data) -> HeldOut:
    """The row leaves the model of each node above it, and smoothing blends their changes."""
    model, w = cast(model, data.w.dtype), data.w
    variables = moments.Variables.of(data.X, data.y, w)
    U = variables.about(held(variables.values[jnp.argmax(w)]), jnp.arange(len(w)))[:, :-1]
    leaf, parents = tree._leaves(data.X), _parents(tree)
    depth = min(int(model.max_depth), len(parents) // 2)
    nodes = _node_models(model, tree, U, w, leaf, depth)

    def change_in(node: Array) -> tuple[Array, Array]:
        centred = U - nodes.mean[node]
        x = centred[:, :-1]
        residual = centred[:, -1] - jnp.sum(x * nodes.slopes[node], axis=1)
        spread = jnp.sum(x[:, :, None] * nodes.inverse[node] * x[:, None, :], axis=(1, 2))
        room = 1 - w * (safe_divide(1.0, nodes.weight[node]) + spread)
        return residual - residual / jnp.where(is_lost(room), 1, room), is_lost(room)

    def climb(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        node, change, doubtful = state
        pull = jnp.where(
            node > 0, safe_divide(model.smoothing, nodes.rows[node] + model.smoothing), 0
        )
        above, lost = change_in(parents[node])
        return parents[node], change + pull * (above - change), doubtful | lost

    def climb_if_needed(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return lax.cond(jnp.any(state[0] > 0), climb, lambda state: state, state)

    _, change, doubtful = lax.fori_loop(0, depth, climb_if_needed, (leaf, *change_in(leaf)))
    offsets = jnp.where(jnp.isnan(data.X), tree.fill[None], data.X) - tree.anchor[leaf]
    line = tree.value[leaf] + jnp.sum(tree.coef[leaf] * offsets, axis=1)
    line = line + change * variables.scale[-2]
    return HeldOut(jnp.clip(line, tree.low[leaf], tree.high[leaf]), doubtful)


def model_tree(model: ModelTree, fitted: ModelTreeFit, rows: Side) -> HeldOut:
    """Each node keeps its terms and its ridge, and each leaf its range."""
    return _lines_without(model, fitted, rows.data)
