"""Families: how a generalised linear model's target varies around its mean."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlog1py, xlogy
from jaxtyping import Array

from jaxreg.core.hyper import POSITIVE, Domain, Hyper, Tunable, hyper
from jaxreg.models.links import IdentityLink, InverseLink, Link, LogitLink, LogLink


class Family(Tunable):
    """A distribution of the target. Subclass it and write `variance` and `unit_deviance`."""

    name: ClassVar[str] = ""
    default_link: ClassVar[type[Link]] = IdentityLink
    canonical_link: ClassVar[type[Link] | None] = None
    """The link under which observed and expected information agree. Naming it saves work."""
    mean_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    fixed_dispersion: ClassVar[bool] = False
    """Whether the dispersion is 1, rather than estimated."""
    weights_are_trials: ClassVar[bool] = False
    """Whether a row of weight k is one observation of k trials, rather than k observations."""

    @abc.abstractmethod
    def variance(self, mu: Array) -> Array:
        """The variance of a target with mean `mu`, at dispersion 1."""

    @abc.abstractmethod
    def unit_deviance(self, y: Array, mu: Array) -> Array:
        """Twice the log-likelihood that each row loses by having mean `mu` rather than `y`."""

    def accepts(self, y: Array) -> Array:
        """Whether each target is possible."""
        return self.holds(y)

    @property
    def targets(self) -> str:
        """What `accepts` asks for, in words."""
        return "between {:g} and {:g}".format(*self.mean_range)

    def holds(self, mu: Any) -> Array:
        """Whether each mean is in range."""
        return (mu >= self.mean_range[0]) & (mu <= self.mean_range[1])

    @property
    def inner_mean(self) -> float:
        """Some mean well inside the range, to stand in where there is no better one."""
        low, high = self.mean_range
        margin = min((high - low) / 4, 0.5)
        return min(max(0.5, low + margin), high - margin)

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        """The weighted sum over rows, for AIC. NaN stands for a likelihood that is not known."""
        return jnp.full_like(dispersion, jnp.nan)

    def terms(self, link: Link, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        """Each row's deviance, the slope of half of it in `eta`, and its expected curvature.

        The deviance is infinite where the mean is out of range. Override this where a link allows
        a form that survives a mean which rounds to the edge of the range.
        """
        mu, rate = jax.jvp(link.mean, (eta,), (jnp.ones_like(eta),))
        inside = self.holds(mu) & jnp.isfinite(mu)
        mu = jnp.where(inside, mu, self.inner_mean)
        spread = jnp.sqrt(jnp.maximum(self.variance(mu), jnp.finfo(mu.dtype).tiny))
        deviance = jnp.where(inside, self.unit_deviance(y, mu), jnp.inf)
        return deviance, (mu - y) / spread * (rate / spread), (rate / spread) ** 2


def _log_ratio(y: Array, mu: Array) -> Array:
    """log(y / mu), or 0 where y is 0."""
    return jnp.log(jnp.where(y == 0, 1, y) / jnp.where(y == 0, 1, mu))


class Normal(Family):
    """Any real target, with constant variance."""

    name = "normal"
    canonical_link = IdentityLink

    def variance(self, mu: Array) -> Array:
        return jnp.ones_like(mu)

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return (y - mu) ** 2

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        return normal_log_likelihood(jnp.sum(w * (y - mu) ** 2), jnp.sum(w))


def normal_log_likelihood(squared_error: Array, n: Array) -> Array:
    """The normal log-likelihood at the variance that maximises it."""
    return -n / 2 * (jnp.log(2 * math.pi * squared_error / n) + 1)


class Gamma(Family):
    """Positive targets, with variance proportional to mean²."""

    name = "gamma"
    default_link = InverseLink
    canonical_link = InverseLink
    mean_range = (0.0, math.inf)

    def variance(self, mu: Array) -> Array:
        return mu**2

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return 2 * (y / mu - 1 - jnp.log(y / mu))

    def accepts(self, y: Array) -> Array:
        return y > 0

    @property
    def targets(self) -> str:
        return "positive"

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        shape = 1 / dispersion
        return jnp.sum(
            w * (shape * (jnp.log(shape * y / mu) - y / mu) - jnp.log(y) - gammaln(shape))
        )


class Exponential(Gamma):
    """`Gamma` with its dispersion fixed at 1."""

    name = "exponential"
    fixed_dispersion = True


class _NonNegative(Family):
    default_link = LogLink
    mean_range = (0.0, math.inf)

    @property
    def targets(self) -> str:
        return "zero or positive"


class Poisson(_NonNegative):
    """Counts, with variance equal to the mean. Rates need not be whole numbers."""

    name = "poisson"
    canonical_link = LogLink
    fixed_dispersion = True

    def variance(self, mu: Array) -> Array:
        return mu

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return 2 * (y * _log_ratio(y, mu) - y + mu)

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        return jnp.sum(w * (xlogy(y, mu) - mu - gammaln(y + 1)))

    def terms(self, link: Link, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        if type(link) is not LogLink:
            return super().terms(link, y, eta)
        mu = jnp.exp(eta)
        return 2 * (y * (_log_ratio(y, jnp.ones_like(y)) - eta) - y + mu), mu - y, mu


class NegativeBinomial(_NonNegative):
    """Counts, with variance mean + overdispersion mean². statsmodels calls that factor alpha."""

    overdispersion: Hyper = hyper(POSITIVE, 1.0)

    name = "negative_binomial"
    fixed_dispersion = True

    def variance(self, mu: Array) -> Array:
        return mu + self.overdispersion * mu**2

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        size = 1 / self.overdispersion
        # log1p keeps the Poisson limit, and log a mean that dwarfs the target.
        change = (y - mu) / (mu + size)
        near = jnp.log1p(jnp.maximum(change, -0.5))
        log_ratio = jnp.where(change > -0.5, near, jnp.log((y + size) / (mu + size)))
        return 2 * (y * _log_ratio(y, mu) - (y + size) * log_ratio)

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        size = 1 / self.overdispersion
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return jnp.sum(w * (ways + xlogy(y, mu / size) - (y + size) * jnp.log1p(mu / size)))


class Tweedie(_NonNegative):
    """Variance proportional to mean^power. Below power 2, targets may be exactly 0."""

    power: Hyper = hyper(Domain("at least 1, and finite", low=1.0, includes_low=True), 1.5)

    name = "tweedie"

    def variance(self, mu: Array) -> Array:
        return mu**self.power

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        p, log_ratio = self.power, _log_ratio(y, mu)
        above_0 = jnp.exp(log_ratio) * _box_cox(log_ratio, 1 - p) - _box_cox(log_ratio, 2 - p)
        at_0 = 1 / jnp.where(p < 2, 2 - p, 1)
        return 2 * mu ** (2 - p) * jnp.where(y == 0, at_0, above_0)

    def accepts(self, y: Array) -> Array:
        return (y > 0) | ((y == 0) & (self.power < 2))

    @property
    def targets(self) -> str:
        return "positive, or 0 if power is below 2"


def _box_cox(log_x: Array, power: Array) -> Array:
    """(x^power - 1) / power, with its limit and that limit's slope at power 0."""
    limit = log_x * (1 + power * log_x / 2)
    return jnp.where(power == 0, limit, jnp.expm1(power * log_x) / jnp.where(power == 0, 1, power))


