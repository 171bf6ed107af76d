"""The lasso and the elastic net."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import Data
from jaxreg.core.hyper import NON_NEGATIVE, UNIT, Hyper, flag, hyper, option, tolerance
from jaxreg.models.predictors import LinearFit
from jaxreg.solvers import lasso
from jaxreg.solvers.driver import step_limit


class Lasso(Model[LinearFit]):
    """Minimises Σ w (y - x·coef - intercept)² / (2 Σw) + alpha |coef|₁, with exact zeros.

    It stops when the duality gap, `info.optimality`, is at most `tol` times the objective at
    coef = 0. By default that is 1e-9 in float64 and 1e-6 in float32. `max_iter` counts proximal
    steps. With `positive`, no coefficient is negative.
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    fit_intercept: bool = flag(True)
    positive: bool = flag(False)
    tol: float | None = tolerance()
    max_iter: int = option(100_000, least=1)

    def _fit(self, data: Data, key: PRNGKeyArray) -> LinearFit:
        return fit_elastic_net(self, data, 1.0)


class ElasticNet(Model[LinearFit]):
    """`Lasso` with the penalty alpha (l1_ratio |coef|₁ + (1 - l1_ratio) |coef|² / 2)."""

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    l1_ratio: Hyper = hyper(UNIT, 0.5)
    fit_intercept: bool = flag(True)
    positive: bool = flag(False)
    tol: float | None = tolerance()
    max_iter: int = option(100_000, least=1)

    def _fit(self, data: Data, key: PRNGKeyArray) -> LinearFit:
        return fit_elastic_net(self, data, self.l1_ratio)


def fit_elastic_net(
    model: Lasso | ElasticNet, data: Data, l1_ratio: Hyper, start: Array | None = None
) -> LinearFit:
    """Fit either model to checked data, from the coefficients `start` or from 0."""
    dtype = data.X.dtype
    alpha = jnp.broadcast_to(model.alpha, data.X.shape[1:])
    default_tol = 1e-9 if dtype == np.float64 else 1e-6
    problem = lasso.Problem(
        data.X,
        data.y,
        data.w,
        l1=alpha * l1_ratio,
        l2=alpha * (1 - l1_ratio),
        tol=jnp.asarray(default_tol if model.tol is None else model.tol, dtype),
        max_iter=step_limit(model.max_iter),
        start=start,
        fit_intercept=model.fit_intercept,
        positive=model.positive,
    )
    coef, intercept, info = lasso.solve(problem)
    return LinearFit(coef, intercept, info=info)
