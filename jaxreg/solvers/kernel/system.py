"""Kernel ridge regression in its dual form, solved by a Cholesky factorisation.

Without weights or an intercept the system is (K + alpha I) a = y: see Murphy, Machine Learning: A
Probabilistic Perspective, section 14.4.3, as scikit-learn's `KernelRidge` cites it. With weights w
and an intercept b, it is

    (W K + alpha I) a + w b = W y,   with Σa = 0, or with b = 0 if there is no intercept.

Written with W, not with alpha / w, it has a finite derivative at a weight of 0. It is solved in the
symmetric form A x = √W (y - b), where A = √W K √W + alpha I and a = √W x. `iteration` solves the
same system without holding K.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxreg.core.info import FitInfo
from jaxreg.design.products import weighted_mean
from jaxreg.kernels import Kernel
from jaxreg.kernels.product import tiled_product
from jaxreg.runtime import program
from jaxreg.runtime.cholesky import cho_solve
from jaxreg.runtime.linalg import safe_divide
from jaxreg.runtime.panels import Panels
from jaxreg.solvers.implicit import Implicit
from jaxreg.solvers.kernel import bordering
from jaxreg.solvers.kernel.bordering import Leading
from jaxreg.solvers.kernel.factoring import Factor, Regularised


class Problem(eqx.Module):
    kernel: Kernel
    X: Float[Array, "n d"]
    Y: Float[Array, "n k"]
    w: Float[Array, " n"]
    alpha: Float[Array, ""]
    fit_intercept: bool = eqx.field(static=True)
    leading: Leading | None = None
    """The factor of the first rows, if that is known."""


Solution = tuple[Float[Array, "n k"], Float[Array, " k"]]
"""a and b, with a column of a for each target."""


class Fit(NamedTuple):
    """A solution in the shape of the targets."""

    coef: Float[Array, "n *k"]
    intercept: Float[Array, "*k"]
    jitter: Float[Array, ""]
    """What had to be added to alpha."""
    info: FitInfo


def right_sides(p: Problem) -> tuple[Array, Float[Array, " k"]]:
    """The columns to solve A for, and the level (the mean, or 0) that was taken from the targets.

    A last column of ones finds the intercept.
    """
    level = weighted_mean(p.Y, p.w) if p.fit_intercept else jnp.zeros_like(p.Y[0])
    columns = jnp.pad(p.Y - level[None], ((0, 0), (0, int(p.fit_intercept))), constant_values=1)
    return jnp.sqrt(p.w)[:, None] * columns, level


def combine(p: Problem, solved: Array, total: Array) -> Solution:
    """The solution on the rows of positive weight, from those columns solved and the wanted Σa."""
    a = jnp.sqrt(p.w)[:, None] * solved
    if not p.fit_intercept:
        return a, total
    a, ones = a[:, :-1], a[:, -1:]
    b = (jnp.sum(a, axis=0) - total) / jnp.sum(ones)
    return a - ones * b[None], b


def product(p: Problem, a: Array) -> Array:
    """K a. One column goes as a vector, whose product fuses with the kernel's formula."""
    return tiled_product(p.kernel, p.X, p.X, a[:, 0] if a.shape[1] == 1 else a).reshape(a.shape)


def residual(solution: Solution, p: Problem, jitter: ArrayLike) -> Solution:
    """The system's two equations, each as its left side less its right."""
    a, b = solution
    error = product(p, a) + (b[None] if p.fit_intercept else 0) - p.Y
    return p.w[:, None] * error + (p.alpha + jitter) * a, a.sum(0) if p.fit_intercept else b


def inverse(
    rhs: Solution, p: Problem, jitter: ArrayLike, solve: Callable[[Array], Array]
) -> Solution:
    """Solve with the residual's Jacobian, given a linear `solve` with A."""
    rows, total = rhs
    root = jnp.sqrt(p.w)[:, None]
    # Rows of weight 0 have the equation alpha a = rhs, and then act on the others.
    absent = rows * jnp.where(root > 0, 0, safe_divide(1.0, p.alpha + jitter))
    solved = solve(rows * safe_divide(1.0, root) - root * product(p, absent))
    if p.fit_intercept:
        solved = jnp.concatenate([solved, solve(root)], axis=1)
        total = total - absent.sum(0)
    a, b = combine(p, solved, total)
    return a + absent, b


def _solve(p: Problem) -> tuple[Solution, Factor]:
    f = bordering.factor(Regularised(p.kernel, p.X, p.w, p.alpha), p.leading)
    columns, level = right_sides(p)
    a, b = combine(p, Panels.of(f.L).solve(columns), jnp.zeros_like(level))
    return (a, b + level), f


def _residual(solution: Solution, f: Factor, p: Problem) -> Solution:
    return residual(solution, p, f.jitter)


def _inverse(rhs: Solution, f: Factor, p: Problem) -> Solution:
    return inverse(rhs, p, f.jitter, functools.partial(cho_solve, f.L))


@program
def solve(
    kernel: Kernel,
    X: Float[Array, "n d"],
    y: Float[Array, "n *k"],
    w: Float[Array, " n"],
    alpha: Float[Array, ""],
    fit_intercept: bool,
) -> Fit:
    """The solution, which is differentiable in every array and in the kernel."""
    return solve_with_factor(kernel, X, y, w, alpha=alpha, fit_intercept=fit_intercept)[0]


@program
def solve_with_factor(
    kernel: Kernel,
    X: Float[Array, "n d"],
    y: Float[Array, "n *k"],
    w: Float[Array, " n"],
    *,
    alpha: Float[Array, ""],
    fit_intercept: bool,
    leading: Leading | None = None,
) -> tuple[Fit, Float[Array, "n n"]]:
    """`solve`, and the factor of A, which has no derivative."""
    Y = y.reshape(len(y), -1)
    problem = Problem(kernel, X, Y, w, alpha=alpha, fit_intercept=fit_intercept, leading=leading)
    (a, b), f = Implicit(_solve, _residual, _inverse, symmetric=False)(problem)
    return Fit(a.reshape(y.shape), b.reshape(y.shape[1:]), f.jitter, f.info), f.L
