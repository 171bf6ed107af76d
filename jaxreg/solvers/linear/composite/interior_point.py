"""Mehrotra's predictor-corrector method for a quadratic plus a sum of hinges.

With t = target - A θ, it minimises

    θᵀQ θ / 2 + qᵀθ + Σ low t + Σ weight max(t, 0).

Each t is split into its parts `over - under`, and has a multiplier `low + weight * pull`, where
`pull` and `rest = 1 - pull` are positive. The central path is

    Q θ + q = Aᵀ(low + weight pull),   over rest = μ,   under pull = μ.

A Newton step towards it solves with Q + Aᵀ diag(weight D) A, for D = 1 / (over / rest + under /
pull). So a step costs one Gram matrix. Each hinge has its own μ: a common one times its `softness`.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.design import gram
from jaxreg.runtime import program
from jaxreg.runtime.cholesky import cho_solve, cholesky
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul, safe_divide
from jaxreg.runtime.tracing import select, when
from jaxreg.solvers import driver

Terms = Float[Array, " terms"]

_TO_BOUNDARY = 0.9995
"""The share of the way to the boundary that a step may go."""
_CLEAR = 0.05
"""How near to all or nothing of a variable the predictor must take away, to show its limit."""
_MISS = 1e-3
"""The share of `tol` by which a term may miss its kink. One more step gains about that factor."""
_PATIENCE = 3
"""The steps that may go on after μ has fallen to the level of rounding."""


class Hinges(eqx.Module):
    """The problem, in units in which t, the multipliers and the columns of A are of order 1.

    There may be more terms than rows. The first rows then serve two terms each: once at the start,
    and once with all the others.
    """

    rows: Float[Array, "rows p"]
    target: Terms
    low: Terms
    weight: Terms
    softness: Terms
    """The weight of a term's barrier over its own. It shapes the path, and not the minimum."""
    Q: Float[Array, "p p"] | None
    q: Float[Array, " p"]
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]

    @property
    def _repeated(self) -> int:
        return len(self.target) - len(self.rows)

    def times(self, theta: Float[Array, " p"]) -> Terms:
        """A θ."""
        by_row = matmul(self.rows, theta)
        return jnp.concatenate([by_row[: self._repeated], by_row])

    def by_row(self, values: Terms) -> Float[Array, " rows"]:
        """The sum over each row's terms."""
        k = self._repeated
        return values[k:] + jnp.pad(values[:k], (0, len(self.rows) - k))

    def imbalance(self, theta: Float[Array, " p"], multiplier: Terms) -> Float[Array, " p"]:
        """The gradient of the Lagrangian in θ."""
        linear = self.q - matmul(self.by_row(multiplier), self.rows)
        return linear if self.Q is None else linear + matmul(self.Q, theta)


class Point(NamedTuple):
    theta: Float[Array, " p"]
    over: Terms
    under: Terms
    pull: Terms
    rest: Terms

    def moved(self, move: "Point", primal: Array, dual: Array) -> "Point":
        lengths = Point(primal, primal, primal, dual, dual)
        return jax.tree.map(lambda x, dx, length: x + length * dx, self, move, lengths)


class Answer(NamedTuple):
    theta: Float[Array, " p"]
    pull: Terms
    on_kink: Bool[Array, " terms"]
    """The terms whose t is 0 at the minimum."""


class State(driver.State):
    point: Point
    answer: Answer
    """The best so far, whose optimality `info` holds."""
    late_steps: Int[Array, ""]


def _beyond_rounding(h: Hinges, theta: Float[Array, " p"]) -> Terms:
    """t, less what the rounding of A θ explains."""
    t = h.target - h.times(theta)
    return jnp.sign(t) * jnp.maximum(jnp.abs(t) - 4 * eps_of(t) * jnp.linalg.norm(theta), 0)


def _optimality(h: Hinges, theta: Array, t: Terms, pull: Terms, rest: Terms) -> Float[Array, ""]:
    """The larger of the duality gap, as a sum of terms that are not negative, and the imbalance."""
    gap = jnp.sum(h.weight * t * jnp.where(t > 0, rest, -pull), where=h.weight > 0)
    imbalance = jnp.max(jnp.abs(h.imbalance(theta, h.low + h.weight * pull)))
    # An imbalance adds to the gap in proportion to θ, which collinear columns make large.
    return jnp.maximum(gap, imbalance * jnp.maximum(jnp.max(jnp.abs(theta)), 1))


@program
def start(h: Hinges) -> State:
    """θ = 0, with each term on its own central path. Only the imbalance is not yet 0."""
    t = jnp.where(h.weight > 0, h.target, 0)
    mu = h.softness
    lesser = mu + 2 * mu**2 / (jnp.hypot(t, 2 * mu) + jnp.abs(t))
    over, under = jnp.maximum(t, 0) + lesser, jnp.maximum(-t, 0) + lesser
    point = Point(jnp.zeros_like(h.q), over, under, pull=mu / under, rest=mu / over)
    answer = Answer(point.theta, point.pull, on_kink=jnp.zeros(len(t), bool))
    info = FitInfo.of(Status.RUNNING, 0, jnp.full_like(h.tol, jnp.inf))
    return State(info, jnp.int32(0), point, answer, late_steps=jnp.int32(0))


