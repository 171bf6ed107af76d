"""Which inputs matter, and how: permutation importance and partial dependence on held-out rows.

Both change one of the table's own columns at a time, however many features it is encoded as.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.core.errors import FitError
from jaxreg.io.layout import Column, numeric_values
from jaxreg.registry.displays import number
from jaxreg.tables.held_out import Error, HeldOut
from jaxreg.tables.targets import TargetScale

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHUFFLES = 3
_MOST_ROWS = 1000
"""Of each fold."""
_MOST_AVERAGED_ROWS = 200
"""Of each fold, for each point of a partial dependence."""
_MOST_LEADING = 6
_MOST_POINTS = 16
_MOST_DISTINCT = 24
"""A number with so few values, such as the hour of the day, is set to each."""


class Dependence(eqx.Module):
    """The mean prediction for the held-out rows, when one column is set to each of some values.

    Attributes:
        column: That column.
        grid: The values: numbers, days since 1970, or places in the column's levels.
        predictions: The mean prediction at each, in the target's units.
    """

    __saved_as__ = "TableDependence"

    column: Column
    grid: Float[np.ndarray, " g"]
    predictions: Float[np.ndarray, " g"]

    def to_series(self) -> pd.Series:
        """The predictions, indexed by the values as the table has them."""
        values = pd.Index(_cells(self.column, self.grid), name=self.column.name)
        return pd.Series(self.predictions, values, name="prediction")


class Explanation(eqx.Module):
    """How much a model relies on each of a table's columns, and how on the leading ones.

    Attributes:
        target: The target's name.
        metric: The error that was measured: "rmse" or "mae".
        columns: The inputs' names, from the most important to the least.
        rises: How much the held-out error rises when that column is shuffled, in the target's
            units. It is a mean over the folds and three shuffles.
        spreads: The standard deviation of those rises.
        dependences: Those of up to six leading columns.
    """

    __saved_as__ = "TableExplanation"

    target: str
    metric: Error
    columns: tuple[str, ...]
    rises: Float[np.ndarray, " c"]
    spreads: Float[np.ndarray, " c"]
    dependences: tuple[Dependence, ...]

    def to_frame(self) -> pd.DataFrame:
        """The columns "importance" and "spread", with a row for each input."""
        index = pd.Index(self.columns, name="input")
        return pd.DataFrame({"importance": self.rises, "spread": self.spreads}, index)

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """The importances as rounded text: a header, and a row for each input."""
        numbers = zip(self.columns, self.rises, self.spreads, strict=True)
        rows = [[name, number(rise, 3), number(spread, 2)] for name, rise, spread in numbers]
        return ["input", f"rise in {self.metric.upper()}", "± sd"], rows

    def figure(self) -> "Figure":
        """A picture of the importances, above one of each partial dependence."""
        from jaxreg.tables.figures import explanation_figure  # matplotlib is slow to import

        return explanation_figure(self)


def explain(folds: Sequence[HeldOut], scale: TargetScale, metric: Error, seed: int) -> Explanation:
    """Measure each fit on its own held-out rows."""
    rng = np.random.default_rng(seed)
    layout = folds[0].encoder.layout
    folds = [fold.at_most(_MOST_ROWS, rng) for fold in folds]
    # Values are shuffled among all the folds' rows, since a fold of one group or one period may
    # hold a single value of a column that matters.
    pooled = pd.concat([fold.rows for fold in folds], ignore_index=True)
    orders = np.stack([rng.permutation(len(pooled)) for _ in range(_SHUFFLES)])
    ends = np.cumsum([len(fold.rows) for fold in folds])
    with np.errstate(over="ignore", invalid="ignore"):
        each_fold = [
            _rises(fold, pooled.iloc[donors.ravel()], scale, metric)
            for fold, donors in zip(folds, np.split(orders, ends[:-1], axis=1), strict=True)
        ]
        rises = np.concatenate(each_fold, axis=1)
        means, spreads = rises.mean(axis=1), rises.std(axis=1, ddof=1)
        order = np.argsort(-means, stable=True)
        leading = [layout.columns[j] for j in order[:_MOST_LEADING] if means[j] > 0]
        folds = [fold.at_most(_MOST_AVERAGED_ROWS, rng) for fold in folds]
        dependences = _dependences(folds, leading, pooled, scale)
    if not all(np.isfinite(v).all() for v in (spreads, *(d.predictions for d in dependences))):
        raise FitError("Changing an input made some predictions overflow.")
    names = tuple(layout.columns[j].name for j in order)
    return Explanation(layout.target, metric, names, means[order], spreads[order], dependences)


def _rises(
    fold: HeldOut, donors: pd.DataFrame, scale: TargetScale, metric: Error
) -> Float[np.ndarray, "columns shuffles"]:
    """The rise in a fold's error, as each column in turn is taken from the rows of `donors`."""
    y, varied = fold.y, fold.encoder.varying(fold.rows)

    def errors(X: np.ndarray) -> np.ndarray:
        misses = np.abs(scale.inverse(fold.predict(X)).reshape(-1, len(y)) - y)
        power = 2 if metric == "rmse" else 1
        return np.average(misses**power, axis=1, weights=fold.weights) ** (1 / power)

    names = [column.name for column in fold.encoder.layout.columns]
    unchanged = errors(fold.encoder.transform(fold.rows))
    return np.stack([errors(varied(name, donors[name])) for name in names]) - unchanged


def _dependences(
    folds: Sequence[HeldOut], columns: list[Column], pooled: pd.DataFrame, scale: TargetScale
) -> tuple[Dependence, ...]:
    varied = [fold.encoder.varying(fold.rows) for fold in folds]
    weights = np.concatenate([fold.weights for fold in folds])

    def dependence(column: Column) -> Dependence:
        grid = _grid(column, pooled[column.name])
        predictions = [
            fold.predict(vary(column.name, _cells(column, grid.repeat(len(fold.rows)))))
            for fold, vary in zip(folds, varied, strict=True)
        ]
        by_value = np.concatenate([p.reshape(len(grid), -1) for p in predictions], axis=1)
        return Dependence(column, grid, np.average(scale.inverse(by_value), 1, weights))

    return tuple(map(dependence, columns))


def _grid(column: Column, cells: pd.Series) -> np.ndarray:
    """The commonest levels, the few values of a number, or else even steps through its bulk.

    A step is moved to the nearest value that occurs, since a count has no halves, and a formula
    may take the numbers for levels.
    """
    if column.kind == "categorical":
        counts = cells.value_counts().reindex(column.levels, fill_value=0).to_numpy()
        commonest = np.argsort(-counts, stable=True)[:_MOST_POINTS]
        return np.sort(commonest[counts[commonest] > 0]).astype(float)
    values = numeric_values(cells)
    values = values[~np.isnan(values)]
    if len(distinct := np.unique(values)) <= _MOST_DISTINCT:
        return distinct
    low, high = np.quantile(values, [0.05, 0.95])
    if low == high:
        low, high = distinct[0], distinct[-1]
    steps = np.linspace(low, high, _MOST_POINTS)
    return np.unique(distinct[np.abs(distinct - steps[:, None]).argmin(axis=1)])


def _cells(column: Column, grid: np.ndarray) -> pd.Series:
    """The values of a grid, as a table holds them."""
    if column.kind == "categorical":
        return pd.Series(pd.Categorical.from_codes(grid.astype(int), list(column.levels)))
    if column.kind == "datetime":
        return pd.Series((grid * 86_400_000).round().astype("datetime64[ms]"))
    return pd.Series(grid)
