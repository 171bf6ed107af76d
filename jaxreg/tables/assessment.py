"""All that a `TableModel` learns from held-out rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.errors import FitError, quietly
from jaxreg.io.layout import target_values
from jaxreg.selection.folds import make_folds
from jaxreg.tables.calibration import Calibration, calibrate
from jaxreg.tables.explanation import Explanation, explain
from jaxreg.tables.held_out import Encoded, Error, HeldOut, refits
from jaxreg.tables.targets import TargetScale

_LEAST_ROWS = 10


class Assessment(NamedTuple):
    """A calibration and an explanation or, in place of either, a note on why there is none."""

    calibration: Calibration | None = None
    explanation: Explanation | None = None
    notes: tuple[str, ...] = ()


def assess(
    folds: Iterable[HeldOut], scale: TargetScale, *, never_negative: bool, metric: Error, seed: int
) -> Assessment:
    """Calibrate and explain. A fold that cannot be fitted does not lose the fit to all rows."""
    with quietly():
        try:
            fits = list(folds)
            calibration = calibrate(fits, scale, never_negative)
        except (FitError, ValueError, MemoryError) as error:
            return Assessment(notes=(f"no intervals or importances: {error}",))
        try:
            return Assessment(calibration, explain(fits, scale, metric, seed))
        except (FitError, ValueError) as error:  # a formula's term may refuse a shuffled row
            return Assessment(calibration, notes=(f"no importances: {error}",))


def assess_by_refitting(
    fit: Callable[[np.ndarray], Any],
    training: Encoded,
    scale: TargetScale,
    *,
    folds: int,
    metric: Error,
    seed: int,
) -> Assessment:
    """Assess on so many folds of the training rows. `fit` is given a mask of those to train on."""
    n = len(training.y)
    if not folds:
        return Assessment()
    if n < _LEAST_ROWS:
        return Assessment(notes=(f"no intervals or importances: they need {_LEAST_ROWS} rows",))
    split = make_folds(training.roles.splitter(folds, seed), n)
    least = target_values(training.table[training.encoder.layout.target]).min()
    return assess(
        refits(fit, training, split), scale, never_negative=least >= 0, metric=metric, seed=seed
    )
