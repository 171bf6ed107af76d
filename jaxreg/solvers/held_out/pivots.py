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
_MOST_PIVOTS = 24
_MOST_PATHS = 1024
"""Only the rows with the longest steps are followed. The others meet few kinks."""
_PATHS_A_BATCH = 128
_LONGEST_SPAN = 8
"""In units of the kernel's greatest value. Only an intercept that no row holds can move further."""


class Kinks(NamedTuple):
    """The targets, the ends of each dual's range, and the half-width of the loss's flat part."""

    y: Float[Array, " n"]
    low: Float[Array, " n"]
    high: Float[Array, " n"]
    epsilon: Float[Array, ""]


class _Places(NamedTuple):
    """Where some rows are on their segments."""

    output: Float[Array, " m"]
    segment: Int[Array, " m"]
    starts: Float[Array, "m 5"]
    ends: Float[Array, "m 5"]

    def limits(self) -> tuple[Array, Array]:
        """The least and the greatest output on each row's segment."""
        own = self.segment[:, None] == jnp.arange(5)[None]
        return jnp.where(own, self.starts, 0).sum(axis=1), jnp.where(own, self.ends, 0).sum(axis=1)


def _places(e: Expansion, kinks: Kinks) -> _Places:
    zero = jnp.zeros_like(e.a)
    edge, far = zero + kinks.epsilon, zero + jnp.finfo(zero.dtype).max ** 0.25
    places = _Places(
        output=jnp.where(e.free, e.a, kinks.y - e.prediction),
        segment=2 + jnp.sign(e.a).astype(jnp.int32) * jnp.where(e.free, 1, 2).astype(jnp.int32),
        starts=jnp.stack([-far, kinks.low, -edge, zero, edge], axis=1),
        ends=jnp.stack([-edge, zero, edge, kinks.high, far], axis=1),
    )
    return places._replace(output=jnp.clip(places.output, *places.limits()))


def _neighbours(e: Expansion, t: Tableau, places: _Places, rows: Array) -> Int[Array, "r m"]:
    """Each row, and then those that are most coupled to it and likeliest to meet a kink."""
    diagonal = t.diagonal(e)
    own, is_free = diagonal[rows][:, None], e.free[rows][:, None]
    # The tableau is symmetric, but for the signs between free rows and the others.
    entries = t.block(e, rows, slice(None)) * jnp.where(is_free == e.free[None], 1, -1)
    response = jnp.where(is_free, -entries / own, entries)
    # A free row that leaves no longer holds the others, nor helps those that are free.
    released = jnp.where(is_free, entries**2 / own, 0)
    stiffness = jnp.abs(diagonal[None] + jnp.where(e.free[None], -released, released))
    rate = -e.a[rows][:, None] * response
    start, end = places.limits()
    gap = jnp.where(rate > 0, (end - places.output)[None], (places.output - start)[None])
    score = safe_divide(response**2 * jnp.abs(rate), stiffness * (jnp.abs(rate) + gap))
    score = jnp.where(e.w[None] > 0, score, -1)
    score = jnp.where(rows[:, None] == jnp.arange(len(e.w))[None], jnp.inf, score)
    return lax.top_k(score.astype(jnp.float32), min(_NEIGHBOURS, len(e.w)))[1]


def _pivoted(M: Float[Array, "m m"], here: Bool[Array, " m"]) -> Float[Array, "m m"]:
    """The tableau after the input and the output of the row `here`, if any, trade places."""
    row, column = jnp.sum(M * here[:, None], axis=0), jnp.sum(M * here[None], axis=1)
    inverse = safe_divide(1.0, jnp.sum(row * here))
    rest = M - column[:, None] * (row * inverse)[None]
    rest = jnp.where(here[None], column[:, None] * inverse, rest)
    return jnp.where(here[:, None], (jnp.where(here, 1, -row) * inverse)[None], rest)


class _Path(NamedTuple):
    tableau: Float[Array, "m m"]
    places: _Places
    left: Float[Array, ""]
    """The share of the dual that is still to be taken away."""


def _followed(e: Expansion, t: Tableau, places: _Places, rows: Int[Array, " m"]) -> Array:
    """How far the residual of the first of these rows rises as it leaves."""
    leaving = jnp.arange(len(rows)) == 0
    may_bend = ~leaving & (e.w[rows] > 0)
    M = jnp.where(
        jnp.eye(len(rows), dtype=bool), -t.diagonal(e)[rows][None], t.block(e, rows, rows)
    )
    places = jax.tree.map(lambda array: array[rows], places)
    places = places._replace(output=jnp.where(leaving, 0, places.output))
    a = e.a[rows[0]]

    def to_next_kink(path: _Path, _: None) -> tuple[_Path, None]:
        M, places, left = path
        rate = -a * M[:, 0]
        start, end = places.limits()
        gap = jnp.where(rate > 0, end, start) - places.output
        meets = may_bend & (jnp.abs(gap) < left * jnp.abs(rate))
        share = jnp.where(meets, jnp.maximum(gap / jnp.where(meets, rate, 1), 0), left)
        here = meets & (jnp.arange(len(rows)) == jnp.argmin(share))
        moved = places._replace(segment=places.segment + here * jnp.sign(rate).astype(jnp.int32))
        entered_at = jnp.where(rate > 0, *moved.limits())
        output = jnp.where(here, entered_at, places.output + jnp.min(share) * rate)
        return _Path(_pivoted(M, here), moved._replace(output=output), left - jnp.min(share)), None

    start = _Path(_pivoted(M, leaving & e.free[rows]), places, jnp.ones_like(a))
    path, _ = lax.scan(to_next_kink, start, length=_MOST_PIVOTS)
    return path.places.output[0] - a * (path.left * path.tableau[0, 0] + t.ridge)


@program
def solve(e: Expansion, kinks: Kinks, capacity: int) -> HeldOut:
    """Each row's held-out prediction, if at most `capacity` rows are free."""
    t = dual.tableau(e, capacity)
    places = _places(e, kinks)
    fall = e.a * dual.spans(e, t)

    def follow(rows: Array) -> Array:
        neighbours = _neighbours(*held((e, t, places)), rows)
        return jax.vmap(lambda rows: _followed(e, t, places, rows))(neighbours)

    def follow_if_needed(rows: Array) -> Array:
        return lax.cond(e.a[rows[0]] != 0, jax.checkpoint(follow), lambda rows: fall[rows], rows)

    count = min(_MOST_PATHS, len(fall))
    size = min(_PATHS_A_BATCH, count)
    urgency = jnp.where(e.a == 0, -1, jnp.abs(held(fall))).astype(jnp.float32)
    rows = jnp.pad(lax.top_k(urgency, count)[1], (0, -count % size), "edge")
    followed = lax.map(follow_if_needed, rows.reshape(-1, size)).ravel()
    fall = fall.at[rows[:count]].set(followed[:count], unique_indices=True)
    reach = _LONGEST_SPAN * jnp.max(jnp.where(e.w > 0, e.kernel.diag(e.X), 0))
    return HeldOut(e.prediction - fall, doubtful=~(jnp.abs(fall) <= reach * jnp.abs(e.a)))
