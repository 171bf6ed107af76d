"""The statistics that a linear fit keeps, and the table of coefficients that they give."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.core.checks import Input, as_float
from jaxreg.core.errors import warn
from jaxreg.core.text import printable
from jaxreg.models.predictors import LinearFit
from jaxreg.models.sandwich import Sandwich
from jaxreg.runtime.linalg import matmul
from jaxreg.runtime.tracing import is_traced
from jaxreg.solvers.linear.inference import critical_value, two_sided_tail

INTERCEPT = "(intercept)"
WHY_NO_TESTS = (
    "No standard errors or p-values: a penalty or a sign constraint biases the coefficients and "
    "may select among them, so the usual tests do not hold. Fit without one for inference."
)

_WEIGHT_NOTES = {
    "frequency": "Frequency weights: a row of weight k counts as k observations.",
    "variance": "Variance weights: each row is one observation, whose variance is divided by its "
    "weight.",
    "trials": "Weights are numbers of trials: each row is one observation.",
}
_FRACTIONAL_WEIGHTS = (
    "The weights are not whole numbers, but the standard errors count a weight of k as k "
    'observations. If they are exposures or precisions, fit with weight_type="variance".'
)


class FitStatistics(eqx.Module):
    """What inference needs of the training data. None of it carries a derivative.

    Attributes:
        n_obs: The sum of frequency weights, and otherwise the number of rows of positive weight.
        df_resid: `n_obs` less the rank and the intercept.
        deviance: The weighted sum over the rows. For least squares, the squared error.
        dispersion: The variance of the noise, or its factor in the family's variance.
        log_likelihood: NaN if the family has none.
        centre: The point at which the linear predictor is uncorrelated with the coefficients.
        root: At dispersion 1, the coefficients have the covariance root rootᵀ.
        level_variance: The variance of the linear predictor at `centre`, at dispersion 1.
        robust_variance: The robust variances of the intercept and then of the coefficients. They
            are those of `sandwich`, or without one HC0.
        aliased: Which of the intercept and the coefficients the data do not determine.
        fit_intercept: Whether an intercept was fitted.
        weight_type: "frequency", "variance" or, for the binomial family, "trials".
        weighted: Whether any weight is neither 0 nor 1. None in older model files.
        fractional: Whether any weight is not a whole number. None in older model files.
        sandwich: The robust covariance, if the fit was given a `cov_type` or clusters.
        overdispersion_std_error: None unless the overdispersion was estimated.
    """

    n_obs: Float[Array, ""]
    df_resid: Float[Array, ""]
    deviance: Float[Array, "*targets"]
    dispersion: Float[Array, "*targets"]
    log_likelihood: Float[Array, "*targets"]
    centre: Float[Array, " d"]
    root: Float[Array, "d r"]
    level_variance: Float[Array, ""]
    robust_variance: Float[Array, "d+1 *targets"]
    aliased: Bool[Array, " d+1"]
    fit_intercept: bool = eqx.field(static=True)
    weight_type: str = eqx.field(default="frequency", static=True)
    weighted: Bool[Array, ""] | None = None
    fractional: Bool[Array, ""] | None = None
    sandwich: Sandwich | None = None
    overdispersion_std_error: Float[Array, ""] | None = None

    @property
    def df_inference(self) -> Float[Array, ""]:
        """The degrees of freedom of t tests: `df_resid`, or one less than the clusters."""
        clusters = None if self.sandwich is None else self.sandwich.n_clusters
        return self.df_resid if clusters is None else clusters - 1

    def leverage(self, X: Float[Array, "m d"]) -> Float[Array, " m"]:
        """The variance of the linear predictor at each row, at dispersion 1.

        Args:
            X: The rows.
        """
        whitened = matmul(X - self.centre[None], self.root)
        return self.level_variance + jnp.sum(whitened**2, axis=1)


def describe_weights(w: Float[Array, " n"]) -> dict[str, Array]:
    """The fields of `FitStatistics` that say what the weights are like."""
    return {"weighted": jnp.any((w != 0) & (w != 1)), "fractional": jnp.any(w != jnp.round(w))}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """A table of coefficients. `str` gives it as plain text.

    Arrays follow `names`, and hold NaN for a term that the data do not determine. What does not
    apply to the fit is None.

    Attributes:
        title: The kind of fit.
        names: The terms, with the intercept first.
        coef: Their coefficients.
        std_error: The ordinary standard errors, which trust the family's variance.
        robust_std_error: The standard errors of the sandwich that `cov_type` names.
        statistic: Each coefficient over its standard error.
        p_value: The two-sided tail probability of that statistic.
        conf_int: The lower and upper end of each confidence interval.
        test: The distribution of `statistic`: "t" or "z".
        level: The confidence of the intervals.
        robust: Whether the tests and the intervals use the robust standard errors.
        n_obs: The sum of frequency weights, and otherwise the number of rows of positive weight.
        df_resid: The residual degrees of freedom.
        rank: The rank of the features, after centring if there is an intercept.
        deviance: The weighted sum over the training rows.
        dispersion: The variance of the noise, or its factor in the family's variance.
        log_likelihood: NaN if the family has none.
        aic: Akaike's criterion, which counts the coefficients and an estimated overdispersion, but
            not the dispersion.
        notes: What a reader of the table should know.
        weight_type: What the weights were taken for: "frequency", "variance" or "trials".
        cov_type: The kind of the robust errors: "HC0" to "HC3", or "clustered".
        n_clusters: The number of clusters.
        overdispersion: The negative binomial's, if it was estimated.
        overdispersion_std_error: Its ordinary standard error.
    """

    title: str
    names: tuple[str, ...]
    coef: np.ndarray
    std_error: np.ndarray | None = None
    robust_std_error: np.ndarray | None = None
    statistic: np.ndarray | None = None
    p_value: np.ndarray | None = None
    conf_int: np.ndarray | None = None
    test: str | None = None
    level: float | None = None
    robust: bool = False
    n_obs: float | None = None
    df_resid: float | None = None
    rank: int | None = None
    deviance: float | None = None
    dispersion: float | None = None
    log_likelihood: float | None = None
    aic: float | None = None
    notes: tuple[str, ...] = ()
    weight_type: str | None = None
    cov_type: str | None = None
    n_clusters: int | None = None
    overdispersion: float | None = None
    overdispersion_std_error: float | None = None

    def _columns(self) -> dict[str, np.ndarray]:
        columns = {"coef": self.coef}
        if self.conf_int is None or self.level is None:
            return columns
        assert self.std_error is not None and self.robust_std_error is not None
        assert self.statistic is not None and self.p_value is not None
        tail = 50 * (1 - self.level)
        return columns | {
            "std err": self.std_error,
            "robust se": self.robust_std_error,
            f"{self.test}": self.statistic,
            "p-value": self.p_value,
            f"{tail:.4g}%": self.conf_int[:, 0],
            f"{100 - tail:.6g}%": self.conf_int[:, 1],
        }

    def __repr__(self) -> str:
        columns = [["", *map(printable, self.names)]]
        for heading, values in self._columns().items():
            digits = {"coef": 6, "p-value": 3}.get(heading, 4)
            columns.append([heading, *(_number(value, digits) for value in values)])
        widths = [max(map(len, column)) for column in columns]
        table = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in zip(*columns, strict=True)
        ]
        sizes = {
            "observations": self.n_obs,
            "clusters": self.n_clusters,
            "rank": self.rank,
            "residual df": self.df_resid,
        }
        estimated = {
            "overdispersion": self.overdispersion,
            "its std err": self.overdispersion_std_error,
        }
        scores = {
            "deviance": self.deviance,
            "dispersion": self.dispersion,
            "log-likelihood": self.log_likelihood,
            "AIC": self.aic,
        }
        facts = [
            ", ".join(f"{k} {_number(v, digits)}" for k, v in line.items() if v is not None)
            for line, digits in ((sizes, 10), (scores, 7), (estimated, 6))
        ]
        notes = [textwrap.fill(note, 88, break_on_hyphens=False) for note in self.notes]
        parts = [[self.title], table, list(filter(None, facts)), notes]
        return "\n\n".join("\n".join(part) for part in parts if part)


def _number(value: float, digits: int) -> str:
    return "-" if math.isnan(value) else f"{value + 0:.{digits}g}"


def listing(names: Iterable[object], most: int = 12) -> str:
    """The first few names, for a message."""
    shown = [printable(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" * (len(shown) > most))


def check_level(level: object) -> None:
    """Refuse a confidence level that is not a share."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95; got {level!r}.")


