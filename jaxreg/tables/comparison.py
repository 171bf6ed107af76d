"""Comparing models on the same folds, each encoded and tuned inside each fold."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxreg.core.errors import FitError, quietly
from jaxreg.core.info import FitInfo, Status
from jaxreg.io.encoder import Style
from jaxreg.io.layout import Layout, target_values
from jaxreg.registry import recipe_named
from jaxreg.runtime import memory, workers
from jaxreg.selection.batching import Progress
from jaxreg.selection.folds import CV, make_folds
from jaxreg.selection.validation import CrossValidation, score_folds
from jaxreg.tables.training import Encoded, Error, Settings, Trainer, check_error, encoded

_MOST_KEPT_CELLS = 1_000_000
"""Up to this size, a fold that has been encoded is kept for the next model."""
_MOST_KERNEL_ROWS = 8000
"""No recipe compares a model that stores its kernel matrix on more rows."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """How one model did in a `Comparison`. A model that failed has no scores and no folds.

    Attributes:
        name: The model's registered name.
        rmse: The mean of the folds' root mean squared errors, in the target's units.
        rmse_std: Their standard deviation.
        mae: The mean of the folds' mean absolute errors.
        mae_std: Their standard deviation.
        r2: The mean of the folds' R².
        size: The mean number of terms, vectors, units or leaves.
        fold_rmse: Each fold's root mean squared error.
        fold_mae: Each fold's mean absolute error.
        fold_settings: The settings that each fold chose.
        predictions: Each row's held-out prediction.
        status: "ok", "unfinished" if some fit did not converge, or "failed".
        seconds: The time of all the folds together, with tuning and compilation.
        notes: What a user should know, such as the cause of a failure.
    """

    name: str
    rmse: float | None = None
    rmse_std: float | None = None
    mae: float | None = None
    mae_std: float | None = None
    r2: float | None = None
    size: int | None = None
    fold_rmse: Sequence[float] = ()
    fold_mae: Sequence[float] = ()
    fold_settings: Sequence[Settings] = ()
    predictions: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)
    status: Literal["ok", "unfinished", "failed"]
    seconds: float
    notes: Sequence[str]


def ranked(results: Sequence[Result], names: Sequence[str], metric: Error = "rmse") -> list[Result]:
    """Results by rising error, with failures last, and ties in the order of `names`."""

    def place(result: Result) -> tuple[float, int]:
        error = getattr(result, metric)
        return math.inf if error is None else error, names.index(result.name)

    return sorted(results, key=place)


class _FoldFit(NamedTuple):
    """What is kept of one model's fit to one fold."""

    settings: Settings
    prediction: np.ndarray
    info: FitInfo
    size: np.ndarray


class _Attempt(NamedTuple):
    outcome: _FoldFit | Exception
    notes: list[str]
    seconds: float


