"""Two-level decomposition: SMO on a working set, then one kernel product for all the residuals.

The scheme is that of ThunderSVM (Wen et al., JMLR 19, 2018), as cuML's `SmoSolver` describes it.
One step of the outer level:

1. Choose a working set of q rows: half from the last set, and half from the worst violators.
2. Improve their duals by `smo`, which needs only their q x q block of K.
3. Subtract K times the change of the duals from all n residuals.

Now and then, a `momentum` step takes the place of the second. A short table is one working set.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.checks import all_finite
from jaxreg.core.hyper import cast
from jaxreg.core.info import FitInfo
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import eps_of
from jaxreg.runtime.tracing import when
from jaxreg.solvers.svr import dual, smo
from jaxreg.solvers.svr.dual import Problem
from jaxreg.solvers.svr.momentum import Momentum, extrapolate

_INNER_SHARE = 0.1
"""A working set is solved to this share of the whole problem's violation."""
_STEPS_A_MEMBER = 8
"""It gets at most this many pair steps for each of its rows, but `_LEAST_STEP_LIMIT` if more."""
_LEAST_STEP_LIMIT = 1024

_VISITS_A_SWEEP = 2
"""A sweep is enough working sets to hold each free row this many times."""
_LEAST_SETS_A_SWEEP = 8
_STEPS_A_ROW_BEFORE_MOMENTUM = 10
"""Until then, most rows are still finding their bounds."""

_FLOAT32_SHARE = 0.01
"""Float32 serves a float64 problem's updates while its error is within this share of the goal."""
_DRIFT_SHARE = 0.1
"""The residuals are computed afresh once their drift passes this share of the goal."""
_NOTABLE_DRIFT = 4
"""Drift counts only above this many times the rounding error of fresh residuals."""


class State(dual.State):
    working_set: Int[Array, " q"]
    """The newest rows come first."""
    diagonal: Float[Array, " n"]
    drift: Float[Array, ""]
    """The rounding error that updates have left in the residuals since they were computed."""
    trusts_float32: Bool[Array, ""]
    """Whether float32 has so far been accurate enough for a float64 problem's updates."""
    momentum: Momentum
    sets_in_sweep: Int[Array, ""]
    """The working sets since the last momentum step."""


class _Residuals(NamedTuple):
    values: Float[Array, " n"]
    drift: Float[Array, ""]
    are_fresh: Bool[Array, ""]
    trusts_float32: Bool[Array, ""]


def is_undivided(n: int) -> bool:
    """Whether a table of n rows is one working set."""
    return n <= max(profile().svr.undivided_rows, profile().svr.working_set_rows)


def working_set_size(n: int) -> int:
    return n if is_undivided(n) else profile().svr.working_set_rows


def start(p: Problem, a: Array, residual: Array, n_iter: Array) -> State:
    """The state at feasible duals, whose residuals are fresh."""
    return State(
        FitInfo.after_step(n_iter, dual.violation(p, a, residual), p.tol, p.max_iter),
        size=jnp.int32(0),
        a=a,
        residual=residual,
        working_set=jnp.arange(working_set_size(len(a)), dtype=jnp.int32),
        diagonal=p.K.diagonal(),
        drift=jnp.zeros_like(p.tol),
        trusts_float32=jnp.bool_(True),
        momentum=Momentum.at(a),
        sets_in_sweep=jnp.int32(0),
    )


def step(p: Problem, state: State) -> State:
    """Improve the duals of one working set, or take a momentum step, and update the residuals."""
    divided = not is_undivided(len(state.a))
    working_set = _select_working_set(p, state) if divided else state.working_set
    rows = jnp.sort(working_set) if divided and p.K.entries is not None else working_set
    goal = jnp.maximum(_INNER_SHARE * state.info.optimality, p.tol / 2)
    edges = dual.edges(p, state.a, state.residual)
    extrapolates = _sweep_has_ended(p, state) if divided else jnp.bool_(False)

    # An infinite goal is met at once, which skips SMO without a branch.
    inner_goal = jnp.where(extrapolates, jnp.inf, goal)
    inner = _solve_working_set(p, state, rows=rows, edges=edges, goal=inner_goal)
    a = state.a.at[rows].set(inner.a)
    momentum = state.momentum
    if divided:
        a, momentum = when(extrapolates, lambda _: extrapolate(p, state, momentum), (a, momentum))

    residuals = _update_residuals(
        p, state, a=a, rows=rows, inner=inner, edges=edges, goal=goal, extrapolated=extrapolates
    )
    noise = dual.rounding(a, state.diagonal)
    doubt = jnp.where(residuals.drift > _NOTABLE_DRIFT * noise, 2 * residuals.drift, 0)
    violation = dual.violation(p, a, residuals.values) + doubt
    is_stuck = jnp.all(a == state.a) & ~residuals.are_fresh & ~extrapolates
    # nu-SVR may learn a tube that reaches the outliers, and is then as coarse as they are.
    learned = 0 if p.budget is None else dual.current_epsilon(p, a, residuals.values)
    info = FitInfo.after_step(
        n_iter=inner.n_iter,
        optimality=violation,
        tol=jnp.maximum(p.tol, 8 * eps_of(a) * learned),
        max_iter=p.max_iter,
        stalled=is_stuck | (violation <= noise),
    )
    return State(
        info,
        size=state.size,
        a=a,
        residual=residuals.values,
        working_set=working_set,
        diagonal=state.diagonal,
        drift=residuals.drift,
        trusts_float32=residuals.trusts_float32,
        momentum=momentum,
        sets_in_sweep=jnp.where(extrapolates, 0, state.sets_in_sweep + 1),
    )