def new_weights(sample_weight: Input, m: int) -> Float[Array, " m"]:
    """The checked variance weights of m new targets, from one for each or one for all."""
    if np.shape(sample_weight) not in ((), (m,)):
        raise ValueError(
            f"sample_weight must have shape ({m},), one a row; got {np.shape(sample_weight)}."
        )
    w = as_float(sample_weight, "sample_weight")
    if not is_traced(w) and not np.all((np.asarray(w) > 0) & np.isfinite(np.asarray(w))):
        raise ValueError("The sample_weight of a new target must be positive and finite.")
    return w if w.ndim else jnp.broadcast_to(w, (m,))


def _pick(array: Array | np.ndarray, fitted: LinearFit, target: int | None) -> np.ndarray:
    """One target's part of an array that has the targets last, if the fit has several."""
    array = np.asarray(array, np.float64)
    count = np.shape(fitted.intercept)[0] if np.ndim(fitted.intercept) else 1
    if target is None and count == 1:
        target = 0
    if not (isinstance(target, Integral) and 0 <= target < count):
        raise ValueError(f"The fit has {count} target(s): pass target=0 to {count - 1}.")
    return array[..., target] if np.ndim(fitted.intercept) else array


def coefficients(
    fitted: LinearFit, title: str, names: Iterable[object] | None, target: int | None = None
) -> Summary:
    """A summary with no inference."""
    if any(map(is_traced, jax.tree.leaves(fitted))):
        raise ValueError("summary() needs a concrete fit: call it outside jit, vmap and grad.")
    if np.ndim(fitted.info.status):
        raise ValueError(
            "summary() takes one fit, and this is a batch. "
            "Pick one with jax.tree.map(lambda leaf: leaf[i], fitted)."
        )
    if fitted.info.failed:
        raise ValueError(f"A failed fit has no summary. {fitted.info.message}")
    d = fitted.n_features
    if names is None:
        names = fitted.column_names
        if names is None or names == tuple(range(d)):
            names = [f"x{j}" for j in range(d)]
    labels = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(labels) != d:
        raise ValueError(f"Got {len(labels)} feature names, but the fit has {d} features.")
    coef = np.append(_pick(fitted.intercept, fitted, target), _pick(fitted.coef, fitted, target))
    notes = () if fitted.info.converged else (fitted.info.message,)
    return Summary(title, (INTERCEPT, *labels), coef, notes=notes)


