"""Kernel ridge, exact or on a few centres, with scikit-learn's arguments."""

from dataclasses import field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics.pairwise import pairwise_kernels

import jaxreg
from jaxreg.core.base import Fitted
from jaxreg.core.checks import Input
from jaxreg.kernels import Kernel
from jaxreg.models.kernel_ridge import KernelRidgeFit
from jaxreg.models.nystrom import NystromRidgeFit
from jaxreg.sklearn.base import alpha_for_each_target, estimator, fit_each_target
from jaxreg.sklearn.kernel_base import KernelEstimator


@estimator
class KernelRidge(KernelEstimator):
    """`sklearn.kernel_ridge.KernelRidge`, which here can also fit an intercept.

    It minimises Σ w (y - f(x) - intercept)² + alpha |f|², where |f| is the kernel's norm.

    Args:
        alpha: The strength of the penalty: one number, or one for each target.
        kernel: A kernel's name, "precomputed", a kernel object, or a function of two rows.
        gamma: The scale of a named kernel. None and "auto" are 1 / features, and "scale" is that
            over the variance of X.
        degree: The degree of the polynomial kernel.
        coef0: Its constant term.
        kernel_params: Keyword arguments for such a function.
        fit_intercept: Whether to fit an intercept, which is not penalised.

    Attributes:
        dual_coef_: The coefficient of each training row.
        intercept_: The intercept, or 0.
        X_fit_: The training rows.
    """

    alpha: ArrayLike = field(default=1, kw_only=False)
    kernel: str | Kernel = "linear"
    gamma: float | str | None = None
    degree: int = 3
    coef0: float = 1
    kernel_params: dict[str, object] | None = None
    fit_intercept: bool = False

    _many_targets, _takes_functions = True, True

    def _matrix(self, X: np.ndarray, Z: np.ndarray) -> np.ndarray:
        return pairwise_kernels(X, Z, metric=self.kernel, **(self.kernel_params or {}))

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Fitted:
        if self.kernel_params and not self._is_function:
            raise ValueError(
                "KernelRidge takes kernel_params only for a kernel that is a function."
            )
        kernel = self._kernel(X, w)

        def fit(alpha: float, y: np.ndarray) -> Fitted:
            return self._fit_model(jaxreg.KernelRidge(kernel, alpha, self.fit_intercept), X, y, w)

        if np.size(self.alpha) == 1:
            return fit(np.asarray(self.alpha).item(), y)
        alphas = alpha_for_each_target(self.alpha, y)
        return fit_each_target(lambda k: fit(alphas[k], y[:, k]), len(alphas))

    def _publish(self, fitted: KernelRidgeFit, X: np.ndarray) -> None:
        self.dual_coef_ = fitted.coef
        self.intercept_ = fitted.intercept[()]
        self.X_fit_ = self._rows if self._is_function else X


@estimator
class NystromRidge(KernelEstimator):
    """`jaxreg.NystromRidge` as an estimator.

    It minimises the objective of `KernelRidge` among the functions Σ coef[j] kernel(centers[j], x).

    Args:
        alpha: The strength of the penalty.
        kernel: A kernel's name, "precomputed", or a `jaxreg.kernels.Kernel`.
        gamma: The scale of a named kernel. None and "auto" are 1 / features, and "scale" is that
            over the variance of X.
        degree: The degree of the polynomial kernel.
        coef0: Its constant term.
        n_centers: How many centres to choose.
        centers: "random", "pivoted", "kmeans", or an array of the centres themselves.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        std: Whether to keep what `return_std` needs. By default it is kept for up to 1,024 centres.
        tol: Conjugate gradients stop when the residual is at most this share of the right-hand
            side, both in the preconditioner's norm. The default is 1e-6, or 1e-3 in float32, and
            ten times that is accepted if rounding stops them sooner.
        max_iter: The most steps of conjugate gradients. A step is one pass over the kernel.
        random_state: The seed of the choice of centres.

    Attributes:
        centers_: The centres.
        dual_coef_: The coefficient of each centre.
        intercept_: The intercept, or 0.
        n_iter_: The steps of conjugate gradients.
    """

    alpha: float = 1.0
    kernel: str | Kernel = "rbf"
    gamma: float | str | None = "scale"
    degree: int = 3
    coef0: float = 1
    n_centers: int = 1000
    centers: str | ArrayLike = "random"
    fit_intercept: bool = True
    std: bool | None = None
    tol: float | None = None
    max_iter: int = 1000
    random_state: int | np.random.RandomState | None = None

    _many_targets = True

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.NystromRidge:
        if self._precomputed and not (isinstance(self.centers, str) and self.centers != "kmeans"):
            raise ValueError("With a precomputed kernel, centers must be 'random' or 'pivoted'.")
        names = ("alpha", "n_centers", "centers", "fit_intercept", "std", "tol", "max_iter")
        return jaxreg.NystromRidge(self._kernel(X, w), **{n: getattr(self, n) for n in names})

    def _publish(self, fitted: NystromRidgeFit, X: np.ndarray) -> None:
        self.centers_ = fitted.centers
        self.dual_coef_ = fitted.coef
        self.intercept_ = fitted.intercept[()]
        self.n_iter_ = int(fitted.info.n_iter)

    def predict(self, X: Input, return_std: bool = False) -> Any:
        """Predict a batch of rows.

        Args:
            X: The rows to predict.
            return_std: Whether to return the standard deviations too, with the noise included.
        """
        if not return_std:
            return super().predict(X)
        self._need_kernel("return_std")
        return self._predict_with_std(X)
