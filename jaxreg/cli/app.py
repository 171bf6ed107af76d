"""The commands and their options."""

import contextlib
import functools
import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

import jaxreg
from jaxreg import registry
from jaxreg.cli import compare as ranking
from jaxreg.cli import terminal
from jaxreg.cli.cache import describe_store
from jaxreg.cli.describe import describe as describe_table
from jaxreg.cli.doctor import examine
from jaxreg.cli.outputs import check_checkpoint, check_output, check_stdout, stream_beside
from jaxreg.cli.runtime import Device, running_on
from jaxreg.cli.settings import model_settings, read_options
from jaxreg.cli.show import show as show_model
from jaxreg.io import Layout, atomic_write
from jaxreg.io.cells import require_columns
from jaxreg.registry.displays import listed_settings
from jaxreg.tables import Comparison, Result, TableModel, Trainer
from jaxreg.tables.comparison import ranked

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
ByMetric = Annotated[ranking.Metric, Option(help="The held-out error to minimise.")]
Read = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="How to read the file, such as decimal=, or missing=-999."),
]
Drop = Annotated[list[str] | None, Option(help="A column to leave out.")]
Keep = Annotated[list[str] | None, Option(help="A column to use that looks like an identifier.")]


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


def _training_rows(
    data: str, target: str | None, *, read: Read, drop: Drop, keep: Keep
) -> tuple[pd.DataFrame, Layout]:
    """The rows that have a target, and the columns to use."""
    table = jaxreg.read_table(data, **read_options(read or ()))
    layout = Layout.infer(table, target, keep=keep or (), drop=drop or ())
    return layout.labelled(table), layout


@contextlib.contextmanager
def _watched(time_limit: float | None, checkpoint: Path | None) -> Iterator[None]:
    saving = jaxreg.checkpoint(checkpoint) if checkpoint else contextlib.nullcontext()
    with saving, jaxreg.monitor(terminal.step_reporter(), time_limit):
        yield


@command
def compare(
    data: Data,
    target: Target = None,
    models: Annotated[str, Option(help="Names, separated by commas.")] = _NAMES,
    folds: Annotated[int, Option(min=2)] = 5,
    metric: ByMetric = ranking.Metric.rmse,
    seed: Seed = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: OnDevice = Device.auto,
    read: Read = None,
    drop: Drop = None,
    keep: Keep = None,
    report: Annotated[Path | None, Option(help="An HTML page to write, with plots.")] = None,
) -> None:
    """Cross-validate models on the same folds, and rank them."""
    check_stdout(data)
    if report:
        check_output(report, data)
    names = list(dict.fromkeys(name.strip() for name in models.strip(", ").split(",")))
    for name in names:
        registry.recipe_named(name)
    results: list[Result] = []
    with running_on(device) as used:
        rows, layout = _training_rows(data, target, read=read, drop=drop, keep=keep)
        comparison = Comparison(
            rows,
            layout,
            cv=jaxreg.KFold(folds, seed=seed),
            seed=seed,
            metric=metric.value,
            on_device=functools.partial(running_on, device),
        )
        label = f"Comparing {len(names)} model{'s' * (len(names) > 1)} on {used}"
        with contextlib.suppress(KeyboardInterrupt), terminal.progress_bar(label) as progress:
            for result in comparison.results(names, progress):
                results.append(result)
                terminal.tell(ranking.headline(result, metric))
    results = ranked(results, names, metric.value)
    setting = ranking.Setting(
        target=layout.target,
        rows=len(rows),
        inputs=len(layout.columns),
        folds=folds,
        seed=seed,
        device=used,
        metric=metric,
    )
    print(ranking.render(results, setting, as_json), flush=True)
    if report:
        from jaxreg.cli.report import page  # matplotlib is slow to import

        with running_on(device), atomic_write(report, "w") as file:
            file.write(page(results, setting, rows, layout))
    if len(results) < len(names):
        terminal.tell(f"Interrupted after {len(results)} of {len(names)} models.")
        raise typer.Exit(_INTERRUPTED)
    if all(result.status == "failed" for result in results):
        raise ValueError("Every model failed.")


@command
def fit(
    data: Data,
    model: Annotated[str, Option(help=_NAMES)],
    output: Annotated[Path, Option("-o", "--output", help="The model file to write.")],
    target: Target = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Fix one of its settings.")
    ] = None,
    metric: ByMetric = ranking.Metric.rmse,
    seed: Seed = 0,
    device: OnDevice = Device.auto,
    read: Read = None,
    drop: Drop = None,
    keep: Keep = None,
    time_limit: Annotated[
        float | None, Option(min=0, help="Seconds after which the last fit stops, unfinished.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(help="A file in which the last fit saves its steps, and resumes them.")
    ] = None,
) -> None:
    """Tune what is not set, fit all rows, and save the model."""
    registry.recipe_named(model)
    check_stdout(data)
    check_output(output, data)
    if checkpoint:
        check_checkpoint(checkpoint, output, data)
    given = model_settings(settings or ())
    with running_on(device) as used:
        rows, layout = _training_rows(data, target, read=read, drop=drop, keep=keep)
        with terminal.progress_bar(f"Fitting {model} on {used}") as progress:
            trainer = Trainer(
                model, layout, seed=seed, given=given, progress=progress, metric=metric.value
            )
            trained = trainer.train(rows, around_fit=_watched(time_limit, checkpoint))
        jaxreg.save(trained, output)
        facts = [f"{len(rows):,} rows", f"size {int(trained.fitted.size):,}", *trainer.notes]
    facts += [listed_settings(trained.settings)] if trained.settings else []
    saved = f"Saved {output}: {model} for {layout.target}; {'; '.join(facts)}"
    print(terminal.printable(saved), file=stream_beside(output))


@command
def predict(
    model: ModelFile,
    data: Data,
    output: Annotated[Path | None, Option("-o", "--output", help="By default, stdout.")] = None,
    device: OnDevice = Device.auto,
    read: Read = None,
) -> None:
    """Write a CSV row for each row: prediction, and std where the model has one."""
    check_stdout(data, model)
    if output:
        check_output(output, data, model)
    with running_on(device) as used:
        trained = jaxreg.load(model, types=registry.classes())
        if not isinstance(trained, TableModel):
            raise ValueError(f"{model} holds a model of arrays, with no column names to match.")
        rows = 0
        with atomic_write(output, "w") if output else contextlib.nullcontext(sys.stdout) as file:
            for i, part in enumerate(trained.predict_parts(data, **read_options(read or ()))):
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
    everything: Annotated[bool, Option("--all", help="List every vector.")] = False,
    device: OnDevice = Device.auto,
) -> None:
    """Print a model's equation, tree or vectors."""
    check_stdout(model)
    with running_on(device):
        print(show_model(jaxreg.load(model, types=registry.classes()), everything))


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
