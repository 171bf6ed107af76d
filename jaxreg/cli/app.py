"""The commands and their options."""

import contextlib
import functools
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

import jaxreg
from jaxreg import registry
from jaxreg.cli import terminal
from jaxreg.cli.cache import describe_store
from jaxreg.cli.compare import Metric, headline, render
from jaxreg.cli.describe import describe as describe_table
from jaxreg.cli.doctor import examine
from jaxreg.cli.outputs import (
    check_apart,
    check_checkpoint,
    check_output,
    check_stdout,
    stream_beside,
)
from jaxreg.cli.runtime import Device, running_on
from jaxreg.cli.settings import model_settings, read_options
from jaxreg.cli.show import draw
from jaxreg.cli.show import show as show_model
from jaxreg.io import atomic_write
from jaxreg.io.cells import require_columns
from jaxreg.registry.displays import listed_settings
from jaxreg.tables import TableModel, workflows

app = typer.Typer(
    help="Regression on tables, on a GPU where there is one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_INTERRUPTED = 130
_NAMES = ", ".join(registry.names())

Option = typer.Option
Data = Annotated[str, typer.Argument(help="A CSV, TSV, ARFF, Parquet or .npy file, or auto-mpg.")]
ModelFile = Annotated[Path, typer.Argument(help="A file that `jaxreg fit` wrote.")]
Target = Annotated[str | None, Option(help="The column to predict; by default the last.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds the folds and the random models.")]
OnDevice = Annotated[Device, Option(help="auto takes a GPU if there is one.")]
ByMetric = Annotated[Metric, Option(help="The held-out error to minimise.")]
Read = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="How to read the file, such as decimal=, or missing=-999."),
]
Drop = Annotated[list[str] | None, Option(help="A column to leave out.")]
Keep = Annotated[list[str] | None, Option(help="A column to use that looks like an identifier.")]
Weights = Annotated[str | None, Option(help="A column of weights: k counts as k copies of a row.")]
Groups = Annotated[str | None, Option(help="A column whose groups are held out together.")]
Time = Annotated[str | None, Option(help="A column by which held-out rows follow training rows.")]
Formula = Annotated[
    str | None, Option(help="The target and the terms, such as 'y ~ a * b + C(c) + bs(x, df=5)'.")
]
LogTarget = Annotated[bool, Option("--log-target", help="Fit the target's logarithm.")]


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command whose warnings and user errors are each one message on stderr."""

    @functools.wraps(function)
    def run(**arguments: object) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("default", jaxreg.JaxregWarning)
            warnings.showwarning = lambda message, *_, **__: terminal.tell(f"warning: {message}")
            try:
                function(**arguments)
            except BrokenPipeError:
                raise  # typer ends quietly
            except (ValueError, OSError, MemoryError, jaxreg.FitError) as error:
                cause = str(error)
                if isinstance(error, OSError) and error.filename:
                    cause = f"{error.filename}: {error.strerror}"
                terminal.tell(f"error: {cause}")
                raise typer.Exit(1) from None

    return app.command()(run)


def _save(trained: TableModel, output: Path, *facts: str) -> str:
    """Write a model file, and give the line that says so."""
    jaxreg.save(trained, output)
    facts += (f"size {int(trained.fitted.size):,}", *trained.notes)
    facts += (listed_settings(trained.settings),) if trained.settings else ()
    target = trained.encoder.layout.target
    return terminal.printable(f"Saved {output}: {trained.name} for {target}; {'; '.join(facts)}")


@command
def compare(
    data: Data,
    target: Target = None,
    models: Annotated[str, Option(help="Names, separated by commas.")] = _NAMES,
    folds: Annotated[int, Option(min=2)] = 5,
    metric: ByMetric = Metric.rmse,
    seed: Seed = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: OnDevice = Device.auto,
    read: Read = None,
    drop: Drop = None,
    keep: Keep = None,
    report: Annotated[Path | None, Option(help="An HTML page to write, with plots.")] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="A model file to write, of the best model.")
    ] = None,
    weights: Weights = None,
    groups: Groups = None,
    time: Time = None,
    log_target: LogTarget = False,
    formula: Formula = None,
    time_budget: Annotated[
        float | None, Option(min=0, help="Seconds after which the models left are skipped.")
    ] = None,
) -> None:
    """Cross-validate models on the same folds, and rank them."""
    check_stdout(data)
    for path in filter(None, (report, output)):
        check_output(path, data)
    if report and output:
        check_apart(report, output, "The report and the output")
    names = workflows.model_names(models)
    with running_on(device) as used:
        table = jaxreg.read_table(data, **read_options(read or ()))
        label = f"Comparing {len(names)} model{'s' * (len(names) > 1)} on {used}"
        try:
            with terminal.progress_bar(label) as progress:
                ranking = workflows.compare(
                    table,
                    target,
                    names,
                    formula=formula,
                    folds=folds,
                    metric=metric.value,
                    weights=weights,
                    groups=groups,
                    time=time,
                    log_target=log_target,
                    time_budget=time_budget,
                    drop=drop or (),
                    keep=keep or (),
                    seed=seed,
                    progress=progress,
                    on_result=lambda result: terminal.tell(headline(result, metric)),
                )
        except KeyboardInterrupt:
            terminal.tell(f"Interrupted after 0 of {len(names)} models.")
            raise typer.Exit(_INTERRUPTED) from None
        stream = stream_beside(output) if output else sys.stdout
        print(render(ranking, as_json), file=stream, flush=True)
        if report:
            ranking.report(report)
        if len(ranking.results) < len(names):
            raise typer.Exit(_INTERRUPTED)
        if ranking.results[0].rmse is None:
            raise ValueError("Every model failed.")
        if output:
            terminal.tell(_save(ranking.best, output, f"{ranking.setting.rows:,} rows"))


@command
def fit(
    data: Data,
    model: Annotated[str, Option(help=_NAMES)],
    output: Annotated[Path, Option("-o", "--output", help="The model file to write.")],
    target: Target = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Fix one of its settings.")
    ] = None,
    metric: ByMetric = Metric.rmse,
    seed: Seed = 0,
    device: OnDevice = Device.auto,
    read: Read = None,
    drop: Drop = None,
    keep: Keep = None,
    time_limit: Annotated[
        float | None, Option(min=0, help="Seconds after tuning at which the fit stops, unfinished.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(help="A file in which the fit saves its steps, and resumes them.")
    ] = None,
    folds: Annotated[
        int, Option(min=0, help="Folds for the intervals and importances; 0 for neither.")
    ] = 5,
    weights: Weights = None,
    groups: Groups = None,
    time: Time = None,
    log_target: LogTarget = False,
    formula: Formula = None,
) -> None:
    """Tune what is not set, fit all rows, calibrate intervals, and save the model."""
    registry.recipe_named(model)
    check_stdout(data)
    check_output(output, data)
    if checkpoint:
        check_checkpoint(checkpoint, output, data)
    given = model_settings(settings or ())
    with running_on(device) as used:
        table = jaxreg.read_table(data, **read_options(read or ()))
        with (
            terminal.progress_bar(f"Fitting {model} on {used}") as progress,
            jaxreg.monitor(terminal.step_reporter()),
        ):
            trained = workflows.fit(
                table,
                target,
                model,
                formula=formula,
                settings=given,
                folds=folds,
                metric=metric.value,
                weights=weights,
                groups=groups,
                time=time,
                log_target=log_target,
                drop=drop or (),
                keep=keep or (),
                seed=seed,
                time_limit=time_limit,
                checkpoint=checkpoint,
                progress=progress,
            )
        rows = len(table) - trained.encoder.layout.n_without_target
        saved = _save(trained, output, f"{rows:,} rows")
    print(saved, file=stream_beside(output))


def _table_model(path: Path) -> TableModel:
    trained = jaxreg.load(path, types=registry.classes())
    if not isinstance(trained, TableModel):
        raise ValueError(f"{path} holds a model of arrays, with no column names to match.")
    return trained


@command
def predict(
    model: ModelFile,
    data: Data,
    output: Annotated[Path | None, Option("-o", "--output", help="By default, stdout.")] = None,
    device: OnDevice = Device.auto,
    read: Read = None,
    level: Annotated[
        float | None, Option(help="Add the bounds of intervals that hold this share, such as 0.9.")
    ] = None,
) -> None:
    """Write a CSV row for each row: prediction, any bounds, and std where the model has one."""
    check_stdout(data, model)
    if output:
        check_output(output, data, model)
    with running_on(device) as used:
        parts = _table_model(model).predict_parts(data, level, **read_options(read or ()))
        rows = 0
        with atomic_write(output, "w") if output else contextlib.nullcontext(sys.stdout) as file:
            for i, part in enumerate(parts):
                part.to_csv(file, header=i == 0, index=False, lineterminator="\n")
                rows += len(part)
    terminal.tell(f"Predicted {rows:,} rows on {used}")


@command
def describe(
    data: Data, target: Target = None, device: OnDevice = Device.auto, read: Read = None
) -> None:
    """List the columns with their types, missing cells and correlations."""
    check_stdout(data)
    table = jaxreg.read_table(data, **read_options(read or ()))
    target = table.columns[-1] if target is None else target
    require_columns([target], list(table.columns))
    with running_on(device):
        print(describe_table(table, target))


@command
def show(
    model: ModelFile,
    everything: Annotated[bool, Option("--all", help="List every vector, rule and input.")] = False,
    device: OnDevice = Device.auto,
    exact: Annotated[
        bool, Option("--exact", help="Give an equation ten digits, in the table's order.")
    ] = False,
    plot: Annotated[
        Path | None, Option(help="A .png, .svg or .pdf file to draw the inputs' effects in.")
    ] = None,
) -> None:
    """Print a model's equation, tree or vectors, and which inputs matter."""
    check_stdout(model)
    if plot:
        check_output(plot, model)
        draw(_table_model(model), plot)
    with running_on(device):
        print(show_model(jaxreg.load(model, types=registry.classes()), everything, exact))


@command
def cache(clear: Annotated[bool, Option("--clear", help="Remove them all.")] = False) -> None:
    """Show where compiled programs are stored, and how much room they take."""
    print(describe_store(clear))


@command
def doctor(
    device: OnDevice = Device.auto,
    seconds: Annotated[float, Option(min=0, help="No check starts after so many seconds.")] = 60,
) -> None:
    """Show the device and the versions, and check the models in float32 against float64."""
    with running_on(device):
        examine(seconds)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit.

    Args:
        arguments: The words after `jaxreg`; by default, those of this process.
    """
    gc.set_threshold(50_000, 50, 100)  # tracing makes many objects and few cycles
    try:
        app(arguments, prog_name="jaxreg")
    except SystemExit as end:
        if end.code == _INTERRUPTED and arguments is None:
            # All is written. A normal exit would wait for the compiler, which cannot be stopped.
            sys.stdout.flush()
            os._exit(_INTERRUPTED)
        raise
