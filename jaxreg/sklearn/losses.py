"""The linear models with other losses and penalties than least squares and the elastic net."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import jaxreg
from jaxreg import losses, penalties
from jaxreg.models.linear_model import LinearModelFit, fit_from
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.linear import LinearEstimator


class _Composite(LinearEstimator):
    """An estimator whose core model is a `jaxreg.LinearModel`."""

    _many_targets, _sparse = False, True

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearModel:
        raise NotImplementedError

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LinearModelFit:
        if start := self._warm_start(X, y):
            return fit_from(self._build(X, w), start, X, y, w)
        return super()._fit(X, y, w)

    def _publish(self, fitted: LinearModelFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.n_iter_ = max(int(fitted.info.n_iter), 0 if vars(self).get("warm_start") else 1)


@estimator
class LinearModel(_Composite):
    """`jaxreg.LinearModel`: any loss with any penalty.

    Args:
        loss: One of `jaxreg.losses`, or your own. None is the squared loss.
        penalty: One of `jaxreg.penalties`, your own, or None.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        fit_scale: For Huber's loss, whether to fit the scale of the residuals too.
        tol: As for `jaxreg.LinearModel`.
        max_iter: The most Newton steps.
    """

    loss: losses.Loss | None = field(default=None, kw_only=False)
    penalty: penalties.Penalty | None = field(default=None, kw_only=False)
    fit_intercept: bool = True
    fit_scale: bool = False
    tol: float | None = None
    max_iter: int = 500

    _many_targets = True

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearModel:
        loss = losses.Squared() if self.loss is None else self.loss
        return jaxreg.LinearModel(
            loss, self.penalty, self.fit_intercept, self.fit_scale, self.tol, self.max_iter
        )


@estimator
class HuberRegressor(_Composite):
    """Huber's regression with a concomitant scale σ, with the arguments of scikit-learn's.

    It minimises Σ w σ (1 + H(r / σ)) + alpha |coef|², where H(z) is z² up to |z| = epsilon, and
    2 epsilon |z| - epsilon² beyond.

    Args:
        epsilon: The residual, in units of σ, beyond which a row is an outlier. At least 1.
        max_iter: The most Newton steps.
        alpha: The strength of the penalty.
        warm_start: Whether to start from the last fit, if there is one.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        tol: As for `jaxreg.LinearModel`.

    Attributes:
        scale_: σ.
        outliers_: Whether each training row is an outlier.
    """

    epsilon: float = 1.35
    max_iter: int = 100
    alpha: float = 1e-4
    warm_start: bool = False
    fit_intercept: bool = True
    tol: float = 1e-5

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearModel:
        if not self.epsilon >= 1:
            raise ValueError(f"HuberRegressor: epsilon must be at least 1; got {self.epsilon}.")
        return jaxreg.LinearModel(
            losses.Huber(self.epsilon),
            self._per_unit_weight(self.alpha, w),
            fit_intercept=self.fit_intercept,
            fit_scale=True,
            tol=self.tol,
            max_iter=self.max_iter,
        )

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LinearModelFit:
        fitted: LinearModelFit = super()._fit(X, y, w)
        self.scale_ = np.asarray(fitted.scale).item()
        residual = y - X @ np.asarray(fitted.coef) - np.asarray(fitted.intercept)
        self.outliers_ = np.abs(residual) > self.epsilon * self.scale_
        return fitted


@estimator
class QuantileRegressor(_Composite):
    """Exact quantile regression, with the arguments of scikit-learn's.

    Args:
        quantile: The share of the targets that lie below the prediction.
        alpha: The strength of the L1 penalty, beside the mean pinball loss.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        solver: Has no effect.
        solver_options: Has no effect.
    """

    quantile: float = 0.5
    alpha: float = 1.0
    fit_intercept: bool = True
    solver: str = "highs"
    solver_options: dict[str, object] | None = None

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearModel:
        loss, penalty = losses.Quantile(self.quantile), penalties.L1(self.alpha)
        return jaxreg.LinearModel(loss, penalty, self.fit_intercept)


@estimator
class MultiTaskLasso(_Composite):
    """The lasso that keeps the same features for all targets, with scikit-learn's arguments.

    Args:
        alpha: The strength of the penalty, beside half the mean squared error.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        copy_X: Has no effect.
        max_iter: The most rounds, each on one working set of features.
        tol: As for `jaxreg.LinearModel`.
        warm_start: Whether to start from the last fit, if there is one.
        random_state: Has no effect.
        selection: Has no effect.
    """

    alpha: float = field(default=1.0, kw_only=False)
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int = 1000
    tol: float = 1e-4
    warm_start: bool = False
    random_state: object = None
    selection: str = "cyclic"

    _many_targets = True

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearModel:
        return jaxreg.LinearModel(
            penalty=penalties.MultiTaskLasso(self.alpha),
            fit_intercept=self.fit_intercept,
            tol=self.tol,
            max_iter=self.max_iter,
        )


@estimator
class GroupLasso(_Composite):
    """Least squares with `jaxreg.penalties.GroupLasso`, which keeps or drops each group whole.

    Args:
        groups: A label for each feature, a list of columns for each group, or the size of
            consecutive groups.
        alpha: The strength of the penalty, beside half the mean squared error.
        weights: A factor for each group. By default, the square root of its size.
        l1_ratio: The share of the penalty that is an L1 penalty, as in the sparse-group lasso.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        max_iter: The most rounds, each on one working set of features.
        tol: As for `jaxreg.LinearModel`.
    """

    groups: int | Sequence[object] = field(default=1, kw_only=False)
    alpha: float = field(default=1.0, kw_only=False)
    weights: ArrayLike | None = None
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    max_iter: int = 500
    tol: float = 1e-4

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.LinearModel:
        groups: Any = self.groups  # the penalty converts them
        penalty = penalties.SparseGroupLasso(groups, self.alpha, self.weights, self.l1_ratio)
        return jaxreg.LinearModel(
            penalty=penalty, fit_intercept=self.fit_intercept, tol=self.tol, max_iter=self.max_iter
        )