def _select_working_set(p: Problem, state: State) -> Int[Array, " q"]:
    """The worst violators on each side, then half of the last set: its free and its newest rows."""
    q = len(state.working_set)
    is_free = dual.is_free(state.a, p.bound)[state.working_set]
    rows = state.working_set[lax.top_k(is_free.astype(jnp.float32), q // 2)[1]]

    epsilon = dual.current_epsilon(p, state.a, state.residual)
    limits = dual.intercept_limits(state.a, state.residual, p.bound, epsilon)
    intercept = dual.between(limits)
    for excess in (limits.up - intercept, intercept - limits.low):
        # A row that cannot move must still rank above one that is already in the set.
        score = jnp.maximum(excess / state.info.optimality, -1e30).astype(jnp.float32)
        _, worst = lax.top_k(score.at[rows].set(-jnp.inf), q // 4)
        rows = jnp.concatenate([worst, rows])
    return rows


def _sweep_has_ended(p: Problem, state: State) -> Bool[Array, ""]:
    sets = _VISITS_A_SWEEP * dual.count_free(state.a, p.bound) // len(state.working_set)
    has_settled = state.info.n_iter >= _STEPS_A_ROW_BEFORE_MOMENTUM * p.n_present
    return has_settled & (state.sets_in_sweep >= jnp.maximum(sets, _LEAST_SETS_A_SWEEP))


def _solve_working_set(
    p: Problem, state: State, *, rows: Array, edges: Array, goal: Array
) -> smo.Iterate:
    whole = p.K.entries if len(rows) == len(state.a) else None
    steps = jnp.maximum(_STEPS_A_MEMBER * jnp.minimum(len(rows), p.n_present), _LEAST_STEP_LIMIT)
    subproblem = smo.Subproblem(
        K=p.K.block(rows) if whole is None else whole,
        bound=p.bound[rows],
        epsilon=p.epsilon,
        budget=p.budget,
        edges=edges,
        goal=goal,
        last_step=jnp.minimum(state.info.n_iter + steps, p.max_iter),
    )
    first = smo.Iterate(
        state.a[rows], state.residual[rows], dual.slack(p, state.a), state.info.n_iter
    )
    return smo.solve(subproblem, first)


def _update_residuals(
    p: Problem,
    state: State,
    *,
    a: Array,
    rows: Array,
    inner: smo.Iterate,
    edges: Array,
    goal: Array,
    extrapolated: Array,
) -> _Residuals:
    """The residuals at the new duals `a`, by the cheapest product that is accurate enough."""
    change = a - state.a
    # Only a residual within the violation of an edge can matter, and an outlier's is not.
    largest = jnp.max(jnp.abs(edges)) + state.info.optimality
    error = jnp.hypot(dual.rounding(change, state.diagonal), eps_of(a) * largest)

    rough = jnp.zeros_like(a)
    keeps_rough = jnp.bool_(False)
    trusts_float32 = state.trusts_float32
    if a.dtype == jnp.float64 and p.K.entries is None:
        tries = trusts_float32 & ~extrapolated
        K, v = cast((p.K, change * tries), jnp.float32)
        rough = K.times(v).astype(a.dtype)
        # SMO has updated the working set's residuals in float64, so there the error shows.
        exact = state.residual[rows] - inner.residual
        seen = jnp.max(jnp.abs(rough[rows] - exact) * (p.bound[rows] > 0))
        keeps_rough = tries & all_finite(rough) & (seen <= _FLOAT32_SHARE * goal)
        trusts_float32 = jnp.where(tries, keeps_rough, trusts_float32)
        error = jnp.where(keeps_rough, seen, error)

    drift = jnp.hypot(state.drift, error)
    is_notable = drift > _NOTABLE_DRIFT * dual.rounding(a, state.diagonal)
    afresh = is_notable & (drift > _DRIFT_SHARE * goal)
    # One product serves both purposes, so that it is compiled once. With a vector of 0 it is free.
    product = p.K.times(jnp.where(afresh, p.coefficients(a), change * ~keeps_rough))
    updated = state.residual - jnp.where(keeps_rough, rough, product)
    return _Residuals(
        values=jnp.where(afresh, p.y - product, updated),
        drift=jnp.where(afresh, 0, drift),
        are_fresh=afresh,
        trusts_float32=trusts_float32,
    )
