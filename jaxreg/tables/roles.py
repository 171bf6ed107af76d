"""The columns that are not inputs, but weigh the rows or settle which are held out together."""

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxreg.core.capabilities import Splitter
from jaxreg.io.layout import numeric_values, warn_of_spellings
from jaxreg.io.table import column_kind
from jaxreg.selection.folds import GroupFolds, KFold, TimeFolds


@dataclasses.dataclass(frozen=True)
class Roles:
    """What is known of each row beside its inputs and its target. Each part may be None.

    Attributes:
        weights: Positive weights, in the fits and in the scores. k counts as k copies of a row.
        groups: Rows with the same code are held out together.
        times: Held-out rows are later than those that are trained on.
    """

    weights: Float[np.ndarray, " n"] | None = None
    groups: Int[np.ndarray, " n"] | None = None
    times: Float[np.ndarray, " n"] | None = None

    def __post_init__(self) -> None:
        if self.groups is not None and self.times is not None:
            raise ValueError("Folds follow either groups or time. Give only one of the two.")

    @property
    def shuffles(self) -> bool:
        """Whether rows join folds at random."""
        return self.groups is None and self.times is None

    def take(self, rows: np.ndarray) -> "Roles":
        """The roles of some rows.

        Args:
            rows: Their numbers, or a mask.
        """
        return Roles(*(None if part is None else part[rows] for part in vars(self).values()))

    def splitter(self, count: int, seed: int) -> Splitter:
        """Folds that respect the groups or the times.

        Args:
            count: The number of folds.
            seed: Seeds folds that are shuffled.
        """
        if self.groups is not None:
            return GroupFolds(self.groups, count)
        if self.times is not None:
            return TimeFolds(count, times=self.times)
        return KFold(count, seed=seed)


def tuning_splitter(roles: Roles, count: int, seed: int) -> Splitter:
    """Up to `count` folds. A fold's own rows may have too few groups or times for even two."""
    most = count
    if roles.groups is not None:
        most = len(np.unique(roles.groups))
    if roles.times is not None:
        most = len(np.unique(roles.times)) - 1
    return roles.splitter(min(count, most), seed) if most >= 2 else KFold(count, seed=seed)


def weights_of(roles: Roles, n: int) -> Float[np.ndarray, " n"]:
    """The weights, which by default are all 1."""
    return np.ones(n) if roles.weights is None else roles.weights


def read_roles(
    table: pd.DataFrame, *, weights: str | None, groups: str | None, time: str | None
) -> Roles:
    """The roles that these columns give. A weight may still be 0."""
    return Roles(
        weights=None if weights is None else _weights(table[weights]),
        groups=None if groups is None else _groups(table[groups]),
        times=None if time is None else _times(table[time]),
    )


def _refuse_gaps(column: pd.Series, gaps: np.ndarray, role: str) -> None:
    if gaps.any():
        raise ValueError(
            f"The {role} column {column.name!r} has no value in {gaps.sum():,} of "
            f"{len(gaps):,} rows. Fill those in, or leave them out."
        )


def _weights(column: pd.Series) -> np.ndarray:
    if column_kind(column) == "datetime":
        raise ValueError(f"The weight column {column.name!r} holds dates, not numbers.")
    values = numeric_values(column)
    _refuse_gaps(column, np.isnan(values), "weight")
    if values.min() < 0:
        raise ValueError(
            f"The weight column {column.name!r} holds {values.min():g}. No weight may be negative."
        )
    if not values.any():
        raise ValueError(f"The weight column {column.name!r} is 0 in every row.")
    return values


def _groups(column: pd.Series) -> np.ndarray:
    codes, labels = pd.factorize(column)
    _refuse_gaps(column, codes < 0, "group")
    if column_kind(column) in ("categorical", "text"):
        warn_of_spellings(column.name, labels)
    return codes


def _times(column: pd.Series) -> np.ndarray:
    try:
        values = numeric_values(column)
    except ValueError as error:
        raise ValueError(f"{error} A time column holds dates or numbers.") from None
    _refuse_gaps(column, np.isnan(values), "time")
    return values
