"""Newton's iteration. A step has three parts.

1. Move towards the goal, halving the length until every mean is in range and F has not risen.
2. Find the next goal: the minimum of the quadratic model of F at the new point.
3. Stop if that goal is near, in the Hessian's norm, or if the data are separated.

The first step has its starting point as its goal, and so only evaluates that.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.runtime import program
from jaxreg.runtime.linalg import eps_of, matmul, safe_divide
from jaxreg.runtime.tracing import select, when
from jaxreg.solvers import driver
from jaxreg.solvers.glm import quadratic, reuse
from jaxreg.solvers.glm.hessian import Factor, Hessian, factor, hessian
from jaxreg.solvers.glm.problem import Point, Problem, terms_at
from jaxreg.solvers.glm.quadratic import RowModel, Step
from jaxreg.solvers.glm.separation import separates
from jaxreg.solvers.glm.start import Context, prepare
from jaxreg.solvers.glm.sweep import Sums, sweep

_HALVINGS = 60
"""After so many, the step has no length."""
_PATIENCE = 4
"""The steps without progress after which the solver has stalled."""
_SHORT_STEP = 0.03
"""Below this optimality, a new sampled Hessian would be no better than the updated old one."""
_SAFE_STEP = 1e-4
"""Below this optimality, a step is too short to take a mean out of its range."""


class State(driver.State):
    """The current point, what is known there, and the next goal."""

    point: Point
    centre: Float[Array, " d"]
    lag: Float[Array, ""]
    """The share of the starting shift that is still in `eta`. The first full step makes it 0."""
    eta: Float[Array, " n"]
    sums: Sums
    objective: Float[Array, ""]
    noise: Float[Array, ""]
    """The rounding error of the objective."""
    hessian: Hessian | None
    exact: Bool[Array, ""]
    """Whether that was formed at this point, from every row."""
    policy: reuse.Policy | None
    """None if every Hessian is exact."""
    goal: Point
    cramped: Bool[Array, ""]
    """Whether the edge of the mean's range shortened the last step."""
    best: Float[Array, ""]
    """The least optimality so far."""
    idle: Int[Array, ""]
    """The steps since the last progress."""
    separating: Bool[Array, " d"]


@program
def start(p: Problem) -> tuple[Context, State]:
    """The context, and the state before the first step."""
    first = prepare(p)
    point = first.point
    zero = jnp.zeros_like(point.level)
    policy = reuse.Policy(sampling=~first.exact, staleness=zero, forced=first.exact)
    return first.context, State(
        FitInfo.of(Status.RUNNING, 0, zero + 1),
        size=jnp.int32(0),
        point=point,
        centre=first.centre,
        lag=jnp.any(first.context.shift != 0).astype(zero.dtype),
        eta=jnp.zeros_like(p.y),
        sums=Sums(deviance=zero, gradient=point, curvature=zero, size=zero),
        objective=zero + jnp.inf,
        noise=zero,
        hessian=first.hessian,
        exact=first.exact,
        policy=policy if p.is_large else None,
        goal=point,
        cramped=jnp.bool_(False),
        best=zero + jnp.inf,
        idle=jnp.int32(0),
        separating=jnp.zeros(len(first.centre), bool),
    )


class _Trial(NamedTuple):
    state: State
    length: Float[Array, ""]
    accepted: Bool[Array, ""]


def _halve_until_accepted(p: Problem, context: Context, old: State) -> _Trial:
    """The longest acceptable step towards the goal, of the lengths 1, 1/2, 1/4 and so on."""
    is_first = old.info.n_iter == 0

    def halved(last: _Trial) -> _Trial:
        t = jnp.where(last.length > 0.5**_HALVINGS, last.length / 2, 0)

        def between(here: Array, goal: Array) -> Array:
            return jnp.where(t == 0, here, goal + (1 - t) * (here - goal))  # exact at both ends

        point = jax.tree.map(between, old.point, old.goal)
        lag = jnp.where(is_first, old.lag, old.lag * (1 - t))
        eta, sums = sweep(p, context, point, centre=old.centre, lag=lag)
        objective = sums.deviance / 2 + p.penalty(point.coef)
        in_range = jnp.isfinite(objective + sums.curvature)
        # While eta lags, it belongs to no coefficients, and its objective is no standard.
        no_worse = (objective <= old.objective + old.noise) | (old.lag > 0)
        cramped = ~in_range | (last.state.cramped & (t < 1))
        state = dataclasses.replace(
            old, point=point, lag=lag, eta=eta, sums=sums, objective=objective, cramped=cramped
        )
        return _Trial(state, t, accepted=(in_range & no_worse) | is_first | (t == 0))

    untried = _Trial(old, length=jnp.full_like(old.lag, 2), accepted=jnp.bool_(False))
    return lax.while_loop(lambda trial: ~trial.accepted, halved, untried)


