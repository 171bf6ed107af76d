"""The Cholesky factor of A = √W K √W + alpha I, with jitter added to alpha where rounding needs it.

There are two kinds of jitter. The coarse one, from `factor`, starts at √eps of the diagonal, and
keeps the coefficients accurate. The fine one, from `with_floor`, raises alpha only to a floor of
about 100 eps of the diagonal, and keeps a Gaussian process's variances accurate.

Nothing here is differentiable.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.kernels import Kernel
from jaxreg.runtime.cholesky import SOUND_PIVOT, cholesky_of, solve_lower, with_least_jitter
from jaxreg.runtime.linalg import eps_of
from jaxreg.runtime.tracing import select


class Regularised(eqx.Module):
    """The matrix A, with 1 on the diagonal for rows of weight 0. Each row may have its alpha."""

    kernel: Kernel
    X: Float[Array, "n d"]
    w: Float[Array, " n"]
    alpha: Float[Array, "*n"]

    def kernel_diagonal(self) -> Float[Array, " n"]:
        """The diagonal of √W K √W."""
        return self.w * self.kernel.diag(self.X)

    def scale(self) -> Float[Array, ""]:
        """The mean of that diagonal over the rows of positive weight, or 1 in place of 0."""
        mean = jnp.sum(self.kernel_diagonal()) / jnp.sum(self.w > 0).astype(self.w.dtype)
        return jnp.where(mean > 0, mean, 1)

    def least_alpha(self) -> Float[Array, ""]:
        return jnp.min(jnp.where(self.w > 0, self.alpha, jnp.inf))

    def entries(self, rows: Int[Array, " a"], columns: Int[Array, " b"]) -> Float[Array, "a b"]:
        """A block of √W K √W."""
        root = jnp.sqrt(self.w)
        K = self.kernel.tile(self.X[rows], self.X[columns])
        return K * root[rows][:, None] * root[columns][None]

    def diagonal(self, jitter: Array | float) -> Float[Array, " n"]:
        """The diagonal of A + jitter I."""
        return self.kernel_diagonal() + jnp.where(self.w > 0, self.alpha + jitter, 1)

    def factorise(self, jitter: Array) -> tuple[Float[Array, "n n"], Float[Array, " n"]]:
        """The factor of A + jitter I, and that matrix's diagonal."""
        diagonal = self.diagonal(jitter)
        return cholesky_of(self.entries, diagonal), diagonal


class Factor(eqx.Module):
    """L Lᵀ = A + jitter I."""

    L: Float[Array, "n n"]
    jitter: Float[Array, ""]
    info: FitInfo


def factor(A: Regularised) -> Factor:
    """The factor, with coarse jitter if it needs some."""
    L, jitter, sound = with_least_jitter(A.factorise, A.scale())
    info = FitInfo.of(Status.CONVERGED, 1, jnp.zeros_like(jitter)).mark(Status.JITTERED, jitter > 0)
    return Factor(L, jitter, info.mark(Status.NOT_POSITIVE_DEFINITE, ~sound))


def _first_floor(A: Regularised) -> Float[Array, ""]:
    return SOUND_PIVOT * eps_of(A.w) * A.scale()


def wants_floor(A: Regularised, coarse: Factor) -> Bool[Array, ""]:
    """Whether `coarse` has jitter, or is singular but for an alpha that is lost in rounding."""
    present = A.w > 0
    floor = _first_floor(A)
    lost = A.least_alpha() < floor
    # One floor would swamp the rows that weigh far less than the mean.
    even = A.scale() <= 10 * jnp.min(jnp.where(present, A.kernel_diagonal(), jnp.inf))
    # Hutchinson's estimate of the inverse's trace sees small eigenvalues that the pivots hide.
    signs = np.random.default_rng(0).choice([-1, 1], len(A.w)).astype(A.w.dtype)
    singular = jnp.sum(solve_lower(coarse.L, signs * present) ** 2) * floor > 0.1
    return ~coarse.info.failed & ((coarse.jitter > 0) | (lost & even & singular))


class _Trial(NamedTuple):
    floor: Float[Array, ""]
    """What the next trial raises alpha to."""
    L: Float[Array, "n n"]
    jitter: Float[Array, ""]
    sound: Bool[Array, ""]


def with_floor(A: Regularised, coarse: Factor) -> Factor:
    """`coarse`, or if it `wants_floor`, the factor with alpha raised to the least sound floor.

    Each floor is twice the last. They do not depend on alpha, so a smaller alpha never ends with a
    larger total.
    """
    least = A.least_alpha()
    wanted = wants_floor(A, coarse)
    start = _Trial(_first_floor(A), coarse.L, coarse.jitter, jnp.bool_(False))

    def attempt(last: _Trial) -> _Trial:
        jitter = jnp.maximum(last.floor - least, 0)
        L, diagonal = A.factorise(jitter)
        sound = jnp.all(jnp.diagonal(L) ** 2 > SOUND_PIVOT / 2 * eps_of(L) * diagonal)
        return _Trial(2 * last.floor, L, jitter, sound)

    def going(last: _Trial) -> Array:
        return wanted & ~last.sound & (last.floor < least + coarse.jitter + 2 * start.floor)

    end = lax.while_loop(going, attempt, start)
    info = coarse.info.mark(Status.CONVERGED).mark(Status.JITTERED, end.jitter > 0)
    return select(end.sound, Factor(end.L, end.jitter, info), coarse)
