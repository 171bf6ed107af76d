"""More work for the few rows whose Newton steps go where the quadratic model does not hold.

- A long step may carry a coefficient past its limit. A row that alone has
  some feature is the extreme case: its step is infinite, and a refit would drop the feature.
  `_within_limits` follows the step, and holds each coefficient at the limit that it meets.
- Along a long step, the other rows' curvatures change. `_along_the_loss` takes further steps, which
  all use the first step's Hessian to choose their direction.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime import is_eager, program
from jaxreg.runtime.cholesky import cho_solve, cholesky
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, safe_divide
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.held_out.problem import HeldOut, Inverse, Problem

_HIGH_LEVERAGE = 0.5
_LONG_STEP = 0.02
"""A row of lower leverage is followed if its step is this share of all their squared steps."""
_MOST_HELD = 24
"""The most coefficients that are held for one row."""

_LARGE_CHANGE = 0.2
"""A step is long if it changes the row's own curvature by this share."""
_FURTHER_STEPS = 5
_SETTLED = 0.02
"""The share of a row's whole move that its last step may be."""


class Needs(NamedTuple):
    """How much each row needs each correction: more than 0 if it does."""

    limits: Float[Array, " n"] | None
    loss: Float[Array, " n"] | None


def needs(p: Problem, stepped: HeldOut, room: Float[Array, " n"]) -> Needs:
    """Judge the rows after one step."""
    p, stepped, room = held((p, stepped, room))
    limits = None
    if p.limits is not None:
        is_high = 1 - room > _HIGH_LEVERAGE
        squares = jnp.where(is_high, 0, p.w * (stepped.predictor - p.eta) ** 2)
        limits = jnp.where(is_high, 2 - room, safe_divide(squares, jnp.sum(squares)) - _LONG_STEP)
    if p.loss is None:
        return Needs(limits, None)
    before, after = p.derivatives.curvature, p.loss(stepped.predictor).curvature
    change = safe_divide(jnp.abs(after - before), jnp.minimum(jnp.abs(before), jnp.abs(after)))
    change = jnp.where(jnp.isnan(change), jnp.inf, change)
    return Needs(limits, jnp.where((p.w > 0) & ~stepped.doubtful, change - _LARGE_CHANGE, 0))


class _Row(NamedTuple):
    """The row that is left out."""

    number: Int[Array, ""]
    design: Float[Array, " k+1"]
    slope: Float[Array, ""]
    curvature: Float[Array, ""]
    shift: Float[Array, " k+1"]
    """The move that the weaker penalty causes."""


class _Corrected(NamedTuple):
    move: Float[Array, ""]
    """Of the row's eta."""
    doubtful: Bool[Array, ""]
    applies: Bool[Array, ""]


class _Path(NamedTuple):
    """A row's way from the full fit. Moves are of the intercept and the coefficients."""

    move: Float[Array, " k+1"]
    held: Int[Array, " most"]
    """The entries of a move that are at their limits, and then padding."""
    n_held: Int[Array, ""]
    arrived: Bool[Array, ""]


def _minimum(inverse: Array, row: _Row, path: _Path) -> tuple[Array, Array]:
    """The move to the minimum without the row, with the path's held entries; and the row's room."""
    used = jnp.arange(len(path.held)) < path.n_held
    coupling = inverse[path.held] * used[:, None]
    among_held = add_diagonal(coupling[:, path.held] * used[None], ~used)
    direction = matmul(row.design, inverse)
    excess = jnp.stack([direction, row.shift - path.move], axis=1)[path.held] * used[:, None]
    undone = matmul(cho_solve(cholesky(among_held), excess).T, coupling)
    direction, shift = direction - undone[0], row.shift - undone[1]
    room = 1 - row.curvature * jnp.sum(row.design * direction)
    force = row.slope + row.curvature * jnp.sum(row.design * shift)
    return shift + direction * force / jnp.maximum(room, eps_of(room)), room


def _within_limits(p: Problem, inverse: Inverse, matrix: Array, row: _Row) -> _Corrected:
    """A primal active-set method, in which a held coefficient is never released."""
    assert p.limits is not None
    low, high = (jnp.pad(limit - p.coef, (1, 0)) for limit in p.limits)
    movable = jnp.pad(p.active, (1, 0))
    most = min(_MOST_HELD, len(p.coef))

    def advance(path: _Path) -> _Path:
        step = _minimum(*held((matrix, row)), path)[0] - path.move
        gap = held(jnp.where(step > 0, high, low)) - path.move
        is_held = jnp.zeros_like(movable).at[path.held].set(True)
        share = jnp.where(movable & ~is_held & (step != 0), jnp.maximum(gap / step, 0), jnp.inf)
        first = jnp.argmin(share).astype(jnp.int32)
        meets = share[first] < 1
        return _Path(
            move=path.move + jnp.minimum(share[first], 1) * step,
            held=path.held.at[path.n_held].set(first),
            n_held=path.n_held + meets,
            arrived=~meets,
        )

    start = _Path(jnp.zeros_like(low), jnp.zeros(most, jnp.int32), jnp.int32(0), jnp.bool_(False))
    path = lax.while_loop(lambda path: ~path.arrived & (path.n_held < most), advance, start)
    # Once more outside the loop, and in terms of the limits, so that it has a derivative.
    at_limits = jnp.where(jnp.abs(path.move - high) < jnp.abs(path.move - low), high, low)
    at_limits = jnp.where(jnp.isfinite(at_limits), at_limits, 0)
    move, room = _minimum(matrix, row, path._replace(move=at_limits))
    return _Corrected(jnp.sum(row.design * move), inverse.is_lost(room), applies=path.n_held > 0)


