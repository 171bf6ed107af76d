"""Relevance vector regression and sparse Bayesian linear regression as estimators."""

from typing import Any

import numpy as np

from jaxreg.models import rvr
from jaxreg.sklearn.base import Estimator, estimator
from jaxreg.sklearn.kernel_base import KernelEstimator


@estimator
class _Sparse(Estimator):
    noise: float | None = None
    hyperprior: Any = None
    fit_intercept: bool = True
    capacity: int | None = None
    tol: float | None = None
    max_iter: int = 2000
    solver: str = "closed-form"

    def _settings(self) -> dict[str, Any]:
        names = ("noise", "hyperprior", "fit_intercept", "capacity", "tol", "max_iter", "solver")
        return {name: getattr(self, name) for name in names}

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        self.intercept_ = float(fitted.intercept)
        self.noise_ = float(fitted.noise)
        self.log_evidence_ = float(fitted.log_evidence)
        self.n_iter_ = int(fitted.info.n_iter)
        self.evidence_trace_ = fitted.evidence_trace[: self.n_iter_]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at the rows of `X`, and if asked the standard deviation, noise included."""
        return self._predict_with_std(X) if return_std else super().predict(X)


@estimator
class RVR(_Sparse, KernelEstimator):
    """`jaxreg.RVR`. `dual_coef_` and `precisions_` have an entry for each row in `relevance_`."""

    kernel: Any = "rbf"
    degree: int = 3
    gamma: Any = "scale"
    coef0: float = 1.0

    def _build(self, X: np.ndarray, w: np.ndarray) -> rvr.RVR:
        return rvr.RVR(self._kernel(X, w), **self._settings())

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        kept = np.isfinite(fitted.precisions)
        self.relevance_ = fitted.relevance
        self.relevance_vectors_ = np.empty((0, 0)) if self._precomputed else X[self.relevance_]
        self.dual_coef_ = fitted.coef[kept]
        self.precisions_ = fitted.precisions[kept]


@estimator
class SparseBayes(_Sparse):
    """`jaxreg.SparseBayes`. `relevance_` lists the features that it keeps."""

    def _build(self, X: np.ndarray, w: np.ndarray) -> rvr.SparseBayes:
        return rvr.SparseBayes(**self._settings())

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.coef_ = fitted.coef
        self.precisions_ = fitted.precisions
        self.relevance_ = np.flatnonzero(np.isfinite(fitted.precisions))
