"""The rules for `LinearModel` and `KernelModel`, which take any loss."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.checks import Data
from jaxreg.core.hyper import cast
from jaxreg.core.padding import is_built_in
from jaxreg.losses import Loss, PiecewiseLinear, Quantile, Squared
from jaxreg.models.kernel_model import KernelModel, _by_duals
from jaxreg.models.linear_model import LinearModel, LinearModelFit
from jaxreg.models.predictors import KernelExpansion
from jaxreg.penalties import L2, Bounds, Penalty
from jaxreg.penalties.base import Unpenalised
from jaxreg.runtime import program, shapes
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, safe_divide
from jaxreg.selection.held_out import kernel, linear
from jaxreg.selection.study import Side
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.held_out import dual, newton, pivots, smoothing
from jaxreg.solvers.held_out.problem import Columns, Derivatives, HeldOut, Limits, Problem
from jaxreg.solvers.linear.composite.problem import slope_of


def knows(penalty: Penalty) -> bool:
    """Whether the penalty is surely smooth in each coefficient that is off 0 and off its bounds."""
    return is_built_in(penalty, _without_bounds(penalty))


def _without_bounds(penalty: Penalty) -> Penalty:
    return penalty._inner if isinstance(penalty, Bounds) else penalty


def _bounds(penalty: Penalty, coef: Float[Array, " d"]) -> Limits:
    low, high = (penalty.lower, penalty.upper) if isinstance(penalty, Bounds) else (None, None)
    return Limits(
        jnp.full_like(coef, -jnp.inf if low is None else low),
        jnp.full_like(coef, jnp.inf if high is None else high),
    )


def _smooth(loss: Loss, residual: Array, w: Array, scale: Array | float = 1) -> Derivatives:
    """The derivatives of w scale loss(residual / scale)."""
    standard = jnp.where(w > 0, residual, 0) / scale
    slope, curvature = jax.jvp(slope_of(loss), (standard,), (jnp.ones_like(standard),))
    return Derivatives(-w * slope, w * curvature / scale)


def _with_loss(
    p: Problem, loss: Loss, y: Array, penalty_slope: Array, scale: Array | float = 1
) -> Problem:
    """The problem with its `derivatives` filled in."""
    if isinstance(loss, PiecewiseLinear):
        derivatives = smoothing.derivatives(p, y - p.eta, loss.pieces(), penalty_slope)
    else:
        derivatives = _smooth(loss, y - p.eta, p.w, scale)
    return dataclasses.replace(p, derivatives=derivatives)


def _of_target(array: Array, target: Int[Array, ""]) -> Float[Array, " m"]:
    return array.reshape(len(array), -1)[:, target]


@program
def _movable(penalty: Penalty, coef: Array, target: Int[Array, ""]) -> Bool[Array, " d"]:
    coef = _of_target(coef, target)
    if isinstance(penalty, Unpenalised | L2):
        return jnp.ones(len(coef), bool)
    low, high = _bounds(cast(penalty, coef.dtype), coef)
    return (coef != 0) & (low < coef) & (coef < high)


@program
def _linear_problem(
    model: LinearModel, fitted: LinearModelFit, data: Data, target: Int[Array, ""], capacity: int
) -> Problem:
    """That of one target, with the coefficients of any others held."""
    model = cast(model, data.y.dtype)
    penalty, total = model._penalty, jnp.sum(data.w)
    features, index, used = linear.active_columns(_movable(penalty, fitted.coef, target), capacity)
    own = _of_target(fitted.coef, target)
    coef = own[index]

    def penalty_after(move: Float[Array, " k"]) -> Float[Array, ""]:
        moved = fitted.coef.reshape(len(own), -1).at[index, target].add(jnp.where(used, move, 0))
        return total * _without_bounds(penalty)(moved.reshape(fitted.coef.shape))

    def outward_slope(j: Array, share: float) -> Array:
        """The penalty's slope away from 0, when coefficient j is at a share of its value."""
        at = jnp.where(jnp.arange(capacity) == j, held(coef), 0)
        return jax.jvp(penalty_after, ((share - 1) * at,), (jnp.sign(at),))[1]

    limits, zero = None, jnp.zeros_like(coef)
    if not isinstance(penalty, Unpenalised | L2):
        eps = eps_of(coef)
        near, here = (
            jax.vmap(outward_slope, (0, None))(jnp.arange(capacity), s) for s in (16 * eps, 1.0)
        )
        signs = linear.sign_limits(coef, has_kink=near > eps**0.3 * here)
        low, high = _bounds(penalty, own)
        limits = Limits(jnp.maximum(signs.low, low[index]), jnp.minimum(signs.high, high[index]))
    if penalty.separable:
        stiffness = jax.jvp(jax.grad(penalty_after), (zero,), (jnp.ones_like(zero),))[1]
    else:
        stiffness = jax.hessian(penalty_after)(zero)
    p = Problem(
        features=features,
        X=data.X,
        w=data.w,
        eta=matmul(data.X, own) + fitted.intercept.ravel()[target],
        derivatives=None,  # type: ignore[arg-type]  # `_with_loss` adds them
        coef=coef,
        active=used,
        stiffness=stiffness,
        fit_intercept=model.fit_intercept,
        averaged=True,
        limits=limits,
    )
    scale = 1.0 if fitted.scale is None else fitted.scale.ravel()[target]
    y = _of_target(data.y, target)
    return _with_loss(p, model.loss, y, jax.grad(penalty_after)(zero), scale)


