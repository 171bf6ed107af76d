"""Solving with the block of a matrix that belongs to an active set of unknown size."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.core.linalg import (
    add_diagonal,
    centred_product,
    centred_sums,
    cho_solve,
    eps_of,
    jittered_cholesky,
    matmul,
    safe_divide,
)
from jaxreg.core.rows import Matrix, sum_rows
from jaxreg.core.sparse import is_wide
from jaxreg.core.tracing import first_indices, when
from jaxreg.solvers.driver import ladder

_LARGEST_FACTOR = 4096


def solve_columns(
    X: Matrix, centre: Array, h: Array, l2: Array, active: Array, rhs: Float[Array, " d"]
) -> Float[Array, " d"]:
    """`solve_active` with the matrix (X - centre)ᵀ diag(h) (X - centre) + diag(l2)."""

    def block(index: Array) -> Array:
        def gram(h: Array, X: Array) -> Array:
            A = (X[:, index] - centre[index][None]).T
            return matmul(A * h[None], A.T)

        return add_diagonal(sum_rows(gram, h, X), l2[index])

    def product(v: Array) -> Array:
        return centred_sums(X, centre, h * centred_product(X, centre, v)) + l2 * v

    return solve_active(None if is_wide(X) else block, product, active, rhs[:, None])[:, 0]


def solve_active(
    block: Callable[[Array], Float[Array, "m m"]] | None,
    product: Callable[[Float[Array, " n"]], Float[Array, " n"]],
    active: Bool[Array, " n"],
    rhs: Float[Array, "n k"],
) -> Float[Array, "n k"]:
    """Solve A[active, active] x = rhs[active], and leave 0 elsewhere.

    A is positive semi-definite, with `block(index)` = A[index, index] and `product(v)` = A v. A
    set too large to factor, or any set if there is no `block`, is solved by conjugate gradients. A
    set whose block cannot be factored gives NaN.
    """
    n, count = len(active), jnp.sum(active)
    rhs = jnp.where(active[:, None], rhs, 0)

    def factored(capacity: int, x: Array) -> Array:
        index = first_indices(active, capacity)
        used = index < n
        assert block is not None
        A = block(jnp.where(used, index, jnp.argmax(active)))
        scale = jnp.where(used, safe_divide(1.0, jnp.sqrt(jnp.diagonal(A))), 0)[:, None]
        A = add_diagonal(A * scale * scale.T, (scale == 0).astype(A.dtype))
        L, _, _ = jittered_cholesky(partial(add_diagonal, A), jnp.ones((), A.dtype))
        b = rhs.at[index].get(mode="fill", fill_value=0)
        return x.at[index].set(scale * cho_solve(L, scale * b), mode="drop")

    def iterative(x: Array) -> Array:
        def masked(v: Array) -> Array:
            return jnp.where(active, product(jnp.where(active, v, 0)), v)

        def solve(b: Array) -> Array:
            return jax.scipy.sparse.linalg.cg(masked, b, tol=eps_of(b) ** 0.6, maxiter=n)[0]

        return jax.lax.map(solve, rhs.T).T

    x, below = jnp.zeros_like(rhs), 0
    if block is None:
        return iterative(x)
    # A small rung costs most to compile, and a large one most in memory, so those lie closer.
    top = min(n, _LARGEST_FACTOR)
    for capacity in (*ladder(256, min(top, 1024), factor=4)[:-1], *ladder(1024, top)):
        x = when((below < count) & (count <= capacity), partial(factored, capacity), x)
        below = capacity
    return x if below == n else when(count > below, iterative, x)
