"""The minimum of a sum of hinges, and its derivative.

Near almost every problem the same terms stay on their kinks, and the others on their sides. With S
the rows of the former and u their multipliers, the minimum then solves a linear system:

    Q θ - Sᵀu = the pull of the other terms,   S θ = their targets.

Its Jacobian is inverted by the null-space method. Where ties put more rows on kinks than θ can keep
there, no derivative exists, and the result is the one of least squares.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.core.info import FitInfo
from jaxreg.runtime import program
from jaxreg.runtime.linalg import eps_of, matmul, safe_divide, triangle
from jaxreg.solvers import driver
from jaxreg.solvers.implicit import Implicit
from jaxreg.solvers.linear.composite import interior_point
from jaxreg.solvers.linear.composite.interior_point import Hinges, Terms


class Solution(NamedTuple):
    theta: Float[Array, " p"]
    multiplier: Terms
    """0 off the kinks."""


class Details(eqx.Module):
    info: FitInfo
    on_kink: Bool[Array, " terms"]
    is_over: Bool[Array, " terms"]
    whitening: Float[Array, "p p"] | None = None
    """W, for which the columns of S W are orthonormal or 0."""
    compliance: Float[Array, "p p"] | None = None
    """The inverse of Q within the null space of S."""


def whitening_of(rows: Float[Array, "n p"]) -> tuple[Float[Array, "p p"], Float[Array, "p p"]]:
    """W for which the columns of `rows` W are orthonormal or 0, and a basis of the null space."""
    p = rows.shape[1]
    R = triangle(jnp.pad(rows, ((0, max(p - len(rows), 0)), (0, 0))))
    # LAPACK may never return from a matrix that is not finite.
    _, values, Vt = jnp.linalg.svd(jnp.where(jnp.isfinite(jnp.sum(R)), R, 0))
    kept = values > 16 * eps_of(R) * values[0]
    return Vt.T * jnp.where(kept, safe_divide(1.0, values), 0)[None], Vt.T * ~kept[None]


@program
def _conclude(h: Hinges, state: interior_point.State) -> tuple[Solution, Details]:
    theta, pull, on_kink = state.answer
    is_over = jnp.where(h.weight > 0, pull > 0.5, h.target > h.times(theta))
    solution = Solution(theta, jnp.where(on_kink, h.low + h.weight * pull, 0))
    return solution, Details(state.info, on_kink, is_over)


def _solve(h: Hinges) -> tuple[Solution, Details]:
    return _conclude(h, driver.run(interior_point.step, h, interior_point.start(h)))


def _conditions(solution: Solution, details: Details, h: Hinges) -> Solution:
    off_kink = h.low + jnp.where(details.is_over, h.weight, 0)
    multiplier = jnp.where(details.on_kink, solution.multiplier, off_kink)
    t = h.target - h.times(solution.theta)
    imbalance = h.imbalance(solution.theta, multiplier)
    return Solution(imbalance, jnp.where(details.on_kink, t, solution.multiplier))


def _factored(details: Details, h: Hinges) -> Details:
    count = h.by_row(details.on_kink.astype(h.q.dtype))
    whitening, null = whitening_of(jnp.sqrt(count)[:, None] * h.rows)
    compliance = None
    if h.Q is not None:
        reduced = matmul(null.T, matmul(h.Q, null))
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(reduced))
        kept = jnp.abs(values) > 16 * eps_of(values) * jnp.max(jnp.abs(h.Q))
        basis = matmul(null, vectors)
        compliance = matmul(basis * jnp.where(kept, safe_divide(1.0, values), 0)[None], basis.T)
    return Details(details.info, details.on_kink, details.is_over, whitening, compliance)


def _inverse(rhs: Solution, details: Details, h: Hinges) -> Solution:
    W, on_kink = details.whitening, details.on_kink
    assert W is not None
    # A product with these orthonormal columns loses half the digits that one with W Wᵀ would.
    basis = eqx.tree_at(lambda h: h.rows, h, matmul(h.rows, W))
    theta = -matmul(W, matmul(h.by_row(jnp.where(on_kink, rhs.multiplier, 0)), basis.rows))
    unbalanced = -rhs.theta
    if h.Q is not None:
        assert details.compliance is not None
        theta += matmul(details.compliance, rhs.theta - matmul(h.Q, theta))
        unbalanced += matmul(h.Q, theta)
    multiplier = basis.times(matmul(unbalanced, W))
    return Solution(theta, jnp.where(on_kink, multiplier, rhs.multiplier))


solve = Implicit(_solve, _conditions, _inverse, prepare=_factored)
