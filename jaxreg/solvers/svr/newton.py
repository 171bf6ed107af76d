"""A semismooth Newton augmented Lagrangian method: a few dozen heavy steps.

It is a method of the kind that Niu, Wang, Tang, Wang and Song propose in "A sparse semismooth
Newton based augmented Lagrangian method for large-scale support vector machines"
(arXiv:1910.01312). Its outer loop is the proximal point method on the dual, with a growing sigma:

    anchor ← argmin  dual(a) + |a - anchor|² / (2 sigma)

Let prox be the proximal map of the dual's constraints and its epsilon term. The inner loop solves

    v = a(v),   where  a(v) = prox(anchor + sigma (y - K v))

That sets to 0 the gradient K (v - a(v)) of a convex merit function. The map a(v) is piecewise
linear and moves only the free rows F. So a Newton step needs one Cholesky factorisation, of
K[F, F] + I / sigma, and a line search on the merit function makes it safe.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo
from jaxreg.runtime.cholesky import cho_solve, cholesky
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, safe_divide
from jaxreg.runtime.tracing import first_indices, select, when
from jaxreg.solvers.svr import dual
from jaxreg.solvers.svr.dual import Problem

_FIRST_MOVE = 0.02
"""The first sigma lets the worst violator move by this share of a typical dual."""
_INNER_ACCURACY = 3
"""An inner loop ends when its error is within this many times the distance from the anchor."""
_PATIENCE = 40
"""The steps at the largest sigma, with no new least violation, that show rounding to rule."""
_MOST_INNER_STEPS = 150
_MOST_STEPS = 600


class Iterate(eqx.Module):
    anchor: Float[Array, " n"]
    sigma: Float[Array, ""]
    v: Float[Array, " n"]
    residual: Float[Array, " n"]
    """y - K v."""


class State(dual.State):
    """`a` is the iterate's a(v), feasible but for rounding. `size` counts its free rows."""

    iterate: Iterate
    by_sign: Bool[Array, ""]
    """Whether nu-SVR's budget binds. See `dual.groups`."""
    descent: Float[Array, " n"]
    """K (a - v), which is minus the merit function's gradient."""
    largest_sigma: Float[Array, ""]
    least_violation: Float[Array, ""]
    idle_steps: Int[Array, ""]
    """Since the violation was at its least."""
    inner_steps: Int[Array, ""]
    """Since the anchor moved."""
    steps: Int[Array, ""]


class _Proximal(NamedTuple):
    a: Float[Array, " n"]
    by_sign: Bool[Array, ""]


def start(p: Problem, warm: dual.State) -> State:
    """Begin at another solver's state. The first step only evaluates it."""
    eps = eps_of(warm.a)
    diagonal = p.K.diagonal() * (p.bound > 0)
    trace = jnp.maximum(jnp.sum(diagonal), eps)
    # Too large a sigma loses 1 / sigma in the rounding of K, or magnifies the rounding of the
    # residuals until it shows in a(v).
    edge = jnp.max(jnp.abs(dual.edges(p, warm.a, warm.residual))) + p.tol
    goal = jnp.maximum(p.tol, dual.rounding(warm.a, diagonal))
    largest_sigma = jnp.minimum(1 / trace, goal / (edge * jnp.linalg.norm(diagonal))) / eps
    typical = safe_divide(jnp.sum(jnp.abs(warm.a)), jnp.sum(warm.a != 0).astype(trace.dtype))
    sigma = jnp.minimum(_FIRST_MOVE * typical / warm.info.optimality, largest_sigma)
    return State(
        warm.info,
        size=warm.size,
        a=warm.a,
        residual=warm.residual,
        iterate=Iterate(anchor=warm.a, sigma=sigma, v=warm.a, residual=warm.residual),
        by_sign=jnp.bool_(False),
        descent=jnp.zeros_like(warm.a),
        largest_sigma=largest_sigma,
        least_violation=jnp.full_like(sigma, jnp.inf),
        idle_steps=jnp.int32(0),
        inner_steps=jnp.int32(0),
        steps=jnp.int32(0),
    )


def step(p: Problem, state: State, capacity: int) -> State:
    """Take a Newton step or, if the inner problem is solved well enough, move the anchor."""
    it = state.iterate
    error = it.sigma * jnp.linalg.norm(state.descent * (p.bound > 0))
    is_solved = error <= _INNER_ACCURACY * jnp.linalg.norm(state.a - it.anchor)
    it = select(is_solved, _moved_anchor(state), it)
    it = when(~is_solved, lambda it: _newton_step(p, state, it, capacity), it)

    point = _proximal(p, it, it.residual)
    a = _balanced(p, point)
    descent = p.K.times(a - it.v, expected=2 * capacity)
    residual = it.residual - descent
    violation = dual.violation(p, a, residual)

    # The violation is not monotone, so only a long wait shows that rounding has taken over.
    idle_steps = jnp.where(violation < state.least_violation, 0, state.idle_steps + 1)
    inner_steps = jnp.where(is_solved, 0, state.inner_steps + 1)
    stalled = (it.sigma >= state.largest_sigma) & (idle_steps > _PATIENCE)
    stalled |= (inner_steps > _MOST_INNER_STEPS) | (state.steps >= _MOST_STEPS)
    info = FitInfo.after_step(
        n_iter=state.info.n_iter + 1,
        optimality=violation,
        tol=p.tol / 2,  # so that it still holds when the residuals are computed afresh
        max_iter=p.max_iter,
        stalled=stalled,
    )
    return State(
        info,
        size=dual.count_free(a, p.bound),
        a=a,
        residual=residual,
        iterate=it,
        by_sign=point.by_sign,
        descent=descent,
        largest_sigma=state.largest_sigma,
        least_violation=jnp.minimum(violation, state.least_violation),
        idle_steps=idle_steps,
        inner_steps=inner_steps,
        steps=state.steps + 1,
    )