def _along_the_loss(p: Problem, inverse: Inverse, matrix: Array, row: _Row) -> _Corrected:
    """Steepest descent in the first step's Hessian, with a Newton step along each direction."""
    loss = p.loss
    assert loss is not None
    design = p.design(p.X, inverse.centre)
    others = jnp.arange(len(p.w)) != row.number

    def solve(v: Array) -> Array:
        return matmul(matmul(inverse.root, v), inverse.root)

    def stiffness_times(v: Array) -> Array:
        return p.stiffness_times(v[:, None])[:, 0] * weakened

    weakened = 1 - p.averaged * p.w[row.number] / jnp.sum(p.w)
    own = solve(row.design)
    room = 1 - row.curvature * jnp.sum(row.design * own)
    room = jnp.where(inverse.is_lost(room), 1, room)
    of_penalty = -weakened * matmul(p.derivatives.slope, design)

    def descend(at: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        move, eta = at
        slope, curvature = (jnp.where(others, a, 0) for a in loss(jnp.where(others, eta, p.eta)))
        gradient = matmul(slope, design) + of_penalty + stiffness_times(move)
        direction = -solve(gradient) - own * row.curvature * jnp.sum(own * gradient) / room
        change = matmul(design, direction)
        bend = jnp.sum(curvature * change**2) + jnp.sum(direction * stiffness_times(direction))
        length = -safe_divide(jnp.sum(gradient * direction), bend)
        length = jnp.where(bend < 0, jnp.nan, held(length))
        return (move + length * direction, eta + length * change), length * change[row.number]

    _, steps = lax.scan(descend, (jnp.zeros_like(own), p.eta), length=1 + _FURTHER_STEPS)
    move = jnp.sum(steps)
    settled = jnp.abs(steps[-1]) <= _SETTLED * jnp.abs(move)
    return _Corrected(jnp.where(settled, move, 0), ~settled, applies=jnp.bool_(True))


class _Correction(NamedTuple):
    of_row: Callable[[Problem, Inverse, Array, _Row], _Corrected]
    """Its third argument is the inverse of the Hessian."""
    rows_a_batch: int
    most_batches: int
    """Any further rows, in order of need, keep their one step."""


_WITHIN_LIMITS = _Correction(_within_limits, rows_a_batch=8, most_batches=32)
_ALONG_THE_LOSS = _Correction(_along_the_loss, rows_a_batch=3, most_batches=4)


@program
def _correct(
    correction: _Correction, p: Problem, inverse: Inverse, result: HeldOut, needs: Needs
) -> tuple[HeldOut, Needs]:
    """Correct the neediest rows. Those to which it applies then need nothing more."""
    of_row, size, most_batches = correction
    limits, loss = needs
    need = limits if of_row is _within_limits else loss
    assert need is not None
    slope, curvature = p.derivatives
    matrix = matmul(inverse.root.T, inverse.root)

    def correct(rows: Array) -> _Corrected:
        design, shift = p.design(p.X[rows], inverse.centre), p.w[rows, None] * inverse.drift.T
        batch = _Row(rows, design, slope[rows], curvature[rows], shift)
        return jax.vmap(lambda row: of_row(p, inverse, matrix, row))(batch)

    def skip(rows: Array) -> _Corrected:
        return _Corrected(
            jnp.zeros(size, slope.dtype), jnp.zeros(size, bool), jnp.zeros(size, bool)
        )

    def correct_if_needed(rows: Array) -> _Corrected:
        return lax.cond(need[rows[0]] > 0, correct, skip, rows)

    rows = lax.top_k(need.astype(jnp.float32), min(size * most_batches, len(need)))[1]
    batches = jnp.pad(rows, (0, -len(rows) % size), "edge").reshape(-1, size)
    found = jax.tree.map(lambda a: a.ravel()[: len(rows)], lax.map(correct_if_needed, batches))
    rows = jnp.where(found.applies & (need[rows] > 0), rows, len(p.w))
    eta = p.eta.at[rows].get(mode="clip") + found.move
    result = result._replace(
        predictor=result.predictor.at[rows].set(eta, mode="drop"),
        doubtful=result.doubtful.at[rows].set(found.doubtful, mode="drop"),
    )
    if of_row is _within_limits:
        off = jnp.zeros_like(result.doubtful).at[rows].set(True, mode="drop")
        result = result._replace(off_active_set=off)
    return result, Needs(limits, None if loss is None else loss.at[rows].set(0, mode="drop"))


def _is_wanted(need: Array | None) -> bool:
    return need is not None and (not is_eager() or bool(np.any(np.asarray(need) > 0)))


def applied(p: Problem, inverse: Inverse, result: HeldOut, needs: Needs) -> HeldOut:
    """The result of one step, with the corrections that its rows need."""
    if _is_wanted(needs.limits):
        result, needs = _correct(_WITHIN_LIMITS, p, inverse, result, needs)
    if _is_wanted(needs.loss):
        result, needs = _correct(_ALONG_THE_LOSS, p, inverse, result, needs)
    return result