def without_tests(
    table: Summary, why: str = WHY_NO_TESTS, deviance: float | None = None
) -> Summary:
    """`table` with a note on why it has no inference."""
    return dataclasses.replace(table, notes=(*table.notes, why), deviance=deviance)


def with_tests(
    table: Summary,
    fitted: LinearFit,
    s: FitStatistics,
    *,
    rank: int,
    test: Literal["t", "z"],
    level: float,
    robust: bool | None,
    target: int | None = None,
) -> Summary:
    """`table` with the inference that follows from the fit's statistics and rank."""
    check_level(level)
    if isinstance(robust, str):
        raise ValueError(
            f"robust must be True or False; got {robust!r}. The model chooses the kind of robust "
            'error, as in LinearRegression(cov_type="HC3"), or else fit(..., clusters=labels).'
        )
    robust = s.sandwich is not None if robust is None else robust
    cov_type = "HC0" if s.sandwich is None else s.sandwich.cov_type
    clusters = None if s.sandwich is None else s.sandwich.n_clusters
    overdispersion_error = s.overdispersion_std_error
    deviance, dispersion, log_likelihood, robust_variance = (
        _pick(array, fitted, target)
        for array in (s.deviance, s.dispersion, s.log_likelihood, s.robust_variance)
    )
    centre, root = (np.asarray(array, np.float64) for array in (s.centre, s.root))
    at_origin = float(s.level_variance) + np.sum((centre @ root) ** 2)
    variance = dispersion * np.append(at_origin, np.sum(root**2, axis=1))
    aliased = np.asarray(s.aliased)
    df = float(s.df_resid)
    ordinary = np.sqrt(np.where(aliased, np.nan, variance))
    sandwich = np.sqrt(np.where(aliased | (df <= 0), np.nan, robust_variance))
    error = sandwich if robust else ordinary
    with np.errstate(divide="ignore", invalid="ignore"):  # an exact fit has errors of 0
        statistic = table.coef / error
    # A table is never traced, and its p-values go far below what float32 holds.
    with jax.enable_x64(True):
        freedom = np.float64(np.inf if test == "z" else s.df_inference if robust else df)
        p_value = np.asarray(two_sided_tail(statistic, freedom))
        margin = float(critical_value(np.float64(1 - level), freedom)) * error

    notes = [*table.notes, *_diagnoses(table.names, aliased, root, df=df), *_weight_notes(s)]
    if robust:
        notes.append(f"Tests and intervals use the robust ({cov_type}) standard errors.")
    if s.sandwich is not None and (pivotal := int(s.sandwich.n_pivotal)):
        notes.append(
            f"{pivotal} row(s) have a leverage of 1, as the only row of a level does. {cov_type} "
            "leaves them out, so the errors of the terms that rest on them are too small."
        )
    if np.isnan(log_likelihood) and df > 0:
        notes.append("No AIC: the family gives no likelihood for this fit.")
    n_parameters = rank + s.fit_intercept + (overdispersion_error is not None)
    shown = slice(0 if s.fit_intercept else 1, None)
    return Summary(
        title=table.title,
        names=table.names[shown],
        coef=table.coef[shown],
        std_error=ordinary[shown],
        robust_std_error=sandwich[shown],
        statistic=statistic[shown],
        p_value=p_value[shown],
        conf_int=np.stack([table.coef - margin, table.coef + margin], axis=1)[shown],
        test=test,
        level=float(level),
        robust=bool(robust),
        n_obs=float(s.n_obs),
        df_resid=df,
        rank=rank,
        deviance=float(deviance),
        dispersion=float(dispersion),
        log_likelihood=float(log_likelihood),
        aic=2 * (n_parameters - float(log_likelihood)),
        notes=tuple(notes),
        weight_type=s.weight_type,
        cov_type=cov_type,
        n_clusters=None if clusters is None else int(clusters),
        overdispersion_std_error=None
        if overdispersion_error is None
        else float(overdispersion_error),
    )


def _weight_notes(s: FitStatistics) -> list[str]:
    """What the weights were taken for. It warns if they cannot be counts."""
    notes = [_WEIGHT_NOTES[s.weight_type]] if s.weighted else []
    if s.fractional and s.weight_type == "frequency":
        warn(_FRACTIONAL_WEIGHTS)
        notes.append(_FRACTIONAL_WEIGHTS)
    return notes


def _diagnoses(
    names: tuple[str, ...], aliased: np.ndarray, root: np.ndarray, *, df: float
) -> list[str]:
    constant = np.append(False, ~root.any(axis=1))
    notes = []
    if (tangled := np.flatnonzero(aliased & ~constant)).size:
        notes.append(
            f"Collinearity among {listing(names[j] for j in tangled)}: the data do not determine "
            "these coefficients, which are the least in norm and have no standard errors. "
            "Drop a feature from each dependent set."
        )
    if constant.any():
        left_out = listing(names[j] for j in np.flatnonzero(constant))
        notes.append(f"Constant, and so left out of the fit: {left_out}.")
    if df <= 0:
        notes.append(
            "No residual degrees of freedom are left to estimate the noise. "
            "A weight of k counts as k rows, so weights should not be scaled to sum to 1."
        )
    return notes
