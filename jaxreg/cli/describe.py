"""`jaxreg describe`: a table's columns, and how they go together."""

import numpy as np
import pandas as pd

import jaxreg
from jaxreg.cli import terminal
from jaxreg.core.errors import quietly
from jaxreg.io import column_kind
from jaxreg.io.cells import listed
from jaxreg.io.layout import numeric_values

_MATRIX_COLUMNS = 12


def _summary(column: pd.Series) -> str:
    known, kind = column.dropna(), column_kind(column)
    if known.empty:
        return ""
    if kind == "numeric":
        low, mean, high = map(terminal.number, (known.min(), known.mean(), known.max()))
        return f"{low} to {high}, mean {mean}"
    if kind == "datetime":
        return f"{known.min().date()} to {known.max().date()}"
    return listed([str(level)[:30] for level in known.value_counts().index], 4)


def _correlation(x: np.ndarray, y: np.ndarray) -> str:
    """Over the rows that have both. It is blank where it is undefined."""
    both = ~np.isnan(x + y)
    with quietly():
        r = (
            float(jaxreg.pearson(np.nan_to_num(x), np.nan_to_num(y), both))
            if both.any()
            else np.nan
        )
    return "" if np.isnan(r) else f"{r:.2f}"


def describe(table: pd.DataFrame, target: str) -> str:
    kinds = {name: column_kind(table[name]) for name in table.columns}
    numbers = {
        n: numeric_values(table[n]) for n, k in kinds.items() if k in ("numeric", "datetime")
    }
    rows = [
        [
            name,
            kind,
            table[name].isna().sum(),
            table[name].nunique(),
            _correlation(numbers[name], numbers[target]) if {name, target} <= set(numbers) else "",
            _summary(table[name]),
        ]
        for name, kind in kinds.items()
    ]
    header = ["column", "type", "missing", "distinct", f"r with {target}", "values"]
    parts = [f"{len(table):,} rows, {len(kinds)} columns", terminal.table(header, rows, (0, 1, 5))]
    if 1 < len(numbers) <= _MATRIX_COLUMNS:
        matrix = [[a, *(_correlation(numbers[a], y) for y in numbers.values())] for a in numbers]
        parts.append(terminal.table(["correlation", *numbers], matrix))
    return "\n\n".join(parts)
