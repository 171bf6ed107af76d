"""Accelerated proximal gradient descent, as an optax transformation.

The method is FISTA (Beck and Teboulle, "A Fast Iterative Shrinkage-Thresholding Algorithm for
Linear Inverse Problems", SIAM Journal on Imaging Sciences 2, 2009). For a smooth loss f:

    xₖ = prox(yₖ - step ∇f(yₖ), step)
    tₖ₊₁ = (1 + √(1 + 4 tₖ²)) / 2
    yₖ₊₁ = xₖ + (tₖ - 1) / tₖ₊₁ (xₖ - xₖ₋₁)

x is `iterate`, t is `momentum`, and the extrapolated point y is optax's `params`. Where the last
move went uphill, that is (yₖ - xₖ)·(xₖ - xₖ₋₁) > 0, t returns to 1. This is the gradient restart of
O'Donoghue and Candès, "Adaptive Restart for Accelerated Gradient Schemes".
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from jaxreg.runtime.linalg import safe_divide

_POWER_STEPS = 12

Prox = Callable[[PyTree, PyTree], PyTree]
"""`prox(point, step)` minimises penalty(x) + |x - point|² / (2 step)."""


def elastic_net_prox(l1: ArrayLike, l2: ArrayLike = 0.0, *, positive: bool = False) -> Prox:
    """The proximal map of l1 |x|₁ + l2 |x|² / 2: a soft threshold, whose zeros are exact.

    Args:
        l1: The weight of the L1 term: a number, or an array that broadcasts against each leaf.
        l2: The weight of the L2 term, likewise.
        positive: Whether to keep x ≥ 0.
    """

    def shrink(x: Array, step: Array) -> Array:
        kept = x - jnp.clip(x, -jnp.inf if positive else -step * l1, step * l1)
        return kept / (1 + step * l2)

    return lambda point, step: jax.tree.map(shrink, point, step)


class ProximalState(NamedTuple):
    """`iterate` is the latest proximal point: the answer, with exact zeros."""

    iterate: PyTree
    momentum: Array


class ScheduledProximalState(NamedTuple):
    """`ProximalState`, with the count of updates at which a schedule is read."""

    iterate: PyTree
    momentum: Array
    n_updates: Array


def proximal_gradient(
    step_size: PyTree, prox: Prox, *, accelerate: bool = True
) -> optax.GradientTransformation:
    """FISTA with gradient-based restart. It takes the gradient of the smooth part of the loss.

    With acceleration the parameters are the extrapolated point, so read the answer from
    `state.iterate`. In `optax.chain`, put it last.

    Args:
        step_size: A number, a pytree like the parameters that holds a step for each entry, or a
            schedule that maps the count of updates to either.
        prox: `prox(point, step)` minimises penalty(x) + |x - point|² / (2 step), over pytrees
            like the parameters. `elastic_net_prox` makes one.
        accelerate: Whether to extrapolate. Without that, the method is plain ISTA.
    """

    def init(params: PyTree) -> optax.OptState:
        # A copy, so that the parameters and the state can both be donated.
        iterate = jax.tree.map(jnp.copy, params)
        momentum = jnp.ones((), jnp.result_type(float, *jax.tree.leaves(iterate)))
        if _is_schedule(step_size, params):
            return ScheduledProximalState(iterate, momentum, jnp.zeros((), jnp.int32))
        return ProximalState(iterate, momentum)

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, **unused: object
    ) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError(
                "proximal_gradient needs the parameters: update(grads, state, params)."
            )
        steps = step_size
        if isinstance(state, ScheduledProximalState):
            steps = step_size(state.n_updates)
            state = state._replace(n_updates=optax.safe_increment(state.n_updates))
        if eqx.is_array_like(steps):
            steps = jax.tree.map(lambda _, step=steps: step, params)
        descended = jax.tree.map(lambda y, step, g: y - step * g, params, steps, gradient)
        iterate = jax.tree.map(_in_dtype_of, prox(descended, steps), params)

        def slope_along_move(y: Array, x: Array, old_x: Array, step: Array) -> Array:
            return jnp.sum((y - x) * (x - old_x) / jnp.where(step > 0, step, 1))

        slopes = jax.tree.map(slope_along_move, params, iterate, state.iterate, steps)
        went_uphill = sum(jax.tree.leaves(slopes)) > 0
        momentum = jnp.where(went_uphill | (not accelerate), 1, state.momentum)
        next_momentum = (1 + jnp.sqrt(1 + 4 * momentum**2)) / 2
        extrapolation = (momentum - 1) / next_momentum

        def to_next_y(y: Array, x: Array, old_x: Array) -> Array:
            return x + _in_dtype_of(extrapolation, y) * (x - old_x) - y

        updates = jax.tree.map(to_next_y, params, iterate, state.iterate)
        return updates, state._replace(iterate=iterate, momentum=next_momentum)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def largest_eigenvalue(product: Callable[[Array], Array], like: Array) -> Array:
    """The power method's estimate, which is never too high, for vectors shaped `like`."""

    def power(_: int, v: Array) -> Array:
        return product(safe_divide(v, jnp.linalg.norm(v)))

    patternless = jnp.cos(jnp.arange(len(like), dtype=like.dtype) ** 2) + 0.5
    return jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, power, patternless))


def _is_schedule(step_size: PyTree, params: PyTree) -> bool:
    """A pytree of steps may be callable too, if the parameters are a module."""
    is_function = jax.tree_util.all_leaves([step_size])
    like_params = jax.tree.structure(step_size) == jax.tree.structure(params)  # type: ignore[operator]
    return callable(step_size) and (is_function or not like_params)


def _in_dtype_of(value: Array, like: Array) -> Array:
    return jnp.asarray(value, jnp.result_type(like))