class Binomial(Family):
    """The share of trials that succeed. `sample_weight` is each row's number of trials."""

    name = "binomial"
    default_link = LogitLink
    canonical_link = LogitLink
    mean_range = (0.0, 1.0)
    fixed_dispersion = True
    weights_are_trials: ClassVar[bool] = True

    def variance(self, mu: Array) -> Array:
        return mu * (1 - mu)

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        return 2 * (y * _log_ratio(y, mu) + (1 - y) * _log_ratio(1 - y, 1 - mu))

    @property
    def targets(self) -> str:
        return "between 0 and 1 (successes / trials, with the trials as sample_weight)"

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        ways = gammaln(w + 1) - gammaln(w * y + 1) - gammaln(w * (1 - y) + 1)
        return jnp.sum(ways + w * (xlogy(y, mu) + xlog1py(1 - y, -mu)))

    def terms(self, link: Link, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        if type(link) is not LogitLink:
            return super().terms(link, y, eta)
        one = jnp.ones_like(y)
        successes = y * (_log_ratio(y, one) + jax.nn.softplus(-eta))
        failures = (1 - y) * (_log_ratio(1 - y, one) + jax.nn.softplus(eta))
        mu, rest = jax.nn.sigmoid(eta), jax.nn.sigmoid(-eta)
        return 2 * (successes + failures), (1 - y) * mu - y * rest, mu * rest


class Bernoulli(Binomial):
    """Targets of 0 or 1. With the default link this is logistic regression."""

    name = "bernoulli"
    weights_are_trials = False

    def accepts(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    @property
    def targets(self) -> str:
        return "0 or 1 (the binomial family takes shares)"


FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        Normal,
        Exponential,
        Gamma,
        Poisson,
        Bernoulli,
        Binomial,
        NegativeBinomial,
        Tweedie,
    )
}
