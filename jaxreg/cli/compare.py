"""What `jaxreg compare` prints."""

import dataclasses
import enum
import json
from collections.abc import Sequence

from jaxreg.cli import terminal
from jaxreg.registry.displays import number
from jaxreg.tables import Result


class Metric(enum.StrEnum):
    """The error by which models are tuned and ranked."""

    rmse = "rmse"
    mae = "mae"

    @property
    def other(self) -> "Metric":
        return Metric.mae if self is Metric.rmse else Metric.rmse


def header(metric: Metric) -> list[str]:
    """The titles of the ranking's columns. The error that ranks comes first."""
    return [
        "model",
        metric.upper(),
        "± sd",
        metric.other.upper(),
        "R²",
        "size",
        "seconds",
        "status",
    ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """What was compared, and where. The fields are the first keys of the JSON."""

    target: str
    rows: int
    inputs: int
    folds: int
    seed: int
    device: str
    metric: Metric

    @property
    def title(self) -> str:
        counts = f"{self.rows:,} rows, {self.inputs} inputs, {self.folds} folds"
        return f"{self.target}: {counts}, on {self.device}"


def headline(result: Result, metric: Metric) -> str:
    """A line to show while the other models are still running."""
    error = getattr(result, metric)
    outcome = "failed" if error is None else f"{metric.upper()} {number(error)}"
    return f"{result.name}: {outcome} after {result.seconds:.0f} s"


def cells(result: Result, metric: Metric) -> list[str]:
    """A model's row under the `header`."""
    return [
        result.name,
        number(getattr(result, metric)),
        number(getattr(result, f"{metric}_std"), 2),
        number(getattr(result, metric.other)),
        "" if result.r2 is None else f"{result.r2:.3f}",
        number(result.size),
        f"{result.seconds:.1f}",
        result.status,
    ]


def notes(results: Sequence[Result]) -> list[str]:
    """A line for each model that has notes."""
    return [f"{result.name}: {'; '.join(result.notes)}" for result in results if result.notes]


def _json_object(result: Result) -> dict[str, object]:
    left_out = ["predictions"]
    if result.status == "failed":
        left_out += ["fold_rmse", "fold_mae", "fold_settings"]
    return {name: value for name, value in vars(result).items() if name not in left_out}


def render(ranked: Sequence[Result], setting: Setting, as_json: bool) -> str:
    """The ranking as a table with a title and notes, or as one JSON object."""
    if as_json:
        whole = vars(setting) | {"models": list(map(_json_object, ranked))}
        return json.dumps(whole, indent=2, default=lambda array: array.tolist())
    rows = [cells(result, setting.metric) for result in ranked]
    table = terminal.table(header(setting.metric), rows, left=(0, 7))
    remarks = "\n".join(map(terminal.printable, notes(ranked)))
    return "\n\n".join(filter(None, (terminal.printable(setting.title), table, remarks)))
