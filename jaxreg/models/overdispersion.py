"""The negative binomial's overdispersion by maximum likelihood.

The coefficients and the overdispersion take turns, each at its best for the other. Their expected
information has no cross term, so a few rounds suffice.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design import centred_sums, weighted_mean
from jaxreg.models.families import NegativeBinomial
from jaxreg.models.logarithms import stirling_rest
from jaxreg.models.sandwich import Assumptions, InverseHessian
from jaxreg.runtime import is_eager, program
from jaxreg.runtime.linalg import eps_of, matmul
from jaxreg.runtime.rehearsal import usually
from jaxreg.solvers import glm
from jaxreg.solvers.glm.problem import linear_part, stand_in
from jaxreg.solvers.implicit import Implicit
from jaxreg.solvers.scalar import derivative, scalar_minimum

_LEAST = 1e-10
"""The overdispersion that stands for 0, at a mean count of 1."""
_MOST = 1e8


class Verdict(NamedTuple):
    """How the estimation ended."""

    settled: Bool[Array, ""]
    absent: Bool[Array, ""]
    """Whether the likelihood is greatest with no overdispersion."""


class _Task(NamedTuple):
    problem: glm.Problem
    assumed: Assumptions


class _Round(NamedTuple):
    overdispersion: Float[Array, ""]
    verdict: Verdict
    steps: Int[Array, ""]
    done: Bool[Array, ""]


def at_overdispersion(p: glm.Problem, overdispersion: Array) -> glm.Problem:
    return eqx.tree_at(lambda p: p.family.overdispersion, p, overdispersion)


def _losses(task: _Task, eta: Array, log_overdispersion: Array) -> Float[Array, " n"]:
    """Minus the log-likelihood of one observation of each row.

    A row of variance weight w is the mean of w counts, whose sum is negative binomial too.
    """
    overdispersion = jnp.exp(log_overdispersion)
    p = at_overdispersion(task.problem, overdispersion)
    _, precision = task.assumed.split(p.w)
    y, eta = stand_in(p, eta, p.w > 0)
    count, size = precision * y, precision / overdispersion
    ways = stirling_rest(count + size) - stirling_rest(size) - stirling_rest(count)
    deviance = cast(NegativeBinomial, p.family).unit_deviance(y, p.link.mean(eta))
    return precision * deviance / 2 + jnp.log1p(y * overdispersion) - ways


def _mean_loss(task: _Task, eta: Array) -> Callable[[Array], Array]:
    copies, _ = task.assumed.split(task.problem.w)
    return lambda t: jnp.sum(copies * _losses(task, eta, t)) / jnp.sum(copies)


@program
def _updated(task: _Task, outcome: glm.Outcome, count: Array) -> _Round:
    """The best overdispersion at the means of a fit."""
    p = task.problem
    details = glm.details_of(p, outcome)
    old = cast(NegativeBinomial, p.family).overdispersion
    mean = weighted_mean(p.y, p.w)
    low = jnp.log(_LEAST / jnp.maximum(mean, 1))
    loss = _mean_loss(task, details.eta)
    # Near 0 the slope is all rounding, so a search never starts there.
    start = jnp.log(jnp.maximum(old, 0.01 / jnp.maximum(mean, 1)))
    found = scalar_minimum(loss, start, low, jnp.full_like(low, jnp.log(_MOST)))

    _, precision = task.assumed.split(p.w)
    y, eta = stand_in(p, details.eta, p.w > 0)
    excess_variance = jnp.sum(p.w * ((y - p.link.mean(eta)) ** 2 - y / precision))
    at_low, at_found = jax.vmap(loss)(jnp.stack([low, found]))
    absent = (excess_variance <= 0) & (at_low <= at_found + 100 * eps_of(low) * (1 + at_low))
    new = jnp.where(details.info.failed, old, jnp.exp(jnp.where(absent, low, found)))

    change_in_variance = jnp.abs(new - old) * mean / (1 + new * mean)
    settled = details.info.failed | (change_in_variance <= jnp.maximum(p.tol, 100 * eps_of(new)))
    verdict = Verdict(settled, absent & ~details.info.failed)
    return _Round(new, verdict, count + 1, done=settled | (count + 1 >= p.max_iter))


def _solve(task: _Task) -> tuple[Array, _Round]:
    def advance(last: _Round) -> _Round:
        p = at_overdispersion(task.problem, last.overdispersion)
        return _updated(task._replace(problem=p), glm.solve(p)[1], last.steps)

    state = _first_round(cast(NegativeBinomial, task.problem.family))
    if is_eager():
        state = advance(state)
        while not usually(state.done, True):
            state = advance(state)
    else:
        state = lax.while_loop(lambda state: ~state.done, advance, state)
    return state.overdispersion, state


@program
def _first_round(family: NegativeBinomial) -> _Round:
    no = jnp.bool_(False)
    return _Round(family.overdispersion, Verdict(no, no), jnp.int32(0), done=no)


def _residual(overdispersion: Array, last: _Round, task: _Task) -> Array:
    """The slope of the loss in log(overdispersion), at the coefficients that are best for it."""
    p = at_overdispersion(task.problem, overdispersion)
    point, outcome = glm.solve(p)
    eta = linear_part(p.X, outcome.state.centre, point) + p.offset
    slope = derivative(_mean_loss(task, eta))(jnp.log(overdispersion))
    return jnp.where(last.verdict.absent, overdispersion, slope)


def _inverse(rhs: Array, last: _Round, task: _Task) -> Array:
    return rhs / derivative(lambda a: _residual(a, last, task))(last.overdispersion)


def estimated(p: glm.Problem, assumed: Assumptions) -> tuple[glm.Problem, Verdict]:
    """The problem at the overdispersion of greatest likelihood, which is differentiable."""
    rule = Implicit(_solve, _residual, _inverse)
    overdispersion, last = rule(_Task(p, Assumptions(assumed.weight_type, None, None)))
    return at_overdispersion(p, overdispersion), last.verdict


class Joint(NamedTuple):
    """What the observed information of the coefficients and the overdispersion together gives."""

    inverse: InverseHessian
    """The coefficients' block of its inverse."""
    std_error: Float[Array, ""]
    """That of the overdispersion, or NaN if there is none."""
    log_likelihood: Float[Array, ""]
    nuisance: Float[Array, " n"]
    coupling: Float[Array, " r+1"]
    """With `nuisance`, as in `Scores`."""


