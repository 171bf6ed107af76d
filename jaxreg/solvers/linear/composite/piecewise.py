"""The fit for a piecewise-linear loss, which with its penalty is a quadratic plus a sum of hinges.

The pinball loss is one hinge a row, and a loss with a flat part is two. An L1 term is one hinge a
coefficient. So is a bound, if the hinge is steeper than anything that can push against it.

The unknowns θ are standardised, and those that have no hinge of their own are whitened. No
derivative passes through that change of variables, nor needs to.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.core.robust import bulk
from jaxreg.design import as_design, column_moments
from jaxreg.losses import PiecewiseLinear, Quantile
from jaxreg.runtime import program
from jaxreg.runtime.linalg import add_diagonal, eps_of, inner_products, matmul, safe_divide
from jaxreg.solvers.linear.composite import vertex
from jaxreg.solvers.linear.composite.interior_point import Hinges
from jaxreg.solvers.linear.composite.problem import Problem, Result, place_of_target

_STEEPEST = 2
"""The loss's slope in a standardised coefficient is at most 1, so this much L1 holds it at 0."""
_MOST_COPIES = 16
_SOFTEST = 1e3


class _Frame(NamedTuple):
    """coef = start + the first d entries of (whitening θ) * unit. The last is the level's."""

    centre: Float[Array, " d"]
    start: Float[Array, " d"]
    origin: Float[Array, ""]
    spread: Float[Array, ""]
    unit: Float[Array, " d"]
    whitening: Float[Array, "p p"]
    kinks: Float[Array, "k d"]
    """Where each kind of hinge on the coefficients bends."""


class _Group(NamedTuple):
    """Some of the terms of `Hinges`."""

    target: Array
    low: Array
    weight: Array


def _softness(weight: Array, w: Float[Array, " n"], sides: int) -> Array:
    """Barriers of about equal weight, since unequal ones make the steps short.

    But a weight of k gets the barrier of k copies, up to a point. The two then have the same path,
    and so the same fit even where the minimum is not unique.
    """
    copies = jnp.clip(w, 1, _MOST_COPIES)
    barrier = jnp.pad(jnp.tile(copies, sides), (0, len(weight) - sides * len(w)), constant_values=1)
    barrier /= sides * jnp.sum(copies, where=w > 0)
    return jnp.where(weight > 0, jnp.minimum(safe_divide(barrier, weight), _SOFTEST), 1)


def _whitening(A: Float[Array, "n p"], is_free: Bool[Array, " p"]) -> Float[Array, "p p"]:
    """It makes the free columns of A orthonormal, and gives each of the others unit length.

    A coefficient on a kink has a vast curvature, which a Cholesky factor bears only along an axis.
    """
    among_free, _ = vertex.whitening_of(A * is_free[None])
    among_free = among_free[:, jnp.cumsum(is_free) - 1] * (is_free[:, None] & is_free[None])
    length = jnp.linalg.norm(A, axis=0)
    return add_diagonal(among_free, ~is_free / jnp.maximum(length, 1))


