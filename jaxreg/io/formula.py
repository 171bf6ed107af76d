"""Formulas such as `y ~ a * b + C(c) + bs(x, df=5)`: the columns they use, and their encoder."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, cast

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.core.errors import warn
from jaxreg.io.cells import listed, require_columns
from jaxreg.io.encoder import Encoder, Feature, Style, _level_codes, _moments, _numbers
from jaxreg.io.formula_expressions import Apply, Lookup, columns_in, parse
from jaxreg.io.formula_factors import Cells, Coded, Factor, coded, learned_factor
from jaxreg.io.formula_terms import Block, Term, blocks_of, mentions_every_column, terms_of
from jaxreg.io.layout import Column, Layout, target_values
from jaxreg.io.numerals import is_missing
from jaxreg.io.table import Source, read_table
from jaxreg.runtime import memory

TargetKind = Literal["plain", "log", "log1p"]


class FormulaLayout(Layout):
    """The layout of the columns that a formula uses. Its training rows have no missing value.

    Attributes:
        formula: As it was given.
        terms: The factors of each term on its right side.
        intercept: False if the formula removes the intercept.
        target_kind: "log" or "log1p" if the left side is that function of the target, or "plain".
    """

    __saved_as__ = "TableFormulaLayout"

    formula: str = eqx.field(kw_only=True)
    terms: tuple[Term, ...] = eqx.field(kw_only=True)
    intercept: bool = eqx.field(kw_only=True)
    target_kind: TargetKind = eqx.field(kw_only=True)

    def __check_loaded__(self) -> None:
        for term in self.terms:
            for source in term:
                parse(source)

    @classmethod
    def of(
        cls, table: Source, formula: str, *, keep: Sequence[str] = (), drop: Sequence[str] = ()
    ) -> "FormulaLayout":
        """Check a formula against a table, and warn of the rows that are left out.

        Args:
            table: A DataFrame or a file's path.
            formula: Such as "y ~ a * b + C(c) + bs(x, df=5)".
            keep: Columns that a dot includes, although they look like identifiers or free text.
            drop: Columns that a dot leaves out.
        """
        terms = terms_of(formula, others=["any"])
        target, target_kind = _target(terms.left)
        table = read_table(table)
        require_columns([target], list(table.columns))
        labelled = table[~np.isnan(target_values(table[target]))]
        if mentions_every_column(formula):
            others = Layout.infer(labelled, target, keep=keep, drop=drop).columns
            terms = terms_of(formula, [column.name for column in others])
        sources = [source for term in terms.right for source in term]
        names = list(dict.fromkeys(n for s in sources for n in columns_in(parse(s).expression)))
        if not names:
            raise ValueError(f"The formula {formula!r} needs a term that uses a column.")
        if target in names:
            raise ValueError(f"The formula {formula!r} uses its target {target!r} as an input.")
        require_columns(names, list(table.columns))
        rows = labelled[[*names, target]].dropna()
        gaps = listed([name for name in [target, *names] if table[name].isna().any()])
        if rows.empty:
            raise ValueError(f"No row has all the formula's columns. These have gaps: {gaps}.")
        if n_without := len(table) - len(rows):
            warn(f"Rows left out for a missing value of {gaps}: {n_without} of {len(table)}.")
        plain = dataclasses.replace(
            Layout.infer(rows, target, keep=names), n_without_target=n_without
        )
        return cls(
            **{field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)},
            formula=formula,
            terms=terms.right,
            intercept=terms.intercept,
            target_kind=target_kind,
        )

    def is_labelled(self, table: pd.DataFrame) -> np.ndarray:
        """Whether each row has the target and all the inputs, and so is one that `labelled` keeps.

        Args:
            table: A result of `read_table`.
        """
        inputs = table[[column.name for column in self.columns]]
        return super().is_labelled(table) & inputs.notna().all(axis=1).to_numpy()


def _target(source: str) -> tuple[str, TargetKind]:
    match parse(source):
        case Lookup(column), None:
            return column, "plain"
        case Apply(np.log | np.log1p as function, (Lookup(column),)), None:
            return column, cast(TargetKind, function.__name__)
    raise ValueError(
        f"The left side of a formula must be a column y, log(y) or log1p(y); got {source!r}. "
        "Add the target that you want to the table, as a column."
    )


class FormulaEncoder(Encoder):
    """An `Encoder` whose features are the columns of a formula's terms, without the intercept.

    `counts` is empty, and `fills` has the training median of each of the layout's columns.

    Attributes:
        factors: The formula's expressions, with the levels, knots and centres that they learned.
        blocks: The products of those factors that make up X, in order.
        names: The name of each column of X.
    """

    __saved_as__ = "TableFormulaEncoder"

    factors: tuple[Factor, ...]
    blocks: tuple[Block, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, table: Source, formula: str) -> "FormulaEncoder":
        """Learn a formula's columns from the complete rows of a table. They keep their units.

        Args:
            table: A DataFrame or a file's path.
            formula: Such as "y ~ a * b + C(c) + bs(x, df=5)". Its left side is a column.
        """
        table = read_table(table)
        layout = FormulaLayout.of(table, formula)
        if layout.target_kind != "plain":
            raise ValueError(
                f"An encoder does not take the {layout.target_kind} of its target. Add that to the "
                "table as a column, or use jaxreg.fit(table, formula=...)."
            )
        return cls.fit(
            table, layout, style="reference", standardize=False, standardize_target=False
        )

    @classmethod
    def fit(
        cls,
        table: Source,
        layout: Layout | None = None,
        *,
        style: Style = "one-hot",
        standardize: bool | None = None,
        standardize_target: bool = True,
    ) -> "FormulaEncoder":
        """Learn from the complete rows of `table`.

        Args:
            table: A DataFrame or a file's path.
            layout: A `FormulaLayout`.
            style: It sets the default of `standardize`. The formula alone codes the levels.
            standardize: Whether each column of X gets variance 1, and beside an intercept mean 0.
            standardize_target: Whether the target does.
        """
        if not isinstance(layout, FormulaLayout):
            raise ValueError("Give a FormulaLayout, or use FormulaEncoder.of(table, formula).")
        rows = layout.labelled(table)
        if rows.empty:
            raise ValueError("No training row has all the formula's columns.")
        columns = {column.name: column for column in layout.columns}
        cells = {name: _values(rows[name], column) for name, column in columns.items()}
        sources = list(dict.fromkeys(source for term in layout.terms for source in term))
        factors = tuple(learned_factor(source, cells, columns) for source in sources)
        blocks = blocks_of(
            [[sources.index(source) for source in term] for term in layout.terms],
            [factor.spans_intercept for factor in factors],
            layout.intercept,
        )
        names, X = _design(factors, blocks, cells, notes=set())
        if not names:
            raise ValueError(f"The terms of {layout.formula!r} have one level, and so no columns.")

        def moments(values: np.ndarray, wanted: bool) -> tuple[float, float]:
            mean, deviation = _moments(values) if wanted else (0.0, 1.0)
            return mean * layout.intercept, deviation

        standardize = style != "raw" if standardize is None else standardize
        offsets, scales = np.transpose([moments(column, standardize) for column in X.T])
        # The median is a value that the column has, and so a level if the formula takes it for one.
        fills = [
            np.nan if values.dtype == object else np.quantile(values, 0.5, method="lower")
            for values in cells.values()
        ]
        return cls(
            layout,
            style,
            {},
            np.array(fills),
            np.ptp(X, axis=0) > 0,
            offsets,
            scales,
            *moments(target_values(rows[layout.target]), standardize_target),
            factors=factors,
            blocks=blocks,
            names=tuple(names),
        )

    @property
    def features(self) -> tuple[Feature, ...]:
        """What each column of X is: a number, under the name of its term."""
        return tuple(Feature(Column(name, "numeric")) for name in self.names)

    def transform(self, table: Source, *, quiet: bool = False) -> Float[np.ndarray, "n d"]:
        """X for every row. A missing number is its median, and a missing level the mean of all.

        Args:
            table: A DataFrame or a file's path.
            quiet: Whether to omit the warnings of missing values, unseen levels and extrapolation.
        """
        notes: set[str] = set()
        X = _encoded(self, self.layout.read(table), notes)
        for note in () if quiet else sorted(notes):
            warn(note)
        return X

    def varying(self, rows: pd.DataFrame) -> Callable[[str, pd.Series], Float[np.ndarray, "m d"]]:
        """A function `varied(name, cells)` that gives X for `rows` with other cells in one column.

        Args:
            rows: Rows as `layout.read` gives them. They are repeated as often as the cells need.
        """

        def varied(name: str, cells: pd.Series) -> np.ndarray:
            copies = rows.iloc[np.arange(len(cells)) % len(rows)].reset_index(drop=True)
            copies[name] = cells.reset_index(drop=True)
            return _encoded(self, copies, notes=set())

        return varied


def _values(cells: pd.Series, column: Column) -> np.ndarray:
    """A column as floats, or as labels in training's spelling, with None for a missing one."""
    if column.kind != "categorical":
        return _numbers(cells, column)
    codes = _level_codes(cells, column)
    labels = np.array([*column.levels, None], object)[codes]
    others = (codes < 0) & cells.notna().to_numpy()
    labels[others] = [None if is_missing(label) else label for label in cells[others]]
    return labels


