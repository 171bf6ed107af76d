"""The lasso's exact path, by the homotopy method on a swept Gram matrix.

It minimises βᵀGβ / 2 - cᵀβ + α Σⱼ l1ⱼ |βⱼ|, where c is the correlation at β = 0. While the active
set A and its signs s stay the same, the solution and the other columns' correlations are linear
in α:

    β_A = G_AA⁻¹ (c_A - α l1_A s_A),        cⱼ(α) = cⱼ - G_jA β_A.

As α falls from infinity, A changes only at a knot: a column enters where |cⱼ(α)| reaches α l1ⱼ, and
leaves where βⱼ reaches 0. This is least angle regression with the lasso's modification (Efron,
Hastie, Johnstone and Tibshirani, "Least Angle Regression", Annals of Statistics 32, 2004).

In place of a Cholesky factor, which would change its size, it keeps G swept on A. That matrix has
the blocks -G_AA⁻¹, G_AA⁻¹ G_Aj and G_jj - G_jA G_AA⁻¹ G_Aj, and a column enters or leaves by one
update of rank one, called a pivot. The SAS/IML manual describes the operator, under "SWEEP".

The count of pivots does not grow with the condition number, as that of proximal steps does. But
their rounding errors do, so a result is only a proposal, which the caller must judge.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.runtime.linalg import matmul, safe_divide
from jaxreg.solvers import sweep_operator

_PIVOTS_A_COLUMN = 16
"""Far more than a path needs. It ends a cycle among tied columns."""


class _Segment(NamedTuple):
    """The path between two knots. `offset + α rate` is βⱼ in A, and cⱼ(α) outside it."""

    swept: Float[Array, "d d"]
    diagonal: Float[Array, " d"]
    offset: Float[Array, " d"]
    rate: Float[Array, " d"]
    sign: Float[Array, " d"]
    """s in A, and 0 outside it."""


class _Knot(NamedTuple):
    """Where a segment ends."""

    alpha: Float[Array, ""]
    column: Int[Array, ""]
    """The one that enters or leaves."""
    row: Float[Array, " d"]
    """Its row of the swept matrix. Read before the pivot, it lets XLA update that in place."""


class _State(NamedTuple):
    segment: _Segment
    knot: _Knot
    n_pivots: Int[Array, ""]


def _next_knot(segment: _Segment, l1: Array, positive: bool) -> _Knot:
    """The greatest α at which a column's slack, which is linear in α, falls to 0.

    In A the slack is s β. Outside it is α l1 - s c(α), for the sign s with which it would enter.
    """
    active = segment.sign != 0
    entering_sign = 1 if positive else jnp.sign(segment.offset)
    slack_at_0 = jnp.where(active, segment.sign, -entering_sign) * segment.offset
    slope = jnp.where(active, segment.sign * segment.rate, l1 - entering_sign * segment.rate)
    # A slack that no α makes positive is that of an unpenalised column, which pivots at once.
    alpha = jnp.where(slope > 0, -slack_at_0 / slope, jnp.inf)

    may_leave = (l1 > 0) | positive
    # A column in the span of A has a correlation in proportion to α, so it never needs to enter.
    may_enter = segment.diagonal > sweep_operator.noise(l1)
    alpha = jnp.where((slack_at_0 < 0) & jnp.where(active, may_leave, may_enter), alpha, 0)
    column = lax.argmax(alpha, 0, jnp.int32)
    return _Knot(alpha[column], column, segment.swept[column])


def _pivot(segment: _Segment, knot: _Knot, l1: Array) -> _Segment:
    """The segment after the knot: a sweep if column k enters, or a reverse sweep if it leaves."""
    k = knot.column
    others = jnp.arange(len(l1)) != k
    enters = segment.sign[k] == 0
    old_sign = segment.sign[k]
    new_sign = jnp.where(enters, jnp.sign(segment.offset[k]), 0)

    pivot = knot.row[k]
    direction = jnp.where(enters, 1, -1)
    sweep = sweep_operator.Pivot.on(k, knot.row, enters)
    multiplier = sweep.multiplier

    def swept(vector: Array, at_k: Array) -> Array:
        """A right-hand side, which changes as a further column of the matrix would."""
        return jnp.where(others, vector - multiplier * at_k, direction * at_k / pivot)

    # The penalty's slope is part of an equation's right-hand side only while its column is in A.
    rate = swept(segment.rate, segment.rate[k] - l1[k] * new_sign)
    rate = jnp.where(others, rate, rate + l1[k] * old_sign)
    return _Segment(
        swept=sweep.applied(segment.swept),
        diagonal=jnp.where(others, segment.diagonal - knot.row * multiplier, sweep.new_row),
        offset=swept(segment.offset, segment.offset[k]),
        rate=rate,
        sign=jnp.where(others, segment.sign, new_sign),
    )


def follow(
    gram: Float[Array, "d d"],
    correlation: Float[Array, " d"],
    l1: Float[Array, " d"],
    *,
    alphas: Float[Array, " a"],
    positive: bool,
    max_pivots: Int[Array, ""],
) -> tuple[Float[Array, "a d"], Int[Array, " a"]]:
    """The solution at each of the falling `alphas`, and the pivots that led to it from the last."""
    limit = jnp.minimum(max_pivots, _PIVOTS_A_COLUMN * len(l1))
    # In columns of unit norm, one threshold tells which lie in the span of others.
    scale = safe_divide(1.0, jnp.sqrt(jnp.diagonal(gram)))
    gram = gram * scale[:, None] * scale[None]
    correlation = correlation * scale
    l1 = l1 * scale

    def pass_knot(s: _State) -> _State:
        segment = _pivot(s.segment, s.knot, l1)
        return _State(segment, _next_knot(segment, l1, positive), s.n_pivots + 1)

    def solution(segment: _Segment, alpha: Array) -> Array:
        active = segment.sign != 0
        coef = jnp.where(active, segment.offset + alpha * segment.rate, 0)
        # A step of iterative refinement removes the error that the pivots have gathered.
        unmet = jnp.where(active, correlation - matmul(gram, coef) - alpha * l1 * segment.sign, 0)
        coef = jnp.where(active, coef - matmul(segment.swept, unmet), 0)
        crossed_zero = (coef * segment.sign < 0) & ((l1 > 0) | positive)
        return jnp.where(crossed_zero, 0, coef) * scale

    def descend_to(before: _State, alpha: Array) -> tuple[_State, tuple[Array, Array]]:
        s = lax.while_loop(
            lambda s: (s.knot.alpha > alpha) & (s.n_pivots < limit), pass_knot, before
        )
        return s, (solution(s.segment, alpha), s.n_pivots - before.n_pivots)

    zero = jnp.zeros_like(l1)
    empty = _Segment(
        swept=gram, diagonal=jnp.diagonal(gram), offset=correlation, rate=zero, sign=zero
    )
    first = _next_knot(empty, l1, positive)
    # A grid of alphas often starts at the first knot, where rounding must not let a column in.
    first = first._replace(alpha=first.alpha * (1 - sweep_operator.noise(l1)))
    return lax.scan(descend_to, _State(empty, first, jnp.int32(0)), alphas)[1]
