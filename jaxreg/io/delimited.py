"""CSV, TSV and their dialects."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import pandas as pd

from jaxreg.core.errors import warn
from jaxreg.io.cells import Cells, Grid, Options, check_names
from jaxreg.io.columns import is_plain, label, typed_column, without_markers
from jaxreg.io.numerals import Notation, find_notation, is_missing, is_number, mostly_numbers
from jaxreg.io.regular import read_regular

Row = tuple[int, list[str]]
Columns = Iterable[tuple[int, Cells | np.ndarray]]

# A tie goes to the earlier one: commas also occur inside numbers and names.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 200
_TOTAL = re.compile(r"[\W_]*(?:(?:grand )?totals?|sum)[\W_]*", re.I)


def read_delimited(
    runs: Iterator[tuple[list[str], bool]], options: Options
) -> Iterator[pd.DataFrame]:
    """A table for each run of a delimited file's lines, which says whether it is the last."""
    first = next(runs)
    separator, start, header = _dialect(first[0], options)
    names = [name or f"column {j + 1}" for j, name in enumerate(header)]
    check_names(names, options)
    before = 0
    for lines, last in chain([first], runs):
        kept = _trimmed(lines, separator, start, before) if last else lines
        notation, table = _Body(kept, start, before, separator, header, names, options).read()
        if before and not options.decimal and notation.decimal == ",":
            raise ValueError(f"decimal commas show only after line {before}. Set decimal=','.")
        if notation.certain:
            options = replace(options, decimal=notation.decimal)
        start, before = 0, before + len(lines)
        yield table


def _dialect(lines: list[str], options: Options) -> tuple[str, int, list[str]]:
    """The separator, the index of the first line of data, and the header's cells."""
    separator, start = options.separator, max((options.header_line or 0) - 1, 0)
    if hint := re.fullmatch(r"sep=(.)", lines[0]):
        separator, start = separator or hint[1], max(start, 1)
    separator = separator or _find_separator(lines, start)
    sample = list(islice(_rows(lines, separator, start), _SAMPLE_ROWS))
    if not sample:
        raise ValueError("there are no rows of data.")
    if options.header_line == 0:
        header = [""] * len(sample[0][1])
    else:
        at = 0 if options.header_line else _find_header(sample)
        header = [label(cell) for cell in sample[at][1]]
        start = sample[at + 1][0] - 1 if at + 1 < len(sample) else len(lines)
    return separator, start, header


@dataclass(frozen=True)
class _Body:
    """The data rows, `lines[start:]`. Both ways of reading them give the same table."""

    lines: list[str]
    start: int
    before: int
    """The lines of the file that come before these."""
    separator: str
    header: list[str]
    names: list[str]
    options: Options

    def read(self) -> tuple[Notation, pd.DataFrame]:
        notation, columns = self.quickly() or self.carefully()
        table = {}
        for j, column in columns:
            if isinstance(column, np.ndarray):
                table[self.names[j]] = column
            # A separator at the end of each line makes a column with no name and no values.
            elif self.header[j] or self.options.columns or any(map(str.strip, column.texts)):
                table[self.names[j]] = typed_column(column, notation, self.options)
        return notation, pd.DataFrame(table, copy=False)

    def carefully(self) -> tuple[Notation, Columns]:
        grid = self._grid(None)
        return self._notation(cells for _, cells in self._cells(grid)), self._cells(grid)

    def quickly(self) -> tuple[Notation, Columns] | None:
        if len(self.lines) - self.start <= _SAMPLE_ROWS:
            return None
        sample = dict(self._cells(self._grid(_SAMPLE_ROWS)))
        try:
            guess = self._notation(sample.values())
        except ValueError:
            return None
        if self.separator == ";" and not guess.certain:
            return None
        numeric = [j for j, cells in sample.items() if is_plain(cells, guess, self.options)]
        lines = self.lines[self.start :]
        read = read_regular(lines, self.separator, guess.decimal, len(self.names), numeric)
        if read is None:
            return None
        places = range(self.before + self.start + 1, self.before + len(self.lines) + 1)
        texts = {
            j: Cells(self.names[j], read[j].tolist(), places)
            for j in sample
            if read[j].dtype == object
        }
        notation = self._notation({**sample, **texts}.values())
        if notation.decimal != guess.decimal:
            return None
        return notation, [(j, texts.get(j, read[j])) for j in sample]

    def _grid(self, n_rows: int | None) -> Grid:
        rows = islice(_rows(self.lines, self.separator, self.start, self.before), n_rows)
        return Grid(_of_width(rows, self.header, self.separator), len(self.names))

    def _cells(self, grid: Grid) -> Iterator[tuple[int, Cells]]:
        for j, name in enumerate(self.names):
            if self.options.wants(name):
                yield j, grid.column(j, name)

    def _notation(self, columns: Iterable[Cells]) -> Notation:
        if self.options.decimal:
            return Notation(self.options.decimal, certain=True)
        free = (
            without_markers(cells, self.options.missing)
            for cells in columns
            if cells.name not in self.options.categorical
        )
        return find_notation(free, expect_commas=self.separator == ";")


