"""FISTA with adaptive restart, on the columns of a working set.

The iteration is `solvers.prox.proximal_gradient`, which gives the sources and the symbols. This
module supplies its step sizes and its stopping rule. Column j takes the step 1 / (L Gⱼⱼ), which
makes the method blind to the columns' units. L is then the Lipschitz constant of the gradient in
columns of unit norm: the largest eigenvalue of their Gram matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import safe_divide
from jaxreg.runtime.tracing import select
from jaxreg.solvers.linear.lasso.optimality import Criterion
from jaxreg.solvers.linear.lasso.problem import Point
from jaxreg.solvers.prox import elastic_net_prox, largest_eigenvalue, proximal_gradient

Product = Callable[[Float[Array, " m"]], Float[Array, " m"]]

_MARGIN = 1.1
"""The factor by which L exceeds the power method's estimate, which is always too low."""


class Subproblem(NamedTuple):
    """The elastic net on a working set. Its loss is the quadratic about `origin` with Hessian G."""

    criterion: Criterion
    origin: Point
    gram_times: Product


class Result(NamedTuple):
    coef: Float[Array, " m"]
    n_iter: Int[Array, ""]


class _State(NamedTuple):
    extrapolated: Float[Array, " m"]
    optimiser: optax.OptState
    lipschitz: Float[Array, ""]
    optimality: Float[Array, ""]
    n_iter: Int[Array, ""]


def minimise(
    sub: Subproblem, *, goal: Float[Array, ""], n_iter: Int[Array, ""], limit: Int[Array, ""]
) -> Result:
    """Step from the origin until the optimality is at most `goal`, or `n_iter` reaches `limit`."""
    criterion, origin, gram_times = sub
    steps_a_check = profile().lasso.steps_a_check
    inverse_norm = safe_divide(1.0, criterion.norm)
    prox = elastic_net_prox(criterion.l1, criterion.l2, positive=criterion.positive)

    def fista(lipschitz: Array) -> optax.GradientTransformation:
        return proximal_gradient(inverse_norm**2 / lipschitz, prox)

    def without_momentum(coef: Array, lipschitz: Array, n_iter: Array) -> _State:
        return _State(
            extrapolated=coef,
            optimiser=fista(lipschitz).init(coef),
            lipschitz=lipschitz,
            optimality=jnp.full_like(goal, jnp.inf),
            n_iter=n_iter,
        )

    def steps_then_check(before: _State) -> _State:
        update = fista(before.lipschitz).update

        def step(_: int, s: _State) -> _State:
            gradient = gram_times(s.extrapolated - origin.coef) - origin.correlation
            change, optimiser = update(gradient, s.optimiser, s.extrapolated)
            return s._replace(extrapolated=s.extrapolated + change, optimiser=optimiser)

        after = lax.fori_loop(0, steps_a_check, step, before)
        coef = after.optimiser.iterate
        move = coef - origin.coef
        gram_times_move = gram_times(move)
        after = after._replace(
            optimality=criterion.optimality(origin.moved(coef, gram_times_move)),
            n_iter=before.n_iter + steps_a_check,
        )
        # Backtracking: a move of more curvature than L allows shows that L is too low. The steps
        # are then taken again, with L doubled.
        allowed = 1.01 * before.lipschitz * jnp.sum((move * criterion.norm) ** 2)
        again = without_momentum(before.optimiser.iterate, 2 * before.lipschitz, after.n_iter)
        return select(jnp.sum(move * gram_times_move) <= allowed, after, again)

    def unfinished(s: _State) -> Array:
        return (s.optimality > goal) & (s.n_iter < limit)

    largest = largest_eigenvalue(lambda v: inverse_norm * gram_times(inverse_norm * v), origin.coef)
    # A matrix of unit diagonal has an eigenvalue of at least 1.
    start = without_momentum(origin.coef, jnp.maximum(_MARGIN * largest, 1), n_iter)
    end = lax.while_loop(unfinished, steps_then_check, start)
    return Result(end.optimiser.iterate, end.n_iter)
