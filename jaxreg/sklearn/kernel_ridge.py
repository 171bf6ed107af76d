"""Kernel ridge, with scikit-learn's arguments."""

from dataclasses import field
from typing import Any

import numpy as np

import jaxreg
from jaxreg.sklearn.base import alpha_for_each_target, estimator, fit_each_target
from jaxreg.sklearn.kernel_base import KernelEstimator


@estimator
class KernelRidge(KernelEstimator):
    """`sklearn.kernel_ridge.KernelRidge`, which here can also fit an intercept."""

    alpha: Any = field(default=1, kw_only=False)
    kernel: Any = "linear"
    gamma: Any = None
    degree: int = 3
    coef0: float = 1
    kernel_params: Any = None
    fit_intercept: bool = False

    _many_targets = True
    _only_defaults = ("kernel_params",)

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Any:
        kernel = self._kernel(X, w)

        def fit(alpha: Any, y: np.ndarray) -> Any:
            return self._fit_model(jaxreg.KernelRidge(kernel, alpha, self.fit_intercept), X, y, w)

        if np.size(self.alpha) == 1:
            return fit(np.asarray(self.alpha).item(), y)
        alphas = alpha_for_each_target(self.alpha, y)
        return fit_each_target(lambda k: fit(alphas[k], y[:, k]), len(alphas))

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.dual_coef_ = fitted.coef[: len(X)]
        self.intercept_ = fitted.intercept[()]
        self.X_fit_ = X
