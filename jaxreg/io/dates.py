"""Dates as people and spreadsheets write them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxreg.io.cells import Cells
from jaxreg.io.numerals import is_missing, sample_filled

_TIME = r"((?:,? |T)\d\d?:.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d\d?\1\d\d?{_TIME}|(?:19|20)\d\d-(?:0[1-9]|1[0-2])")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|(?<=/)\d\d){_TIME}")
_WORDED = re.compile(
    rf"(?:\d\d?[ -]{_MONTH}[ -](?:\d\d)?\d\d|{_MONTH}[ -](?:\d\d?,? )?\d{{4}}){_TIME}", re.I
)


def _is_date(text: str) -> bool:
    return any(form.fullmatch(text) for form in (_YEAR_FIRST, _YEAR_LAST, _WORDED))


def mostly_dates(texts: Sequence[str]) -> bool:
    """Whether more than half of the cells that hold anything are written like dates."""
    votes = [_is_date(text.strip()) for text in sample_filled(texts)]
    return 2 * sum(votes) > len(votes)


def read_dates(cells: Cells, dayfirst: bool | None) -> tuple[np.ndarray, np.ndarray]:
    """A column's instants in UTC, and which cells are neither dates nor gaps."""
    codes, texts = cells.distinct()
    texts = [text.strip() for text in texts]
    year_last = {i: match for i, text in enumerate(texts) if (match := _YEAR_LAST.fullmatch(text))}
    if year_last and dayfirst is None:
        first = cells.cite(int(np.argmax(codes == min(year_last))))
        dayfirst = _is_dayfirst(list(year_last.values()), first)
    for i, match in year_last.items():
        day, month = (match[1], match[3]) if dayfirst else (match[3], match[1])
        year = match[4] if len(match[4]) == 4 else ("19" if match[4] >= "69" else "20") + match[4]
        # Left alone, the lenient parser below would swap an impossible month with the day.
        texts[i] = f"{year}-{month:0>2}-{day:0>2}{match[5] or ''}" if int(month) <= 12 else "x"
    dated = np.array([text if _is_date(text) else None for text in texts], dtype=object)
    values = to_instants(dated, "ISO8601")
    rest = np.isnat(values)
    values[rest] = to_instants(dated[rest], "mixed")
    stray = np.isnat(values) & ~np.array([is_missing(text) for text in texts])
    return values[codes], stray[codes]


def _is_dayfirst(dates: list[re.Match[str]], example: str) -> bool:
    # No country writes the month first between dots.
    if any(int(date[1]) > 12 or date[2] == "." for date in dates):
        return True
    if any(int(date[3]) > 12 for date in dates):
        return False
    raise ValueError(
        f"{example} could start with the day or the month. Set dayfirst=True or dayfirst=False."
    )


def to_instants(values: object, form: str | None = None) -> np.ndarray:
    """Microsecond instants in UTC, with NaT for what does not fit the strftime format `form`."""
    parsed = pd.DatetimeIndex(pd.to_datetime(values, format=form, utc=True, errors="coerce"))
    return parsed.tz_localize(None).to_numpy().astype("datetime64[us]")