def _mu(h: Hinges, x: Point) -> Float[Array, ""]:
    return jnp.sum(h.weight * (x.over * x.rest + x.under * x.pull)) / (
        2 * jnp.sum(h.weight * h.softness)
    )


def _longest(h: Hinges, x: Point, move: Point, share: float) -> tuple[Array, Array]:
    """The primal and dual lengths, up to 1, that go this share of the way to the boundary."""
    primal = jnp.max(jnp.maximum(-move.over / x.over, -move.under / x.under))
    dual = jnp.max(jnp.maximum(-move.pull / x.pull, -move.rest / x.rest))
    if h.Q is not None:  # Q ties the imbalance to both
        primal = dual = jnp.maximum(primal, dual)
    return share / jnp.maximum(primal, share), share / jnp.maximum(dual, share)


def _factor(M: Float[Array, "p p"]) -> tuple[Array, Array]:
    """The scales that give M a unit diagonal, and then its factor, with jitter if it needs any."""
    scale = safe_divide(1.0, jnp.sqrt(jnp.diagonal(M)))
    M = add_diagonal(M * scale[:, None] * scale[None], scale == 0)
    L = cholesky(add_diagonal(M, 4 * eps_of(M)))
    jittered = lambda _: cholesky(add_diagonal(M, 30 * len(M) * eps_of(M)))  # noqa: E731
    return scale, when(~jnp.isfinite(jnp.sum(jnp.diagonal(L))), jittered, L)


def step(h: Hinges, state: State, capacity: int) -> State:
    """One factorisation, which serves the predictor and the corrector."""
    x, present = state.point, h.weight > 0
    D = 1 / (x.over / x.rest + x.under / x.pull)
    M = gram(h.rows, h.by_row(h.weight * D), jnp.zeros_like(h.q))
    scale, L = _factor(M if h.Q is None else M + h.Q)

    def newton(over_change: Terms, under_change: Terms) -> Point:
        """The step that changes over * rest and under * pull by so much, to first order."""
        shift = over_change / x.rest - under_change / x.pull
        rhs = -h.imbalance(x.theta, h.low + h.weight * (x.pull - D * shift))
        theta = scale * cho_solve(L, scale * rhs)
        t = -h.times(theta)
        pull = D * (t - shift)
        over = (over_change + x.over * pull) / x.rest
        under = (under_change - x.under * pull) / x.pull
        # The larger part follows from the smaller, whose own equation is the better conditioned.
        is_over = x.over * x.pull > x.under * x.rest
        over, under = jnp.where(is_over, under + t, over), jnp.where(is_over, under, over - t)
        return Point(theta, *(jnp.where(present, v, 0) for v in (over, under, pull, -pull)))

    mu = _mu(h, x)
    predictor = newton(-x.over * x.rest, -x.under * x.pull)
    primal, dual = _longest(h, x, predictor, 1.0)
    goal = h.softness * mu * (_mu(h, x.moved(predictor, primal, dual)) / mu) ** 3
    # After a short predictor, its whole second-order term would overcorrect.
    trust = jnp.minimum(1, 10 * primal * dual)
    corrector = newton(
        goal - x.over * x.rest - trust * predictor.over * predictor.rest,
        goal - x.under * x.pull - trust * predictor.under * predictor.pull,
    )
    point = x.moved(corrector, *_longest(h, x, corrector, _TO_BOUNDARY))

    # Near the end, the predictor takes away all of a variable that tends to 0, and none of one that
    # does not. Its whole step then lands on the minimum, to second order.
    lost = jnp.maximum(-predictor.pull / x.pull, -predictor.rest / x.rest)
    is_clear = jnp.all((lost < _CLEAR) | (jnp.abs(lost - 1) < _CLEAR))
    on_kink = present & (lost < 0.5)
    pull, rest = jnp.clip(x.pull + predictor.pull, 0, 1), jnp.clip(x.rest + predictor.rest, 0, 1)
    landed = Answer(x.theta + predictor.theta, pull, on_kink)
    t = _beyond_rounding(h, landed.theta)
    optimality = _optimality(h, landed.theta, t, pull, rest)
    # The gap hardly sees a term that misses its kink if its multiplier is near an end.
    is_clear &= jnp.all(jnp.abs(t) <= _MISS * h.tol, where=on_kink)
    is_better = optimality <= jnp.maximum(state.info.optimality, h.tol)
    answer = select(is_better, landed, state.answer)
    optimality = jnp.where(is_better, optimality, state.info.optimality)

    # The derivative needs the kinks, so a fit that meets `tol` goes on until those are clear.
    late_steps = state.late_steps + (mu < 0.01 * eps_of(mu))
    is_spent = (late_steps >= _PATIENCE) | ~(_mu(h, point) > 0)
    n_iter = state.info.n_iter + 1
    info = FitInfo.after_step(n_iter, optimality, h.tol, h.max_iter, stalled=is_spent)
    goes_on = info.converged & is_better & ~is_clear & ~is_spent & (n_iter < h.max_iter)
    return State(info.mark(Status.RUNNING, goes_on), state.size, point, answer, late_steps)
