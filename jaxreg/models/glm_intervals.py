"""A generalised linear model's intervals: for a mean, and for a new target."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, ArrayLike, Float

from jaxreg.core.hyper import cast
from jaxreg.models.distributions import Target, quantile
from jaxreg.models.families import Family
from jaxreg.models.links import Link
from jaxreg.runtime import is_eager, program
from jaxreg.runtime.linalg import safe_divide, safe_sqrt

_BLOCK_ROWS = 512
"""Rows go through the search for quantiles in blocks of one length, which compile once."""


class Estimate(NamedTuple):
    """The linear predictor at some rows, and its sampling variance."""

    family: Family
    link: Link
    eta: Float[Array, " m"]
    variance: Float[Array, " m"]


def of_mean(estimate: Estimate, level: float) -> tuple[Array, Array]:
    """The normal interval of the linear predictor, mapped through the link."""
    return _of_mean(estimate, np.asarray((1 - level) / 2, estimate.eta.dtype))


@program
def _of_mean(estimate: Estimate, tail: ArrayLike) -> tuple[Array, Array]:
    family, link, eta, variance = cast(estimate, estimate.eta.dtype)
    mu, rate = jax.jvp(link.mean, (eta,), (jnp.ones_like(eta),))
    margin = -ndtri(tail) * safe_sqrt(variance) * jnp.where(rate < 0, -1, 1)
    low, high = link.mean(eta - margin), link.mean(eta + margin)
    # An end on the wrong side of the mean has passed a pole, such as the inverse link's at 0.
    low, high = jnp.where(low > mu, -jnp.inf, low), jnp.where(high < mu, jnp.inf, high)
    return jnp.clip(low, *family.mean_range), jnp.clip(high, *family.mean_range)


def of_target(
    estimate: Estimate, dispersion: Array, weight: Array, level: float, *, plug_in: bool
) -> tuple[Array, Array]:
    """Equal-tailed bounds from the family's quantiles."""
    if not is_eager():
        raise ValueError(
            "A GLM's interval for a new target is not available under jit, vmap or grad. Call it "
            "outside them, or pass include_noise=False for the mean."
        )
    family, link, eta, variance = jax.device_get(estimate)
    m = len(eta)
    if m == 0:
        return estimate.eta, estimate.eta
    rows = np.array([eta, 0 * variance if plug_in else variance, weight], np.float64)
    rows = np.pad(rows, [(0, 0), (0, -m % _BLOCK_ROWS)], "edge")
    fixed = np.float64(dispersion), np.float64((1 - level) / 2)
    # In float32, the incomplete gamma and beta functions keep too few digits for large counts.
    with jax.enable_x64(True):
        blocks = [
            np.asarray(_of_target(Estimate(family, link, *block[:2]), block[2], *fixed))
            for block in np.split(rows, rows.shape[1] // _BLOCK_ROWS, axis=1)
        ]
    low, high = np.concatenate(blocks, axis=1)[:, :m].astype(eta.dtype)
    if (outside := np.isnan(low) & ~np.isnan(eta)).any():
        raise ValueError(
            f"The mean at row {outside.argmax()} is outside the family's range, so its target has "
            "no distribution. The link does not hold that far from the training data."
        )
    return jax.device_put(low), jax.device_put(high)


@program
def _of_target(
    estimate: Estimate, weight: Array, dispersion: ArrayLike, tail: ArrayLike
) -> Float[Array, "2 m"]:
    family, link, eta, variance = cast(estimate, estimate.eta.dtype)
    mu, rate = jax.jvp(link.mean, (eta,), (jnp.ones_like(eta),))
    inside = family.holds(mu) & jnp.isfinite(mu)
    mu = jnp.where(inside, mu, family.inner_mean)
    # The mean's variance, by the delta method, joins the noise as a greater dispersion.
    added = safe_divide(jnp.where(inside, rate**2 * variance, 0), family.variance(mu))
    target = Target(mu, added + dispersion / weight, weight)
    shares = jnp.array([tail, 1 - tail])
    bounds = jax.vmap(lambda share: quantile(family, target, jnp.full_like(mu, share)))(shares)
    return jnp.where(inside[None], bounds, jnp.nan)
