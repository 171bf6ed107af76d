"""Solving the dual differentiably, and finding the tube that goes with its solution."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.core.info import FitInfo, Status
from jaxreg.kernels.product import tiled_product
from jaxreg.runtime import program
from jaxreg.runtime.rehearsal import usually
from jaxreg.runtime.tracing import is_traced
from jaxreg.solvers.implicit import Implicit
from jaxreg.solvers.svr import active_set, dual
from jaxreg.solvers.svr.active_set import ActiveSet, Unknowns
from jaxreg.solvers.svr.dual import Problem
from jaxreg.solvers.svr.schedule import minimise


class Solution(NamedTuple):
    a: Float[Array, " n"]
    """The fit's coefficients: the duals, plus any `centre`."""
    intercept: Float[Array, ""]
    epsilon: Float[Array, ""]
    info: FitInfo
    """Its `optimality` is `dual.violation`."""


def solve(problem: Problem) -> Solution:
    """The optimum, which is differentiable in the problem."""
    unknowns, active = Implicit(_optimum, active_set.residual, active_set.inverse)(problem)
    solution = _with_tube(unknowns, active, problem)
    status = usually(active.info.status, Status.CONVERGED)
    if is_traced(status) or int(status) >= Status.RUNNING:
        solution = _no_worse_than_a_constant(solution, active, problem)
    return solution


def _optimum(p: Problem) -> tuple[Unknowns, ActiveSet]:
    return active_set.classify(p, minimise(p))


@program
def _with_tube(unknowns: Unknowns, active: ActiveSet, p: Problem) -> Solution:
    a = p.coefficients(active.all_duals(unknowns, p))

    def middles_of_intervals() -> Array:
        """A group with no free row takes the middle of the interval that its two ends allow."""
        ends = active.ends.ravel()
        residuals = p.y[ends] - tiled_product(p.K.kernel, p.K.X[ends], p.K.X, a)
        return jnp.mean(residuals.reshape(2, 2) - p.l1_weight * active.end_signs, axis=1)

    is_settled = active.has_free[0] & (active.has_free[1] | ~active.by_sign)
    middles = lax.cond(is_settled, lambda: unknowns.multipliers, middles_of_intervals)
    first, second = jnp.where(active.has_free, unknowns.multipliers, middles)
    return Solution(
        a=a,
        intercept=jnp.where(active.by_sign, (first + second) / 2, first),
        epsilon=jnp.where(active.by_sign, jnp.maximum((first - second) / 2, 0), p.l1_weight),
        info=active.info,
    )


@program
def _no_worse_than_a_constant(solution: Solution, active: ActiveSet, p: Problem) -> Solution:
    """Replace an unfinished fit by the best constant, if that has the lower primal objective."""
    y, bound, epsilon = lax.stop_gradient((p.y, p.bound, solution.epsilon))
    tilt = 0 if p.centre is None else lax.stop_gradient(p.centre)

    def loss(error: Array) -> Array:
        return jnp.sum(bound * jnp.maximum(jnp.abs(error) - epsilon, 0) + tilt * error)

    def minus_slope(constant: Array) -> Array:
        return jnp.sum(bound * jnp.sign(y - constant) * (jnp.abs(y - constant) > epsilon) + tilt)

    reach = jnp.max(jnp.abs(y) * (bound > 0))
    constant = dual.bisect(minus_slope, -reach, reach, jnp.finfo(y.dtype).nmant)
    penalty = jnp.abs(jnp.sum(solution.a * (y - active.residual))) / 2
    # The residuals of a badly scaled fit are uncertain, and that counts against it.
    doubt = jnp.sum(bound) * dual.rounding(solution.a, p.K.diagonal())
    primal = penalty + loss(active.residual - solution.intercept) + doubt
    is_worse = ~active.info.converged & (primal > loss(y - constant))
    return solution._replace(
        a=jnp.where(is_worse, 0, solution.a),
        intercept=jnp.where(is_worse, constant, solution.intercept),
    )
