"""A penalty plus a quadratic model of the loss, minimised by proximal steps.

The iteration is `solvers.prox.proximal_gradient`, with steps that follow the Hessian's diagonal. A
penalty's concave part joins the gradient. That part lies below its tangent, so it never limits the
step.

Proximal steps crawl where columns are nearly collinear. So whenever they have cost about as much as
a factorisation, the solver tries one step of Newton's method on their fixed-point equation

    β - prox(β - t ∇f(β), t) = 0,

which is exact once the zeros and the signs are right. It is kept only if it lowers the objective.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxreg.penalties import Penalty
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import add_diagonal, eps_of, per_row
from jaxreg.runtime.tracing import select, when
from jaxreg.solvers.linear.composite.problem import Coef, slope_of
from jaxreg.solvers.prox import largest_eigenvalue, proximal_gradient

_MOST_STEPS = 3000
"""After so many proximal steps, the caller computes the gradient afresh from X."""
_LEAST_STEPS_A_NEWTON_STEP = 20
_LONG = 1000
"""A long proximal step, in units of the usual one."""
_NEWTON_LENGTHS = 24
"""Newton's step is tried whole, and halved up to so many times."""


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

    @property
    def steps_a_newton_step(self) -> int | None:
        """The proximal steps that cost about as much, or None if a round has too few."""
        size = self.origin.size
        steps = size**2 * len(self.origin) // (2 * self.product_entries)
        affordable = steps < _MOST_STEPS and size <= profile().linear.largest_active_factor
        return max(steps, _LEAST_STEPS_A_NEWTON_STEP) if affordable else None

    def change(self, coef: Coef, gradient: Coef, new: Coef) -> Float[Array, ""]:
        """The rise of the objective from `coef`, where the model has that gradient, to `new`."""
        move = new - coef
        in_loss = jnp.sum(move * (gradient + self.hessian_times(move) / 2))
        return in_loss + (self.penalty(new) - self.penalty(coef))

    def gradient_at(self, coef: Coef) -> Coef:
        return self.gradient + self.hessian_times(coef - self.origin)


class _State(NamedTuple):
    extrapolated: Coef
    optimiser: optax.OptState
    lipschitz: Float[Array, ""]
    optimality: Float[Array, ""]
    n_steps: Int[Array, ""]


def _newton_direction(model: Model, coef: Coef, gradient: Coef, step: Array) -> Coef:
    """Newton's step on the fixed-point equation, for proximal steps of that size."""
    penalty = model.penalty
    fixed, prox_jacobian = jax.linearize(
        lambda point: penalty.prox(point, step), forward(penalty, coef, gradient, step)
    )
    # The jitter gives a direction where columns are collinear.
    jitter = eps_of(coef) * per_row(model.diagonal, coef)
    diagonal = slope_of(slope_of(penalty.concave))(coef) + jitter
    root = jnp.sqrt(step)  # the unknowns are in this unit, which balances the Jacobian

    def column(unit: Array) -> Array:
        move = root * unit.reshape(coef.shape)
        bend = step * (model.hessian_times(move) + diagonal * move)
        return (((move - prox_jacobian(move)) + prox_jacobian(bend)) / root).ravel()

    jacobian = jax.vmap(column, out_axes=1)(jnp.eye(coef.size, dtype=coef.dtype))
    jacobian = add_diagonal(jacobian, jnp.diagonal(jacobian) == 0)  # for a constant column
    return root * jnp.linalg.solve(jacobian, ((fixed - coef) / root).ravel()).reshape(coef.shape)


def _newton_step(
    model: Model, coef: Coef, lipschitz: Array, is_long: Bool[ArrayLike, ""]
) -> tuple[Coef, Float[Array, ""]]:
    """The best proximal step from points along Newton's direction, or else `coef`; and its gain.

    Any step size has the same fixed points. A long one is bolder in guessing the zeros, and keeps a
    small gradient from being lost in the rounding of `coef`.
    """
    penalty, gradient = model.penalty, model.gradient_at(coef)
    step = steps_for(penalty, model.diagonal, coef)
    short = step / lipschitz
    direction = _newton_direction(model, coef, gradient, jnp.where(is_long, _LONG * step, short))
    along = model.hessian_times(direction)
    before = penalty(coef)

    def attempt(length: Array) -> tuple[Coef, Array]:
        new = descended(penalty, coef + length * direction, gradient + length * along, short)
        # Rounding must neither hide a whole step's gain, nor invent one for a very long step.
        doubt = eps_of(coef) * (jnp.sum((new - coef) ** 2 / step) - 4 * length * jnp.abs(before))
        return new, model.change(coef, gradient, new) + doubt

    lengths = 0.5 ** jnp.arange(_NEWTON_LENGTHS, dtype=coef.dtype)
    candidates, changes = jax.vmap(attempt)(lengths)
    best = jnp.argmin(jnp.where(jnp.isnan(changes), jnp.inf, changes))
    gain = jnp.fmax(-changes[best] - 8 * eps_of(coef) * jnp.abs(before), 0)
    return jnp.where(changes[best] < 0, candidates[best], coef), gain


