"""Prediction intervals from held-out errors: normalised conformal prediction, pooled over folds.

Each absolute error is divided by the usual error of predictions of about that size. An interval
reaches as many usual errors to each side as `level` of the held-out rows needed.
"""

import math
from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxreg.core.errors import FitError
from jaxreg.models.summary import check_level
from jaxreg.tables.held_out import HeldOut
from jaxreg.tables.targets import TargetScale

_MOST_KNOTS = 5
_ROWS_A_KNOT = 100
_LEAST_USUAL_SHARE = 0.1
"""No usual error is taken as less than this share of the mean error."""
_MOST_KEPT = 5000


class Calibration(eqx.Module):
    """The held-out errors behind `TableModel.predict_interval`, on the model's `TargetScale`.

    Attributes:
        rows: How many held-out rows there were.
        knots: Rising predictions.
        usual_errors: The mean absolute error near each knot. It is interpolated between them.
        reaches: The absolute errors as multiples of their usual errors, sorted. Of more than
            5,000, evenly spaced ones are kept.
        levels: The level up to which each reach is enough.
        floor: 0 if the target was never negative, and otherwise minus infinity.
    """

    __saved_as__ = "TableCalibration"

    rows: int
    knots: Float[np.ndarray, " k"]
    usual_errors: Float[np.ndarray, " k"]
    reaches: Float[np.ndarray, " m"]
    levels: Float[np.ndarray, " m"]
    floor: float

    def reach(self, level: float) -> float:
        """How many usual errors an interval reaches to each side.

        Args:
            level: The share of new targets that it should hold.
        """
        check_level(level)
        rank = np.searchsorted(self.levels, level - 1e-12)
        if rank == len(self.levels):
            highest = math.floor(self.levels[-1] * 1e4) / 1e4
            worth = round(self.levels[-1] / (1 - self.levels[-1]))
            uneven = f", whose uneven weights make them worth {worth:,}" * (worth < self.rows)
            raise ValueError(
                f"A level of {level} needs more than the {self.rows:,} held-out rows that this "
                f"model was calibrated on{uneven}. Its highest level is {highest:g}."
            )
        return float(self.reaches[rank])

    def bounds(self, prediction: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper ends of the intervals.

        Args:
            prediction: Predictions on the model's scale.
            level: The share of new targets that the intervals should hold.
        """
        centre = np.maximum(prediction, self.floor)
        half = self.reach(level) * np.interp(centre, self.knots, self.usual_errors)
        return np.maximum(centre - half, self.floor), centre + half


def calibrate(folds: Sequence[HeldOut], scale: TargetScale, never_negative: bool) -> Calibration:
    """Pool the errors of each fit on its own held-out rows."""
    floor = 0.0 if never_negative and scale.kind != "log" else -math.inf
    predictions = np.concatenate([f.predict(f.encoder.transform(f.rows)) for f in folds])
    if not np.isfinite(predictions).all():
        raise FitError("Some held-out predictions are not finite.")
    centres = np.maximum(predictions, floor)
    errors = np.abs(scale.forward(np.concatenate([fold.y for fold in folds])) - centres)
    weights = np.concatenate([fold.weights for fold in folds])
    weights = weights / weights.max()

    knots, usual_errors = _usual_errors(centres, errors, weights)
    reaches = errors / np.interp(centres, knots, usual_errors)
    order = np.argsort(reaches)
    # The new row counts too, as one more error that could be the largest.
    new_weight = np.average(weights, weights=weights)
    levels = np.cumsum(weights[order]) / (weights.sum() + new_weight)
    kept = np.linspace(0, len(order) - 1, min(len(order), _MOST_KEPT)).round().astype(int)
    return Calibration(len(order), knots, usual_errors, reaches[order][kept], levels[kept], floor)


def _usual_errors(
    centres: np.ndarray, errors: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean prediction and the mean error in bins of about equally many rows."""
    count = np.clip(len(centres) // _ROWS_A_KNOT, 1, _MOST_KNOTS)
    edges = np.quantile(centres, np.arange(1, count) / count)
    _, bins = np.unique(np.searchsorted(edges, centres), return_inverse=True)
    knots, usual = (
        np.bincount(bins, weights * values) / np.bincount(bins, weights)
        for values in (centres, errors)
    )
    least = _LEAST_USUAL_SHARE * np.average(errors, weights=weights) or 1.0
    return knots, np.maximum(usual, least)
