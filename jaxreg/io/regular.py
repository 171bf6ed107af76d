"""The quick way through a delimited file that has exactly one full row on each line.

pandas parses numbers many times faster than Python does, but it pads short rows and forgets
lines and spellings. So it is trusted only where none of that can matter.
"""

import csv
import io
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

_GAPS = ["", "NA", "N/A", "NaN", "nan", "null", "NULL", "?"]
# pandas rounds correctly from 3.1 on, and before that only when asked.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}


def read_regular(
    lines: list[str], separator: str, decimal: str, width: int, numeric: Collection[int]
) -> list[np.ndarray] | None:
    """The columns: floats for most of those in `numeric`, and text for the others.

    None means that something is irregular, and that the careful reader must find out what.
    """
    data = "\n".join(["", *lines, ""]).encode()
    edge = f'[{re.escape(separator)}\n" ]'
    if re.search(rf"0(?<={edge}0)\d+{edge}".encode(), data):
        # Somewhere there is a code like "007", which only its text tells from a number.
        first = next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        numeric = [j for j in numeric if j < len(first) and decimal in first[j]]
    try:
        frame = pd.read_csv(
            io.BytesIO(data),
            sep=separator,
            decimal=decimal,
            header=None,
            skiprows=1,
            dtype={j: np.float64 if j in numeric else object for j in range(width)},
            na_values=dict.fromkeys(numeric, _GAPS),
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            engine="c",
            **_EXACT,
        )
    except ValueError:
        return None
    if frame.shape != (len(lines), width):
        return None
    columns = [frame[j].to_numpy() for j in range(width)]
    if any(np.isinf(columns[j]).any() for j in numeric):
        return None
    # A row that is short or blank looks like a full one whose last cell is empty.
    last = columns[-1]
    doubtful = (lines[i] for i in np.flatnonzero(pd.isna(last) | (last == "")))
    rows = csv.reader(doubtful, delimiter=separator, skipinitialspace=True)
    return columns if all(len(row) == width and any(map(str.strip, row)) for row in rows) else None
