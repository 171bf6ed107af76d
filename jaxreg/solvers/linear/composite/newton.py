"""The proximal Newton method on working sets of columns, for a smooth loss.

Each round takes the support and the worst violators of the optimality conditions, minimises the
penalty plus a quadratic model of the loss on those columns, and searches along the line to that
minimum. One pass over X then gives the optimality of the whole problem and the next violators. The
size of a working set is the driver's `capacity`.

The model's curvature starts as that of iteratively reweighted least squares, and becomes Newton's
as whole steps succeed, in the manner of Levenberg and Marquardt.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.core.robust import bulk
from jaxreg.design import (
    Moments,
    as_design,
    column_moments,
    columns,
    weighted_mean,
    weighted_variance,
)
from jaxreg.losses import Squared
from jaxreg.runtime import program
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import eps_of, matmul, per_row, safe_divide
from jaxreg.runtime.tracing import when
from jaxreg.solvers import driver
from jaxreg.solvers.linear.composite import descent, proximal_point, quadratic
from jaxreg.solvers.linear.composite.curvature import curvature_at, float32_resolves
from jaxreg.solvers.linear.composite.problem import (
    Centred,
    Coef,
    Misfit,
    PerTarget,
    Problem,
    Rows,
    each_target,
    place_of_target,
)
from jaxreg.solvers.linear.composite.quadratic import Gauge
from jaxreg.solvers.linear.lasso.working_sets import set_size, working_set

_PATIENCE = 6
"""The rounds without progress after which the solver has stalled."""
_INNER_TOL = 0.1
"""The share of `tol` to which a model is solved, so that rounding seldom adds a round."""
_INNER_PROGRESS = 0.01
"""A model that is not the whole problem is solved to this share of the optimality."""
_GAINS_TO_COME = 10
"""Where jitter shortens the Newton steps, several more may gain as much as the next."""
_MOST_HALVINGS = 30


class Frame(eqx.Module):
    """What stays the same from round to round."""

    misfit: Misfit
    moments: Moments
    origin: PerTarget
    """A typical target, from which the level is measured."""
    pull: PerTarget
    """The root mean square of the loss's slope at the start: the unit of the gradient."""
    spread: PerTarget
    """That of the target. Times `pull`, it is the unit of the objective."""


class Point(NamedTuple):
    coef: Coef
    level: PerTarget
    """The prediction at the centre of X, less the frame's origin."""
    residual: Rows
    """0 in rows of weight 0."""
    scale: PerTarget
    gradient: Coef
    level_gradient: PerTarget


class State(driver.State):
    point: Point
    gauge: Gauge
    violation: Float[Array, " d"]
    gain: Float[Array, ""]
    """The share of the objective that a Newton step would still gain, if that was measured."""
    reach: Float[Array, ""]
    """That of the next `proximal_point.leap`."""
    damping: Float[Array, ""]
    is_rough: Bool[Array, ""]
    """Whether a Gram matrix in float32 has been good enough so far."""
    best: Float[Array, ""]
    """The least optimality so far."""
    idle_rounds: Int[Array, ""]


def _residual(p: Problem, origin: PerTarget, level: PerTarget, fit: Rows) -> Rows:
    return jnp.where(per_row(p.w > 0, fit), p.y - origin[None] - level[None] - fit, 0)


def _evaluate(p: Problem, frame: Frame, coef: Coef, level: PerTarget, fit: Rows) -> Point:
    """The point whose centred predictions are `fit`. It takes one pass over X."""
    misfit, moments = frame.misfit, frame.moments
    residual = _residual(p, frame.origin, level, fit)
    scale = misfit.scale(residual)
    force = -misfit.weighted(misfit.slope(residual, scale))
    gradient = Centred(p.X, moments.centre, moments.near_zero).transposed_times(force)
    return Point(coef, level, residual, scale, gradient, jnp.sum(force, axis=0) * p.fit_intercept)


