"""The Hessian of a smooth loss in the coefficients, with the intercept and the scale eliminated.

For one target, let A be the centred columns and h each row's weighted second derivative. A change
of the intercept moves the predictions along 1, and to second order a change of the concomitant
scale acts as a move along r. Let U be a basis of those directions that is orthonormal under h.
Minimising over both leaves the Schur complement

    H = Aᵀ diag(h) A - B Bᵀ,   where B = Aᵀ diag(h) U.

B is `coupling`. `lift` holds how far each column of U moves the intercept.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxreg.design import as_design, gram, weighted_variance
from jaxreg.losses import Squared
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import (
    add_diagonal,
    inner_products,
    matmul,
    per_row,
    safe_divide,
    safe_sqrt,
)
from jaxreg.solvers.linear.composite.problem import (
    Centred,
    Coef,
    Misfit,
    PerTarget,
    Rows,
    each_target,
)

T = TypeVar("T")


def _jitter(m: int, dtype: DTypeLike) -> float:
    """About the norm of the rounding in a Gram matrix of m columns of unit length."""
    return float(jnp.finfo(dtype).eps) * math.sqrt(m)


def float32_resolves(move: Coef, times: Callable[[Coef], Coef], diagonal: Array) -> Bool[Array, ""]:
    """Whether the curvature along a move stands well above the rounding of a float32 matrix."""
    rounding = _jitter(len(move), jnp.float32) * jnp.sum(per_row(diagonal, move) * move**2)
    return jnp.sum(move * times(move)) >= 100 * rounding


class Curvature(NamedTuple):
    """Each field has a last axis of targets, unless they all have the same Hessian."""

    h: Float[Array, "n *targets"]
    coupling: Float[Array, "m q *targets"]
    lift: Float[Array, "q *targets"]
    matrix: Float[Array, "m m *targets"] | None = None
    """H, if it is stored."""

    def _each(self, function: Callable[..., T], *arrays: Array) -> T:
        """`function(curvature, *arrays)` for each target."""
        if self.h.ndim == 1:
            return each_target(lambda *own: function(self, *own), *arrays)
        return jax.vmap(function, -1, -1)(self, *arrays)

    def stored(self, A: Centred, variance: Float[Array, " m"], roughly: Array) -> "Curvature":
        """With H as a matrix, which has enough jitter to be positive definite.

        It only proposes a move, and the next round starts from the exact gradient. So float32 is
        enough for most tables, and `roughly` allows it. That takes a third of the time on a CPU.
        """
        design, m = as_design(A.X), len(variance)
        is_large = design.is_copyable and design.resident >= profile().linear.large_glm_entries

        def jittered(G: Array) -> Array:
            return add_diagonal(G, _jitter(m, G.dtype) * jnp.diagonal(G))

        def exact(h: Array) -> Array:
            return jittered(gram(A.X, h, A.centre))

        def rough(h: Array) -> Array:
            norm, total = jnp.sqrt(variance), jnp.sum(h)  # divided out, so that nothing overflows
            unit = (design.to_array() - A.centre[None]) * safe_divide(1.0, norm)[None]
            unit = (unit * safe_sqrt(safe_divide(h, total))[:, None]).astype(jnp.float32)
            cosines = jittered(inner_products(unit, unit)).astype(h.dtype)
            return total * cosines * norm[:, None] * norm[None]

        def one(h: Array, coupling: Array) -> Array:
            has_choice = is_large and h.dtype == jnp.float64
            G = lax.cond(roughly, rough, exact, h) if has_choice else exact(h)
            return G - matmul(coupling, coupling.T)

        return self._replace(matrix=each_target(one, self.h, self.coupling))

    def times(self, A: Centred, v: Coef) -> Coef:
        """H v."""

        def product(own: Curvature, v: Array) -> Array:
            if own.matrix is not None:
                return matmul(own.matrix, v)
            whole = A.transposed_times(own.h * A.times(v))
            return whole - matmul(own.coupling, matmul(v, own.coupling))

        return self._each(product, v)

    def diagonal(self, A: Centred) -> Float[Array, " m"]:
        """The diagonal of Aᵀ diag(h) A, at its largest over the targets."""
        if self.matrix is None:
            whole = each_target(lambda h: jnp.sum(h) * weighted_variance(A.X, h, A.centre), self.h)
        else:
            own = jnp.arange(len(A.centre))
            whole = self.matrix[own, own] + jnp.sum(self.coupling**2, axis=1)
        return jnp.nan_to_num(jnp.max(whole.reshape(len(A.centre), -1), axis=1))

    def reduced(self, gradient: Coef, level_gradient: PerTarget) -> Coef:
        """The gradient in the coefficients once the intercept has taken its Newton step."""

        def one(own: Curvature, gradient: Array, level_gradient: Array) -> Array:
            return gradient - matmul(own.coupling, own.lift) * level_gradient

        return self._each(one, gradient, level_gradient)

    def level_move(self, move: Coef, level_gradient: PerTarget) -> PerTarget:
        """The intercept's Newton step, given the coefficients' own."""

        def one(own: Curvature, move: Array, level_gradient: Array) -> Array:
            return -jnp.sum(own.lift * (own.lift * level_gradient + matmul(move, own.coupling)))

        return self._each(one, move, level_gradient)


def curvature_at(
    A: Centred, misfit: Misfit, residual: Rows, damping: Array | float, fit_intercept: bool
) -> Curvature:
    """The curvature in the columns of A. At a `damping` of 1, it ignores that the scale moves."""

    def one(h: Array, residual: Array, scale_is_free: Array) -> Curvature:
        along_level = safe_divide(float(fit_intercept), jnp.sqrt(jnp.sum(h)))
        basis, lift = [jnp.full_like(h, along_level)], [along_level]
        if misfit.least_scale is not None:
            mean = along_level**2 * jnp.sum(h * residual)
            centred = jnp.where(h > 0, residual - mean, 0)
            length = jnp.sqrt(jnp.sum(h * centred * centred))
            unit = safe_divide(scale_is_free * jnp.sqrt(1 - damping), length)
            basis, lift = [*basis, unit * centred], [*lift, -unit * mean]
        coupling = jnp.stack([A.transposed_times(h * u) for u in basis], axis=1)
        return Curvature(h, coupling, jnp.stack(lift))

    if type(misfit.loss) is Squared:
        return one(misfit.share, misfit.share, jnp.bool_(False))
    scale = misfit.scale(residual)
    is_free = scale > (scale if misfit.least_scale is None else misfit.least_scale)
    h = misfit.weighted(misfit.curvature(residual, scale, damping))
    return each_target(one, h, residual, is_free)