def joint_information(
    p: glm.Problem, eta: Array, assumed: Assumptions, observed: InverseHessian, verdict: Verdict
) -> Joint:
    """Widen `observed` for the estimation of the overdispersion, by Sherman and Morrison's rule."""
    task = _Task(p, assumed)
    overdispersion = cast(NegativeBinomial, p.family).overdispersion
    t = jnp.log(overdispersion)
    copies, _ = assumed.split(p.w)

    def slopes(eta: Array, t: Array) -> Array:
        return derivative(lambda t: _losses(task, eta, t))(t)

    nuisance, curvatures = jax.jvp(lambda t: slopes(eta, t), (t,), (jnp.ones_like(t),))
    cross = jnp.where(verdict.absent, 0, copies * derivative(lambda eta: slopes(eta, t))(eta))
    information = jnp.where(verdict.absent, 1, jnp.sum(copies * curvatures))
    with_level, with_coef = jnp.sum(cross), centred_sums(p.X, observed.centre, cross)

    centre, root, level_variance = observed
    u = matmul(with_coef, root)
    beyond_level = information - level_variance * with_level**2
    beyond_all = beyond_level - jnp.sum(u**2)
    stretch = 1 / (beyond_all + jnp.sqrt(beyond_all * beyond_level))
    move = -level_variance * with_level / beyond_level * with_coef
    inverse = InverseHessian(
        centre + move,
        root + stretch * matmul(root, u)[:, None] * u[None],
        level_variance * information / beyond_level,
    )
    of_level = jnp.sqrt(inverse.level_variance) * with_level
    coupling = jnp.append(of_level, matmul(with_coef - with_level * move, inverse.root))
    return Joint(
        inverse=inverse,
        std_error=jnp.where(verdict.absent, jnp.nan, overdispersion * lax.rsqrt(beyond_all)),
        log_likelihood=-jnp.sum(copies * _losses(task, eta, t)),
        nuisance=nuisance,
        coupling=coupling / information,
    )
