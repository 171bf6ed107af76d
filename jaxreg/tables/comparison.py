"""Comparing models on the same folds, each encoded and tuned inside each fold."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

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
from jaxreg.selection.validation import score_folds
from jaxreg.solvers.driver import monitor
from jaxreg.tables.assessment import Assessment, assess
from jaxreg.tables.held_out import Encoded, Error, HeldOut, check_error
from jaxreg.tables.roles import Roles, weights_of
from jaxreg.tables.table_model import TableModel
from jaxreg.tables.targets import TargetScale
from jaxreg.tables.training import Settings, Trainer, Tuned, encoded

_MOST_KEPT_CELLS = 1_000_000
"""Up to this size, a fold that has been encoded is kept for the next model."""
_MOST_KERNEL_ROWS = 8000
"""No recipe compares a model that stores its kernel matrix on more rows."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """How one model did in a `Comparison`. One that failed or was skipped has no scores.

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
        predictions: Each row's held-out prediction, or NaN if no fold tests the row.
        status: "ok", "unfinished" if some fit did not converge, "failed", or "skipped" if the time
            budget ran out.
        seconds: The time of all the folds together, with tuning and compilation.
        notes: What a user should know, such as the cause of a failure.
        versus_best: In a `Ranking`, "best", "tied" if the folds cannot tell the model from the
            best, or "worse". The baseline may be "better".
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
    status: Literal["ok", "unfinished", "failed", "skipped"]
    seconds: float
    notes: Sequence[str]
    versus_best: Literal["best", "tied", "worse", "better"] | None = None


def ranked(results: Sequence[Result], names: Sequence[str], metric: Error = "rmse") -> list[Result]:
    """Results by rising error, with failures last, and ties in the order of `names`."""

    def place(result: Result) -> tuple[float, int]:
        error = getattr(result, metric)
        return math.inf if error is None else error, names.index(result.name)

    return sorted(results, key=place)


class _FoldFit(NamedTuple):
    """What is kept of one model's fit to one fold."""

    tuned: Tuned
    prediction: np.ndarray
    info: FitInfo
    size: np.ndarray


