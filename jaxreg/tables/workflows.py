"""`compare` and `fit`: from a table to a ranking or a model, for Python and the command line."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxreg import registry
from jaxreg.core.errors import ConvergenceWarning, warn
from jaxreg.io.cells import require_columns
from jaxreg.io.columns import label
from jaxreg.io.formula import FormulaEncoder, FormulaLayout
from jaxreg.io.layout import Layout
from jaxreg.io.table import Source, as_names, read_table
from jaxreg.runtime import device as devices
from jaxreg.runtime.checkpoint import checkpoint as saving_steps
from jaxreg.selection.batching import Progress
from jaxreg.tables.comparison import Comparison, Result
from jaxreg.tables.held_out import Error
from jaxreg.tables.ranking import Ranking, Setting
from jaxreg.tables.roles import Roles, read_roles
from jaxreg.tables.table_model import TableModel
from jaxreg.tables.targets import TargetScale
from jaxreg.tables.training import Trainer


class _Task(NamedTuple):
    """The rows to learn from, and what each column is for."""

    rows: pd.DataFrame
    layout: Layout
    roles: Roles
    scale: TargetScale


def _task(
    source: Source,
    target: str | None,
    *,
    formula: str | None,
    weights: str | None,
    groups: str | None,
    time: str | None,
    log_target: bool,
    drop: Sequence[str],
    keep: Sequence[str],
) -> _Task:
    table = read_table(source)
    given = {"weights": weights, "groups": groups, "time": time}
    for role, name in {"target": target, **given}.items():
        if name is not None and not np.isscalar(name):
            raise ValueError(f"{role} must name a column; got a {type(name).__name__}.")
    names = {role: None if name is None else label(name) for role, name in given.items()}
    require_columns([name for name in names.values() if name is not None], list(table.columns))
    no_inputs = [name for name in (names["weights"], names["groups"]) if name is not None]
    layout = _layout(table, target, formula, keep=keep, drop=[*as_names(drop), *no_inputs])
    for role, name in names.items():
        if name == layout.target:
            raise ValueError(f"Column {name!r} cannot be both the target and the {role}.")
    rows = layout.read(table, target=True)
    labelled = layout.is_labelled(rows)
    rows, roles = rows[labelled], read_roles(table[labelled], **names)
    if roles.weights is not None:
        rows, roles = rows[roles.weights > 0], roles.take(roles.weights > 0)
    return _Task(rows, layout, roles, _scale(rows[layout.target], layout, log_target))


def _layout(
    table: pd.DataFrame,
    target: str | None,
    formula: str | None,
    *,
    keep: Sequence[str],
    drop: Sequence[str],
) -> Layout:
    if formula is None:
        if isinstance(target, str) and "~" in target and target not in table.columns:
            raise ValueError(f"The target {target!r} is not a column. Give it as the formula.")
        return Layout.infer(table, target, keep=keep, drop=drop)
    layout = FormulaLayout.of(table, formula, keep=keep, drop=drop)
    if target is not None and label(target) != layout.target:
        raise ValueError(
            f"The target is {target!r}, but the formula's is {layout.target!r}. Give only one."
        )
    return layout


def _scale(target: pd.Series, layout: Layout, log_target: bool) -> TargetScale:
    if not isinstance(layout, FormulaLayout) or layout.target_kind == "plain":
        return TargetScale.logarithm_for(target) if log_target else TargetScale()
    if TargetScale.logarithm_for(target).kind == "log1p" and layout.target_kind == "log":
        raise ValueError(f"{layout.target!r} holds 0, which has no logarithm. Use log1p for log.")
    return TargetScale(layout.target_kind)


def model_names(models: str | Sequence[str] | None) -> list[str]:
    """The registered names that `models` lists, each once. None means all."""
    if models is None:
        return registry.names()
    listed = models.strip(", ").split(",") if isinstance(models, str) else models
    if not np.iterable(listed) or not all(isinstance(name, str) for name in listed):
        raise ValueError(
            'Models are given by name, such as "ridge". To fit a model object to a table, use '
            "jaxreg.tables.TableModel.fit(model, table)."
        )
    if not (names := list(dict.fromkeys(name.strip() for name in listed))):
        raise ValueError(f"No model is named. The models are {', '.join(registry.names())}.")
    for name in names:
        registry.recipe_named(name)
    return names


def device_name(device: devices.Device) -> str:
    """A device as the output names it."""
    return "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"


@contextlib.contextmanager
def _in_float64_on(device: devices.Device) -> Iterator[None]:
    with jax.enable_x64(True), jax.default_device(device):
        yield


def compare(
    table: Source,
    target: str | None = None,
    models: str | Sequence[str] | None = None,
    *,
    formula: str | None = None,
    folds: int = 5,
    metric: Error = "rmse",
    weights: str | None = None,
    groups: str | None = None,
    time: str | None = None,
    log_target: bool = False,
    time_budget: float | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    seed: int = 0,
    progress: Progress | None = None,
    on_result: Callable[[Result], None] | None = None,
) -> Ranking:
    """Cross-validate models on the same folds, and rank them beside predicting the mean.

    Each fold learns its own encoding and tuning. Ctrl-C keeps the models that have ended.

    Args:
        table: A data frame, or anything else that `read_table` takes.
        target: The column to predict; by default the last.
        models: Registered names, such as `["ridge", "svr"]` or `"ridge,svr"`; by default all.
        formula: Such as "y ~ a * b + C(c) + bs(x, df=5)". It names the target, and every model
            sees its terms. Each fold learns its own knots and levels.
        folds: The number of folds.
        metric: The error by which the models are tuned and ranked: "rmse" or "mae".
        weights: A column of weights for the fits and the scores. k counts as k copies of a row.
        groups: A column whose rows of one value are held out together. It is not an input.
        time: A column of dates or numbers. Each fold then tests on rows that are later than all
            that it trains on. It stays an input unless it is dropped.
        log_target: Whether the models fit log(y), or log(1 + y) if the target has zeros.
            Predictions and errors are still in the target's units.
        time_budget: After so many seconds, the models that have not ended are skipped. They start
            in the order of `models`, and the first always runs to its end.
        drop: Columns to leave out.
        keep: Columns to use although they look like identifiers.
        seed: Seeds the folds and the random models.
        progress: Called with the number of folds that are done, and their total.
        on_result: Called with each model's `Result` as soon as it ends.

    Examples:
        >>> import jaxreg
        >>> ranking = jaxreg.compare("auto-mpg", models=["ridge"])
        >>> list(ranking.to_frame().index)
        ['ridge', 'mean']
    """
    names = model_names(models)
    columns = {"weights": weights, "groups": groups, "time": time}
    task = _task(
        table, target, formula=formula, **columns, log_target=log_target, drop=drop, keep=keep
    )
    if formula is not None:  # a term that cannot be computed is one error, not one for each model
        FormulaEncoder.fit(task.rows, task.layout)
    device = devices.current()
    comparison = Comparison(
        task.rows,
        task.layout,
        task.roles.splitter(folds, seed),
        seed=seed,
        metric=metric,
        on_device=functools.partial(_in_float64_on, device),
        roles=task.roles,
        scale=task.scale,
    )
    results: list[Result] = []
    try:
        for result in comparison.results(names, progress, time_budget):
            results.append(result)
            if on_result:
                on_result(result)
    except KeyboardInterrupt:
        if not results:
            raise
        warn(f"Interrupted after {len(results)} of {len(names)} models.", ConvergenceWarning)
    setting = Setting(
        target=task.layout.target,
        rows=len(task.rows),
        inputs=len(task.layout.columns),
        folds=folds,
        seed=seed,
        device=device_name(device),
        metric=metric,
        **columns,
        target_scale=task.scale.kind,
        formula=formula,
    )
    return Ranking(comparison, sorted(results, key=lambda r: names.index(r.name)), setting)


def fit(
    table: Source,
    target: str | None = None,
    model: str = "ridge",
    *,
    formula: str | None = None,
    settings: Mapping[str, object] | None = None,
    folds: int = 5,
    metric: Error = "rmse",
    weights: str | None = None,
    groups: str | None = None,
    time: str | None = None,
    log_target: bool = False,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    seed: int = 0,
    time_limit: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> TableModel:
    """Tune one model, fit it to all rows, and learn its intervals and importances on folds.

    Args:
        table: A data frame, or anything else that `read_table` takes.
        target: The column to predict; by default the last.
        model: A registered name, such as "svr".
        formula: Such as "y ~ a * b + C(c) + bs(x, df=5)". It names the target and the terms.
        settings: Settings to fix, such as `{"C": 10}`. The rest are tuned.
        folds: The number of folds for the intervals and the importances, or 0 for neither.
        metric: The held-out error that tuning minimises, and that the importances measure.
        weights: A column of weights, as for `compare`.
        groups: A column of groups to hold out together, as for `compare`. The standard errors of
            "linear" and "glm" are clustered by them, unless `cov_type` is set.
        time: A column by which held-out rows come after the training rows, as for `compare`.
        log_target: Whether the model fits the target's logarithm, as for `compare`.
        drop: Columns to leave out.
        keep: Columns to use although they look like identifiers.
        seed: Seeds the folds and a random model.
        time_limit: So many seconds after tuning, a running solver stops. If that is before the
            folds are fitted, the model has no intervals or importances.
        checkpoint: A file in which the fit to all rows saves its steps, and resumes them.
        progress: Called with the number of tuning fits that are done, and their total.

    Examples:
        >>> import jaxreg
        >>> model = jaxreg.fit("auto-mpg", model="ridge")
        >>> list(model.predict_table("auto-mpg", level=0.9))
        ['prediction', 'lower', 'upper']
    """
    (name,) = model_names([model])
    if not isinstance(folds, Integral) or folds == 1 or folds < 0:
        raise ValueError(f"folds must be 0, for no intervals, or at least 2; got {folds!r}.")
    columns = {"weights": weights, "groups": groups, "time": time}
    task = _task(
        table, target, formula=formula, **columns, log_target=log_target, drop=drop, keep=keep
    )
    trainer = Trainer(
        name,
        task.layout,
        seed=seed,
        given=settings or {},
        progress=progress,
        metric=metric,
        scale=task.scale,
    )
    return trainer.train(
        task.rows,
        saving_steps(checkpoint) if checkpoint else None,
        roles=task.roles,
        folds=folds,
        time_limit=time_limit,
    )
