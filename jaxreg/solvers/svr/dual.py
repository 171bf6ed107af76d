"""The dual of support vector regression, and its optimality conditions.

    minimise  aᵀKa / 2 - yᵀa + epsilon |a|₁   subject to  Σa = 0  and  |a| ≤ bound

nu-SVR has no epsilon term. It has the constraint |a|₁ ≤ budget, whose multiplier is epsilon.

A loss with unequal slopes, such as a quantile's, confines each coefficient of the fit to an
interval that is not centred on 0. The duals are then measured from its `centre`, so their box is
symmetric as before, and a + centre takes the place of a in Ka, yᵀa and Σa. Epsilon must be 0.

| code | meaning |
| --- | --- |
| `a` | The duals. LIBSVM has two for each row, and a is their difference. |
| `bound` | C times each row's weight. A row of bound 0 is absent. |
| `budget` | C nu times the total weight. `slack` is what is left of it. |
| `residual` | y - Ka, which is minus the gradient of the smooth terms. |
| free row | One whose dual is neither 0 nor at its bound. |
| edges | b + epsilon and b - epsilon, for the intercept b. Free rows' residuals lie on them. |
| `up`, `low` | Minus the objective's slope in each dual that may rise, or that may fall. |
| `violation` | max(up) - min(low). It is 0 at the optimum, and LIBSVM stops by it too. |
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import eps_of, safe_divide
from jaxreg.solvers import driver
from jaxreg.solvers.svr.gram import Gram

ROUNDING_UNITS = 16
"""A dual or a sum within this many units of rounding of its limit counts as having reached it."""


class Problem(eqx.Module):
    """Exactly one of `epsilon` and `budget` is set. `tol` bounds `violation`, in y's units."""

    K: Gram
    y: Float[Array, " n"]
    bound: Float[Array, " n"]
    epsilon: Float[Array, ""] | None
    budget: Float[Array, ""] | None
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]
    start: Float[Array, " n"] | None = None
    """Feasible duals to start from, in place of 0."""
    solver: str = eqx.field(static=True, default="auto")
    centre: Float[Array, " n"] | None = None
    """The middle of each coefficient's interval, if that is not 0. It needs a `start`."""

    def coefficients(self, a: Float[Array, " n"]) -> Float[Array, " n"]:
        """The fit's coefficients at these duals.

        K centre is n times as large as a coefficient, and K a cancels it. So the two are added
        before any product or sum, or float32 would lose the residuals.
        """
        return a if self.centre is None else a + self.centre

    @property
    def n_present(self) -> Int[Array, ""]:
        """The rows of positive weight. Limits count these, so that padding changes no step."""
        return jnp.sum(self.bound > 0, dtype=jnp.int32)

    @property
    def l1_weight(self) -> Float[Array, ""]:
        """The weight of |a|₁ in the objective: epsilon, or 0 for nu-SVR."""
        return jnp.zeros_like(self.tol) if self.epsilon is None else self.epsilon


class State(driver.State):
    """Feasible duals, and their residuals."""

    a: Float[Array, " n"]
    residual: Float[Array, " n"]


class Sides(NamedTuple):
    """Something of the rows whose duals may rise, and the same of those whose duals may fall."""

    up: Array
    low: Array


def objective(p: Problem, state: State) -> Array:
    coef = p.coefficients(state.a)
    return jnp.sum(p.l1_weight * jnp.abs(coef) - coef * (p.y + state.residual) / 2)


def is_free(a: Array, bound: Array) -> Bool[Array, " n"]:
    return (a != 0) & (jnp.abs(a) < bound)


def count_free(a: Array, bound: Array) -> Int[Array, ""]:
    return jnp.sum(is_free(a, bound), dtype=jnp.int32)


def groups(a: Array, by_sign: Bool[Array, ""]) -> Bool[Array, "2 n"]:
    """The sets of rows whose duals have a fixed sum.

    All rows are one group, and the second is empty. But where nu-SVR's budget binds, the positive
    duals sum to half of it and the negative ones to minus half, so the rows are grouped `by_sign`.
    """
    return jnp.where(by_sign, jnp.stack([a > 0, a < 0]), jnp.array([[True], [False]]))


def group_sums(p: Problem, by_sign: Bool[Array, ""]) -> Float[Array, " 2"]:
    """What the coefficients of each of the `groups` must sum to."""
    if p.budget is None:
        return jnp.zeros(2, p.y.dtype)
    return jnp.where(by_sign, jnp.stack([p.budget, -p.budget]) / 2, 0)


def slack(p: Problem, a: Array) -> Array:
    """What nu-SVR has left of its budget, with rounding error counted as nothing."""
    if p.budget is None:
        return jnp.full((), jnp.inf, a.dtype)
    left = p.budget - jnp.sum(jnp.abs(a))
    return jnp.where(left > ROUNDING_UNITS * eps_of(a) * p.budget, left, 0)


