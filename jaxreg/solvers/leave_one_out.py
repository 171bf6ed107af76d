"""Exact leave-one-out errors of ridge regression, for every alpha from one decomposition."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.core.linalg import eps_of, matmul, safe_divide, weighted_mean


@eqx.filter_jit
def ridge_errors(
    X: Float[Array, "n d"],
    Y: Float[Array, "n k"],
    w: Float[Array, " n"],
    alphas: Float[Array, " a"],
    fit_intercept: bool,
) -> Float[Array, "a n k"]:
    """sqrt(w) times each row's error when that row, with all its weight, is left out."""
    X, Y, w, alphas = lax.stop_gradient((X, Y, w, alphas))
    if fit_intercept:
        X, Y = X - weighted_mean(X, w)[None], Y - weighted_mean(Y, w)[None]
    A, B = jnp.sqrt(w)[:, None] * X, jnp.sqrt(w)[:, None] * Y
    U, s, _ = jnp.linalg.svd(jnp.nan_to_num(A, posinf=0, neginf=0), full_matrices=False)
    if fit_intercept:
        # The constant direction is the intercept's. Wide data bring it in with s = 0.
        constant = jnp.sqrt(w / jnp.sum(w))
        U = U - constant[:, None] * matmul(constant, U)[None]
    projection = matmul(U.T, B)

    # What no alpha can fit. Where that is only rounding, it would swamp a small alpha.
    room = 1 - jnp.sum(U * U, axis=1) - (w / jnp.sum(w) if fit_intercept else 0)
    real = room > 32 * eps_of(A)
    room, rest = room * real, (B - matmul(U, projection)) * real[:, None]

    def errors(alpha: Array) -> Array:
        shrink = alpha / (s * s + alpha)
        residual = rest + matmul(U, shrink[:, None] * projection)
        return safe_divide(residual, (room + jnp.sum(U * U * shrink[None], axis=1))[:, None])

    return lax.map(errors, alphas)
