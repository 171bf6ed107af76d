"""Whether two models can be told apart by their errors on the same folds."""

import math
from collections.abc import Sequence

import numpy as np

_SIGNIFICANCE = 0.05
_MOST_TIED_RATIO = 2
"""One disastrous fold spreads the errors so widely that the test alone would call it a tie."""


def is_tied(errors: Sequence[float], best: Sequence[float], test_to_train: float) -> bool:
    """Whether the folds' `errors` may differ from those of the `best` model only by chance."""
    if np.mean(errors) > _MOST_TIED_RATIO * np.mean(best):
        return False
    return p_value(errors, best, test_to_train) >= _SIGNIFICANCE


def p_value(errors: Sequence[float], others: Sequence[float], test_to_train: float) -> float:
    """That of Nadeau and Bengio's (2003) corrected resampled t-test, on the errors' logarithms.

    Folds share training rows, so their mean varies more than that of independent ones would. The
    correction adds the ratio of test rows to training rows to the usual 1 / folds.
    """
    first, second = np.log(np.maximum([errors, others], np.finfo(float).tiny))
    differences = first - second
    variance = (1 / len(differences) + test_to_train) * differences.var(ddof=1)
    freedom = len(differences) - 1
    angle = math.atan2(abs(differences.mean()), math.sqrt(variance * freedom))
    return 1 - _student_mass(angle, freedom)


def _student_mass(angle: float, freedom: int) -> float:
    """P(|T| < t), where tan(angle) = t / sqrt(freedom): a finite series in the angle's cosine."""
    odd = freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return (angle + series) * 2 / math.pi if odd else series
