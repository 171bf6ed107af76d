"""Regression trees."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import Data
from jaxreg.core.hyper import NON_NEGATIVE, Hyper, hyper, option
from jaxreg.models import tree_base
from jaxreg.models.tree_base import TreeFit
from jaxreg.runtime import program, shapes
from jaxreg.runtime.linalg import safe_divide
from jaxreg.solvers.derivatives import entering
from jaxreg.solvers.driver import step_limit
from jaxreg.solvers.tree import cart, growth
from jaxreg.solvers.tree.table import Table, find_repeats, held_fixed

_FEW_ROWS = 1024
"""A table of no more rows gets room for a tree of any depth, so that all depths share code."""


class RegressionTreeFit(TreeFit):
    """A tree with a mean in each leaf.

    Attributes:
        feature_importances: Each feature's share of the squared error that the splits remove.
    """

    feature_importances: Float[Array, " d"]

    _by_feature = (*TreeFit._by_feature, "feature_importances")

    def _predict(self, X: Array) -> Array:
        return self.value[self._leaves(X)]


class RegressionTree(Model[RegressionTreeFit]):
    """CART: each split cuts the squared error most, and each leaf predicts its mean.

    The grown tree is then pruned to the smallest subtree that minimises
    `(weighted squared error) / (that of the root) + complexity * (number of leaves)`.

    Args:
        max_depth: The most splits between the root and a leaf; None for no limit.
        min_samples_leaf: The fewest rows in a leaf. A row counts as its weight, and at least as 1.
        min_gain: The least share of the root's squared error that a split must remove.
        complexity: Pruning minimises the share of that error left, plus this much for each leaf.
        max_bins: A feature with at most this many distinct values is split exactly.
        nominal: The columns that hold labels, and are split by sets of levels.
        min_samples_split: The fewest rows in a node that is split.
        max_leaves: If given, the splits of greatest gain are made first, up to so many leaves.
        max_features: If given, each node tries so many features, drawn with the fit's `key`. If
            none of them can split it, it tries all.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.RegressionTree(max_depth=2).fit(X, y)
        >>> int(fitted.size), int(np.argmax(fitted.feature_importances))
        (4, 1)
    """

    max_depth: int | None = option(None, least=0)
    min_samples_leaf: int = option(1, least=1)
    min_gain: Hyper = hyper(NON_NEGATIVE, 0.0)
    complexity: Hyper = hyper(NON_NEGATIVE, 0.0)
    max_bins: int = option(255, least=2)
    nominal: tuple[int, ...] = tree_base.nominal_columns()
    min_samples_split: int = option(2, least=2)
    max_leaves: int | None = option(None, least=1)
    max_features: int | None = option(None, least=1)

    allow_missing = True

    _ladder = shapes.MANY_PASSES

    def _fit(self, data: Data, key: PRNGKeyArray) -> RegressionTreeFit:
        return tree_base.compacted(self._prepare(data, key)(self.complexity))

    def _prepare(self, data: Data, key: PRNGKeyArray) -> Callable[[Hyper], RegressionTreeFit]:
        """Grow the tree. The result prunes it for a given complexity."""
        n, d = data.X.shape
        name = type(self).__name__
        tree_base.check_settings(name, d, self.nominal, self.max_bins)
        repeats = find_repeats(data.X, data.w)
        rows = n if repeats is None else repeats.room
        room = growth.most_nodes(rows, self.max_depth if rows > _FEW_ROWS else None)
        level_sets = self.max_bins // 16 if self.nominal else 0
        tree_base.check_memory(
            name, data.X, self.max_bins, node_entries=room * (16 + level_sets), limit="max_depth"
        )
        lottery = None
        if self.max_features is not None:
            lottery = cart.Lottery(key, step_limit(self.max_features))
        problem, tree = cart.prepare(
            *held_fixed(data.X, data.y, data.w),
            repeats=repeats,
            nominal=self.nominal,
            max_bins=int(self.max_bins),
            room=room,
            max_depth=step_limit(n if self.max_depth is None else self.max_depth),
            min_leaf=step_limit(self.min_samples_leaf),
            min_split=step_limit(self.min_samples_split),
            min_gain=self.min_gain,
            lottery=lottery,
        )
        tree_base.check_levels(name, problem.table)
        tree = tree_base.trimmed(growth.grow(problem, tree), self.min_samples_leaf)
        if self.max_leaves is not None:
            tree = cart.best_first(tree, step_limit(self.max_leaves))
        return functools.partial(_finish, problem.table, tree, data)


@program
def _finish(table: Table, tree: growth.Growth, data: Data, complexity: Hyper) -> RegressionTreeFit:
    tree = cart.prune(table, tree, complexity)
    leaf = growth.leaf_of_each_row(table, tree)
    value, weight = cart.leaf_means(leaf, data.y, data.w, tree.room)
    fitted = RegressionTreeFit(
        value=value,
        weight=weight,
        feature_importances=cart.importances(tree.nodes, data.X.shape[1]),
        **tree_base.structure(table, tree),
    )
    return dataclasses.replace(fitted, value=entering(value, data, fitted, effect=_pull))


def _pull(u: Array, data: Data, fitted: RegressionTreeFit) -> Float[Array, " nodes"]:
    """How rows of the small weights u move the means of the leaves that they reach."""
    leaf = fitted._leaves(data.X)
    terms = u * safe_divide(data.y - fitted.value[leaf], fitted.weight[leaf])
    return jax.ops.segment_sum(terms, leaf, len(fitted.value))
