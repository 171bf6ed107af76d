"""Cross-validation."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Input
from jaxreg.core.errors import ConvergenceWarning, FitError, warn
from jaxreg.core.info import FitInfo, Status
from jaxreg.design.placement import where_the_data_lie
from jaxreg.runtime.tracing import is_traced
from jaxreg.selection import batching, comparability, held_out, pooling
from jaxreg.selection.folds import CV, Folds
from jaxreg.selection.metrics import Metric, name_of, score
from jaxreg.selection.study import Preprocess, Side, Study


class CrossValidation(eqx.Module):
    """What `cross_validate` found in each fold. `result["rmse"]` is `result.scores["rmse"]`.

    Attributes:
        scores: Each metric by name, with an entry for each fold.
        info: How the fits ended, with an entry for each fold.
        sizes: How many terms, vectors, units or leaves each fold's fit keeps.
        fold_predictions: Each fold's predictions for the rows `folds.test`.
        folds: The folds' row numbers, padded to one length.
        n_rows: The number of rows in the table.
    """

    scores: dict[str, Float[Array, " k"]]
    info: FitInfo
    sizes: Int[Array, " k"]
    fold_predictions: Float[Array, "k t *targets"]
    folds: Folds
    n_rows: int = eqx.field(static=True)

    def __getitem__(self, metric: str) -> Float[Array, " k"]:
        return self.scores[metric]

    @property
    def mean(self) -> dict[str, Float[Array, ""]]:
        """Each metric's mean over the folds."""
        return {name: values.mean() for name, values in self.scores.items()}

    @property
    def predictions(self) -> Float[Array, "n *targets"]:
        """Each row's held-out prediction: a mean over repeats, or NaN if no fold tests the row."""
        values = jnp.asarray(self.fold_predictions)
        rows = jnp.where(self.folds.test_real, self.folds.test, self.n_rows)
        zero = jnp.zeros((self.n_rows, *values.shape[2:]), values.dtype)
        return zero.at[rows].add(values, mode="drop") / zero.at[rows].add(1, mode="drop")


class FoldResults(NamedTuple):
    """What one fold's fit gave or, stacked, what each fold's did."""

    scores: list[Array]
    predictions: Array
    info: FitInfo
    size: Array


def scored(metric: Metric, fitted: Fitted | None, test: Side, prediction: Array) -> Array:
    """A metric of the predictions that a fit made for the test rows."""
    # Most metrics need only the predictions, and then compile once for every kind of model.
    fitted = fitted if metric in ("deviance", "log_density") else None
    data = test.data
    return score(
        metric, fitted, X=data.X, y=data.y, prediction=prediction, w=data.w, **test.per_row
    )


Trial = tuple[Study, Model, Sequence[Metric]]
"""What the folds have in common."""


def fold_task(trial: Trial, k: Array) -> FoldResults:
    """Fit fold k's training rows, and score its test rows by each metric."""
    study, model, wanted = trial
    if not study.leaves_one_out:
        return fit_and_score(trial, *study.fold(k))
    found = held_out.each_row(study, model)
    scores = [found.score(metric) for metric in wanted]
    return FoldResults(scores, found.prediction, found.info, found.fitted.size)


def fit_and_score(trial: Trial, train: Side, test: Side) -> FoldResults:
    """Fit one side, and score the other by each metric."""
    study, model, wanted = trial
    fitted = study.fit(model, train)
    prediction = fitted.predict(test.data.X, **test.per_row)
    scores = [scored(metric, fitted, test, prediction) for metric in wanted]
    return FoldResults(scores, prediction, fitted.info, fitted.size)


def run_folds(
    study: Study,
    model: Model,
    wanted: Sequence[Metric],
    *,
    task: batching.Task[Trial] = fold_task,
    batch_size: int | None = None,
    progress: batching.Progress | None = None,
) -> FoldResults:
    """Fit and score every fold."""
    data = study.whole.data
    computed = tuple(pooling.stand_in(metric, data.y, data.w, study.folds) for metric in wanted)
    results: FoldResults = batching.run(
        task,
        (study.padded(), model, computed),
        np.arange(len(study.folds), dtype=np.int32),
        batch_size=batch_size,
        progress=progress,
    )
    return results._replace(scores=list(map(pooling.settled, wanted, computed, results.scores)))


