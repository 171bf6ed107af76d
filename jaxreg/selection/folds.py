"""Ways to split rows into folds, and the padded index arrays that every fold then shares."""

import dataclasses
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Int

from jaxreg.core.capabilities import ScikitSplitter, Split, Splitter
from jaxreg.core.checks import Input
from jaxreg.runtime import shapes

_LEAST_LENGTH = 64
"""Up to here a table's folds take its own shape, and so its compiled code."""


def _require_count(n_folds: int, available: int, what: str) -> None:
    if not isinstance(n_folds, Integral) or n_folds < 2:
        raise ValueError(f"The number of folds must be an integer of at least 2; got {n_folds!r}.")
    if n_folds > available:
        raise ValueError(f"Cannot make {n_folds} folds from {available} {what}.")


def _by_label(labels: np.ndarray) -> Iterator[Split]:
    for label in np.unique(labels):
        yield np.flatnonzero(labels != label), np.flatnonzero(labels == label)


@dataclasses.dataclass(frozen=True)
class KFold:
    """Folds whose sizes differ by at most one row.

    Args:
        n_folds: The number of folds.
        repeats: How many times the rows are split, each time into `n_folds` new folds.
        shuffle: Whether rows join folds at random. Otherwise each fold is a block of rows.
        seed: Seeds the shuffling.
    """

    n_folds: int = 5
    repeats: int = 1
    shuffle: bool = True
    seed: int = 0

    def splits(self, n: int) -> Iterator[Split]:
        """The numbers of each fold's training rows and test rows.

        Args:
            n: The number of rows.
        """
        _require_count(self.n_folds, n, "sample" if n == 1 else "rows")
        rng = np.random.default_rng(self.seed)
        labels = np.sort(np.arange(n) % self.n_folds)
        for _ in range(self.repeats):
            yield from _by_label(rng.permutation(labels) if self.shuffle else labels)


@dataclasses.dataclass(frozen=True)
class GroupFolds:
    """Folds of about equal size that keep each group of rows together.

    Args:
        groups: The label of each row's group.
        n_folds: The number of folds.
    """

    groups: Input
    n_folds: int = 5

    def splits(self, n: int) -> Iterator[Split]:
        """The numbers of each fold's training rows and test rows.

        Args:
            n: The number of rows.
        """
        if np.shape(self.groups) != (n,):
            raise ValueError(f"groups must have shape ({n},); got {np.shape(self.groups)}.")
        _, group, counts = np.unique(self.groups, return_inverse=True, return_counts=True)
        _require_count(self.n_folds, len(counts), "groups")
        fold = np.empty(len(counts), int)
        sizes = np.zeros(self.n_folds, int)
        for g in np.argsort(-counts, stable=True):
            fold[g] = sizes.argmin()
            sizes[fold[g]] += counts[g]
        return _by_label(fold[group])


@dataclasses.dataclass(frozen=True)
class TimeFolds:
    """Folds for rows in time order: each tests on a block of rows, and trains on earlier ones.

    Args:
        n_folds: The number of folds. Each block holds a share 1 / (n_folds + 1) of the rows.
        gap: How many rows are left out between the training rows and the block.
        times: Each row's time, for rows in any order. Rows of one time then stay together, and the
            blocks and the gap count distinct times in place of rows.
    """

    n_folds: int = 5
    gap: int = 0
    times: Input = None

    def splits(self, n: int) -> Iterator[Split]:
        """The numbers of each fold's training rows and test rows.

        Args:
            n: The number of rows.
        """
        if self.times is not None and np.shape(self.times) != (n,):
            raise ValueError(f"times must have shape ({n},); got {np.shape(self.times)}.")
        times = np.arange(n) if self.times is None else np.asarray(self.times)
        if (times != times).any():
            raise ValueError("times must have a value for every row.")
        distinct, place = np.unique(times, return_inverse=True)
        count = len(distinct)
        unit = "rows" if self.times is None else "times"
        _require_count(self.n_folds, count - 1, f"{unit} after the first")
        if self.gap < 0:
            raise ValueError(f"gap must not be negative; got {self.gap}.")
        size = count // (self.n_folds + 1)
        for first in range(count - self.n_folds * size, count, size):
            block = (first <= place) & (place < first + size)
            yield np.flatnonzero(place < first - self.gap), np.flatnonzero(block)


