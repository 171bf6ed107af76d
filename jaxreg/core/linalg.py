"""Checked linear algebra. Every matrix product in jaxreg goes through `matmul`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from jaxreg.core.memory import on_cpu
from jaxreg.core.rows import Matrix, map_rows, sum_over_tiles, sum_rows
from jaxreg.core.sparse import Sparse


def matmul(a: Matrix, b: Array) -> Array:
    """`a @ b` at full precision: by default, recent GPUs round float32 inputs to 10 bits.

    Float64 is never rounded, and nothing is on a CPU, where asking for precision makes a large
    matrix-vector product up to 30 times as slow.
    """
    if isinstance(a, Sparse):
        return a.times(b)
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


def weighted_mean(X: Matrix, w: Float[Array, " n"]) -> Float[Array, "*d"]:
    """Column means that are exact for a constant column, and accurate beside a large offset."""
    origin = lax.stop_gradient(X[jnp.argmax(w)])
    if isinstance(X, Sparse):
        return origin + X.moments(w, origin)[0]
    total = sum_rows(lambda w, X: jnp.sum((X - origin[None]) * per_row(w, X), axis=0), w, X)
    return origin + total / jnp.sum(w)


def weighted_variance(
    X: Matrix, w: Float[Array, " n"], about: Array | None = None
) -> Float[Array, "*d"]:
    """Each column's mean squared distance from `about`, by default its mean."""
    about = weighted_mean(X, w) if about is None else about
    if isinstance(X, Sparse):
        return X.moments(w, about)[1]
    total = sum_rows(lambda w, X: jnp.sum((X - about[None]) ** 2 * per_row(w, X), axis=0), w, X)
    return total / jnp.sum(w)


def _centred(X: Array, centre: Array, partner: Array) -> Array:
    """X - centre. Tied to what it will multiply, it is fused with that and never stored."""
    return X - lax.optimization_barrier((centre, partner))[0][None]


def centred_product(
    X: Matrix, centre: Float[Array, " d"], v: Float[Array, " d"], late: Array | None = None
) -> Float[Array, " n"]:
    """(X - centre) v. Where `late` holds, it centres after the product.

    On a CPU that is two or three times as fast, but it needs digits to spare.
    """

    def after() -> Array:
        return matmul(X, v) - matmul(centre, v)

    def before() -> Array:
        return map_rows(lambda X: jnp.sum(_centred(X, centre, v) * v[None], axis=1), X)

    if isinstance(X, Sparse):
        return after()
    return before() if late is None or not on_cpu() else lax.cond(late, after, before)


def centred_sums(
    X: Matrix, centre: Float[Array, " d"], u: Float[Array, " n"], late: Array | None = None
) -> Float[Array, " d"]:
    """(X - centre)ᵀ u, with `late` as in `centred_product`."""
    if isinstance(X, Sparse):
        return X.column_sums(X.values * u[X.row]) - centre * jnp.sum(u)

    def before() -> Array:
        return sum_rows(lambda u, X: jnp.sum(_centred(X, centre, u) * u[:, None], axis=0), u, X)

    if late is None or not on_cpu():
        return before()
    return lax.cond(late, lambda: matmul(u, X) - centre * jnp.sum(u), before)


def triangle(A: Float[Array, "n d"]) -> Float[Array, "k d"]:
    """R of A = QR, from blocks of rows: LAPACK's rounding grows with the length of a column."""
    n, d = A.shape
    if n <= 2 * (rows := max(2048, 16 * d)):
        return jnp.linalg.qr(A, mode="r")
    blocks = jnp.pad(A, ((0, -n % rows), (0, 0))).reshape(-1, rows, d)
    return triangle(jnp.linalg.qr(blocks, mode="r").reshape(-1, d))


def running_qr(
    columns: Callable[..., Array], w: Float[Array, " n"], *arrays: Matrix, width: int
) -> Float[Array, "width width"]:
    """The triangular factor of √w `columns(*arrays)`, from a tile of rows at a time."""

    def stacked(*blocks: Array) -> Array:
        return triangle(jnp.concatenate(blocks))

    def tile(w: Array, *tiles: Array) -> Array:
        rows = jnp.sqrt(w)[:, None] * columns(*tiles)
        return stacked(jnp.pad(rows, ((0, max(width - len(w), 0)), (0, 0))))

    least = max(8 * width, 4096)
    return sum_over_tiles(tile, w, *arrays, width=width, least_rows=least, combine=stacked)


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
