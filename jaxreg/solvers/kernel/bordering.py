"""Extending a Cholesky factor by new rows, in n² time for each (the bordering method).

If L Lᵀ = A, then the matrix with the border B and the corner C has the factor on the right:

    | A   B |        | L   0 |
    | Bᵀ  C |        | Zᵀ  S |,     where L Z = B and S Sᵀ = C - ZᵀZ.

These are the steps that a factorisation of the whole would take for its last rows. Nothing here is
differentiable.
"""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.runtime.cholesky import SOUND_PIVOT, cholesky, solve_lower
from jaxreg.runtime.linalg import eps_of, inner_products
from jaxreg.runtime.tracing import when
from jaxreg.solvers.kernel import factoring
from jaxreg.solvers.kernel.factoring import Factor, Regularised


class Leading(eqx.Module):
    """The factor of the first `count` rows, filled out to all rows with the identity."""

    L: Float[Array, "n n"]
    jitter: Float[Array, ""]
    count: Int[Array, ""]
    width: int = eqx.field(static=True)
    """At most this many rows of positive weight follow, and all others after them have weight 0."""


def factor(A: Regularised, leading: Leading | None) -> Factor:
    """What `factoring.factor` gives, from the `leading` rows' factor if there is one.

    Jitter depends on all rows. So a matrix that had some, or now needs some, is factored anew.
    """
    if leading is None:
        return factoring.factor(A)
    diagonal = A.diagonal(0)
    L = _bordered(A, diagonal, leading)
    sound = jnp.all(jnp.diagonal(L) ** 2 > SOUND_PIVOT * eps_of(L) * diagonal)
    zero = jnp.zeros((), L.dtype)
    plain = Factor(L, zero, FitInfo.of(Status.CONVERGED, 1, zero))
    return when(~sound | (leading.jitter > 0), lambda _: factoring.factor(A), plain)


def _bordered(A: Regularised, diagonal: Array, leading: Leading) -> Float[Array, "n n"]:
    L = leading.L.astype(diagonal.dtype)
    width = min(leading.width, len(L))
    # A border that would pass the end begins earlier, and finds some known rows again.
    first = jnp.minimum(leading.count, len(L) - width)
    rows = jnp.arange(len(L), dtype=first.dtype)
    border = first + rows[:width]
    columns = jnp.where(rows[:, None] == border[None], diagonal[:, None], A.entries(rows, border))
    Z = jnp.where((rows < first)[:, None], solve_lower(L, columns), 0)
    S = cholesky(columns[border] - inner_products(Z, Z))
    new_rows = lax.dynamic_update_slice_in_dim(Z.T, S, first, axis=1)
    return lax.dynamic_update_slice_in_dim(L, new_rows, first, axis=0)