def _encoded(encoder: FormulaEncoder, rows: pd.DataFrame, notes: set[str]) -> np.ndarray:
    if rows.empty:
        return np.empty((0, len(encoder.names)), encoder.layout.dtype)
    cells = {}
    for column, fill in zip(encoder.layout.columns, encoder.fills, strict=True):
        values = _values(rows[column.name], column)
        if (gaps := pd.isna(values)).any():
            notes.add(
                f"Column {column.name!r} has no value in {gaps.sum()} of {len(gaps)} rows, which "
                "are predicted as if they had a typical one."
            )
        cells[column.name] = (
            values if column.kind == "categorical" else np.where(gaps, fill, values)
        )
    X = _design(encoder.factors, encoder.blocks, cells, notes).values
    return ((X - encoder.offsets) / encoder.scales).astype(encoder.layout.dtype, copy=False)


def _design(
    factors: Sequence[Factor], blocks: Sequence[Block], cells: Cells, notes: set[str]
) -> Coded:
    """The columns of all the blocks. Within one, the first factor's columns vary fastest."""
    parts = {
        (k, reduced): coded(factors[k], cells, reduced, notes)
        for k, reduced in dict.fromkeys(part for block in blocks for part in block)
    }
    n = len(next(iter(cells.values())))
    width = sum(math.prod(len(parts[part].names) for part in block) for block in blocks)
    memory.require(
        3 * 8 * n * width,
        f"A formula of {width:,} columns on {n:,} rows",
        "Drop an interaction, or merge some levels.",
    )

    def product(left: Coded, right: Coded) -> Coded:
        names = [f"{first}:{second}" for second in right.names for first in left.names]
        values = right.values[:, :, None] * left.values[:, None, :]
        return Coded(names, values.reshape(n, len(names)))

    products = [functools.reduce(product, (parts[part] for part in block)) for block in blocks]
    names = [name for block in products for name in block.names]
    return Coded(names, np.hstack([block.values for block in products]))
