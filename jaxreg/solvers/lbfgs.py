"""L-BFGS under the driver, at one evaluation of the objective a step.

The directions are those of `optax.scale_by_lbfgs`, whose documentation derives them. optax's own
line search cannot be interrupted, and wastes its evaluations once rounding hides the changes in an
objective. This one brackets a length t that meets the weak Wolfe conditions on φ(t) = f(x + t p):

    φ(t) ≤ φ(0) + c₁ t φ'(0)   (sufficient decrease),        φ'(t) ≥ c₂ φ'(0)   (curvature).

p is `direction`, t is `length`, φ is `value` and φ' is `slope`.

Within bounds it is an active-set method. A step ends at the first bound that it meets. An entry
stays there while the gradient presses it outwards, and L-BFGS goes on in the other entries.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.core.limits import Interval
from jaxreg.runtime import program
from jaxreg.runtime.tracing import select
from jaxreg.solvers import driver

Inputs = TypeVar("Inputs")

_DIRECTIONS = optax.scale_by_lbfgs(memory_size=20)
_C1 = 1e-4
_C2 = 0.9
_LONGEST_MOVE = 2.0
"""The most that one step may change any entry of x."""
_MOST_TRIALS = 12
"""The lengths that may fail along one direction before the descent has stalled."""


class Problem(eqx.Module, Generic[Inputs]):
    """`objective(x, inputs)` returns a value, NaN where there is none, and its rounding error."""

    objective: Callable[[Array, Inputs], tuple[Array, Array]] = eqx.field(static=True)
    inputs: Inputs
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]
    bounds: Interval
    """Those of each entry of x. They may be infinite."""


class _LineSearch(NamedTuple):
    length: Float[Array, ""]
    """The next one to try."""
    too_short: Float[Array, ""]
    too_long: Float[Array, ""]
    trials: Int[Array, ""]

    @classmethod
    def at(cls, length: Array) -> "_LineSearch":
        return cls(length, jnp.zeros_like(length), jnp.full_like(length, jnp.inf), jnp.int32(0))

    def after_failure(self, decreased: Bool[Array, ""], longest: Array) -> "_LineSearch":
        """Expand while no length has been too long, and otherwise cut the bracket."""
        too_short = jnp.where(decreased, self.length, self.too_short)
        too_long = jnp.where(decreased, self.too_long, self.length)
        expanded = jnp.minimum(4 * self.length, longest)
        length = jnp.where(decreased, expanded, too_short + (too_long - too_short) / 3)
        return _LineSearch(length, too_short, too_long, self.trials + 1)


class State(driver.State):
    x: Float[Array, " k"]
    value: Float[Array, ""]
    direction: Float[Array, " k"]
    slope: Float[Array, ""]
    search: _LineSearch
    memory: optax.OptState
    active: Bool[Array, " k"]
    """The entries that a bound holds back."""


def _bound_ahead(x: Array, direction: Array, bounds: Interval) -> tuple[Array, Array]:
    """The bound that each entry is heading for, and the length at which it gets there."""
    bound = jnp.where(direction > 0, bounds.high, bounds.low)
    return bound, jnp.where(direction == 0, jnp.inf, (bound - x) / direction)


def _longest(x: Array, direction: Array, bounds: Interval) -> Array:
    _, room = _bound_ahead(x, direction, bounds)
    return jnp.minimum(_LONGEST_MOVE / jnp.max(jnp.abs(direction)), jnp.min(room))


def _step(p: Problem[Inputs], s: State, _: int) -> State:
    is_first = s.info.n_iter == 0  # it only evaluates the start
    length = s.search.length
    bound, room = _bound_ahead(s.x, s.direction, p.bounds)
    x = jnp.where(length >= room, bound, p.bounds.clip(s.x + length * s.direction))
    (value, rounding), gradient = jax.value_and_grad(p.objective, has_aux=True)(x, p.inputs)
    slope = jnp.sum(gradient * s.direction)

    by_value = value <= s.value + _C1 * length * s.slope
    # The last value may have been rounded down by luck, so near it the slope decides.
    by_slope = (value <= s.value + 10 * rounding) & (slope <= -0.8 * s.slope)
    decreased = (by_value | by_slope) & jnp.isfinite(slope)
    longest = _longest(s.x, s.direction, p.bounds)
    cannot_expand = (length >= 0.99 * longest) | jnp.isfinite(s.search.too_long)
    accept = is_first | (decreased & ((slope >= _C2 * s.slope) | cannot_expand))

    active = p.bounds.blocks(x, -gradient)
    gradient = jnp.where(active, 0, gradient)
    # A pair would spoil the estimate of the Hessian without positive curvature, or across a change
    # of the active set.
    sound_pair = (slope > s.slope) & jnp.all(active == s.active)
    memory = select(sound_pair, s.memory, _DIRECTIONS.init(x))
    ascent, memory = _DIRECTIONS.update(gradient, memory, x)
    direction = -jnp.where(jnp.sum(ascent * gradient) > 0, ascent, gradient)
    direction = jnp.where(active | p.bounds.blocks(x, direction), 0, direction)
    moved = State(
        s.info,
        s.size,
        x=x,
        value=value,
        direction=direction,
        slope=jnp.sum(gradient * direction),
        search=_LineSearch.at(jnp.minimum(_longest(x, direction, p.bounds), 1)),
        memory=memory,
        active=active,
    )
    stayed = eqx.tree_at(lambda s: s.search, s, s.search.after_failure(decreased, longest))
    new = select(accept, moved, stayed)

    steepest = jnp.max(jnp.abs(gradient)) + 0 * value  # NaN if the value is
    info = FitInfo.after_step(
        s.info.n_iter + 1,
        jnp.where(accept, steepest, s.info.optimality),
        tol=p.tol,
        max_iter=p.max_iter,
        stalled=new.search.trials >= _MOST_TRIALS,
    )
    # Nothing more can be gained if the whole of the predicted fall is within rounding.
    within_rounding = ~is_first & (-s.slope <= rounding) & (new.search.trials >= 2)
    return eqx.tree_at(lambda s: s.info, new, info.mark(Status.CONVERGED, within_rounding))


@program
def _start(x: Array) -> State:
    zero = jnp.zeros((), x.dtype)
    return State(
        FitInfo.of(Status.RUNNING, 0, jnp.array(jnp.inf, x.dtype)),
        size=jnp.int32(0),
        x=x,
        value=zero,
        direction=jnp.zeros_like(x),
        slope=zero,
        search=_LineSearch.at(zero),
        memory=_DIRECTIONS.init(x),
        active=jnp.zeros_like(x, bool),
    )


def minimise(p: Problem[Inputs], start: Float[Array, " k"]) -> State:
    """Descend until no entry of the projected gradient exceeds `tol`. Not differentiable."""
    return driver.run(_step, p, _start(start))
