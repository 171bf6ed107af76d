"""Which columns a model uses, and in what role. A layout holds no statistics."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd

from jaxreg.core.errors import warn
from jaxreg.io.cells import listed, require_columns
from jaxreg.io.columns import label, seldom_repeat, spelling
from jaxreg.io.dialect import ROW_NAMES
from jaxreg.io.numerals import Notation, is_missing
from jaxreg.io.sources import is_binary
from jaxreg.io.table import Kind, Source, as_names, column_kind, read_parts, read_table

_ID_NAME = re.compile(
    r"(?i:(?:.*[\W_])?(?:id|uid|uuid|key)|id[\W_].*|unnamed: \d+|index|idx|#"
    r"|(?:row|record|serial|case|obs|s)?[\W_]*(?:no|nr|num|number)\.?|row|rownames)|.*[a-z]I[dD]"
)
_AXIS_NAME = re.compile(
    r"(?:^|[\W_])(?:[xtn]\d*$|time|step|period|hour|day|week|month|year|age)", re.I
)


class Column(eqx.Module):
    """One input column of a table.

    Attributes:
        name: Its name in the table.
        kind: "numeric", "categorical" or "datetime".
        levels: A categorical column's labels.
    """

    __saved_as__ = "TableColumn"

    name: str
    kind: Kind
    levels: tuple[str, ...] = ()


class Layout(eqx.Module):
    """The target and the inputs of a table.

    Cross-validation infers one layout from the whole table and fits an `Encoder` for each fold,
    so that every fold has the same features and shares one compilation.

    Attributes:
        target: The name of the column to predict.
        columns: The inputs, in the table's order.
        dtype: "float32" or "float64": that of the arrays which an `Encoder` gives.
        left_out: From the name of each column that cannot help to predict, to the reason.
        n_without_target: How many of the table's rows have no target.
        trust_quotes: Whether a file's bare NA is told from its quoted level "NA". Older model
            files lack this field, and were trained with both as the level.
    """

    __saved_as__ = "TableLayout"

    target: str
    columns: tuple[Column, ...]
    dtype: str
    left_out: dict[str, str]
    n_without_target: int
    trust_quotes: bool = False

    @classmethod
    def infer(
        cls,
        table: Source,
        target: str | None = None,
        *,
        keep: Sequence[str] = (),
        drop: Sequence[str] = (),
    ) -> "Layout":
        """Choose the inputs, and warn of the columns and rows that are left out.

        Args:
            table: A DataFrame or a file's path.
            target: The column to predict. None means the last.
            keep: Columns that stay, although they look like identifiers or free text.
            drop: Columns to ignore.
        """
        table = read_table(table)
        keep, drop = as_names(keep), as_names(drop)
        names = [name for name in table.columns if name not in drop]
        if not names:
            raise ValueError("Every column is dropped.")
        target = names[-1] if target is None else label(target)
        require_columns([target, *keep, *drop], list(table.columns))
        known = ~np.isnan(target_values(table[target]))
        if not known.any():
            raise ValueError(f"The target {target!r} has no values.")

        inputs = [name for name in names if name != target]
        left_out = {}
        for name in inputs:
            may_count_rows = name == table.columns[0] and len(inputs) > 1
            if name not in keep and (reason := _useless(table[name], known, may_count_rows)):
                left_out[name] = reason
        used = table.loc[known, [name for name in inputs if name not in left_out]]
        reasons = "; ".join(
            f"{listed([name for name in left_out if left_out[name] == reason], 30)} ({reason})"
            for reason in dict.fromkeys(left_out.values())
        )
        if used.columns.empty and inputs and known.sum() == 1:
            cause = "The table has one row"
            if len(table) > 1:
                cause = f"Only one of the {len(table):,} rows has a value of {target!r}"
            raise ValueError(f"{cause}, and a model needs at least two to learn from.")
        if used.columns.empty:
            raise ValueError(
                f"No column is left to predict {target!r} from"
                + (f": {reasons}." if reasons else ". If the file has more, set separator.")
            )
        if reasons:
            warn(f"Columns left out: {reasons}.")
        if n_without := int((~known).sum()):
            warn(f"Rows left out for having no {target!r}: {n_without} of {len(table)}.")
        columns = tuple(_describe(used[name]) for name in used.columns)
        dtype = _precision(used, table[target])
        return cls(target, columns, dtype, left_out, n_without, trust_quotes=True)

    def read(self, table: Source, *, target: bool = False, **options: Any) -> pd.DataFrame:
        """The layout's columns of a table, found by name, with levels read as levels.

        Args:
            table: A DataFrame or a file's path.
            target: Whether to read the target too.
            **options: The format options of `read_table`.
        """
        (rows,) = read_parts(table, None, **options | self._wanted(target))
        return rows

    def read_parts(self, table: Source, cells: int, **options: Any) -> Iterator[pd.DataFrame]:
        """`read`, a part at a time, for a file that is too large to hold.

        Args:
            table: A DataFrame or a file's path.
            cells: About how many cells a part has.
            **options: The format options of `read_table`.
        """
        # A single date of a text file can settle whether days or months come first in all.
        dated = any(column.kind == "datetime" for column in self.columns)
        text = isinstance(table, str | os.PathLike) and not is_binary(table)
        whole = dated and text and options.get("dayfirst") is None
        return read_parts(table, None if whole else cells, **options | self._wanted(False))

    def _wanted(self, target: bool) -> dict[str, Any]:
        names = [column.name for column in self.columns] + [self.target] * target
        levels = {c.name: c.levels for c in self.columns if c.kind == "categorical"}
        return {
            "columns": names,
            "categorical": list(levels),
            "levels": levels,
            "trust_quotes": self.trust_quotes,
        }

    def labelled(self, table: Source) -> pd.DataFrame:
        """The rows that have a target: those to split into folds and to train on.

        Args:
            table: A DataFrame or a file's path.
        """
        table = self.read(table, target=True)
        return table[self.is_labelled(table)]

    def is_labelled(self, table: pd.DataFrame) -> np.ndarray:
        """Whether each row is one that `labelled` keeps.

        Args:
            table: A result of `read_table`.
        """
        return ~np.isnan(target_values(table[self.target]))


def numeric_values(column: pd.Series) -> np.ndarray:
    """A column as float64. Dates are days since 1970, and labels must spell numbers."""
    kind = column_kind(column)
    if kind == "numeric":
        return column.to_numpy(np.float64)
    if kind == "datetime":
        return (column.to_numpy() - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    codes, levels = pd.factorize(column)
    values = []
    for level in levels:
        number = Notation().read({"true": "1", "false": "0"}.get(level.lower(), level))
        if not is_missing(level) and (number is None or np.isinf(number[0])):
            raise ValueError(f"Column {column.name!r} should hold numbers, but holds {level!r}.")
        values.append(number[0] if number else np.nan)
    return np.array([*values, np.nan])[codes]


def target_values(column: pd.Series) -> np.ndarray:
    """The target as float64, with NaN where a row has none."""
    advice = "Choose another column as the target; the default is the last."
    if column_kind(column) == "datetime":
        raise ValueError(f"The target {column.name!r} holds dates, not numbers. {advice}")
    try:
        return numeric_values(column)
    except ValueError as error:
        raise ValueError(f"{error} {advice}") from None


def _useless(column: pd.Series, known: np.ndarray, may_count_rows: bool) -> str | None:
    """Why a column cannot help to predict, if there is a reason."""
    distinct = column[known].nunique()
    kind = column_kind(column)
    if distinct == 0:
        return "empty"
    if distinct == 1:
        return "constant"
    if column.name == ROW_NAMES and distinct == known.sum():
        return "identifier"
    if kind == "text":
        return "free text" if column.str.contains(" ").mean() > 0.5 else "identifier"
    if kind == "categorical":
        return "identifier" if distinct == known.sum() > 20 else None
    if kind != "numeric" or (column.dropna() % 1 != 0).any():
        return None
    # Distinct whole numbers alone prove nothing: years, areas and prices are so too.
    name = str(column.name)
    if _ID_NAME.fullmatch(name) and seldom_repeat(distinct, column[known]):
        return "identifier"
    filled = column[known | column.notna()]  # a row that is wholly empty has no number
    counts_rows = filled.iloc[0] in (0, 1) and (filled.diff().iloc[1:] == 1).all()
    if may_count_rows and counts_rows and len(filled) > 20 and not _AXIS_NAME.search(name):
        return "row number"
    return None


def _describe(column: pd.Series) -> Column:
    kind = column_kind(column)
    if kind in ("numeric", "datetime"):
        return Column(str(column.name), kind)
    levels = column.astype("category").cat.remove_unused_categories().cat.categories
    warn_of_spellings(column.name, levels)
    return Column(str(column.name), "categorical", tuple(levels.tolist()))


def warn_of_spellings(name: object, levels: Iterable[str]) -> None:
    """Warn if two of a column's distinct labels look like spellings of one."""
    first: dict[object, str] = {}
    for level in levels:
        # Short codes such as "a" and "A" often differ on purpose.
        if len(level) > 2 and (other := first.setdefault(spelling(level), level)) != level:
            warn(f"Column {name!r} has {other!r} and {level!r}, kept as different levels.")
            return


def _precision(inputs: pd.DataFrame, target: pd.Series) -> str:
    """float32 if the floats among the inputs are, and it can hold the other inputs exactly."""
    floats = [dtype for dtype in inputs.dtypes if dtype.kind == "f"] or [target.dtype]
    exact = all(
        column.dtype.kind != "M" and (column.dtype.kind not in "iu" or column.abs().max() <= 2**24)
        for _, column in inputs.items()
    )
    return "float32" if exact and all(dtype == np.float32 for dtype in floats) else "float64"
