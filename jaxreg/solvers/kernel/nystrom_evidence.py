"""The variational lower bound on a Gaussian process's log evidence, from inducing points.

It is the bound of Titsias (2009), as GPflow's "Derivation of SGPR equations" states it:

    log p(y) ≥ log N(y | 0, Q + σ²I) - tr(K - Q) / (2σ²),    where Q = K_nm K_mm⁻¹ K_mn.

The inducing points are the centres, σ² is alpha, and Q = ΦΦᵀ for the features Φ of
`nystrom_features`, before they are centred. Let G = ΦᵀWΦ, and let a row of weight k count as k
rows. Then -2 times the bound is the sum of

    misfit     the least value of `nystrom`'s objective, over σ²,
    volume     Σw log(2πσ²) + log|I + G / σ²|,
    trace      (Σ w k(x, x) - tr G) / σ².

With an intercept, y is taken less the constant that makes the bound greatest. Every sum over the
rows runs a tile at a time, and so does its derivative.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.design.products import weighted_mean
from jaxreg.design.rows import sum_over_tiles
from jaxreg.runtime import program
from jaxreg.runtime.cholesky import solve_lower
from jaxreg.runtime.linalg import matmul
from jaxreg.solvers.kernel.nystrom_features import Features, Problem


@program
def bound(
    p: Problem, f: Features, ridge: Float[Array, "m m"], coef: Float[Array, "m k"]
) -> Float[Array, ""]:
    """The bound, summed over the targets, from smooth and exact features.

    `ridge` is the factor of their Gram matrix plus alpha I, and `coef` is about the solution.
    """
    count = jnp.sum(p.w)
    # G is the centred features' Gram matrix plus mean meanᵀ, which gives one more pivot.
    mean = jnp.sqrt(count) * solve_lower(f.L, f.mean)
    pivots = jnp.where(p.used, jnp.diagonal(ridge) ** 2 / p.alpha, 1)
    log_det = jnp.sum(jnp.log(pivots)) + jnp.log1p(jnp.sum(solve_lower(ridge, mean) ** 2))
    volume = count * jnp.log(2 * math.pi * p.alpha) + log_det

    def prior_variance(w: Array, X: Array) -> Array:
        return jnp.sum(w * p.kernel.diag(X))

    prior = sum_over_tiles(prior_variance, p.w, p.X, width=p.X.shape[1])
    trace = jnp.maximum(prior - jnp.trace(f.gram) - jnp.sum(mean**2), 0) / p.alpha
    misfit = _least_objective(p, f, ridge, lax.stop_gradient(coef)) / p.alpha
    return -(misfit + p.Y.shape[1] * (volume + trace)) / 2


def _least_objective(p: Problem, f: Features, ridge: Array, coef: Array) -> Float[Array, ""]:
    """The objective at `coef`, less what a Newton step from there would gain.

    The objective is quadratic, so that is its least value whatever `coef` is, and derivatives need
    no solve. With `coef` near the solution, nothing cancels.
    """
    level = weighted_mean(p.Y, p.w) if p.fit_intercept else jnp.zeros_like(p.Y[0])

    def errors(w: Array, K: Array, Y: Array) -> tuple[Array, Array]:
        error = matmul(K, coef) - (Y - level[None])
        weighted = w[:, None] * error
        return jnp.sum(weighted * error), matmul(weighted.T, K)

    squares, correlation = p.total(errors, f.mean, p.Y)
    V = matmul(f.L.T, coef)
    half_gradient = solve_lower(f.L, correlation.T) + p.alpha * V
    return squares + p.alpha * jnp.sum(V**2) - jnp.sum(solve_lower(ridge, half_gradient) ** 2)