def newton_gain(model: Model, lipschitz: Float[Array, ""]) -> Float[Array, ""]:
    """How far one Newton step from the origin lowers the objective. 0 if it is too costly."""
    if model.steps_a_newton_step is None:
        return jnp.zeros_like(lipschitz)
    return _newton_step(model, model.origin, lipschitz, is_long=True)[1]


def minimise(
    model: Model, gauge: Gauge, goal: Float[Array, ""], insist: Bool[Array, ""]
) -> tuple[Coef, Float[Array, ""]]:
    """Step until no violation is above `goal`, and if told to `insist`, end with a Newton step.

    Returns:
        The coefficients, and the Lipschitz constant of the gradient in the unit of the steps.
    """
    penalty, origin = model.penalty, model.origin
    steps_a_check = profile().lasso.steps_a_check
    step = steps_for(penalty, model.diagonal, origin)
    root = jnp.sqrt(step)

    def fista(lipschitz: Array) -> optax.GradientTransformation:
        return proximal_gradient(step / lipschitz, penalty.prox)

    def optimality(coef: Coef) -> Array:
        rounding = 2 * eps_of(coef) * jnp.abs(coef) / gauge.unit
        return jnp.max(gauge.violations(penalty, coef, model.gradient_at(coef)) - rounding)

    def without_momentum(coef: Coef, lipschitz: Array, n_steps: Array) -> _State:
        unknown = jnp.full_like(goal, jnp.inf)
        return _State(coef, fista(lipschitz).init(coef), lipschitz, unknown, n_steps)

    def steps_then_check(before: _State) -> _State:
        update = fista(before.lipschitz).update

        def one_step(_: int, s: _State) -> _State:
            at = s.extrapolated
            gradient = model.gradient_at(at) + slope_of(penalty.concave)(at)
            change, optimiser = update(gradient, s.optimiser, at)
            return s._replace(extrapolated=at + change, optimiser=optimiser)

        after = lax.fori_loop(0, steps_a_check, one_step, before)
        old, new = before.optimiser.iterate, after.optimiser.iterate
        after = after._replace(optimality=optimality(new), n_steps=before.n_steps + steps_a_check)
        # Backtracking: a move of more curvature than the steps allow for is taken again.
        move = new - old
        allowed = 1.01 * before.lipschitz * jnp.sum(move**2 / step)
        again = without_momentum(old, 2 * before.lipschitz, after.n_steps)
        return select(jnp.sum(move * model.hessian_times(move)) <= allowed, after, again)

    def unfinished(s: _State) -> Array:
        return (s.optimality > goal) & (s.n_steps < _MOST_STEPS)

    def cycle(before: _State) -> _State:
        period = model.steps_a_newton_step
        end = before.n_steps + (period or _MOST_STEPS)
        after = lax.while_loop(
            lambda s: unfinished(s) & (s.n_steps < end), steps_then_check, before
        )
        if period is None:
            return after

        def newton(s: _State) -> _State:
            coef, is_near = s.optimiser.iterate, s.optimality <= goal
            is_long = is_near | (s.n_steps // period % 2 == 0)
            new, gain = _newton_step(model, coef, s.lipschitz, is_long)
            moved = without_momentum(new, s.lipschitz, s.n_steps)
            moved = moved._replace(optimality=optimality(new))
            # A small gain is not worth the momentum.
            rival = model.change(coef, model.gradient_at(coef), before.optimiser.iterate)
            return select((moved.optimality <= goal) | (gain > jnp.abs(rival)), moved, s)

        return when(unfinished(after) | insist, newton, after)

    def balanced(v: Array) -> Array:
        return (root * model.hessian_times(root * v.reshape(origin.shape))).ravel()

    lipschitz = jnp.maximum(1.1 * largest_eigenvalue(balanced, origin.ravel()), 1)
    start = without_momentum(origin, lipschitz, jnp.int32(0))
    end = lax.while_loop(unfinished, cycle, start)
    return end.optimiser.iterate, end.lipschitz
