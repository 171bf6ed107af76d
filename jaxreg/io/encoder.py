"""Turn a table into the arrays that a model takes, with statistics from training rows only."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, get_args

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxreg.core.errors import warn
from jaxreg.io.cells import listed
from jaxreg.io.columns import spelling
from jaxreg.io.layout import Column, Layout, numeric_values, target_values
from jaxreg.io.numerals import is_missing
from jaxreg.io.table import Source, column_kind, read_table
from jaxreg.runtime import memory

Style = Literal["one-hot", "reference", "raw"]


class Feature(NamedTuple):
    """One column of X: a table's column itself, or the indicator of one of its levels.

    Attributes:
        column: The table's column.
        level: The level that it indicates, or None.
    """

    column: Column
    level: str | None = None

    @property
    def name(self) -> str:
        """The feature as an equation shows it: "weight" or "origin=2"."""
        return self.column.name if self.level is None else f"{self.column.name}={self.level}"


class Encoder(eqx.Module):
    """Encodes rows as `X = (value - offsets) / scales`, and the target likewise.

    Attributes:
        layout: The target and the input columns.
        style: "one-hot", "reference" or "raw", as `fit` describes them.
        counts: For each categorical column, how many training rows had each of its levels.
        fills: What stands in for a missing value: the training median, or a level's share of
            the rows. NaN in the raw style.
        varies: False for a numeric feature that had one value in training. Nothing can have been
            learned about it, so it is always encoded as missing.
        offsets: What is subtracted from each feature.
        scales: What each feature is then divided by.
        target_offset: What is subtracted from the target.
        target_scale: What the target is then divided by.
    """

    __saved_as__ = "TableEncoder"

    layout: Layout
    style: Style
    counts: dict[str, np.ndarray]
    fills: Float[np.ndarray, " d"]
    varies: Bool[np.ndarray, " d"]
    offsets: Float[np.ndarray, " d"]
    scales: Float[np.ndarray, " d"]
    target_offset: float
    target_scale: float

    @classmethod
    def fit(
        cls,
        table: Source,
        layout: Layout | None = None,
        *,
        style: Style = "one-hot",
        standardize: bool | None = None,
        standardize_target: bool = True,
    ) -> "Encoder":
        """Learn from the rows of `table` that have a target.

        Args:
            table: A DataFrame or a file's path.
            layout: The columns' roles; by default `Layout.infer(table)`.
            style: "one-hot" gives each level a 0/1 feature. "reference" omits each column's first
                level, so that X has full rank beside an intercept. "raw" gives levels as integer
                codes and keeps missing values as NaN, for trees.
            standardize: Whether numbers and dates get mean 0 and variance 1; by default they do,
                except in the raw style. Indicators and codes never do.
            standardize_target: Whether the target does.
        """
        if style not in get_args(Style):
            raise ValueError(f"style must be one of {listed(get_args(Style))}, not {style!r}.")
        standardize = style != "raw" if standardize is None else standardize
        if layout is None:
            table = read_table(table)
            layout = Layout.infer(table)
        rows = layout.labelled(table)
        if rows.empty:
            raise ValueError(f"No training row has a value of {layout.target!r}.")
        _check_size(layout, style, len(rows))

        counts = {}
        statistics: list[tuple[float, bool, float, float]] = []
        for column in layout.columns:
            if column.kind == "categorical":
                codes = _level_codes(rows[column.name], column)
                count = np.bincount(codes[codes >= 0], minlength=len(column.levels))
                counts[column.name] = count
                shares = (count / max(int(count.sum()), 1))[_indicated(count, style)]
                statistics += [
                    (s, True, 0.0, 1.0) for s in ([np.nan] if style == "raw" else shares)
                ]
                continue
            values = _numbers(rows[column.name], column)
            known = values[~np.isnan(values)]
            if not known.size:
                known = np.zeros(1)
            fill = np.nan if style == "raw" else float(np.median(known))
            filled = known if style == "raw" else np.where(np.isnan(values), fill, values)
            moments = _moments(filled) if standardize else (0.0, 1.0)
            statistics.append((fill, style == "raw" or known.min() < known.max(), *moments))
        fills, varies, offsets, scales = map(np.array, zip(*statistics, strict=True))
        target = _moments(target_values(rows[layout.target])) if standardize_target else (0.0, 1.0)
        return cls(layout, style, counts, fills, varies, offsets, scales, *target)

    @property
    def features(self) -> tuple[Feature, ...]:
        """What each column of X is."""
        features = []
        for column in self.layout.columns:
            if column.kind == "categorical" and self.style != "raw":
                indicated = _indicated(self.counts[column.name], self.style)
                features += [Feature(column, column.levels[i]) for i in indicated]
            else:
                features.append(Feature(column))
        return tuple(features)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The name of each column of X."""
        return tuple(feature.name for feature in self.features)

    @property
    def nominal(self) -> Bool[np.ndarray, " d"]:
        """Which columns of X are integer codes, indexing their `feature.column.levels`."""
        return np.array([f.column.kind == "categorical" and f.level is None for f in self.features])

    def transform(self, table: Source, *, quiet: bool = False) -> Float[np.ndarray, "n d"]:
        """X for every row. A level that training did not see counts as missing.

        Args:
            table: A DataFrame or a file's path.
            quiet: Whether to omit the warnings of unseen levels and of empty columns.
        """
        table = self.layout.read(table)
        _check_size(self.layout, self.style, len(table))
        X = np.empty((len(table), len(self.fills)), self.layout.dtype)
        for column, block in _blocks(self):
            cells = table[column.name]
            if not quiet and len(cells) > 1 and cells.isna().all():
                warn(f"Column {column.name!r} has no values, so the predictions make no use of it.")
            _encode_column(self, column, block, cells, X[:, block], quiet)
        return X

    def varying(self, rows: pd.DataFrame) -> Callable[[str, pd.Series], Float[np.ndarray, "m d"]]:
        """A function `varied(name, cells)` that gives X for `rows` with other cells in one column.

        The rows are repeated as often as the cells need. The result is what `transform` would give
        for those rows, but only the features of that column are encoded again.

        Args:
            rows: Rows as `layout.read` gives them.
        """
        X = self.transform(rows, quiet=True)
        places = {column.name: (column, block) for column, block in _blocks(self)}

        def varied(name: str, cells: pd.Series) -> np.ndarray:
            column, block = places[name]
            copies = np.tile(X, (len(cells) // len(X), 1))
            _encode_column(self, column, block, cells, copies[:, block], quiet=True)
            return copies

        return varied

    def encode(
        self, table: Source, *, quiet: bool = False
    ) -> tuple[Float[np.ndarray, "n d"], Float[np.ndarray, " n"]]:
        """X and y for the rows that have a target.

        Args:
            table: A DataFrame or a file's path.
            quiet: Whether to omit the warnings of unseen levels and of empty columns.
        """
        rows = self.layout.labelled(table)
        y = (target_values(rows[self.layout.target]) - self.target_offset) / self.target_scale
        return self.transform(rows, quiet=quiet), y.astype(self.layout.dtype)

    def decode_target(self, y: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """Predictions in the target's own units.

        Args:
            y: Predictions of the encoded target.
        """
        return np.asarray(y) * self.target_scale + self.target_offset

    def decode_linear(
        self, coef: Float[np.ndarray, " d"], intercept: float
    ) -> tuple[Float[np.ndarray, " d"], float]:
        """The coefficients and intercept of a linear fit, in the table's own units.

        Args:
            coef: The coefficients of a fit to the encoded rows.
            intercept: That fit's intercept.
        """
        slopes = np.asarray(coef, np.float64) * self.target_scale / self.scales
        constant = float(intercept) * self.target_scale + self.target_offset
        return slopes, constant - float(slopes @ self.offsets)


def _blocks(encoder: Encoder) -> Iterator[tuple[Column, slice]]:
    """Each of the table's columns, with its columns of X."""
    first = 0
    for column in encoder.layout.columns:
        width = 1
        if column.kind == "categorical" and encoder.style != "raw":
            width = len(_indicated(encoder.counts[column.name], encoder.style))
        yield column, slice(first, first + width)
        first += width


def _encode_column(
    encoder: Encoder, column: Column, block: slice, cells: pd.Series, out: np.ndarray, quiet: bool
) -> None:
    """Write a column's features to `out`, which is that block of X."""
    if column.kind != "categorical":
        j = block.start
        values = _numbers(cells, column)
        values = np.where(np.isnan(values) | ~encoder.varies[j], encoder.fills[j], values)
        out[:, 0] = (values - encoder.offsets[j]) / encoder.scales[j]
        return
    counts = encoder.counts[column.name]
    codes = _seen_codes(cells, column, counts, quiet)
    if encoder.style == "raw":
        out[:, 0] = np.where(codes < 0, np.nan, codes)
        return
    out[:] = codes[:, None] == _indicated(counts, encoder.style)
    out[codes < 0] = encoder.fills[block]


def _seen_codes(cells: pd.Series, column: Column, counts: np.ndarray, quiet: bool) -> np.ndarray:
    """Not a method: equinox walks a whole module to bind one, which is slow for many columns."""
    codes = _level_codes(cells, column)
    seen = np.append(counts > 0, False)[codes]
    if not quiet and not seen.all():
        others = cells[~seen].dropna()
        if new := [level for level in others.unique() if not is_missing(level)]:
            warn(
                f"Column {column.name!r} has levels that training did not see: {listed(new)}. "
                f"They count as missing, in {others.isin(new).sum()} of {len(cells)} rows."
            )
    return np.where(seen, codes, -1)


def _indicated(counts: np.ndarray, style: Style) -> np.ndarray:
    """The levels that get an indicator. The reference is one that training saw."""
    levels = np.arange(len(counts))
    return np.delete(levels, np.argmax(counts > 0)) if style == "reference" else levels


def _level_codes(cells: pd.Series, column: Column) -> np.ndarray:
    """Each cell's index in the column's levels, or -1.

    A label that is no level may still spell exactly one: "4.0" for "4", "1" for "01", or "TRUE"
    for "True". Other programs rewrite labels so on their way through a CSV file.
    """
    exact = {level: i for i, level in enumerate(column.levels)}
    labels = cells.cat.categories.tolist()
    codes = [exact.get(text, -1) for text in labels]
    if -1 in codes:
        keys = [spelling(level) for level in column.levels]
        uses = Counter(keys)
        loose = {key: i for i, key in enumerate(keys) if uses[key] == 1}
        codes = [exact.get(text, loose.get(spelling(text), -1)) for text in labels]
    return np.array([*codes, -1])[cells.cat.codes.to_numpy()]


def _numbers(cells: pd.Series, column: Column) -> np.ndarray:
    dated = column_kind(cells) == "datetime"
    if dated != (column.kind == "datetime"):
        given = [value for value in cells.dropna().unique() if not is_missing(str(value))]
        if given:
            raise ValueError(
                f"Column {column.name!r} should hold {'numbers' if dated else 'dates'}, as it did "
                f"in training, but holds {str(given[0])!r}."
            )
    return numeric_values(cells)


def _moments(values: np.ndarray) -> tuple[float, float]:
    """Mean and standard deviation; a constant has scale 1, not the noise of its rounded mean."""
    if values.min() == values.max():
        return float(values[0]), 1.0
    # Squares of very large or small numbers leave the range of a float; a power of 2 is exact.
    unit = np.ldexp(0.5, np.frexp(np.abs(values).max())[1])
    return float(unit * np.mean(values / unit)), float(unit * np.std(values / unit))


def _check_size(layout: Layout, style: Style, n_rows: int) -> None:
    n_levels = sum(len(column.levels) for column in layout.columns)
    if style == "raw" or not n_levels:
        return
    widest = max(layout.columns, key=lambda column: len(column.levels))
    # A fit holds X here, X on the device, and at least one working copy.
    memory.require(
        3 * n_rows * n_levels * np.dtype(layout.dtype).itemsize,
        f"One-hot encoding {n_rows:,} rows",
        f"Column {widest.name!r} has {len(widest.levels):,} levels: drop it or merge some.",
    )
