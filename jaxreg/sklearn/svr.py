"""Support vector regression, with scikit-learn's arguments."""

from typing import Any

import numpy as np

import jaxreg
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.kernel_base import KernelEstimator


@estimator
class _SupportVectors(KernelEstimator):
    """`shrinking`, `cache_size` and `verbose` are accepted, and do not affect the result."""

    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    C: float = 1.0
    shrinking: bool = True
    cache_size: float = 200
    verbose: bool = False
    max_iter: int = -1
    solver: str = "auto"

    def _settings(self, X: np.ndarray, w: np.ndarray) -> dict[str, Any]:
        max_iter = None if self.max_iter == -1 else self.max_iter
        settings = {"C": self.C, "tol": self.tol, "max_iter": max_iter, "solver": self.solver}
        return {"kernel": self._kernel(X, w), **settings}

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.support_ = fitted.support
        self.support_vectors_ = np.empty((0, 0)) if self._precomputed else fitted.support_vectors
        self.dual_coef_ = fitted.dual_coef[None]
        self.intercept_ = np.atleast_1d(fitted.intercept)
        self.epsilon_ = float(fitted.epsilon)
        self.n_support_ = np.array([len(self.support_)], np.int32)
        self.n_iter_ = int(fitted.info.n_iter)
        self.fit_status_ = int(not fitted.info.converged)
        self.shape_fit_ = X.shape

    @property
    def coef_(self) -> np.ndarray:
        """The weights of the features, for the linear kernel."""
        if not (isinstance(self.kernel, str) and self.kernel == "linear"):
            raise AttributeError("coef_ exists only for kernel='linear'.")
        return np.dot(self.dual_coef_, self.support_vectors_)


@estimator
class SVR(_SupportVectors):
    """`sklearn.svm.SVR`."""

    epsilon: float = 0.1

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.SVR:
        return jaxreg.SVR(epsilon=self.epsilon, **self._settings(X, w))


@estimator
class NuSVR(_SupportVectors):
    """`sklearn.svm.NuSVR`, which here also reports the learned `epsilon_`."""

    nu: float = 0.5

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.NuSVR:
        return jaxreg.NuSVR(nu=self.nu, **self._settings(X, w))
