"""The linear models, with scikit-learn's arguments.

Arguments that only steer scikit-learn's own solvers, such as `solver`, `copy_X`, `n_jobs`,
`precompute` and `selection`, are accepted and do not affect the result.
"""

import dataclasses
from dataclasses import field
from typing import Any, ClassVar, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metadata_routing import UNUSED

import jaxreg
from jaxreg import penalties
from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Input
from jaxreg.models.lasso import fit_from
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
        self.dual_gap_, self.n_iter_ = self._progress(fitted, y, w)

    def _progress(self, fitted: Fitted, y: np.ndarray, w: np.ndarray) -> tuple[Any, Any]:
        centred = y - np.average(y, axis=0, weights=w) * vars(self)["fit_intercept"]
        null_objective = np.average(centred**2, axis=0, weights=w) / 2
        steps = int(fitted.info.n_iter)
        least = min(steps, 1) if vars(self).get("warm_start") else 1
        iterations = max(steps // STEPS_AN_ITERATION, least)
        return float(fitted.info.optimality) * null_objective, iterations

    def _warm_coefficients(self, n_targets: int, n_features: int) -> np.ndarray | None:
        """With `warm_start`, the last fit's coefficients, with a row for each target."""
        if not (vars(self).get("warm_start") and "coef_" in vars(self)):
            return None
        coef = np.atleast_2d(self.coef_)
        if coef.shape != (n_targets, n_features):
            raise ValueError(
                f"warm_start=True needs data like the last fit's: coef_ has shape {coef.shape}, "
                f"but there are {n_targets} target(s) and {n_features} features."
            )
        return coef

    def _warm_start(self, X: np.ndarray, y: np.ndarray) -> tuple[jax.Array, jax.Array] | None:
        """With `warm_start`, the last fit's coefficients and intercept, as a solver takes them."""
        coef = self._warm_coefficients(y.size // len(y), X.shape[1])
        if coef is None:
            return None
        intercept = np.broadcast_to(np.squeeze(self.intercept_), y.shape[1:])
        start = coef.T.reshape(-1, *y.shape[1:]), intercept * vars(self)["fit_intercept"]
        if not all(np.isfinite(part).all() for part in start):
            raise ValueError("warm_start=True needs a finite coef_ and intercept_.")
        return jax.device_put(tuple(np.asarray(part, X.dtype) for part in start))

    @staticmethod
    def _per_unit_weight(alpha: float, w: np.ndarray) -> penalties.L2:
        """The penalty beside a mean of losses that alpha |coef|² is beside twice their sum."""
        total = w.sum(dtype=float)  # the fit refuses weights whose sum is of no use
        return penalties.L2(penalties.L2(alpha).alpha / (total if 0 < total < np.inf else 1))

    def _query(self, X: np.ndarray) -> tuple[LinearFit, np.ndarray]:
        # As in scikit-learn, predictions follow a user's edits of the attributes.
        coef = np.reshape(np.transpose(self.coef_), self.fitted_.coef.shape)
        intercept = np.broadcast_to(np.squeeze(self.intercept_), self.fitted_.intercept.shape)
        if np.array_equal(coef, self.fitted_.coef) and np.all(intercept == self.fitted_.intercept):
            return self.fitted_, X
        return dataclasses.replace(self.fitted_, coef=coef, intercept=intercept), X


class FlatTarget(LinearEstimator):
    """scikit-learn's penalised models treat a single column of targets as a vector.

    Only the intercept keeps its axis.
    """

    def _training_arrays(self, X: Input, y: Input, sample_weight: Input) -> tuple[np.ndarray, ...]:
        X, y, w = super()._training_arrays(X, y, sample_weight)
        self._one_column = y.shape[1:] == (1,)
        return X, y[:, 0] if self._one_column else y, w

    def _publish(self, fitted: LinearFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        if self._one_column and vars(self)["fit_intercept"]:
            self.intercept_ = np.reshape(self.intercept_, 1)


@estimator
class LinearRegression(LinearEstimator):
    """`jaxreg.LinearRegression`, with the arguments of scikit-learn's.

    Args:
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        copy_X: Has no effect.
        tol: At most the default. Rank is judged on scaled columns, by their rounding.
        n_jobs: Has no effect.
        positive: Whether to allow no negative coefficient. The fit is then a `jaxreg.LinearModel`.

    Attributes:
        rank_: The rank of the features, after centring if there is an intercept. Not with
            `positive`.
    """

    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False

    _sparse = True

    def _build(self, X: np.ndarray, w: np.ndarray) -> Model[Any]:
        if not self.tol <= LinearRegression.tol:
            raise ValueError(f"LinearRegression does not support tol={self.tol!r}, above 1e-6.")
        if self.positive:
            bounds = penalties.Bounds(lower=0)
            return jaxreg.LinearModel(penalty=bounds, fit_intercept=self.fit_intercept)
        return jaxreg.LinearRegression(self.fit_intercept)

    def _publish(self, fitted: LinearFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.__dict__.pop("rank_", None)
        if isinstance(fitted, LeastSquaresFit):
            self.rank_ = int(fitted.rank)


@estimator
class Ridge(FlatTarget):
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
class _Proximal(FlatTarget):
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
    __metadata_request__fit: ClassVar = {"check_input": UNUSED}

    def fit(
        self, X: Input, y: Input, sample_weight: Input = None, check_input: bool = True
    ) -> Self:
        """Fit the estimator.

        Args:
            X: The rows, of shape (n, features).
            y: The targets.
            sample_weight: A weight of k counts as k copies of its row.
            check_input: Has no effect: the input is always checked.
        """
        return super().fit(X, y, sample_weight)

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
        targets = y.reshape(len(y), -1).T
        starts = self._warm_coefficients(len(targets), X.shape[1])

        def fit(k: int) -> LinearFit:
            if starts is None:
                return model.fit(X, targets[k], w)
            return fit_from(model, starts[k], X, targets[k], w)

        fits = [fit(k) for k in range(len(targets))]
        if y.ndim == 1:
            self._publish_progress(fits[0], y, w)
            return fits[0]
        gaps, iterations = zip(*map(self._progress, fits, targets, [w] * len(fits)), strict=True)
        self.dual_gap_, self.n_iter_ = np.array(gaps), list(iterations)
        return fit_each_target(fits.__getitem__, len(fits))

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.Lasso | jaxreg.ElasticNet:
        raise NotImplementedError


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
        warm_start: Whether to start from `coef_`, if there is one.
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
        warm_start: Whether to start from `coef_`, if there is one.
        positive: Whether to allow no negative coefficient.
        random_state: Has no effect.
        selection: Has no effect.
        l1_ratio: The share of the penalty that is an L1 penalty.
    """

    l1_ratio: float = 0.5

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.ElasticNet:
        return jaxreg.ElasticNet(l1_ratio=self.l1_ratio, **self._settings())


def __getattr__(name: str) -> type:
    """Programs and pickles may look for `RidgeCV` here. Its own module imports this one."""
    if name != "RidgeCV":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxreg.sklearn.ridge_cv import RidgeCV

    return RidgeCV
