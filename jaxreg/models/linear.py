"""Least squares and ridge regression."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxreg.core import memory
from jaxreg.core.base import Model
from jaxreg.core.checks import Data
from jaxreg.core.hyper import NON_NEGATIVE, POSITIVE, Hyper, flag, hyper
from jaxreg.models.predictors import LinearFit
from jaxreg.solvers import least_squares
from jaxreg.solvers.leave_one_out import ridge_errors


def _require_memory(X: Array) -> None:
    n, d = X.shape
    needed = (3 * n * d + 8 * min(n, d) * d) * X.dtype.itemsize
    memory.require(needed, f"Least squares on {n:,} x {d:,}", "Use float32, or fewer rows.")


class LeastSquaresFit(LinearFit):
    """A linear fit with the `rank` of its features, after centring if it has an intercept."""

    rank: Int[Array, ""]


class LinearRegression(Model[LeastSquaresFit]):
    """Minimises Σ w (y - x·coef - intercept)². Among equal fits it takes the least |coef|."""

    fit_intercept: bool = flag(True)

    many_targets = True

    def _fit(self, data: Data, key: PRNGKeyArray) -> LeastSquaresFit:
        _require_memory(data.X)
        alpha = jnp.zeros((), data.X.dtype)
        coef, intercept, details, info = least_squares.solve(
            data.X, data.y, data.w, alpha, self.fit_intercept, keep_details=True
        )
        assert details is not None
        return LeastSquaresFit(coef, intercept, details.factors.rank, info=info)


class Ridge(Model[LinearFit]):
    """Minimises Σ w (y - x·coef - intercept)² + alpha |coef|²."""

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    fit_intercept: bool = flag(True)

    many_targets = True

    def _fit(self, data: Data, key: PRNGKeyArray) -> LinearFit:
        _require_memory(data.X)
        coef, intercept, _, info = least_squares.solve(
            data.X, data.y, data.w, self.alpha, self.fit_intercept
        )
        return LinearFit(coef, intercept, info=info)


class RidgeCVFit(LinearFit):
    """A ridge fit at the chosen `alpha`, with each candidate's leave-one-out mean squared error."""

    alpha: Float[Array, ""]
    loo_mse: Float[Array, " candidates"]


class RidgeCV(Model[RidgeCVFit]):
    """`Ridge` at the one of `alphas` that has the least exact leave-one-out error.

    A row is left out with all its weight. Derivatives pass through the fit, not the choice.
    """

    alphas: Hyper = hyper(POSITIVE, (0.1, 1.0, 10.0), vector=True)
    fit_intercept: bool = flag(True)

    many_targets = True

    def _fit(self, data: Data, key: PRNGKeyArray) -> RidgeCVFit:
        _require_memory(data.X)
        if len(data.y) < 2:
            raise ValueError("Leave-one-out needs two rows or more; got 1 sample.")
        return _fit_best(self, data)


@eqx.filter_jit
def _fit_best(model: RidgeCV, data: Data) -> RidgeCVFit:
    X, y, w, alphas = data.X, data.y, data.w, jnp.atleast_1d(model.alphas)
    errors = ridge_errors(X, y.reshape(len(y), -1), w, alphas, model.fit_intercept)
    mse = jnp.sum(jnp.mean(errors**2, axis=2), axis=1) / jnp.sum(w)
    alpha = alphas[jnp.argmin(mse)]
    coef, intercept, _, info = least_squares.solve(X, y, w, alpha, model.fit_intercept)
    return RidgeCVFit(coef, intercept, alpha, mse, info=info)
