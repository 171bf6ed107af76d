"""The report of a comparison: one page that needs no other file, and runs no script."""

import base64
import io
import platform
import warnings
from html import escape
from importlib.metadata import version

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxreg import __version__, plot
from jaxreg.core.errors import DataWarning
from jaxreg.io.layout import Layout, numeric_values, target_values
from jaxreg.registry.displays import setting_text
from jaxreg.tables import markup
from jaxreg.tables.assessment import Assessment
from jaxreg.tables.comparison import Result
from jaxreg.tables.held_out import Error
from jaxreg.tables.markup import tag
from jaxreg.tables.ranking import Ranking

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd;
         text-align: left; vertical-align: top }
.ranking :is(th, td):not(:first-child, :nth-last-child(-n + 2)),
.numbers :is(th, td):not(:first-child) { text-align: right }
:is(.ranking, .numbers) :is(th, td) { white-space: nowrap }
img { max-width: 100% }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_CORRELATED = 20
_BASELINE = "mean: always predicts the mean target of the training rows."


def _picture(figure: Figure, description: str) -> str:
    data = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(data, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(data.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def _fold_spread(scored: list[Result], metric: Error) -> str:
    figure = Figure((8, 1 + 0.28 * len(scored)), layout="constrained")
    ax = figure.subplots()
    errors = [getattr(result, f"fold_{metric}") for result in scored]
    means = [np.mean(folds) for folds in errors]
    for place, folds in enumerate(errors):
        ax.plot(folds, [place] * len(folds), "o", c="C0", alpha=0.5)
        ax.plot(means[place], place, "|", color="black", markersize=14)
    ax.set_yticks(range(len(scored)), [result.name for result in scored])
    wide = means[-1] > 20 * means[0] > 0
    ax.set(
        xlabel=f"{metric.upper()} of each fold, and their average",
        xscale="log" if wide else "linear",
    )
    ax.set_ylim(len(scored) - 0.5, -0.5)
    ax.grid(axis="y", color="0.9")
    return _picture(figure, f"The {metric.upper()} of each model in each fold")


def _errors(y: np.ndarray, best: Result, target: str) -> str:
    figure = Figure((9, 4), layout="constrained")
    first, second = figure.subplots(1, 2)
    predictions = np.asarray(best.predictions)
    tested = ~np.isnan(predictions)  # folds in time order never test the earliest rows
    plot.predicted_against_true(y[tested], predictions[tested], name=target, ax=first)
    plot.residuals(y[tested], predictions[tested], name=target, ax=second)
    return _picture(figure, "Held-out predictions against the target, and their residuals")


def _correlations(table: pd.DataFrame, layout: Layout) -> list[str]:
    names = [c.name for c in layout.columns if c.kind != "categorical"][: _MOST_CORRELATED - 1]
    names.append(layout.target)
    values = np.column_stack([numeric_values(table[name]) for name in names])
    values = values[~np.isnan(values).any(axis=1)]
    if len(names) < 2 or len(values) < 3:
        return []
    figure = Figure((7, 5.5), layout="constrained")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # a constant column is left blank
        plot.correlation_map(values, names, ax=figure.subplots())
    about = f"The target and {len(names) - 1} numeric inputs, in {len(values):,} complete rows."
    return [tag("h2", "Correlations"), tag("p", about), _picture(figure, about)]


def _choices(result: Result) -> list[list[str]]:
    folds = result.fold_settings
    return [
        [result.name, name, ", ".join(setting_text(fold.get(name, "-")) for fold in folds)]
        for name in dict.fromkeys(name for fold in folds for name in fold)
    ]


def _explanation(assessment: Assessment, name: str) -> list[str]:
    parts = [tag("h2", f"Which inputs matter to {name}")]
    if (found := assessment.explanation) is None:
        return parts + [tag("p", note) for note in assessment.notes]
    error = found.metric.upper()
    about = (
        f"Each bar is the rise in the held-out {error} when that input is shuffled, with its "
        "standard deviation over folds and shuffles. Inputs that carry the same information share "
        "the credit. Each panel below is the mean prediction with one input set to a value and the "
        "rest left as they are: it describes the model, and need not be a cause."
    )
    picture = _picture(found.figure(), "The inputs' importances and partial dependences")
    table = markup.table(*found.cells(), "numbers")
    listing = f"<details>{tag('summary', 'Every input, in numbers')}{table}</details>"
    return [*parts, tag("p", about), picture, listing]


def page(ranking: Ranking) -> str:
    """The ranking, the folds' spread, the winner's errors and inputs, settings and versions."""
    with ranking.comparison.on_device():
        return _page(ranking)


def _page(ranking: Ranking) -> str:
    setting, table, layout = ranking.setting, ranking.comparison.table, ranking.comparison.layout
    scored = [result for result in ranking.results if result.rmse is not None]
    title = f"Models of {layout.target}"
    parts = [tag("h1", title), tag("p", setting.title), tag("h2", "Ranking")]
    parts.append(markup.table(*ranking.cells(), "ranking"))
    parts += [tag("p", note) for note in (_BASELINE, *ranking.notes)]
    if scored:
        best = scored[0]
        with_mean = [result for result in ranking.rows if result.rmse is not None]
        parts += [tag("h2", "Spread over the folds"), _fold_spread(with_mean, setting.metric)]
        parts.append(tag("h2", f"Held-out predictions of {best.name}"))
        parts.append(_errors(target_values(table[layout.target]), best, layout.target))
        parts += _explanation(ranking.comparison._assessment(best.name), best.name)
    parts += _correlations(table, layout)
    if tuned := [row for result in scored for row in _choices(result)]:
        parts.append(tag("h2", "Chosen hyperparameters"))
        parts.append(tag("p", "Each fold tunes its own, in the units that the model sees."))
        parts.append(markup.table(["model", "setting", "value in each fold"], tuned))
    facts = {"device": setting.device, "seed": setting.seed, "jaxreg": __version__}
    facts |= {name: version(name) for name in ("jax", "equinox", "optax", "numpy", "pandas")}
    facts["Python"] = platform.python_version()
    parts += [tag("h2", "Setting"), markup.table(list(facts), [list(facts.values())])]
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    )
    return "\n".join([head, tag("title", title), f"<style>{_STYLE}</style>", *parts, "</html>\n"])
