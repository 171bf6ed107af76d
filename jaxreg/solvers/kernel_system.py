"""The linear system of kernel ridge: (W K + alpha I) a + w b = W y, with Σa = 0 or b = 0.

Written with W, not with alpha / w, it has a finite derivative at a weight of 0.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.core.info import FitInfo, Status
from jaxreg.core.linalg import (
    add_diagonal,
    cho_solve,
    jittered_cholesky,
    safe_divide,
    weighted_mean,
)
from jaxreg.kernels import Kernel
from jaxreg.kernels.product import tiled_product
from jaxreg.solvers.implicit import Implicit


class Problem(eqx.Module):
    kernel: Kernel
    X: Float[Array, "n d"]
    Y: Float[Array, "n k"]
    w: Float[Array, " n"]
    alpha: Float[Array, ""]
    fit_intercept: bool = eqx.field(static=True)


class Factor(eqx.Module):
    """L Lᵀ = √W K √W + (alpha + jitter) I, with 1 on the diagonal for rows of weight 0."""

    L: Float[Array, "n n"]
    jitter: Float[Array, ""]
    info: FitInfo


Solution = tuple[Float[Array, "n k"], Float[Array, " k"]]


def factor(kernel: Kernel, X: Array, w: Array, alpha: Array) -> Factor:
    """Factor the system, with jitter if it needs some. Not differentiable."""
    root = jnp.sqrt(w)

    def matrix(jitter: Array) -> Array:
        K = kernel.tile(X, X) * root[:, None] * root[None]
        return add_diagonal(K, jnp.where(w > 0, alpha + jitter, 1))

    scale = jnp.sum(w * kernel.diag(X)) / jnp.sum(w > 0).astype(w.dtype)
    L, jitter, ok = jittered_cholesky(matrix, jnp.where(scale > 0, scale, 1))
    info = FitInfo.of(Status.CONVERGED, 1, jnp.zeros_like(jitter)).mark(Status.JITTERED, jitter > 0)
    return Factor(L, jitter, info.mark(Status.NOT_POSITIVE_DEFINITE, ~ok))


def _substitute(f: Factor, p: Problem, rhs: Array, total: Array) -> Solution:
    """Solve for the rows of positive weight, given √W times their targets and the wanted Σa."""
    root = jnp.sqrt(p.w)[:, None]
    if not p.fit_intercept:
        return root * cho_solve(f.L, rhs), total
    a, ones = root * cho_solve(f.L, rhs), root * cho_solve(f.L, root)
    b = (jnp.sum(a, axis=0) - total) / jnp.sum(ones)
    return a - ones * b[None], b


def _solve(p: Problem) -> tuple[Solution, Factor]:
    f = factor(p.kernel, p.X, p.w, p.alpha)
    zero = jnp.zeros_like(p.Y[0])
    level = weighted_mean(p.Y, p.w) if p.fit_intercept else zero
    a, b = _substitute(f, p, jnp.sqrt(p.w)[:, None] * (p.Y - level[None]), zero)
    return (a, b + level), f


def _product(p: Problem, a: Array) -> Array:
    return tiled_product(p.kernel, p.X, p.X, a[:, 0] if a.shape[1] == 1 else a).reshape(a.shape)


def _residual(solution: Solution, f: Factor, p: Problem) -> Solution:
    a, b = solution
    error = _product(p, a) + (b[None] if p.fit_intercept else 0) - p.Y
    return p.w[:, None] * error + (p.alpha + f.jitter) * a, a.sum(0) if p.fit_intercept else b


def _inverse(rhs: Solution, f: Factor, p: Problem) -> Solution:
    rows, total = rhs
    root = jnp.sqrt(p.w)[:, None]
    # Rows of weight 0 have the equation alpha a = rhs, and then act on the others.
    absent = rows * jnp.where(root > 0, 0, safe_divide(1.0, p.alpha + f.jitter))
    rest = rows * safe_divide(1.0, root) - root * _product(p, absent)
    a, b = _substitute(f, p, rest, total - absent.sum(0) if p.fit_intercept else total)
    return a + absent, b


@eqx.filter_jit
def solve(
    kernel: Kernel,
    X: Float[Array, "n d"],
    y: Float[Array, "n *k"],
    w: Float[Array, " n"],
    alpha: Float[Array, ""],
    fit_intercept: bool,
) -> tuple[Float[Array, "n *k"], Float[Array, "*k"], Float[Array, ""], FitInfo]:
    """The dual coefficients, the intercept, the jitter that was added, and the status."""
    problem = Problem(kernel, X, y.reshape(len(y), -1), w, alpha, fit_intercept)
    (a, b), f = Implicit(_solve, _residual, _inverse, symmetric=False)(problem)
    return a.reshape(y.shape), b.reshape(y.shape[1:]), f.jitter, f.info
