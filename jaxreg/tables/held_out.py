"""Fits beside rows that they did not see: what intervals and explanations are learned from."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.core.base import Fitted
from jaxreg.core.errors import FitError
from jaxreg.core.info import Status
from jaxreg.io.encoder import Encoder
from jaxreg.io.layout import target_values
from jaxreg.selection.folds import Folds
from jaxreg.tables.roles import Roles, weights_of

Error = Literal["rmse", "mae"]
"""The errors by which a model can be tuned and ranked."""

_LONGEST_QUERY = 1024
_ENOUGH_ROWS = 2000
"""With so many held-out rows, a 90% interval's coverage has a standard error of 0.7%."""


def check_error(metric: str) -> None:
    if metric not in ("rmse", "mae"):
        raise ValueError(f'metric must be "rmse" or "mae"; got {metric!r}.')


class Encoded(NamedTuple):
    """Training rows, as a table and as arrays, and the encoder that was learned from them."""

    encoder: Encoder
    X: np.ndarray
    y: np.ndarray
    table: pd.DataFrame
    roles: Roles

    def take(self, rows: np.ndarray) -> "Encoded":
        return Encoded(
            self.encoder, self.X[rows], self.y[rows], self.table.iloc[rows], self.roles.take(rows)
        )


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """A fit, and rows with targets that it was not trained on.

    Attributes:
        query_length: Predictions are made for so many rows at a time, or for `_LONGEST_QUERY`,
            so that one compiled program serves however many are asked for.
    """

    encoder: Encoder
    fitted: Any
    rows: pd.DataFrame
    weights: Float[np.ndarray, " m"]
    query_length: int

    @property
    def y(self) -> Float[np.ndarray, " m"]:
        """The targets, in the table's units."""
        return target_values(self.rows[self.encoder.layout.target])

    def predict(self, X: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Decoded predictions, which are still logarithms if the target is one."""
        length = min(self.query_length, _LONGEST_QUERY)
        padded = np.pad(X, ((0, -len(X) % length), (0, 0)), "edge")
        predict = self.fitted.predict
        blocks = [predict(padded[first : first + length]) for first in range(0, len(X), length)]
        return self.encoder.decode_target(np.concatenate(blocks, dtype=np.float64)[: len(X)])

    def at_most(self, count: int, rng: np.random.Generator) -> "HeldOut":
        """The same fit, with a sample of the rows."""
        kept = np.sort(rng.permutation(len(self.rows))[:count])
        return dataclasses.replace(self, rows=self.rows.iloc[kept], weights=self.weights[kept])


def refits(fit: Callable[[np.ndarray], Any], training: Encoded, folds: Folds) -> Iterator[HeldOut]:
    """A fit without each fold's test rows. `fit` is given a mask of the rows to train on.

    Of shuffled folds, only as many are fitted as hold out enough rows.
    """
    n, held = len(training.y), 0
    weights = weights_of(training.roles, n)
    for k in range(len(folds)):
        fitted = fit(np.bincount(folds.train[k], minlength=n) > 0)
        if isinstance(fitted, Fitted) and fitted.info.status == Status.TIME_LIMIT:
            raise FitError("The time limit came before the folds were fitted.")
        if isinstance(fitted, Fitted) and fitted.info.failed:
            raise FitError(f"The fit to a fold failed. {fitted.info.message}")
        test = folds.test[k][folds.test_real[k]]
        rows = training.table.iloc[test]
        yield HeldOut(training.encoder, fitted, rows, weights[test], folds.test.shape[1])
        held += len(test)
        if held >= _ENOUGH_ROWS and training.roles.shuffles:
            return
