"""Weighted, differentiable scores of predictions."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.core.capabilities import HasDeviance, has_std
from jaxreg.core.checks import Input, as_float
from jaxreg.core.hyper import cast
from jaxreg.design.products import weighted_mean, weighted_variance
from jaxreg.models.distributions import has_density, profile_log_density
from jaxreg.models.families import Family
from jaxreg.models.glm_fit import GLMFit
from jaxreg.runtime import program
from jaxreg.runtime.linalg import safe_divide, safe_sqrt

__all__ = ["correlation", "log_density", "mae", "mse", "r2", "rmse"]


def _arrays(y: Input, prediction: Input, sample_weight: Input) -> tuple[Array, Array, Array]:
    """Targets and predictions with a column for each target, and the weights."""
    y, prediction = as_float(y, "y"), as_float(prediction, "prediction")
    w = jnp.ones(len(y), y.dtype) if sample_weight is None else as_float(sample_weight, "weights")
    if y.size != prediction.size or not len(y) == len(prediction) == w.size or w.ndim != 1:
        raise ValueError(
            f"The shapes differ: y {y.shape}, prediction {prediction.shape}, weights {w.shape}."
        )
    return y.reshape(len(y), -1), prediction.reshape(len(y), -1), w


def _mean(values: Array, w: Array) -> Array:
    """The mean over rows and targets. A row of weight 0 does not count, whatever it holds."""
    values = values.reshape(len(w), -1).mean(axis=1)
    return jnp.sum(w * jnp.where((w == 0) & ~jnp.isfinite(values), 0, values)) / jnp.sum(w)


def mse(y: Input, prediction: Input, sample_weight: Input = None) -> Float[Array, ""]:
    """Mean squared error.

    Args:
        y: The targets: a vector, or a column for each target. Targets count equally.
        prediction: The predictions, shaped like `y`.
        sample_weight: The weight of each row; by default 1.
    """
    y, prediction, w = _arrays(y, prediction, sample_weight)
    return _mean((y - prediction) ** 2, w)


def rmse(y: Input, prediction: Input, sample_weight: Input = None) -> Float[Array, ""]:
    """Root mean squared error.

    Args:
        y: The targets: a vector, or a column for each target. Targets count equally.
        prediction: The predictions, shaped like `y`.
        sample_weight: The weight of each row; by default 1.
    """
    return safe_sqrt(mse(y, prediction, sample_weight))


def mae(y: Input, prediction: Input, sample_weight: Input = None) -> Float[Array, ""]:
    """Mean absolute error.

    Args:
        y: The targets: a vector, or a column for each target. Targets count equally.
        prediction: The predictions, shaped like `y`.
        sample_weight: The weight of each row; by default 1.
    """
    y, prediction, w = _arrays(y, prediction, sample_weight)
    return _mean(jnp.abs(y - prediction), w)


def r2(y: Input, prediction: Input, sample_weight: Input = None) -> Float[Array, ""]:
    """The share of variance explained. For a constant target it is 1 if met exactly, else 0.

    Args:
        y: The targets: a vector, or a column for each target. Targets count equally.
        prediction: The predictions, shaped like `y`.
        sample_weight: The weight of each row; by default 1.
    """
    y, prediction, w = _arrays(y, prediction, sample_weight)
    error = jnp.sum(w[:, None] * (y - prediction) ** 2, axis=0) / jnp.sum(w)
    variance = weighted_variance(y, w)
    return jnp.mean(1 - jnp.where(variance == 0, jnp.sign(error), safe_divide(error, variance)))


def correlation(y: Input, prediction: Input, sample_weight: Input = None) -> Float[Array, ""]:
    """Pearson's correlation of predictions with targets. A constant on either side scores 0.

    Args:
        y: The targets: a vector, or a column for each target. Targets count equally.
        prediction: The predictions, shaped like `y`.
        sample_weight: The weight of each row; by default 1.
    """
    y, prediction, w = _arrays(y, prediction, sample_weight)
    a, b = (v - weighted_mean(v, w)[None] for v in (y, prediction))
    spread = safe_sqrt(weighted_variance(y, w)) * safe_sqrt(weighted_variance(prediction, w))
    return _mean(safe_divide(a * b, spread[None]), w)


def log_density(
    y: Input, prediction: Input, std: Input, sample_weight: Input = None
) -> Float[Array, ""]:
    """The mean log density of the targets under normal predictions.

    Args:
        y: The targets: a vector, or a column for each target. Targets count equally.
        prediction: The predictions, shaped like `y`.
        std: Their standard deviations, shaped like `y`.
        sample_weight: The weight of each row; by default 1.
    """
    y, prediction, w = _arrays(y, prediction, sample_weight)
    std = as_float(std, "std").reshape(y.shape)
    return -_mean(((y - prediction) / std) ** 2 / 2 + jnp.log(std * math.sqrt(2 * math.pi)), w)


Metric = str | Callable[[Array, Array, Array], Array]
"""A name, or a loss `f(y, prediction, weights)`."""
_PLAIN = {f.__name__: f for f in (mse, rmse, mae, r2, correlation)}
_NAMES = (*_PLAIN, "deviance", "log_density")


def name_of(metric: Metric) -> str:
    """A metric's name in results. An unknown name is refused."""
    if callable(metric):
        return getattr(metric, "__name__", "loss")
    if metric not in _NAMES:
        raise ValueError(f"Unknown metric {metric!r}. Use {', '.join(_NAMES)}, or a function.")
    return metric