def feasible(p: Problem, a: Array) -> Array:
    """Duals that are within their bounds, shrunk if need be until their sums are right too."""
    coef = p.coefficients(a)
    positive = jnp.sum(jnp.maximum(coef, 0))
    negative = jnp.sum(jnp.maximum(-coef, 0))
    allowed = jnp.minimum(positive, negative)
    if p.budget is not None:
        allowed = jnp.minimum(allowed, p.budget / 2)
    own = jnp.where(coef > 0, positive, negative)
    is_excess = own - allowed > ROUNDING_UNITS * eps_of(a) * own
    shrunk = coef * safe_divide(allowed, own)
    if p.centre is not None:
        shrunk = jnp.clip(shrunk - p.centre, -p.bound, p.bound)
    return jnp.where(is_excess, shrunk, a)


def intercept_limits(a: Array, residual: Array, bound: Array, epsilon: Array) -> Sides:
    """`up` and `low`, infinite for a dual that cannot move that way.

    At the optimum, the intercept is at least every `up` and at most every `low`.
    """
    return Sides(
        up=jnp.where(a < bound, residual - jnp.where(a >= 0, epsilon, -epsilon), -jnp.inf),
        low=jnp.where(a > -bound, residual - jnp.where(a > 0, epsilon, -epsilon), jnp.inf),
    )


def movable(a: Array, bound: Array) -> tuple[Sides, Sides]:
    """The duals that can move within [0, bound], and those that can within [-bound, 0].

    The first limit the tube's upper edge, and the second its lower edge.
    """
    positive = Sides(up=(a >= 0) & (a < bound), low=a > 0)
    negative = Sides(up=a < 0, low=(a <= 0) & (a > -bound))
    return positive, negative


def edge_limits(a: Array, residual: Array, bound: Array) -> Sides:
    """`intercept_limits` for the upper edge in one row, and for the lower edge in another."""
    positive, negative = movable(a, bound)
    return Sides(
        up=jnp.where(jnp.stack([positive.up, negative.up]), residual[None], -jnp.inf),
        low=jnp.where(jnp.stack([positive.low, negative.low]), residual[None], jnp.inf),
    )


def middle(start: Array, end: Array) -> Array:
    """The middle of an interval, or its finite end."""
    return jnp.where(jnp.isinf(start), end, jnp.where(jnp.isinf(end), start, (start + end) / 2))


def between(limits: Sides) -> Array:
    """The value midway between the tightest limits."""
    return middle(limits.up.max(axis=-1), limits.low.min(axis=-1))


def half_width(upper: Array, lower: Array, slack: Array) -> Array:
    """nu-SVR's epsilon for these edges. It is 0 while the budget is not spent."""
    half = (upper - lower) / 2
    return jnp.where((slack == 0) & jnp.isfinite(half), jnp.maximum(half, 0), 0)


def current_epsilon(p: Problem, a: Array, residual: Array) -> Array:
    """The given epsilon, or the best guess of nu-SVR's."""
    if p.epsilon is not None:
        return p.epsilon
    upper, lower = between(edge_limits(a, residual, p.bound))
    return half_width(upper, lower, slack(p, a))


def edges(p: Problem, a: Array, residual: Array) -> Float[Array, " 2"]:
    """The best guess of the tube's upper and lower edge."""
    epsilon = current_epsilon(p, a, residual)
    intercept = between(intercept_limits(a, residual, p.bound, epsilon))
    return intercept + jnp.stack([epsilon, -epsilon])


def violation(p: Problem, a: Array, residual: Array) -> Array:
    """The worst violation of the optimality conditions, or NaN if a residual is not finite."""
    up, low = intercept_limits(a, residual, p.bound, current_epsilon(p, a, residual))
    return jnp.where(jnp.isfinite(residual).all(), jnp.maximum(up.max() - low.min(), 0), jnp.nan)


def rounding(a: Array, diagonal: Array) -> Array:
    """About the rounding error in a freshly computed Ka, given the diagonal of K."""
    return eps_of(a) * jnp.sqrt(jnp.sum(a * a * diagonal) * jnp.max(diagonal * (a != 0)))


def bisect(falling: Callable[[Array], Array], low: Array, high: Array, halvings: int) -> Array:
    """Where each entry of a non-increasing function crosses 0, between `low` and `high`."""
    at_once = profile().svr.halvings_a_round
    shares = jnp.arange(1, 2**at_once, dtype=low.dtype) / 2**at_once

    def narrow(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        points = jax.vmap(lambda share: (1 - share) * low + share * high)(shares)
        high = jnp.where(jax.vmap(falling)(points) > 0, high[None], points).min(axis=0)
        low = jnp.where(points < high[None], points, low[None]).max(axis=0)
        return low, high

    low, high = lax.fori_loop(0, -(-halvings // at_once), narrow, (low, high))
    return (low + high) / 2
