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


def preformatted(lines: Iterable[str]) -> str:
    text = "\n".join(escape(printable(line)) for line in lines)
    return f"<pre>{text}</pre>"


def notebook_output(parts: Iterable[str]) -> str:
    # A notebook would otherwise typeset what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
