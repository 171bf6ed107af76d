"""Leaving each row out of a kernel expansion whose loss is piecewise linear.

As a row's dual falls to 0, the optimum moves in a straight line, which is `dual`'s Newton step,
until another row reaches or leaves a kink. That row's input and output then trade places, which is
a pivot of the tableau, and the line bends. One step ignores the bends, and so overstates the errors
on a table with near twins. Here the path is followed through the bends that a few neighbours make.

A row is always on one of five `segments`, along which its residual r or its dual a rises:

| segment | 0 | 1 | 2 | 3 | 4 |
| --- | --- | --- | --- | --- | --- |
| output | r up to -epsilon | a from low to 0 | r in the tube | a from 0 to high | r from epsilon |
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime import program
from jaxreg.runtime.linalg import safe_divide
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.held_out import dual
from jaxreg.solvers.held_out.dual import Expansion, Tableau
from jaxreg.solvers.held_out.problem import HeldOut

_NEIGHBOURS = 16
"""The rows of each small tableau, with the one that leaves."""
_MOST_PIVOTS = 16
_MOST_PATHS = 2048
"""Only the rows with the longest steps are followed. One step serves the others well."""
_LEAST_PATHS = 256
_MOST_WORK = 1 << 19
"""The paths times the free rows, to which the cost of a path is proportional."""
_PATHS_A_BATCH = 64
_MOST_STORED_ROWS = 1536
"""On a short table, the paths read most of the tableau, and so it is computed at once."""
_LONGEST_SPAN = 8
"""In units of the kernel's greatest value. Only an intercept that no row holds can move further."""


class Kinks(NamedTuple):
    """The targets, the ends of each dual's range, and the half-width of the loss's flat part."""

    y: Float[Array, " n"]
    low: Float[Array, " n"]
    high: Float[Array, " n"]
    epsilon: Float[Array, ""]


def _limits(kinks: Kinks, segment: Array) -> tuple[Array, Array]:
    """The least and the greatest output on each row's segment."""
    edge, far = kinks.epsilon, jnp.finfo(kinks.y.dtype).max ** 0.25

    def by_segment(*values: Array | float) -> Array:
        found = jnp.zeros_like(kinks.y)
        for number, value in enumerate(values):
            found = jnp.where(segment == number, value, found)
        return found

    return by_segment(-far, kinks.low, -edge, 0, edge), by_segment(-edge, 0, edge, kinks.high, far)


class _Places(NamedTuple):
    """Where some rows are."""

    segment: Int[Array, " m"]
    output: Float[Array, " m"]


def _places(e: Expansion, kinks: Kinks) -> _Places:
    segment = 2 + (jnp.sign(e.a) * jnp.where(e.free, 1, 2)).astype(jnp.int32)
    output = jnp.where(e.free, e.a, kinks.y - e.prediction)
    return _Places(segment, jnp.clip(output, *_limits(kinks, segment)))


def _neighbours(e: Expansion, t: Tableau, kinks: Kinks, rows: Array) -> Int[Array, "r m"]:
    """Each row, and then those that are most coupled to it and likeliest to meet a kink."""
    own, is_free = t.diagonal[rows][:, None], e.free[rows][:, None]
    # The tableau is symmetric, but for the signs between free rows and the others.
    entries = t.rows(e, rows) * jnp.where(is_free == e.free[None], 1, -1)
    response = jnp.where(is_free, -entries / own, entries)
    # A free row that leaves no longer holds the others, nor helps those that are free.
    released = jnp.where(is_free, entries**2 / own, 0)
    stiffness = jnp.abs(t.diagonal[None] + jnp.where(e.free[None], -released, released))
    rate = -e.a[rows][:, None] * response
    segment, output = _places(e, kinks)
    start, end = _limits(kinks, segment)
    gap = jnp.where(rate > 0, (end - output)[None], (output - start)[None])
    score = jnp.abs(response) * jnp.sqrt(
        safe_divide(jnp.abs(rate), stiffness * (jnp.abs(rate) + gap))
    )
    score = jnp.where(e.w[None] > 0, score, -1)
    score = jnp.where(rows[:, None] == jnp.arange(len(e.w))[None], jnp.inf, score)
    return lax.top_k(score.astype(jnp.float32), min(_NEIGHBOURS, len(e.w)))[1]