@program
def _side_by_side(results: list[HeldOut]) -> HeldOut:
    predictors, doubts = zip(*((r.predictor, r.doubtful) for r in results), strict=True)
    return HeldOut(jnp.stack(predictors, axis=1), jnp.stack(doubts).any(axis=0))


def linear_model(model: LinearModel, fitted: LinearModelFit, rows: Side) -> HeldOut:
    """A fitted scale stays as it is."""
    data, results = rows.data, []
    for target in map(jax.device_put, np.arange(data.y.size // len(data.y), dtype=np.int32)):
        capacity = linear.capacity_for(_movable(model._penalty, fitted.coef, target))
        newton.require_memory(data.w, capacity)
        results.append(newton.solve(_linear_problem(model, fitted, data, target, capacity)))
    return results[0] if data.y.ndim == 1 else _side_by_side(results)


@program
def _on_centers(model: KernelModel, fitted: KernelExpansion, data: Data) -> Problem:
    """In the features that make the kernel's norm a plain one."""
    model, used = cast(model, data.y.dtype), kernel.nonzero_terms(fitted.coef)
    K = fitted.kernel.tile(fitted.centers, fitted.centers) * used[:, None] * used[None]
    scale = jnp.where(used.any(), jnp.max(jnp.diagonal(K)), 1)
    K = add_diagonal(K, scale * jnp.where(used, 16 * eps_of(K) * jnp.sum(used) ** 0.5, 1))
    root, _ = newton.inverse_factor(K, scale)
    coef = matmul(root, matmul(K, fitted.coef))
    p = Problem(
        features=Columns(),
        X=matmul(fitted.kernel.tile(data.X, fitted.centers), root.T),
        w=data.w,
        eta=fitted._predict(data.X),
        derivatives=None,  # type: ignore[arg-type]  # `_with_loss` adds them
        coef=coef,
        active=used,
        stiffness=jnp.full_like(coef, model.alpha),
        fit_intercept=True,
    )
    return _with_loss(p, model.loss, data.y, model.alpha * coef)


@program
def _smooth_expansion(model: KernelModel, fitted: KernelExpansion, data: Data) -> dual.Expansion:
    model, prediction = cast(model, data.y.dtype), fitted._predict(data.X)
    _, curvature = _smooth(model.loss, data.y - prediction, data.w)
    # A row of less curvature would lose its span in the rounding of its noise.
    free = curvature * fitted.kernel.diag(data.X) > eps_of(curvature) ** 0.5 * model.alpha
    noise = safe_divide(model.alpha, curvature * free)
    return dual.Expansion(fitted.kernel, data.X, data.w, fitted.coef, prediction, free, noise)


@program
def _kinked_expansion(
    model: KernelModel, fitted: KernelExpansion, data: Data
) -> tuple[dual.Expansion, pivots.Kinks]:
    assert isinstance(model.loss, PiecewiseLinear)
    prediction, pieces = fitted._predict(data.X), model.loss.pieces()
    return kernel.with_kinks(fitted.kernel, data, fitted.coef, prediction, pieces, 1 / model.alpha)


def kernel_model(model: KernelModel, fitted: KernelExpansion, rows: Side) -> HeldOut:
    data = rows.data
    if model.n_centers is not None:
        kernel.require_memory(data, len(fitted.centers))
        return newton.solve(_on_centers(model, fitted, data))
    if type(model.loss) is Squared:
        kernel.require_memory(data, len(data.w))
        return kernel._ridge(fitted.kernel, data, model.alpha, np.zeros((), data.w.dtype), True)
    if isinstance(model.loss, PiecewiseLinear) and not isinstance(model.loss, Quantile):
        # The fit has dropped the rows inside the tube, and does not say which those were.
        a = _by_duals(cast(model, data.y.dtype), fitted.kernel, data).coef
    else:
        a = shapes.padded(fitted.coef, len(data.w), 0)
    fitted = KernelExpansion(fitted.kernel, data.X, a, fitted.intercept, info=fitted.info)
    if isinstance(model.loss, PiecewiseLinear):
        expansion, kinks = _kinked_expansion(model, fitted, data)
        return pivots.solve(expansion, kinks, kernel.capacity_for(data, expansion.free))
    expansion = _smooth_expansion(model, fitted, data)
    return dual.step(expansion, kernel.capacity_for(data, expansion.free))
