"""Conditioning a Gaussian process on data, by a Cholesky factorisation.

This is Algorithm 2.1 of Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, as
scikit-learn's `GaussianProcessRegressor` sets it out, with a weight for each row.

    K + σ²I        A = √W K √W + diag(noise), from `covariance`
    L              L, where L Lᵀ = A
    alpha          coef = √W A⁻¹ √W y
    log p(y | X)   log_evidence
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxreg.core.info import FitInfo, Status
from jaxreg.kernels import Kernel
from jaxreg.runtime import is_eager, program
from jaxreg.runtime.cholesky import cho_solve
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, per_row, safe_sqrt
from jaxreg.runtime.rehearsal import usually
from jaxreg.runtime.tracing import select
from jaxreg.runtime.triangular import cho_inverse
from jaxreg.solvers.derivatives import entering, held
from jaxreg.solvers.kernel import absent_rows, bordering, factoring
from jaxreg.solvers.kernel.absent_rows import Rows
from jaxreg.solvers.kernel.bordering import Leading
from jaxreg.solvers.kernel.factoring import Factor, Regularised

_Three = tuple[Array, Array, Array]


def covariance(kernel: Kernel, X: Array, w: Array, noise: Array) -> Float[Array, "n n"]:
    """The matrix A, with 1 on the diagonal for rows of weight 0."""
    root = safe_sqrt(w)
    return add_diagonal(kernel.tile(X, X) * root[:, None] * root[None], jnp.where(w > 0, noise, 1))


@jax.custom_jvp
def _with_factor(A: Array, b: Array, L: Array) -> _Three:
    """L, A⁻¹b and ln|A|, differentiable in A and b. `L` is A's factor, found beforehand.

    Each has its own rule, so that a derivative of the mean alone costs n² and not n³.
    """
    return L, cho_solve(L, b), 2 * jnp.sum(jnp.log(jnp.diagonal(L)))


@_with_factor.defjvp
def _with_factor_jvp(primals: _Three, tangents: _Three) -> tuple[_Three, _Three]:
    L, x, log_det = _with_factor(*primals)
    dA, db, _ = tangents
    inner = solve_triangular(L, solve_triangular(L, dA, lower=True).T, lower=True)
    dL = matmul(L, jnp.tril(inner) - jnp.diag(jnp.diagonal(inner)) / 2)
    dx = cho_solve(L, db - matmul(dA, x))
    return (L, x, log_det), (dL, dx, jnp.sum(cho_inverse(L) * dA))


class Posterior(NamedTuple):
    L: Float[Array, "n n"]
    coef: Float[Array, "n *targets"]
    log_evidence: Float[Array, ""]
    """The sum over the targets."""


def condition(A: Array, L: Array, *, y: Array, w: Array, noise: Array) -> Posterior:
    """The posterior, given A's factor. All of it is differentiable in A, its copy of L too."""
    root = per_row(safe_sqrt(w), y)
    L, x, log_det = _with_factor(A, root * y, L)
    # A row of weight k stands for k copies, and the differences between those are pure noise.
    copies = jnp.where(w > 0, (w - 1) * jnp.log(jnp.where(noise > 0, noise, 1)), 0)
    volume = jnp.sum(copies + w * math.log(2 * math.pi)) + log_det
    return Posterior(L, root * x, -(jnp.sum(root * y * x) + y[0].size * volume) / 2)


class Conditioned(NamedTuple):
    posterior: Posterior
    jitter: Float[Array, ""]
    info: FitInfo


def solve(
    A: Regularised, y: Float[Array, "n *targets"], leading: Leading | None = None
) -> Conditioned:
    """Condition on the rows, with the least jitter that gives a sound factor.

    `leading` is the factor of the first rows, if that is known.
    """
    if is_eager():  # few fits need the floor, so few need compile it
        plain = _solve(A, y, leading, floored=False)
        if int(usually(plain.info.status, Status.CONVERGED)) != Status.JITTERED:
            return plain
    return _solve(A, y, leading, floored=True)


@program
def _solve(A: Regularised, y: Array, leading: Leading | None, floored: bool) -> Conditioned:
    def posterior_by(factor: Factor) -> Posterior:
        noise = A.alpha + factor.jitter
        matrix = covariance(A.kernel, A.X, A.w, noise)
        L, coef, evidence = condition(matrix, factor.L, y=y, w=A.w, noise=noise)
        rows = Rows(kernel=A.kernel, X=A.X, w=A.w, noise=noise, L=L)
        return Posterior(
            L,
            entering(coef, rows, y, coef, effect=absent_rows.on_coef),
            entering(evidence, rows, y, coef, effect=absent_rows.on_evidence),
        )

    fixed = held(A)
    coarse = bordering.factor(fixed, leading)
    if not floored:
        info = coarse.info.mark(Status.JITTERED, factoring.wants_floor(fixed, coarse))
        return Conditioned(posterior_by(coarse), coarse.jitter, info)
    fine = factoring.with_floor(fixed, coarse)
    for_mean = select(_bias_dominates(fixed, held(y), coarse, fine), fine, coarse)
    posterior = posterior_by(fine)._replace(coef=posterior_by(for_mean).coef)
    return Conditioned(posterior, fine.jitter, fine.info)


def _bias_dominates(A: Regularised, y: Array, coarse: Factor, fine: Factor) -> Bool[Array, ""]:
    """Whether the coarse jitter moves the mean by far more than the fine one rounds it.

    Targets that the kernel cannot follow, as at equal rows, make coefficients of 1 / jitter.
    """
    root = per_row(jnp.sqrt(A.w), y)

    def residual(factor: Factor, x: Array) -> Array:
        return jnp.reshape(A.alpha + factor.jitter, (-1, *root.shape[1:])) * x

    x_coarse = cho_solve(coarse.L, root * y)
    x_fine = cho_solve(fine.L, root * y)
    rounding = eps_of(y) * jnp.max(A.kernel_diagonal()) * jnp.linalg.norm(x_fine)
    bias = jnp.max(jnp.abs(residual(coarse, x_coarse) - residual(fine, x_fine)))
    return (fine.jitter == 0) | ((fine.jitter < coarse.jitter) & (bias > 10 * rounding))
