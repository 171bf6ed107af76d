"""What `jaxreg compare` prints."""

import enum
import json

from jaxreg.cli import terminal
from jaxreg.registry.displays import number
from jaxreg.tables import Ranking, Result


class Metric(enum.StrEnum):
    """The error by which models are tuned and ranked."""

    rmse = "rmse"
    mae = "mae"


def headline(result: Result, metric: Metric) -> str:
    """A line to show while the other models are still running."""
    error = getattr(result, metric)
    outcome = result.status if error is None else f"{metric.upper()} {number(error)}"
    return f"{result.name}: {outcome} after {result.seconds:.0f} s"


def _json_object(result: Result) -> dict[str, object]:
    left_out = ["predictions"]
    if result.rmse is None:
        left_out += ["fold_rmse", "fold_mae", "fold_settings"]
    return {name: value for name, value in vars(result).items() if name not in left_out}


def render(ranking: Ranking, as_json: bool) -> str:
    """The ranking as a table with a title and notes, or as one JSON object."""
    if as_json:
        models = list(map(_json_object, ranking.results))
        results = {"models": models, "baseline": _json_object(ranking.baseline)}
        whole = vars(ranking.setting) | results
        return json.dumps(whole, indent=2, default=lambda array: array.tolist())
    table = terminal.table(*ranking.cells(), left=(0, 7, 8))
    remarks = "\n".join(map(terminal.printable, ranking.notes))
    return "\n\n".join(filter(None, (terminal.printable(ranking.setting.title), table, remarks)))
