"""Pieces of HTML in which users' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

from jaxreg.core.text import printable


def tag(name: str, text: object) -> str:
    return f"<{name}>{escape(printable(text))}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> str:
    lines = ["".join(tag("th", cell) for cell in header)]
    lines += ["".join(tag("td", cell) for cell in row) for row in rows]
    return f'<div><table class="{kind}"><tr>{"</tr><tr>".join(lines)}</tr></table></div>'