def _rows(lines: list[str], separator: str, start: int, before: int = 0) -> Iterator[Row]:
    """Each row that holds anything, with the number of its first line."""
    source = (line.rstrip(" ") + "\n" for line in islice(lines, start, None))
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    line = before + start + 1
    try:
        for row in reader:
            if row and (row[0].strip() or any(map(str.strip, row))):
                yield line, row
            line = before + start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} has a quote that is not closed at the end of its cell ({error})."
        ) from None


def _find_separator(lines: list[str], start: int) -> str:
    """The separator that splits the most rows into the same number of cells."""

    def widths(separator: str) -> list[int]:
        found: list[int] = []
        # A wrong separator trips over quotes. With the right one, the full read reports them.
        with suppress(ValueError):
            found.extend(len(row) for _, row in islice(_rows(lines, separator, start), 50))
        return found

    def agreement(separator: str) -> int:
        return max(Counter(w for w in widths(separator) if w > 1).values(), default=0)

    best = max(_SEPARATORS, key=agreement)
    if agreement(best) < agreement(" ") and len(set(widths(" "))) == 1:
        return " "
    return best if agreement(best) else ","


def _find_header(sample: list[Row]) -> int:
    """The index of the first row that names every column in use; the rows above are a title."""
    rows = [row for _, row in sample]
    width = Counter(map(len, rows[::-1])).most_common(1)[0][0]
    body = [row for row in rows[len(rows) // 2 :] if len(row) == width]
    used = [j for j in range(width) if any(row[j].strip() for row in body)]
    # The first column may go unnamed: pandas and R write row labels so.
    needed = used[1:] or used

    def names_all(row: list[str]) -> bool:
        return all(j < len(row) and row[j].strip() for j in needed)

    at = next((i for i, row in enumerate(rows) if names_all(row)), 0)
    line, header = sample[at]
    below = [row for row in rows[at:] if len(row) == len(header)]
    numeric = [cell for j, cell in enumerate(header) if mostly_numbers([row[j] for row in below])]
    # pandas names unnamed columns 0, 1, 2 and so on.
    named = [cell for cell in header if cell]
    numbered = len(named) > 2 and named == [str(j) for j in range(len(named))]
    numeric = [cell for cell in numeric if not is_missing(cell)]
    if numeric and not numbered and all(map(is_number, numeric)):
        if at:
            raise ValueError(
                f"line {sample[at - 1][0]} does not name all {len(used)} columns of line {line}. "
                "Name every column, or set header_line to the line of the names (0 for none)."
            )
        raise ValueError(
            f"line {line} holds numbers such as {numeric[0]!r} where column names belong. Add a "
            f"line of names, or set header_line=0 for none (header_line={line} if these are names)."
        )
    return at


def _trimmed(lines: list[str], separator: str, start: int, before: int) -> list[str]:
    """The lines, less closing blank rows and a row of totals, which would pass for an outlier."""
    filled = (i for i in range(len(lines) - 1, start, -1) if lines[i].strip(separator + " \t"))
    last = next(filled, start)
    lines = lines[: last + 1]
    first_cell = lines[-1].lstrip(separator).partition(separator)[0]
    earlier = (first_cell in line for line in islice(lines, start, last))
    if last > start and _TOTAL.fullmatch(first_cell) and not any(earlier):
        warn(f"Line {before + last + 1} is left out as a row of totals.")
        return _trimmed(lines[:last], separator, start, before)
    return lines


def _of_width(rows: Iterable[Row], header: list[str], separator: str) -> Iterator[Row]:
    """The rows, refusing any whose cells cannot be matched to the header's."""
    width = len(header)
    named = max((j + 1 for j, name in enumerate(header) if name), default=width)
    for line, row in rows:
        if len(row) != width:
            if len(row) < named or any(map(str.strip, row[width:])):
                advice = (
                    f"Quote cells that hold {separator!r}, or set separator."
                    if len(row) > width
                    else "Complete or remove the line; the file may have been cut short."
                )
                raise ValueError(f"line {line} has {len(row)} cells, not {width}. {advice}")
            row = (row + [""] * width)[:width]
        yield line, row
