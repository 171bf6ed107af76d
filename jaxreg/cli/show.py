"""`jaxreg show`: a saved model in the table's own names and units."""

import sys
from pathlib import Path

import equinox as eqx
import numpy as np

from jaxreg.cli import terminal
from jaxreg.core.text import printable, printable_lines
from jaxreg.registry.displays import Listing, number
from jaxreg.runtime.atomic import atomic_write
from jaxreg.tables import Dependence, Explanation, TableModel
from jaxreg.tables.display import calibration_note, display, heading, shortened

_MOST_ROWS = 20
_MOST_LINES = 300
_BLOCKS = "▁▂▃▄▅▆▇█"
_PLAIN_BLOCKS = "12345678"


def _listing_text(listing: Listing, everything: bool) -> str:
    shown = listing.rows if everything else listing.rows[:_MOST_ROWS]
    cells = [[number(value, 6) for value in row] for row in shown]
    text = f"{listing.text}\n\n{terminal.table(listing.header, cells, left=())}"
    hidden = len(listing.rows) - len(shown)
    return f"{text}\n... and {hidden:,} more, which --all lists" if hidden else text


def _importances(explanation: Explanation, everything: bool) -> str:
    count = len(explanation.columns) if everything else _MOST_ROWS
    header, rows = explanation.cells()
    text = f"Held-out error when an input is shuffled:\n{terminal.table(header, rows[:count])}"
    hidden = len(rows) - count
    return f"{text}\n... and {hidden:,} more, which --all lists" if hidden > 0 else text


def _dependence_row(dependence: Dependence, heights: str) -> list[str]:
    """A number or a date runs from its least value, and levels from that of least prediction."""
    curve = dependence.to_series()
    kind = dependence.column.kind
    order = np.argsort(dependence.predictions if kind == "categorical" else dependence.grid)
    ends = curve.index[order[[0, -1]]]
    spell = {"categorical": str, "datetime": lambda day: str(day.date()), "numeric": number}[kind]
    first, last = map(spell, ends)
    span = f"{number(curve.min(), 3)} to {number(curve.max(), 3)}"
    return [dependence.column.name, first, "".join(heights[i] for i in order), last, span]


def _dependences(explanation: Explanation) -> str:
    """A line for each leading input, with a small plot. All the plots share one scale."""
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    blocks = _BLOCKS if is_unicode else _PLAIN_BLOCKS
    everything = np.concatenate([d.predictions for d in explanation.dependences])
    edges = np.linspace(everything.min(), everything.max(), len(blocks) + 1)[1:-1]
    rows = [
        _dependence_row(d, "".join(blocks[i] for i in np.searchsorted(edges, d.predictions)))
        for d in explanation.dependences
    ]
    table = terminal.table(["input", "from", "", "to", "prediction"], rows, left=(0, 2, 3, 4))
    return f"Mean prediction as one input varies:\n{table}"


def _held_out_parts(model: TableModel, everything: bool) -> list[str]:
    parts = []
    if explanation := model.explanation:
        parts.append(_importances(explanation, everything))
        parts += [_dependences(explanation)] if explanation.dependences else []
    return [*parts, calibration_note(model)]


def draw(model: TableModel, path: Path) -> None:
    """Write the picture of a model's importances and partial dependences."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg", "pdf"):
        raise ValueError(f"--plot writes a .png, .svg or .pdf file; got {path}.")
    if model.explanation is None:
        raise ValueError("This model has no calibration, and so no importances. Fit it again.")
    with atomic_write(path) as file:
        model.explanation.figure().savefig(file, format=kind)


def show(model: object, everything: bool, exact: bool = False) -> str:
    """The text for what a model file holds.

    Without `everything`, a long listing is cut short. Without `exact`, an equation is rounded.
    """
    if not isinstance(model, TableModel):
        return printable_lines(eqx.tree_pformat(model))
    head = "\n".join(map(printable, heading(model)))
    body = display(model, exact)
    if isinstance(body, Listing):
        body = _listing_text(body, everything)
    elif not (everything or exact):
        lines, hidden = shortened(body, _MOST_LINES)
        if hidden:
            body = "\n".join([*lines, f"... and {hidden:,} more lines, which --all lists"])
    return "\n\n".join([head, printable_lines(body), *_held_out_parts(model, everything)])