def _moved_anchor(state: State) -> Iterate:
    """The outer step. The fewer steps the last inner problem took, the more sigma grows."""
    it = state.iterate
    growth = jnp.where(state.inner_steps <= 2, 8, jnp.where(state.inner_steps <= 5, 4, 2))
    sigma = jnp.minimum(it.sigma * growth.astype(it.sigma.dtype), state.largest_sigma)
    return dataclasses.replace(it, anchor=state.a, sigma=sigma)


def _newton_step(p: Problem, state: State, it: Iterate, capacity: int) -> Iterate:
    correction = _free_correction(p, state, it.sigma, capacity)
    direction = state.a - it.v + correction
    K_direction = state.descent + p.K.times(correction, expected=capacity)

    def merit_slope(t: Array) -> Array:
        a = _proximal(p, it, it.residual - t * K_direction).a
        return jnp.sum(K_direction * (it.v + t * direction - a))

    t = line_search(merit_slope, like=it.sigma)
    return dataclasses.replace(it, v=it.v + t * direction, residual=it.residual - t * K_direction)


def _free_correction(p: Problem, state: State, sigma: Array, capacity: int) -> Float[Array, " n"]:
    """The part x of the Newton direction that lies on the free rows F.

    It solves (K[F, F] + I / sigma) x + E m = -descent[F] with Eᵀx = 0. The columns of E mark the
    groups, and m holds their multipliers. F is padded to `capacity` by rows of the identity.
    """
    n = len(state.a)
    free = first_indices(dual.is_free(state.a, p.bound), capacity)
    used = free < n
    rows = jnp.where(used, free, free[0] % n)
    K = p.K.block(rows) * used[:, None] * used[None]
    L = cholesky(add_diagonal(K, jnp.where(used, 1 / sigma, 1)))
    E = (dual.groups(state.a, state.by_sign)[:, rows] & used[None]).astype(K.dtype).T

    solved = cho_solve(L, jnp.column_stack([-state.descent[rows] * used, E]))
    unconstrained = solved[:, 0]
    Z = solved[:, 1:]
    is_empty = E.sum(axis=0) == 0
    schur = add_diagonal(matmul(E.T, Z), is_empty.astype(K.dtype))
    x = unconstrained - matmul(Z, jnp.linalg.solve(schur, matmul(unconstrained, E)))
    return jnp.zeros_like(state.a).at[free].set(x, mode="drop")


def line_search(slope: Callable[[Array], Array], like: Array) -> Array:
    """About where the slope crosses 0 in (0, 1], found by bisecting the length's logarithm."""
    shortest = jnp.full_like(like, -32)
    longest = jnp.full_like(like, 0.1)
    exponent = dual.bisect(lambda exponent: -slope(2**exponent), shortest, longest, halvings=10)
    # Newton's fast convergence needs a length of exactly 1.
    return jnp.where(exponent > -0.05, 1, 2**exponent)


def _proximal(p: Problem, it: Iterate, residual: Array) -> _Proximal:
    """a(v), given y - K v. It is a soft threshold at edges that make the constraints hold."""
    level = it.anchor / it.sigma + residual
    epsilon = p.l1_weight

    def above(edge: Array) -> Array:
        return jnp.clip(it.sigma * (level - edge), 0, p.bound)

    def below(edge: Array) -> Array:
        return jnp.clip(it.sigma * (edge - level), 0, p.bound)

    # The unknowns are the intercept that gives Σa = 0 and, for nu-SVR, the upper and the lower edge
    # at which each sign spends half the budget. One bisection finds them all.
    def excess(unknowns: Array) -> Array:
        intercept, *edges = unknowns
        sums = [jnp.sum(p.coefficients(above(intercept + epsilon) - below(intercept - epsilon)))]
        if p.budget is not None:
            upper, lower = edges
            sums += [jnp.sum(above(upper)) - p.budget / 2, p.budget / 2 - jnp.sum(below(lower))]
        return jnp.stack(sums)

    reach = jnp.max(jnp.abs(level) * (p.bound > 0) + p.bound / it.sigma) + epsilon
    reach = jnp.full(1 if p.budget is None else 3, reach)
    intercept, *edges = dual.bisect(excess, -reach, reach, jnp.finfo(level.dtype).nmant + 4)
    upper, lower = intercept + epsilon, intercept - epsilon
    by_sign = jnp.bool_(False)
    if p.budget is not None:
        by_sign = edges[0] > edges[1]  # edges that cross mean that the budget does not bind
        upper, lower = select(by_sign, (edges[0], edges[1]), (upper, lower))
    return _Proximal(above(upper) - below(lower), by_sign)


def _balanced(p: Problem, point: _Proximal) -> Array:
    """Spread over the free rows what rounding of the edges has left in the groups' sums."""
    a = point.a
    groups = dual.groups(a, point.by_sign).astype(a.dtype)
    free = groups * dual.is_free(a, p.bound)[None]
    missing = dual.group_sums(p, point.by_sign) - matmul(groups, p.coefficients(a))
    moved = a + matmul(safe_divide(missing, free.sum(axis=1)), free)
    return jnp.clip(moved, -p.bound * (a < 0), p.bound * (a > 0))