def _judge(p: Problem, frame: Frame, point: Point, n_iter: Array) -> State:
    """The state at a point, as if it were the first.

    The optimality is the length of a proximal step over its step size, which without a penalty is
    the gradient. It is taken for columns of unit variance, in the unit `pull`, and less what the
    rounding of the residuals explains.
    """
    misfit, variance = frame.misfit, frame.moments.variance
    h = misfit.curvature(point.residual, point.scale, damping=1)
    step = quadratic.steps_for(p.penalty, jnp.max(misfit.mean(h)) * variance, point.coef)
    norm = jnp.sqrt(jnp.where(variance > 0, variance, jnp.max(variance)))
    gauge = Gauge(step, step * per_row(jnp.where(norm > 0, norm, 1), step) * frame.pull[None])
    violation = gauge.violations(p.penalty, point.coef, point.gradient)

    terms = jnp.sqrt(jnp.sum(per_row(variance, point.coef) * point.coef**2, axis=0))
    felt = misfit.mean(misfit.curvature(point.residual, point.scale))
    rounding = 2 * eps_of(h) * felt * (terms + jnp.abs(point.level))
    worst = jnp.maximum(jnp.max(violation, axis=0), jnp.abs(point.level_gradient) / frame.pull)
    optimality = jnp.maximum(jnp.max(worst - rounding / frame.pull), 0)

    violation = jnp.max(violation.reshape(len(variance), -1), axis=1)
    in_support = _support(point.coef)
    size = set_size(in_support, ~in_support & (violation > 0), _least_new_columns(p))
    return State(
        info=FitInfo.after_step(n_iter, optimality, p.tol, p.max_iter),
        size=size,
        point=point,
        gauge=gauge,
        violation=violation,
        gain=jnp.zeros_like(optimality),
        reach=jnp.full_like(optimality, proximal_point.FIRST_REACH),
        damping=jnp.ones_like(optimality),
        is_rough=jnp.bool_(True),
        best=optimality,
        idle_rounds=jnp.int32(0),
    )


def _least_new_columns(p: Problem) -> int:
    """Under a penalty that is not convex, columns that enter a few at a time reach lower minima.

    The Gram matrix of 4 √d columns costs about as much as the pass over X that ends a round.
    """
    usual = profile().lasso.least_new_columns
    return usual if p.penalty.convex else min(usual, max(4 * math.isqrt(p.X.shape[1]), 64))


def _support(coef: Coef) -> Bool[Array, " d"]:
    return jnp.any(coef.reshape(len(coef), -1) != 0, axis=1)


@program
def start(p: Problem) -> tuple[Frame, State]:
    """The frame, and the state at `p.start` or at the allowed coefficients nearest to 0."""
    moments = column_moments(p.X, p.w, centred=p.fit_intercept)
    if type(p.loss) is Squared:
        origin, spread = weighted_mean(p.y, p.w), jnp.sqrt(weighted_variance(p.y, p.w))
    else:
        origin, spread, *_ = each_target(lambda y: bulk(y, p.w), p.y)
    origin, spread = place_of_target(origin, spread, p.fit_intercept)
    least_scale = max(1e-8, 100 * eps_of(spread)) * spread if p.fit_scale else None
    misfit = Misfit(p.loss, p.w / jnp.sum(p.w), least_scale)

    zero = jnp.zeros(p.X.shape[1:] + p.y.shape[1:], p.y.dtype)
    coef = p.penalty.prox(zero, quadratic.steps_for(p.penalty, moments.variance, zero))

    def predicted(_: Rows) -> Rows:
        return Centred(p.X, moments.centre, moments.near_zero).times(coef)

    fit = when(jnp.any(coef != 0), predicted, jnp.zeros_like(p.y))
    frame = Frame(misfit, moments, origin, pull=jnp.ones_like(origin), spread=spread)
    point = _evaluate(p, frame, coef, jnp.zeros_like(origin), fit)
    slope = jnp.abs(misfit.slope(point.residual, point.scale))
    peak = jnp.max(slope, axis=0)  # divided out first, so that no square overflows
    pull = peak * jnp.sqrt(misfit.mean(safe_divide(slope, peak[None]) ** 2))
    # A constant target beside others takes their unit.
    pull = jnp.where(pull > 0, pull, jnp.where(jnp.max(pull) > 0, jnp.max(pull), 1))
    frame = dataclasses.replace(frame, pull=pull)
    if p.start is not None:
        coef, intercept = p.start
        level = intercept + matmul(moments.centre, coef) - origin
        fit = Centred(p.X, moments.centre, moments.near_zero).times(coef)
        point = _evaluate(p, frame, coef, level, fit)
    state = _judge(p, frame, point, jnp.int32(0))
    overflowed = ~jnp.isfinite(jnp.sum(moments.variance) + jnp.sum(pull))
    return frame, dataclasses.replace(state, info=state.info.mark(Status.NOT_FINITE, overflowed))


def capacities(p: Problem) -> tuple[int, ...]:
    """The sizes of working set that may be compiled."""
    d = p.X.shape[1]
    if not (p.penalty._is_sparse() and as_design(p.X).is_copyable):
        return (d,)
    growth = profile().lasso.capacity_growth if p.penalty.convex else 2
    return driver.ladder(_least_new_columns(p), d, growth)


