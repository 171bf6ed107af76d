"""One factor of a formula: what it learns from the training rows, and its columns at any rows."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
import pandas as pd

from jaxreg.io import formula_expressions as expressions
from jaxreg.io.cells import listed
from jaxreg.io.formula_expressions import Basis, Coding, Lookup, State, Value, level_name, parse
from jaxreg.io.layout import Column
from jaxreg.runtime import memory

Cells = Mapping[str, np.ndarray]
"""Each column by name: floats, or objects that are labels or None."""


class Coded(NamedTuple):
    """Some columns of X, and their names."""

    names: list[str]
    values: np.ndarray


class Factor(eqx.Module):
    """An expression in a formula, with what it learned, as plain data.

    Attributes:
        source: The expression, as the formula spells it.
        state: The knots, bounds, centres and scales of its transforms.
        levels: The levels of a categorical factor, and otherwise None.
        counts: How many training rows had each level.
        spans_intercept: Whether its columns sum to a constant.
    """

    __saved_as__ = "FormulaFactor"

    source: str
    state: State
    levels: tuple[str, ...] | None
    counts: np.ndarray | None
    spans_intercept: bool

    def __check_loaded__(self) -> None:
        parse(self.source)


def learned_factor(source: str, cells: Cells, columns: Mapping[str, Column]) -> Factor:
    """Learn from training rows, none of which has a missing value."""
    expression, coding = parse(source)
    state: State = {}
    with _naming(source):
        value = _value(expression, cells, state, beyond=set())
        if coding is None and not expressions.are_labels(value):
            spans = isinstance(value, Basis) and value.spans_intercept
            return Factor(source, _plain(state), None, None, spans)
        labels = _labels(value)
        counts = pd.Series(labels).value_counts()
        if coding is not None and coding.levels is not None:
            levels = coding.levels
            if others := [level for level in counts.index if level not in levels]:
                raise ValueError(f"levels leaves out {listed(others)}.")
        elif isinstance(expression, Lookup) and expressions.are_labels(value):
            levels = tuple(level for level in columns[expression.column].levels if level in counts)
        else:
            levels = tuple(dict.fromkeys(_labels(np.unique(np.asarray(value)))))
        if coding is not None and coding.reference not in (None, *levels):
            raise ValueError(f"the reference {coding.reference!r} is not among {listed(levels)}.")
    by_level = counts.reindex(list(levels), fill_value=0).to_numpy(np.int64)
    return Factor(source, _plain(state), levels, by_level, spans_intercept=True)


def coded(factor: Factor, cells: Cells, reduced: bool, notes: set[str]) -> Coded:
    """The factor's columns, less one if `reduced`. What a user should know is added to `notes`."""
    expression, coding = parse(factor.source)
    is_quoted = factor.source.startswith("`") and isinstance(expression, Lookup)
    name = factor.source[1:-1] if is_quoted else factor.source
    beyond: set[str] = set()
    with _naming(factor.source):
        value = _value(expression, cells, copy.deepcopy(factor.state), beyond)
        notes.update(
            f"{spline} is extrapolated: some rows are outside its training range."
            for spline in beyond
        )
        if factor.levels is not None:
            return _contrasts(factor, name, _labels(value), coding or Coding(), reduced, notes)
    if isinstance(value, Basis):
        names = [f"{name}[{field}]" for field in value.names]
        return Coded(names[reduced:], value.values[:, reduced:])
    return Coded([name], value[:, None])


def _contrasts(
    factor: Factor, name: str, labels: np.ndarray, coding: Coding, reduced: bool, notes: set[str]
) -> Coded:
    """A row with no known level gets the mean of the training rows' codes."""
    assert factor.levels is not None and factor.counts is not None
    levels = list(factor.levels)
    if reduced and len(levels) == 1:
        return Coded([], np.empty((len(labels), 0)))
    memory.require(
        8 * len(levels) * (3 * len(levels) + len(labels)),
        f"Coding the {len(levels):,} levels of {name}",
        "Drop that term, or merge some levels.",
    )
    reference = () if coding.reference is None else (coding.reference,)
    contrast = expressions.formulaic_transform(coding.contrast)(*reference)
    matrix = np.asarray(contrast.get_coding_matrix(levels, reduced_rank=reduced), float)
    pattern = contrast.get_factor_format(levels, reduced_rank=reduced)
    fields = contrast.get_coding_column_names(levels, reduced_rank=reduced)
    codes = pd.Index(levels, dtype=object).get_indexer(labels)
    if new := [label for label in pd.unique(labels[codes < 0]) if label is not None]:
        notes.add(
            f"{name} has levels that training did not see: {listed(new)}. They count as missing."
        )
    rows = np.vstack([matrix, factor.counts @ matrix / factor.counts.sum()])
    return Coded([pattern.format(name=name, field=field) for field in fields], rows[codes])


def _value(
    expression: expressions.Expression, cells: Cells, state: State, beyond: set[str]
) -> Value:
    value = expressions.evaluate(expression, cells, state, beyond)
    numbers = value.values if isinstance(value, Basis) else value
    if numbers.ndim == 0:
        raise ValueError("no column is used.")
    if not expressions.are_labels(value) and not np.isfinite(numbers).all():
        row = int(np.nonzero(~np.isfinite(numbers))[0][0])
        used = dict.fromkeys(expressions.columns_in(expression))
        at = ", ".join(f"{column} = {level_name(cells[column][row])}" for column in used)
        raise ValueError(f"the value is not finite where {at}.")
    return value


def _labels(value: Value) -> np.ndarray:
    if isinstance(value, Basis):
        raise ValueError("a spline or a polynomial has no levels.")
    if expressions.are_labels(value):
        return value
    distinct, codes = np.unique(value, return_inverse=True)
    return np.array([level_name(number) for number in distinct.tolist()], object)[codes]


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    """Name the term in an error, whether ours or that of a transform given unsuitable options."""
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"In the formula's term {source!r}: {error}") from None


def _plain(state: Any) -> Any:
    """A transform's state with Python's own numbers in place of NumPy's scalars."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.item() if isinstance(state, np.generic) else state
