"""Proof that no finite estimate exists: a direction that helps some rows and harms none."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.core.linalg import eps_of, matmul
from jaxreg.solvers.glm.problem import Point, Problem, linear_part


def pulls(p: Problem) -> Float[Array, " n"]:
    """±1 for a row whose fit improves without end as eta goes to ±∞, and otherwise 0."""
    limit = p.link.predictor(p.y)
    return jnp.where(jnp.isinf(limit) & (p.w > 0), jnp.sign(limit), 0)


def separates(
    p: Problem, centre: Array, norm: Array, direction: Point
) -> tuple[Bool[Array, ""], Bool[Array, " d"]]:
    """Whether the objective falls for ever along `direction`, and the features that move.

    `norm` holds the spread of each feature.
    """
    slack = eps_of(centre) ** 0.5
    free = (p.l1 == 0) & (p.l2 == 0) & ((direction.coef > 0) | (not p.positive))
    sizes = jnp.where(free, jnp.abs(direction.coef) * norm, 0)
    largest = jnp.maximum(jnp.max(sizes), jnp.abs(direction.level))
    moving = sizes > slack * largest
    coef = jnp.where(moving, direction.coef, 0)

    # An indicator that separates must leave the other rows exactly where they are.
    intercept = direction.level - matmul(centre, coef)
    kept = jnp.abs(intercept) > slack * largest
    change = linear_part(p.X, centre * kept, Point(coef, direction.level * kept))
    pull = pulls(p)
    harm = jnp.where(pull == 0, jnp.abs(change), -pull * change)
    gain = jnp.max(pull * change)

    # Each row is also judged by its own size, or one far outlier would pass for separation.
    size = jnp.sum(jnp.abs(p.X * coef[None]), axis=1) + jnp.abs(intercept) * kept
    harmless = (harm <= slack * jnp.minimum(gain, size)) | (p.w == 0)
    return (gain > 0) & jnp.all(harmless), moving