def score_folds(
    wanted: Sequence[Metric],
    y: np.ndarray,
    folds: Folds,
    predictions: Float[np.ndarray, "k t"],
    w: Float[np.ndarray, " n"],
) -> dict[str, Float[Array, " k"]]:
    """The scores that `cross_validate` would give these predictions of the rows `folds.test`."""
    weights = (w[folds.test] * folds.test_real).astype(y.dtype)
    scores = {}
    for metric in wanted:
        computed = pooling.stand_in(metric, y, w, folds)
        results = [
            score(computed, None, X=None, y=y[rows], prediction=prediction, w=counts)
            for rows, prediction, counts in zip(folds.test, predictions, weights, strict=True)
        ]
        stacked = jax.tree.map(lambda *each: np.stack(each), *results)
        scores[name_of(metric)] = pooling.settled(metric, computed, stacked)
    return scores


@where_the_data_lie
def cross_validate(
    model: Model,
    X: Input,
    y: Input,
    sample_weight: Input = None,
    *,
    cv: CV = 5,
    metrics: Metric | Sequence[Metric] = ("rmse", "mae", "r2"),
    preprocess: Preprocess | None = None,
    offset: Input = None,
    key: PRNGKeyArray | None = None,
    batch_size: int | None = None,
    progress: batching.Progress | None = None,
) -> CrossValidation:
    """Fit `model` on each fold's training rows, and score it on the rest.

    It works under `jit`, `vmap` and `grad`. Outside them, unfinished or failed folds warn, and it
    raises if every fold failed.

    Args:
        model: An unfitted model.
        X: The features, with a row for each sample.
        y: The targets.
        sample_weight: The weight of each row, in the fits and in the scores.
        cv: A number of shuffled folds; `KFold`, `GroupFolds`, `TimeFolds` or a scikit-learn
            splitter; a fold label for each row; or a list of (train, test) row numbers. "loo"
            scores the predictions of `leave_one_out`, as one fold.
        metrics: Any of "mse", "rmse", "mae", "r2", "correlation", "deviance" and "log_density",
            or functions `f(y, prediction, weights)`.
        preprocess: Such as `jaxreg.standardize`. It is learned anew inside each fold.
        offset: A GLM's offset for each row.
        key: Seeds a model that draws random numbers. Every fold gets the same one.
        batch_size: How many fits run at once. By default the device and its memory decide.
        progress: Called with the number of folds that are done, and their total.
    """
    wanted = (metrics,) if isinstance(metrics, str) or callable(metrics) else tuple(metrics)
    names = [name_of(metric) for metric in wanted]
    study = Study.of(
        model, X, y, sample_weight, cv=cv, preprocess=preprocess, offset=offset, key=key
    )
    held_out.check_selection(study, model)
    for metric in wanted:
        comparability.refuse_likelihoods([model], study, metric)
    results = run_folds(study, model, wanted, batch_size=batch_size, progress=progress)
    report_folds(results.info, type(model).__name__)
    return CrossValidation(
        scores=dict(zip(names, results.scores, strict=True)),
        info=results.info,
        sizes=results.size,
        fold_predictions=results.predictions,
        folds=study.folds,
        n_rows=len(study.whole.data.y),
    )


def report_folds(info: FitInfo, name: str) -> None:
    """Raise if every concrete fit failed, and warn if any did not converge."""
    if is_traced(info.status) or np.all(info.converged):
        return
    advice = Status(int(info.status.max())).advice_in(info.optimality.dtype)
    if np.all(info.failed):
        raise FitError(f"{name} failed in every fold. {advice}")
    count = f"{np.sum(~info.converged)} of {info.status.size}"
    warn(f"{name} did not converge in {count} fits. {advice}", ConvergenceWarning)
