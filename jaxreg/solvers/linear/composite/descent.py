"""Minimising a quadratic model and the penalty by accelerated proximal steps.

The iteration is `solvers.prox.proximal_gradient`, with steps that follow the Hessian's diagonal. A
penalty's concave part joins the gradient. That part lies below its tangent, so it never limits the
step.

Such steps crawl where columns are nearly collinear. So whenever they have cost about as much as a
factorisation, the solver tries a `proximal_point.leap`, and keeps it if it gains more than they.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.penalties import Penalty
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import eps_of
from jaxreg.runtime.tracing import select, when
from jaxreg.solvers.linear.composite import proximal_point
from jaxreg.solvers.linear.composite.problem import Coef, slope_of
from jaxreg.solvers.linear.composite.quadratic import Gauge, Model, steps_for
from jaxreg.solvers.prox import largest_eigenvalue, proximal_gradient

_MOST_STEPS = 3000
"""After the cost of so many proximal steps, the caller computes the gradient afresh from X."""
_LEAST_STEPS_A_LEAP = 20
_PATIENCE_IF_NOT_CONVEX = 5
"""A leap holds a concave part to its tangent and so stops short. It is tried this much later."""


class Minimum(NamedTuple):
    coef: Coef
    lipschitz: Float[Array, ""]
    """Of the gradient, in the unit of `steps_for`."""
    reach: Float[Array, ""]


class _State(NamedTuple):
    extrapolated: Coef
    optimiser: optax.OptState
    lipschitz: Float[Array, ""]
    reach: Float[Array, ""]
    optimality: Float[Array, ""]
    n_steps: Int[Array, ""]


def _steps_a_leap(model: Model) -> int | None:
    """The proximal steps that cost about as much as a factorisation, if a round has so many."""
    size = model.origin.size
    steps = size**2 * len(model.origin) // (2 * model.product_entries)
    affordable = steps < _MOST_STEPS and size <= profile().linear.largest_active_factor
    return max(steps, _LEAST_STEPS_A_LEAP) if affordable else None


def _steps_between_leaps(penalty: Penalty, cost: int | None) -> int:
    if cost is None:
        return _MOST_STEPS
    if penalty.convex:
        return cost
    return max(cost, min(_PATIENCE_IF_NOT_CONVEX * cost, _MOST_STEPS // 3))


def newton_gain(model: Model, lipschitz: Float[Array, ""]) -> Float[Array, ""]:
    """How far one Newton step from the origin lowers the objective. 0 if it is too costly."""
    if _steps_a_leap(model) is None:
        return jnp.zeros_like(lipschitz)
    reach = jnp.full_like(lipschitz, proximal_point.longest_reach(lipschitz))
    return jnp.fmax(
        proximal_point.leap(model, model.origin, reach, lipschitz, most_steps=1).gain, 0
    )


def minimise(
    model: Model, gauge: Gauge, *, goal: Array, reach: Array, insist: Bool[Array, ""]
) -> Minimum:
    """Step until no violation is above `goal`. If told to `insist`, end with the longest leap."""
    penalty, origin = model.penalty, model.origin
    steps_a_check, period = profile().lasso.steps_a_check, _steps_a_leap(model)
    step = steps_for(penalty, model.diagonal, origin)

    def fista(lipschitz: Array) -> optax.GradientTransformation:
        return proximal_gradient(step / lipschitz, penalty.prox)

    def optimality(coef: Coef) -> Array:
        rounding = 2 * eps_of(coef) * jnp.abs(coef) / gauge.unit
        return jnp.max(gauge.violations(penalty, coef, model.gradient_at(coef)) - rounding)

    def without_momentum(s: _State, coef: Coef) -> _State:
        return s._replace(extrapolated=coef, optimiser=fista(s.lipschitz).init(coef))

    def steps_then_check(before: _State) -> _State:
        update = fista(before.lipschitz).update

        def one_step(_: int, s: _State) -> _State:
            at = s.extrapolated
            gradient = model.gradient_at(at) + slope_of(penalty.concave)(at)
            change, optimiser = update(gradient, s.optimiser, at)
            return s._replace(extrapolated=at + change, optimiser=optimiser)

        before = before._replace(n_steps=before.n_steps + steps_a_check)
        after = lax.fori_loop(0, steps_a_check, one_step, before)
        old, new = before.optimiser.iterate, after.optimiser.iterate
        # Backtracking: a move of more curvature than the steps allow for is taken again.
        move = new - old
        allowed = 1.01 * before.lipschitz * jnp.sum(move**2 / step)
        again = without_momentum(before._replace(lipschitz=2 * before.lipschitz), old)
        is_safe = jnp.sum(move * model.hessian_times(move)) <= allowed
        return select(is_safe, after._replace(optimality=optimality(new)), again)

    def unfinished(s: _State) -> Array:
        return (s.optimality > goal) & (s.n_steps < _MOST_STEPS)

    def cycle(before: _State) -> _State:
        end = before.n_steps + _steps_between_leaps(penalty, period)
        after = lax.while_loop(
            lambda s: unfinished(s) & (s.n_steps < end), steps_then_check, before
        )
        if period is None:
            return after

        def leap(s: _State) -> _State:
            coef = s.optimiser.iterate
            reach = jnp.where(s.optimality <= goal, proximal_point.longest_reach(coef), s.reach)
            found = proximal_point.leap(model, coef, reach, s.lipschitz)
            s = s._replace(reach=found.reach, n_steps=s.n_steps + period * found.n_factorisations)
            moved = without_momentum(s, found.coef)._replace(optimality=optimality(found.coef))
            rival = model.change(coef, model.gradient_at(coef), before.optimiser.iterate)
            # At the very end, rounding hides the gain, and only the optimality shows it.
            is_level = found.gain >= -8 * eps_of(coef) * jnp.abs(penalty(coef))
            is_closer = is_level & (moved.optimality < s.optimality / 2)
            return select((found.gain > jnp.abs(rival)) | is_closer, moved, s)

        return when(unfinished(after) | insist, leap, after)

    def balanced(v: Array) -> Array:
        root = jnp.sqrt(step)
        return (root * model.hessian_times(root * v.reshape(origin.shape))).ravel()

    lipschitz = jnp.maximum(1.1 * largest_eigenvalue(balanced, origin.ravel()), 1)
    unknown = jnp.full_like(goal, jnp.inf)
    start = _State(origin, fista(lipschitz).init(origin), lipschitz, reach, unknown, jnp.int32(0))
    end = lax.while_loop(unfinished, cycle, start)
    return Minimum(end.optimiser.iterate, end.lipschitz, end.reach)
