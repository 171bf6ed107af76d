"""Newton's method, with steps halved until the mean is in range and the objective has not risen.

On long data the Hessian comes from a sample of rows for as long as that makes fast progress. The
objective and its gradient always use every row, and so does the Hessian that ends the fit.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo, Status
from jaxreg.core.linalg import eps_of, matmul, safe_divide, weighted_mean, weighted_variance
from jaxreg.core.tracing import select, when
from jaxreg.solvers import driver
from jaxreg.solvers.glm import quadratic
from jaxreg.solvers.glm.problem import Point, Problem, Terms, column_sums, linear_part, terms_at
from jaxreg.solvers.glm.quadratic import Factor, Hessian, NullSpace, Step
from jaxreg.solvers.glm.separation import pulls, separates

_SAMPLED_ROWS_A_FEATURE = 600
_HALVINGS = 60
_PATIENCE = 4


class Context(eqx.Module):
    """What stays fixed during a fit."""

    problem: Problem
    shift: Float[Array, " n"]
    """The starting eta, less what the starting coefficients give."""
    norm: Float[Array, " d"]
    unit: Float[Array, ""]
    """The change in eta that changes the mean by about its own size."""
    null: NullSpace | None
    sample: tuple[Int[Array, " m"], Float[Array, "m d"]] | None


class State(driver.State):
    point: Point
    centre: Float[Array, " d"]
    eta: Float[Array, " n"]
    lag: Float[Array, ""]
    """The part of `shift` that is still in `eta`. The first full step makes it 0."""
    objective: Float[Array, ""]
    noise: Float[Array, ""]
    """The rounding error of the objective."""
    hessian: Hessian | None
    goal: Point
    exact: Bool[Array, ""]
    """Whether the next Hessian uses every row."""
    cramped: Bool[Array, ""]
    """Whether the edge of the mean's range shortened the last step."""
    best: Float[Array, ""]
    idle: Int[Array, ""]
    separating: Bool[Array, " d"]


def _starting_eta(p: Problem) -> tuple[Array, Array]:
    """A valid eta for every row, and `Context.unit`."""
    low, high = (jnp.asarray(edge, p.y.dtype) for edge in p.family.mean_range)
    mean = weighted_mean(p.y, p.w)
    usable = (low < mean) & (mean < high) & jnp.isfinite(p.link.predictor(mean))
    mean = jnp.where(usable, mean, p.family.inner_mean)
    flat, rate = jax.jvp(p.link.predictor, (mean,), (jnp.ones_like(mean),))
    # A start near the targets saves steps, but only a flat one is sure to lead to valid means.
    near = p.link.predictor((p.y + mean) / 2)
    unbounded = jnp.isinf(p.link.predictor(low)) & jnp.isinf(p.link.predictor(high))
    eta = jnp.where(unbounded & jnp.isfinite(near) & (p.w > 0), near, flat)
    return eta, jnp.abs(rate) * jnp.minimum(jnp.abs(mean), high - mean)


