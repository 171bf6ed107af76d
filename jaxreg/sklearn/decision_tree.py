"""CART with the arguments and attributes of scikit-learn's `DecisionTreeRegressor`."""

import dataclasses
import math
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
from sklearn.base import clone
from sklearn.tree import DecisionTreeRegressor as TheirTree
from sklearn.utils import Bunch, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted

import jaxreg
from jaxreg.core import checks
from jaxreg.core.checks import Input
from jaxreg.models import tree_nodes
from jaxreg.models.tree import RegressionTreeFit
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.node_table import NodeTable
from jaxreg.sklearn.tree import TreeEstimator
from jaxreg.solvers.tree.bins import MOST_BINS

_FEW_BINS = jaxreg.RegressionTree().max_bins


def _count(value: Any, name: str, total: int, *, least: int) -> int:
    """A count, or a share of `total` rounded up."""
    if isinstance(value, Integral):
        return int(check_scalar(value, name, Integral, min_val=least))
    check_scalar(value, name, Real, min_val=0, max_val=1, include_boundaries="right")
    return max(math.ceil(value * total), least)


def _bins_for(X: np.ndarray) -> int:
    """Enough bins for a value each, as one of a few numbers."""
    if len(X) <= _FEW_BINS:
        return _FEW_BINS
    distinct = max(len(np.unique(column)) for column in X.T)
    return min(max((1 << distinct.bit_length()) - 1, _FEW_BINS), MOST_BINS)


def _with_unseen_gaps_to_more_rows(
    fitted: RegressionTreeFit, rows: np.ndarray, X: np.ndarray
) -> RegressionTreeFit:
    """In a column that had no NaN, scikit-learn sends one left only if more rows went left."""
    unseen = ~np.isnan(X).any(axis=0)[fitted.feature]
    more_left = np.take(rows, fitted.left, mode="clip") > np.take(rows, fitted.right, mode="clip")
    missing_left: Any = np.where(unseen, more_left, fitted.missing_left)
    return dataclasses.replace(fitted, missing_left=missing_left)


