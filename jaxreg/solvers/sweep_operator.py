"""The sweep operator, with which a homotopy adds a column of a Gram matrix to its active set."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime.linalg import eps_of


class Pivot(NamedTuple):
    """A sweep on column k if it enters, or a reverse sweep if it leaves."""

    k: Int[Array, ""]
    row: Float[Array, " d"]
    """Row k of the matrix before the pivot."""
    multiplier: Float[Array, " d"]
    new_row: Float[Array, " d"]

    @classmethod
    def on(cls, k: Int[Array, ""], row: Float[Array, " d"], enters: Bool[Array, ""]) -> "Pivot":
        pivot, others = row[k], jnp.arange(len(row)) != k
        multiplier = row / pivot
        new_row = jnp.where(others, jnp.where(enters, 1, -1) * multiplier, -1 / pivot)
        return cls(k, row, multiplier, new_row)

    def applied(self, swept: Float[Array, "d d"]) -> Float[Array, "d d"]:
        eliminated = swept - self.row[:, None] * self.multiplier[None]
        return eliminated.at[self.k].set(self.new_row).at[:, self.k].set(self.new_row)


def noise(like: Array) -> float:
    """A share of a swept entry that may be no more than the rounding of all pivots so far."""
    return float(eps_of(like) ** (2 / 3))
