"""Leaving each row out by one Newton step from the full fit, on the active coefficients.

Let H be the Hessian of the objective, and let row i have the features φ, and the weighted loss
derivatives g and c. Without the row, the gradient at the fit is -g φ and the Hessian is H - c φ φᵀ.
By Sherman and Morrison's formula, the Newton step then moves the row's own eta by

    g q / (1 - c q),   where q = φᵀ H⁻¹ φ.

c q is the row's leverage, and 1 - c q its `room`. The step is exact if the objective is quadratic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.design import sum_over_tiles, weighted_mean
from jaxreg.design.tiles import map_tiles, tiles_of
from jaxreg.runtime import is_eager, memory, program, triangular
from jaxreg.runtime.cholesky import jittered_cholesky, solve_lower
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, safe_divide, safe_sqrt
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.held_out import corrections
from jaxreg.solvers.held_out.problem import HeldOut, Inverse, Problem
from jaxreg.solvers.sampling import thin

_CENTRING_ROWS = 1024
"""The intercept takes up any error in the centre, so a sample of the rows is enough to find it."""
_LEAST_TILE_ROWS = 1024


class Factor(NamedTuple):
    inverse: Float[Array, "m m"]
    """L⁻¹, where L Lᵀ is the matrix plus `jitter` I."""
    jitter: Float[Array, ""]


def inverse_factor(A: Float[Array, "m m"], scale: Float[Array, ""]) -> Factor:
    """With the least jitter that A needs, if its diagonal is about `scale`. Differentiable."""
    fixed, scale = held((A, scale))
    L, jitter, sound = jittered_cholesky(lambda jitter: add_diagonal(fixed, jitter), scale)
    inverse = triangular.inverse_factor(_as_factor_of(L, A))
    return Factor(inverse * jnp.where(sound, 1, jnp.nan), jitter)


@jax.custom_jvp
def _as_factor_of(L: Array, A: Array) -> Array:
    """L, with the derivative in A of a Cholesky factor."""
    return L


@_as_factor_of.defjvp
def _as_factor_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    L = _as_factor_of(*primals)
    inner = solve_lower(L, solve_lower(L, tangents[1]).T)
    return L, matmul(L, jnp.tril(inner) - jnp.diag(jnp.diagonal(inner) / 2))


def _hessian(p: Problem, centre: Array, root: Array | None) -> Float[Array, "k+1 k+1"]:
    """H, or with a lower triangular `root`, root H rootᵀ."""

    def products(curvature: Array, X: Array) -> triangular.Strips:
        rows = p.design(X, centre)
        rows = rows if root is None else triangular.times_transposed(rows, root)
        return triangular.product_strips(rows * curvature[:, None], rows)

    size = len(centre) + 1
    of_rows = sum_over_tiles(products, p.derivatives.curvature, p.X, width=size)
    if root is None:
        return triangular.symmetric(of_rows) + p.stiffness_times(jnp.eye(size, dtype=centre.dtype))
    return triangular.symmetric(of_rows) + matmul(root, p.stiffness_times(root.T))


def _root(p: Problem, centre: Array, twice: bool) -> tuple[Array, Array, Array]:
    """The root of H⁻¹, its jitter, and the factor by which H's conditioning magnifies rounding.

    Forming H squares the features' condition number. To do it `twice` is to whiten the features
    roughly first, which keeps the digits that a QR factorisation would.
    """
    H = _hessian(p, centre, None)
    scale = held(safe_divide(1.0, safe_sqrt(jnp.diagonal(H))))
    H = add_diagonal(H * scale[:, None] * scale[None], scale == 0)
    eps, one = eps_of(H), jnp.ones((), H.dtype)
    if not twice:
        inverse, jitter = inverse_factor(H, one)
        return inverse * scale[None], jitter, jnp.max(jnp.sum(inverse**2, axis=0))
    rough = inverse_factor(add_diagonal(held(H), eps**0.5), one).inverse
    # This ridge is lost in rounding, except along the directions that the features do not span.
    ridge = jnp.where(scale == 0, 1, 64 * eps**1.5)
    whitened = _hessian(p, centre, rough * scale[None]) + matmul(rough * ridge[None], rough.T)
    inverse, jitter = inverse_factor(whitened, one)
    return matmul(inverse, rough * scale[None]), jitter, one


def _moves(p: Problem, centre: Array, root: Array) -> tuple[Array, Array]:
    """`Inverse.polish` and `Inverse.drift`."""

    def pull(w: Array, X: Array, slope: Array) -> Array:
        return matmul(jnp.where(w[:, None] > 0, slope, 0).T, p.design(X, centre)).T

    def solve(gradient: Array) -> Array:
        return matmul(root.T, matmul(root, gradient))

    slope = p.derivatives.slope.reshape(len(p.w), -1)
    of_loss = sum_over_tiles(pull, p.w, p.X, slope, width=len(root))
    of_penalty = p.stiffness_times(jnp.pad(p.coef.reshape(len(centre), -1), ((1, 0), (0, 0))))
    zero = jnp.zeros_like(of_loss)
    # At the optimum, the penalty's gradient is minus that of the loss.
    return (
        -solve(of_loss + of_penalty) if p.quadratic else zero,
        -solve(of_loss) / jnp.sum(p.w) if p.averaged else zero,
    )


class _Step(NamedTuple):
    result: HeldOut
    inverse: Inverse
    accurate: Bool[Array, ""]
    """Whether each room has half of its digits."""
    needs: corrections.Needs


@program
def _step(p: Problem, twice: bool) -> _Step:
    n = len(p.w)
    w, sample = thin(_CENTRING_ROWS, p.w, p.X)
    centre = held(weighted_mean(p.features(sample), w)) * p.fit_intercept
    root, jitter, inflation = _root(p, centre, twice)
    inverse = Inverse(centre, root, jitter, *_moves(p, centre, root))

    def by_row(X: Array, w: Array) -> tuple[Array, Array]:
        rows = p.design(X, centre)
        shift = matmul(rows, inverse.polish) + w[:, None] * matmul(rows, inverse.drift)
        return jnp.sum(triangular.times_transposed(rows, root) ** 2, axis=1), shift

    rows = max(memory.tile_entries() // len(root), _LEAST_TILE_ROWS)
    if n <= rows:
        q, shift = by_row(p.X, p.w)
    else:
        q, shift = map_tiles(by_row, lambda *at: tiles_of((p.X, p.w), *at), n=n, rows=rows)

    present = p.w > 0
    slope, curvature = p.derivatives
    q = jnp.where(present, q, 0)
    room = 1 - curvature * q
    doubtful = present & inverse.is_lost(room)
    move = (slope.reshape(n, -1) * q[:, None] + shift) / jnp.where(doubtful, 1, room)[:, None]
    result = HeldOut(p.eta + jnp.where(present[:, None], move, 0).reshape(p.eta.shape), doubtful)
    accurate = (jitter == 0) & (eps_of(q) ** 0.5 * inflation < jnp.min(room))
    return _Step(result, inverse, accurate, corrections.needs(p, result, room))


def require_memory(w: Float[Array, " n"], k: int) -> None:
    """Refuse the steps of these rows on k coefficients, if they are beyond the budget."""
    needed = (8 * k * k + 4 * k * min(len(w), _LEAST_TILE_ROWS)) * w.dtype.itemsize
    work = f"Leave-one-out with {k:,} coefficients"
    memory.require(needed, work, "Use folds, such as cv=5.", w.dtype)


def solve(p: Problem, ill_conditioned: bool = False) -> HeldOut:
    """Each row's eta after its own step. Features known to be `ill_conditioned` skip a trial."""
    require_memory(p.w, len(p.active))
    # Along a direction that the features do not span, rounding would carry a coefficient to its
    # limit. Jitter prevents that, so a problem with limits keeps it.
    may_refine = p.limits is None
    twice = may_refine and (ill_conditioned or not is_eager())
    step = _step(p, twice)
    if may_refine and not twice and not np.asarray(step.accurate):
        step = _step(p, twice=True)
    return corrections.applied(p, step.inverse, step.result, step.needs)
