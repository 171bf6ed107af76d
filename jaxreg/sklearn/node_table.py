"""A fitted tree in the form of scikit-learn's `tree_`."""

from typing import Any

import jax
import numpy as np
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils import check_array

from jaxreg.core.checks import Input
from jaxreg.models.tree import RegressionTreeFit
from jaxreg.solvers.tree.nodes import Statistics

_UNDEFINED = -2
"""The feature and the threshold that scikit-learn gives a leaf."""


class NodeTable:
    """The arrays and the queries of scikit-learn's `Tree`, for a fit in depth-first order."""

    def __init__(self, fitted: RegressionTreeFit, statistics: Statistics) -> None:
        self._fitted, self._depth = fitted, statistics.depth
        self.node_count = self.capacity = count = len(statistics.rows)
        self.children_left = np.array(fitted.left[:count], np.intp)
        self.children_right = np.array(fitted.right[:count], np.intp)
        is_split = self.children_left >= 0
        self.n_leaves = count - int(is_split.sum())
        self.max_depth = int(statistics.depth.max())
        self.n_features = fitted.n_features
        self.n_outputs = self.max_n_classes = 1
        self.n_classes = np.ones(1, np.intp)
        self.feature = np.where(is_split, fitted.feature[:count], _UNDEFINED).astype(np.intp)
        self.threshold = np.where(is_split, fitted.threshold[:count], _UNDEFINED)
        self.missing_go_to_left = (is_split & fitted.missing_left[:count]).astype(np.uint8)
        self.value = np.asarray(statistics.mean)[:, None, None]
        self.impurity = statistics.error / statistics.weight
        self.n_node_samples = statistics.rows.astype(np.intp)
        self.weighted_n_node_samples = np.asarray(statistics.weight)

    def apply(self, X: Input) -> np.ndarray:
        """The leaf that each row reaches."""
        X = check_array(X, accept_sparse="csr", dtype=np.float64, ensure_all_finite="allow-nan")
        with jax.enable_x64(True):
            leaves = self._fitted.apply(X if isinstance(X, np.ndarray) else X.toarray())
        return np.array(leaves, np.intp)

    def predict(self, X: Input) -> np.ndarray:
        """The mean of that leaf, as a column."""
        return self.value[self.apply(X), 0]

    def decision_path(self, X: Input) -> Any:
        """A sparse matrix, with a 1 for each row and each node that it passes."""
        paths = {0: [0]}
        for node in np.flatnonzero(self.children_left >= 0).tolist():
            for child in (self.children_left[node], self.children_right[node]):
                paths[child] = [*paths[node], child]
        indicators = MultiLabelBinarizer(classes=range(self.node_count), sparse_output=True)
        return indicators.fit_transform([paths[leaf] for leaf in self.apply(X)])

    def compute_node_depths(self) -> np.ndarray:
        """The depth of each node, with the root at 1."""
        return np.array(self._depth + 1, np.int64)
