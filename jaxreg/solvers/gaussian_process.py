"""Conditioning a Gaussian process on data: A = √W K √W + diag(noise) = L Lᵀ, and what follows."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxreg.core.info import FitInfo
from jaxreg.core.linalg import add_diagonal, cho_solve, matmul, safe_divide, safe_sqrt
from jaxreg.kernels import Kernel
from jaxreg.kernels.product import tiled_product
from jaxreg.solvers import kernel_system


def system(kernel: Kernel, X: Array, w: Array, noise: Array) -> Float[Array, "n n"]:
    """The matrix A, with 1 on the diagonal for rows of weight 0."""
    root = safe_sqrt(w)
    return add_diagonal(kernel.tile(X, X) * root[:, None] * root[None], jnp.where(w > 0, noise, 1))


def inverse_factor(L: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return solve_triangular(L, jnp.eye(len(L), dtype=L.dtype), lower=True)


@jax.custom_jvp
def _with_factor(A: Array, b: Array, L: Array) -> tuple[Array, Array, Array]:
    """L, A⁻¹b and ln|A|, differentiable in A and b. `L` is A's factor, found beforehand.

    Each has its own rule, so that a derivative of the mean alone costs n² and not n³.
    """
    return L, cho_solve(L, b), 2 * jnp.sum(jnp.log(jnp.diagonal(L)))


@_with_factor.defjvp
def _with_factor_jvp(primals: Any, tangents: Any) -> Any:
    (L, x, log_det), (dA, db, _) = _with_factor(*primals), tangents
    inverse = inverse_factor(L).T
    inner = solve_triangular(L, solve_triangular(L, dA, lower=True).T, lower=True)
    dL = matmul(L, jnp.tril(inner) - jnp.diag(jnp.diagonal(inner)) / 2)
    dx = cho_solve(L, db - jnp.sum(dA * x[None], axis=1))
    return (L, x, log_det), (dL, dx, jnp.sum(matmul(inverse, inverse.T) * dA))


def condition(A: Array, L: Array, y: Array, w: Array, noise: Array) -> tuple[Array, Array, Array]:
    """A differentiable copy of L, the dual coefficients, and the log evidence."""
    root = safe_sqrt(w)
    L, x, log_det = _with_factor(A, root * y, L)
    # A row of weight k stands for k copies, and the differences between those are pure noise.
    copies = jnp.where(w > 0, (w - 1) * jnp.log(jnp.where(noise > 0, noise, 1)), 0)
    terms = jnp.sum(root * y * x + copies + w * jnp.log(2 * jnp.pi).astype(w.dtype)) + log_det
    return L, root * x, -terms / 2


@eqx.filter_jit
def solve(
    kernel: Kernel, X: Array, y: Array, w: Array, noise: Array
) -> tuple[Array, Array, Array, Array, FitInfo]:
    """L, the dual coefficients, the log evidence, the jitter that was added, and the status."""
    f = kernel_system.factor(*held((kernel, X, w, noise)))
    noise = noise + f.jitter
    return *condition(system(kernel, X, w, noise), f.L, y, w, noise), f.jitter, f.info


def held(tree: Any) -> Any:
    """`tree` with no derivative."""
    return jax.tree.map(lambda a: lax.stop_gradient(a) if eqx.is_array(a) else a, tree)


def _remainder(total: Float[Array, " m"], terms: Float[Array, "n m"]) -> Float[Array, " m"]:
    """total - Σ terms. The terms' leading bits lie on one grid, so they add up exactly."""
    size = lax.stop_gradient(jnp.sum(jnp.abs(terms), axis=0) + jnp.abs(total))
    grid = jnp.ldexp(jnp.ones_like(size), jnp.frexp(size)[1] - 20)[None]
    leading = lax.stop_gradient(jnp.round(terms / grid) * grid)
    return (total - jnp.sum(leading, axis=0)) - jnp.sum(terms - leading, axis=0)


def variance(
    kernel: Kernel, X: Array, w: Array, noise: Array, L: Array, query: Float[Array, "m d"]
) -> Float[Array, " m"]:
    """The posterior variance of f at each query."""
    root, prior = safe_sqrt(w)[:, None], kernel.diag(query)
    k = kernel.tile(query, X).T
    v = solve_triangular(L, root * k, lower=True)
    if L.dtype == jnp.float64:
        return jnp.maximum(prior - jnp.sum(v * v, axis=0), 0)
    # In float32 that difference is mostly rounding wherever data are dense. The variance is also
    # the error of the predictor λᵀy: the noise it lets through, plus what it misses of f. The first
    # cannot cancel, rounding averages out of the second, and an error in λ counts only squared.
    scaled = solve_triangular(L, v, lower=True, trans=1)
    lam = root * scaled
    passed = jnp.sum(jnp.reshape(noise, (-1, 1)) * scaled**2, axis=0)
    missed = _remainder(prior, lam * k)
    missed -= jnp.sum(lam * (k - tiled_product(kernel, X, X, lam)), axis=0)
    return passed + jnp.maximum(missed, 0)


@jax.custom_jvp
def symmetric_root(C: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """The square root of a covariance that may be singular, or indefinite by rounding."""
    values, U = jnp.linalg.eigh(C)
    return matmul(U * safe_sqrt(values)[None], U.T)


@symmetric_root.defjvp
def _symmetric_root_jvp(primals: Any, tangents: Any) -> Any:
    # Unlike the derivative of `eigh`, this one is finite where eigenvalues tie.
    values, U = jnp.linalg.eigh(*primals)
    root = safe_sqrt(values)
    change = matmul(matmul(U.T, tangents[0]), U) * safe_divide(1.0, root[:, None] + root[None])
    return matmul(U * root[None], U.T), matmul(matmul(U, change), U.T)
