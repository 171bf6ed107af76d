"""Gaussian process regression as an estimator."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Input
from jaxreg.core.limits import GivenBounds, GivenNames
from jaxreg.kernels import Kernel
from jaxreg.models import gaussian_process
from jaxreg.runtime import keys
from jaxreg.sklearn.base import Estimator, estimator
from jaxreg.sklearn.kernel_base import KernelEstimator


@estimator
class GaussianProcess(KernelEstimator):
    """A Gaussian process that tunes its kernel and noise on the evidence, unless told not to.

    The evidence is the likelihood of y with the function integrated out. The given `gamma` and
    `noise` are one start among several. Standard deviations and covariances include the noise.

    Args:
        kernel: A kernel's name, "precomputed", or a `jaxreg.kernels.Kernel`.
        gamma: The scale of a named kernel. None and "auto" are 1 / features, and "scale" is that
            over the variance of X.
        degree: The degree of the polynomial kernel.
        coef0: Its constant term.
        noise: The variance of the noise: one number, or one for each row, which is then not tuned.
        fit_intercept: Whether the prior mean is the mean of y, and not 0.
        optimize: Whether to maximise the evidence, by L-BFGS, over the noise, the kernel's
            hyperparameters and its variance.
        per_feature: Whether that search gives each feature a lengthscale of its own.
        n_starts: The number of starting points from which it runs. They are the likeliest of ten.
        tol: It stops when no slope of the log evidence exceeds this, in nats for each row and
            target, and for a unit change in the logarithm of a hyperparameter. The default is 1e-5,
            or 1e-3 in float32.
        max_iter: The most steps of L-BFGS from each start. A step evaluates the evidence once.
        fixed: The names of hyperparameters that the search leaves as given, such as "noise".
        bounds: A mapping from such names to the `(low, high)` within which the search stays.

    Attributes:
        kernel_: The kernel, as tuned.
        noise_: The variance of the noise, as tuned.
        jitter_: What had to be added to the noise for the matrix to be factored.
        log_evidence_: The log marginal likelihood of the training targets.
        dual_coef_: The coefficient of each training row.
        intercept_: The prior mean.
        n_iter_: The steps of L-BFGS from the best start, or 1 without tuning.
    """

    kernel: str | Kernel = "rbf"
    degree: int = 3
    gamma: float | str | None = "scale"
    coef0: float = 1.0
    noise: ArrayLike = 0.1
    fit_intercept: bool = True
    optimize: bool = True
    per_feature: bool = False
    n_starts: int = 1
    tol: float | None = None
    max_iter: int = 500
    fixed: GivenNames = None
    bounds: GivenBounds = None

    _many_targets = True

    def _build(self, X: np.ndarray, w: np.ndarray) -> gaussian_process.GaussianProcess:
        noise = self.noise
        if np.ndim(noise) == 1 and np.size(noise) != len(X):
            raise ValueError(f"noise has {np.size(noise)} values, but X has {len(X)} rows.")
        names = ("fit_intercept", "optimize", "per_feature", "n_starts", "tol", "max_iter")
        settings = {name: getattr(self, name) for name in (*names, "fixed", "bounds")}
        return gaussian_process.GaussianProcess(self._kernel(X, w), noise, **settings)

    def _fit_model(
        self, model: Model, X: np.ndarray, y: np.ndarray, w: np.ndarray, **per_row: object
    ) -> Fitted:
        if not (self._precomputed and self.optimize):
            return super()._fit_model(model, X, y, w)
        # A prediction brings an unscaled matrix, so the tuned variance moves to the coefficients.
        fitted = Estimator._fit_model(self, model, np.arange(len(X), dtype=X.dtype)[:, None], y, w)
        return dataclasses.replace(fitted, kernel=None, coef=fitted.coef * fitted.kernel.variance)

    def _publish(self, fitted: gaussian_process.GaussianProcessFit, X: np.ndarray) -> None:
        self.kernel_ = fitted.kernel
        self.noise_ = fitted.noise if fitted.noise.ndim else float(fitted.noise)
        self.jitter_ = float(fitted.jitter)
        self.log_evidence_ = float(fitted.log_evidence)
        self.dual_coef_ = fitted.coef
        self.intercept_ = fitted.intercept if fitted.intercept.ndim else float(fitted.intercept)
        self.n_iter_ = int(fitted.info.n_iter)

    def predict(self, X: Input, return_std: bool = False, return_cov: bool = False) -> Any:
        """Predict a batch of rows.

        Args:
            X: The rows to predict.
            return_std: Whether to return the standard deviations too.
            return_cov: Whether to return the covariance too.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        if return_std:
            self._need_kernel("return_std")
            return self._predict_with_std(X)
        if return_cov:
            self._need_kernel("return_cov")
            return self._apply(X, lambda fitted, X: (fitted.predict(X), fitted.predict_cov(X)))
        return super().predict(X)

    def sample_y(
        self, X: Input, n_samples: int = 1, random_state: int | np.random.RandomState | None = 0
    ) -> np.ndarray:
        """Joint draws of new observations at the rows of `X`, along the last axis.

        Args:
            X: The rows to predict.
            n_samples: The number of draws.
            random_state: Their seed.
        """
        self._need_kernel("sample_y")
        key = keys.seeded(check_random_state(random_state).randint(2**31 - 1))
        return self._apply(
            X, lambda fit, X: np.moveaxis(fit.sample(X, key, n_samples, True), 0, -1)
        )
