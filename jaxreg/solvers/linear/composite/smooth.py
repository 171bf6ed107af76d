"""The fit for a smooth loss, and its derivative.

A solution is a fixed point of the proximal step, so F(β) = β - prox(β - t ∇f(β), t) is 0. With K
the Hessian of f, and S the Jacobian of prox times t, which is symmetric,

    ∂F/∂β = I - S (1/t - K).

To solve (∂F/∂β) x = r, put x = r + S z. That leaves a symmetric system,

    (S - S (1/t - K) S) z = S (1/t - K) r,

in the coefficients that prox lets move. JAX finds S from `prox`, so this holds for any penalty.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.design import columns
from jaxreg.runtime import program
from jaxreg.runtime.linalg import add_diagonal, inner_products, matmul
from jaxreg.solvers import driver
from jaxreg.solvers.active_set import solve_active
from jaxreg.solvers.implicit import Implicit
from jaxreg.solvers.linear.composite import newton, quadratic
from jaxreg.solvers.linear.composite.curvature import Curvature, curvature_at
from jaxreg.solvers.linear.composite.problem import (
    Centred,
    Coef,
    Misfit,
    PerTarget,
    Problem,
    Result,
    Rows,
    slope_of,
)


class Solution(NamedTuple):
    coef: Coef
    level: PerTarget


class Details(eqx.Module):
    frame: newton.Frame
    state: newton.State
    curvature: Curvature | None = None
    step: Array | None = None


def _solve(p: Problem) -> tuple[Solution, Details]:
    frame, state = newton.start(p)
    state = driver.run(newton.step, (p, frame), state, newton.capacities(p))
    return Solution(state.point.coef, state.point.level), Details(frame, state)


def _with_curvature(details: Details, p: Problem) -> Details:
    frame, point = details.frame, details.state.point
    A = Centred(p.X, frame.moments.centre)
    curvature = curvature_at(A, frame.misfit, point.residual, 0.0, p.fit_intercept)
    step = quadratic.steps_for(p.penalty, curvature.diagonal(A), point.coef)
    return Details(frame, details.state, curvature, step)


def _misfit_and_residual(
    solution: Solution, frame: newton.Frame, p: Problem
) -> tuple[Misfit, Rows]:
    fit = Centred(p.X, frame.moments.centre).times(solution.coef)
    residual = p.y - frame.origin[None] - solution.level[None] - fit
    return Misfit(p.loss, p.w / jnp.sum(p.w), frame.misfit.least_scale), residual


def _conditions(solution: Solution, details: Details, p: Problem) -> Solution:
    """F, with the gradient reduced so that it does not move with the level, and the level's own."""
    assert details.curvature is not None and details.step is not None
    misfit, residual = _misfit_and_residual(solution, details.frame, p)
    force = -misfit.weighted(misfit.slope(residual, misfit.scale(residual)))
    gradient = Centred(p.X, details.frame.moments.centre).transposed_times(force)
    level_gradient = jnp.sum(force, axis=0)
    gradient = details.curvature.reduced(gradient, level_gradient)
    return Solution(
        coef=solution.coef - quadratic.descended(p.penalty, solution.coef, gradient, details.step),
        level=level_gradient if p.fit_intercept else solution.level,
    )


def _loss_block(details: Details, p: Problem, index: Int[Array, " m"]) -> Float[Array, "m m"]:
    """The loss's Hessian at some entries of the flattened coefficients."""
    assert details.curvature is not None
    h, coupling = details.curvature.h, details.curvature.coupling
    feature, target = jnp.divmod(index, details.state.point.level.size)
    A = columns(p.X, feature) - details.frame.moments.centre[feature][None]
    if h.ndim == 1:
        h, coupling = h[:, None], coupling[feature]
    else:
        h, coupling = h[:, target], coupling[feature, :, target]
    block = inner_products(h * A, A) - matmul(coupling, coupling.T)
    return jnp.where(target[:, None] == target[None], block, 0)


def _inverse(rhs: Solution, details: Details, p: Problem) -> Solution:
    curvature, step, point = details.curvature, details.step, details.state.point
    assert curvature is not None and step is not None
    shape, size = point.coef.shape, point.coef.size
    gradient = curvature.reduced(point.gradient, point.level_gradient)
    stepped = quadratic.forward(p.penalty, point.coef, gradient, step)
    _, prox_jacobian = jax.linearize(lambda z: p.penalty.prox(z, step), stepped)
    steps = jnp.broadcast_to(step, shape).ravel()
    beside_loss = 1 / steps - slope_of(slope_of(p.penalty.concave))(point.coef).ravel()

    def S(v: Array) -> Array:
        return prox_jacobian((steps * v).reshape(shape)).ravel()

    def slack(v: Array) -> Array:
        """(1/t - K) v."""
        in_loss = curvature.times(Centred(p.X, details.frame.moments.centre), v.reshape(shape))
        return beside_loss * v - in_loss.ravel()

    def product(z: Array) -> Array:
        return S(z - slack(S(z)))

    def block(index: Int[Array, " m"]) -> Float[Array, "m m"]:
        def column(i: Array) -> Array:
            return S(jax.nn.one_hot(i, size, dtype=steps.dtype))[index]

        is_padding = (index == index[0]).at[0].set(False)
        S_block = lax.map(column, index, batch_size=256)
        S_block = jnp.where(is_padding[:, None] | is_padding[None], 0, S_block)
        slack_block = add_diagonal(-_loss_block(details, p, index), beside_loss[index])
        return S_block - matmul(S_block, matmul(slack_block, S_block))

    def solve(_: object, b: Array) -> Array:
        patternless = 2 + jnp.cos(jnp.arange(size, dtype=steps.dtype) ** 2)
        return solve_active(block, product, S(patternless) != 0, b[:, None], lambda: steps)[:, 0]

    r = rhs.coef.ravel()
    z = lax.custom_linear_solve(product, S(slack(r)), solve, symmetric=True)
    coef = (r + S(z)).reshape(shape)
    return Solution(coef, curvature.level_move(coef, -rhs.level) if p.fit_intercept else rhs.level)


_differentiable = Implicit(_solve, _conditions, _inverse, symmetric=False, prepare=_with_curvature)


@program
def _result(solution: Solution, details: Details, p: Problem) -> Result:
    frame, scale = details.frame, None
    shift = matmul(frame.moments.centre, solution.coef)
    if p.fit_scale:
        misfit, residual = _misfit_and_residual(solution, frame, p)
        scale = misfit.scale(residual)
    return Result(solution.coef, frame.origin + solution.level - shift, scale, details.state.info)


def solve(problem: Problem) -> Result:
    """The minimum, which is local if the penalty is not convex."""
    return _result(*_differentiable(problem), problem)
