"""Grid search."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxreg.core import checks
from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Input
from jaxreg.core.columns import named, names_of
from jaxreg.core.errors import ConvergenceWarning, FitError, warn
from jaxreg.core.hyper import replace
from jaxreg.core.info import Status
from jaxreg.design.placement import where_the_data_lie
from jaxreg.registry import sweep_of
from jaxreg.registry.recipes import Grid
from jaxreg.registry.sweeps import Predict, Sweep
from jaxreg.runtime import is_eager, program, shapes
from jaxreg.runtime.device import profile
from jaxreg.selection import batching, comparability, held_out, pooling
from jaxreg.selection.folds import CV
from jaxreg.selection.metrics import Metric, name_of, sign_of
from jaxreg.selection.study import Preprocess, Side, Study
from jaxreg.selection.validation import fold_task, scored


@dataclasses.dataclass(frozen=True)
class Search:
    """What `grid_search` found.

    Attributes:
        settings: The winner's value for each name in its grid.
        model: The model with those settings.
        fitted: Its fit to all rows, or None with `refit=False`.
        score: Its mean score over the folds.
        table: A row for every candidate, which `pandas.DataFrame(table)` shows. It holds the
            candidate's settings, its mean "score", the "std" and the list of its "fold_scores", and
            the "status" of its worst fold.
    """

    settings: dict[str, Any]
    model: Model
    fitted: Fitted | None
    score: float
    table: list[dict[str, Any]] = dataclasses.field(repr=False)


def _candidates(grid: Grid | Sequence[Grid]) -> list[dict[str, object]]:
    """The settings of every combination of each grid's values."""
    found = []
    for part in [grid] if isinstance(grid, Mapping) else grid:
        for name, values in part.items():
            if isinstance(values, str) or not np.iterable(values) or len(values) == 0:
                raise ValueError(f"The grid must give {name!r} a list of values; got {values!r}.")
        lists = [np.asarray(v).tolist() if eqx.is_array(v) else v for v in part.values()]
        found += [dict(zip(part, values, strict=True)) for values in itertools.product(*lists)]
    if not found:
        raise ValueError("The grid has no candidates.")
    return found


@dataclasses.dataclass
class _Line:
    """Candidates that one task fits: a sweep along one hyperparameter, or a single candidate."""

    model: Model
    members: list[int]
    """The candidates' numbers, in the order of `values`."""
    values: list[float]
    """Their values of the swept hyperparameter, rising."""


