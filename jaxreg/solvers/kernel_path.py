"""Kernel ridge for many alphas and folds at once. It scores candidates, and has no derivative.

K + alpha I has the same Krylov space for every alpha, so one run of conjugate gradients solves
them all (the multi-shift method), and the folds share each pass over K. The alphas that
are too small to converge soon are solved by Cholesky.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.linalg import (
    add_diagonal,
    cho_solve,
    eps_of,
    jittered_cholesky,
    matmul,
    safe_divide,
    weighted_mean,
)
from jaxreg.core.tracing import when

_STEPS_A_CHECK = 10


class _Krylov(eqx.Module):
    """Conjugate gradients at the least alpha. Every other residual is `ratio` times its own."""

    residual: Float[Array, "s n"]
    search: Float[Array, "s n"]
    step: Float[Array, " s"]
    turn: Float[Array, " s"]
    solutions: Float[Array, "s a n"]
    searches: Float[Array, "s a n"]
    ratio: Float[Array, "s a"]
    shrink: Float[Array, "s a"]
    done: Bool[Array, "s a"]


def _project(v: Array, unit: Array) -> Array:
    return v - unit * jnp.sum(v * unit, axis=-1, keepdims=True)


def _multi_shift(
    K: Array, root: Array, unit: Array, rhs: Array, alphas: Array, patience: int
) -> tuple[Array, Array]:
    least = alphas.min()
    shifts = (alphas - least)[None]
    goal = max(1e-7, 100 * eps_of(K)) * jnp.linalg.norm(rhs, axis=1)

    def iterate(_: int, s: _Krylov) -> _Krylov:
        image = _project(root * matmul(root * s.search, K), unit) + least * s.search
        norm = jnp.sum(s.residual**2, axis=1)
        step = safe_divide(norm, jnp.sum(s.search * image, axis=1))
        residual = s.residual - step[:, None] * image
        following = jnp.sum(residual**2, axis=1)
        turn = safe_divide(following, norm)
        carried = safe_divide(step * s.turn, s.step)[:, None] * (1 - s.shrink)
        shrink = 1 / (1 + step[:, None] * shifts + carried)
        ratio = s.ratio * shrink
        moves = jnp.where(s.done, 0, step[:, None] * shrink)
        solutions = s.solutions + moves[..., None] * s.searches
        searches = ratio[..., None] * residual[:, None]
        searches += (turn[:, None] * shrink**2)[..., None] * s.searches
        done = s.done | (jnp.abs(ratio) * jnp.sqrt(following)[:, None] <= goal[:, None])
        search = residual + turn[:, None] * s.search
        return _Krylov(residual, search, step, turn, solutions, searches, ratio, shrink, done)

    def block(carry: tuple[_Krylov, Array]) -> tuple[_Krylov, Array]:
        s = lax.fori_loop(0, _STEPS_A_CHECK, iterate, carry[0])
        progress = s.done.all(axis=0).sum() > carry[0].done.all(axis=0).sum()
        return s, jnp.where(progress, 0, carry[1] + _STEPS_A_CHECK)

    ones = jnp.ones((len(rhs), len(alphas)), K.dtype)
    searches = ones[..., None] * rhs[:, None]
    start = _Krylov(
        rhs, rhs, ones[:, 0], 0 * ones[:, 0], 0 * searches, searches, ones, ones, ones < 0
    )
    s, _ = lax.while_loop(
        lambda c: ~c[0].done.all() & (c[1] < patience), block, (start, jnp.int32(0))
    )
    return s.solutions, s.done & jnp.isfinite(s.solutions).all(axis=2)


@eqx.filter_jit
def solve(
    K: Float[Array, "n n"],
    Y: Float[Array, "n k"],
    rows: Int[Array, "f m"],
    weights: Float[Array, "f m"],
    alphas: Float[Array, " a"],
    fit_intercept: bool,
) -> tuple[Float[Array, "f a k n"], Float[Array, "f a k"]]:
    """Dual coefficients and intercepts for each fold's weighted `rows`. Failure gives NaN."""
    K, Y, weights, alphas = lax.stop_gradient((K, Y, weights, alphas))
    (n, k), (f, m), a = Y.shape, rows.shape, len(alphas)
    w = jax.vmap(lambda rows, weights: jnp.zeros_like(Y[:, 0]).at[rows].add(weights))(rows, weights)
    share = w / w.sum(axis=1, keepdims=True) * fit_intercept
    level = jax.vmap(lambda w: weighted_mean(Y, w))(w) * fit_intercept
    centred = Y.T[None] - level[..., None]

    # The intercept is eliminated by projecting out the direction of the constant.
    root, unit = (jnp.repeat(jnp.sqrt(v), k, axis=0) for v in (w, share))
    rhs = _project(root * centred.reshape(f * k, n), unit)
    x, done = _multi_shift(K, root, unit, rhs, alphas, patience=max(50, m // 12))
    coef = (root[:, None] * x).reshape(f, k, a, n).swapaxes(1, 2)
    done = done.reshape(f, k, a).all(axis=1)

    def factored(i: Array, j: Array, old: Array) -> Array:
        index, root = rows[i], jnp.sqrt(weights[i])[:, None]
        A = K[index][:, index] * root * root.T

        def matrix(jitter: Array) -> Array:
            return add_diagonal(A, jnp.where(root[:, 0] > 0, alphas[j] + jitter, 1))

        L, _, ok = jittered_cholesky(matrix, jnp.trace(A) / jnp.sum(root > 0).astype(A.dtype))
        x = root * cho_solve(L, jnp.column_stack([root * centred[i].T[index], root]))
        x = x[:, :k] - fit_intercept * x[:, k:] * (x[:, :k].sum(axis=0) / x[:, k].sum())[None]
        return jnp.zeros_like(old).at[:, index].add(jnp.where(ok, x.T, jnp.nan))

    def complete(t: Array) -> Array:
        i, j = t // a, t % a
        return when(~done[i, j], lambda old: factored(i, j, old), coef[i, j])

    coef = lax.map(complete, jnp.arange(f * a)).reshape(f, a, k, n)
    mean_fit = jnp.sum(coef * matmul(share, K)[:, None, None], axis=3)
    return coef, level[:, None] - mean_fit