@estimator
class DecisionTreeRegressor(TreeEstimator):
    """`jaxreg.RegressionTree`, with the arguments of `sklearn.tree.DecisionTreeRegressor`.

    Args:
        criterion: "squared_error", or "friedman_mse", which chooses the same splits.
        splitter: Only the default is supported.
        max_depth: The most splits between the root and a leaf; None for no limit.
        min_samples_split: The fewest rows in a node that is split, or that share of all rows.
        min_samples_leaf: The fewest rows in a leaf, or that share of all rows.
        min_weight_fraction_leaf: The least share of the weight in a leaf. It needs equal weights.
        max_features: How many features each node tries: a count, a share, "sqrt" or "log2".
        random_state: Seeds those draws, and the choice between features whose splits are equally
            good. With None, the first such feature is chosen.
        max_leaf_nodes: If given, the splits of greatest gain are made first, up to so many leaves.
        min_impurity_decrease: The least that a split must take off the mean squared error.
        ccp_alpha: Pruning minimises the mean squared error, plus this much for each leaf.
        monotonic_cst: Only the default is supported.
        max_bins: The most cuts that are tried in one feature. None tries all, up to 32,767. On a
            long table, 255 is much quicker.

    Attributes:
        tree_: The arrays and queries of scikit-learn's `Tree`, such as `threshold` and `apply`.
        feature_importances_: Each feature's share of the squared error that the splits remove.
        max_features_: The number of features that each node tries.
        n_outputs_: Always 1.
        n_leaves_: The number of leaves.
    """

    criterion: str = "squared_error"
    splitter: str = "best"
    max_depth: int | None = None
    min_samples_split: float = 2
    min_samples_leaf: float = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: float | str | None = None
    random_state: int | np.random.RandomState | None = None
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0
    monotonic_cst: None = None
    max_bins: int | None = None

    _dtypes = [np.float64]  # noqa: RUF012
    _only_defaults = ("splitter", "monotonic_cst")

    def _training_arrays(self, X: Input, y: Input, sample_weight: Input) -> tuple[np.ndarray, ...]:
        if len(shape := np.asarray(y).shape) == 2 and shape[1] > 1:
            raise ValueError(
                f"DecisionTreeRegressor does not support several targets; y has shape {shape}. "
                "sklearn.multioutput.MultiOutputRegressor fits a tree to each."
            )
        return super()._training_arrays(X, y, sample_weight)

    def _features_a_node(self, d: int) -> int:
        rules = {None: d, "sqrt": math.sqrt(d), "log2": math.log2(d)}
        value = self.max_features
        if isinstance(value, Integral) and int(value) >= 1:
            return int(value)
        if isinstance(value, Real) and 0 < float(value) <= 1:
            return max(int(float(value) * d), 1)
        if isinstance(value, str | None) and value in rules:
            return max(int(rules[value]), 1)
        raise ValueError(
            f"max_features must be a count, a share, 'sqrt', 'log2' or None; got {value!r}."
        )

    def _least_leaf(self, w: np.ndarray) -> int:
        name = "min_weight_fraction_leaf"
        share = check_scalar(self.min_weight_fraction_leaf, name, Real, min_val=0, max_val=0.5)
        present = w[w > 0]
        if share * present.sum() > present.min() and np.ptp(present) > 0:
            raise ValueError(
                f"DecisionTreeRegressor does not support {name}={share!r} with unequal weights. "
                "Use min_samples_leaf."
            )
        by_weight = math.ceil(share * len(present)) if np.ptp(present) == 0 else 1
        return max(_count(self.min_samples_leaf, "min_samples_leaf", len(w), least=1), by_weight)

    def _model(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> jaxreg.RegressionTree:
        if self.criterion not in ("squared_error", "friedman_mse"):
            raise ValueError(
                f"DecisionTreeRegressor does not support criterion={self.criterion!r}."
            )
        variance = np.average((y - np.average(y, weights=w)) ** 2, weights=w)

        def share_of_variance(name: str) -> float:
            value = check_scalar(getattr(self, name), name, Real, min_val=0)
            return min(value / variance, 2.0) if variance > 0 else 0.0  # above 1, all are alike

        if self.max_leaf_nodes is not None:
            check_scalar(self.max_leaf_nodes, "max_leaf_nodes", Integral, min_val=2)
        n, d = X.shape
        self.max_features_ = self._features_a_node(d)
        return jaxreg.RegressionTree(
            max_depth=self.max_depth,
            min_samples_leaf=self._least_leaf(w),
            min_gain=share_of_variance("min_impurity_decrease"),
            complexity=share_of_variance("ccp_alpha"),
            max_bins=_bins_for(X) if self.max_bins is None else self.max_bins,
            min_samples_split=_count(self.min_samples_split, "min_samples_split", n, least=2),
            max_leaves=self.max_leaf_nodes,
            max_features=self.max_features_ if self.max_features_ < d else None,
        )

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> RegressionTreeFit:
        y = y.astype(np.float64)
        checks.explain(checks.Data(X, y, w), allow_missing=True)  # type: ignore[arg-type]
        # The core prefers the first of two tied features, and counts a weight up to 1 as one row.
        order = np.arange(X.shape[1])
        if self.random_state is not None:
            order = check_random_state(self.random_state).permutation(order)
        fitted = jax.device_get(self._grow(self._model(X, y, w), X[:, order], y, w / w.max()))
        back = np.argsort(order)
        fitted = dataclasses.replace(
            fitted,
            feature=order[fitted.feature].astype(np.int32),
            margin=-fitted.margin,  # as in scikit-learn, a value on a threshold goes left
            weight=fitted.weight * w.max(),
            **{name: getattr(fitted, name)[back] for name in fitted._by_feature},
        )
        fitted, statistics = tree_nodes.depth_first(fitted, X, y, w)
        fitted = _with_unseen_gaps_to_more_rows(fitted, np.asarray(statistics.rows), X)
        self.tree_ = NodeTable(fitted, statistics)
        return fitted

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.n_outputs_, self.n_leaves_ = 1, self.tree_.n_leaves
        self.feature_importances_ = fitted.feature_importances

    def get_depth(self) -> int:
        """The most splits between the root and a leaf."""
        check_is_fitted(self, "fitted_")
        return int(self.tree_.max_depth)

    def get_n_leaves(self) -> int:
        """The number of leaves."""
        check_is_fitted(self, "fitted_")
        return int(self.tree_.n_leaves)

    def decision_path(self, X: Input) -> Any:
        """A sparse matrix, with a 1 for each row and each node that it passes.

        Args:
            X: The rows, of shape (m, features).
        """
        X = self._query_array(X)
        return self.tree_.decision_path(X)

    def cost_complexity_pruning_path(
        self, X: Input, y: Input, sample_weight: Input = None
    ) -> Bunch:
        """The `ccp_alphas` at which the unpruned tree loses a subtree, and its `impurities` there.

        Args:
            X: The rows, of shape (n, features).
            y: The targets.
            sample_weight: Their weights.
        """
        tree = clone(self).set_params(ccp_alpha=0.0).fit(X, y, sample_weight).tree_
        error = tree.impurity * tree.weighted_n_node_samples / tree.weighted_n_node_samples[0]
        with jax.enable_x64(True):
            alphas, errors = tree_nodes.pruning_path(tree.children_left, tree.children_right, error)
        return Bunch(ccp_alphas=alphas, impurities=errors)

    def _compute_partial_dependence_recursion(
        self, grid: np.ndarray, target_features: np.ndarray
    ) -> np.ndarray:
        """What `sklearn.inspection.partial_dependence` asks of a tree."""
        weight = self.tree_.weighted_n_node_samples
        with jax.enable_x64(True):
            return tree_nodes.partial_dependence(self.fitted_, weight, grid, target_features)


# `plot_tree` and `export_text` take only instances of scikit-learn's class.
TheirTree.register(DecisionTreeRegressor)
