"""Support vector regression, with scikit-learn's arguments."""

from typing import Any

import numpy as np

import jaxreg
from jaxreg.kernels import Kernel
from jaxreg.models.svr import SVRFit
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.kernel_base import KernelEstimator


@estimator
class _SupportVectors(KernelEstimator):
    """What `SVR` and `NuSVR` share."""

    kernel: str | Kernel = "rbf"
    degree: int = 3
    gamma: str | float = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    C: float = 1.0
    shrinking: bool = True
    cache_size: float = 200
    verbose: bool = False
    max_iter: int = -1
    solver: str = "auto"

    _takes_functions = True

    def _matrix(self, X: np.ndarray, Z: np.ndarray) -> np.ndarray:
        return self.kernel(X, Z)  # type: ignore[operator, return-value, arg-type]

    def _settings(self, X: np.ndarray, w: np.ndarray) -> dict[str, Any]:
        max_iter = None if self.max_iter == -1 else self.max_iter
        settings = {"C": self.C, "tol": self.tol, "max_iter": max_iter, "solver": self.solver}
        return {"kernel": self._kernel(X, w), **settings}

    def _publish(self, fitted: SVRFit, X: np.ndarray) -> None:
        self.support_ = fitted.support
        self.support_vectors_ = np.empty((0, 0)) if self._precomputed else fitted.support_vectors
        self.dual_coef_ = fitted.dual_coef[None]
        self.intercept_ = np.atleast_1d(fitted.intercept)
        self.epsilon_ = float(fitted.epsilon)
        self.n_support_ = np.array([len(self.support_)], np.int32)
        self.n_iter_ = int(fitted.info.n_iter)
        self.fit_status_ = int(not fitted.info.converged)
        self.shape_fit_ = len(X), self.n_features_in_

    @property
    def coef_(self) -> np.ndarray:
        """The weights of the features, for the linear kernel."""
        if not (isinstance(self.kernel, str) and self.kernel == "linear"):
            raise AttributeError("coef_ exists only for kernel='linear'.")
        coef = np.dot(self.dual_coef_, self.support_vectors_)
        coef.flags.writeable = False  # an edit would not reach the predictions
        return coef


@estimator
class SVR(_SupportVectors):
    """`jaxreg.SVR`, with the arguments of `sklearn.svm.SVR`.

    Args:
        kernel: A name, as in scikit-learn ("rbf", "linear", "poly", "laplacian", "precomputed"), a
            kernel object, or a function from two tables to their kernel matrix.
        degree: The degree of the "poly" kernel.
        gamma: The factor of the distance or the dot product in a named kernel. "scale" is
            1 / (n_features X.var()), and "auto" is 1 / n_features.
        coef0: The constant of the "poly" kernel.
        tol: The largest violation of an optimality condition that may remain, in the units of y.
        C: The price of a unit of error outside the tube, on a row of weight 1.
        shrinking: Accepted for scikit-learn's sake. It has no effect.
        cache_size: Has no effect. `jaxreg.memory_budget` limits the memory.
        verbose: Has no effect. `jaxreg.monitor` reports progress.
        max_iter: The most pair steps and Newton steps together. -1 allows 1,000,000 + 2,000 n.
        solver: "auto", "smo" or "newton", as in `jaxreg.SVR`.
        epsilon: The half-width of the tube, in the units of y.

    Attributes:
        support_: The row numbers of the support vectors.
        support_vectors_: Their features. It is empty for a precomputed kernel.
        dual_coef_: Their coefficients, as a matrix of one row.
        intercept_: The intercept, as an array of one value.
        epsilon_: The half-width of the tube, in the units of y.
        n_support_: The number of support vectors, as an array of one value.
        n_iter_: The pair steps and Newton steps that the fit took.
        fit_status_: 0 if the fit converged, and 1 if not.
        shape_fit_: The shape of the training X.
    """

    epsilon: float = 0.1

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.SVR:
        return jaxreg.SVR(epsilon=self.epsilon, **self._settings(X, w))


@estimator
class NuSVR(_SupportVectors):
    """`jaxreg.NuSVR`, with the arguments of `sklearn.svm.NuSVR`.

    Args:
        kernel: A name, as in scikit-learn ("rbf", "linear", "poly", "laplacian", "precomputed"), a
            kernel object, or a function from two tables to their kernel matrix.
        degree: The degree of the "poly" kernel.
        gamma: The factor of the distance or the dot product in a named kernel. "scale" is
            1 / (n_features X.var()), and "auto" is 1 / n_features.
        coef0: The constant of the "poly" kernel.
        tol: The largest violation of an optimality condition that may remain, in the units of y.
        C: The price of a unit of error outside the tube, on a row of weight 1.
        shrinking: Accepted for scikit-learn's sake. It has no effect.
        cache_size: Has no effect. `jaxreg.memory_budget` limits the memory.
        verbose: Has no effect. `jaxreg.monitor` reports progress.
        max_iter: The most pair steps and Newton steps together. -1 allows 1,000,000 + 2,000 n.
        solver: "auto", "smo" or "newton", as in `jaxreg.SVR`.
        nu: At most this share of the rows lie outside the tube, and at least this share are
            support vectors.

    Attributes:
        support_: The row numbers of the support vectors.
        support_vectors_: Their features. It is empty for a precomputed kernel.
        dual_coef_: Their coefficients, as a matrix of one row.
        intercept_: The intercept, as an array of one value.
        epsilon_: The half-width of the tube, in the units of y.
        n_support_: The number of support vectors, as an array of one value.
        n_iter_: The pair steps and Newton steps that the fit took.
        fit_status_: 0 if the fit converged, and 1 if not.
        shape_fit_: The shape of the training X.
    """

    nu: float = 0.5

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.NuSVR:
        return jaxreg.NuSVR(nu=self.nu, **self._settings(X, w))