class Folds(eqx.Module):
    """Row numbers, padded to one length. A pad repeats a row of its own side, and is not `real`."""

    train: Int[np.ndarray, "k m"]
    train_real: Bool[np.ndarray, "k m"]
    test: Int[np.ndarray, "k t"]
    test_real: Bool[np.ndarray, "k t"]

    def __len__(self) -> int:
        return len(self.train)

    def training_on(self, length: int) -> "Folds":
        """The same folds, with the training side padded to at least that length."""
        extra = (0, 0), (0, max(length - self.train.shape[1], 0))
        train = np.pad(self.train, extra, "wrap")
        real = np.pad(self.train_real, extra)
        return Folds(train, real, self.test, self.test_real)


class EachRow(Folds):
    """What cv="loo" stands for: one fold, in which a single fit to all rows leaves out each."""

    @classmethod
    def of(cls, n: int) -> "EachRow":
        rows, real = np.arange(n, dtype=np.int32)[None], np.ones((1, n), bool)
        return cls(rows, real, rows, real)

    def training_on(self, length: int) -> Folds:
        return self


CV: TypeAlias = int | Splitter | ScikitSplitter | Iterable[object] | Folds
"""A number of folds, a splitter, a fold label for each row, or (train, test) row numbers."""


def _splits(cv: object, n: int) -> list[Split]:
    if isinstance(cv, Integral):
        cv = KFold(int(cv))
    if isinstance(cv, str) and cv == "loo":
        raise ValueError(
            'Only cross_validate, grid_search and tune take cv="loo". Give a number of folds.'
        )
    if isinstance(cv, Splitter):
        return list(cv.splits(n))
    if isinstance(cv, ScikitSplitter):
        return list(cv.split(np.empty((n, 1))))
    items: list[Input] = list(cv) if np.iterable(cv) and not isinstance(cv, str) else []
    if len(items) == n and np.ndim(next(iter(items[0])) if np.iterable(items[0]) else 0) == 0:
        return list(_by_label(np.asarray(items)))
    if not items or not all(np.iterable(item) and len(list(item)) == 2 for item in items):
        raise ValueError(
            "cv must be a number of folds, a splitter such as KFold, a fold label for each of the "
            f"{n} rows, or a list of (train, test) pairs of row numbers."
        )
    return items


def _row_numbers(rows: Input, n: int, name: str) -> np.ndarray:
    rows = np.asarray(rows)
    rows = np.flatnonzero(rows) if rows.dtype == bool and rows.shape == (n,) else rows
    if rows.size == 0:
        raise ValueError(f"{name} has no rows.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n:
        raise ValueError(f"{name} must hold row numbers from 0 to {n - 1}.")
    return rows


def _stack(sides: list[np.ndarray], length: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.stack([np.pad(side, (0, length - len(side)), "wrap") for side in sides])
    return rows.astype(np.int32), np.arange(length) < np.array([[len(side)] for side in sides])


def make_folds(cv: CV, n: int) -> Folds:
    """The folds that `cv` describes for n rows."""
    if isinstance(cv, Folds):
        return cv
    trains, tests = [], []
    for k, (train, test) in enumerate(_splits(cv, n)):
        trains.append(_row_numbers(train, n, f"The training side of fold {k}"))
        tests.append(_row_numbers(test, n, f"The test side of fold {k}"))
        if (shared := tests[-1][np.isin(tests[-1], trains[-1], kind="table")]).size:
            raise ValueError(f"Fold {k} both trains and tests on row {shared.min()}.")
    if not trains:
        raise ValueError("cv gives no folds.")

    def length(sides: list[np.ndarray]) -> int:
        return shapes.PAIRS.rung(max(*map(len, sides), min(n, _LEAST_LENGTH)))

    return Folds(*_stack(trains, length(trains)), *_stack(tests, length(tests)))
