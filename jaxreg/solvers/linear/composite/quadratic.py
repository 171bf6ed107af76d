"""A quadratic model of the loss with the penalty, and the proximal step on it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.penalties import Penalty
from jaxreg.runtime.linalg import per_row
from jaxreg.solvers.linear.composite.problem import Coef, slope_of


def forward(penalty: Penalty, coef: Coef, gradient: Coef, step: Array) -> Coef:
    """The gradient step of the loss and of the penalty's concave part."""
    return coef - step * (gradient + slope_of(penalty.concave)(coef))


def descended(penalty: Penalty, coef: Coef, gradient: Coef, step: Array) -> Coef:
    """One proximal gradient step. A solution is a fixed point of it, whatever the step."""
    return penalty.prox(forward(penalty, coef, gradient, step), step)


def steps_for(penalty: Penalty, diagonal: Float[Array, " d"], like: Coef) -> Array:
    """Each feature's step for a Hessian with that diagonal, shaped to broadcast against `like`."""
    pooled = penalty._pooled(diagonal)
    return per_row(1 / jnp.where(pooled > 0, pooled, 1), like)


class Gauge(NamedTuple):
    """The unit in which optimality is measured."""

    step: Array
    unit: Array
    """What a proximal step's length is divided by, for each coefficient."""

    def violations(self, penalty: Penalty, coef: Coef, gradient: Coef) -> Coef:
        return jnp.abs(coef - descended(penalty, coef, gradient, self.step)) / self.unit


class Model(NamedTuple):
    """The loss near `origin`, as a quadratic with that gradient and Hessian."""

    penalty: Penalty
    origin: Coef
    gradient: Coef
    hessian_times: Callable[[Coef], Coef]
    diagonal: Float[Array, " m"]
    product_entries: int
    """The entries that one product with the Hessian reads for each target."""

    def change(self, coef: Coef, gradient: Coef, new: Coef) -> Float[Array, ""]:
        """The rise of the objective from `coef`, where the model has that gradient, to `new`."""
        move = new - coef
        in_loss = jnp.sum(move * (gradient + self.hessian_times(move) / 2))
        return in_loss + (self.penalty(new) - self.penalty(coef))

    def gradient_at(self, coef: Coef) -> Coef:
        return self.gradient + self.hessian_times(coef - self.origin)
