"""Kernel ridge regression."""

from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core import memory
from jaxreg.core.base import Model
from jaxreg.core.checks import Data
from jaxreg.core.hyper import NON_NEGATIVE, Hyper, flag, hyper
from jaxreg.kernels import Kernel
from jaxreg.models.predictors import KernelExpansion, kernel_or_default
from jaxreg.solvers import kernel_system


class KernelRidgeFit(KernelExpansion):
    """A kernel expansion over the training rows. `jitter` is what had to be added to alpha."""

    jitter: Float[Array, ""]


class KernelRidge(Model[KernelRidgeFit]):
    """Minimises Σ w (y - f(x) - intercept)² + alpha |f|², that is, solves (K + alpha I) coef = y.

    It takes n³ time and n² memory. The default kernel is an RBF scaled to the data.
    """

    kernel: Kernel | None = None
    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    fit_intercept: bool = flag(False)

    many_targets = True

    def _fit(self, data: Data, key: PRNGKeyArray) -> KernelRidgeFit:
        n = len(data.X)
        memory.require(
            3 * n * n * data.X.dtype.itemsize,
            f"KernelRidge on {n:,} rows",
            "Use SVR, which never holds the kernel matrix, or fewer rows.",
        )
        kernel = kernel_or_default(self.kernel, data.X, data.w)
        coef, intercept, jitter, info = kernel_system.solve(
            kernel, data.X, data.y, data.w, self.alpha, self.fit_intercept
        )
        return KernelRidgeFit(kernel, data.X, coef, intercept, jitter, info=info)