def _with_aged_hessian(p: Problem, old: State, state: State) -> State:
    """`state`, with the Hessian and the policy of `old` brought up to date with the move."""
    if old.policy is None or old.hessian is None:
        return state
    policy = old.policy.after_move(p, old.eta, state.eta)
    H = reuse.bfgs_update(
        old.hessian,
        move=state.point.coef - old.point.coef,
        turn=state.sums.gradient.coef - old.sums.gradient.coef,
    )
    return dataclasses.replace(state, hessian=H, policy=policy, exact=policy.wants_exact)


class _Attempt(NamedTuple):
    hessian: Hessian
    factor: Factor
    use_expected: Bool[Array, ""]
    pending: Bool[Array, ""]


def _factored_hessian(p: Problem, context: Context, state: State) -> tuple[Hessian, Factor]:
    """The observed Hessian, or the expected one where that is not positive definite."""
    null, sample = context.null, context.sample
    assert state.hessian is not None and null is not None
    due = state.info.n_iter > 0  # the first Hessian is at hand

    # A loop of at most two passes compiles the work once.
    def attempt(last: _Attempt) -> _Attempt:
        def curvature(part: Problem, eta: Array) -> Array:
            terms = terms_at(part, eta)
            return part.share * jnp.where(last.use_expected, terms.expected, terms.observed)

        def exact(_: Hessian) -> Hessian:
            return hessian(p, curvature(p, state.eta), state.centre, signed=not p.canonical)

        def sampled(_: Hessian) -> Hessian:
            assert sample is not None
            part = curvature(sample.problem, state.eta[sample.rows])
            return sample.hessian(part, total=state.sums.curvature, near=state.centre)

        H = when(due & state.exact, exact, last.hessian)
        if sample is not None and state.policy is not None:
            moved_far = state.info.optimality > _SHORT_STEP
            H = when(due & state.policy.sampling & moved_far, sampled, H)
        F = factor(p, H, null)
        # A deviance that is straight in places can leave a direction with no curvature at all.
        flat = F.damped | (H.total == 0) | jnp.any((F.scale == 0) & (context.norm > 0))
        failed = ~F.ok | (flat & p.family.custom_deviance)
        return _Attempt(H, F, use_expected=jnp.bool_(True), pending=failed & ~last.use_expected)

    no = jnp.bool_(False)
    first = _Attempt(
        hessian=state.hessian,
        factor=Factor(state.hessian.gram, state.centre, ok=no, damped=no),
        use_expected=(state.lag > 0) | p.canonical,
        pending=~no,
    )
    found = lax.while_loop(lambda last: last.pending, attempt, first)
    return found.hessian, found.factor


def _row_model(p: Problem, context: Context, state: State) -> RowModel:
    terms = terms_at(p, state.eta)
    positive = jnp.maximum(terms.observed, 0.1 * terms.expected)
    curvature = jnp.where(state.lag > 0, terms.expected, positive)
    return RowModel(p.share * context.slope(terms, state.lag), p.share * curvature)


def _newton_step(p: Problem, context: Context, state: State) -> tuple[State, Step]:
    """The state about the centre of its new Hessian, and the step from there."""
    # An early proximal step need only be as good as the Newton step that it serves.
    last = jnp.minimum(state.info.optimality, 1)
    hoped = jnp.maximum(last * jnp.minimum(last, _SHORT_STEP), 0.3 * p.tol)
    accuracy = 2 * state.objective * hoped**2
    if p.wide:
        rows = _row_model(p, context, state)
        step = quadratic.step_by_rows(p, state.point, rows, centre=state.centre, accuracy=accuracy)
        return state, step

    assert context.null is not None
    H, F = _factored_hessian(p, context, state)
    move = H.centre - state.centre
    coef, level = state.point
    point = Point(coef, level + matmul(move, coef))
    in_coef, in_level = state.sums.gradient
    gradient = Point(in_coef - move * in_level, in_level)
    step = quadratic.step_by_gram(
        p, point, gradient, H=H, factor=F, null=context.null, accuracy=accuracy
    )
    if (whitening := context.whitening) is not None:

        def whitened(_: Step) -> Step:
            rows = _row_model(p, context, state)
            return whitening.step(p, point, gradient, rows=rows, centre=H.centre, norm=context.norm)

        step = when(whitening.needed, whitened, step)
    sums = state.sums._replace(gradient=gradient)
    return dataclasses.replace(state, point=point, centre=H.centre, sums=sums, hessian=H), step


