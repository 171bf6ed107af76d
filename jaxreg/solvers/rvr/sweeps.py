"""The outer loop of the closed-form solver, a sweep at a time.

A sweep renews the shortlist if that is due, and chooses a pool from it. On the pool it takes the
paper's single steps and then one Newton step. It keeps the result only if the objective, computed
afresh, has not fallen.

The evidence has poor local maxima: signal that no single basis explains passes for noise, and that
noise then keeps every basis out. So after convergence comes a restart, a sweep whose first steps
assume a much lower noise. If it finds a clearly higher objective, the fit goes on from there.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.runtime import program
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import eps_of
from jaxreg.runtime.tracing import select, when
from jaxreg.solvers import driver
from jaxreg.solvers.rvr import evidence, newton, screening, sequential
from jaxreg.solvers.rvr.problem import Problem, Search
from jaxreg.solvers.rvr.screening import ActiveSet, Cache, Candidates, Shortlist
from jaxreg.solvers.rvr.sequential import Ascent
from jaxreg.solvers.rvr.tableau import Factored, Pool, compress, factor, objective_rounding

_MOST_STEPS = 2048
"""The most single steps between two factorisations, since each adds rounding error."""
_RESTART_NOISE = 1e-2
"""The share of the estimated noise that a restart assumes."""
_PATIENCE = 20
"""After so many sweeps without progress, the fit has stalled."""
_SHORTLIST_PATIENCE = 4
"""After every so many sweeps without progress, the shortlist is renewed."""
_SHORTLIST_REDUCTION = 1e-2
"""It is also renewed when its best gain falls to this share of what it was at first."""
_POOL_RATIO = 0.7
"""On a long table, each large size of pool is this share of the next."""


class _Inputs(NamedTuple):
    problem: Problem
    candidates: Candidates | None
    """None if one shortlist holds them all."""


class _Progress(NamedTuple):
    """The objective and the best gain at the last sweep that clearly improved either."""

    objective: Float[Array, ""]
    gain: Float[Array, ""]
    sweeps_since: Int[Array, ""]

    def after(self, objective: Array, gain: Array, rounding: Array) -> "_Progress":
        improved = (objective > self.objective + rounding) | (gain < self.gain / 2)
        idle = self._replace(sweeps_since=self.sweeps_since + 1)
        return select(improved, _Progress(objective, gain, jnp.int32(0)), idle)


class _State(Search):
    """The active bases fill the first slots. `info.optimality` is from the last full pass."""

    mean: Float[Array, " slots"]
    upper: Float[Array, "size size"]
    noise: Float[Array, ""]
    shortlist: Shortlist
    cache: Cache | None
    renewal_due: Bool[Array, ""]
    max_steps: Int[Array, ""]
    """The limit on the next sweep's single steps, which falls if rounding spoils them."""
    progress: _Progress
    restarting: Bool[Array, ""]
    """Whether the fit has converged, and the next sweep is the restart."""

    def active_set(self, size: int) -> ActiveSet:
        return ActiveSet(
            index=self.index[:size],
            active=jnp.isfinite(self.ratio[:size]),
            mean=self.mean[:size],
            upper=self.upper,
            noise=self.noise,
        )


def _most_slots(capacity: int, count: int) -> int:
    """The size of the largest pool."""
    return min(capacity + profile().rvr.spare_slots, count)


def working_entries(n: int, count: int, capacity: int) -> int:
    """About the most array entries that a search on n rows holds, besides a stored kernel."""
    slots = _most_slots(capacity, count)
    listed = screening.shortlist_length(count, slots)
    return (3 * n + 4 * listed) * listed + (n + 5 * count + 12 * slots) * slots


