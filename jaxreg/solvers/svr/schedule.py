"""Which solver works on the dual, and when.

SMO, within `decomposition`, goes first. Its progress is reviewed at growing intervals, and if
Newton's method promises to be quicker, that takes over. SMO then checks and finishes its result.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import Status
from jaxreg.runtime import is_eager, memory, program
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import eps_of
from jaxreg.runtime.rehearsal import usually
from jaxreg.runtime.tracing import is_traced, select
from jaxreg.solvers import driver
from jaxreg.solvers.svr import decomposition, dual, newton
from jaxreg.solvers.svr.dual import Problem

_HAND_OVER = Status.CAPACITY
"""How either solver ends when it is the other's turn. It never reaches a fit."""

_NEWTON_STEPS = 50
"""In a typical run."""
_NEWTON_FREE_GROWTH = 1.2
"""Newton's iterates have about this many free rows for each of SMO's."""
_LEAST_STEPS_A_ROW = 4
"""Before so many pair steps, SMO's rate of progress says little."""
_LEAST_SPENT_SHARE = 0.05
"""SMO does not hand over before it has spent this share of the time that Newton would take."""
_MATRICES_A_NEWTON_STEP = 4


class _Context(NamedTuple):
    problem: Problem
    most_free: Int[Array, ""] | np.int32
    """The largest free set that Newton may factor."""


class _Review(eqx.Module):
    """How far SMO had come after `n_iter` steps."""

    n_iter: Int[Array, ""]
    least_violation: Float[Array, ""]


class _Watched(driver.State):
    """SMO's state, and the record of its progress."""

    smo: decomposition.State
    may_hand_over: Bool[Array, ""]
    least_violation: Float[Array, ""]
    last_review: _Review


def minimise(p: Problem) -> dual.State:
    """The optimal duals, or the best that were found."""
    # SMO holds the whole matrix of an undivided table anyway. A trace stores no other, because it
    # may be one of a batch, whose size it cannot know.
    stores = decomposition.is_undivided(len(p.y)) or (is_eager() and p.K.is_worth_storing)
    p, state = _start(p, stores)
    traced = is_traced(state.info.status)
    most_free = _most_free(p, traced)
    context = _Context(p, np.int32(most_free))
    state = driver.run(_smo_step, context, state)

    handed_over = traced or int(usually(state.info.status, Status.CONVERGED)) == _HAND_OVER
    if handed_over and p.solver != "smo":
        # A trace compiles every capacity, needed or not, so it has few.
        chosen = profile().svr
        least = chosen.least_traced_newton_rows if traced else chosen.least_newton_rows
        capacities = driver.ladder(least, most_free, 4 if traced else 1.3)
        solved = driver.run(_newton_step, context, _to_newton(p, state), capacities)
        state = driver.run(_smo_step, context, _from_newton(p, state, solved))
    return dual.State(state.info, state.size, state.smo.a, state.smo.residual)


