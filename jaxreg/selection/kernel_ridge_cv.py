"""Kernel ridge regression that chooses its own alpha."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxreg.core.checks import Data
from jaxreg.core.hyper import POSITIVE, Hyper, flag, hyper, option
from jaxreg.design import as_design
from jaxreg.kernels import Kernel
from jaxreg.models.kernel_ridge import KernelRidgeFit, KernelRidgeTraining, require_sweep_memory
from jaxreg.models.predictors import kernel_or_default
from jaxreg.runtime import program, shapes
from jaxreg.runtime.linalg import matmul
from jaxreg.selection.chosen_alpha import ChoosesAlpha, best_candidate
from jaxreg.selection.folds import CV, Folds, make_folds
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.kernel import path as kernel_path
from jaxreg.solvers.kernel import system as kernel_system
from jaxreg.solvers.linear import leave_one_out


class KernelRidgeCVFit(KernelRidgeFit):
    """Kernel ridge regression at the alpha that cross-validation chose.

    Attributes:
        alpha: The chosen alpha.
        cv_mse: The mean squared test error, with a row for each candidate and a column for each
            fold. Leave-one-out counts as one fold.
    """

    alpha: Float[Array, ""]
    cv_mse: Float[Array, "a k"]


class KernelRidgeCV(ChoosesAlpha[KernelRidgeCVFit]):
    """`KernelRidge` at the one of `alphas` that cross-validates best.

    It minimises Σ w (y - f(x))² + alpha |f|², at the alpha of least mean squared test error.

    Args:
        kernel: By default an RBF kernel, whose lengthscale follows from the spread of X.
        alphas: The candidates.
        cv: The number of folds, or None for exact leave-one-out.
        fit_intercept: Whether to fit an intercept, which is not penalised.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.KernelRidgeCV(alphas=[0.1, 100.0]).fit(X, y)
        >>> round(float(fitted.alpha), 3)
        0.1
    """

    kernel: Kernel | None = None
    alphas: Hyper = hyper(POSITIVE, (0.001, 0.01, 0.1, 1.0, 10.0), vector=True)
    cv: int | None = option(None, least=2)
    fit_intercept: bool = flag(False)

    many_targets = True

    _ladder = shapes.PAIRS

    def _fit(self, data: Data, key: PRNGKeyArray, cv: CV | None = None) -> KernelRidgeCVFit:
        require_sweep_memory(data.X)
        kernel = kernel_or_default(self.kernel, data.X, data.w)
        cv = self.cv if cv is None else cv
        folds = None if cv is None else make_folds(cv, data.n_given)
        alpha, errors = _choose(kernel, self.alphas, data, folds, fit_intercept=self.fit_intercept)
        coef, intercept, jitter, info = kernel_system.solve(
            kernel, data.X, data.y, data.w, alpha=alpha, fit_intercept=self.fit_intercept
        )
        return KernelRidgeCVFit(
            kernel,
            data.X,
            coef,
            intercept,
            jitter=jitter,
            alpha=alpha,
            cv_mse=errors,
            training=KernelRidgeTraining(data.y, data.w, alpha, self.fit_intercept),
            info=info,
        )


class _Fold(NamedTuple):
    coef: Float[Array, "a targets n"]
    intercept: Float[Array, "a targets"]
    test: Int[Array, " t"]
    test_w: Float[Array, " t"]


@program
def _choose(
    kernel: Kernel, alphas: Array, data: Data, folds: Folds | None, *, fit_intercept: bool
) -> tuple[Float[Array, ""], Float[Array, "a k"]]:
    """The best alpha, and the errors of all."""
    alphas = jnp.atleast_1d(alphas)
    kernel, data = held((kernel, data))
    X = as_design(data.X).to_array()
    K = kernel.tile(X, X)
    Y = data.y.reshape(len(data.y), -1)
    w = data.w
    if folds is None:
        squares = leave_one_out.kernel_errors(K, Y, w, alphas, fit_intercept=fit_intercept) ** 2
        errors = squares.mean(axis=2).sum(axis=1)[:, None] / w.sum()
        return alphas[best_candidate(errors, w.sum()[None])], errors

    def test_errors(fold: _Fold) -> Float[Array, " a"]:
        error = matmul(fold.coef, K[fold.test].T) + fold.intercept[..., None] - Y[fold.test].T[None]
        return matmul(jnp.mean(error**2, axis=1), fold.test_w) / fold.test_w.sum()

    train_w = w[folds.train] * folds.train_real
    test_w = w[folds.test] * folds.test_real
    coef, intercept = kernel_path.solve(
        K, Y, jnp.asarray(folds.train), train_w, alphas=alphas, fit_intercept=fit_intercept
    )
    errors = lax.map(test_errors, _Fold(coef, intercept, jnp.asarray(folds.test), test_w)).T
    weights = test_w.sum(axis=1) * (train_w.sum(axis=1) > 0)
    return alphas[best_candidate(errors, weights)], errors
