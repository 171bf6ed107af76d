"""Ridge regression that chooses its alpha, with scikit-learn's arguments."""

import functools
from collections.abc import Callable
from dataclasses import field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring, get_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.utils.metadata_routing import MetadataRouter

import jaxreg
from jaxreg.core.checks import Input
from jaxreg.models.predictors import LinearFit
from jaxreg.selection.ridge_errors import left_out_errors
from jaxreg.sklearn import routing
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.linear import FlatTarget, Ridge


class _Echo(RegressorMixin, BaseEstimator):
    """Predicts what it is given, so that a scorer can judge finished predictions."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


@estimator
class RidgeCV(FlatTarget):
    """`jaxreg.RidgeCV`, with the arguments of scikit-learn's.

    Args:
        alphas: The candidates. Without `cv`, they must be positive.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        scoring: A scorer of scikit-learn's. None is the mean squared error, or with `cv` it is R².
        cv: The folds of a grid search. None is exact leave-one-out.
        gcv_mode: Has no effect.
        store_cv_results: Whether to keep `cv_results_`. Not with `cv`.
        alpha_per_target: Whether each target gets an alpha of its own. Not with `cv`.

    Attributes:
        alpha_: The chosen candidate, or one for each target.
        best_score_: Its score. Without `cv` and `scoring`, that is minus its mean squared error.
        cv_results_: By row, target if there are several, and candidate: the left-out prediction,
            or without `scoring` its weighted squared error.
    """

    alphas: ArrayLike = field(default=(0.1, 1.0, 10.0), kw_only=False)
    fit_intercept: bool = True
    scoring: str | Callable[..., float] | None = None
    cv: object = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    _sparse = True

    def fit(self, X: Input, y: Input, sample_weight: Input = None, **params: Input) -> Self:
        """Choose alpha, and fit all rows with it.

        Args:
            X: The rows, of shape (n, features).
            y: The targets.
            sample_weight: A weight of k counts as k copies of its row.
            **params: Metadata for the splitter or the scorer, such as `groups`. It needs metadata
                routing.
        """
        routed = routing.routed(self, sample_weight, params)
        self.__dict__.pop("cv_results_", None)

        def fit(X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LinearFit:
            weights = {} if sample_weight is None else {"sample_weight": w}
            if self.cv is not None:
                return self._search(X, y, params | weights)
            X = self._dense(X)
            if len(X) < 2:
                raise ValueError("Leave-one-out needs two rows or more; got 1 sample.")
            if self.scoring is None and not (self.store_cv_results or self.alpha_per_target):
                return self._by_squared_error(X, y, w)
            return self._by_rows(X, y, w, weights if routed is None else routed.scorer.score)

        return self._fit_and_publish(fit, X, y, sample_weight)

    def get_metadata_routing(self) -> MetadataRouter:
        """Where `fit` sends its metadata: to the splitter and the scorer."""
        return routing.router(self, self.cv, self._scorer())

    def _scorer(self) -> Any:
        if self.scoring is None and routing.is_on():
            return get_scorer("r2").set_score_request(sample_weight=True)
        return check_scoring(self, self.scoring)

    def _search(self, X: np.ndarray, y: np.ndarray, params: dict[str, Any]) -> LinearFit:
        for name in ("store_cv_results", "alpha_per_target"):
            if getattr(self, name):
                raise ValueError(f"cv!=None and {name}=True are incompatible.")
        ridge = Ridge(fit_intercept=self.fit_intercept)
        scorer = self.scoring
        if routing.is_on():
            ridge.set_fit_request(sample_weight=True)
            scorer = self._scorer()
        grid = {"alpha": np.ravel(self.alphas)}
        search = GridSearchCV(ridge, grid, cv=self.cv, scoring=scorer, error_score="raise")
        search.fit(X, y, **params)
        self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_
        return search.best_estimator_.fitted_

    def _by_squared_error(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LinearFit:
        fitted = jaxreg.RidgeCV(self.alphas, self.fit_intercept).fit(X, y, w)
        mse = np.asarray(fitted.loo_mse)
        self.alpha_ = float(np.ravel(self.alphas)[mse.argmin()])
        self.best_score_ = float(-mse.min() * w.mean())
        return fitted

    def _by_rows(
        self, X: np.ndarray, y: np.ndarray, w: np.ndarray, for_scorer: dict[str, Any]
    ) -> LinearFit:
        """Choose from each row's left-out prediction."""
        model = jaxreg.RidgeCV(self.alphas, self.fit_intercept)
        errors = left_out_errors(model, X, y.reshape(len(y), -1), w)
        if self.scoring is None:
            results = w[:, None] * errors**2
        else:
            results = y.reshape(len(y), -1) - errors
        results = results.reshape(len(results), *y.shape)
        choose = functools.partial(self._choose, for_scorer=for_scorer)
        if self.alpha_per_target and y.ndim == 2:
            chosen = [choose(results[..., k], y[:, k]) for k in range(y.shape[1])]
            self.alpha_, self.best_score_ = np.transpose(chosen)
        else:
            self.alpha_, self.best_score_ = choose(results, y)
        if self.store_cv_results:
            by_target = results[..., None] if self._one_column else results
            self.cv_results_ = np.moveaxis(by_target, 0, -1)
        return Ridge(self.alpha_, fit_intercept=self.fit_intercept)._fit(X, y, w)

    def _choose(
        self, results: np.ndarray, y: np.ndarray, for_scorer: dict[str, Any]
    ) -> tuple[float, float]:
        """The best alpha and its score."""
        if self.scoring is None:
            scores = np.array([-squares.mean() for squares in results])
        else:
            scorer = self._scorer()
            scores = np.array([scorer(_Echo(), each, y, **for_scorer) for each in results])
        if np.isnan(scores).all():
            raise ValueError(f"RidgeCV: scoring={self.scoring!r} gave NaN for every alpha.")
        best = np.nanargmax(scores)
        return float(np.ravel(self.alphas)[best]), float(scores[best])
