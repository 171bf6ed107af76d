"""Leaving a row out of a lasso or an elastic net while columns enter as well as leave.

A row whose residual is 0 has no say in the fit. So to leave it out is to move its target until its
residual is 0, which changes the columns' correlations and not their Gram matrix. The solution is
piecewise linear in that move (Garrigues and El Ghaoui, "An Homotopy Algorithm for the Lasso with
Online Observations", NIPS 2008). All rows start from one Gram matrix, swept on the active set.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design import sum_over_tiles, weighted_mean
from jaxreg.runtime import program
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, safe_divide, safe_sqrt
from jaxreg.solvers.held_out.problem import HeldOut, Problem, is_lost
from jaxreg.solvers.sweep_operator import Pivot, noise

_MOST_ROWS = 16
_LEAST_SHARE = 0.003
"""A row is followed if its step times its residual is this share of the held-out squared error."""
_MOST_PIVOTS = 200
"""A row that needs more keeps its Newton step."""


class Kinks(NamedTuple):
    """The penalty Σ l1 |coef|, in the units of the summed loss."""

    l1: Float[Array, " d"]
    positive: Bool[Array, ""]


class _Segment(NamedTuple):
    """A fit between two knots, in columns of unit norm. The row is a further, last column."""

    swept: Float[Array, "d+1 d+1"]
    sign: Float[Array, " d"]
    """Of a coefficient that can move, and otherwise 0."""
    coef: Float[Array, " d"]
    correlation: Float[Array, " d"]
    residual: Float[Array, ""]
    """The row's, at its moved target, times its weight."""
    eta: Float[Array, ""]
    n_pivots: Int[Array, ""]


def _pivot(swept: Array, k: Array, enters: Array) -> Array:
    return Pivot.on(k, swept[k], enters).applied(swept)


def _is_independent(swept: Array) -> Bool[Array, " m"]:
    """Whether a column outside the active set is also outside its span."""
    return jnp.diagonal(swept) > noise(swept)


def _swept_on(gram: Array, active: Array) -> tuple[Array, Array]:
    """The matrix swept on a basis of the active columns, and that basis."""

    def sweep(swept: Array, k: Array) -> tuple[Array, Array]:
        taken = active[k] & _is_independent(swept)[k]
        return lax.cond(taken, lambda: _pivot(swept, k, taken), lambda: swept), taken

    return lax.scan(sweep, gram, jnp.arange(len(active)))


def _follow(start: _Segment, kinks: Kinks, weight: Array, of_intercept: Array) -> _Segment:
    """Move the row's target from knot to knot, until its residual is 0."""
    direction = -jnp.sign(start.residual)
    has_kink = (kinks.l1 > 0) | kinks.positive

    def advance(s: _Segment) -> _Segment:
        free, rate = s.sign != 0, direction * s.swept[-1, :-1]
        q = of_intercept - s.swept[-1, -1]
        room = jnp.maximum(1 - weight * q, eps_of(q))
        leaves = free & has_kink & (s.sign * rate < 0)
        enters = ~free & _is_independent(s.swept)[:-1] & ((rate > 0) | ~kinks.positive)
        slack = jnp.where(free, s.sign * s.coef, kinks.l1 - jnp.sign(rate) * s.correlation)
        to_knot = jnp.where((leaves | enters) & (rate != 0), slack / jnp.abs(rate), jnp.inf)
        k, to_end = jnp.argmin(to_knot), jnp.abs(s.residual) / room
        arrives = to_end <= to_knot[k]
        length = jnp.maximum(jnp.minimum(to_knot[k], to_end), 0)
        new_sign = jnp.where(free[k], 0, jnp.sign(rate[k]))
        return _Segment(
            swept=lax.cond(arrives, lambda: s.swept, lambda: _pivot(s.swept, k, ~free[k])),
            sign=jnp.where(arrives, s.sign, s.sign.at[k].set(new_sign)),
            coef=s.coef + jnp.where(free, length * rate, 0),
            correlation=s.correlation + jnp.where(free, 0, length * rate),
            residual=jnp.where(arrives, 0, s.residual + direction * length * room),
            eta=s.eta + direction * length * q,
            n_pivots=s.n_pivots + 1,
        )

    return lax.while_loop(lambda s: (s.residual != 0) & (s.n_pivots < _MOST_PIVOTS), advance, start)


