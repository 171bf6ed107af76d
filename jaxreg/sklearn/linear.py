"""The linear models, with scikit-learn's arguments.

Arguments that only steer scikit-learn's own solvers, such as `solver`, `copy_X`, `n_jobs`,
`precompute` and `selection`, are accepted and do not affect the result.
"""

import dataclasses
from dataclasses import field
from typing import Any

import numpy as np
from sklearn.model_selection import GridSearchCV

import jaxreg
from jaxreg.sklearn.base import Estimator, alpha_for_each_target, estimator, fit_each_target

STEPS_AN_ITERATION = 10
"""Proximal steps that count as one of scikit-learn's passes over the features."""


class LinearEstimator(Estimator):
    """An estimator whose fit has `coef` and `intercept`."""

    _many_targets = True

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.coef_ = np.array(fitted.coef.T)
        self.intercept_ = np.array(fitted.intercept)[()]

    def _publish_progress(self, fitted: Any, y: np.ndarray, w: np.ndarray) -> None:
        """A lasso's duality gap and steps, in scikit-learn's units."""
        centred = y - np.average(y, axis=0, weights=w) * self.get_params()["fit_intercept"]
        null_objective = np.average(centred**2, axis=0, weights=w) / 2
        self.dual_gap_ = float(fitted.info.optimality) * null_objective
        self.n_iter_ = max(int(fitted.info.n_iter) // STEPS_AN_ITERATION, 1)

    def _query(self, X: np.ndarray) -> tuple[Any, np.ndarray]:
        # As in scikit-learn, predictions follow a user's edits of the attributes.
        coef = np.reshape(np.transpose(self.coef_), self.fitted_.coef.shape)
        intercept = np.broadcast_to(self.intercept_, self.fitted_.intercept.shape)
        return dataclasses.replace(self.fitted_, coef=coef, intercept=intercept), X


class _FlatTarget(LinearEstimator):
    """scikit-learn's penalised models treat a single column of targets as a vector."""

    def _training_arrays(self, X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, ...]:
        X, y, w = super()._training_arrays(X, y, sample_weight)
        return X, y[:, 0] if y.shape[1:] == (1,) else y, w


@estimator
class LinearRegression(LinearEstimator):
    """`sklearn.linear_model.LinearRegression`. Rank is judged on scaled columns, not by `tol`."""

    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False

    _only_defaults, _sparse = ("positive", "tol"), True

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearRegression:
        return jaxreg.LinearRegression(self.fit_intercept)

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.rank_ = int(fitted.rank)


@estimator
class Ridge(_FlatTarget):
    """`sklearn.linear_model.Ridge`, solved directly unless X is sparse and wide."""

    alpha: Any = field(default=1.0, kw_only=False)
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: Any = None

    _only_defaults, _sparse = ("positive",), True

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Any:
        def fit(alpha: Any, y: np.ndarray) -> Any:
            return self._fit_model(jaxreg.Ridge(alpha, self.fit_intercept), X, y, w)

        if np.size(self.alpha) == 1:
            return fit(np.asarray(self.alpha).item(), y)
        alphas = alpha_for_each_target(self.alpha, y)
        return fit_each_target(lambda k: fit(alphas[k], y[:, k]), len(alphas))

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.n_iter_, self.solver_ = 1, "cholesky"


@estimator
class RidgeCV(_FlatTarget):
    """`sklearn.linear_model.RidgeCV`: exact leave-one-out, or with `cv` a grid search."""

    alphas: Any = field(default=(0.1, 1.0, 10.0), kw_only=False)
    fit_intercept: bool = True
    scoring: Any = None
    cv: Any = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    _only_defaults = ("store_cv_results", "alpha_per_target")

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Any:
        if self.cv is not None:
            ridge, grid = Ridge(fit_intercept=self.fit_intercept), {"alpha": np.ravel(self.alphas)}
            search = GridSearchCV(
                ridge, grid, cv=self.cv, scoring=self.scoring, error_score="raise"
            )
            search.fit(X, y, **({} if np.all(w == 1) else {"sample_weight": w}))
            self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_
            return search.best_estimator_.fitted_
        if self.scoring not in (None, "neg_mean_squared_error"):
            raise ValueError(f"RidgeCV does not support scoring={self.scoring!r} without cv.")
        if len(X) < 2:
            raise ValueError("Leave-one-out needs two rows or more; got 1 sample.")
        fitted = self._fit_model(jaxreg.RidgeCV(self.alphas, self.fit_intercept), X, y, w)
        mse = np.asarray(fitted.loo_mse)
        self.alpha_, self.best_score_ = np.ravel(self.alphas)[mse.argmin()], -mse.min() * w.mean()
        return fitted


@estimator
class _Sparse(_FlatTarget):
    alpha: float = field(default=1.0, kw_only=False)
    fit_intercept: bool = True
    precompute: Any = False
    copy_X: bool = True
    max_iter: int = 1000
    tol: float = 1e-4
    warm_start: bool = False
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"

    _sparse = True

    def _settings(self) -> dict[str, Any]:
        return {
            "alpha": self.alpha,
            "fit_intercept": self.fit_intercept,
            "positive": self.positive,
            "tol": self.tol,
            "max_iter": STEPS_AN_ITERATION * self.max_iter,
        }

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Any:
        model = self._build(X, w)
        if y.ndim == 1:
            fitted = self._fit_model(model, X, y, w)
        else:
            fitted = fit_each_target(lambda k: self._fit_model(model, X, y[:, k], w), y.shape[1])
        self._publish_progress(fitted, y, w)
        return fitted


@estimator
class Lasso(_Sparse):
    """`sklearn.linear_model.Lasso`."""

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.Lasso:
        return jaxreg.Lasso(**self._settings())


@estimator
class ElasticNet(_Sparse):
    """`sklearn.linear_model.ElasticNet`."""

    l1_ratio: float = 0.5

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.ElasticNet:
        return jaxreg.ElasticNet(l1_ratio=self.l1_ratio, **self._settings())
