"""A fitted generalised linear model: its predictions, its deviance and its summary."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import cast as typed

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core import checks
from jaxreg.core.checks import Input
from jaxreg.core.columns import matched
from jaxreg.core.errors import warn
from jaxreg.core.hyper import cast
from jaxreg.design import Matrix, map_rows, times
from jaxreg.design.placement import where_the_data_lie
from jaxreg.design.sharded import whole
from jaxreg.models import glm_intervals
from jaxreg.models.distributions import has_quantiles
from jaxreg.models.families import Family, NegativeBinomial
from jaxreg.models.links import Link
from jaxreg.models.predictors import LinearFit
from jaxreg.models.summary import (
    FitStatistics,
    Summary,
    check_level,
    coefficients,
    new_weights,
    with_tests,
    without_tests,
)
from jaxreg.runtime import program
from jaxreg.runtime.rehearsal import usually
from jaxreg.runtime.tracing import is_traced


def as_offset(offset: Input, n: int, dtype: DTypeLike) -> Float[Array, " n"]:
    offset = checks.as_float(whole(offset), "offset", dtype)
    if offset.shape not in ((), (n,)):
        raise ValueError(f"offset must have shape ({n},), one a row; got {offset.shape}.")
    offset = offset if offset.ndim else jnp.broadcast_to(offset, (n,))
    checks.refuse_non_finite(offset, "offset")
    return offset


class GLMFit(LinearFit):
    """mean = link.mean(x·coef + intercept + offset).

    Attributes:
        family: The distribution of the target.
        link: The map from the linear predictor to the mean.
        deviance: The weighted sum over the training rows.
        penalised: Whether a penalty or a constraint acted on the fit.
        rank: The rank of the features, after centring if there is an intercept. None for a fit that
            was known beforehand to be penalised.
        statistics: What `summary` needs. None for such a fit too, and with `inference=False`.
        had_offset: None for a fit without an offset, and otherwise whether that was not all 0.
    """

    family: Family
    link: Link
    deviance: Float[Array, ""]
    penalised: Bool[Array, ""]
    rank: Int[Array, ""] | None
    statistics: FitStatistics | None
    had_offset: Bool[Array, ""] | None = None

    def _predict(self, X: Matrix) -> Array:
        return self.link.mean(super()._predict(X))

    def predict(self, X: Input, offset: Input = None) -> Float[Array, " m"]:
        """The mean at each row.

        The offset is 0 by default, with a warning if the fit had one.

        Args:
            X: The rows, of shape (m, features).
            offset: A number, or one for each row, to add to the linear predictor.
        """
        mean = self._with_offset(_mean, X, offset)
        if not is_traced(mean):
            values = np.asarray(mean)  # NaN if the fit failed
            outside = ~np.asarray(self.family.holds(typed(Array, values))) & ~np.isnan(values)
            if outside.any():
                warn(
                    f"The mean at row {outside.argmax()} is outside the range of the "
                    f"{_name(self.family)} family: the {_name(self.link)} link does not hold that "
                    "far from the training data."
                )
        return mean

    def __call__(self, x: Input, offset: Input = None) -> Float[Array, ""]:
        """The mean at one row.

        Args:
            x: The row, of shape (features,).
            offset: As in `predict`.
        """
        return self.predict(self._one_row(x), offset)[0]

    def linear_predictor(self, X: Input, offset: Input = None) -> Float[Array, " m"]:
        """x·coef + intercept + offset at each row.

        Args:
            X: The rows, of shape (m, features).
            offset: A number, or one for each row, to add to the linear predictor.
        """
        return self._with_offset(_linear_predictor, X, offset)

    def unit_deviance(self, X: Input, y: Input, offset: Input = None) -> Float[Array, " m"]:
        """Each row's deviance: a differentiable loss, infinite where the mean is out of range.

        Args:
            X: The rows, of shape (m, features).
            y: Their targets.
            offset: As in `predict`.
        """
        eta = self.linear_predictor(X, offset)
        y = checks.as_float(y, "y", eta.dtype)
        if y.shape not in (eta.shape, (len(eta), 1)):
            raise ValueError(f"y must have shape {eta.shape}, one a row; got {y.shape}.")
        checks.refuse_non_finite(y, "y")
        deviance, accepted = _unit_deviance(self.family, self.link, y, eta)
        refuse_targets(self.family, y, accepted)
        return deviance

    def summary(
        self,
        feature_names: Iterable[object] | None = None,
        *,
        level: float = 0.95,
        robust: bool | None = None,
    ) -> Summary:
        """Coefficients with standard errors, z tests and confidence intervals.

        A penalised fit gives only its coefficients and deviance.

        Args:
            feature_names: A name for each feature. By default they are the columns of the data
                frame that was fitted, or else x0, x1 and so on.
            level: The confidence of the intervals.
            robust: Whether the tests and intervals use the robust errors, which do not trust the
                family's variance. By default they do if the fit was given a `cov_type` or clusters.
        """
        title = f"GLM: {_name(self.family)} family, {_name(self.link)} link"
        table = coefficients(self, title, feature_names)
        if self.penalised:
            return without_tests(table, deviance=float(self.deviance))
        if self.statistics is None or self.rank is None:
            why = "No standard errors or p-values: the model was fitted with inference=False."
            return without_tests(table, why, deviance=float(self.deviance))
        table = with_tests(
            table, self, self.statistics, rank=int(self.rank), test="z", level=level, robust=robust
        )
        if table.overdispersion_std_error is None:
            return table
        estimate = typed(NegativeBinomial, self.family).overdispersion
        return dataclasses.replace(table, overdispersion=float(estimate))

    @property
    def has_interval(self) -> bool:
        """Whether `predict_interval` can bound a new target."""
        return self._has_errors() and has_quantiles(self.family)

    def _has_errors(self) -> bool:
        penalised = not is_traced(self.penalised) and np.asarray(self.penalised).any()
        return self.statistics is not None and not penalised

    def predict_interval(
        self,
        X: Input,
        level: float = 0.95,
        include_noise: bool = True,
        sample_weight: Input = None,
        *,
        offset: Input = None,
        plug_in: bool = False,
    ) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
        """Bounds that hold a new target, or without the noise its mean.

        Those of the mean are the normal bounds of the linear predictor, mapped through the link.
        Those of a target are quantiles of the family, with the variance of the estimated mean added
        to its own. They are not available under `jit`, `vmap` or `grad`.

        Args:
            X: The rows, of shape (m, features).
            level: The confidence of the interval.
            include_noise: False gives a confidence interval for the mean.
            sample_weight: The variance weight of each new target, such as a rate's exposure or a
                share's number of trials; by default 1.
            offset: As in `predict`.
            plug_in: Whether a target's bounds take the estimated mean for the true one.
        """
        check_level(level)
        instead = "Use jaxreg.conformal, which calibrates intervals on held-out rows"
        if not self._has_errors():
            raise ValueError(
                "A GLM that is penalised, constrained or fitted with inference=False has no "
                f"standard errors. {instead}."
            )
        if include_noise and not has_quantiles(self.family):
            raise ValueError(
                f"The quantiles of the {_name(self.family)} family are not known. {instead}, or "
                "include_noise=False for the mean."
            )
        statistics = typed(FitStatistics, self.statistics)
        if not is_traced(statistics.dispersion) and np.isnan(statistics.dispersion).any():
            raise ValueError("The fit has no residual degrees of freedom to estimate its noise.")
        eta = self.linear_predictor(X, offset)
        estimate = glm_intervals.Estimate(
            self.family, self.link, eta, self._on_rows(_predictor_variance, X)
        )
        if not include_noise:
            return glm_intervals.of_mean(estimate, level)
        w = new_weights(1.0 if sample_weight is None else sample_weight, len(eta))
        return glm_intervals.of_target(estimate, statistics.dispersion, w, level, plug_in=plug_in)

    @where_the_data_lie
    def _with_offset(self, method: Callable[..., Array], X: Input, offset: Input) -> Array:
        had = self.had_offset
        if offset is None and had is not None and (is_traced(had) or np.asarray(had).any()):
            warn(
                "This GLM was fitted with an offset, but these rows have none, so it is taken as "
                "0. Pass offset= with each row's own, or offset=0 if that is what you mean."
            )
        if offset is None:
            return self._on_rows(method, X)
        rows = checks.given_rows(matched(X, self.column_names), self.n_features, self._stores)
        dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(rows.dtype, self.coef.dtype))
        return self._on_rows(method, rows, as_offset(offset, len(rows), dtype))


def _name(part: Family | Link) -> str:
    return vars(type(part)).get("name", type(part).__name__)


def _linear_predictor(fitted: GLMFit, X: Matrix, offset: Array | float = 0) -> Array:
    return times(X, fitted.coef) + fitted.intercept + offset


def _predictor_variance(fitted: GLMFit, X: Matrix) -> Array:
    s = typed(FitStatistics, fitted.statistics)
    if s.sandwich is None:
        variance = s.dispersion * map_rows(s.leverage, X)
    else:
        variance = map_rows(s.sandwich.variance_at, X)[:, 0]
    return jnp.where(fitted.penalised, jnp.nan, variance)  # a traced penalty cannot be refused


def _mean(fitted: GLMFit, X: Matrix, offset: Array | float = 0) -> Array:
    return fitted.link.mean(_linear_predictor(fitted, X, offset))


@program
def _unit_deviance(family: Family, link: Link, y: Array, eta: Array) -> tuple[Array, Array]:
    family, link = cast((family, link), eta.dtype)
    y = y.reshape(eta.shape)
    accepted = family.accepts(y)
    return jnp.where(accepted & ~jnp.isnan(eta), family.terms(link, y, eta)[0], jnp.nan), accepted


def refuse_targets(family: Family, y: Array, accepted: Array) -> None:
    if is_traced(accepted) or np.all(np.asarray(usually(accepted, True))):
        return
    row = np.asarray(accepted).argmin()
    value = "out of range" if is_traced(y) else f"{np.ravel(y)[row]:.10g}"
    raise ValueError(
        f"y is {value} at row {row}, but a target of the {_name(family)} family must be "
        f"{family.targets}."
    )
