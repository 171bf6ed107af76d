"""Kernel regression under a smooth convex loss, by a damped Newton method.

    minimise  Σ w loss(r) + alpha aᵀKa / 2,   where r = y - K a - b

With ψ for the loss's slope, the optimum solves

    alpha a - w ψ(r) = 0,   Σa = 0.

The Jacobian of these equations is the matrix of `system`, with the weights h = w ψ'(r). So a step
is one fit of kernel ridge, followed by a line search.

A robust loss is straight at most residuals of a poor fit, and Newton's step then goes too far. So
ψ'(r) is raised to at least `damping` times ψ(r) / r. A damping of 1 is iteratively reweighted least
squares, and it falls while the line search accepts whole steps.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.design.products import weighted_mean
from jaxreg.kernels import Kernel
from jaxreg.kernels.product import tiled_product
from jaxreg.losses import Loss
from jaxreg.runtime import program
from jaxreg.runtime.cholesky import cho_solve
from jaxreg.runtime.linalg import eps_of, safe_divide
from jaxreg.solvers import driver
from jaxreg.solvers.implicit import Implicit
from jaxreg.solvers.kernel import system
from jaxreg.solvers.kernel.factoring import Factor, Regularised, factor
from jaxreg.solvers.svr import dual
from jaxreg.solvers.svr.newton import line_search

_PATIENCE = 5
"""The steps that may be lost in rounding, with no new least violation, before the solver stops."""
_NOTABLE_MOVE = 4
"""A step is lost in rounding unless it moves a prediction by this many times their error."""

Solution = tuple[Float[Array, " n"], Float[Array, ""]]
"""a and b."""


class Problem(eqx.Module):
    """`tol` bounds `_violation`. Both are in the units of y, whose `spread` is positive."""

    kernel: Kernel
    loss: Loss
    X: Float[Array, "n d"]
    y: Float[Array, " n"]
    w: Float[Array, " n"]
    alpha: Float[Array, ""]
    spread: Float[Array, ""]
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]

    def slope(self, r: Array) -> Array:
        return jax.grad(lambda r: jnp.sum(self.loss(r)))(r)

    def curvature(self, r: Array) -> Array:
        return jax.jvp(self.slope, (r,), (jnp.ones_like(r),))[1]

    def curvature_within(self, r: Array, reach: Array) -> Array:
        """The mean curvature between r - reach and r + reach."""
        return (self.slope(r + reach) - self.slope(r - reach)) / (2 * reach)

    def predictions(self, solution: Solution) -> Float[Array, " n"]:
        a, b = solution
        return tiled_product(self.kernel, self.X, self.X, a) + b


class _State(driver.State):
    solution: Solution
    residual: Float[Array, " n"]
    """0 for a row of weight 0, whose own might overflow the loss."""
    damping: Float[Array, ""]
    least_violation: Float[Array, ""]
    idle_steps: Int[Array, ""]


def _violation(p: Problem, a: Array, r: Array, tol: Array) -> Array:
    """A backward error: about how far the data must move for the fit to be exact.

    A target moves by this much, or a weight by this much over the spread, as a share of itself.
    """
    slope = p.slope(r)
    usual = p.spread * p.curvature_within(jnp.zeros_like(p.spread), p.spread)
    typical = weighted_mean(jnp.minimum(jnp.abs(slope), usual), p.w)
    allowance = jnp.abs(p.curvature_within(r, tol)) + (jnp.abs(slope) + typical) / p.spread
    allowance = jnp.maximum(p.w * allowance, jnp.finfo(a.dtype).tiny)
    by_row = jnp.abs(p.alpha * a - p.w * slope) / allowance
    return jnp.maximum(jnp.max(by_row), p.alpha * jnp.abs(jnp.sum(a)) / jnp.sum(allowance))


def _solver(p: Problem, h: Array, f: Factor) -> Callable[[Solution], Solution]:
    """Solves with the Jacobian at the weights h, given the factor for those."""
    ridge = system.Problem(p.kernel, p.X, p.y[:, None], h, p.alpha, fit_intercept=True)

    def solve(rhs: Solution) -> Solution:
        columns = rhs[0][:, None], rhs[1][None]
        a, b = system.inverse(columns, ridge, f.jitter, functools.partial(cho_solve, f.L))
        return a[:, 0], b[0]

    return solve


def _damped_weights(p: Problem, state: _State) -> Float[Array, " n"]:
    r = state.residual
    curvature = p.curvature(r)
    curvature = jnp.where(jnp.isfinite(curvature), curvature, p.curvature_within(r, p.tol))
    secant = safe_divide(p.slope(r), r)
    # This floor is nothing beside alpha, but keeps the intercept's equation from being 0 = 0.
    trace = jnp.sum(jnp.where(p.w > 0, p.w * p.kernel.diag(p.X), 0))
    floor = eps_of(r) ** 0.5 * p.alpha / jnp.where(trace > 0, trace, 1)
    return p.w * jnp.maximum(jnp.maximum(curvature, state.damping * secant), floor)


@program
def _start(p: Problem) -> _State:
    infinite = jnp.full_like(p.tol, jnp.inf)
    return _State(
        FitInfo.of(Status.RUNNING, 0, infinite),
        size=jnp.int32(0),
        solution=(jnp.zeros_like(p.y), jnp.zeros_like(p.tol)),
        residual=jnp.where(p.w > 0, p.y, 0),
        damping=jnp.ones_like(p.tol),
        least_violation=infinite,
        idle_steps=jnp.int32(0),
    )


def _step(p: Problem, state: _State, capacity: int) -> _State:
    (a, b), r = state.solution, state.residual
    present = p.w > 0
    h = _damped_weights(p, state)
    f = factor(Regularised(p.kernel, p.X, h, p.alpha))
    da, db = _solver(p, h, f)((p.w * p.slope(r) - p.alpha * a, -jnp.sum(a)))
    move = jnp.where(present, p.predictions((da, db)), 0)

    def objective_slope(t: Array) -> Array:
        return jnp.sum(move * (p.alpha * (a + t * da) - p.w * p.slope(r - t * move)))

    noise = dual.rounding(a, jnp.where(present, p.kernel.diag(p.X), 0)) + eps_of(a) * p.spread
    reach = jnp.max(jnp.abs(move)) / (_NOTABLE_MOVE * noise)
    # The objective does not see what K maps to 0, but the equations do.
    t = jnp.where(reach <= 1, 1, line_search(objective_slope, like=b))
    is_lost = t * reach <= 1
    a, b = a + t * da, b + t * db

    predictions = jnp.where(present, p.predictions((a, b)), 0)
    r = jnp.where(present, p.y - predictions, 0)
    tol = jnp.maximum(p.tol, dual.ROUNDING_UNITS * eps_of(a) * jnp.max(jnp.abs(predictions)))
    violation = _violation(p, a, r, tol)
    idle_steps = jnp.where(violation < state.least_violation / 2, 0, state.idle_steps + is_lost)
    info = FitInfo.after_step(
        state.info.n_iter + 1, violation, tol, p.max_iter, stalled=idle_steps >= _PATIENCE
    )
    return _State(
        info.mark(Status.NOT_POSITIVE_DEFINITE, f.info.failed),
        size=state.size,
        solution=(a, b),
        residual=r,
        damping=jnp.where(t > 0.5, state.damping / 10, jnp.clip(4 * state.damping, 1e-4, 1)),
        least_violation=jnp.minimum(violation, state.least_violation),
        idle_steps=idle_steps,
    )


class _Ending(eqx.Module):
    """How the solver ended, and what a derivative adds to that."""

    info: FitInfo
    residual: Float[Array, " n"]
    factor: Factor | None = None


def _solve(p: Problem) -> tuple[Solution, _Ending]:
    state = driver.run(_step, p, _start(p))
    return state.solution, _Ending(state.info, state.residual)


def _equations(solution: Solution, ending: _Ending, p: Problem) -> Solution:
    a, _ = solution
    return p.alpha * a - p.w * p.slope(p.y - p.predictions(solution)), jnp.sum(a)


def _with_factor(ending: _Ending, p: Problem) -> _Ending:
    h = p.w * p.curvature(ending.residual)
    return _Ending(ending.info, ending.residual, factor(Regularised(p.kernel, p.X, h, p.alpha)))


def _inverse(rhs: Solution, ending: _Ending, p: Problem) -> Solution:
    assert ending.factor is not None
    a, b = _solver(p, p.w * p.curvature(ending.residual), ending.factor)(rhs)
    # With jitter, it would be the derivative of another problem.
    trust = jnp.where(ending.factor.info.status == Status.CONVERGED, 1, jnp.nan).astype(a.dtype)
    return a * trust, b * trust


def solve(problem: Problem) -> tuple[Solution, FitInfo]:
    """The optimum, which is differentiable in the problem."""
    rule = Implicit(_solve, _equations, _inverse, symmetric=False, prepare=_with_factor)
    solution, ending = rule(problem)
    return solution, ending.info
