"""Checked linear algebra. Every matrix product in jaxreg goes through `matmul`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxreg.core.memory import on_cpu, tile_entries

T = TypeVar("T")


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: by default, recent GPUs round float32 inputs to 10 bits.

    Float64 is never rounded, and nothing is on a CPU, where asking for precision makes a large
    matrix-vector product up to 30 times as slow.
    """
    if jnp.result_type(a, b) == jnp.float64:
        return jnp.matmul(a, b)
    precise = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    by_vector = min(a.ndim, b.ndim) == 1 or 1 in (a.shape[-2], b.shape[-1])
    if by_vector and max(a.size, b.size) >= 1 << 17:
        return lax.platform_dependent(a, b, cpu=jnp.matmul, default=precise)
    return precise(a, b)


def inner_products(A: Float[Array, "n a"], B: Float[Array, "n b"]) -> Float[Array, "a b"]:
    """AᵀB at full precision. For `matmul(A.T, B)`, XLA would first store the transpose."""
    return lax.dot_general(A, B, (((0,), (0,)), ((), ())), precision=lax.Precision.HIGHEST)


def eps_of(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def safe_sqrt(x: Array) -> Array:
    """A square root whose derivative is 0, not infinite, at 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def safe_divide(a: Array | float, b: Array) -> Array:
    """`a / b`, or 0 where `b` is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def per_row(v: Float[Array, " n"], like: Float[Array, "n ..."]) -> Array:
    """`v` shaped to broadcast along the rows of `like`."""
    return v.reshape(v.shape + (1,) * (like.ndim - 1))


def weighted_mean(X: Float[Array, "n *d"], w: Float[Array, " n"]) -> Float[Array, "*d"]:
    """Column means that are exact for a constant column, and accurate beside a large offset."""
    origin = lax.stop_gradient(X[jnp.argmax(w)])
    return origin + jnp.sum((X - origin[None]) * per_row(w, X), axis=0) / jnp.sum(w)


def weighted_variance(X: Float[Array, "n *d"], w: Float[Array, " n"]) -> Float[Array, "*d"]:
    centred = X - weighted_mean(X, w)[None]
    return jnp.sum(centred * centred * per_row(w, X), axis=0) / jnp.sum(w)


def sum_over_tiles(
    term: Callable[..., T],
    w: Float[Array, " n"],
    *arrays: Array,
    width: int,
    least_rows: int = 1024,
) -> T:
    """Add up `term(w, *arrays)` over tiles of rows, so that no temporary is as large as the data.

    `width` is the number of entries that `term` makes for each row. Rows of weight 0 must add
    nothing: that is how the last tile ignores its overlap with the one before.
    """
    n = len(w)
    rows = max(tile_entries() // ((8 if on_cpu() else 1) * width), least_rows)
    if n <= rows:
        return term(w, *arrays)

    @jax.checkpoint
    def tile(first: Array) -> T:
        start = jnp.minimum(first, n - rows)
        weights, *tiles = (lax.dynamic_slice_in_dim(a, start, rows) for a in (w, *arrays))
        return term(jnp.where(start + jnp.arange(rows) >= first, weights, 0), *tiles)

    def add(total: T, first: Array) -> tuple[T, None]:
        return jax.tree.map(jnp.add, total, tile(first)), None

    firsts = jnp.arange(0, n, rows)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(tile, firsts[0]))
    return lax.scan(add, zero, firsts)[0]


def add_diagonal(A: Float[Array, "n n"], diagonal: Any) -> Float[Array, "n n"]:
    index = jnp.arange(len(A))
    diagonal = jnp.ravel(diagonal).astype(A.dtype)
    return A.at[index, index].add(diagonal, indices_are_sorted=True, unique_indices=True)


def _is_blocked(A: Array) -> bool:
    return len(A) >= 1024 and on_cpu()


def cholesky(A: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of a symmetric matrix. Failure leaves NaN on its diagonal."""
    if _is_blocked(A):
        return _blocked_cholesky(A)
    # LAPACK is column-major, so the transpose saves a copy.
    return lax.linalg.cholesky(A.T, symmetrize_input=False)


def _divide(B: Array, L: Array) -> Array:
    """B L⁻ᵀ, with most of the work in products."""
    if len(L) <= 128:
        return solve_triangular(L, B.T, lower=True).T
    half = len(L) // 2
    first = _divide(B[:, :half], L[:half, :half])
    rest = B[:, half:] - matmul(first, L[half:, :half].T)
    return jnp.concatenate([first, _divide(rest, L[half:, half:])], axis=1)


@jax.custom_jvp
def _blocked_cholesky(A: Array) -> Array:
    """Left-looking, in place, on XLA's own products, which on a CPU outrun its LAPACK call."""
    n = len(A)
    count = -(-n // (256 if n < 2000 else 512))
    size = -(-n // count)

    # The last block overlaps the one before. `fresh` marks the part of a block that is its own.
    def span(k: Array) -> tuple[Array, Array]:
        first = jnp.minimum(k * size, n - size)
        return first, first + jnp.arange(size) >= k * size

    def read(L: Array, row: Array, column: Array) -> Array:
        return lax.dynamic_slice(L, (row, column), (size, size))

    def column(j: Array, L: Array) -> Array:
        left, own = span(j)

        def reduced(L: Array, top: Array) -> Array:
            def subtract(k: Array, block: Array) -> Array:
                return block - matmul(read(L, top, k * size), read(L, left, k * size).T)

            return lax.fori_loop(0, j, subtract, read(L, top, left))

        def write(L: Array, top: Array, block: Array, mask: Array) -> Array:
            return lax.dynamic_update_slice(
                L, jnp.where(mask, block, read(L, top, left)), (top, left)
            )

        square, identity = own[:, None] & own[None], jnp.eye(size, dtype=A.dtype)
        pivot = lax.linalg.cholesky(
            jnp.where(square, reduced(L, left), identity), symmetrize_input=False
        )

        def below(i: Array, L: Array) -> Array:
            top, fresh = span(i)
            L = write(L, top, _divide(reduced(L, top), pivot), fresh[:, None])
            mirror = jnp.where(fresh[None], 0, read(L, left, top))
            return lax.dynamic_update_slice(L, mirror, (left, top))

        return lax.fori_loop(j + 1, count, below, write(L, left, pivot, square))

    return lax.fori_loop(0, count, column, A)


@_blocked_cholesky.defjvp
def _blocked_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    L = _blocked_cholesky(*primals)
    inner = solve_triangular(L, solve_triangular(L, tangents[0], lower=True).T, lower=True)
    return L, matmul(L, jnp.tril(inner, -1) + jnp.diag(jnp.diagonal(inner) / 2))


def solve_lower(
    L: Float[Array, "n n"], b: Float[Array, "n *k"], transposed: bool = False
) -> Float[Array, "n *k"]:
    """L⁻¹ b or L⁻ᵀ b, for a factor from `cholesky`."""
    if _is_blocked(L):  # then L is row-major, and LAPACK can read its transpose as it lies
        return solve_triangular(L.T, b, trans=int(not transposed))
    return solve_triangular(L, b, lower=True, trans=int(transposed))


def cho_solve(L: Float[Array, "n n"], b: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
    return solve_lower(L, solve_lower(L, b), transposed=True)


def jittered_cholesky(
    matrix: Callable[[Array], Float[Array, "n n"]], scale: Float[Array, ""]
) -> tuple[Float[Array, "n n"], Float[Array, ""], Bool[Array, ""]]:
    """Factor `matrix(jitter)` with the least jitter that works: the factor, the jitter, success.

    `scale` is the size of the diagonal. Jitter starts at sqrt(eps) of it, because less would lose
    more to rounding than it saves in bias. Not differentiable: use it inside an implicit rule.
    """
    eps = eps_of(scale)
    ladder = scale * jnp.array([0, 1, 10, 100], scale.dtype) * eps**0.5

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        A = matrix(ladder[carry[0]])
        floor = 100 * eps * jnp.diagonal(A)
        L = cholesky(A)
        return carry[0] + 1, L, jnp.all(jnp.diagonal(L) ** 2 > floor)

    start = (jnp.int32(0), jnp.zeros_like(jax.eval_shape(matrix, scale)), jnp.bool_(False))
    tries, L, ok = lax.while_loop(lambda c: ~c[2] & (c[0] < len(ladder)), attempt, start)
    return L, ladder[tries - 1], ok