def _priority(p: Problem, state: State) -> Float[Array, " d"]:
    """The support, then the violators, then the columns that a steeper gradient would move."""
    coef = state.point.coef
    nearly = state.gauge.violations(p.penalty, coef, 4 * state.point.gradient)
    nearly = jnp.max(nearly.reshape(len(coef), -1), axis=1)
    outside = jnp.where(state.violation > 0, state.violation, -1 / nearly)
    return jnp.where(_support(coef), jnp.inf, outside).astype(jnp.float32)


class _Search(NamedTuple):
    length: Float[Array, ""]
    change: Float[Array, ""]
    rounding: Float[Array, ""]


def step(context: tuple[Problem, Frame], state: State, capacity: int) -> State:
    """One round."""
    p, frame = context
    misfit, point = frame.misfit, state.point
    n, d = p.X.shape
    index = working_set(_priority(p, state), capacity)
    X, penalty = p.X, p.penalty
    if not isinstance(index, slice):
        X, penalty = columns(X, index), penalty._on_columns(index, d)
    A = Centred(X, frame.moments.centre[index], frame.moments.near_zero)
    origin = point.coef[index]

    stored = capacity <= 2 * n and as_design(X).gram_is_affordable
    curvature = curvature_at(A, misfit, point.residual, state.damping, p.fit_intercept)
    if stored:
        curvature = curvature.stored(A, frame.moments.variance[index], state.is_rough)
    model = quadratic.Model(
        penalty,
        origin,
        gradient=curvature.reduced(point.gradient[index], point.level_gradient),
        hessian_times=lambda v: curvature.times(A, v),
        diagonal=curvature.diagonal(A),
        product_entries=capacity**2 if stored else 2 * as_design(X).resident,
    )
    is_whole = (type(p.loss) is Squared) & jnp.all(state.violation.at[index].set(0) <= 0)
    rough_goal = jnp.where(is_whole, 0, _INNER_PROGRESS * state.info.optimality)
    gauge = Gauge(state.gauge.step[index], state.gauge.unit[index])
    goal = jnp.maximum(_INNER_TOL * p.tol, rough_goal)
    proposal, lipschitz, reach = descent.minimise(
        model, gauge, goal=goal, reach=state.reach, insist=state.gain > p.tol
    )

    def towards_proposal(length: Array) -> Coef:
        return jnp.where(length == 1, proposal, origin + length * (proposal - origin))

    level_move = curvature.level_move(proposal - origin, point.level_gradient)
    fit_move = A.times(proposal - origin) + level_move[None]
    fit_move = jnp.where(per_row(p.w > 0, fit_move), fit_move, 0)
    before = penalty(origin)

    def halved(last: _Search) -> _Search:
        length = last.length / 2
        change, rounding = misfit.change(point.residual, point.scale, -length * fit_move)
        change += penalty(towards_proposal(length)) - before
        return _Search(length, change, rounding + 8 * eps_of(change) * jnp.abs(before))

    def rises(search: _Search) -> Array:
        return ~(search.change <= search.rounding)

    untried = _Search(*jnp.array([2, jnp.inf, 0], p.y.dtype))
    search = lax.while_loop(lambda s: rises(s) & (s.length > 0.5**_MOST_HALVINGS), halved, untried)
    coef = jnp.where(rises(search), origin, towards_proposal(search.length))
    level = point.level + jnp.where(rises(search), 0, search.length * level_move)
    point = _evaluate(p, frame, point.coef.at[index].set(coef), level, A.times(coef))

    new = _judge(p, frame, point, state.info.n_iter + 1)

    # Where columns are nearly collinear, a small gradient may hide a large gain.
    def hidden_gain(_: Array) -> Array:
        gradient = curvature.reduced(point.gradient[index], point.level_gradient)
        gain = descent.newton_gain(model._replace(origin=coef, gradient=gradient), lipschitz)
        return _GAINS_TO_COME * gain / jnp.sum(frame.pull * frame.spread)

    gain = when(new.info.converged, hidden_gain, new.gain)
    optimality = jnp.maximum(new.info.optimality, gain)
    improved = (search.change < -search.rounding) | (optimality < 0.9 * state.best)
    idle_rounds = jnp.where(improved, 0, state.idle_rounds + 1)
    damping = state.damping * jnp.where(search.length == 1, 0.1, 2 / search.length)
    return dataclasses.replace(
        new,
        info=FitInfo.after_step(
            new.info.n_iter, optimality, p.tol, p.max_iter, stalled=idle_rounds >= _PATIENCE
        ),
        gain=gain,
        reach=reach,
        damping=jnp.clip(damping, eps_of(damping) ** 0.75, 1),
        is_rough=state.is_rough
        & float32_resolves(proposal - origin, model.hessian_times, model.diagonal),
        best=jnp.minimum(optimality, state.best),
        idle_rounds=idle_rounds,
    )