class _OutOfTime(Exception):
    """The time budget ran out before a fold ended."""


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
        roles: The rows' weights, and the groups or times that the folds for tuning respect.
        scale: The scale on which the models see the target. Errors are in the table's units.

    Attributes:
        test_to_train: The ratio of the folds' test rows to their training rows.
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
        roles: Roles | None = None,
        scale: TargetScale | None = None,
    ) -> None:
        check_error(metric)
        self.table = table
        self.layout = layout
        self._folds = make_folds(cv, len(table))
        self.test_to_train = float(self._folds.test_real.sum() / self._folds.train_real.sum())
        self._seed = seed
        self._metric = metric
        self.on_device = on_device
        self._roles = roles or Roles()
        self._scale = scale or TargetScale()
        self._y = target_values(table[layout.target])
        self._weights = weights_of(self._roles, len(table))
        self._kept: dict[tuple[int, Style], tuple[Encoded, np.ndarray]] = {}
        self._tuned: dict[str, list[Tuned]] = {}
        self._assessments: dict[str, Assessment] = {}

    def results(
        self,
        names: Sequence[str],
        progress: Progress | None = None,
        time_budget: float | None = None,
    ) -> Iterator[Result]:
        """Each model's result, as soon as its last fold ends. A failure is in its status.

        Args:
            names: Registered names, such as "ridge" and "svr".
            progress: Called with the number of folds that are done, and their total.
            time_budget: After so many seconds, models that have not ended are skipped, except the
                first. A compilation or a direct solve that is under way runs to its end.
        """
        if time_budget is not None and not time_budget >= 0:
            raise ValueError(f"time_budget must be 0 seconds or more; got {time_budget!r}.")
        deadline = math.inf if time_budget is None else time.monotonic() + time_budget
        count = len(self._folds)
        tasks = [
            [functools.partial(self._attempt, name, k, end) for k in range(count)]
            for name, end in zip(names, [math.inf, *[deadline] * len(names)], strict=False)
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

    def baseline(self) -> Result:
        """The result of predicting, for each fold, the mean target of its training rows."""
        folds = self._folds
        means = np.average(self._y[folds.train], 1, self._weights[folds.train] * folds.train_real)
        scores = self._scores(np.repeat(means[:, None], folds.test.shape[1], axis=1))
        return Result(name="mean", **scores, size=0, status="ok", seconds=0.0, notes=[])

    def model(self, name: str) -> TableModel:
        """A model tuned and fitted on all rows, with intervals and importances from the folds.

        Args:
            name: That of a model whose result has been given, and has scores.
        """
        assessment = self._assessment(name)
        with self.on_device():
            model = self._trainer(name).train(self.table, roles=self._roles, folds=0)
        found = assessment._replace(notes=model.notes + assessment.notes)
        return dataclasses.replace(model, **found._asdict())

    def _assessment(self, name: str) -> Assessment:
        """The folds' fits are too large to keep for every model, so this one's are made again."""
        if name not in self._tuned:
            raise ValueError(f"{name!r} is not among the models with scores, {list(self._tuned)}.")
        if name not in self._assessments:
            with self.on_device():
                self._assessments[name] = assess(
                    (self._held_out(name, k) for k in range(len(self._folds))),
                    self._scale,
                    never_negative=self._y.min() >= 0,
                    metric=self._metric,
                    seed=self._seed,
                )
        return self._assessments[name]

    def _held_out(self, name: str, k: int) -> HeldOut:
        trainer, folds = self._trainer(name), self._folds
        train, _ = self._sides(k, recipe_named(name).style)
        fitted = trainer._fit(self._tuned[name][k].model, trainer._capped(train))
        test = folds.test[k][folds.test_real[k]]
        rows = self.layout.labelled(self.table.iloc[test])
        return HeldOut(train.encoder, fitted, rows, self._weights[test], folds.test.shape[1])

    def _affordable(self) -> int:
        """How many fits the budget holds, if each has four kernel matrices and twelve tables."""
        n = len(self.table)
        width = sum(max(len(column.levels), 1) for column in self.layout.columns)
        return memory.budget() // (8 * (4 * min(n, _MOST_KERNEL_ROWS) ** 2 + 12 * n * width))

    def _sides(self, k: int, style: Style) -> tuple[Encoded, np.ndarray]:
        """Fold k's training rows, and X for its test rows."""
        if (sides := self._kept.get((k, style))) is None:
            folds = self._folds
            rows = folds.train[k][folds.train_real[k]]
            roles = self._roles.take(rows)
            train = encoded(self.table.iloc[rows], self.layout, style, roles, self._scale)
            sides = train, train.encoder.transform(self.table.iloc[folds.test[k]])
            if train.X.size <= _MOST_KEPT_CELLS:
                self._kept[k, style] = sides
        return sides

    def _trainer(self, name: str) -> Trainer:
        most = recipe_named(name).compare_rows
        return Trainer(
            name, self.layout, self._seed, most_rows=most, metric=self._metric, scale=self._scale
        )

    def _attempt(self, name: str, k: int, deadline: float) -> _Attempt:
        def check_time(*_: int) -> None:
            if time.monotonic() >= deadline:
                raise _OutOfTime

        trainer = self._trainer(name)
        limit = None
        if deadline < math.inf:
            trainer.progress, limit = check_time, deadline - time.monotonic()
        started = time.perf_counter()
        outcome: _FoldFit | Exception
        try:
            check_time()
            with self.on_device(), quietly(), monitor(time_limit=limit):
                train, test = self._sides(k, recipe_named(name).style)
                train = trainer._capped(train)
                tuned = trainer._tuned(train)
                check_time()
                fitted = trainer._fit(tuned.model, train)
                check_time()  # a solver that the limit stopped has no fair score
                decoded = train.encoder.decode_target(np.asarray(fitted.predict(test)))
                info, size = jax.device_get((fitted.info, fitted.size))
            outcome = _FoldFit(tuned, self._scale.inverse(decoded), info, size)
        except Exception as error:  # one model's failure must not lose the others' results
            outcome = _OutOfTime() if time.monotonic() >= deadline else error
        return _Attempt(outcome, trainer.notes, time.perf_counter() - started)

    def _result(self, name: str, attempts: list[_Attempt]) -> Result:
        seconds = sum(attempt.seconds for attempt in attempts)
        notes = list(dict.fromkeys(note for attempt in attempts for note in attempt.notes))
        try:
            fits = list(map(_fit_or_raise, attempts))
            parts = [(fit.prediction, fit.info, fit.size) for fit in fits]
            predictions, info, sizes = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
            if info.failed.any():
                raise FitError(_advice(info))
            scores = self._scores(predictions)
            if not np.isfinite(scores["rmse"]):
                raise FitError("Some held-out predictions are not finite.")
        except _OutOfTime:
            return Result(name=name, status="skipped", seconds=seconds, notes=[])
        except Exception as error:
            notes.append(str(error) or type(error).__name__)
            return Result(name=name, status="failed", seconds=seconds, notes=notes)
        if info.status.max() != Status.CONVERGED:
            notes.append(_advice(info))
        self._tuned[name] = [fit.tuned for fit in fits]
        return Result(
            name=name,
            **scores,
            size=round(float(sizes.mean())),
            fold_settings=[fit.tuned.settings for fit in fits],
            status="ok" if info.converged.all() else "unfinished",
            seconds=seconds,
            notes=notes,
        )

    def _scores(self, predictions: np.ndarray) -> dict[str, Any]:
        """The fields of a `Result` that follow from each fold's predictions of its test rows."""
        folds, n = self._folds, len(self._y)
        with self.on_device():
            scores = score_folds(("rmse", "mae", "r2"), self._y, folds, predictions, self._weights)
        tested = folds.test[folds.test_real]
        sums = np.bincount(tested, predictions[folds.test_real], n)
        counts = np.bincount(tested, minlength=n)
        with np.errstate(invalid="ignore"):
            fields = {"r2": float(scores["r2"].mean()), "predictions": sums / counts}
            for name in ("rmse", "mae"):
                fields[name] = float(scores[name].mean())
                fields[f"{name}_std"] = float(scores[name].std(ddof=1))
                fields[f"fold_{name}"] = scores[name].tolist()
        return fields


def _fit_or_raise(attempt: _Attempt) -> _FoldFit:
    if isinstance(attempt.outcome, Exception):
        raise attempt.outcome
    return attempt.outcome


def _advice(info: FitInfo) -> str:
    """That for the worst of the folds' statuses."""
    return Status(int(info.status.max())).advice_in(info.optimality.dtype)
