"""Leaving each row out of a kernel expansion f = K a + b, by one Newton step on its duals.

A row is `free` if its loss has curvature at the fit, or if it lies on a kink. A change of the duals
that keeps their sum must then satisfy δf = -noise δa there, where the noise is the penalty over the
weighted curvature, and 0 on a kink. The duals of the other rows stay as they are.

Let P be the inverse of K + diag(noise) among the free rows, restricted to Σa = 0. When row i
leaves, its dual goes to 0, and its prediction falls by a[i] times its `span`:

    1 / P[i, i] - noise[i]   if it is free,
    the variance of f at x[i], given the free rows, if it is not.

That is exact for a squared loss, under which every row is free.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design import weighted_mean
from jaxreg.kernels import Kernel
from jaxreg.kernels.product import symmetric_matrix
from jaxreg.runtime import program, triangular
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, safe_divide, safe_sqrt
from jaxreg.runtime.tracing import first_indices
from jaxreg.solvers.held_out.newton import inverse_factor
from jaxreg.solvers.held_out.problem import HeldOut


@program
def ridge(
    kernel: Kernel, X: Array, y: Array, w: Array, *, alpha: Array, fit_intercept: bool
) -> HeldOut:
    """Kernel ridge regression, whose held-out error at row i is (P y)[i] / P[i, i].

    The predictor at a row of weight 0 has no meaning.
    """
    present = w > 0
    root = safe_sqrt(w)
    K = symmetric_matrix(kernel, X)
    scale = jnp.sum(w * jnp.diagonal(K)) / jnp.sum(present)
    # A constant in K changes nothing where Σa = 0, but it fills the null space that centring makes.
    K = K + fit_intercept * scale / jnp.sum(w)
    A = add_diagonal(K * root[:, None] * root[None], jnp.where(present, alpha, 1))
    R, jitter = inverse_factor(A, scale + alpha)
    Y = y.reshape(len(y), -1)
    if fit_intercept:
        level = matmul(R, root)
        R = R - level[:, None] * matmul(level, R)[None] / jnp.sum(level**2)
        Y = Y - weighted_mean(Y, w)[None]
    solved = matmul(matmul(R, root[:, None] * Y).T, R).T
    error = safe_divide(solved, (root * jnp.sum(R * R, axis=0))[:, None])
    return HeldOut(y - error.reshape(y.shape), doubtful=present & (jitter > 0))


@program
def gaussian_process(
    L: Array, y: Array, w: Array, *, noise: Array, jitter: Array, level: Array, fit_intercept: bool
) -> HeldOut:
    """`ridge` from the factor L of √W K √W + diag(noise + jitter), about the others' mean."""
    root = safe_sqrt(w)
    R = triangular.inverse_factor(L)
    diagonal = jnp.sum(R * R, axis=0)
    Y = (y - level[None]).reshape(len(y), -1)
    columns = root[:, None] * jnp.pad(Y, ((0, 0), (0, 1)), constant_values=1)
    errors = safe_divide(matmul(matmul(R, columns).T, R).T, (root * diagonal)[:, None])
    fall_of_level = fit_intercept * Y * safe_divide(w, jnp.sum(w) - w)[:, None]
    error = errors[:, :-1] + fall_of_level * errors[:, -1:]
    of_f = jnp.maximum(safe_divide(1 / diagonal - noise - jitter, w), 0)
    return HeldOut(y - error.reshape(y.shape), jnp.zeros(len(w), bool), safe_sqrt(of_f + noise))


class Expansion(eqx.Module):
    """A fit of one target, with an intercept and a dual for each row."""

    kernel: Kernel
    X: Float[Array, "n d"]
    w: Float[Array, " n"]
    a: Float[Array, " n"]
    prediction: Float[Array, " n"]
    free: Bool[Array, " n"]
    noise: Float[Array, " n"]
    """0 where a row is not free."""


