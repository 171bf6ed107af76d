"""Split conformal intervals around any fitted model, or around a pair of quantiles."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.core import checks
from jaxreg.core.base import Fitted
from jaxreg.core.capabilities import has_std
from jaxreg.core.checks import Input
from jaxreg.core.columns import matched, named
from jaxreg.design.placement import where_the_data_lie
from jaxreg.runtime.linalg import eps_of, safe_divide
from jaxreg.runtime.tracing import is_traced, select
from jaxreg.selection.quantiles import QuantilesFit


class QuantilePair(Fitted):
    """A fit of a low quantile and one of a high quantile, which predict a column each.

    Attributes:
        low: The fit of the low quantile.
        high: The fit of the high quantile.
    """

    low: Fitted
    high: Fitted

    allow_missing: ClassVar[bool] = True  # the two fits decide

    def _predict(self, X: Array) -> Array:
        return self.predict(X)

    def predict(self, X: Input, **options: object) -> Array:
        """The low and the high quantile, a column each.

        Args:
            X: The rows.
            **options: For both fits' `predict`, such as an offset.
        """
        return jnp.column_stack([fit.predict(X, **options) for fit in (self.low, self.high)])

    @property
    def n_features(self) -> int:
        return self.low.n_features

    @property
    def size(self) -> Array:
        return self.low.size + self.high.size


def _band(fitted: Fitted, prediction: Array) -> tuple[Array, Array]:
    """The lower and upper ends that calibration widens. For most fits, both are the prediction."""
    if isinstance(fitted, QuantilesFit):
        return prediction[:, jnp.argmin(fitted.levels)], prediction[:, jnp.argmax(fitted.levels)]
    if isinstance(fitted, QuantilePair):
        return prediction[:, 0], prediction[:, 1]
    return prediction, prediction


class ConformalFit(Fitted):
    """A fit with intervals that were calibrated on held-out rows.

    Attributes:
        fitted: The fit that predicts.
        errors: Its absolute errors on the calibration rows, sorted. For quantiles, they are the
            distances beyond the band between them, and are negative inside it.
        weights: The weights of those rows, in the same order.
        scaled: Whether each error was divided by `fitted.predict_std` at its row.
    """

    fitted: Any
    errors: Float[Array, " n"]
    weights: Float[Array, " n"]
    scaled: bool = eqx.field(static=True)

    allow_missing: ClassVar[bool] = True  # the inner fit decides

    def _predict(self, X: Array) -> Array:
        return self.fitted.predict(X)

    def predict(self, X: Input, **options: object) -> Array:
        """The inner fit's predictions.

        Args:
            X: The rows to predict.
            **options: Passed to the inner fit's `predict`, such as a GLM's `offset`.
        """
        return self.fitted.predict(X, **options)

    def predict_interval(
        self, X: Input, level: float = 0.95, **options: object
    ) -> tuple[Array, Array]:
        """The lower and upper ends of intervals that hold at least `level` of new targets.

        That is on average, for new rows that are drawn as the calibration rows were.

        Args:
            X: The rows to predict.
            level: A share between 0 and 1. It needs level / (1 - level) calibration rows or more.
            **options: Passed to the inner fit's `predict`.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be above 0 and below 1, such as 0.9; got {level}.")
        counts = jnp.cumsum(self.weights)
        # The new row counts too, as one more error that could be the largest.
        rank = jnp.searchsorted(counts, level * (counts[-1] + 1) * (1 - 2 * eps_of(counts)))
        if not is_traced(rank) and rank == len(counts):
            raise ValueError(
                f"A level of {level} needs {level / (1 - level):.0f} calibration rows "
                f"or more; their weights add up to {float(counts[-1]):g}."
            )
        reach = jnp.append(self.errors, jnp.inf)[rank]
        reach = reach * self.fitted.predict_std(X) if self.scaled else reach
        low, high = _band(self.fitted, self.predict(X, **options))
        # A band that was too wide is narrowed, but no further than to its middle.
        middle = low + (high - low) / 2
        return jnp.minimum(low - reach, middle), jnp.maximum(high + reach, middle)

    @property
    def n_features(self) -> int:
        return self.fitted.n_features

    @property
    def size(self) -> Array:
        return self.fitted.size


def _as_one_fit(fitted: object) -> Fitted:
    match fitted:
        case QuantilesFit() if len(fitted.levels) < 2:
            raise ValueError("conformal needs a low and a high quantile; this fit has one level.")
        case Fitted():
            return fitted
        case [Fitted() as low, Fitted() as high]:
            info = select(low.info.status >= high.info.status, low.info, high.info)
            return QuantilePair(low, high, info=info, column_names=low.column_names)
    raise ValueError("conformal takes a fitted model: conformal(model.fit(X, y), X2, y2).")


@where_the_data_lie
def conformal(
    fitted: Fitted | tuple[Fitted, Fitted],
    X: Input,
    y: Input,
    sample_weight: Input = None,
    *,
    scaled: bool = False,
    **options: object,
) -> ConformalFit:
    """Calibrate intervals on rows that `fitted` was not trained on.

    Args:
        fitted: Any fit of one target. Or a band, whose ends are moved out or in by one amount: a
            pair of fits `(low, high)`, or the outermost levels of the result of `fit_quantiles`.
        X: The calibration rows.
        y: Their targets.
        sample_weight: Their weights. A weight of k counts as k copies of its row.
        scaled: Whether the intervals' width follows `fitted.predict_std`, or is the same for all.
        **options: Passed to `fitted.predict`, such as a GLM's `offset`.
    """
    fitted = _as_one_fit(fitted)
    info, names = fitted.info, fitted.column_names
    if scaled and isinstance(fitted, QuantilesFit | QuantilePair):
        raise ValueError("scaled=True is not for quantiles, whose band has its own width.")
    if scaled and not has_std(fitted):
        raise ValueError(f"scaled=True needs predict_std, and {type(fitted).__name__} has none.")
    data = checks.as_data(matched(X, names), y, sample_weight, many_targets=False)
    checks.explain(data, allow_missing=fitted.allow_missing)
    prediction = fitted.predict(data.X, **options)
    low, high = _band(fitted, prediction)
    if low.size != data.y.size or (isinstance(fitted, QuantilePair) and prediction.shape[1] != 2):
        raise ValueError("conformal takes a model of one target.")
    errors = jnp.maximum(low.ravel() - data.y, data.y - high.ravel())
    if scaled and has_std(fitted):
        errors = safe_divide(errors, fitted.predict_std(data.X))
    order = jnp.argsort(errors)
    found = ConformalFit(fitted, errors[order], data.w[order], scaled, info=info)
    return named(found, names)