def _single_steps(p: Problem, pool: Pool, before: Factored, state: _State, held: Array) -> Ascent:
    """The paper's steps. In a restart, a shorter run of them at a lower noise comes first."""
    least = sequential.least_trusted(before.tableau)

    def run(phase: Array, so_far: Ascent) -> Ascent:
        return sequential.ascend(
            p,
            so_far.tableau,
            square=pool.square,
            held=held,
            least=least,
            max_steps=jnp.where(phase == 0, state.max_steps // 8, state.max_steps),
            noise_scale=jnp.where(phase == 0, _RESTART_NOISE, jnp.ones_like(before.noise)),
        )

    first_phase = jnp.int32(~state.restarting)
    return lax.fori_loop(first_phase, jnp.int32(2), run, Ascent.at(before.tableau))


def _restart_wins(p: Problem, before: Factored, after: Factored) -> Bool[Array, ""]:
    """Whether it gained about as much as a hundredth off the noise's deviation would, fairly.

    On few rows the highest maxima often interpolate: they leave no noise, or spend a basis on every
    second row. They predict badly.
    """
    rows = jnp.sum(p.w)
    bases = jnp.isfinite(after.tableau.ratio).sum()
    interpolates = (after.noise <= evidence.noise_floor(p)) | (2 * bases > rows)
    return (after.objective > before.objective + 1 + rows / 100) & ~interpolates


def _sweep(inputs: _Inputs, state: _State, size: int) -> _State:
    p, candidates = inputs
    model = state.active_set(size)
    shortlist, cache = state.shortlist, state.cache
    if candidates is None or cache is None:
        saw_all = jnp.bool_(True)
        squares = shortlist.square
    else:
        saw_all = state.renewal_due
        squares = candidates.square
        shortlist, cache = when(
            state.renewal_due,
            lambda old: screening.renew(p, candidates, old[1], model),
            (shortlist, cache),
        )

    place, used = shortlist.choose_pool(p, model)
    index = shortlist.index[place]
    bases = jnp.where(used[:, None], shortlist.bases[place], 0)
    pool = Pool(compress(bases, shortlist.target), jnp.where(used, shortlist.square[place], 1))

    # Without the constant, a wide kernel's columns look useless one at a time, so it starts held.
    held = (index == 0) & model.active & (state.info.n_iter == 0)
    before = factor(p, pool, state.ratio[:size])
    ascent = _single_steps(p, pool, before, state=state, held=held)
    gained = jnp.where(state.restarting, 0, ascent.gained)
    refined = newton.refine(p, pool, ascent.tableau, before=before, gained=gained, held=held)
    accepted = refined.accepted & (~state.restarting | _restart_wins(p, before, refined.factored))
    after = select(accepted, refined.factored, before)

    # A restart that fails leaves the fit converged. One that wins shows how far off it was.
    restart_gain = jnp.where(accepted, after.objective - before.objective, state.info.optimality)
    gain = jnp.where(state.restarting, restart_gain, ascent.optimality)
    gain = jnp.where(held.any(), jnp.maximum(gain, 2 * p.tol), gain)
    progress = state.progress.after(after.objective, gain, objective_rounding(p, before))

    optimality = jnp.where(saw_all | state.restarting, gain, state.info.optimality)
    finite = jnp.isfinite(after.objective + gain + jnp.max(squares))
    info = FitInfo.after_step(
        n_iter=state.info.n_iter + 1,
        optimality=jnp.where(finite, optimality, jnp.nan),
        tol=p.tol,
        max_iter=p.max_iter,
        stalled=progress.sweeps_since > _PATIENCE,
    )
    wants_room = ~state.restarting & (ascent.unlimited > p.tol)
    info = info.mark(Status.CAPACITY, info.converged & wants_room)
    restart_next = info.converged & ~state.restarting & (info.n_iter < p.max_iter)

    used_up = gain <= jnp.maximum(p.tol, _SHORTLIST_REDUCTION * optimality)
    used_up |= len(shortlist.index) == size  # it was no more than this sweep's pool
    stuck = (progress.sweeps_since + 1) % _SHORTLIST_PATIENCE == 0
    n_active = jnp.isfinite(after.tableau.ratio).sum(dtype=jnp.int32)
    max_steps = jnp.where(accepted, 2 * state.max_steps, state.max_steps // 8)
    return _State(
        info=info.mark(Status.RUNNING, restart_next),
        size=jnp.maximum(state.size, n_active + profile().rvr.spare_slots),
        index=state.index.at[:size].set(index[after.order]),
        ratio=state.ratio.at[:size].set(after.tableau.ratio[after.order]),
        square=state.square.at[:size].set(pool.square[after.order]),
        trace=state.trace_with(after.objective),
        mean=state.mean.at[:size].set(after.tableau.mean[after.order]),
        upper=after.upper,
        noise=after.noise,
        shortlist=shortlist,
        cache=cache,
        renewal_due=(used_up | stuck | state.restarting) & ~restart_next,
        max_steps=jnp.clip(max_steps, 1, _MOST_STEPS),
        progress=progress,
        restarting=restart_next,
    )


@program
def _start(p: Problem, size: int) -> tuple[Candidates | None, _State]:
    """The model with no basis but the constant, whose prior is all but flat."""
    slots = _most_slots(p.capacity, p.count)
    ratio = jnp.full(slots, jnp.inf, p.y.dtype)
    if p.fit_intercept:
        ratio = ratio.at[0].set(eps_of(ratio) ** 2)
    square = jnp.ones_like(ratio)
    if screening.lists_all(p.count):
        candidates = cache = None
        shortlist = Shortlist.of_all(p, size)
    else:
        candidates = Candidates.of(p)
        cache = Cache.empty(candidates).padded(size)
        shortlist = Shortlist.blank(p, size)
    infinity = jnp.array(jnp.inf, p.y.dtype)
    return candidates, _State(
        info=FitInfo.of(Status.RUNNING, 0, infinity),
        size=jnp.int32(profile().rvr.spare_slots + 1),
        index=jnp.zeros(slots, jnp.int32),
        ratio=ratio,
        square=square,
        trace=p.empty_trace(),
        mean=jnp.zeros_like(ratio),
        upper=jnp.eye(size, dtype=p.y.dtype),
        noise=evidence.best_noise(p, jnp.sum(p.target**2), ratio, square),
        shortlist=shortlist,
        cache=cache,
        renewal_due=jnp.bool_(True),
        max_steps=jnp.int32(_MOST_STEPS),
        progress=_Progress(-infinity, infinity, jnp.int32(0)),
        restarting=jnp.bool_(False),
    )


@program
def _grown(p: Problem, state: _State, size: int) -> _State:
    """The state with room for a larger pool, which needs a longer shortlist."""
    old = len(state.upper)
    upper = jnp.eye(size, dtype=p.y.dtype).at[:old, :old].set(state.upper)
    if state.cache is None:
        return dataclasses.replace(state, upper=upper)
    return dataclasses.replace(
        state,
        upper=upper,
        shortlist=Shortlist.blank(p, size),
        cache=state.cache.padded(size),
        renewal_due=jnp.bool_(True),
    )


def _pool_sizes(p: Problem) -> tuple[int, ...]:
    """The sizes through which the pool grows.

    The size steers the search, so every fit keeps to four, which a trace can afford. Which are
    left out does not depend on the padding of the rows.
    """
    largest = _most_slots(p.capacity, p.count)
    if screening.lists_for_several_sweeps(p.count):
        # A sweep costs the cube of its pool, so the large sizes are close. A small first pool
        # leads to a higher evidence.
        spare = profile().rvr.spare_slots
        large = (round(largest * _POOL_RATIO**k / spare) * spare for k in (2, 1))
        sizes = (2 * spare, *(size for size in large if size > 2 * spare))
        return (*dict.fromkeys(size for size in sizes if size < largest), largest)
    doublings = (2 * profile().rvr.spare_slots << k for k in range(largest.bit_length()))
    sizes = (*(size for size in doublings if 1.5 * size < largest - 1), largest)
    return sizes[:: -math.ceil(len(sizes) / 4)][::-1]


def search(p: Problem) -> Search:
    """Sweep from the empty model until no single step gains more than `p.tol`."""
    sizes = _pool_sizes(p)
    candidates, start = _start(p, sizes[0])

    def grow(state: _State, size: int) -> _State:
        return _grown(p, state, size) if size > len(state.upper) else state

    return driver.run(_sweep, _Inputs(p, candidates), start, sizes, grow, may_skip=False).result()