def _pivoted(M: Float[Array, "m m"], j: Int[Array, ""], wanted: Array) -> Float[Array, "m m"]:
    """The tableau after the input and the output of row j trade places, if that is `wanted`."""
    here = jnp.arange(len(M)) == j
    inverse = safe_divide(wanted.astype(M.dtype), M[j, j])
    rest = M - M[:, j][:, None] * (M[j] * inverse)[None]
    rest = jnp.where(here[None] & wanted, M[:, j][:, None] * inverse, rest)
    return jnp.where(here[:, None] & wanted, (jnp.where(here, 1, -M[j]) * inverse)[None], rest)


class _Path(NamedTuple):
    """The state of a row that leaves, which comes first, and of its neighbours."""

    tableau: Float[Array, "m m"]
    places: _Places
    """The first output is how far that row's residual has risen."""
    left: Float[Array, ""]
    """The share of its dual that is still to be taken away."""


def _to_next_kink(path: _Path, a: Float[Array, ""], kinks: Kinks) -> _Path:
    M, (segment, output), left = path
    number = jnp.arange(len(M))
    rate = -a * M[:, 0]
    start, end = _limits(kinks, segment)
    gap = jnp.where(rate > 0, end, start) - output
    meets = (number > 0) & (kinks.low < kinks.high) & (jnp.abs(gap) < left * jnp.abs(rate))
    shares = jnp.where(meets, jnp.maximum(gap / jnp.where(meets, rate, 1), 0), left)
    first = jnp.argmin(shares)
    here = meets & (number == first)
    segment = segment + here * jnp.sign(rate).astype(jnp.int32)
    entered_at = jnp.where(rate > 0, *_limits(kinks, segment))
    output = jnp.where(here, entered_at, output + shares[first] * rate)
    return _Path(_pivoted(M, first, meets[first]), _Places(segment, output), left - shares[first])


def _followed(e: Expansion, t: Tableau, kinks: Kinks, rows: Int[Array, " r"]) -> Float[Array, " r"]:
    """How far each of these rows' predictions falls as it leaves."""
    near = _neighbours(*held((e, t, kinks)), rows)
    segment, output = (array[near] for array in _places(e, kinks))
    tableaus = jax.vmap(lambda near: t.among(e, near))(near)
    tableaus = jax.vmap(_pivoted, (0, None, 0))(tableaus, jnp.int32(0), e.free[rows])
    a = e.a[rows]
    start = _Path(tableaus, _Places(segment, output.at[:, 0].set(0)), jnp.ones_like(a))
    local = Kinks(kinks.y[near], kinks.low[near], kinks.high[near], kinks.epsilon + 0 * a)

    def advance(paths: _Path) -> _Path:
        return jax.vmap(_to_next_kink)(paths, a, local)

    def advance_if_needed(_: Array, paths: _Path) -> _Path:
        return lax.cond(jnp.any(paths.left > 0), advance, lambda paths: paths, paths)

    paths = lax.fori_loop(0, _MOST_PIVOTS, advance_if_needed, start)
    return paths.places.output[:, 0] - a * (paths.left * paths.tableau[:, 0, 0] + t.ridge)


@program
def solve(e: Expansion, kinks: Kinks, capacity: int) -> HeldOut:
    """Each row's held-out prediction, if at most `capacity` rows are free."""
    t = dual.tableau(e, capacity)
    fall = e.a * dual.spans(e, t)
    if len(fall) <= _MOST_STORED_ROWS:
        t = t.stored(e)

    def follow(rows: Array) -> Array:
        return _followed(e, t, kinks, rows)

    affordable = jnp.maximum(_MOST_WORK // jnp.maximum(jnp.sum(e.free), 1), _LEAST_PATHS)

    def follow_if_needed(batch: tuple[Array, Array]) -> Array:
        first, rows = batch
        needed = (e.a[rows[0]] != 0) & (first < affordable)
        return lax.cond(needed, jax.checkpoint(follow), lambda rows: fall[rows], rows)

    count = min(_MOST_PATHS, len(fall))
    size = min(_PATHS_A_BATCH, count)
    urgency = jnp.where(e.a == 0, -1, jnp.abs(held(fall))).astype(jnp.float32)
    rows = jnp.pad(lax.top_k(urgency, count)[1], (0, -count % size), "edge")
    batches = jnp.arange(0, count, size), rows.reshape(-1, size)
    followed = lax.map(follow_if_needed, batches).ravel()
    fall = fall.at[rows[:count]].set(followed[:count], unique_indices=True)
    reach = _LONGEST_SPAN * jnp.max(jnp.where(e.w > 0, e.kernel.diag(e.X), 0))
    return HeldOut(e.prediction - fall, doubtful=~(jnp.abs(fall) <= reach * jnp.abs(e.a)))
