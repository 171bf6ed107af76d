"""Least squares and ridge regression."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Self, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import ALL_STORES, Data, Input, Stores
from jaxreg.core.errors import warn
from jaxreg.core.hyper import NON_NEGATIVE, POSITIVE, Hyper, flag, hyper, option
from jaxreg.design import Matrix, as_design, map_rows, resident
from jaxreg.models.families import normal_log_likelihood
from jaxreg.models.predictors import LinearFit
from jaxreg.models.sandwich import (
    COV_TYPES,
    WEIGHT_TYPES,
    Assumptions,
    InverseHessian,
    Scores,
    assumptions,
    sandwich,
)
from jaxreg.models.summary import (
    FitStatistics,
    Summary,
    check_level,
    coefficients,
    describe_weights,
    new_weights,
    with_tests,
    without_tests,
)
from jaxreg.runtime import memory, program, shapes
from jaxreg.runtime.linalg import matmul, per_row, safe_sqrt
from jaxreg.runtime.tracing import is_traced
from jaxreg.solvers.linear import iterative_ridge, least_squares
from jaxreg.solvers.linear.inference import critical_value, sandwich_variance
from jaxreg.solvers.linear.leave_one_out import ridge_errors


def _require_memory(X: Matrix) -> None:
    n, d = X.shape
    side = n if least_squares.uses_dual(X) else d
    needed = (3 * resident(X) + 8 * side * d) * X.dtype.itemsize
    instead = "Use fewer features." if 8 * side * d > 3 * resident(X) else "Use fewer rows."
    memory.require(needed, f"Least squares on {n:,} x {d:,}", instead, X.dtype)


class LeastSquaresFit(LinearFit):
    """The fit of `LinearRegression`.

    Attributes:
        rank: The rank of the features, after centring if there is an intercept.
        statistics: What `summary` and the standard errors of predictions need of the training data.
    """

    rank: Int[Array, ""]
    statistics: FitStatistics

    def summary(
        self,
        feature_names: Iterable[object] | None = None,
        *,
        level: float = 0.95,
        robust: bool | None = None,
        target: int | None = None,
    ) -> Summary:
        """Coefficients with standard errors, t tests and confidence intervals.

        Args:
            feature_names: A name for each feature. By default they are the columns of the data
                frame that was fitted, or else x0, x1 and so on.
            level: The confidence of the intervals.
            robust: Whether the tests and intervals use the robust errors. By default they do if
                the fit was given a `cov_type` or clusters.
            target: Which target to describe, if there are several.
        """
        table = coefficients(self, "Least squares", feature_names, target)
        return with_tests(
            table,
            self,
            self.statistics,
            rank=int(self.rank),
            test="t",
            level=level,
            robust=robust,
            target=target,
        )

    def _trimmed(self, n: int) -> Self:
        # With fewer rows than features, the root has a column for each row.
        if n >= self.n_features or self.statistics.root.shape[1] == self.n_features:
            return self
        root = shapes.trimmed(self.statistics.root, n, axis=1)
        return dataclasses.replace(self, statistics=dataclasses.replace(self.statistics, root=root))

    def predict_std(
        self, X: Input, include_noise: bool = True, sample_weight: Input = None
    ) -> Float[Array, "m *targets"]:
        """The standard error of a new target at each row, or without the noise, of its mean.

        Args:
            X: The rows, of shape (m, features).
            include_noise: False leaves out the noise of the new target.
            sample_weight: The variance weight of each new target; by default 1.
        """
        weights = () if sample_weight is None else (new_weights(sample_weight, np.shape(X)[0]),)
        std = self._on_rows(_prediction_std, X, bool(include_noise), *weights)
        df = self.statistics.df_resid
        if not is_traced(df) and float(df) <= 0:
            warn("The fit has no residual degrees of freedom, so its uncertainty is infinite.")
        return _settle_std(std, df, self.info.failed)

    def predict_interval(
        self, X: Input, level: float = 0.95, include_noise: bool = True, sample_weight: Input = None
    ) -> tuple[Float[Array, "m *targets"], Float[Array, "m *targets"]]:
        """Bounds that hold a new target, or without the noise its mean.

        Args:
            X: The rows, of shape (m, features).
            level: The confidence of the interval.
            include_noise: False leaves out the noise of the new target.
            sample_weight: The variance weight of each new target; by default 1.
        """
        check_level(level)
        mean, std = self.predict(X), self.predict_std(X, include_noise, sample_weight)
        df = self.statistics.df_resid if include_noise else self.statistics.df_inference
        alpha, df = (jnp.asarray(a, std.dtype) for a in (1 - level, df))
        margin = critical_value(alpha, df) * std
        return mean - margin, mean + margin


def _prediction_std(
    fitted: LeastSquaresFit, X: Array, include_noise: bool, weight: Array | float = 1.0
) -> Array:
    s = fitted.statistics
    noise = jnp.sqrt(jnp.where(s.df_resid > 0, s.dispersion, 0))[None]
    if s.sandwich is None:
        spread = safe_sqrt(map_rows(s.leverage, X) + include_noise / weight)
        return per_row(spread, noise) * noise
    of_mean = map_rows(s.sandwich.variance_at, X).reshape(len(X), *s.dispersion.shape)
    share = jnp.broadcast_to(include_noise / weight, len(X))
    return safe_sqrt(of_mean + per_row(share, noise) * noise**2)


@program
def _settle_std(std: Array, df: Array, failed: Array) -> Array:
    return jnp.where(failed, jnp.nan, jnp.where(df > 0, std, jnp.inf))


@program
def _statistics(
    data: Data, details: least_squares.Details, fit_intercept: bool, assumed: Assumptions
) -> FitStatistics:
    X, y, w = lax.stop_gradient((data.X, data.y, data.w))
    factors = details.factors
    coef, level = details.solution
    copies, precision = assumed.split(w)
    n = jnp.sum(copies)
    fit = map_rows(lambda X: matmul(X - details.centre[None], coef), X)
    residual = y.reshape(fit.shape) - level[None] - fit
    squares = jnp.where(w[:, None] > 0, w[:, None] * residual**2, 0)
    deviance = jnp.sum(squares, axis=0).reshape(y.shape[1:])
    df = n - factors.rank - fit_intercept
    inverse = InverseHessian(details.centre, factors.root, fit_intercept / jnp.sum(w))
    if assumed.cov_type is None:
        chosen = None
        robust = sandwich_variance(X, precision[:, None] * squares, **inverse._asdict())
    else:
        scores = Scores(residual, curvature=jnp.ones_like(w), nuisance=jnp.zeros_like(w))
        chosen = sandwich(X, w, inverse, scores, assumed, n_parameters=n - df)
        robust = chosen.of_coefficients()
    return FitStatistics(
        n_obs=n,
        df_resid=df,
        deviance=deviance,
        dispersion=jnp.where(df > 0, deviance / df, jnp.nan),
        log_likelihood=normal_log_likelihood(deviance, n) + jnp.sum(jnp.log(precision)) / 2,
        **inverse._asdict(),
        robust_variance=robust.reshape(-1, *y.shape[1:]),
        aliased=factors.aliased,
        fit_intercept=fit_intercept,
        weight_type=assumed.weight_type,
        **describe_weights(w),
        sandwich=chosen,
    )


class PenalisedFit(LinearFit):
    """A linear fit whose coefficients a penalty has shrunk."""

    def summary(
        self, feature_names: Iterable[object] | None = None, *, target: int | None = None
    ) -> Summary:
        """The named coefficients, and why they have no p-values.

        Args:
            feature_names: A name for each feature. By default they are the columns of the data
                frame that was fitted, or else x0, x1 and so on.
            target: Which target to describe, if there are several.
        """
        return without_tests(coefficients(self, "Penalised least squares", feature_names, target))


class LinearRegression(Model[LeastSquaresFit]):
    """Minimises Σ w (y - x·coef - intercept)². Among equal fits it takes the least |coef|.

    y may have a column for each of several targets.

    Args:
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        weight_type: What a weight means to the standard errors. With "frequency", a row of weight k
            is k observations. With "variance", it is one observation with 1/k of the variance.
        cov_type: "HC0", "HC1", "HC2" or "HC3" bases tests and intervals on those robust errors.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.LinearRegression().fit(X, y)
        >>> int(fitted.rank), round(float(fitted.coef[1]))
        (5, 1)
    """

    fit_intercept: bool = flag(True)
    weight_type: str = option("frequency", choices=WEIGHT_TYPES)
    cov_type: str | None = option(None, choices=COV_TYPES)

    many_targets = True

    _ladder = shapes.FEW_PASSES

    def _stores(self) -> Stores:
        return ALL_STORES

    def fit(
        self,
        X: Input,
        y: Input = None,
        sample_weight: Input = None,
        key: PRNGKeyArray | None = None,
        clusters: Input = None,
    ) -> LeastSquaresFit:
        """Fit the model, as `Model.fit` does.

        Args:
            X: The rows, of shape (n, features). Without `y`, an iterable of batches.
            y: The targets, of shape (n,) or (n, targets).
            sample_weight: The weight of each row: see `weight_type`.
            key: Has no effect.
            clusters: A label for each row. Tests and intervals then allow for any correlation
                among the rows that share one.
        """
        if clusters is None:
            return super().fit(X, y, sample_weight, key)
        fit = functools.partial(type(self)._fit, clusters=clusters)
        return self._checked_fit(fit, X, y, sample_weight, key)

    def _fit(self, data: Data, key: PRNGKeyArray, clusters: Input = None) -> LeastSquaresFit:
        _require_memory(data.X)
        assumed = assumptions(self.weight_type, self.cov_type, clusters, data)
        alpha = cast(Array, np.zeros((), data.X.dtype))
        coef, intercept, details, info = least_squares.solve(
            data.X, data.y, data.w, alpha=alpha, fit_intercept=self.fit_intercept, keep_details=True
        )
        assert details is not None
        statistics = _statistics(data, details, self.fit_intercept, assumed)
        return LeastSquaresFit(coef, intercept, details.factors.rank, statistics, info=info)


class Ridge(Model[PenalisedFit]):
    """Minimises Σ w (y - x·coef - intercept)² + alpha |coef|².

    y may have a column for each of several targets.

    Args:
        alpha: The strength of the penalty, which the intercept does not pay.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> weak, strong = (jaxreg.Ridge(alpha).fit(X, y) for alpha in (0.1, 100.0))
        >>> bool(0 < strong.coef[1] < weak.coef[1])
        True
    """

    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    fit_intercept: bool = flag(True)

    many_targets = True

    _ladder = shapes.FEW_PASSES

    def _stores(self) -> Stores:
        return ALL_STORES

    def _fit(self, data: Data, key: PRNGKeyArray) -> PenalisedFit:
        if not as_design(data.X).gram_is_affordable:
            coef, intercept, info = iterative_ridge.solve(
                data.X, data.y, data.w, alpha=self.alpha, fit_intercept=self.fit_intercept
            )
            return PenalisedFit(coef, intercept, info=info)
        _require_memory(data.X)
        coef, intercept, _, info = least_squares.solve(
            data.X, data.y, data.w, alpha=self.alpha, fit_intercept=self.fit_intercept
        )
        return PenalisedFit(coef, intercept, info=info)


class RidgeCVFit(PenalisedFit):
    """A ridge fit at the chosen `alpha`, with each candidate's leave-one-out error.

    Attributes:
        alpha: The chosen strength of the penalty.
        loo_mse: `cv_mse` as a vector.
    """

    alpha: Float[Array, ""]
    loo_mse: Float[Array, " candidates"]

    @property
    def cv_mse(self) -> Float[Array, "candidates 1"]:
        """The mean squared error by alpha and fold. Leave-one-out counts as one fold."""
        return self.loo_mse[..., None]


class RidgeCV(Model[RidgeCVFit]):
    """`Ridge` at the one of `alphas` that has the least exact leave-one-out error.

    A row is left out with all its weight. Derivatives pass through the fit, not the choice.

    Args:
        alphas: The candidates, which must be positive.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.RidgeCV([1.0, 1000.0]).fit(X, y)
        >>> float(fitted.alpha), fitted.cv_mse.shape
        (1.0, (2, 1))
    """

    alphas: Hyper = hyper(POSITIVE, (0.1, 1.0, 10.0), vector=True)
    fit_intercept: bool = flag(True)

    many_targets = True

    _ladder = shapes.FEW_PASSES

    def _fit(self, data: Data, key: PRNGKeyArray) -> RidgeCVFit:
        _require_memory(data.X)
        if data.n_given < 2:
            raise ValueError("Leave-one-out needs two rows or more; got 1 sample.")
        return _fit_best(self, data)


@program
def _fit_best(model: RidgeCV, data: Data) -> RidgeCVFit:
    X, y, w = data.X, data.y, data.w
    alphas = jnp.atleast_1d(model.alphas)
    errors = ridge_errors(
        X, y.reshape(len(y), -1), w, alphas=alphas, fit_intercept=model.fit_intercept
    )
    mse = jnp.sum(jnp.mean(errors**2, axis=2), axis=1) / jnp.sum(w)
    alpha = alphas[jnp.argmin(mse)]
    coef, intercept, _, info = least_squares.solve(
        X, y, w, alpha=alpha, fit_intercept=model.fit_intercept
    )
    return RidgeCVFit(coef, intercept, alpha, mse, info=info)
