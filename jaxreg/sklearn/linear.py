"""The linear models, with scikit-learn's arguments.

Arguments that only steer scikit-learn's own solvers, such as `solver`, `copy_X`, `n_jobs`,
`precompute` and `selection`, are accepted and do not affect the result.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import GridSearchCV

import jaxreg
from jaxreg import penalties
from jaxreg.core.base import Fitted
from jaxreg.core.checks import Input
from jaxreg.models.linear import LeastSquaresFit
from jaxreg.models.predictors import LinearFit
from jaxreg.sklearn.base import Estimator, alpha_for_each_target, estimator, fit_each_target

STEPS_AN_ITERATION = 10
"""Proximal steps that count as one of scikit-learn's passes over the features."""


class LinearEstimator(Estimator):
    """An estimator whose fit has `coef` and `intercept`.

    Attributes:
        coef_: A coefficient for each feature. With several targets, it has a row for each.
        intercept_: The prediction at x = 0.
        n_iter_: The solver's steps, for the estimators that count them.
        dual_gap_: For an L1 penalty, a bound on the objective's distance from its minimum.
    """

    _many_targets, _reads_rows_once = True, True

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.coef_ = np.array(fitted.coef.T)
        self.intercept_ = np.array(fitted.intercept)[()]

    def _publish_progress(self, fitted: Fitted, y: np.ndarray, w: np.ndarray) -> None:
        """A lasso's duality gap and steps, in scikit-learn's units."""
        centred = y - np.average(y, axis=0, weights=w) * self.get_params()["fit_intercept"]
        null_objective = np.average(centred**2, axis=0, weights=w) / 2
        self.dual_gap_ = float(fitted.info.optimality) * null_objective
        self.n_iter_ = max(int(fitted.info.n_iter) // STEPS_AN_ITERATION, 1)

    @staticmethod
    def _per_unit_weight(alpha: float, w: np.ndarray) -> penalties.L2:
        """The penalty beside a mean of losses that alpha |coef|² is beside twice their sum."""
        total = w.sum(dtype=float)  # the fit refuses weights whose sum is of no use
        return penalties.L2(penalties.L2(alpha).alpha / (total if 0 < total < np.inf else 1))

    def _query(self, X: np.ndarray) -> tuple[LinearFit, np.ndarray]:
        # As in scikit-learn, predictions follow a user's edits of the attributes.
        coef = np.reshape(np.transpose(self.coef_), self.fitted_.coef.shape)
        intercept = np.broadcast_to(self.intercept_, self.fitted_.intercept.shape)
        if np.array_equal(coef, self.fitted_.coef) and np.all(intercept == self.fitted_.intercept):
            return self.fitted_, X
        return dataclasses.replace(self.fitted_, coef=coef, intercept=intercept), X


class _FlatTarget(LinearEstimator):
    """scikit-learn's penalised models treat a single column of targets as a vector."""

    def _training_arrays(self, X: Input, y: Input, sample_weight: Input) -> tuple[np.ndarray, ...]:
        X, y, w = super()._training_arrays(X, y, sample_weight)
        return X, y[:, 0] if y.shape[1:] == (1,) else y, w


@estimator
class LinearRegression(LinearEstimator):
    """`jaxreg.LinearRegression`, with the arguments of scikit-learn's.

    Args:
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        copy_X: Has no effect.
        tol: Only the default is supported. Rank is judged on scaled columns, by their rounding.
        n_jobs: Has no effect.
        positive: Only the default is supported.

    Attributes:
        rank_: The rank of the features, after centring if there is an intercept.
    """

    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False

    _only_defaults, _sparse = ("positive", "tol"), True

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearRegression:
        return jaxreg.LinearRegression(self.fit_intercept)

    def _publish(self, fitted: LeastSquaresFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.rank_ = int(fitted.rank)


@estimator
class Ridge(_FlatTarget):
    """`jaxreg.Ridge`, with the arguments of scikit-learn's.

    It is solved directly, unless X is sparse and wide or the coefficients must be `positive`.

    Args:
        alpha: The factor of |coef|² beside the sum of squared errors, or one for each target.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        copy_X: Has no effect.
        max_iter: Has no effect.
        tol: Has no effect.
        solver: Has no effect.
        positive: Whether to allow no negative coefficient. The fit is then a `jaxreg.LinearModel`.
        random_state: Has no effect.

    Attributes:
        solver_: Always "cholesky".
    """

    alpha: ArrayLike = field(default=1.0, kw_only=False)
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: object = None

    _sparse = True

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LinearFit:
        def fit(alpha: float, y: np.ndarray) -> LinearFit:
            if not self.positive:
                return jaxreg.Ridge(alpha, self.fit_intercept).fit(X, y, w)
            bounds = penalties.Bounds(lower=0, penalty=self._per_unit_weight(alpha, w))
            return jaxreg.LinearModel(penalty=bounds, fit_intercept=self.fit_intercept).fit(X, y, w)

        if np.size(self.alpha) == 1:
            return fit(np.asarray(self.alpha).item(), y)
        alphas = alpha_for_each_target(self.alpha, y)
        return fit_each_target(lambda k: fit(alphas[k], y[:, k]), len(alphas))

    def _publish(self, fitted: LinearFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.n_iter_ = 1
        self.solver_ = "cholesky"


@estimator
class RidgeCV(_FlatTarget):
    """`jaxreg.RidgeCV`, with the arguments of scikit-learn's.

    Args:
        alphas: The candidates, which must be positive.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        scoring: A scorer of scikit-learn's. Without `cv`, only the mean squared error is supported.
        cv: The folds of a grid search. None is exact leave-one-out.
        gcv_mode: Has no effect.
        store_cv_results: Only the default is supported.
        alpha_per_target: Only the default is supported.

    Attributes:
        alpha_: The chosen candidate.
        best_score_: Its score. Without `cv`, that is minus its mean squared error.
    """

    alphas: ArrayLike = field(default=(0.1, 1.0, 10.0), kw_only=False)
    fit_intercept: bool = True
    scoring: str | Callable[..., float] | None = None
    cv: object = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    _only_defaults = ("store_cv_results", "alpha_per_target")

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LinearFit:
        if self.cv is not None:
            ridge = Ridge(fit_intercept=self.fit_intercept)
            grid = {"alpha": np.ravel(self.alphas)}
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
class _Proximal(_FlatTarget):
    """What `Lasso` and `ElasticNet` share."""

    alpha: float = field(default=1.0, kw_only=False)
    fit_intercept: bool = True
    precompute: object = False
    copy_X: bool = True
    max_iter: int = 1000
    tol: float = 1e-4
    warm_start: bool = False
    positive: bool = False
    random_state: object = None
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

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LinearFit:
        model = self._build(X, w)
        if y.ndim == 1:
            fitted = self._fit_model(model, X, y, w)
        else:
            fitted = fit_each_target(lambda k: self._fit_model(model, X, y[:, k], w), y.shape[1])
        self._publish_progress(fitted, y, w)
        return fitted


@estimator
class Lasso(_Proximal):
    """`jaxreg.Lasso`, with the arguments of scikit-learn's.

    Args:
        alpha: The strength of the penalty, beside half the mean squared error.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        precompute: Has no effect.
        copy_X: Has no effect.
        max_iter: The most iterations, each of which is ten proximal steps.
        tol: The duality gap at which to stop, as a share of the objective at coef = 0.
        warm_start: Has no effect.
        positive: Whether to allow no negative coefficient.
        random_state: Has no effect.
        selection: Has no effect.
    """

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.Lasso:
        return jaxreg.Lasso(**self._settings())


@estimator
class ElasticNet(_Proximal):
    """`jaxreg.ElasticNet`, with the arguments of scikit-learn's.

    Args:
        alpha: The strength of the penalty, beside half the mean squared error.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        precompute: Has no effect.
        copy_X: Has no effect.
        max_iter: The most iterations, each of which is ten proximal steps.
        tol: The duality gap at which to stop, as a share of the objective at coef = 0.
        warm_start: Has no effect.
        positive: Whether to allow no negative coefficient.
        random_state: Has no effect.
        selection: Has no effect.
        l1_ratio: The share of the penalty that is an L1 penalty.
    """

    l1_ratio: float = 0.5

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.ElasticNet:
        return jaxreg.ElasticNet(l1_ratio=self.l1_ratio, **self._settings())
