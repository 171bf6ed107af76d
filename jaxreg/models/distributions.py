"""The whole distribution of a target under the built-in families: its quantiles and its density.

Throughout, a target has the variance dispersion x `family.variance(mu)`. A subclass of a built-in
family may have another distribution, so only the families themselves are known here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import betainc, gammainc, gammaincc, logsumexp, ndtri
from jaxtyping import Array, Float

from jaxreg.models import families
from jaxreg.models.families import Family
from jaxreg.models.logarithms import log_ratio, stirling_rest
from jaxreg.runtime import program
from jaxreg.runtime.linalg import eps_of
from jaxreg.solvers.scalar import scalar_minimum

_BISECTIONS = 64
_LEAST_LOG = -700.0
_LARGEST_SIZE = 1e7
"""Beyond this size the beta function loses digits, and a negative binomial is nearly Poisson."""
_NEARLY_NORMAL = 1e-4
"""Below this squared skewness and excess kurtosis, an expansion gives a quantile."""
_SERIES_TERMS = 48


class Target(NamedTuple):
    """The distribution of a new target at each row."""

    mu: Float[Array, " m"]
    dispersion: Float[Array, " m"]
    weight: Float[Array, " m"]
    """A count family's target is a whole number divided by this exposure or number of trials."""


def _poisson_cdf(family: Family, y: Array, mu: Array, dispersion: Array) -> Array:
    return gammaincc(y / dispersion + 0.5, mu / dispersion)


def _negative_binomial_cdf(family: Family, y: Array, mu: Array, dispersion: Array) -> Array:
    overdispersion = cast(families.NegativeBinomial, family).overdispersion
    size = jnp.minimum(1 / (overdispersion * dispersion), _LARGEST_SIZE)
    exact = betainc(size, y / dispersion + 0.5, size / (size + mu / dispersion))
    limit = _poisson_cdf(family, y, mu, dispersion * (1 + overdispersion * mu))
    return jnp.where(size < _LARGEST_SIZE, exact, limit)


def _binomial_cdf(family: Family, y: Array, mu: Array, dispersion: Array) -> Array:
    below = betainc(jnp.maximum(1 - y, 0) / dispersion + 0.5, y / dispersion + 0.5, 1 - mu)
    return jnp.where(y < 1, below, 1)


_COUNT_CDFS: dict[type, Callable[[Family, Array, Array, Array], Array]] = {
    families.Poisson: _poisson_cdf,
    families.NegativeBinomial: _negative_binomial_cdf,
    families.Binomial: _binomial_cdf,
    families.Bernoulli: _binomial_cdf,
}
"""Each is exact halfway between two possible targets, at the dispersion 1 / weight."""


def has_quantiles(family: Family) -> bool:
    """Whether `quantile` knows the family."""
    return type(family) in (*_COUNT_CDFS, families.Normal, families.Gamma, families.Exponential)


@program
def quantile(family: Family, target: Target, share: Float[Array, " m"]) -> Float[Array, " m"]:
    """The least value that at least this share of targets do not exceed. It needs float64."""
    mu, dispersion, weight = target
    std = jnp.sqrt(dispersion * family.variance(mu))
    if type(family) is families.Normal:
        return mu + std * ndtri(share)
    expansion, nearly_normal = _cornish_fisher(family, target, std, ndtri(share))
    # The incomplete gamma and beta functions are slow and inexact where the expansion is good.
    skip = nearly_normal | ~(std > 0)
    mu, dispersion = jnp.where(skip, 0.5, mu), jnp.where(skip, 1, dispersion)
    cantelli_bound = mu + jnp.sqrt(dispersion * family.variance(mu) * share / (1 - share))
    if type(family) in _COUNT_CDFS:
        cdf = _COUNT_CDFS[type(family)]
        count = _bisection(
            lambda k: cdf(family, (k + 0.5) / weight, mu, dispersion) >= share,
            low=-jnp.ones_like(mu),
            high=jnp.ceil(cantelli_bound * weight) + 1,
            middle=lambda low, high: jnp.ceil((low + high) / 2),
        )
        found = jnp.where(skip, jnp.ceil(expansion * weight - 0.5), count) / weight
        return jnp.where(std > 0, jnp.clip(found, *family.mean_range), target.mu)
    log_ratio_to_mean = _bisection(
        lambda t: gammainc(1 / dispersion, jnp.exp(t) / dispersion) >= share,
        low=jnp.full_like(mu, _LEAST_LOG),
        high=jnp.log(cantelli_bound / mu),
        middle=lambda low, high: (low + high) / 2,
    )
    return jnp.where(
        std > 0, jnp.where(skip, expansion, mu * jnp.exp(log_ratio_to_mean)), target.mu
    )