class Tableau(NamedTuple):
    """The linear response of the optimum, with the free rows' equations solved.

    Each row has an input and an output. A free row's input is its residual y - f, and its output is
    its dual. For any other row it is the other way round. An entry of the tableau is the slope of
    one row's output in another's input.
    """

    whitened: Float[Array, "n m"]
    """L⁻¹ times the row's kernel values at the free rows, or if it is free, its unit vector."""
    level: Float[Array, " n"]
    """The same for the constraint on Σa."""
    constant: Float[Array, ""]
    """What was added to the kernel."""
    ridge: Float[Array, ""]
    """What was added to its diagonal."""
    diagonal: Float[Array, " n"]
    """Minus the tableau's: P[i, i] for a free row, and the span of any other."""
    entries: Float[Array, "n n"] | None = None
    """The whole tableau, if it is stored."""

    def rows(self, e: Expansion, rows: Int[Array, " r"]) -> Float[Array, "r n"]:
        """Some rows of the tableau. Their entries on its diagonal lack the ridge."""
        return self._block(e, rows, slice(None)) if self.entries is None else self.entries[rows]

    def among(self, e: Expansion, rows: Int[Array, " r"]) -> Float[Array, "r r"]:
        """The tableau of these rows alone."""
        if self.entries is None:
            block = self._block(e, rows, rows)
        else:
            block = self.entries[rows[:, None], rows[None]]
        return jnp.where(jnp.eye(len(rows), dtype=bool), -self.diagonal[rows][None], block)

    def stored(self, e: Expansion) -> "Tableau":
        return self._replace(entries=self._block(e, slice(None), slice(None)))

    def _block(self, e: Expansion, rows: Array | slice, columns: Array | slice) -> Array:
        explained = matmul(self.whitened[rows], self.whitened[columns].T)
        explained -= self.level[rows][:, None] * self.level[columns][None]
        prior = e.kernel.tile(e.X[rows], e.X[columns]) + self.constant
        of_others = explained - jnp.where(e.free[columns][None], 0, prior)
        return jnp.where(e.free[rows][:, None], -explained, of_others)


def tableau(e: Expansion, capacity: int) -> Tableau:
    """For at most `capacity` free rows."""
    n = len(e.w)
    eps = eps_of(e.w)
    index = first_indices(e.free, capacity)
    used = index < n
    index = jnp.where(used, index, jnp.argmax(e.w > 0))
    scale = weighted_mean(e.kernel.diag(e.X), e.w)
    scale = jnp.where(scale > 0, scale, 1)
    # Where Σa = 0 a constant in the kernel changes nothing, but it can make K regular.
    constant = scale / jnp.maximum(jnp.sum(used), 1)
    ridge = eps ** (2 / 3) * scale

    K = jnp.where(used[None], e.kernel.tile(e.X, e.X[index]) + constant, 0)
    among_free = K[index] * used[:, None]
    diagonal = jnp.where(used, e.noise[index] + ridge, scale)
    R, jitter = inverse_factor(add_diagonal(among_free, diagonal), scale)
    units = (jnp.arange(n)[:, None] == index[None]) & used[None]
    whitened = triangular.times_transposed(jnp.where(e.free[:, None], units, K), R)

    ones = matmul(R, used.astype(R.dtype))
    # A very wide prior on the intercept keeps it finite when no row is free.
    precision = jnp.sum(ones**2) + eps ** (1 / 3) / scale
    level = (matmul(whitened, ones) - ~e.free) / jnp.sqrt(precision)
    explained = jnp.sum(whitened**2, axis=1) - level**2
    unexplained = jnp.maximum(e.kernel.diag(e.X) + constant - explained, 0) + ridge + jitter
    own = jnp.where(e.free, jnp.maximum(explained, eps * level**2), unexplained)
    return Tableau(whitened, level, constant, ridge + jitter, diagonal=own)


def spans(e: Expansion, t: Tableau) -> Float[Array, " n"]:
    """How far each row's prediction falls for each unit of its dual that is taken away."""
    return jnp.where(e.free, safe_divide(1.0, t.diagonal) - e.noise, t.diagonal) - t.ridge


@program
def step(e: Expansion, capacity: int) -> HeldOut:
    """One Newton step for each row."""
    prediction = e.prediction - e.a * spans(e, tableau(e, capacity))
    return HeldOut(prediction, jnp.zeros(len(e.w), bool))
