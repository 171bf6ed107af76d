"""The inputs of a generalised linear model, and the terms that each row adds to its objective."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design import Matrix, centred_product
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import eps_of, safe_divide


class Link(Protocol):
    """What the solver needs of a `jaxreg.links.Link`."""

    def mean(self, eta: Array) -> Array: ...

    def predictor(self, mu: Array) -> Array: ...


class Family(Protocol):
    """What the solver needs of a `jaxreg.families.Family`."""

    mean_range: ClassVar[tuple[float, float]]
    custom_deviance: ClassVar[bool]

    @property
    def canonical_link(self) -> type | None: ...

    @property
    def inner_mean(self) -> float: ...

    def terms(self, link: Any, y: Array, eta: Array) -> tuple[Array, Array, Array]: ...


class Problem(eqx.Module):
    """The data, the model, a penalty for each column, and when to stop."""

    X: Matrix
    y: Float[Array, " n"]
    w: Float[Array, " n"]
    offset: Float[Array, " n"]
    l1: Float[Array, " d"]
    l2: Float[Array, " d"]
    family: Family
    link: Link
    tol: Float[Array, ""]
    """The bound on the Newton decrement, as a share of the root of twice the objective."""
    max_iter: Int[Array, ""]
    fit_intercept: bool = eqx.field(static=True)
    positive: bool = eqx.field(static=True)
    proximal: bool = eqx.field(static=True)
    """False if there is surely neither an L1 term nor a constraint."""
    wide: bool = eqx.field(static=True)
    """Whether to work on the rows, and never form a d x d matrix."""
    exact_hessian: bool = eqx.field(static=True)
    """Whether the last Hessian must be exact, as standard errors need."""
    start: "Point | None" = None
    """An earlier fit to go on from, about the centre 0."""

    @property
    def share(self) -> Float[Array, " n"]:
        return self.w / jnp.sum(self.w)

    @property
    def smooth(self) -> Bool[Array, ""]:
        """Whether there is neither an L1 term nor a constraint."""
        return jnp.all(self.l1 == 0) & (not self.positive)

    @property
    def canonical(self) -> bool:
        """Whether the observed curvature is the expected one."""
        return type(self.link) is self.family.canonical_link and not self.family.custom_deviance

    @property
    def is_large(self) -> bool:
        """Whether the ways to save work on X are worth compiling."""
        n, d = self.X.shape
        return not self.wide and n * d >= profile().linear.large_glm_entries

    def at_rows(self, rows: Int[Array, " m"]) -> "Problem":
        """The problem on some of the rows."""
        return dataclasses.replace(
            self, X=self.X[rows], y=self.y[rows], w=self.w[rows], offset=self.offset[rows]
        )

    def penalty(self, coef: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.sum(self.l1 * jnp.abs(coef) + self.l2 * coef**2 / 2)


class Point(NamedTuple):
    """eta = (X - centre) coef + level + offset, for a centre that is kept beside the point."""

    coef: Float[Array, " d"]
    level: Float[Array, ""]


class Terms(NamedTuple):
    """Each row's deviance, and the slope and the curvatures of half of it in eta."""

    deviance: Float[Array, " n"]
    slope: Float[Array, " n"]
    expected: Float[Array, " n"]
    observed: Float[Array, " n"]


def linear_part(X: Matrix, centre: Float[Array, " d"], point: Point) -> Float[Array, " n"]:
    """eta without the offset."""
    return centred_product(X, centre, point.coef) + point.level


def stand_in(p: Problem, eta: Array, used: Bool[Array, " n"]) -> tuple[Array, Array]:
    """`y` and `eta`, with harmless values in the rows that are not `used`."""
    mean = jnp.asarray(p.family.inner_mean, eta.dtype)
    return jnp.where(used, p.y, mean), jnp.where(used, eta, p.link.predictor(mean))


def terms_at(p: Problem, eta: Float[Array, " n"]) -> Terms:
    """The terms, which are finite in the rows of weight 0 wherever those rows lie."""
    y, eta = stand_in(p, eta, p.w > 0)
    if p.canonical:
        deviance, slope, expected = p.family.terms(p.link, y, eta)
        return Terms(deviance, slope, expected, observed=expected)
    (deviance, slope, expected), (_, observed, _) = jax.jvp(
        lambda eta: p.family.terms(p.link, y, eta), (eta,), (jnp.ones_like(eta),)
    )
    if p.family.custom_deviance:
        expected = _secant(p.link, y, eta, slope=slope, otherwise=expected)
    return Terms(deviance, slope, expected, observed)


def _secant(link: Link, y: Array, eta: Array, *, slope: Array, otherwise: Array) -> Array:
    """The weight of iteratively reweighted least squares: the slope over the working residual.

    It is the expected curvature if the deviance is the one that the variance implies. For another,
    such as Huber's, it keeps a step as long as the residuals that it has to cover.
    """
    mu, rate = jax.jvp(link.mean, (eta,), (jnp.ones_like(eta),))
    secant = slope * safe_divide(rate, mu - y)
    apart = jnp.abs(mu - y) > 100 * eps_of(mu) * jnp.abs(mu)
    return jnp.where(apart & (secant > 0) & jnp.isfinite(secant), secant, otherwise)