def _most_free(p: Problem, traced: bool) -> int:
    chosen = profile().svr
    affordable = math.isqrt(memory.budget() // (_MATRICES_A_NEWTON_STEP * p.y.dtype.itemsize))
    allowed = chosen.most_traced_newton_rows if traced else chosen.most_newton_rows
    return min(len(p.y), affordable, allowed)


@program
def _start(p: Problem, stores: bool) -> tuple[Problem, _Watched]:
    if stores:
        p = dataclasses.replace(p, K=p.K.stored())
    a = jnp.zeros_like(p.y)
    residual = p.y
    if p.start is not None:
        at_bound = jnp.abs(p.start) >= p.bound * (1 - 8 * eps_of(a))
        a = jnp.where(at_bound, jnp.sign(p.start) * p.bound, p.start)
        residual = p.y - p.K.times(p.coefficients(a))
    state = decomposition.start(p, a, residual, n_iter=jnp.int32(0))
    return p, _watch(state, may_hand_over=p.solver != "smo")


def _watch(state: decomposition.State, may_hand_over: bool) -> _Watched:
    return _Watched(
        state.info,
        size=state.size,
        smo=state,
        may_hand_over=jnp.bool_(may_hand_over),
        least_violation=state.info.optimality,
        last_review=_Review(state.info.n_iter, state.info.optimality),
    )


def _smo_step(context: _Context, watched: _Watched, capacity: int) -> _Watched:
    p = context.problem
    state = decomposition.step(p, watched.smo)
    last = watched.last_review
    now = _Review(state.info.n_iter, jnp.minimum(watched.least_violation, state.info.optimality))
    is_due = now.n_iter - last.n_iter >= jnp.maximum(last.n_iter // 2, p.n_present)
    n_free = dual.count_free(state.a, p.bound)
    hands_over = watched.may_hand_over & is_due & (n_free <= context.most_free)
    hands_over &= _newton_is_quicker(p, last, now, n_free)
    return _Watched(
        state.info.mark(_HAND_OVER, hands_over & state.info.running),
        size=watched.size,
        smo=state,
        may_hand_over=watched.may_hand_over,
        least_violation=now.least_violation,
        last_review=select(is_due, now, last),
    )


def _newton_is_quicker(p: Problem, last: _Review, now: _Review, n_free: Array) -> Bool[Array, ""]:
    """Compare the time that SMO needs at its recent rate with a typical run of Newton steps."""
    costs = profile().svr.costs
    if p.solver == "newton" or costs is None:
        return jnp.bool_(True)
    dtype = p.y.dtype
    n = p.n_present.astype(dtype)
    q = jnp.minimum(n, decomposition.working_set_size(len(p.y)))
    m = _NEWTON_FREE_GROWTH * n_free.astype(dtype)
    pair_step = costs.pair_step_a_member * q + costs.pair_step_a_row * n
    newton_step = costs.factorisation_a_cube * m**3 + costs.product_an_entry * m * n
    newton_run = costs.newton_overhead + _NEWTON_STEPS * newton_step

    # SMO converges linearly: each step takes about `rate` off the logarithm of the violation.
    recent_steps = (now.n_iter - last.n_iter).astype(dtype)
    rate = jnp.log(last.least_violation / now.least_violation) / recent_steps
    is_slow = pair_step * jnp.log(now.least_violation / p.tol) > rate * newton_run
    has_tried = pair_step * now.n_iter.astype(dtype) > _LEAST_SPENT_SHARE * newton_run
    return is_slow & has_tried & (now.n_iter >= _LEAST_STEPS_A_ROW * p.n_present)


@program
def _to_newton(p: Problem, watched: _Watched) -> newton.State:
    """Newton's first state. Under a trace, it may have nothing to do, and then costs no product."""
    info = watched.info.mark(Status.RUNNING, watched.info.status == _HAND_OVER)
    # SMO's residuals are only as accurate as its own violation called for.
    residual = p.y - p.K.times(p.coefficients(watched.smo.a) * info.running)
    return newton.start(p, dual.State(info, watched.size, watched.smo.a, residual))


def _newton_step(context: _Context, state: newton.State, capacity: int) -> newton.State:
    state = newton.step(context.problem, state, capacity)
    has_outgrown = state.info.running & (state.size > context.most_free)
    return dataclasses.replace(state, info=state.info.mark(_HAND_OVER, has_outgrown))


@program
def _from_newton(p: Problem, before: _Watched, after: newton.State) -> _Watched:
    """SMO's state at the better of the two points, with its residuals computed afresh."""
    has_run = before.info.status == _HAND_OVER
    is_better = after.info.converged | (dual.objective(p, after) < dual.objective(p, before.smo))
    # Beside an outlier, Newton may place the edges too coarsely for the sums. SMO would keep them.
    a = jnp.where(is_better, dual.feasible(p, after.a), before.smo.a)
    residual = p.y - p.K.times(p.coefficients(a) * has_run)
    state = decomposition.start(p, a, residual, after.info.n_iter)
    return select(has_run, _watch(state, may_hand_over=False), before)
