"""The README's picture: the time of a fit against its rows, on a card and on that card's host."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxreg.runtime.atomic import atomic_write

_CARD, _HOST = "jaxreg", "jaxreg on the CPU"
_LINES = {
    _CARD: {"color": "#0072b2", "marker": "o", "label": "jaxreg on the card"},
    _HOST: {"color": "#d55e00", "marker": "s", "label": "jaxreg on the host's CPU"},
    "scikit-learn": {"color": "0.5", "marker": "^", "linestyle": ":", "label": "scikit-learn"},
    "torch": {"color": "#009e73", "marker": "v", "linestyle": ":", "label": "torch on the card"},
}
_PANELS_A_ROW = 4


def draw(results: list[dict[str, Any]], path: Path) -> None:
    """A panel for each case that was timed on both."""
    cases = [
        case
        for case in results
        if {_CARD, _HOST} <= {entrant["name"] for entrant in case["entrants"] if "sizes" in entrant}
    ]
    if not cases:
        return
    rows = math.ceil(len(cases) / _PANELS_A_ROW)
    figure = Figure(figsize=(10, 0.8 + 2.4 * rows), layout="constrained")
    lines = {}
    for number, case in enumerate(cases):
        axes = figure.add_subplot(rows, _PANELS_A_ROW, number + 1)
        for entrant in case["entrants"]:
            name = entrant["name"]
            style = _LINES.get(name) or _LINES.get(name.split()[0])
            if style and "sizes" in entrant:
                points = [(size["rows"], size["fit"]) for size in entrant["sizes"]]
                (lines[style["label"]],) = axes.loglog(*zip(*points, strict=True), **style)
        axes.set(title=case["name"].removeprefix("gpu-"), xlabel="rows")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("seconds of a warm fit", fontsize=10)
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("; ".join(dict.fromkeys(case["machine"] for case in cases)), fontsize=10)
    with atomic_write(path, "wb") as file:
        figure.savefig(file, format="png", dpi=110)
