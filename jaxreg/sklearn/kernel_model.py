"""Kernel regression under any loss, as an estimator."""

import numpy as np

import jaxreg
from jaxreg.kernels import Kernel
from jaxreg.losses import Loss, Squared
from jaxreg.models.predictors import KernelExpansion
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.kernel_base import KernelEstimator


@estimator
class KernelModel(KernelEstimator):
    """`jaxreg.KernelModel` as an estimator.

    It minimises Σ w loss(y - f(x) - intercept) + alpha |f|² / 2, where |f| is the kernel's norm.

    Args:
        loss: One of `jaxreg.losses`, or your own. None is the squared loss.
        alpha: The strength of the penalty.
        kernel: A kernel's name, "precomputed", or a `jaxreg.kernels.Kernel`.
        gamma: The scale of a named kernel, as in `SVR`.
        degree: The degree of the polynomial kernel.
        coef0: Its constant term.
        n_centers: If given, f is a sum over this many rows, and the time is linear in the rows.
        tol: As for `jaxreg.KernelModel`.
        max_iter: As for `jaxreg.KernelModel`.
        random_state: The seed of the choice of centres.

    Attributes:
        centers_: The points on which f's terms are centred.
        dual_coef_: The coefficient of each. Some may be 0.
        intercept_: The intercept.
        n_iter_: The solver's steps, and at least 1.
    """

    loss: Loss | None = None
    alpha: float = 1.0
    kernel: str | Kernel = "rbf"
    gamma: float | str | None = "scale"
    degree: int = 3
    coef0: float = 1
    n_centers: int | None = None
    tol: float | None = None
    max_iter: int | None = None
    random_state: int | np.random.RandomState | None = None

    def _build(self, X: np.ndarray, w: np.ndarray) -> jaxreg.KernelModel:
        return jaxreg.KernelModel(
            self._kernel(X, w),
            Squared() if self.loss is None else self.loss,
            self.alpha,
            n_centers=self.n_centers,
            tol=self.tol,
            max_iter=self.max_iter,
        )

    def _publish(self, fitted: KernelExpansion, X: np.ndarray) -> None:
        self.centers_ = fitted.centers
        self.dual_coef_ = fitted.coef
        self.intercept_ = float(fitted.intercept)
        self.n_iter_ = max(int(fitted.info.n_iter), 1)
