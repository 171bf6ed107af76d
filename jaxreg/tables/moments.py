"""The sizes of the encoded columns, by which an equation's terms are ranked and rounded."""

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxreg.tables.held_out import Encoded

_MOST_ROWS = 20_000


class Moments(eqx.Module):
    """The mean and the standard deviation of each column of X, and the target's deviation."""

    __saved_as__ = "TableMoments"

    means: Float[np.ndarray, " d"]
    deviations: Float[np.ndarray, " d"]
    target_deviation: float

    @classmethod
    def of(cls, training: Encoded) -> "Moments | None":
        """Those of the training rows, or None for the raw style, which may hold codes and gaps."""
        if training.encoder.style == "raw":
            return None
        rows = np.random.default_rng(0).permutation(len(training.y))[:_MOST_ROWS]
        values = np.column_stack([training.X[rows], training.y[rows]]).astype(np.float64)
        unit = np.maximum(np.abs(values).max(axis=0), np.finfo(float).tiny)  # squares may overflow
        means, deviations = unit * (values / unit).mean(axis=0), unit * (values / unit).std(axis=0)
        return cls(means[:-1], deviations[:-1], float(deviations[-1]))
