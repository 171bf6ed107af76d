"""The Nyström features Φ = (K - mean) L⁻ᵀ, and their Gram matrix ΦᵀWΦ or an estimate of it.

K is the n x m kernel between the rows and the centres, and L Lᵀ = K_mm + jitter I is that among the
centres. `mean` is the mean row of K if there is an intercept. Nothing here depends on alpha.

The exact Gram matrix takes n m² time. The estimate is that of a count sketch: each row of √W Φ is
given a random sign and added to one of a few times m sums. Unlike a sample of the rows, it misses
no rare row. The Gram matrix of the centres' own features is added, which covers the directions in
which the sums happen to cancel.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.design.base import Matrix
from jaxreg.design.dense import as_design
from jaxreg.design.rows import sum_over_tiles
from jaxreg.kernels import Kernel
from jaxreg.runtime import is_eager, memory, program, shapes, triangular
from jaxreg.runtime.cholesky import SOUND_PIVOT, Jittered, cholesky, jittered_cholesky
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul
from jaxreg.runtime.panels import Panels
from jaxreg.solvers import conjugate

T = TypeVar("T")

_STORED_SHARE = 0.25
"""The most of the memory budget that a stored K may take."""
_LEAST_ROUNDINGS = 1.25 * SOUND_PIVOT
"""The least jitter of K_mm, in roundings of its diagonal. With less, close centres would fail the
test of the pivots, and the jitter and the evidence bound would jump as the centres move."""


class Problem(eqx.Module):
    kernel: Kernel
    centers: Float[Array, "m d"]
    used: Bool[Array, " m"]
    """False for the centres that only fill the array. Their columns of K count as 0."""
    X: Matrix
    Y: Float[Array, "n k"]
    w: Float[Array, " n"]
    alpha: Float[Array, ""]
    stop: conjugate.Stopping
    fit_intercept: bool = eqx.field(static=True)
    stored: Float[Array, "n m"] | None = None
    """K, if `with_stored_kernel` has stored it."""

    def total(
        self, term: Callable[..., T], mean: Array, *arrays: Array, longer_tiles: bool = False
    ) -> T:
        """The sum of `term(w, K - mean, *arrays)` over tiles of rows."""

        def tile(w: Array, rows: Array, *rest: Array) -> T:
            K = self.kernel.tile(rows, self.centers) if self.stored is None else rows
            return term(w, (K - mean[None] if self.fit_intercept else K) * self.used[None], *rest)

        source = self.X if self.stored is None else self.stored
        least = profile().kernel_ridge.tile_rows * (2 if longer_tiles else 1)
        return sum_over_tiles(tile, self.w, source, *arrays, width=len(mean), least_rows=least)


def with_stored_kernel(p: Problem) -> Problem:
    """The problem with K stored, if that is worth its memory.

    A traced fit never stores it. It might be one of a batch, or need a derivative in the kernel.
    """
    entries = len(p.w) * len(p.centers)
    room = min(profile().kernel_ridge.most_stored_bytes, _STORED_SHARE * memory.budget())
    worthwhile = memory.tile_entries() < entries <= room / p.w.dtype.itemsize
    if not (worthwhile and is_eager() and as_design(p.X).is_copyable):
        return p
    return dataclasses.replace(p, stored=_kernel_matrix(p.kernel, p.X, p.centers))


@program
def _kernel_matrix(kernel: Kernel, X: Matrix, centers: Array) -> Float[Array, "n m"]:
    """K, filled a tile at a time so that the kernel's temporaries stay small."""
    n = len(X)
    size = min(profile().kernel_ridge.tile_rows, n)

    def fill(tile: Array, K: Array) -> Array:
        first = jnp.minimum(tile * size, n - size)  # the last tile overlaps the one before
        values = kernel.tile(X[first + jnp.arange(size)], centers)
        return lax.dynamic_update_slice_in_dim(K, values, first, 0)

    return lax.fori_loop(0, -(-n // size), fill, jnp.zeros((n, len(centers)), X.dtype))


class Features(eqx.Module):
    L: Float[Array, "m m"]
    gram: Float[Array, "m m"]
    mean: Float[Array, " m"]
    jitter: Float[Array, ""]
    sound: Bool[Array, ""]
    """Whether K_mm could be factored."""


def factor(A: Array, *, least_jitter: Array, scale: Array, smooth: bool) -> Jittered:
    """The factor of A + jitter I, for a diagonal of about `scale`. Differentiable if `smooth`."""
    fixed, least_jitter, size = lax.stop_gradient((A, least_jitter, scale))
    L, more, sound = jittered_cholesky(lambda more: add_diagonal(fixed, least_jitter + more), size)
    jitter = least_jitter + more
    if smooth:  # the jitter is a share of the scale, and so moves with it
        L = cholesky(add_diagonal(A, jitter * (scale / size)))
    return Jittered(L, jitter, sound)


def _exact_gram(p: Problem, L: Array, mean: Array) -> Float[Array, "m m"]:
    inverse = triangular.inverse_factor(L)

    def products(w: Array, K: Array) -> triangular.Strips:
        features = triangular.times_transposed(K, inverse)
        return triangular.product_strips(features * w[:, None], features)

    return triangular.symmetric(p.total(products, mean, longer_tiles=True))


def sketch_rows(n: int, m: int) -> int:
    """The number of sums in the sketch of n rows. It is the same whether or not they are padded."""
    choices = profile().kernel_ridge
    affordable = choices.sketch_work * shapes.MANY_PASSES.rung(n) // m
    return min(max(affordable, m), choices.most_sketch_rows_a_center * m)


def _sketched_gram(p: Problem, L: Array, mean: Array) -> Float[Array, "m m"]:
    size = sketch_rows(len(p.w), len(L))

    def add_rows(w: Array, K: Array, draws: Array) -> Array:
        signed = jnp.where(draws < size, 1, -1) * jnp.sqrt(w)
        return jnp.zeros((size, len(L)), K.dtype).at[draws % size].add(signed[:, None] * K)

    # One draw gives a row both its sum and its sign.
    draws = jax.random.randint(jax.random.key(0), p.w.shape, 0, 2 * size, jnp.int32)
    sketch = Panels.of(L).forward(p.total(add_rows, mean, draws).T).T

    # The rows of L are the centres' own features. Each counts as a row of the mean weight.
    count = jnp.maximum(jnp.sum(p.used, dtype=L.dtype), 1)
    own = L - matmul(p.used / count, L)[None] if p.fit_intercept else L
    weight = jnp.sum(p.w) / jnp.sum(p.w > 0, dtype=L.dtype)
    rows = jnp.concatenate([sketch, own * (jnp.sqrt(weight) * p.used)[:, None]])
    return triangular.symmetric(triangular.product_strips(rows, rows))


@program
def features(p: Problem, exact: bool, smooth: bool) -> Features:
    """Only `exact` ones describe the posterior. Only `smooth` ones have a derivative."""
    p = p if smooth else lax.stop_gradient(p)
    count = jnp.sum(p.used, dtype=p.w.dtype)
    K_mm = p.kernel.tile(p.centers, p.centers) * p.used[:, None] * p.used[None]
    scale = jnp.sum(jnp.diagonal(K_mm)) / jnp.maximum(count, 1)
    scale = jnp.where(scale > 0, scale, 1)
    K_mm = add_diagonal(K_mm, scale * ~p.used)
    # Rounding each entry of K_mm moves its eigenvalues by about this much.
    roundings = 4 * jnp.sqrt(count + 1)
    least_jitter = jnp.maximum(roundings, _LEAST_ROUNDINGS) * eps_of(p.w) * scale
    L, jitter, sound = factor(K_mm, least_jitter=least_jitter, scale=scale, smooth=smooth)
    mean = jnp.zeros_like(K_mm[0])
    if p.fit_intercept:
        mean = p.total(matmul, mean) / jnp.sum(p.w)
    gram = _exact_gram(p, L, mean) if exact else _sketched_gram(p, L, mean)
    return Features(L=L, gram=gram, mean=mean, jitter=jitter, sound=sound)
