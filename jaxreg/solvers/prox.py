"""Accelerated proximal gradient descent, as an optax transformation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

Prox = Callable[[Any, Any], Any]
"""`prox(point, step)` minimises penalty(x) + |x - point|² / (2 step)."""


def elastic_net_prox(l1: Any, l2: Any = 0.0, *, positive: bool = False) -> Prox:
    """The proximal map of l1 |x|₁ + l2 |x|² / 2, optionally over x ≥ 0. Its zeros are exact."""

    def shrink(x: Array, step: Array) -> Array:
        kept = x - jnp.clip(x, -jnp.inf if positive else -step * l1, step * l1)
        return kept / (1 + step * l2)

    return lambda point, step: jax.tree.map(shrink, point, step)


class ProximalState(NamedTuple):
    """`iterate` is the latest proximal point: the answer, with exact zeros."""

    iterate: Any
    momentum: Array


def proximal_gradient(
    step_size: Any, prox: Prox, *, accelerate: bool = True
) -> optax.GradientTransformation:
    """FISTA with gradient-based restart. It takes the gradient of the smooth part of the loss.

    `step_size` is a number, or a pytree like the parameters that holds a step for each entry.
    With acceleration the parameters are the look-ahead point, so read the answer from
    `state.iterate`. In `optax.chain`, put it last.
    """

    def init(params: Any) -> ProximalState:
        return ProximalState(params, jnp.ones((), jax.tree.leaves(params)[0].dtype))

    def update(
        gradient: Any, state: ProximalState, params: Any = None
    ) -> tuple[Any, ProximalState]:
        if params is None:
            raise ValueError(
                "proximal_gradient needs the parameters: update(grads, state, params)."
            )
        steps = step_size
        if eqx.is_array_like(steps):
            steps = jax.tree.map(lambda _: step_size, params)
        new = prox(jax.tree.map(lambda x, s, g: x - s * g, params, steps, gradient), steps)

        def opposition(x: Array, new: Array, old: Array, step: Array) -> Array:
            return jnp.sum((x - new) * (new - old) / jnp.where(step > 0, step, 1))

        uphill = sum(jax.tree.leaves(jax.tree.map(opposition, params, new, state.iterate, steps)))
        momentum = jnp.where((uphill > 0) | (not accelerate), 1, state.momentum)
        following = (1 + jnp.sqrt(1 + 4 * momentum**2)) / 2
        reach = (momentum - 1) / following
        updates = jax.tree.map(
            lambda x, new, old: new + reach * (new - old) - x, params, new, state.iterate
        )
        return updates, ProximalState(new, following)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