@program
def _as_hinges(p: Problem) -> tuple[Hinges, _Frame]:
    assert isinstance(p.loss, PiecewiseLinear)
    form = p.penalty._polyhedral()
    assert form is not None
    X, share = as_design(p.X).to_array(), p.w / jnp.sum(p.w)
    (n, d), dtype = X.shape, p.y.dtype
    zero = jnp.zeros(d, dtype)
    below, above, epsilon = (jnp.asarray(piece, dtype) for piece in p.loss.pieces())
    steepness = lax.stop_gradient(below + above)
    below, above = share * below / steepness, share * above / steepness

    moments = column_moments(*lax.stop_gradient((X, p.w)), centred=p.fit_intercept)
    norm = jnp.sqrt(jnp.where(moments.variance > 0, moments.variance, 1))
    start = lax.stop_gradient(p.penalty.prox(zero, zero))
    X = X - moments.centre[None]
    y = p.y - matmul(X, start)
    origin, spread = place_of_target(*bulk(y, p.w)[:2], p.fit_intercept)
    unit = spread / norm
    y, epsilon = (y - origin) / spread, epsilon / spread

    rows = [jnp.concatenate([X / norm[None], jnp.full((n, 1), p.fit_intercept, dtype)], axis=1)]
    if type(p.loss) is Quantile:
        groups = [_Group(y, -below, below + above)]
    else:
        groups = [_Group(y + epsilon, -below, below), _Group(y - epsilon, 0 * above, above)]

    sides = len(groups)
    identity, kinks = jnp.eye(d, d + 1, dtype=dtype), []
    l2 = zero if form.l2 is None else form.l2 * unit / (norm * steepness)
    q = l2 * start / unit

    def add_hinges(kink: Array, low: Array, weight: Array) -> None:
        is_finite = jnp.isfinite(kink)
        kink = jnp.where(is_finite, kink, 0)
        low, weight = jnp.where(is_finite, low, 0), jnp.where(is_finite, weight, 0)
        rows.append(identity)
        groups.append(_Group((kink - start) / unit, low, weight))
        kinks.append(kink)

    if form.l1 is not None:
        l1 = jnp.minimum(form.l1 / (norm * steepness), _STEEPEST)
        add_hinges(zero, -l1, 2 * l1)
    wall = lax.stop_gradient(2 * (_STEEPEST + jnp.abs(q)))
    if form.lower is not None:
        add_hinges(zero + form.lower, zero, wall)
    if form.upper is not None:
        add_hinges(zero + form.upper, -wall, wall)

    is_free = jnp.append(sum((group.weight for group in groups[sides:]), zero) == 0, True)
    felt = jnp.sqrt(share)[:, None] * rows[0]
    if form.l2 is not None:
        felt = jnp.concatenate([felt, jnp.sqrt(l2)[:, None] * identity])
    whitening = _whitening(lax.stop_gradient(felt), is_free)
    to_coef = whitening[:d]
    terms = _Group(*map(jnp.concatenate, zip(*groups, strict=True)))
    hinges = Hinges(
        matmul(jnp.concatenate(rows), whitening),
        *terms,
        softness=lax.stop_gradient(_softness(terms.weight, p.w, sides)),
        Q=None if form.l2 is None else inner_products(l2[:, None] * to_coef, to_coef),
        q=matmul(q, to_coef),
        tol=p.tol,
        max_iter=p.max_iter,
    )
    spread = jnp.where(jnp.isfinite(jnp.sum(norm)), spread, jnp.nan)  # a variance overflowed
    stacked = jnp.array(kinks, dtype).reshape(-1, d)
    return hinges, _Frame(moments.centre, start, origin, spread, unit, whitening, stacked)


@program
def _result(solution: vertex.Solution, details: vertex.Details, frame: _Frame) -> Result:
    standard = matmul(frame.whitening, solution.theta)
    coef = frame.start + standard[:-1] * frame.unit
    # A coefficient on a kink is put there exactly.
    on_kinks = details.on_kink[len(details.on_kink) - frame.kinks.size :]
    for kink, on_kink in zip(frame.kinks, on_kinks.reshape(frame.kinks.shape), strict=True):
        is_near = jnp.abs(coef - kink) <= eps_of(coef) ** 0.5 * frame.unit
        coef = jnp.where(on_kink & is_near, kink, coef)
    intercept = frame.origin + standard[-1] * frame.spread - matmul(frame.centre, coef)
    return Result(coef, intercept, None, details.info)


def _solve_one(p: Problem) -> Result:
    hinges, frame = _as_hinges(p)
    return _result(*vertex.solve(hinges), frame)


@program
def _solve_each(p: Problem) -> Result:
    each = jax.vmap(lambda y: _solve_one(dataclasses.replace(p, y=y)), -1, -1)(p.y)
    return each._replace(info=jax.tree.map(jnp.max, each.info))


def solve(problem: Problem) -> Result:
    """The exact minimum. The penalty must be polyhedral, and so does not couple the targets."""
    return _solve_one(problem) if problem.y.ndim == 1 else _solve_each(problem)
