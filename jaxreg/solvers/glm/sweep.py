"""One pass over the rows, which gives the objective and its gradient at a point."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.core.linalg import eps_of, matmul
from jaxreg.solvers.glm.problem import Point, Problem, column_sums, linear_part, terms_at
from jaxreg.solvers.glm.start import Context


class Sums(eqx.Module):
    """Means over the rows. The gradient leaves out the penalty."""

    deviance: Float[Array, ""]
    gradient: Point
    curvature: Float[Array, ""]
    size: Float[Array, ""]
    """The squared size of the numbers that make up eta, weighted by the curvature."""


def sweep(
    p: Problem, c: Context, centre: Array, point: Point, lag: Array
) -> tuple[Float[Array, " n"], Sums]:
    """eta, with `lag * shift` added, and the sums."""
    # Centring after a product is twice as fast as before it, where the digits can be spared.
    spare = jnp.all(jnp.abs(centre) <= (1 + 1e-12 / eps_of(centre)) * c.norm)

    def fastest(after: Callable[[], Array], before: Callable[[], Array]) -> Array:
        return before() if c.sample is None else lax.cond(spare, after, before)

    eta = fastest(
        lambda: matmul(p.X, point.coef) + (point.level - matmul(centre, point.coef)),
        lambda: linear_part(p.X, centre, point),
    )
    eta = eta + p.offset + lag * c.shift
    terms = terms_at(p, eta)
    slope = p.share * c.slope(terms, lag)
    pull = fastest(
        lambda: matmul(slope, p.X) - centre * jnp.sum(slope),
        lambda: column_sums(p.X, centre, slope),
    )
    curvature = p.share * terms.expected
    size = jnp.sum(curvature * jnp.where(p.w > 0, eta**2 + p.offset**2, 0))
    deviance = jnp.sum(p.share * terms.deviance)
    return eta, Sums(deviance, Point(pull, jnp.sum(slope)), jnp.sum(curvature), size)
