"""Block SMO: pair steps on a block of the worst violators, then one product for all residuals."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.core.info import FitInfo
from jaxreg.core.linalg import eps_of
from jaxreg.core.memory import on_cpu
from jaxreg.kernels.product import sparse_product
from jaxreg.solvers.svr import dual
from jaxreg.solvers.svr.dual import Problem

_STEPS_A_BLOCK = 2048


class State(dual.State):
    block: Int[Array, " q"]
    diagonal: Float[Array, " n"]
    drift: Float[Array, ""]
    """The rounding error that updates have left in the residuals since they were computed."""


def block_size(n: int) -> int:
    most = 512 if on_cpu() else 1024
    return n if n <= 1.5 * most else most


def start(p: Problem, a: Array, n_iter: Array) -> State:
    """The state at a feasible `a`."""
    residual = p.y - sparse_product(p.kernel, p.X, a)
    info = FitInfo.after_step(n_iter, dual.violation(p, a, residual), p.tol, p.max_iter)
    block = jnp.arange(block_size(len(a)), dtype=jnp.int32)
    return State(info, jnp.int32(0), a, residual, block, p.kernel.diag(p.X), jnp.zeros_like(p.tol))


def _choose(p: Problem, state: State) -> Array:
    """Half of the last block, free rows first, and the worst violators in both directions."""
    q = len(state.block)
    epsilon = dual.current_epsilon(p, state.a, state.residual)
    up, down = dual.gains(state.a, state.residual, p.bound, epsilon)
    centre = dual.middle(up.max(), down.min())
    free = dual.is_free(state.a, p.bound)[state.block]
    kept = state.block[lax.top_k(free.astype(jnp.float32), q // 2)[1]]
    chosen, taken = [kept], jnp.zeros(len(up), bool).at[kept].set(True)
    for score in (up - centre, centre - down):
        # A row that cannot move must still rank above one that is already in the block.
        score = jnp.maximum(score / state.info.optimality, -1e30).astype(jnp.float32)
        worst = lax.top_k(jnp.where(taken, -jnp.inf, score), q // 4)[1]
        chosen, taken = [worst, *chosen], taken.at[worst].set(True)
    return jnp.concatenate(chosen)


class _Block(eqx.Module):
    a: Array
    residual: Array
    slack: Array
    gap: Array
    n_iter: Array


def _pair_step(p: Problem, K: Array, bound: Array, goal: Array, s: _Block) -> _Block:
    """Raise the worst violator, and lower the partner that gains most by a second-order model."""
    a, eps, is_nu = s.a, eps_of(s.a), p.epsilon is None
    epsilon = (
        dual.learned_epsilon(a, s.residual, bound, s.slack) if p.epsilon is None else p.epsilon
    )
    up, down = dual.gains(a, s.residual, bound, epsilon)
    i = jnp.argmax(up)
    gain = up[i] - down
    gap = jnp.max(gain)
    if is_nu:
        # A pair that both move away from 0 spends budget; the others cost nothing.
        spends = (a[i] >= 0) & (a <= 0)
        allowed = jnp.isfinite(gain) & ~(spends & (s.slack == 0))
        gain = jnp.where(allowed, s.residual[i] - s.residual, -jnp.inf)
    diagonal = jnp.diagonal(K)
    curvature = diagonal[i] + diagonal - 2 * K[i]
    curvature = jnp.maximum(curvature, eps * (diagonal[i] + diagonal) + jnp.finfo(a.dtype).tiny)
    j = jnp.argmax(gain * lax.rsqrt(curvature))

    # Each of the two stops at its bound, or at 0, where the objective has a kink.
    old = jnp.stack([a[i], a[j]])
    stops = jnp.stack([jnp.where(a[i] < 0, 0, bound[i]), jnp.where(a[j] > 0, 0, -bound[j])])
    room = jnp.abs(stops - old)
    step = jnp.minimum(gain[j] / curvature[j], room.min())
    if is_nu:
        step = jnp.where(spends[j], jnp.minimum(step, s.slack / 2), step)
    step = jnp.where((gap > goal) & (gain[j] > 0), step, 0)
    arrives = (step > 0) & (room - step <= 16 * eps * jnp.maximum(jnp.abs(old), jnp.abs(stops)))
    new = jnp.where(arrives, stops, old + jnp.stack([step, -step]))
    slack = s.slack
    if p.budget is not None:
        growth = jnp.where(a[i] >= 0, step, -step) + jnp.where(a[j] <= 0, step, -step)
        slack = jnp.where(slack - growth > 16 * eps * p.budget, slack - growth, 0)
    rows = jnp.arange(len(a))
    return _Block(
        jnp.where(rows == i, new[0], jnp.where(rows == j, new[1], a)),
        s.residual - step * (K[i] - K[j]),
        slack,
        jnp.where(step > 0, gap, 0),
        s.n_iter + (step > 0),
    )


def step(p: Problem, state: State, capacity: int) -> State:
    whole = len(state.block) == len(state.a)
    block = state.block if whole else _choose(p, state)
    K, bound = p.kernel.tile(p.X[block], p.X[block]), p.bound[block]
    goal = jnp.maximum(0.1 * state.info.optimality, p.tol / 2)
    limit = jnp.minimum(state.info.n_iter + _STEPS_A_BLOCK, p.max_iter)
    # A GPU waits for the host at each test, so it takes many steps between tests.
    stride = 1 if on_cpu() else 64

    def steps(s: _Block) -> _Block:
        return lax.fori_loop(0, stride, lambda _, s: _pair_step(p, K, bound, goal, s), s)

    slack, gap = dual.slack(p, state.a), jnp.full_like(goal, jnp.inf)
    inner = _Block(state.a[block], state.residual[block], slack, gap, state.info.n_iter)
    inner = lax.while_loop(lambda s: (s.gap > goal) & (s.n_iter < limit), steps, inner)
    a = state.a.at[block].set(inner.a)

    # Once the updates' rounding could matter beside what is left to do, compute afresh.
    change = a - state.a
    noise = dual.rounding(a, state.diagonal)
    drift = jnp.hypot(state.drift, dual.rounding(change, state.diagonal))
    drift = jnp.hypot(drift, eps_of(a) * jnp.max(jnp.abs(state.residual) * (p.bound > 0)))
    afresh = (drift > 4 * noise) & (drift > 0.25 * jnp.maximum(goal, p.tol))
    product = sparse_product(p.kernel, p.X, jnp.where(afresh, a, change))
    residual = jnp.where(afresh, p.y, state.residual) - product
    gap = dual.violation(p, a, residual)
    stalled = (gap <= noise) | (~jnp.any(change != 0) & ~afresh)
    info = FitInfo.after_step(inner.n_iter, gap, p.tol, p.max_iter, stalled)
    return State(info, state.size, a, residual, block, state.diagonal, jnp.where(afresh, 0, drift))