def _structure(model: Model) -> Hashable:
    """What must be equal for two models to share compiled code."""
    leaves, tree = jax.tree.flatten(model)
    return tree, tuple(np.shape(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves)


def _all_but(model: Model, sweep: Sweep) -> Hashable:
    """What must be equal for two models to lie on one line of the sweep."""
    others = jax.tree.leaves(eqx.filter(replace(model, {sweep.along: 1.0}), eqx.is_array))
    return _structure(model), tuple(np.asarray(leaf).tobytes() for leaf in others)


def _groups(models: list[Model], may_sweep: bool) -> list[list[_Line]]:
    """The candidates in lines, and the lines in groups that can be stacked."""
    lines: dict[Hashable, _Line] = {}
    for i, model in enumerate(models):
        sweep = sweep_of(model) if may_sweep else None
        value = sweep.value(model) if sweep else 0.0
        key = _all_but(model, sweep) if sweep and value > 0 else i
        line = lines.setdefault(key, _Line(model, [], []))
        place = int(np.searchsorted(line.values, value))
        line.members.insert(place, i)
        line.values.insert(place, value)
    groups: dict[Hashable, list[_Line]] = {}
    for line in lines.values():
        groups.setdefault((_structure(line.model), len(line.members)), []).append(line)
    return list(groups.values())


class _Shared(NamedTuple):
    """What the tasks of a group have in common."""

    study: Study
    fixed: Model
    """The parts of the model that are not arrays."""
    metric: Metric
    sweep: Predict | None
    """None for lines of a single candidate."""


class _Item(NamedTuple):
    """One task: a line in a fold."""

    arrays: Model
    """The parts of the model that are arrays."""
    values: Float[Array, " width"]
    fold: Int[Array, ""]


@program
def _score_each(metric: Metric, test: Side, predictions: Array) -> Array:
    return jax.vmap(lambda prediction: scored(metric, None, test, prediction))(predictions)


def _task(shared: _Shared, item: _Item) -> tuple[Array, Array]:
    """The score and the status of each candidate of a line, in one fold."""
    study, metric = shared.study, shared.metric
    model = eqx.combine(item.arrays, shared.fixed)
    if shared.sweep is None:
        results = fold_task((study, model, (metric,)), item.fold)
        return results.scores[0][None], results.info.status[None]
    train, test = study.fold(item.fold)
    values = checks.as_float(item.values, "values", train.data.y.dtype)
    predictions, info = shared.sweep(model, values, train.data, test.data.X, study.key)
    return _score_each(metric, test, predictions), info.status


def _items(lines: list[_Line], n_folds: int) -> _Item:
    """The stacked tasks of a group, with each line's folds together."""
    each = [(eqx.filter(line.model, eqx.is_array), np.array(line.values)) for line in lines]
    stacked = jax.tree.map(lambda *leaves: np.repeat(np.stack(leaves), n_folds, axis=0), *each)
    return _Item._make([*stacked, np.tile(np.arange(n_folds, dtype=np.int32), len(lines))])


def _like_the_refit(padded: Study, n: int) -> Study:
    """The study of n rows, with folds that share the refit's programs if the table is short."""
    if n > profile().selection.short_table_rows:
        return padded
    return dataclasses.replace(padded, folds=padded.folds.training_on(shapes.PAIRS.rung(n)))


def _evaluate(
    study: Study,
    models: list[Model],
    metric: Metric,
    *,
    batch_size: int | None,
    progress: batching.Progress | None,
    mesh: jax.sharding.Mesh | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The score and the status of each candidate in each fold."""
    k = len(study.folds)
    data = study.whole.data
    scores = np.empty((len(models), k))
    statuses = np.empty((len(models), k), int)
    computed = pooling.stand_in(metric, data.y, data.w, study.folds)
    compact = study.padded()
    as_a_fit = _like_the_refit(compact, len(data.y))
    # A sweep gives the predictions of one target, and takes no offset.
    may_sweep = data.y.ndim == 1 and not study.whole.per_row and metric != "log_density"
    if study.leaves_one_out:
        # Outside a batch, the work is sized to the active set, and a doubtful row can be refitted.
        may_sweep, batch_size = False, 1 if batch_size is None else batch_size
    done = 0
    for lines in _groups(models, may_sweep):
        members = np.array([line.members for line in lines])
        width = members.shape[1]
        sweep = sweep_of(lines[0].model) if width > 1 else None
        shared = _Shared(
            study=compact if sweep and not sweep.as_a_fit else as_a_fit,
            fixed=eqx.filter(lines[0].model, eqx.is_array, inverse=True),
            metric=computed,
            sweep=sweep.predict if sweep else None,
        )

        def report(tasks: int, _: int, done: int = done, width: int = width) -> None:
            if progress:
                progress(done + tasks * width, scores.size)

        results = batching.run(
            _task,
            shared,
            _items(lines, k),
            batch_size=batch_size,
            direct=bool(sweep and sweep.direct),
            progress=report,
            mesh=mesh,
        )
        # Both become (fold, line, candidate of the line).
        found, status = (r.reshape(len(lines), k, *r.shape[1:]).swapaxes(0, 1) for r in results)
        scores[members] = pooling.settled(metric, computed, found).transpose(1, 2, 0)
        statuses[members] = status.transpose(1, 2, 0)
        done += members.size * k
    return scores, statuses


def _report(worst: Int[np.ndarray, " candidates"], dtype: DTypeLike) -> None:
    """Raise if every candidate failed in some fold, and warn if any did not converge."""
    advice = Status(worst.max()).advice_in(dtype)
    if (worst >= Status.BAD_INPUT).all():
        raise FitError(f"Every candidate failed. {advice}")
    if unfinished := np.sum(worst >= Status.RUNNING):
        count = f"{unfinished} of {len(worst)}"
        warn(f"{count} candidates failed or did not converge. {advice}", ConvergenceWarning)


@where_the_data_lie
def grid_search(
    model: Model,
    grid: Grid | Sequence[Grid],
    X: Input,
    y: Input,
    sample_weight: Input = None,
    *,
    cv: CV = 5,
    metric: Metric = "rmse",
    preprocess: Preprocess | None = None,
    offset: Input = None,
    key: PRNGKeyArray | None = None,
    refit: bool = True,
    batch_size: int | None = None,
    progress: batching.Progress | None = None,
    mesh: jax.sharding.Mesh | None = None,
) -> Search:
    """Cross-validate every combination of the grid's values, and refit the best on all rows.

    A candidate that fails in any fold never wins. One that is unfinished in any wins only if all
    are.

    Args:
        model: An unfitted model, which gives every setting that the grid does not.
        grid: Maps names such as "C" or "kernel.lengthscale" to lists of values. A list of such maps
            searches each.
        X: The features, with a row for each sample.
        y: The targets.
        sample_weight: The weight of each row, in the fits and in the scores.
        cv: The folds, as for `cross_validate`. With "loo", each candidate takes one fit.
        metric: One metric of `cross_validate`. A function is a loss, so its least value wins.
        preprocess: Such as `jaxreg.standardize`. It is learned anew inside each fold.
        offset: A GLM's offset for each row.
        key: Seeds a model that draws random numbers. Every fit gets the same one.
        refit: Whether to fit the winner to all rows.
        batch_size: How many tasks run at once. By default the device and its memory decide.
        progress: Called with the number of fits that are done, and their total.
        mesh: Devices that share out the fits. Each holds all rows.
    """
    name_of(metric)
    study = Study.of(
        model, X, y, sample_weight, cv=cv, preprocess=preprocess, offset=offset, key=key
    )
    if not is_eager():
        raise ValueError("grid_search returns a table and cannot be traced; cross_validate can.")
    candidates = _candidates(grid)
    names = [name for settings in candidates for name in settings]
    if any(name.startswith("kernel.") for name in names):
        model = study.with_kernel(model)
    models = [replace(model, settings) for settings in candidates]
    comparability.refuse_candidates(models, names, metric)
    held_out.check_selection(study, *models)
    comparability.refuse_equal_targets(study, metric)
    comparability.refuse_likelihoods(models, study, metric)
    scores, statuses = _evaluate(
        study, models, metric, batch_size=batch_size, progress=progress, mesh=mesh
    )

    worst = statuses.max(axis=1)
    worst[(worst < Status.BAD_INPUT) & ~np.isfinite(scores).all(axis=1)] = Status.NOT_FINITE
    _report(worst, study.whole.data.y.dtype)
    failed = worst >= Status.BAD_INPUT
    unfinished = worst >= Status.RUNNING
    scores[failed] = np.nan
    means = scores.mean(axis=1)
    best = int(np.lexsort((sign_of(metric) * means, unfinished, failed))[0])
    table = [
        {**settings, "score": float(row.mean()), "std": float(row.std())}
        | {"fold_scores": row.tolist(), "status": Status(status).name.lower()}
        for settings, row, status in zip(candidates, scores, worst, strict=True)
    ]
    return Search(
        settings=candidates[best],
        model=models[best],
        fitted=named(study.refit(models[best]), names_of(X)) if refit else None,
        score=float(means[best]),
        table=table,
    )
