"""The lasso and the elastic net."""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import SPARSE_STORES, Data, Input, Stores
from jaxreg.core.hyper import NON_NEGATIVE, UNIT, Hyper, flag, hyper, option, tolerance
from jaxreg.models.linear import PenalisedFit
from jaxreg.runtime import program, shapes
from jaxreg.solvers.driver import step_limit
from jaxreg.solvers.linear import lasso


class Lasso(Model[PenalisedFit]):
    """Least squares with an L1 penalty, which makes coefficients exactly 0.

    It minimises Σ w (y - x·coef - intercept)² / (2 Σw) + alpha |coef|₁, by accelerated proximal
    steps on working sets of features. Where those are slow and the features are few, it follows
    the exact path of solutions instead, which is called the homotopy.

    Args:
        alpha: The strength of the penalty.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        positive: Whether to forbid negative coefficients.
        tol: A fit has converged when its duality gap is at most `tol` times the objective at
            coef = 0, and it is exact for penalties that are each within a share √tol of their
            own. By default 1e-9 in float64, and 1e-6 in float32.
        max_iter: The most steps. Each proximal step counts, and each pivot of the homotopy.
        penalty_factor: A factor of alpha for each feature. 0 leaves a feature unpenalised.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.Lasso(alpha=0.1).fit(X, y)
        >>> np.flatnonzero(fitted.coef).tolist()
        [0, 1]
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    fit_intercept: bool = flag(True)
    positive: bool = flag(False)
    tol: float | None = tolerance()
    max_iter: int = option(100_000, least=1)
    penalty_factor: Hyper = hyper(NON_NEGATIVE, None, vector=True)

    _ladder = shapes.FEW_PASSES

    def _stores(self) -> Stores:
        return SPARSE_STORES

    def _fit(self, data: Data, key: PRNGKeyArray) -> PenalisedFit:
        return fit_elastic_net(self, data, 1.0)


class ElasticNet(Model[PenalisedFit]):
    """Least squares with a mixture of L1 and L2 penalties.

    It is `Lasso` with the penalty alpha (l1_ratio |coef|₁ + (1 - l1_ratio) |coef|² / 2).

    Args:
        alpha: The strength of the penalty.
        l1_ratio: The share of the L1 term, from 0 for ridge regression to 1 for the lasso.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        positive: Whether to forbid negative coefficients.
        tol: A fit has converged when its duality gap is at most `tol` times the objective at
            coef = 0, and it is exact for penalties that are each within a share √tol of their
            own. By default 1e-9 in float64, and 1e-6 in float32.
        max_iter: The most steps. Each proximal step counts, and each pivot of the homotopy.
        penalty_factor: A factor of alpha for each feature. 0 leaves a feature unpenalised.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.ElasticNet(alpha=0.2, l1_ratio=0.5).fit(X, y)
        >>> np.flatnonzero(fitted.coef).tolist()
        [0, 1]
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    l1_ratio: Hyper = hyper(UNIT, 0.5)
    fit_intercept: bool = flag(True)
    positive: bool = flag(False)
    tol: float | None = tolerance()
    max_iter: int = option(100_000, least=1)
    penalty_factor: Hyper = hyper(NON_NEGATIVE, None, vector=True)

    _ladder = shapes.FEW_PASSES

    def _stores(self) -> Stores:
        return SPARSE_STORES

    def _fit(self, data: Data, key: PRNGKeyArray) -> PenalisedFit:
        return fit_elastic_net(self, data, self.l1_ratio)


class Settings(Protocol):
    """What a model says of its elastic net, apart from alpha and l1_ratio."""

    @property
    def fit_intercept(self) -> bool: ...
    @property
    def positive(self) -> bool: ...
    @property
    def tol(self) -> float | None: ...
    @property
    def max_iter(self) -> int: ...
    @property
    def penalty_factor(self) -> Hyper: ...


def alpha_by_feature(alpha: Hyper, penalty_factor: Hyper, n_features: int) -> Float[Array, " d"]:
    """The strength of the penalty on each feature."""
    if penalty_factor is None:
        return jnp.broadcast_to(alpha, (n_features,))
    if np.shape(penalty_factor) not in ((), (n_features,)):
        raise ValueError(
            f"penalty_factor has {np.size(penalty_factor)} values, but X has {n_features} features."
        )
    return jnp.broadcast_to(alpha * penalty_factor, (n_features,))


def fit_elastic_net(
    model: Lasso | ElasticNet, data: Data, l1_ratio: Hyper, start: Array | None = None
) -> PenalisedFit:
    """Fit either model to checked data, from the coefficients `start` or from 0."""
    coef, intercept, info = lasso.solve(pose(model, data, model.alpha, l1_ratio, start=start))
    return PenalisedFit(coef, intercept, info=info)


def fit_from(
    model: Lasso | ElasticNet, start: Float[np.ndarray, " d"], X: Input, y: Input, w: Input
) -> PenalisedFit:
    """`model.fit(X, y, w)`, with the solver started at the coefficients `start`."""
    return model._checked_fit(functools.partial(_fit_from, start=start), X, y, w, None)


def _fit_from(
    model: Lasso | ElasticNet, data: Data, key: PRNGKeyArray, *, start: np.ndarray
) -> PenalisedFit:
    d = data.X.shape[1]
    if start.shape != (d,) or not np.isfinite(start).all():
        raise ValueError(
            f"A warm start needs a finite coefficient for each of the {d} features; got {start}."
        )
    l1_ratio = model.l1_ratio if isinstance(model, ElasticNet) else 1.0
    return fit_elastic_net(model, data, l1_ratio, jax.device_put(start.astype(data.X.dtype)))


@program
def _penalties(alpha: Hyper, l1_ratio: Hyper, factor: Hyper, data: Data) -> tuple[Array, Array]:
    alpha = alpha_by_feature(alpha, factor, data.X.shape[1]).astype(data.X.dtype)
    l1_ratio = jnp.asarray(l1_ratio, data.X.dtype)
    return alpha * l1_ratio, alpha * (1 - l1_ratio)


def pose(
    model: Settings, data: Data, alpha: Hyper, l1_ratio: Hyper, *, start: Array | None = None
) -> lasso.Problem:
    """The problem at this penalty, with the other settings of `model`."""
    dtype = data.X.dtype
    l1, l2 = _penalties(alpha, l1_ratio, model.penalty_factor, data)
    tol = lasso.default_tol(dtype) if model.tol is None else model.tol
    return lasso.Problem(
        data.X,
        data.y,
        data.w,
        l1=l1,
        l2=l2,
        tol=jax.device_put(np.asarray(tol, dtype)),
        max_iter=step_limit(model.max_iter),
        start=start,
        fit_intercept=model.fit_intercept,
        positive=model.positive,
        may_pivot=True,
    )