def _sample(p: Problem) -> tuple[Array, Array] | None:
    n, d = p.X.shape
    stride = n // max(_SAMPLED_ROWS_A_FEATURE * d, 8192)
    if p.wide or stride < 3:
        return None
    # One row from each run of `stride`, at a varying place, so that no cycle in the data is missed.
    runs = jnp.arange(n // stride, dtype=jnp.uint32)
    index = (runs * stride + (runs * jnp.uint32(2654435761) >> 16) % stride).astype(jnp.int32)
    index = index.at[0].set(jnp.argmax(p.w).astype(jnp.int32))
    return index, p.X[index]


def _sampled_hessian(p: Problem, sample: Any, curvature: Array, near: Array) -> Hessian:
    index, rows = sample
    part = curvature[index]
    part = part * safe_divide(jnp.sum(curvature), jnp.sum(part))
    return quadratic.hessian(rows, part, near, p.fit_intercept)


def _survey(p: Problem, curvature: Array, centre: Array, sample: Any) -> tuple[Any, ...]:
    """The first Hessian, the null space, and whether the sample is unfit to stand for the data."""

    def whole(_: Any) -> tuple[Hessian, NullSpace]:
        H = quadratic.hessian(p.X, curvature, centre, p.fit_intercept)
        return H, quadratic.null_space(H, p.l2)

    if sample is None:
        return *whole(None), jnp.bool_(True)
    H = _sampled_hessian(p, sample, curvature, centre)
    null = quadratic.null_space(H, p.l2)
    parts = curvature[sample[0]][:, None] * (sample[1] - H.centre[None]) ** 2
    carried_by_few = jnp.any(jnp.max(parts, axis=0) > 0.05 * jnp.sum(parts, axis=0))
    unfit = carried_by_few | (null.rank < len(centre)) | jnp.any(jnp.diagonal(H.gram) == 0)
    return *when(unfit, whole, (H, null)), unfit


@eqx.filter_jit
def start(p: Problem) -> tuple[Context, State]:
    eta, unit = _starting_eta(p)
    sample = _sample(p)
    rows, weights = (p.X, p.w) if sample is None else (sample[1], p.w[sample[0]])
    zero, no = jnp.zeros_like(unit), jnp.bool_(False)
    centre, level = jnp.zeros_like(p.l1), zero
    if p.fit_intercept:
        centre, level = weighted_mean(rows, weights), weighted_mean(eta - p.offset, p.w)
    shift = jnp.where(p.w > 0, eta - p.offset - level, 0)
    terms = terms_at(p, eta)
    if p.wide:
        H, null, exact = None, None, ~no
        norm = jnp.sqrt(weighted_variance(p.X, p.w) + (not p.fit_intercept) * p.X[0] ** 2)
    else:
        H, null, exact = _survey(p, p.share * terms.expected, centre, sample)
        norm, centre = jnp.sqrt(jnp.abs(jnp.diagonal(H.gram)) / H.total), H.centre
    point = Point(jnp.zeros_like(centre), level)
    state = State(
        FitInfo.of(Status.RUNNING, 0, zero + 1),
        size=jnp.int32(0),
        point=point,
        centre=centre,
        eta=eta,
        lag=jnp.any(shift != 0).astype(eta.dtype),
        objective=jnp.sum(p.share * terms.deviance) / 2,
        noise=zero,
        hessian=H,
        goal=point,
        exact=exact,
        cramped=no,
        best=zero + jnp.inf,
        idle=jnp.int32(0),
        separating=jnp.zeros(len(centre), bool),
    )
    return Context(p, shift, norm, unit, null, sample), state


def _search(p: Problem, s: State) -> tuple[State, Array]:
    """The state after the longest acceptable step towards `s.goal`, and that step's length."""
    ahead = linear_part(p.X, s.centre, s.goal) + p.offset

    def at(t: Array) -> tuple[Point, Array]:
        def between(here: Array, there: Array) -> Array:
            return jnp.where(t == 1, there, here + t * (there - here))

        return jax.tree.map(between, s.point, s.goal), between(s.eta, ahead)

    def attempt(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        t, _, _, cramped = carry
        point, eta = at(t / 2)
        deviance = terms_at(p, eta).deviance
        objective = jnp.sum(p.share * deviance) / 2 + p.penalty(point.coef)
        # While eta lags, it belongs to no coefficients, and its objective is no standard.
        ok = jnp.isfinite(objective) & ((objective <= s.objective + s.noise) | (s.lag > 0))
        return t / 2, objective, ok, cramped | ~jnp.isfinite(objective)

    no = jnp.bool_(False)
    t, objective, ok, cramped = lax.while_loop(
        lambda carry: ~carry[2] & (carry[0] > 0.5**_HALVINGS),
        attempt,
        (jnp.full_like(s.lag, 2), s.objective, no, no),
    )
    point, eta, objective = select(ok, (*at(t), objective), (s.point, s.eta, s.objective))
    t = jnp.where(ok, t, 0)
    changes = {"point": point, "eta": eta, "objective": objective, "cramped": cramped}
    return dataclasses.replace(s, lag=s.lag * (1 - t), **changes), t


def _curve(c: Context, s: State, terms: Terms) -> tuple[Hessian, Factor]:
    """The observed Hessian, or the expected one where that is not positive definite."""
    p = c.problem
    assert s.hessian is not None and c.null is not None

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        H, _, expected, _ = carry
        curvature = p.share * jnp.where(expected, terms.expected, terms.observed)
        # The first Hessian is at hand.
        due = s.info.n_iter > 0
        H = when(
            due & s.exact, lambda _: quadratic.hessian(p.X, curvature, s.centre, p.fit_intercept), H
        )
        if c.sample is not None:
            H = when(
                due & ~s.exact, lambda _: _sampled_hessian(p, c.sample, curvature, s.centre), H
            )
        F = quadratic.factor(p, H, c.null)  # type: ignore[arg-type]
        return H, F, jnp.bool_(True), ~F.ok & ~expected

    blank = Factor(s.hessian.gram, s.centre, jnp.bool_(False))
    carry = (s.hessian, blank, (s.lag > 0) | p.canonical, jnp.bool_(True))
    return lax.while_loop(lambda carry: carry[3], attempt, carry)[:2]


def _plan(c: Context, s: State) -> tuple[State, Step, Array]:
    """The state about its new centre, the next step, and the squared size of the numbers in eta."""
    p = c.problem
    terms = terms_at(p, s.eta)
    slope = p.share * (terms.slope - s.lag * terms.expected * c.shift)
    used = jnp.where(p.w > 0, s.eta**2 + p.offset**2 + c.unit**2, 0)
    size = jnp.sum(p.share * terms.expected * used)
    # An early proximal step need only be as good as the Newton step that it serves.
    last = jnp.minimum(s.info.optimality, 1)
    accuracy = 2 * s.objective * jnp.maximum(last * jnp.minimum(last, 0.03), 0.3 * p.tol) ** 2
    if p.wide:
        curvature = jnp.where(s.lag > 0, 1, 0.1) * terms.expected
        curvature = p.share * jnp.maximum(curvature, jnp.where(s.lag > 0, 0, terms.observed))
        size = size + jnp.sum(curvature) * jnp.sum((c.norm * s.point.coef) ** 2)
        return s, quadratic.step_by_rows(p, s.centre, s.point, slope, curvature, accuracy), size
    assert c.null is not None
    H, F = _curve(c, s, terms)
    point = Point(s.point.coef, s.point.level + matmul(H.centre - s.centre, s.point.coef))
    gradient = Point(column_sums(p.X, H.centre, slope), jnp.sum(slope))
    step = quadratic.step_by_gram(p, H, F, c.null, point, gradient, accuracy)
    size = size + jnp.sum(jnp.abs(jnp.diagonal(H.gram)) * point.coef**2)
    return dataclasses.replace(s, point=point, centre=H.centre, hessian=H), step, size


def _separation(c: Context, s: State, goal: Point, suspected: Array) -> tuple[Array, Array]:
    """Try the next step as a proof of separation, and then the coefficients themselves."""
    step = jax.tree.map(jnp.subtract, goal, s.point)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        direction = select(carry[0] == 0, step, s.point)
        return carry[0] + 1, *separates(c.problem, s.centre, c.norm, direction)

    carry = (jnp.int32(0), jnp.bool_(False), s.separating)
    _, found, moving = lax.while_loop(lambda k: suspected & ~k[1] & (k[0] < 2), attempt, carry)
    return found, moving & found


def step(c: Context, old: State, capacity: int) -> State:
    p, n_iter = c.problem, old.info.n_iter
    s, length = when(n_iter > 0, lambda _: _search(p, old), (old, jnp.ones_like(old.lag)))
    s, planned, size = _plan(c, s)

    eps = eps_of(size)
    noise = 4 * eps * (jnp.abs(s.objective) + size)
    excess = jnp.maximum(planned.decrement - (4 * eps) ** 2 * size, 0)
    optimality = jnp.sqrt(safe_divide(excess, 2 * jnp.abs(s.objective) + noise))
    optimality = jnp.where(s.lag > 0, jnp.maximum(optimality, 1), optimality)

    # Separated rows soon weigh too little to show in the decrement, but their eta keeps moving.
    drifting = jnp.max(jnp.where(p.w > 0, pulls(p) * (s.eta - old.eta), 0)) > 0.3 * jnp.minimum(
        c.unit, 1
    )
    separated, separating = _separation(c, s, planned.goal, drifting & s.exact & (n_iter >= 2))

    better = (optimality < s.best) | (s.objective < old.objective - noise) | drifting
    better = jnp.where(old.lag > 0, s.lag < 0.99 * old.lag, better) | (n_iter == 0)
    idle = jnp.where(better, 0, s.idle + 1)
    stalled = s.exact & ((idle >= _PATIENCE) | (length == 0))
    settled = s.exact & ~drifting & (s.lag == 0) & ~s.cramped
    info = FitInfo.after_step(
        n_iter + 1, optimality, jnp.where(settled, p.tol, -1), p.max_iter + 1, stalled
    )

    rate = safe_divide(optimality, old.info.optimality)
    slow = (length < 1) | ((rate > 0.5) & (n_iter >= 3))
    last = (optimality * jnp.minimum(rate, 1) <= 0.5 * p.tol) | (n_iter + 1 >= p.max_iter)
    return dataclasses.replace(
        s,
        info=info.mark(Status.SEPARATION, separated),
        noise=noise,
        goal=planned.goal,
        exact=s.exact | slow | last,
        best=jnp.where(s.lag > 0, jnp.inf, jnp.minimum(optimality, s.best)),
        idle=idle,
        separating=separating,
    )
