"""Nesterov's momentum between sweeps of block SMO.

With many free rows, each block mostly undoes what the others did to it, and the duals creep along
a valley. A leap along their move over the last sweep cuts the steps several times.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxreg.solvers.svr import dual
from jaxreg.solvers.svr.dual import Problem

_MOST = 0.85


class Momentum(eqx.Module):
    """The duals and the objective at the end of the last sweep, and the sweeps that have gained."""

    a: Float[Array, " n"]
    objective: Float[Array, ""]
    gains: Int[Array, ""]

    @classmethod
    def at(cls, a: Array) -> "Momentum":
        return cls(a, jnp.full((), -jnp.inf, a.dtype), jnp.int32(0))


def leap(p: Problem, state: dual.State, last: Momentum) -> tuple[Array, Momentum]:
    """Feasible duals further on. Only free rows move, and none past its bound or through 0."""
    a, objective = state.a, dual.objective(p, state)
    gains = jnp.where(objective < last.objective, last.gains + 1, 0)
    share = jnp.minimum(gains.astype(a.dtype) / (gains + 2), _MOST)
    free = dual.is_free(a, p.bound)
    move = jnp.where(free, share * (a - last.a), 0)
    # Each group keeps its sum: all rows are one, but under nu-SVR's budget each sign is.
    groups = free[None] & (True if p.budget is None else jnp.stack([a > 0, a < 0]))

    def changes(shifts: Array) -> Array:
        moved = (a + move)[None] - shifts[:, None]
        moved = jnp.clip(moved, (-p.bound * (a < 0))[None], (p.bound * (a > 0))[None])
        return jnp.where(groups, moved, a[None])

    reach = jnp.full(len(groups), jnp.max(jnp.abs(move)))
    bits = jnp.finfo(a.dtype).nmant + 4
    found = changes(
        dual.bisect(lambda s: jnp.sum(changes(s) - a[None], axis=1), -reach, reach, bits)
    )
    return jnp.where(a > 0, found[0], found[-1]), Momentum(a, objective, gains)
