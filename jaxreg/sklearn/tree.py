"""Regression trees and model trees."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from sklearn.utils.validation import check_is_fitted

import jaxreg
from jaxreg.core.checks import Input
from jaxreg.models.tree import RegressionTreeFit
from jaxreg.models.tree_base import TreeFit, check_level_count
from jaxreg.models.tree_rules import Levels
from jaxreg.sklearn.base import Estimator, estimator

_SMALL_ROWS, _SMALL_COLUMNS = 256, 12
"""A table within both is padded to that many columns."""

Nominal: TypeAlias = int | str | Sequence[int | str] | np.ndarray | None
_Model: TypeAlias = jaxreg.RegressionTree | jaxreg.ModelTree


class TreeEstimator(Estimator):
    """What all trees share."""

    _allow_missing = True

    def _names(self) -> list[str] | None:
        """The names of the columns, if a data frame was fitted."""
        names = vars(self).get("feature_names_in_")
        return None if names is None else list(names)

    def _grow(self, model: _Model, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Any:
        n, d = X.shape
        if n > _SMALL_ROWS or d >= _SMALL_COLUMNS or any(j >= d for j in model.nominal):
            return self._fit_model(model, X, y, w)
        # Constant columns change no tree, and let small tables share code that is slow to compile.
        fitted = self._fit_model(model, np.pad(X, ((0, 0), (0, _SMALL_COLUMNS - d))), y, w)
        narrowed = {name: np.asarray(getattr(fitted, name))[..., :d] for name in fitted._by_feature}
        return dataclasses.replace(fitted, **narrowed)

    def _publish(self, fitted: TreeFit, X: np.ndarray) -> None:
        self.n_leaves_ = int(fitted.size)

    def apply(self, X: Input) -> np.ndarray:
        """The number of the leaf that each row reaches.

        Args:
            X: The rows, of shape (m, features).
        """
        return self._apply(X, lambda fitted, X: fitted.apply(X))

    def rules(
        self,
        feature_names: Sequence[str] | None = None,
        levels: Levels = None,
        target_name: str = "y",
        digits: int = 7,
    ) -> str:
        """The tree as text, with one rule for each leaf.

        Args:
            feature_names: A name for each column; by default those of the fitted data frame.
            levels: The names of each nominal column's codes 0, 1, 2 and so on: a sequence with an
                entry for every column, or a mapping from a column's number or name.
            target_name: What the rules call the target.
            digits: How many significant digits an equation keeps. With 17, nothing is rounded.
        """
        check_is_fitted(self, "fitted_")
        names = self._names() if feature_names is None else feature_names
        return self.fitted_.rules(names, levels, target_name, digits)


class _Tree(TreeEstimator):
    """A tree with jaxreg's own arguments, among them `nominal`."""

    nominal: Nominal

    def _build(self, X: np.ndarray, w: np.ndarray) -> _Model:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """The arguments, with any name in `nominal` replaced by its column's number."""
        settings = self.get_params()
        if isinstance(self.nominal, str) or np.iterable(self.nominal):
            names = self._names() or []
            given = [self.nominal] if isinstance(self.nominal, str) else self.nominal
            if unknown := [c for c in given if isinstance(c, str) and c not in names]:
                raise ValueError(f"nominal names {unknown[0]!r}, which is not a column of X.")
            settings["nominal"] = [names.index(c) if isinstance(c, str) else c for c in given]
        return settings

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> TreeFit:
        model = self._build(X, w)
        self._check_levels(model, X, w)
        return self._grow(model, X, y, w)

    def _check_levels(self, model: _Model, X: np.ndarray, w: np.ndarray) -> None:
        """Refuse too many levels by the column's name, which the model does not know."""
        for j, name in enumerate(self._names() or []):
            if j in model.nominal:
                n_levels = len(np.unique(X[(w > 0) & ~np.isnan(X[:, j]), j]))
                check_level_count(type(self).__name__, name, n_levels, model.max_bins)


@estimator
class RegressionTree(_Tree):
    """CART, as `jaxreg.RegressionTree`: each split cuts the squared error most.

    Args:
        max_depth: The most splits between the root and a leaf; None for no limit.
        min_samples_leaf: The fewest rows in a leaf. A row counts as its weight, and at least as 1.
        min_gain: The least share of the root's squared error that a split must remove.
        complexity: Pruning minimises the share of that error left, plus this much for each leaf.
        max_bins: A feature with at most this many distinct values is split exactly.
        nominal: The columns that hold labels, by number or by a data frame's names.

    Attributes:
        n_leaves_: The number of leaves.
        feature_importances_: Each feature's share of the squared error that the splits remove.
    """

    max_depth: int | None = None
    min_samples_leaf: int = 1
    min_gain: float = 0.0
    complexity: float = 0.0
    max_bins: int = 255
    nominal: Nominal = ()

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.RegressionTree:
        return jaxreg.RegressionTree(**self._settings())

    def _publish(self, fitted: TreeFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        assert isinstance(fitted, RegressionTreeFit)
        self.feature_importances_ = fitted.feature_importances


@estimator
class ModelTree(_Tree):
    """M5, as `jaxreg.ModelTree`: a tree with a least-squares linear equation in each leaf.

    Args:
        max_depth: The most splits between the root and a leaf.
        min_samples_leaf: The fewest rows in a leaf. A row counts as its weight, and at least as 1.
        alpha: The ridge penalty on standardised slopes, in units of the node's noise variance.
        pruning: The c in the adjusted error of v parameters on n rows, error (n + c v) / (n - v).
            A larger one gives a smaller tree.
        smoothing: The k in p' = (n p + k q) / (n + k), which blends a node with its parent.
        extrapolation: How far a prediction may leave the range of its leaf's targets, as a share
            of that range.
        max_leaves: No leaf has less than 1 / max_leaves of the rows.
        max_bins: The most cuts that are tried in one feature.
        nominal: The columns that hold labels, by number or by a data frame's names.

    Attributes:
        n_leaves_: The number of leaves.
    """

    max_depth: int = 24
    min_samples_leaf: int = 8
    alpha: float = 5.0
    pruning: float = 1.5
    smoothing: float = 15.0
    extrapolation: float = 0.1
    max_leaves: int = 2048
    max_bins: int = 255
    nominal: Nominal = ()

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.ModelTree:
        return jaxreg.ModelTree(**self._settings())
