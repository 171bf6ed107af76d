"""Minimising a smooth function of one number, such as the logarithm of a dispersion."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.runtime.linalg import eps_of

_MOST_STEPS = 100
_LONGEST_STEP = 2.0


def derivative(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of a function of one number, or of one that works entry by entry."""
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


class _Search(NamedTuple):
    at: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    move: Float[Array, ""]
    steps: Int[Array, ""]


def scalar_minimum(loss: Callable[[Array], Array], start: Array, low: Array, high: Array) -> Array:
    """Newton's method from `start`, with a bisection wherever it would leave the bracket."""

    def step(s: _Search) -> _Search:
        slope, curvature = jax.jvp(derivative(loss), (s.at,), (jnp.ones_like(s.at),))
        low, high = jnp.where(slope < 0, s.at, s.low), jnp.where(slope < 0, s.high, s.at)
        newton = jnp.where(curvature > 0, -slope / curvature, -jnp.sign(slope) * _LONGEST_STEP)
        goal = s.at + jnp.clip(newton, -_LONGEST_STEP, _LONGEST_STEP)
        goal = jnp.where((low <= goal) & (goal <= high), goal, (low + high) / 2)
        return _Search(goal, low, high, jnp.abs(goal - s.at), s.steps + 1)

    def going(s: _Search) -> Array:
        return (s.move > eps_of(start) ** 0.6) & (s.steps < _MOST_STEPS)

    first = _Search(jnp.clip(start, low, high), low, high, jnp.ones_like(start), jnp.int32(0))
    return lax.while_loop(going, step, first).at
