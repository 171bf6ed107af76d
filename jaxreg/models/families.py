"""Families: how a generalised linear model's target varies around its mean."""

import abc
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.core.hyper import POSITIVE, Domain, Hyper, Tunable, hyper
from jaxreg.models.links import IdentityLink, InverseLink, Link, LogitLink, LogLink
from jaxreg.models.logarithms import log_of, log_ratio, stirling_rest
from jaxreg.runtime.linalg import eps_of

_RESTS_ON = {
    "terms": ("unit_deviance", "variance", "holds", "mean_range"),
    "canonical_link": ("unit_deviance", "variance"),
    "log_likelihood": ("unit_deviance", "variance"),
    "log_likelihood_at": ("unit_deviance", "variance", "log_likelihood"),
}
"""Each closed form, and the parts of a family that it is derived from."""

__all__ = [
    "Bernoulli",
    "Binomial",
    "Exponential",
    "Family",
    "Gamma",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Tweedie",
]


class Family(Tunable):
    """A distribution of the target. Subclass it and write `variance` and `unit_deviance`.

    The fit minimises `unit_deviance`, and `variance` gives its ordinary standard errors.
    """

    name: ClassVar[str] = ""
    """What `GLM(family=...)` and `summary` call it."""
    default_link: ClassVar[type[Link]] = IdentityLink
    """The link of a `GLM` that names none."""
    canonical_link: ClassVar[type[Link] | None] = None
    """The link under which observed and expected information agree."""
    mean_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The least and the greatest mean."""
    fixed_dispersion: ClassVar[bool] = False
    """Whether the dispersion is 1, rather than estimated."""
    weights_are_trials: ClassVar[bool] = False
    """Whether a row of weight k is one observation of k trials, rather than k observations."""
    custom_deviance: ClassVar[bool] = True
    """Whether the deviance is a user's, and so need not be the one that `variance` implies."""

    def __init_subclass__(cls, **options: object) -> None:
        """Drop the inherited closed forms that would ignore a part which the subclass replaces."""
        super().__init_subclass__(**options)

        def depth(name: str) -> int:
            return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

        cls.custom_deviance = cls.__mro__[depth("unit_deviance")].__module__ != __name__
        for form, parts in _RESTS_ON.items():
            home = cls.__mro__[depth(form)]
            if home.__module__ == __name__ and min(map(depth, parts)) < depth(form):
                setattr(cls, form, vars(Family)[form])

    @abc.abstractmethod
    def variance(self, mu: Array) -> Array:
        """The variance of a target with mean `mu`, at dispersion 1.

        Args:
            mu: The means.
        """

    @abc.abstractmethod
    def unit_deviance(self, y: Array, mu: Array) -> Array:
        """Twice the log-likelihood that each row loses by having mean `mu` rather than `y`.

        Args:
            y: The targets.
            mu: The means.
        """

    def accepts(self, y: Array) -> Array:
        """Whether each target is possible.

        Args:
            y: The targets.
        """
        return self.holds(y)

    @property
    def targets(self) -> str:
        """What `accepts` asks for, in words."""
        return "between {:g} and {:g}".format(*self.mean_range)

    def holds(self, mu: Array) -> Array:
        """Whether each mean is in range.

        Args:
            mu: The means.
        """
        return (mu >= self.mean_range[0]) & (mu <= self.mean_range[1])

    @property
    def inner_mean(self) -> float:
        """Some mean well inside the range, to stand in where there is no better one."""
        low, high = self.mean_range
        margin = min((high - low) / 4, 0.5)
        return min(max(0.5, low + margin), high - margin)

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        """The weighted sum over rows, for AIC. NaN stands for a likelihood that is not known.

        Args:
            y: The targets.
            mu: The means.
            w: The rows' weights.
            dispersion: The factor of the variance.
        """
        return jnp.full_like(dispersion, jnp.nan)

    def log_likelihood_at(
        self, link: Link, y: Array, eta: Array, w: Array, dispersion: Array
    ) -> Array:
        """`log_likelihood` from `eta`, which may hold digits that the mean has lost.

        Args:
            link: The map from the linear predictor to the mean.
            y: The targets.
            eta: The linear predictors.
            w: The rows' weights.
            dispersion: The factor of the variance.
        """
        return self.log_likelihood(y, link.mean(eta), w, dispersion)

    def terms(self, link: Link, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        """Each row's deviance, the slope of half of it in `eta`, and its expected curvature.

        The deviance is infinite where the mean is out of range. Override this where a link allows
        a form that survives a mean which rounds to the edge of the range.

        Args:
            link: The map from the linear predictor to the mean.
            y: The targets.
            eta: The linear predictors.
        """
        mu, rate = jax.jvp(link.mean, (eta,), (jnp.ones_like(eta),))
        inside = self.holds(mu) & jnp.isfinite(mu)
        mu = jnp.where(inside, mu, self.inner_mean)
        spread = jnp.sqrt(jnp.maximum(self.variance(mu), jnp.finfo(mu.dtype).tiny))
        deviance = jnp.where(inside, self.unit_deviance(y, mu), jnp.inf)
        slope = (mu - y) / spread * (rate / spread)
        if self.custom_deviance:
            slope = self._half_slope(self._off_kinks(y, mu), mu) * rate
        return deviance, slope, (rate / spread) ** 2

    def _off_kinks(self, y: Array, mu: Array) -> Array:
        """`y`, moved by a rounding where the deviance has a value but no automatic derivative.

        That is so for y log(y / mu) at y = 0.
        """
        at, mu = lax.stop_gradient((y, mu))
        step = 2 * eps_of(mu) * jnp.abs(jnp.where(at == 0, mu, at))
        usable = jnp.isfinite(self._half_slope(at, mu))
        return y + jnp.where(usable, 0, jnp.where(mu < at, -step, step))

    def _half_slope(self, y: Array, mu: Array) -> Array:
        return jax.jvp(lambda mu: self.unit_deviance(y, mu), (mu,), (jnp.ones_like(mu),))[1] / 2


def _log(x: Array) -> Array:
    """log(x), or 0 where x is 0."""
    return jnp.log(jnp.where(x == 0, 1, x))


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
    """The normal log-likelihood at the variance that maximises it.

    Args:
        squared_error: The weighted sum of squared residuals.
        n: The sum of the weights.
    """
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
        return 2 * ((y - mu) / mu - log_ratio(y, mu))

    def accepts(self, y: Array) -> Array:
        return y > 0

    @property
    def targets(self) -> str:
        return "positive"

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        shape = 1 / dispersion
        saturated = jnp.log(shape) - jnp.log(y) - stirling_rest(shape)
        return jnp.sum(w * (saturated - shape * self.unit_deviance(y, mu) / 2))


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
        return 2 * (y * log_ratio(y, mu) - (y - mu))

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        return -jnp.sum(w * (stirling_rest(y) + self.unit_deviance(y, mu) / 2))

    def terms(self, link: Link, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        if type(link) is not LogLink:
            return super().terms(link, y, eta)
        mu = jnp.exp(eta)
        miss = eta - _log(y)
        # The two terms cancel near the target, and so must share the rounding of `miss`.
        excess = jnp.where((y > 0) & (miss < 1), y * jnp.expm1(jnp.minimum(miss, 1)), mu - y)
        return 2 * (excess - y * miss), mu - y, mu


class NegativeBinomial(_NonNegative):
    """Counts, with variance mean + overdispersion mean².

    Args:
        overdispersion: The factor of mean², which statsmodels calls alpha.
            `GLM(fit_overdispersion=True)` estimates it.
    """

    overdispersion: Hyper = hyper(POSITIVE, 1.0)

    name = "negative_binomial"
    fixed_dispersion = True

    def variance(self, mu: Array) -> Array:
        return mu + self.overdispersion * mu**2

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        size = 1 / self.overdispersion
        # In this form neither term outgrows their difference, at any overdispersion.
        change = (y - mu) / (mu + size)
        shifted = log_of((y + size) / (mu + size), change)
        some, mean = jnp.where(y == 0, 1, y), jnp.where(y == 0, 1, mu)
        ratio = some / mean * ((mean + size) / (some + size))
        shares = log_of(ratio, (some - mean) / mean * (size / (some + size)))
        return 2 * (y * shares - size * shifted)

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        size = 1 / self.overdispersion
        ways = stirling_rest(y + size) - stirling_rest(size) - stirling_rest(y)
        return jnp.sum(w * (ways - jnp.log1p(y / size) - self.unit_deviance(y, mu) / 2))


class Tweedie(_NonNegative):
    """Variance proportional to mean^power. Below power 2, targets may be exactly 0.

    Args:
        power: At least 1, which is Poisson's. 2 is the gamma family's. It is not estimated.
    """

    power: Hyper = hyper(Domain("at least 1, and finite", low=1.0, includes_low=True), 1.5)

    name = "tweedie"

    def variance(self, mu: Array) -> Array:
        return mu**self.power

    def unit_deviance(self, y: Array, mu: Array) -> Array:
        p = self.power
        miss = log_ratio(y, mu)
        above_0 = jnp.exp(miss) * _box_cox(miss, 1 - p) - _box_cox(miss, 2 - p)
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
        return 2 * (y * log_ratio(y, mu) + (1 - y) * log_ratio(1 - y, 1 - mu, mu - y))

    @property
    def targets(self) -> str:
        return "between 0 and 1 (successes / trials, with the trials as sample_weight)"

    def log_likelihood(self, y: Array, mu: Array, w: Array, dispersion: Array) -> Array:
        return _binomial_log_likelihood(y, w, self.unit_deviance(y, mu))

    def log_likelihood_at(
        self, link: Link, y: Array, eta: Array, w: Array, dispersion: Array
    ) -> Array:
        return _binomial_log_likelihood(y, w, self.terms(link, y, eta)[0])

    def terms(self, link: Link, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        if type(link) is not LogitLink:
            return super().terms(link, y, eta)
        mu, rest = jax.nn.sigmoid(eta), jax.nn.sigmoid(-eta)
        return 2 * self._logit_loss(y, eta), (1 - y) * mu - y * rest, mu * rest

    def _logit_loss(self, y: Array, eta: Array) -> Array:
        """Half the deviance. Near the target, it is a form that many trials cannot magnify."""
        far = _cross_entropy(y, eta) + y * _log(y) + (1 - y) * _log(1 - y)
        rarer = jnp.where(y < 1 - y, y, 1 - y)
        miss = eta - _log(y) + _log(1 - y)
        miss = jnp.clip(jnp.where(y < 1 - y, miss, -miss), -1, 1)
        near = jnp.log1p(rarer * jnp.expm1(miss)) - rarer * miss
        return jnp.where((rarer > 0) & (jnp.abs(miss) < 1), near, far)


def _cross_entropy(y: Array, eta: Array) -> Array:
    return y * jax.nn.softplus(-eta) + (1 - y) * jax.nn.softplus(eta)


def _binomial_log_likelihood(y: Array, trials: Array, deviance: Array) -> Array:
    ways = stirling_rest(trials) - stirling_rest(trials * y) - stirling_rest(trials * (1 - y))
    return jnp.sum(ways - trials * deviance / 2)


class Bernoulli(Binomial):
    """Targets of 0 or 1. With the default link this is logistic regression."""

    name = "bernoulli"
    weights_are_trials = False

    def accepts(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    @property
    def targets(self) -> str:
        return "0 or 1 (the binomial family takes shares)"

    def _logit_loss(self, y: Array, eta: Array) -> Array:
        return _cross_entropy(y, eta)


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
