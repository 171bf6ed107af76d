"""CSV, TSV and their dialects."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import pandas as pd

from jaxreg.core.errors import warn
from jaxreg.io.cells import Grid, Options, check_names
from jaxreg.io.columns import label, typed_column
from jaxreg.io.numerals import Notation, find_notation, is_missing, is_number, mostly_numbers

Row = tuple[int, list[str]]

# A tie goes to the earlier one: commas also occur inside numbers and names.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 200
_TOTAL = re.compile(r"[\W_]*(?:(?:grand )?totals?|sum)\b", re.I)


def read_delimited(lines: list[str], options: Options) -> pd.DataFrame:
    """The table in the lines of a delimited file."""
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
    names = [name or f"column {j + 1}" for j, name in enumerate(header)]
    check_names(names, options)

    body = _rows(_without_totals(lines, separator, start), separator, start)
    grid = Grid(_of_width(body, header, separator), len(names))
    wanted = {name: j for j, name in enumerate(names) if options.wants(name)}
    if options.decimal:
        notation = Notation(options.decimal, certain=True)
    else:
        free = (
            grid.column(j, name) for name, j in wanted.items() if name not in options.categorical
        )
        notation = find_notation(free, expect_commas=separator == ";")
    table = {}
    for name, j in wanted.items():
        cells = grid.column(j, name)
        # A separator at the end of each line makes a column with no name and no values.
        if header[j] or any(map(str.strip, cells.texts)):
            table[name] = typed_column(cells, notation, options)
    return pd.DataFrame(table, copy=False)


def _rows(lines: list[str], separator: str, start: int) -> Iterator[Row]:
    """Each row that holds anything, with the number of its first line."""
    source = (line.rstrip(" ") + "\n" for line in islice(lines, start, None))
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            if row and (row[0].strip() or any(map(str.strip, row))):
                yield line, row
            line = start + reader.line_num + 1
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
    numbered = [cell for cell in header if cell] == [str(j) for j in range(sum(map(bool, header)))]
    if numeric and not numbered and all(is_number(c) or is_missing(c) for c in numeric):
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


def _without_totals(lines: list[str], separator: str, start: int) -> list[str]:
    """The lines, less a spreadsheet's closing row of totals, which would pass for an outlier."""
    filled = (i for i in range(len(lines) - 1, start, -1) if lines[i].strip(separator + ' \t"'))
    last = next(filled, None)
    if last is None:
        return lines
    first_cell = lines[last].lstrip(separator).partition(separator)[0]
    if not _TOTAL.fullmatch(first_cell.rstrip(' :"')):
        return lines
    if any(first_cell in line for line in lines[start:last]):
        return lines
    warn(f"Line {last + 1} is left out as a row of totals.")
    return lines[:last]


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
