"""The Hessian of a smooth loss in the coefficients, with the intercept and the scale eliminated.

For one target, let A be the centred columns and h each row's weighted second derivative. A change
of the intercept moves the predictions along 1, and to second order a change of the concomitant
scale acts as a move along r. Let U be a basis of those directions that is orthonormal under h.
Minimising over both leaves the Schur complement

    H = Aᵀ diag(h) A - B Bᵀ,   where B = Aᵀ diag(h) U.

B is `coupling`. `lift` holds how far each column of U moves the intercept.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.design import Matrix, centred_product, centred_sums, gram, weighted_variance
from jaxreg.losses import Squared
from jaxreg.runtime.linalg import matmul, safe_divide
from jaxreg.solvers.linear.composite.problem import Coef, Misfit, PerTarget, Rows, each_target

T = TypeVar("T")


class Curvature(NamedTuple):
    """Each field has a last axis of targets, unless they all have the same Hessian."""

    h: Float[Array, "n *targets"]
    coupling: Float[Array, "m q *targets"]
    lift: Float[Array, "q *targets"]
    matrix: Float[Array, "m m *targets"] | None
    """H, if it is stored."""

    def _each(self, function: Callable[..., T], *arrays: Array) -> T:
        """`function(curvature, *arrays)` for each target."""
        if self.h.ndim == 1:
            return each_target(lambda *own: function(self, *own), *arrays)
        return jax.vmap(function, -1, -1)(self, *arrays)

    def times(self, X: Matrix, centre: Array, v: Coef) -> Coef:
        """H v."""

        def product(own: Curvature, v: Array) -> Array:
            if own.matrix is not None:
                return matmul(own.matrix, v)
            whole = centred_sums(X, centre, own.h * centred_product(X, centre, v))
            return whole - matmul(own.coupling, matmul(v, own.coupling))

        return self._each(product, v)

    def diagonal(self, X: Matrix, centre: Array) -> Float[Array, " m"]:
        """The diagonal of Aᵀ diag(h) A, at its largest over the targets."""
        if self.matrix is None:
            whole = each_target(lambda h: jnp.sum(h) * weighted_variance(X, h, centre), self.h)
        else:
            own = jnp.arange(len(centre))
            whole = self.matrix[own, own] + jnp.sum(self.coupling**2, axis=1)
        return jnp.nan_to_num(jnp.max(whole.reshape(len(centre), -1), axis=1))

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
    X: Matrix,
    centre: Array,
    misfit: Misfit,
    residual: Rows,
    *,
    damping: Array | float,
    fit_intercept: bool,
    stored: bool,
) -> Curvature:
    """The curvature in the columns of X. At a `damping` of 1, it ignores that the scale moves."""

    def one(h: Array, residual: Array, scale_is_free: Array) -> Curvature:
        along_level = safe_divide(float(fit_intercept), jnp.sqrt(jnp.sum(h)))
        basis, lift = [jnp.full_like(h, along_level)], [along_level]
        if misfit.least_scale is not None:
            mean = along_level**2 * jnp.sum(h * residual)
            centred = jnp.where(h > 0, residual - mean, 0)
            length = jnp.sqrt(jnp.sum(h * centred * centred))
            unit = safe_divide(scale_is_free * jnp.sqrt(1 - damping), length)
            basis, lift = [*basis, unit * centred], [*lift, -unit * mean]
        coupling = jnp.stack([centred_sums(X, centre, h * u) for u in basis], axis=1)
        matrix = gram(X, h, centre) - matmul(coupling, coupling.T) if stored else None
        return Curvature(h, coupling, jnp.stack(lift), matrix)

    if type(misfit.loss) is Squared:
        return one(misfit.share, misfit.share, jnp.bool_(False))
    scale = misfit.scale(residual)
    is_free = scale > (scale if misfit.least_scale is None else misfit.least_scale)
    h = misfit.weighted(misfit.curvature(residual, scale, damping))
    return each_target(one, h, residual, is_free)