@program
def _followed(p: Problem, kinks: Kinks, result: HeldOut, rows: Array, count: Array) -> HeldOut:
    total = jnp.sum(p.w)
    centre = weighted_mean(p.X, p.w) * p.fit_intercept
    of_intercept = p.fit_intercept / total

    def moments(w: Array, X: Array, slope: Array) -> tuple[Array, Array]:
        X = X - centre[None]
        return matmul((X * w[:, None]).T, X), -matmul(jnp.where(w > 0, slope, 0), X)

    gram, correlation = sum_over_tiles(moments, p.w, p.X, p.derivatives.slope, width=len(centre))
    gram = add_diagonal(gram, p.stiffness)
    scale = safe_divide(1.0, safe_sqrt(jnp.diagonal(gram)))
    swept, free = _swept_on(gram * scale[:, None] * scale[None], p.active)
    sign = jnp.where(p.coef < 0, -1, 1) * free.astype(scale.dtype)
    correlation = (correlation - p.stiffness * p.coef) * scale
    kinks = kinks._replace(l1=kinks.l1 * scale)

    def leave_out(number: Array, result: HeldOut) -> HeldOut:
        i = rows[number]
        x = (p.X[i] - centre) * scale
        rate = jnp.where(free, 0, x) - matmul(swept, jnp.where(free, x, 0))
        border = jnp.append(rate, -jnp.sum(jnp.where(free, x * rate, 0)))
        bordered = jnp.pad(swept, (0, 1)).at[-1].set(border).at[:, -1].set(border)
        coef, residual = safe_divide(p.coef, scale), -p.derivatives.slope[i]
        start = _Segment(bordered, sign, coef, correlation, residual, p.eta[i], jnp.int32(0))
        end = _follow(start, kinks, p.w[i], of_intercept)

        # The penalty weakens with the row's weight. That small move stays on the last segment.
        of_penalty = kinks.l1 * end.sign + p.stiffness * scale**2 * end.coef
        shift = jnp.sum(jnp.where(end.sign != 0, end.swept[-1, :-1] * of_penalty, 0))
        room = 1 - p.w[i] * (of_intercept - end.swept[-1, -1])
        eta = end.eta + shift * p.w[i] / total / room
        i = jnp.where((end.residual == 0) & ~is_lost(room) & jnp.isfinite(eta), i, len(p.w))
        assert result.off_active_set is not None
        return result._replace(
            predictor=result.predictor.at[i].set(eta, mode="drop"),
            off_active_set=result.off_active_set.at[i].set(False, mode="drop"),
        )

    return lax.fori_loop(0, count, leave_out, result)


def refined(p: Problem, kinks: Kinks, result: HeldOut) -> HeldOut:
    """The Newton steps' result, with the rows that weigh most in its error followed. Eager only.

    `p` is a squared loss on all the columns of X.
    """
    if result.off_active_set is None:
        return result
    w, eta, slope, held_out = map(np.asarray, (p.w, p.eta, p.derivatives.slope, result.predictor))
    step = np.where(np.asarray(result.doubtful), 0, held_out - eta)
    error = slope / np.where(w > 0, w, 1) + step
    stake = w * np.abs(step * error)
    matters = stake > _LEAST_SHARE * np.sum(w * error**2)
    if not np.any(matters & np.asarray(result.off_active_set)):
        return result
    rows = np.argsort(-stake)[:_MOST_ROWS].astype(np.int32)
    return _followed(p, kinks, result, *jax.device_put((rows, np.int32(matters[rows].sum()))))
