"""A linear model with any loss and any penalty."""

import functools
from collections.abc import Iterable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import SPARSE_STORES, Data, Input, Stores
from jaxreg.core.hyper import flag, option, tolerance
from jaxreg.design import resident
from jaxreg.losses import Huber, Loss, PiecewiseLinear, Squared
from jaxreg.models.predictors import LinearFit
from jaxreg.models.summary import Summary, coefficients, without_tests
from jaxreg.penalties.base import Penalty, Unpenalised
from jaxreg.runtime import memory, shapes
from jaxreg.solvers.driver import step_limit
from jaxreg.solvers.linear.composite import piecewise, smooth
from jaxreg.solvers.linear.composite.problem import Problem

_NO_TESTS = "There are no p-values: those of least squares do not hold for this loss and penalty."
_LOCAL = "The penalty is not convex, so this fit is local: another may have a lower objective."


class LinearModelFit(LinearFit):
    """The fit of `LinearModel`.

    Attributes:
        scale: The scale of the residuals, if the model has `fit_scale`. Otherwise None.
        is_local: Whether the penalty is not convex. The fit then meets the conditions for a
            minimum, but other coefficients may have a lower objective.
    """

    scale: Float[Array, "*targets"] | None = None
    is_local: bool = eqx.field(default=False, static=True)

    def summary(
        self, feature_names: Iterable[object] | None = None, *, target: int | None = None
    ) -> Summary:
        """The named coefficients, with a note if the fit is local.

        Args:
            feature_names: A name for each feature. By default they are x0, x1 and so on.
            target: Which target to describe, if there are several.
        """
        table = without_tests(coefficients(self, "Linear model", feature_names, target), _NO_TESTS)
        return without_tests(table, _LOCAL) if self.is_local else table


class LinearModel(Model[LinearModelFit]):
    """Minimises Σ w loss(y - x·coef - intercept) / Σw + penalty(coef).

    A smooth loss takes any penalty, and is solved by a proximal Newton method. A piecewise-linear
    loss takes `L1`, `L2`, `ElasticNet` and `Bounds`, and is solved exactly by an interior-point
    method. y may have a column for each of several targets, whose losses are summed.

    Args:
        loss: One of `jaxreg.losses`, or your own.
        penalty: One of `jaxreg.penalties`, your own, or None.
        fit_intercept: Whether to fit an intercept, which is never penalised.
        fit_scale: For `Huber`, whether to fit a scale σ too, so that `delta` counts in units of σ.
            Each row's loss is then σ (1/2 + loss(r / σ)).
        tol: The bound on `info.optimality`. For a smooth loss, that is the largest violation of the
            optimality conditions, for standardised columns and as a share of the loss's slope at
            coef = 0. For a piecewise-linear loss it is the duality gap, as a share of the target's
            spread. By default 1e-9 in float64, and 1e-5 in float32.
        max_iter: The most Newton steps, of either method.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> y[:4] += 100
        >>> model = jaxreg.LinearModel(jaxreg.losses.Huber(0.5), jaxreg.penalties.L1(0.1))
        >>> np.flatnonzero(model.fit(X, y).coef).tolist()
        [0, 1]
    """

    loss: Loss = eqx.field(default_factory=Squared)
    penalty: Penalty | None = None
    fit_intercept: bool = flag(True)
    fit_scale: bool = flag(False)
    tol: float | None = tolerance()
    max_iter: int = option(500, least=1)

    many_targets = True

    _ladder = shapes.MANY_PASSES

    def __check_init__(self) -> None:
        if not isinstance(self.loss, Loss):
            raise ValueError(
                "LinearModel: loss must be a loss, such as jaxreg.losses.Huber(); "
                f"got {self.loss!r}."
            )
        if not isinstance(self.penalty, Penalty | None):
            raise ValueError(
                "LinearModel: penalty must be None or a penalty, such as jaxreg.penalties.L1(); "
                f"got {self.penalty!r}."
            )
        if self.fit_scale and type(self.loss) is not Huber:
            raise ValueError(
                f"LinearModel: fit_scale needs the loss Huber; got {type(self.loss).__name__}."
            )
        penalty = self._penalty
        if self._is_piecewise and not (penalty.convex and penalty._polyhedral() is not None):
            raise ValueError(
                f"LinearModel: {type(self.loss).__name__} takes the penalties L1, L2, ElasticNet "
                f"and Bounds; got {type(penalty).__name__}. Use a smooth loss, such as Expectile, "
                "or Huber with a small delta."
            )

    @property
    def _penalty(self) -> Penalty:
        return Unpenalised() if self.penalty is None else self.penalty

    @property
    def _is_piecewise(self) -> bool:
        return isinstance(self.loss, PiecewiseLinear)

    def _stores(self) -> Stores:
        return SPARSE_STORES

    def _require_memory(self, data: Data) -> None:
        n, d = data.X.shape
        targets = data.y.size // n
        if self._is_piecewise:
            entries = targets * (5 * (n + 3 * d) * d + 30 * n)
        else:
            factored = min(d * targets, 4096)
            stored = d * d * targets if d <= 2 * n and resident(data.X) >= n * d else 0
            entries = 3 * resident(data.X) + 2 * stored + 4 * factored**2 + 12 * data.y.size
        work = f"LinearModel on {n:,} x {d:,}"
        memory.require(entries * data.y.dtype.itemsize, work, "Use fewer features.", data.y.dtype)

    def _fit(
        self, data: Data, key: PRNGKeyArray, start: tuple[Array, Array] | None = None
    ) -> LinearModelFit:
        dtype, penalty = data.y.dtype, self._penalty
        penalty._check(data.X.shape[1])
        self._require_memory(data)
        default_tol = 1e-9 if dtype == np.float64 else 1e-5
        problem = Problem(
            data.X,
            data.y,
            data.w,
            self.loss,
            penalty,
            tol=jax.device_put(np.asarray(default_tol if self.tol is None else self.tol, dtype)),
            max_iter=step_limit(self.max_iter),
            fit_intercept=self.fit_intercept,
            fit_scale=self.fit_scale,
            start=start,
        )
        coef, intercept, scale, info = (piecewise if self._is_piecewise else smooth).solve(problem)
        return LinearModelFit(coef, intercept, scale, not penalty.convex, info=info)


def fit_from(
    model: LinearModel, start: tuple[Array, Array], X: Input, y: Input, w: Input
) -> LinearModelFit:
    """`model.fit(X, y, w)`, with the solver started at these coefficients and this intercept."""
    return model._checked_fit(functools.partial(LinearModel._fit, start=start), X, y, w, None)
