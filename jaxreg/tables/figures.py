"""The picture of an explanation."""

import io
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from jaxreg import plot

if TYPE_CHECKING:
    from jaxreg.tables.explanation import Explanation

_MOST_BARS = 20
_PANELS_A_ROW = 3
_PANEL_HEIGHT = 2.5


class _ShownFigure(Figure):
    """A notebook draws a plain `Figure` only once pyplot has made one."""

    def _repr_png_(self) -> bytes:
        data = io.BytesIO()
        self.savefig(data, format="png")
        return data.getvalue()


def explanation_figure(explanation: "Explanation") -> Figure:
    """The leading importances, above the partial dependences, which share their vertical scale."""
    names = explanation.columns[:_MOST_BARS]
    dependences = explanation.dependences
    panel_rows = -(-len(dependences) // _PANELS_A_ROW)
    heights = [0.8 + 0.25 * len(names), _PANEL_HEIGHT * panel_rows][: 1 + bool(dependences)]
    figure = _ShownFigure((9, sum(heights)), layout="constrained")
    parts = np.ravel(figure.subfigures(len(heights), height_ratios=heights, squeeze=False))
    plot.importance(
        explanation.rises[:_MOST_BARS],
        explanation.spreads[:_MOST_BARS],
        names,
        error=explanation.metric.upper(),
        ax=parts[0].subplots(),
    )
    if not dependences:
        return figure
    width = min(len(dependences), _PANELS_A_ROW)
    axes = parts[1].subplots(panel_rows, width, sharey=True, squeeze=False).ravel()
    for place, (ax, dependence) in enumerate(zip(axes, dependences, strict=False)):
        curve = dependence.to_series()
        name, target = dependence.column.name, explanation.target
        plot.partial_dependence(curve.index, curve, name=name, target=target, ax=ax)
        if place % width:
            ax.set_ylabel("")
    for ax in axes[len(dependences) :]:
        ax.remove()
    return figure
