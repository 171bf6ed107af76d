"""The rules for least squares, the lasso and GLMs."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.core.checks import Data
from jaxreg.core.hyper import Hyper, cast
from jaxreg.design import weighted_mean
from jaxreg.kernels import Linear
from jaxreg.models import glm as glm_model
from jaxreg.models.glm_fit import GLMFit
from jaxreg.models.lasso import ElasticNet, Lasso, alpha_by_feature
from jaxreg.models.linear import LinearRegression, Ridge, RidgeCV, RidgeCVFit
from jaxreg.models.predictors import LinearFit
from jaxreg.runtime import is_eager, program
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import matmul, per_row
from jaxreg.runtime.tracing import bucket, first_indices, is_traced
from jaxreg.selection.paths import LassoCV, LassoCVFit
from jaxreg.selection.study import Side
from jaxreg.solvers import glm
from jaxreg.solvers.glm.problem import terms_at
from jaxreg.solvers.held_out import dual, homotopy, newton
from jaxreg.solvers.held_out.problem import Columns, Derivatives, HeldOut, Limits, Problem


def squared_loss(data: Data, prediction: Array) -> Derivatives:
    """The derivatives of w (y - prediction)² / 2."""
    w = per_row(data.w, prediction)
    return Derivatives(jnp.where(w > 0, w * (prediction - data.y), 0), data.w)


def capacity_for(active: Bool[Array, " d"]) -> int:
    """A size that holds the active coefficients."""
    return bucket(int(np.sum(np.asarray(active))), len(active)) if is_eager() else len(active)


def active_columns(active: Bool[Array, " d"], capacity: int) -> tuple[Columns, Array, Array]:
    """The active columns as features; their numbers, padded to the capacity; and which are real."""
    d = len(active)
    if capacity == d:
        return Columns(), jnp.arange(d), active
    index = first_indices(active, capacity)
    return Columns(index % d), index % d, index < d


@program
def _on_active_columns(p: Problem, capacity: int) -> Problem:
    features, index, used = active_columns(p.active, capacity)
    assert p.limits is not None
    return dataclasses.replace(
        p,
        features=features,
        coef=p.coef[index],
        active=used,
        stiffness=p.stiffness[index],
        limits=Limits(p.limits.low[index], p.limits.high[index]),
    )


def _solve(p: Problem, X: Array) -> HeldOut:
    """`p` lacks X, which a program would copy."""
    if p.limits is not None and (capacity := capacity_for(p.active)) < len(p.active):
        p = _on_active_columns(p, capacity)
    return newton.solve(dataclasses.replace(p, X=X))


def sign_limits(coef: Array, has_kink: Array) -> Limits:
    """Keep each coefficient that has a kink at 0 on its own side of it."""
    far = jnp.full_like(coef, jnp.inf)
    return Limits(
        jnp.where(has_kink & (coef > 0), 0, -far), jnp.where(has_kink & (coef < 0), 0, far)
    )


def _eta(fitted: LinearFit, X: Array) -> Array:
    return matmul(X, fitted.coef) + fitted.intercept[None]


@program
def _ridge_problem(fitted: LinearFit, data: Data, alpha: Hyper, fit_intercept: bool) -> Problem:
    d, eta = data.X.shape[1], _eta(fitted, data.X)
    return Problem(
        features=Columns(),
        X=None,  # type: ignore[arg-type]  # `_solve` adds it
        w=data.w,
        eta=eta,
        derivatives=squared_loss(data, eta),
        coef=fitted.coef,
        active=jnp.ones(d, bool),
        stiffness=jnp.full(d, alpha, eta.dtype),
        fit_intercept=fit_intercept,
        quadratic=True,
    )


@program
def _wide_ridge(data: Data, alpha: Hyper, fit_intercept: bool) -> HeldOut:
    X = data.X - fit_intercept * weighted_mean(data.X, data.w)[None]
    alpha = jnp.asarray(alpha, X.dtype)
    return dual.ridge(Linear(), X, data.y, data.w, alpha=alpha, fit_intercept=fit_intercept)


def ridge(model: LinearRegression | Ridge | RidgeCV, fitted: LinearFit, rows: Side) -> HeldOut:
    data = rows.data
    alpha: Hyper = np.zeros(())
    if isinstance(model, Ridge):
        alpha = model.alpha
    elif isinstance(fitted, RidgeCVFit):
        alpha = fitted.alpha
    if len(data.X) < data.X.shape[1]:
        return _wide_ridge(data, alpha, model.fit_intercept)
    plain = LinearFit(fitted.coef, fitted.intercept, info=fitted.info)
    return _solve(_ridge_problem(plain, data, alpha, model.fit_intercept), data.X)


def _with_elastic_net(
    coef: Array, w: Array, l1: Array, l2: Array, *, positive: bool, sparse: bool = True
) -> dict[str, Any]:
    """The fields of a `Problem` that describe the penalty Σw (l1 |coef| + l2 coef² / 2)."""
    has_kink = (l1 > 0) | positive
    return {
        "features": Columns(),
        "X": None,
        "w": w,
        "coef": coef,
        "active": (coef != 0) | ~has_kink,
        "stiffness": l2 * jnp.sum(w),
        "averaged": True,
        "limits": sign_limits(coef, has_kink) if sparse else None,
    }


@program
def _elastic_net_problem(
    model: Lasso | ElasticNet | LassoCV, fitted: LinearFit, data: Data
) -> tuple[Problem, homotopy.Kinks]:
    model = cast(model, data.y.dtype)
    alpha = fitted.alpha if isinstance(fitted, LassoCVFit) else model.alpha  # type: ignore[union-attr]
    alpha = alpha_by_feature(alpha, model.penalty_factor, data.X.shape[1])
    ratio = 1 if isinstance(model, Lasso) else model.l1_ratio
    eta = _eta(fitted, data.X)
    penalty = _with_elastic_net(
        fitted.coef, data.w, alpha * ratio, alpha * (1 - ratio), positive=model.positive
    )
    derivatives = squared_loss(data, eta)
    p = Problem(eta=eta, derivatives=derivatives, fit_intercept=model.fit_intercept, **penalty)
    return p, homotopy.Kinks(alpha * ratio * jnp.sum(data.w), jnp.bool_(model.positive))


def elastic_net(model: Lasso | ElasticNet | LassoCV, fitted: LinearFit, rows: Side) -> HeldOut:
    X = rows.data.X
    p, kinks = _elastic_net_problem(model, fitted, rows.data)
    result = _solve(p, X)
    if is_eager() and X.shape[1] <= profile().lasso.most_homotopy_columns:
        return homotopy.refined(dataclasses.replace(p, X=X), kinks, result)
    return result


class _Deviance(eqx.Module):
    """The derivatives of half of each row's weighted deviance."""

    problem: glm.Problem

    def __call__(self, eta: Float[Array, " n"]) -> Derivatives:
        terms = terms_at(self.problem, eta)
        w = jnp.where(jnp.isfinite(terms.deviance), self.problem.w, jnp.nan)
        return Derivatives(w * terms.slope, w * terms.observed)


@program
def _glm_problem(model: glm_model.GLM, fitted: LinearFit, rows: Side, sparse: bool) -> Problem:
    data = rows.data
    posed = glm_model.problem_of(cast(model, data.y.dtype), data, rows.per_row.get("offset"))
    eta, loss = _eta(fitted, data.X) + posed.offset, _Deviance(posed)
    penalty = _with_elastic_net(
        fitted.coef, data.w, posed.l1, posed.l2, positive=model.positive, sparse=sparse
    )
    return Problem(
        eta=eta, derivatives=loss(eta), loss=loss, fit_intercept=model.fit_intercept, **penalty
    )


def has_kinks(model: glm_model.GLM) -> bool:
    """Whether a GLM may have an L1 term or a constraint."""
    factors = model.alpha, model.l1_ratio
    return model.positive or all(is_traced(v) or bool(np.asarray(v) > 0) for v in factors)


def generalised(model: glm_model.GLM, fitted: GLMFit, rows: Side) -> HeldOut:
    plain = LinearFit(fitted.coef, fitted.intercept, info=fitted.info)
    if model.fit_overdispersion:
        model = dataclasses.replace(model, family=fitted.family)
    return _solve(_glm_problem(model, plain, rows, has_kinks(model)), rows.data.X)
