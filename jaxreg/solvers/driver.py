"""The one loop that runs every iterative solver, eagerly or under a trace.

A solver is a module-level function `step(problem, state, capacity) -> state`. `capacity` is the
static size of its working arrays, and `state.size` is the capacity that its next step needs.
"""

import contextlib
import contextvars
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.design import most_entries
from jaxreg.design.sharded import agreed
from jaxreg.runtime import checkpoint, loop_program
from jaxreg.runtime.device import profile
from jaxreg.runtime.rehearsal import is_rehearsal
from jaxreg.runtime.tracing import is_traced

_UNLIMITED = np.int32(np.iinfo(np.int32).max)


class State(eqx.Module):
    """What the driver reads of a solver's state. A solver subclasses it, and adds its own fields.

    Attributes:
        info: The driver steps for as long as its status is `Status.RUNNING`.
        size: The capacity that the next step needs. 0 for a solver with no working arrays to grow.
    """

    info: FitInfo
    size: Int[Array, ""]


P = TypeVar("P")
S = TypeVar("S", bound=State)
Step = Callable[[P, S, int], S]
"""`step(problem, state, capacity)`, which returns the next state."""


@dataclasses.dataclass(frozen=True)
class _Monitor:
    progress: Callable[[FitInfo], None] | None = None
    deadline: float = math.inf


_UNWATCHED = _Monitor()
_monitor = contextvars.ContextVar("monitor", default=_UNWATCHED)


@contextlib.contextmanager
def monitor(
    progress: Callable[[FitInfo], None] | None = None, time_limit: float | None = None
) -> Iterator[None]:
    """Watch the iterative fits inside a `with` block. Fits under `jit` or `vmap` are not watched.

    Args:
        progress: Called with the solver's `FitInfo` a few times a second.
        time_limit: This many seconds after the block starts, a running solver stops, warns, and
            returns what it has.
    """
    outer = _monitor.get()
    deadline = math.inf if time_limit is None else time.monotonic() + time_limit
    token = _monitor.set(_Monitor(progress or outer.progress, min(deadline, outer.deadline)))
    try:
        yield
    finally:
        _monitor.reset(token)


def step_limit(max_iter: int) -> Int[Array, ""]:
    """`max_iter` as an array, so that a new value compiles nothing, with room to count past it.

    Args:
        max_iter: The most steps that a solver may take.
    """
    return jax.device_put(np.int32(min(max_iter, 2_000_000_000)))


def ladder(smallest: int, largest: int, factor: float = 2) -> tuple[int, ...]:
    """Growing capacities that end with `largest`."""
    rungs = []
    while smallest * math.sqrt(factor) < largest:
        rungs.append(smallest)
        smallest = math.ceil(smallest * factor)
    return (*rungs, largest)


@loop_program
def _advance(
    step: Step[P, S], problem: P, state: S, *, capacity: int, is_last: bool, steps: Array | np.int32
) -> S:
    """Take up to that many steps, while the state runs and fits a capacity that is not the last."""

    def unfinished(carry: tuple[Array, S]) -> Array:
        left, state = carry
        return (left > 0) & state.info.running & (is_last | (state.size <= capacity))

    def one_step(carry: tuple[Array, S]) -> tuple[Array, S]:
        left, state = carry
        return left - 1, step(problem, state, capacity)

    _, state = lax.while_loop(unfinished, one_step, (jnp.asarray(steps), state))
    return state


def _first_steps(problem: object) -> int:
    """The steps before the first return to Python. One shows the pace, but a return is costly."""
    return min(max(profile().entries_a_first_call // max(most_entries(problem), 1), 1), 16)


def run(
    step: Step[P, S],
    problem: P,
    state: S,
    capacities: Sequence[int] = (0,),
    grow: Callable[[S, int], S] = lambda state, capacity: state,
    *,
    may_skip: bool = True,
) -> S:
    """Step until the state is no longer running, each time at the least capacity that holds it.

    Concrete work returns to Python a few times a second, for progress, time limits and Ctrl-C.

    Args:
        step: A module-level function `step(problem, state, capacity)` that returns the next state.
        problem: A pytree of all that stays the same from step to step.
        state: The first state, of a subclass of `State`.
        capacities: The rising static sizes at which `step` may be compiled. The last takes any
            state, so `step` must cope there or end with `Status.CAPACITY`.
        grow: `grow(state, capacity)` enlarges a state's arrays. Each return to Python copies the
            state, so a large one gains by starting small.
        may_skip: Whether a trace, which compiles a capacity needed or not, may leave some out.
    """

    def advance(state: S, capacity: int, steps: np.int32 = _UNLIMITED) -> S:
        is_last = capacity == capacities[-1]
        return _advance(step, problem, state, capacity=capacity, is_last=is_last, steps=steps)

    if is_rehearsal():
        return advance(grow(state, capacities[0]), capacities[0])
    watcher = _monitor.get()
    journal = checkpoint.open_journal()
    steps = _first_steps(problem) if watcher is _UNWATCHED and not journal else 1
    journal = None if is_traced(state.info.status) else journal
    state = journal.resume(state) if journal else state
    # The loop tests its own state, so an unwatched first call need not wait to read that.
    must_read = watcher is not _UNWATCHED or journal is not None or len(capacities) > 1
    while not is_traced(state.info.status):
        if must_read and np.asarray(state.info.status) != Status.RUNNING:
            return state
        must_read = True
        started = time.monotonic()
        # Processes that share a fit must make the same calls, whatever their clocks say.
        late, steps = agreed([started > watcher.deadline, steps], state.info.status)
        if late:
            if journal:
                journal.fit = ""  # what follows starts from an unfinished result
            return eqx.tree_at(lambda s: s.info, state, state.info.mark(Status.TIME_LIMIT))
        capacity = next((c for c in capacities[:-1] if int(state.size) <= c), capacities[-1])
        state = grow(state, capacity)
        ahead = jax.block_until_ready(advance(state, capacity, np.int32(steps)))
        if is_traced(ahead.info.status):  # the problem is traced, though the first state was not
            break
        state = ahead
        if journal:
            journal.note(state)
        if watcher.progress:
            watcher.progress(state.info)
        pace = profile().seconds_a_call / max(time.monotonic() - started, 1e-6)
        steps = int(np.clip(steps * min(pace, 4), 1, 1 << 20))
    stride = math.ceil(len(capacities) / profile().most_traced_capacities) if may_skip else 1
    for capacity in capacities[::-stride][::-1]:
        state = advance(grow(state, capacity), capacity)
    return state
