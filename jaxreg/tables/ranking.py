"""What `compare` returns: the models in order, as a table, a data frame or a report."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal

import pandas as pd

from jaxreg.core.errors import FitError
from jaxreg.core.text import printable
from jaxreg.registry.displays import number
from jaxreg.runtime.atomic import File, atomic_write, check_writable
from jaxreg.tables import markup
from jaxreg.tables.comparison import Comparison, Result, ranked
from jaxreg.tables.held_out import Error
from jaxreg.tables.table_model import TableModel
from jaxreg.tables.targets import TargetScale
from jaxreg.tables.ties import is_tied

_FRAME_COLUMNS = (
    "rmse", "rmse_std", "mae", "mae_std", "r2", "size", "seconds", "status", "versus_best"
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """What was compared, and where.

    Attributes:
        target: The target's name.
        rows: The number of rows that have a target and a positive weight.
        inputs: The number of input columns.
        folds: The number of folds.
        seed: The seed of the folds and the models.
        device: The device's name.
        metric: The error that ranks.
        weights: The column of weights, if any.
        groups: The column whose groups were held out together, if any.
        time: The column that ordered the folds, if any.
        target_scale: The kind of `TargetScale` on which the models were fitted.
        formula: The formula whose terms the models saw, if any.
    """

    target: str
    rows: int
    inputs: int
    folds: int
    seed: int
    device: str
    metric: Error
    weights: str | None = None
    groups: str | None = None
    time: str | None = None
    target_scale: Literal["plain", "log", "log1p"] = "plain"
    formula: str | None = None

    @property
    def title(self) -> str:
        """The setting on one line."""
        folds = f"{self.folds} folds"
        folds += "" if self.groups is None else f" grouped by {self.groups}"
        folds += "" if self.time is None else f" in order of {self.time}"
        facts = [f"{self.rows:,} rows", f"{self.inputs} input{'s' * (self.inputs > 1)}", folds]
        if self.weights is not None:
            facts.append(f"weighted by {self.weights}")
        if self.target_scale != "plain":
            facts.append(f"fitted as {TargetScale(self.target_scale).label(self.target)}")
        return f"{self.formula or self.target}: {', '.join(facts)}, on {self.device}"


class Ranking:
    """The result of `compare`. It shows as a table, and `ranking["ridge"]` is a model's `Result`.

    Args:
        comparison: The comparison that was run.
        results: Its results, in the order that settles equal errors.
        setting: What was compared.

    Attributes:
        results: The models from best to worst, with those that failed or were skipped last.
        baseline: The result of predicting the mean of each fold's training rows.
    """

    def __init__(self, comparison: Comparison, results: Sequence[Result], setting: Setting) -> None:
        self.comparison = comparison
        self.setting = setting
        ordered = ranked(results, [result.name for result in results], setting.metric)
        self.results = [self._judged(result, ordered[0]) for result in ordered]
        self.baseline = self._judged(comparison.baseline(), ordered[0])

    def _judged(self, result: Result, best: Result) -> Result:
        if result.rmse is None or best.rmse is None:
            return result
        if result is best:
            return dataclasses.replace(result, versus_best="best")
        errors, least = (getattr(r, f"fold_{self.setting.metric}") for r in (result, best))
        if is_tied(errors, least, self.comparison.test_to_train):
            return dataclasses.replace(result, versus_best="tied")
        # Only the baseline can be better than the best model.
        side: Literal["better", "worse"] = "better" if sum(errors) < sum(least) else "worse"
        return dataclasses.replace(result, versus_best=side)

    def __getitem__(self, name: str) -> Result:
        for result in (*self.results, self.baseline):
            if result.name == name:
                return result
        raise KeyError(f"{name!r} was not compared.")

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    @functools.cached_property
    def best(self) -> TableModel:
        """The best model, as `model` gives it. It is trained when it is first asked for."""
        if self.results[0].rmse is None:
            raise FitError(" ".join(["Every model failed.", *self.notes]))
        return self.model(self.results[0].name)

    def model(self, name: str) -> TableModel:
        """A model tuned and fitted on all rows, with intervals and importances from the folds.

        A model that was compared on a sample of a long table is fitted on one of that size.

        Args:
            name: That of a model that was compared and did not fail.
        """
        return self.comparison.model(name)

    @property
    def rows(self) -> list[Result]:
        """The results in order, with the baseline in its place among them."""
        everything = [*self.results, self.baseline]
        return ranked(everything, [result.name for result in everything], self.setting.metric)

    @property
    def notes(self) -> list[str]:
        """What goes under the table: a line for each model that has notes, and any on ties."""
        lines = [f"{r.name}: {'; '.join(r.notes)}" for r in self.results if r.notes]
        if any(result.status == "skipped" for result in self.results):
            lines.append("skipped: the time budget ran out before it ended.")
        if any(result.versus_best == "tied" for result in self.rows):
            lines.append(f"tied: these folds cannot tell it from {self.results[0].name}.")
        if self.baseline.versus_best in ("tied", "better"):
            lines.append("No model is clearly better than predicting the mean.")
        return lines

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """The table as text: its header and its rows. The error that ranks comes first."""
        metric = self.setting.metric
        other = "mae" if metric == "rmse" else "rmse"
        header = ["model", metric.upper(), "± sd", other.upper(), "R²"]
        return [*header, "size", "seconds", "status", "vs best"], [
            [
                result.name,
                number(getattr(result, metric)),
                number(getattr(result, f"{metric}_std"), 2),
                number(getattr(result, other)),
                "" if result.r2 is None else f"{result.r2:z.3f}",
                number(result.size),
                f"{result.seconds:.1f}",
                result.status,
                result.versus_best or "",
            ]
            for result in self.rows
        ]

    def to_frame(self) -> pd.DataFrame:
        """A row for each model and for the mean, indexed by name, with the fields of `Result`."""
        rows = self.rows
        columns = {name: [getattr(result, name) for result in rows] for name in _FRAME_COLUMNS}
        columns["notes"] = ["; ".join(result.notes) for result in rows]
        return pd.DataFrame(columns, pd.Index([result.name for result in rows], name="model"))

    def report(self, path: File) -> None:
        """Write one HTML page that needs no other file and runs no script.

        Args:
            path: The file to write.
        """
        from jaxreg.tables.report import page  # matplotlib is slow to import

        check_writable(path)
        text = page(self)
        with atomic_write(path, "w") as file:
            file.write(text)

    def __repr__(self) -> str:
        header, rows = self.cells()
        table = pd.DataFrame(rows, columns=header).set_index("model").rename_axis(None).to_string()
        remarks = "\n".join(map(printable, self.notes))
        return "\n\n".join(filter(None, (printable(self.setting.title), table, remarks)))

    def _repr_html_(self) -> str:
        title, *notes = (markup.tag("p", line) for line in (self.setting.title, *self.notes))
        return markup.notebook_output([title, markup.table(*self.cells()), *notes])