def sign_of(metric: Metric) -> int:
    """What to multiply a metric by to make it a loss."""
    return -1 if metric in ("r2", "correlation", "log_density", r2, correlation) else 1


def has_log_density(family: Family) -> bool:
    """Whether "log_density" can score a GLM of this family."""
    known = type(family).log_likelihood is not Family.log_likelihood
    return has_density(family) or (family.fixed_dispersion and known)


def _mean_log_likelihood(fitted: GLMFit, eta: Array, y: Array, w: Array) -> Array:
    family, link = cast((fitted.family, fitted.link), eta.dtype)
    if not has_log_density(family):
        raise ValueError(
            "log_density needs a built-in family, or one with a log_likelihood and a fixed "
            f"dispersion, which {type(family).__name__} is not. "
            'Use metric="deviance" or "mse".'
        )
    mean = jnp.asarray(family.inner_mean, eta.dtype)
    # A row of weight 0 may hold anything, so it takes values that are inside the family's range.
    y = jnp.where(w > 0, y, mean)
    eta = jnp.where(w > 0, eta, link.predictor(mean))
    if has_density(family):
        found = profile_log_density(family, y, family.terms(link, y, eta)[0], w)
    else:
        found = family.log_likelihood_at(link, y, eta, w, jnp.ones_like(mean)) / jnp.sum(w)
    return jnp.where(jnp.all(family.accepts(y) | (w == 0)), found, jnp.nan)


@program
def score(
    metric: Metric,
    fitted: object,
    *,
    X: Array | None,
    y: Array,
    prediction: Array,
    w: Array,
    **per_row: Array,
) -> Array:
    """A metric of the predictions that `fitted` made for X. Most need neither of those two."""
    if metric == "log_density":
        if isinstance(fitted, GLMFit):
            return _mean_log_likelihood(fitted, fitted.linear_predictor(X, **per_row), y, w)
        if not has_std(fitted):
            raise ValueError(
                "log_density needs a GLM, or a model with predict_std, such as GaussianProcess."
            )
        return log_density(y, prediction, fitted.predict_std(X), w)
    if metric == "deviance":
        if isinstance(fitted, HasDeviance):
            return _mean(fitted.unit_deviance(X, y, **per_row), w)
        return mse(y, prediction, w)  # the normal family's
    return (metric if callable(metric) else _PLAIN[metric])(y, prediction, w)
