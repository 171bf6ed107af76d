"""Generalised linear models."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple
from typing import cast as typed

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxreg.core import checks
from jaxreg.core.base import Model
from jaxreg.core.checks import Data, Input
from jaxreg.core.errors import FitError, is_quiet, warn
from jaxreg.core.hyper import NON_NEGATIVE, UNIT, Hyper, flag, hyper, option, tolerance
from jaxreg.core.info import Status
from jaxreg.design import Matrix, as_design, resident
from jaxreg.models import overdispersion
from jaxreg.models.families import FAMILIES, Family, NegativeBinomial
from jaxreg.models.glm_fit import GLMFit, as_offset, refuse_targets
from jaxreg.models.glm_statistics import glm_statistics
from jaxreg.models.lasso import alpha_by_feature
from jaxreg.models.links import LINKS, Link
from jaxreg.models.sandwich import COV_TYPES, WEIGHT_TYPES, Assumptions, assumptions
from jaxreg.models.summary import listing
from jaxreg.runtime import memory, program, shapes
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import matmul
from jaxreg.runtime.tracing import is_traced
from jaxreg.solvers import glm
from jaxreg.solvers.driver import step_limit
from jaxreg.solvers.glm.problem import Point


class SeparationError(FitError):
    """No finite estimate exists.

    Args:
        message: What happened, and what to do.
        columns: The features whose coefficients run away.

    Attributes:
        columns: As given.
    """

    def __init__(self, message: str, columns: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.columns = columns


def _by_name(table: Mapping[str, Callable[[], object]], value: object) -> object:
    """The instance that a name stands for. Anything else is left for `GLM` to judge."""
    name = value.replace("-", "_") if isinstance(value, str) else ""
    return table[name]() if name in table else value


class GLM(Model[GLMFit]):
    """Minimises Σ w deviance(y, mean) / (2 Σw) plus the penalty of `ElasticNet`.

    Args:
        family: The distribution of the target: a `Family`, or one of "normal", "gamma",
            "exponential", "poisson", "bernoulli", "binomial", "negative_binomial" and "tweedie".
        link: A `Link`, or one of "identity", "inverse", "log" and "logit". None is the
            family's own.
        alpha: The strength of the penalty.
        l1_ratio: The share of it that is an L1 penalty.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        positive: Whether to allow no negative coefficient.
        tol: The fit stops when the next Newton step, `info.optimality`, is at most this, in units
            of the noise of one row. By default it is 1e-7 in float64 and 1e-5 in float32.
        max_iter: The most Newton steps.
        penalty_factor: Multiplies alpha for each feature. 0 leaves a feature unpenalised.
        inference: False saves the time that an unpenalised fit spends on the standard errors for
            `summary`.
        weight_type: What a weight means to the standard errors. With "frequency", a row of weight k
            is k observations. With "variance", it is one observation with 1/k of the variance.
        cov_type: "HC0", "HC1", "HC2" or "HC3" bases tests and intervals on those robust errors.
        fit_overdispersion: Whether to estimate the negative binomial's overdispersion by maximum
            likelihood. The family's own value is then only the start.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.GLM("poisson").fit(X, np.exp(0.5 * X[:, 1]))
        >>> round(float(fitted.coef[1]), 3)
        0.5
    """

    family: Family = eqx.field(default="normal", converter=functools.partial(_by_name, FAMILIES))
    link: Link | None = eqx.field(default=None, converter=functools.partial(_by_name, LINKS))
    alpha: Hyper = hyper(NON_NEGATIVE, 0.0)
    l1_ratio: Hyper = hyper(UNIT, 0.0)
    fit_intercept: bool = flag(True)
    positive: bool = flag(False)
    tol: float | None = tolerance()
    max_iter: int = option(100, least=1)
    penalty_factor: Hyper = hyper(NON_NEGATIVE, None, vector=True)
    inference: bool = flag(True)
    weight_type: str = option("frequency", choices=WEIGHT_TYPES)
    cov_type: str | None = option(None, choices=COV_TYPES)
    fit_overdispersion: bool = flag(False)

    _ladder = shapes.FEW_PASSES

    def __check_init__(self) -> None:
        for name, kind, table in (("family", Family, FAMILIES), ("link", Link | None, LINKS)):
            if not isinstance(value := getattr(self, name), kind):
                raise ValueError(
                    f"GLM: {name} must be one of {', '.join(map(repr, table))}, or an instance of "
                    f"{name.title()}; got {value!r}."
                )
        if self.fit_overdispersion and type(self.family) is not NegativeBinomial:
            raise ValueError(
                'GLM: fit_overdispersion needs family="negative_binomial"; got '
                f"{type(self.family).__name__}."
            )

    def _stores(self) -> checks.Stores:
        return checks.ALL_STORES

    def fit(
        self,
        X: Input,
        y: Input = None,
        sample_weight: Input = None,
        key: PRNGKeyArray | None = None,
        offset: Input = None,
        clusters: Input = None,
    ) -> GLMFit:
        """Fit the model, as `Model.fit` does.

        Args:
            X: The rows, of shape (n, features). Without `y`, an iterable of batches.
            y: The targets, which must be possible under the family.
            sample_weight: The weight of each row: see `weight_type`. For the binomial family, it
                is the row's number of trials.
            key: Has no effect.
            offset: Added to each row's linear predictor, such as the log of its exposure.
            clusters: A label for each row. Tests and intervals then allow for any correlation
                among the rows that share one.
        """
        fit = functools.partial(_fit, offset=offset, clusters=clusters, uncast=self)
        return self._checked_fit(fit, X, y, sample_weight, key)

    def _fit(self, data: Data, key: PRNGKeyArray) -> GLMFit:
        return _fit(self, data, key, offset=None, clusters=None, uncast=self)


def fit_from(model: GLM, start: tuple[Array, Array], X: Input, y: Input, w: Input) -> GLMFit:
    """`model.fit(X, y, w)`, with the solver started at these coefficients and this intercept."""
    fit = functools.partial(_fit, offset=None, clusters=None, uncast=model, start=Point(*start))
    return model._checked_fit(fit, X, y, w, None)


class _Route(NamedTuple):
    """What is known of a fit before it runs. The last three are as in `glm.Problem`."""

    penalised: bool
    proximal: bool
    wide: bool
    exact_hessian: bool


def _route(model: GLM, X: Matrix) -> _Route:
    factor = 1.0 if model.penalty_factor is None else model.penalty_factor
    # Whether each is positive, or None if that is not known.
    has_alpha, has_l1, has_factor = (
        None if is_traced(value) else bool(np.any(np.asarray(value) > 0))
        for value in (model.alpha, model.l1_ratio, factor)
    )
    penalised = bool(model.positive or (has_alpha and has_factor))
    proximal = model.positive or False not in (has_alpha, has_l1, has_factor)

    n, d = X.shape
    chosen = profile().linear
    costly_hessian = d > chosen.most_narrow_glm_columns and (
        d > n
        or (proximal and d > chosen.most_proximal_gram_columns)
        or not as_design(X).gram_is_affordable
    )
    # A traced alpha is taken to be positive, since with d > n it could hardly be 0.
    wide = costly_hessian and (penalised or has_alpha is None or has_factor is None)
    penalised = penalised or wide
    return _Route(penalised, proximal, wide, exact_hessian=model.inference and not penalised)


def _require_memory(X: Matrix, wide: bool) -> None:
    n, d = X.shape
    for_rows = 2 * resident(X) + 20 * n
    for_hessian = 0 if wide else 12 * d * d
    instead = "Use fewer rows."
    if for_hessian > for_rows:
        narrow = d <= profile().linear.most_narrow_glm_columns
        instead = "Use fewer features." if narrow else "Use fewer features, or a lasso penalty."
    needed = (for_rows + for_hessian) * X.dtype.itemsize
    memory.require(needed, f"A GLM on {n:,} x {d:,}", instead, X.dtype)


def _fit(
    model: GLM,
    data: Data,
    key: PRNGKeyArray,
    *,
    offset: Input,
    clusters: Input,
    uncast: GLM,
    start: Point | None = None,
) -> GLMFit:
    """`uncast` is the model as the user built it, whose values are known even under `jit`."""
    route = _route(uncast, data.X)
    _require_memory(data.X, route.wide)
    if offset is not None:
        offset = shapes.padded(as_offset(offset, data.n_given, data.X.dtype), len(data.y))
    weight_type = "trials" if model.family.weights_are_trials else model.weight_type
    assumed = assumptions(weight_type, model.cov_type, clusters, data)
    problem, accepted, sound = _pose(model, data, offset, route)
    refuse_targets(model.family, data.y, accepted)
    problem = dataclasses.replace(problem, X=data.X, start=start)
    verdict = None
    if model.fit_overdispersion:
        problem, verdict = overdispersion.estimated(problem, assumed)
    fitted, diagnosis = _conclude(
        problem,
        *glm.solve(problem),
        sound=sound,
        penalised=route.penalised,
        has_offset=offset is not None,
        assumed=assumed,
        verdict=verdict,
    )
    if not (is_quiet() or any(map(is_traced, diagnosis))):
        _report(diagnosis)
    return fitted


def problem_of(model: GLM, data: Data, offset: Array | None) -> glm.Problem:
    """The objective that `model` minimises on checked data, without X."""
    any_route = _Route(penalised=True, proximal=True, wide=False, exact_hessian=False)
    return _pose(model, data, offset, any_route)[0]


@program
def _pose(
    model: GLM, data: Data, offset: Array | None, route: _Route
) -> tuple[glm.Problem, Bool[Array, " n"], Bool[Array, ""]]:
    """The problem without X, which `jit` would copy; the targets in range; whether all is sound."""
    dtype = data.X.dtype
    alpha = alpha_by_feature(model.alpha, model.penalty_factor, data.X.shape[1])
    default_tol = 1e-7 if dtype == np.float64 else 1e-5
    offset = jnp.zeros_like(data.y) if offset is None else offset
    problem = glm.Problem(
        X=typed(Array, None),
        y=data.y,
        w=data.w,
        offset=offset,
        l1=alpha * model.l1_ratio,
        l2=alpha * (1 - model.l1_ratio),
        family=model.family,
        link=model.family.default_link() if model.link is None else model.link,
        tol=jnp.asarray(default_tol if model.tol is None else model.tol, dtype),
        max_iter=step_limit(model.max_iter),
        fit_intercept=model.fit_intercept,
        positive=model.positive,
        proximal=route.proximal,
        wide=route.wide,
        exact_hessian=route.exact_hessian,
    )
    accepted = model.family.accepts(data.y) | (data.w == 0)
    return problem, accepted, jnp.all(accepted) & checks.all_finite(offset)


class _Diagnosis(NamedTuple):
    """What an eager fit can say beyond its status."""

    status: Int[Array, ""]
    separating: Bool[Array, " d"]
    blocked: Bool[Array, ""]
    collinear: Bool[Array, " d"]
    no_overdispersion: Bool[Array, ""]


@program
def _conclude(
    p: glm.Problem,
    point: glm.Point,
    outcome: glm.Outcome,
    *,
    sound: Bool[Array, ""],
    penalised: bool,
    has_offset: bool,
    assumed: Assumptions,
    verdict: overdispersion.Verdict | None,
) -> tuple[GLMFit, _Diagnosis]:
    family, link = typed(Family, p.family), typed(Link, p.link)
    p = lax.stop_gradient(p)  # only the point, the family and the link carry derivatives
    details = glm.details_of(p, outcome)
    null = None if penalised else details.null
    info, absent = details.info, jnp.bool_(False)
    if verdict is not None:
        info, absent = info.mark(Status.MAX_ITER, info.converged & ~verdict.settled), verdict.absent
    fitted = GLMFit(
        coef=point.coef,
        intercept=point.level - matmul(details.centre, point.coef),
        family=family,
        link=link,
        deviance=details.deviance,
        penalised=jnp.any(p.l1 + p.l2 > 0) | penalised,
        rank=None if null is None else null.rank,
        statistics=glm_statistics(p, details, assumed, verdict) if p.exact_hessian else None,
        had_offset=jnp.any((p.offset != 0) & (p.w > 0)) if has_offset else None,
        info=info.mark(Status.BAD_INPUT, ~sound),
    )
    aliased = False if null is None else null.aliased[1:]
    collinear = aliased & details.active & ~fitted.penalised & ~details.info.failed
    return fitted, _Diagnosis(info.status, details.separating, details.blocked, collinear, absent)


def _report(diagnosis: _Diagnosis) -> None:
    """Raise the errors that can say more than a status does, and warn of collinearity."""
    status, separating, blocked, collinear, no_overdispersion = map(np.asarray, diagnosis)
    if status == Status.SEPARATION:
        columns = tuple(np.flatnonzero(separating).tolist())
        if not columns:
            raise SeparationError(
                "GLM: Separation: every target is at the same edge of the family's range, so no "
                "finite estimate of the intercept exists."
            )
        advice = f"{Status.SEPARATION.advice} It involves column(s) {listing(columns)} of X."
        raise SeparationError(f"GLM: {advice}", columns)
    if blocked:
        raise FitError(
            "GLM: Found no coefficients that keep every mean in the family's range. "
            "Fit an intercept, check the offset, or use the log or logit link."
        )
    if collinear.any():
        warn(
            f"GLM: Collinearity among columns {listing(np.flatnonzero(collinear))} of X: at this "
            "precision the data do not determine their coefficients, and the fit takes the least "
            "in norm. Drop a column from each dependent set, or add a penalty."
        )
    if no_overdispersion:
        warn(
            "GLM: The counts vary no more than Poisson's, so the estimate of the overdispersion is "
            'at its bound of 0. The fit is that of family="poisson".'
        )
