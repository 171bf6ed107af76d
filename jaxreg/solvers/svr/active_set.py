"""The linear equations that hold at the dual's optimum, from which its derivatives follow.

A small change of the problem leaves each dual at 0, at its bound, or free. With F the free rows,
and a column of E marking the rows of each of `dual.groups`, the optimum solves

    (K a)[F] + E[F] multipliers + epsilon sign[F] = y[F]
    Eᵀa = the groups' sums

With one group, its multiplier is the intercept. With two, they are the tube's edges.
`solvers.implicit` differentiates these equations, given their `residual` and its `inverse`.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.info import FitInfo
from jaxreg.kernels.product import tiled_product
from jaxreg.runtime import program
from jaxreg.runtime.linalg import add_diagonal, matmul, safe_divide
from jaxreg.solvers.active_set import solve_active
from jaxreg.solvers.svr import dual
from jaxreg.solvers.svr.dual import Problem


class Unknowns(NamedTuple):
    """The unknowns of the equations, or anything with one value for each equation."""

    duals: Float[Array, " n"]
    """0 where a row is not free."""
    multipliers: Float[Array, " 2"]


class ActiveSet(eqx.Module):
    """What a small change of the problem leaves as it is, and how the solver ended."""

    info: FitInfo
    residual: Float[Array, " n"]
    sign: Float[Array, " n"]
    free: Bool[Array, " n"]
    groups: Bool[Array, "2 n"]
    by_sign: Bool[Array, ""]
    ends: Int[Array, "2 2"]
    """For each group, the two rows that confine its multiplier when none of its rows is free."""
    end_signs: Float[Array, "2 2"]
    """The edge that each of those rows would reach first: 1 for the upper, -1 for the lower."""

    @property
    def has_free(self) -> Bool[Array, " 2"]:
        """Whether each group has a free row. If not, the equations leave its multiplier open."""
        return jnp.any(self.groups & self.free[None], axis=1)

    def all_duals(self, unknowns: Unknowns, p: Problem) -> Float[Array, " n"]:
        return jnp.where(self.free, unknowns.duals, self.sign * p.bound)


@program
def classify(p: Problem, state: dual.State) -> tuple[Unknowns, ActiveSet]:
    """Read the unknowns and the active set off a solver's last state."""
    a = state.a
    # With a centre there is no epsilon, and so nothing holds a dual at 0.
    free = dual.is_free(a, p.bound) if p.centre is None else jnp.abs(a) < p.bound
    epsilon = p.l1_weight
    by_sign = (dual.current_epsilon(p, a, state.residual) > 0) & (p.epsilon is None)
    members = (dual.groups(a, by_sign) & free[None]).astype(a.dtype)
    totals = matmul(members, state.residual - epsilon * jnp.sign(a))
    multipliers = safe_divide(totals, members.sum(axis=1))

    on_intercept = dual.intercept_limits(a, state.residual, p.bound, epsilon)
    on_edges = dual.edge_limits(a, state.residual, p.bound)
    limits = dual.Sides(
        up=jnp.where(by_sign, on_edges.up, on_intercept.up[None]),
        low=jnp.where(by_sign, on_edges.low, on_intercept.low[None]),
    )
    ends, end_signs = _tightest_rows(a, limits)

    # A row of weight 0 outside the tube would go to its bound as soon as it had any weight.
    first, second = jnp.where(members.any(axis=1), multipliers, dual.between(limits))
    is_above = state.residual > first + epsilon
    is_below = state.residual < jnp.where(by_sign, second, first - epsilon)
    sign = jnp.where(p.bound > 0, jnp.sign(a), is_above.astype(a.dtype) - is_below.astype(a.dtype))
    active = ActiveSet(
        info=state.info,
        residual=state.residual,
        sign=sign,
        free=free,
        groups=dual.groups(sign, by_sign),
        by_sign=by_sign,
        ends=ends,
        end_signs=end_signs,
    )
    return Unknowns(jnp.where(free, a, 0), multipliers), active


def _tightest_rows(a: Array, limits: dual.Sides) -> tuple[Int[Array, "2 2"], Float[Array, "2 2"]]:
    """`ActiveSet.ends` and `end_signs`. Where one side has no limit, the other serves for both."""
    i = limits.up.argmax(axis=1)
    j = limits.low.argmin(axis=1)
    rows = jnp.stack([i, j], axis=1)
    signs = jnp.where(jnp.stack([a[i] >= 0, a[j] > 0], axis=1), 1, -1).astype(a.dtype)
    is_open = jnp.isinf(jnp.stack([limits.up.max(axis=1), limits.low.min(axis=1)], axis=1))
    return jnp.where(is_open, rows[:, ::-1], rows), jnp.where(is_open, signs[:, ::-1], signs)


def residual(unknowns: Unknowns, active: ActiveSet, p: Problem) -> Unknowns:
    """The errors of the equations. An unknown that has no equation is required to be 0."""
    a = p.coefficients(active.all_duals(unknowns, p))
    groups = (active.groups & active.has_free[:, None]).astype(a.dtype)
    # The free rows go first, so that the product can stop after them.
    order = jnp.argsort(~active.free, stable=True)
    Ka = tiled_product(p.K.kernel, p.K.X[order], p.K.X, a, n_rows=jnp.sum(active.free))
    Ka = jnp.zeros_like(Ka).at[order].set(Ka, unique_indices=True)
    off_edge = Ka + matmul(unknowns.multipliers, groups) + p.l1_weight * active.sign - p.y
    off_sum = matmul(groups, a) - dual.group_sums(p, active.by_sign)
    return Unknowns(
        duals=jnp.where(active.free, off_edge, unknowns.duals),
        multipliers=jnp.where(active.has_free, off_sum, unknowns.multipliers),
    )


def inverse(rhs: Unknowns, active: ActiveSet, p: Problem) -> Unknowns:
    """Solve with the Jacobian of `residual`, by eliminating the duals."""
    dtype = rhs.duals.dtype
    E = (active.groups & active.free[None]).astype(dtype).T
    # K may be singular where K + c E Eᵀ is not, and the constraints make the two equivalent.
    c = safe_divide(jnp.sum(p.K.diagonal() * active.free), jnp.sum(E) ** 2)
    c = jnp.where(c > 0, c, 1)

    def block(rows: Array) -> Array:
        return p.K.block(rows) + c * matmul(E[rows], E[rows].T)

    def product(v: Array) -> Array:
        return p.K.times(v) + c * matmul(E, matmul(v, E))

    def diagonal() -> Array:
        return p.K.diagonal() + c

    columns = jnp.column_stack([rhs.duals + c * matmul(E, rhs.multipliers), E])
    solved = solve_active(block, product, active.free, columns, diagonal)
    unconstrained = solved[:, 0]
    Z = solved[:, 1:]
    schur = add_diagonal(matmul(E.T, Z), (~active.has_free).astype(dtype))
    excess = matmul(unconstrained, E) - rhs.multipliers
    multipliers = jnp.linalg.solve(schur, jnp.where(active.has_free, excess, rhs.multipliers))
    duals = jnp.where(active.free, unconstrained - matmul(Z, multipliers), rhs.duals)
    return Unknowns(duals, multipliers)