class Comparison:
    """Cross-validates registered models on one table. Each fold learns its own encoding and tuning.

    Args:
        table: The rows that have a target, as `layout.labelled` gives them.
        layout: The table's target and inputs.
        cv: The folds, in any form that `jaxreg.cross_validate` takes.
        seed: Seeds the samples, the inner folds and the models.
        metric: The error by which the models are tuned and ranked: "rmse", or "mae", which a few
            outliers cannot rule.
        on_device: Makes the context in which each fold runs, on a thread of its own. It must enable
            64-bit types, as the default does, and may choose a device.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        layout: Layout,
        cv: CV = 5,
        *,
        seed: int = 0,
        metric: Error = "rmse",
        on_device: Callable[[], AbstractContextManager] = lambda: jax.enable_x64(True),
    ) -> None:
        check_error(metric)
        self._table = table
        self._layout = layout
        self._folds = make_folds(cv, len(table))
        self._seed = seed
        self._metric = metric
        self._on_device = on_device
        self._kept: dict[tuple[int, Style], tuple[Encoded, np.ndarray]] = {}

    def results(self, names: Sequence[str], progress: Progress | None = None) -> Iterator[Result]:
        """Each model's result, as soon as its last fold ends. A failure is in its status.

        Args:
            names: Registered names, such as "ridge" and "svr".
            progress: Called with the number of folds that are done, and their total.
        """
        count = len(self._folds)
        tasks = [
            [functools.partial(self._attempt, name, k) for k in range(count)] for name in names
        ]
        done: list[dict[int, _Attempt]] = [{} for _ in names]
        for i, k, attempt in workers.as_finished(tasks, self._affordable()):
            done[i][k] = attempt
            if progress:
                progress(sum(map(len, done)), len(names) * count)
            if len(done[i]) == count:
                yield self._result(names[i], [done[i][k] for k in range(count)])

    def ranking(self, names: Sequence[str], progress: Progress | None = None) -> list[Result]:
        """The models' results from best to worst by the `metric`, with failures last.

        Args:
            names: Registered names, such as "ridge" and "svr".
            progress: Called with the number of folds that are done, and their total.
        """
        return ranked(list(self.results(names, progress)), names, self._metric)

    def _affordable(self) -> int:
        """How many fits the budget holds, if each has four kernel matrices and twelve tables."""
        n = len(self._table)
        width = sum(max(len(column.levels), 1) for column in self._layout.columns)
        return memory.budget() // (8 * (4 * min(n, _MOST_KERNEL_ROWS) ** 2 + 12 * n * width))

    def _sides(self, k: int, style: Style) -> tuple[Encoded, np.ndarray]:
        """Fold k's training rows, and X for its test rows."""
        if (sides := self._kept.get((k, style))) is None:
            folds = self._folds
            rows = self._table.iloc[folds.train[k][folds.train_real[k]]]
            train = encoded(rows, self._layout, style)
            sides = train, train.encoder.transform(self._table.iloc[folds.test[k]])
            if train.X.size <= _MOST_KEPT_CELLS:
                self._kept[k, style] = sides
        return sides

    def _attempt(self, name: str, k: int) -> _Attempt:
        recipe = recipe_named(name)
        trainer = Trainer(
            name, self._layout, self._seed, most_rows=recipe.compare_rows, metric=self._metric
        )
        started = time.perf_counter()
        outcome: _FoldFit | Exception
        try:
            with self._on_device(), quietly():
                train, test = self._sides(k, recipe.style)
                fitted, settings = trainer._fit(train)
                prediction = train.encoder.decode_target(np.asarray(fitted.predict(test)))
                info, size = jax.device_get((fitted.info, fitted.size))
            outcome = _FoldFit(settings, prediction, info, size)
        except Exception as error:  # one model's failure must not lose the others' results
            outcome = error
        return _Attempt(outcome, trainer.notes, time.perf_counter() - started)

    def _result(self, name: str, attempts: list[_Attempt]) -> Result:
        seconds = sum(attempt.seconds for attempt in attempts)
        notes = list(dict.fromkeys(note for attempt in attempts for note in attempt.notes))
        try:
            fits = list(map(_fit_or_raise, attempts))
            with self._on_device():
                cv = self._scored(fits)
                predictions = np.asarray(cv.predictions)
        except Exception as error:
            notes.append(str(error) or type(error).__name__)
            return Result(name=name, status="failed", seconds=seconds, notes=notes)
        if cv.info.status.max() != Status.CONVERGED:
            notes.append(_advice(cv.info))
        return Result(
            name=name,
            rmse=float(cv.mean["rmse"]),
            rmse_std=float(cv["rmse"].std(ddof=1)),
            mae=float(cv.mean["mae"]),
            mae_std=float(cv["mae"].std(ddof=1)),
            r2=float(cv.mean["r2"]),
            size=round(float(cv.sizes.mean())),
            fold_rmse=cv["rmse"].tolist(),
            fold_mae=cv["mae"].tolist(),
            fold_settings=[fit.settings for fit in fits],
            predictions=predictions,
            status="ok" if cv.info.converged.all() else "unfinished",
            seconds=seconds,
            notes=notes,
        )

    def _scored(self, fits: list[_FoldFit]) -> CrossValidation:
        """The scores of the folds' fits, if all of them gave usable predictions."""
        parts = [(fit.prediction, fit.info, fit.size) for fit in fits]
        predictions, info, sizes = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
        if info.failed.any():
            raise FitError(_advice(info))
        y = target_values(self._table[self._layout.target])
        scores = score_folds(("rmse", "mae", "r2"), y, self._folds, predictions)
        if not np.isfinite(scores["rmse"]).all():
            raise FitError("Some held-out predictions are not finite.")
        return CrossValidation(
            scores=scores,
            info=info,
            sizes=sizes,
            fold_predictions=predictions,
            folds=self._folds,
            n_rows=len(y),
        )


def _fit_or_raise(attempt: _Attempt) -> _FoldFit:
    if isinstance(attempt.outcome, Exception):
        raise attempt.outcome
    return attempt.outcome


def _advice(info: FitInfo) -> str:
    """That for the worst of the folds' statuses."""
    return Status(int(info.status.max())).advice_in(info.optimality.dtype)