def _optimality(context: Context, state: State, decrement: Array) -> tuple[Array, Array]:
    """The relative Newton decrement, less its rounding, and the rounding of the objective."""
    sums, objective = state.sums, jnp.abs(state.objective)
    if state.hessian is None:
        diagonal = sums.curvature * context.norm**2
    else:
        diagonal = jnp.abs(jnp.diagonal(state.hessian.gram))
    # The squared sizes of eta, and of the terms that it is a sum of, in the Hessian's norm.
    size = sums.size + sums.curvature * context.unit**2
    terms = jnp.sum(diagonal * state.point.coef**2)
    rounding = 4 * eps_of(size)

    # Terms that cancel in eta reach the objective only through their product with the residuals.
    felt = jnp.minimum(terms, jnp.sqrt(2 * objective * terms) + rounding * terms)
    noise = rounding * (objective + size + felt)
    excess = jnp.maximum(decrement - rounding**2 * (size + terms), 0)
    optimality = jnp.sqrt(safe_divide(excess, 2 * objective + noise))
    return jnp.where(state.lag > 0, jnp.maximum(optimality, 1), optimality), noise


def _is_drifting(context: Context, change: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether some row's eta is on its way to infinity.

    Separated rows soon weigh too little to show in the decrement, but their eta keeps moving.
    """
    far = 0.3 * jnp.minimum(context.unit, 1)
    return jnp.any((context.escape > 0) & (change > far) | (context.escape < 0) & (change < -far))


class _Proof(NamedTuple):
    tries: Int[Array, ""]
    found: Bool[Array, ""]
    columns: Bool[Array, " d"]


def _prove_separation(p: Problem, context: Context, state: State, suspected: Array) -> _Proof:
    """Try the next step as a proof of separation, and then the coefficients themselves."""
    step = jax.tree.map(jnp.subtract, state.goal, state.point)

    def attempt(last: _Proof) -> _Proof:
        direction = select(last.tries == 0, step, state.point)
        return _Proof(last.tries + 1, *separates(p, context, state.centre, direction))

    none = _Proof(jnp.int32(0), jnp.bool_(False), state.separating)
    return lax.while_loop(lambda last: suspected & ~last.found & (last.tries < 2), attempt, none)


def step(fixed: tuple[Problem, Context], old: State, capacity: int) -> State:
    """One Newton step, for `driver.run`."""
    p, context = fixed
    n_iter = old.info.n_iter
    state, length, _ = _halve_until_accepted(p, context, old)
    state, (goal, decrement) = _newton_step(p, context, _with_aged_hessian(p, old, state))
    optimality, noise = _optimality(context, state, decrement)
    state = dataclasses.replace(state, goal=goal, noise=noise)

    may_drift = (state.exact | (optimality <= p.tol)) & (n_iter > 0)
    drifting = when(may_drift, lambda _: _is_drifting(context, state.eta - old.eta), jnp.bool_(0))
    rate = safe_divide(optimality, old.info.optimality)
    # Early steps are long for any data. Under separation, they soon stop shrinking fast.
    closing_in = (rate < 0.5) & (optimality > _SAFE_STEP)
    proof = _prove_separation(p, context, state, suspected=drifting & (n_iter >= 2) & ~closing_in)

    progress = (optimality < old.best) | (state.objective < old.objective - noise) | drifting
    progress = jnp.where(old.lag > 0, state.lag < 0.99 * old.lag, progress) | (n_iter == 0)
    idle = jnp.where(progress, 0, old.idle + 1)
    may_stop = (state.exact | (not p.exact_hessian)) & ~drifting & (state.lag == 0) & ~state.cramped
    info = FitInfo.after_step(
        n_iter + 1,
        optimality,
        tol=jnp.where(may_stop, p.tol, -1),
        max_iter=p.max_iter + 1,
        stalled=old.exact & state.exact & ((idle >= _PATIENCE) | (length == 0)),
    ).mark(Status.SEPARATION, proof.found)

    policy = state.policy
    if policy is not None:
        slow = (length < 1) | drifting | (idle > 0) | ((rate > 0.5) & (n_iter >= 3))
        next_is_last = (optimality * jnp.minimum(rate, 1) <= 0.7 * p.tol) | (
            n_iter + 1 >= p.max_iter
        )
        policy = policy.next(was_exact=state.exact, force=slow | (next_is_last & p.exact_hessian))
    return dataclasses.replace(
        state,
        info=info,
        # The step that proved convergence costs nothing to take.
        point=select(info.converged & (optimality < _SAFE_STEP), goal, state.point),
        policy=policy,
        best=jnp.where(state.lag > 0, jnp.inf, jnp.minimum(optimality, old.best)),
        idle=idle,
        separating=proof.columns & proof.found,
    )