def _cornish_fisher(family: Family, target: Target, std: Array, z: Array) -> tuple[Array, Array]:
    """A quantile from four cumulants, which the variance function gives, and whether it holds."""
    mu, dispersion, weight = target
    ones = jnp.ones_like(mu)
    slope, curvature = jax.jvp(
        lambda mu: jax.jvp(family.variance, (mu,), (ones,))[1], (mu,), (ones,)
    )
    skewness = dispersion * slope / std
    kurtosis = skewness**2 + dispersion * curvature
    shift = skewness * (z**2 - 1) / 6 + kurtosis * (z**3 - 3 * z) / 24
    shift -= skewness**2 * (2 * z**3 - 5 * z) / 36
    if type(family) in _COUNT_CDFS:
        shift -= z / (24 * (std * weight) ** 2)  # Sheppard's correction, for whole numbers
    return mu + std * (z + shift), jnp.maximum(skewness**2, jnp.abs(kurtosis)) < _NEARLY_NORMAL


def _bisection(
    reaches: Callable[[Array], Array],
    *,
    low: Array,
    high: Array,
    middle: Callable[[Array, Array], Array],
) -> Array:
    """The least point above `low` that `reaches`, as `high` does."""

    def halve(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, low, high = state
        point = middle(low, high)
        enough = reaches(point)
        return count + 1, jnp.where(enough, low, point), jnp.where(enough, point, high)

    def going(state: tuple[int, Array, Array]) -> Array:
        count, low, high = state
        return (count < _BISECTIONS) & jnp.any(middle(low, high) < high)

    return lax.while_loop(going, halve, (0, low, high))[2]


def has_density(family: Family) -> bool:
    """Whether `profile_log_density` knows the family, whose dispersion is then not fixed."""
    return type(family) in (families.Normal, families.Gamma, families.Tweedie)


def _log_density(family: Family, y: Array, deviance: Array, dispersion: Array) -> Array:
    """That of a mean equal to the target, less the deviance over twice the dispersion."""
    if type(family) is families.Normal:
        saturated = -jnp.log(2 * math.pi * dispersion) / 2
    elif type(family) is families.Gamma:
        saturated = -jnp.log(dispersion * y) - stirling_rest(1 / dispersion)
    else:
        saturated = _tweedie_saturated(y, dispersion, cast(families.Tweedie, family).power)
    return saturated - deviance / (2 * dispersion)


def _tweedie_saturated(y: Array, dispersion: Array, power: Array) -> Array:
    """For a power between 1 and 2, the target is the sum of a Poisson number j of gamma variables.

    The terms of the sum over j form a bell. Where that is wide, every few of them give the sum.
    """
    positive = jnp.where(y > 0, y, 1)
    rate = (positive ** (2 - power) / ((2 - power) * dispersion))[:, None]
    shape = (2 - power) / (power - 1)
    peak, width = lax.stop_gradient((rate, jnp.sqrt(rate * (power - 1))))
    stride = jnp.maximum(jnp.floor(width / 1.5), 1)
    first = jnp.maximum(jnp.round(peak) - stride * (_SERIES_TERMS // 2 - 2), 1)
    j = first + stride * jnp.arange(_SERIES_TERMS, dtype=y.dtype)[None]
    poisson_deviance = j * log_ratio(j, jnp.broadcast_to(rate, j.shape)) - (j - rate)
    terms = jnp.log(j * shape) - stirling_rest(j) - stirling_rest(j * shape)
    total = logsumexp(terms - (1 + shape) * poisson_deviance + jnp.log(stride), axis=1)
    saturated = jnp.where(y > 0, total - jnp.log(positive), 0)
    return jnp.where((power > 1) & (power < 2), saturated, jnp.nan)


def profile_log_density(
    family: Family, y: Array, deviance: Array, w: Float[Array, " n"]
) -> Float[Array, ""]:
    """The weighted mean log density, at the dispersion that makes it greatest."""

    def mean(log_dispersion: Array, family: Family, y: Array, deviance: Array, w: Array) -> Array:
        return jnp.sum(w * _log_density(family, y, deviance, jnp.exp(log_dispersion))) / jnp.sum(w)

    # At a maximum, the dispersion's own change adds nothing to a first derivative.
    fixed = lax.stop_gradient((family, y, deviance, w))
    start = lax.stop_gradient(jnp.log(jnp.sum(w * deviance) / jnp.sum(w)))
    reach = -jnp.log(eps_of(y))
    best = scalar_minimum(lambda t: -mean(t, *fixed), start, start - reach, start + reach)
    return mean(best, family, y, deviance, w)
