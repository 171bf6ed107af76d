"""Pictures of fits. Each function draws on `ax`, or on a new figure, and returns the axes.

Names are drawn as plain text: a dollar sign in one starts no formula.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.patches import Circle

from jaxreg.core.base import Fitted
from jaxreg.core.capabilities import HasEvidenceTrace, HasHistory, has_intervals
from jaxreg.core.checks import Input
from jaxreg.core.columns import matched
from jaxreg.core.text import printable
from jaxreg.models import tree_rules
from jaxreg.models.correlation import pearson
from jaxreg.models.rbf import RBFLayer, RBFNetworkFit
from jaxreg.models.rvr_fit import RVRFit
from jaxreg.models.svr import SVRFit
from jaxreg.models.tree_base import TreeFit

__all__ = [
    "coefficient_paths",
    "correlation_map",
    "fit_1d",
    "history",
    "importance",
    "influence",
    "partial_dependence",
    "predicted_against_true",
    "receptive_fields",
    "residuals",
    "tree",
]

_MOST_POINTS = 5000
_MOST_NAMES = 40


def plain(text: object, most: int = 40) -> str:
    """`text` as matplotlib must be given it to draw it as it is, on one line, and not too long."""
    line = printable(text)
    return (line if len(line) <= most else line[: most - 1] + "…").replace("$", r"\$")


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    return ax


def _names(names: Sequence[str] | None, count: int) -> list[str]:
    if names is not None and len(names) != count:
        raise ValueError(f"There are {len(names)} names for {count} columns.")
    return [plain(name) for name in ([f"x{j}" for j in range(count)] if names is None else names)]


def _vectors(*arrays: Input) -> list[np.ndarray]:
    """Equally long vectors, thinned evenly to as many points as a picture can show."""
    vectors = [np.asarray(a, float) for a in arrays]
    if any(v.ndim == 0 or v.size != len(v) or len(v) != len(vectors[0]) for v in vectors):
        raise ValueError(f"Expected one value a row in each; got {[v.shape for v in vectors]}.")
    return [v.ravel()[:: max(-(-len(v) // _MOST_POINTS), 1)] for v in vectors]


def _dots(ax: Axes, x: np.ndarray, y: np.ndarray, color: str | None = None) -> None:
    ax.scatter(x, y, color=color, s=12, alpha=0.6, linewidths=0)


def _band(ax: Axes, x: np.ndarray, low: Input, high: Input, *, label: str) -> None:
    ax.fill_between(x, low, high, label=label, color="C0", alpha=0.2, linewidth=0)


def fit_1d(
    fitted: Fitted,
    X: Input,
    y: Input,
    *,
    limits: tuple[float, float] | None = None,
    level: float = 0.9,
    ax: Axes | None = None,
    **options: object,
) -> Axes:
    """A fit of one feature with its data, its tube or its interval, and rings around its vectors.

    Args:
        fitted: A fit of one feature and one target.
        X: The rows that it was fitted on.
        y: Their targets.
        limits: The range of x to draw; by default that of X.
        level: The share of new targets that the interval should hold.
        ax: The axes to draw on; by default those of a new figure.
        **options: Passed to `predict_interval`, such as `include_noise`.
    """
    if fitted.n_features != 1:
        raise ValueError(f"fit_1d draws a fit of one feature, not of {fitted.n_features}.")
    x, target = np.ravel(X), np.ravel(y)
    start, stop = limits or (x.min(), x.max())
    grid = np.linspace(start, stop, 400)
    mean = np.asarray(fitted.predict(grid[:, None]))
    shown_x, shown_y = _vectors(X, y)
    ax = _axes(ax)
    _dots(ax, shown_x, shown_y, color="0.35")
    ax.plot(grid, mean, color="C0", label="fit")
    if isinstance(fitted, SVRFit):
        half = float(fitted.epsilon)
        _band(ax, grid, mean - half, mean + half, label=f"tube, ±{half:.2g}")
    elif has_intervals(fitted):
        low, high = fitted.predict_interval(grid[:, None], level, **options)
        _band(ax, grid, low, high, label=f"{level:.0%} interval")
    if isinstance(fitted, SVRFit | RVRFit):
        rows = fitted.support if isinstance(fitted, SVRFit) else fitted.relevance
        if (rows >= len(x)).any() or not np.allclose(x[rows], fitted.centers[: len(rows), 0]):
            raise ValueError("X must be the rows that the model was fitted on.")
        label = f"{len(rows)} vector{'s' * (len(rows) != 1)}"
        ax.scatter(x[rows], target[rows], s=50, facecolors="none", edgecolors="C3", label=label)
    ax.set(xlabel="x", ylabel="y")
    ax.legend(fontsize="small")
    return ax


def residuals(y: Input, prediction: Input, *, name: str = "y", ax: Axes | None = None) -> Axes:
    """y - prediction against the prediction.

    Args:
        y: The targets.
        prediction: Their predictions.
        name: The target's name, for the labels.
        ax: The axes to draw on; by default those of a new figure.
    """
    y, prediction = _vectors(y, prediction)
    ax = _axes(ax)
    _dots(ax, prediction, y - prediction)
    ax.axhline(0, color="0.3", linewidth=1)
    ax.set(xlabel=f"predicted {plain(name)}", ylabel="residual")
    return ax


def predicted_against_true(
    y: Input, prediction: Input, *, name: str = "y", ax: Axes | None = None
) -> Axes:
    """The predictions against y, with the line on which they would be equal.

    Args:
        y: The targets.
        prediction: Their predictions.
        name: The target's name, for the labels.
        ax: The axes to draw on; by default those of a new figure.
    """
    y, prediction = _vectors(y, prediction)
    ax = _axes(ax)
    _dots(ax, y, prediction)
    ax.axline((float(np.nanmean(y)),) * 2, slope=1, color="0.3", linewidth=1)
    ax.set(xlabel=plain(name), ylabel=f"predicted {plain(name)}")
    return ax


def influence(
    effects: Input,
    labels: Sequence[object] | None = None,
    *,
    named: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """Each row's effect on a validation loss, from `jaxreg.influence`. Harmful rows point up.

    Args:
        effects: One for each training row.
        labels: A name for each row, such as a data frame's index; by default its number.
        named: How many of the most harmful rows are named.
        ax: The axes to draw on; by default those of a new figure.
    """
    effects = np.asarray(effects, float)
    if effects.ndim != 1 or not np.isfinite(effects).all():
        raise ValueError(f"effects must be one finite number a row; got shape {effects.shape}.")
    names = list(range(len(effects)) if labels is None else labels)
    if len(names) != len(effects):
        raise ValueError(f"There are {len(names)} labels for {len(effects)} rows.")
    # The largest effects are the point of the picture, so it is the small ones that are left out.
    shown = np.sort(np.argsort(-np.abs(effects))[:_MOST_POINTS])
    colours = np.where(effects[shown] > 0, "C3", "C0").tolist()
    ax = _axes(ax)
    ax.vlines(shown, 0, effects[shown], colors=colours, linewidth=0.8)
    ax.axhline(0, color="0.3", linewidth=1)
    for row in np.argsort(-effects)[: max(named, 0)]:
        if effects[row] > 0:
            name, tip = plain(names[row]), (row, effects[row])
            ax.annotate(name, tip, (0, 2), textcoords="offset points", ha="center", size="x-small")
    ax.margins(y=0.08)
    ax.set(xlabel="training row", ylabel="effect on the validation loss")
    return ax


def importance(
    rises: Input,
    spreads: Input,
    names: Sequence[str] | None = None,
    *,
    error: str = "error",
    ax: Axes | None = None,
) -> Axes:
    """A bar for each input's permutation importance, with the most important at the top.

    Args:
        rises: How much the error rises when each input is shuffled.
        spreads: The standard deviation of each rise.
        names: A name for each input; by default x0, x1 and so on.
        error: The error's name, for the label.
        ax: The axes to draw on; by default those of a new figure.
    """
    rises, spreads = _vectors(rises, spreads)
    labels, order = _names(names, len(rises)), np.argsort(-rises, stable=True)
    ax = _axes(ax)
    ax.barh(range(len(order)), rises[order], xerr=spreads[order], ecolor="0.2", alpha=0.8)
    ax.axvline(0, color="0.3", linewidth=1)
    ax.set_yticks(range(len(order)), [labels[j] for j in order])
    ax.set(xlabel=f"rise in {plain(error)} when shuffled", ylim=(len(order) - 0.4, -0.6))
    return ax


def partial_dependence(
    values: Input, predictions: Input, *, name: str = "x", target: str = "y", ax: Axes | None = None
) -> Axes:
    """The mean prediction against one input: a curve for numbers or dates, and dots for levels.

    Args:
        values: The values that the input was set to.
        predictions: The mean prediction at each.
        name: The input's name, for the label.
        target: The target's name, for the label.
        ax: The axes to draw on; by default those of a new figure.
    """
    values = np.asarray(values)
    places, predictions = _vectors(np.arange(len(values)), predictions)
    ax = _axes(ax)
    if values.dtype.kind in "OUS":
        labels = [plain(level, 14) for level in values]
        ax.plot(places, predictions, "o")
        ax.set_xticks(places, labels, fontsize="small")
        if len(labels) * max(map(len, labels), default=0) > 30:
            ax.set_xticks(places, labels, rotation=45, ha="right", rotation_mode="anchor")
        ax.set_xlim(-0.5, len(labels) - 0.5)
    else:
        ax.plot(values, predictions, marker=".")
        if values.dtype.kind == "M":
            ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        else:
            ax.locator_params(axis="x", nbins=4, integer=not (values % 1).any())
    ax.grid(axis="y", color="0.9")
    ax.set(xlabel=plain(name, 30), ylabel=f"predicted {plain(target, 20)}")
    return ax


def correlation_map(
    X: Input, names: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Pearson's correlation of each pair of columns.

    Args:
        X: An array or a data frame.
        names: A name for each column; by default a frame's own, or x0, x1 and so on.
        ax: The axes to draw on; by default those of a new figure.
    """
    R = np.asarray(pearson(X))
    labels = _names(getattr(X, "columns", None) if names is None else names, len(R))
    ax = _axes(ax)
    ax.figure.colorbar(ax.imshow(R, cmap="RdBu_r", vmin=-1, vmax=1), ax=ax, label="correlation")
    if len(R) <= _MOST_NAMES:
        size = "small" if len(R) <= 20 else "xx-small"
        ax.set_xticks(range(len(R)), labels, rotation=45, ha="right", fontsize=size)
        ax.set_yticks(range(len(R)), labels, fontsize=size)
    if len(R) <= 10:
        for (i, j), r in np.ndenumerate(R):
            colour = "white" if abs(r) > 0.6 else "black"
            ax.text(j, i, f"{r:.2f}", ha="center", va="center", color=colour, fontsize="x-small")
    return ax


def coefficient_paths(
    alphas: Input, coef: Input, names: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Each feature's coefficient against alpha, from `lasso_path`'s `alphas` and `coef`.

    The legend names the ten that reach furthest from 0.

    Args:
        alphas: The penalties.
        coef: A row for each feature, and a column for each alpha.
        names: A name for each feature; by default x0, x1 and so on.
        ax: The axes to draw on; by default those of a new figure.
    """
    alphas, coef = np.asarray(alphas), np.asarray(coef)
    if coef.ndim != 2 or coef.shape[1:] != alphas.shape:
        raise ValueError(f"coef must have shape (features, {alphas.size}); got {coef.shape}.")
    labels = _names(names, len(coef))
    order = np.argsort(alphas)
    ax = _axes(ax)
    ranked = np.argsort(-np.abs(coef).max(axis=1))
    if len(coef) > 10:
        ax.plot(alphas[order], coef[ranked[10:]].T[order], color="0.8", linewidth=0.5)
    lines = ax.plot(alphas[order], coef[ranked[:10]].T[order])
    ax.legend(lines, [labels[j] for j in ranked[:10]], fontsize="x-small")
    ax.set(xscale="log", xlabel="alpha", ylabel="coefficient")
    return ax


def receptive_fields(
    network: RBFNetworkFit | RBFLayer, X: Input, *, ax: Axes | None = None
) -> Axes:
    """An RBF network's units: their responses to one feature, or their widths in two.

    Args:
        network: A fitted network of one or two features, or its layer.
        X: Rows, which set the range and, with two features, are drawn.
        ax: The axes to draw on; by default those of a new figure.
    """
    layer = network.network if isinstance(network, RBFNetworkFit) else network
    X = np.asarray(matched(X, network.column_names) if isinstance(network, Fitted) else X)
    centers = np.asarray(layer.centers)
    if centers.shape[1] > 2 or X.shape[1:] != centers.shape[1:]:
        raise ValueError("receptive_fields draws a network of one or two features, with such rows.")
    ax = _axes(ax)
    if centers.shape[1] == 1:
        grid = np.linspace(X.min(), X.max(), 400)
        ax.plot(grid, layer.activations(grid[:, None]), linewidth=1)
        ax.set(xlabel="x", ylabel="response")
        return ax
    first, second = _vectors(*X.T)
    _dots(ax, first, second, color="0.35")
    ax.scatter(*centers.T, marker="+", color="C3")
    for centre, width in zip(centers, np.asarray(layer.widths), strict=True):
        ax.add_patch(Circle(centre, width, facecolor=("C0", 0.1), edgecolor="C0"))
    ax.set(xlabel="x0", ylabel="x1", aspect="equal")
    ax.autoscale_view()
    return ax


def tree(
    fitted: TreeFit,
    names: Sequence[str] | None = None,
    levels: tree_rules.Levels = None,
    *,
    max_depth: int = 3,
    ax: Axes | None = None,
) -> Axes:
    """The top of a tree. A row that passes a test goes left.

    Args:
        fitted: A regression tree or a model tree.
        names: A name for each feature; by default x0, x1 and so on.
        levels: The names of each nominal feature's codes, as for the fit's `rules`.
        max_depth: How many tests deep to draw.
        ax: The axes to draw on; by default those of a new figure.
    """
    _names(names, fitted.n_features)
    left, right = np.asarray(fitted.left), np.asarray(fitted.right)
    label = tree_rules.node_labels(fitted, names, levels)
    ax = _axes(ax)
    leaves = 0

    def draw(node: int, depth: int) -> float:
        """Draw a subtree, with its leaves in the next free places, and return its root's x."""
        nonlocal leaves
        if left[node] < 0 or depth == max_depth:
            x = float(leaves)
            leaves += 1
            text = label(node) if left[node] < 0 else ["…"]
            colour = "#e3f0fa"
        else:
            below = [draw(child[node], depth + 1) for child in (left, right)]
            x = sum(below) / 2
            text = label(node)
            colour = "white"
            ax.plot([below[0], x, below[1]], [depth + 1, depth, depth + 1], color="0.5")
        box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "0.5"}
        lines = "\n".join(map(plain, text))
        ax.text(x, depth, lines, ha="center", va="center", fontsize="x-small", bbox=box)
        return x

    draw(0, 0)
    ax.set(xlim=(-0.6, leaves - 0.4), ylim=(max(ax.dataLim.y1, 0) + 0.5, -0.3))
    ax.set_axis_off()
    return ax


def history(fitted: Fitted, *, ax: Axes | None = None) -> Axes:
    """A network's training and validation error by epoch, or an RVR's evidence by step.

    Args:
        fitted: The fit of an `MLP`, a jointly trained `RBFNetwork`, an `RVR` or a `SparseBayes`.
        ax: The axes to draw on; by default those of a new figure.
    """
    if isinstance(fitted, HasEvidenceTrace):
        ax = _axes(ax)
        trace = np.asarray(fitted.evidence_trace)[: int(fitted.info.n_iter)]
        ax.plot(np.arange(len(trace)) + 1, trace)
        ax.set(xlabel="step", ylabel="log evidence")
        return ax
    if not isinstance(fitted, HasHistory) or (record := fitted.history) is None:
        raise ValueError("Only an MLP, a jointly trained RBFNetwork and an RVR have a history.")
    ax = _axes(ax)
    ax.plot(record.training, label="training")
    ax.plot(record.validation, label="validation")
    ax.axvline(int(record.best_epoch), color="0.5", linestyle=":", label="best epoch")
    ax.set(xlabel="epoch", ylabel="mean squared error", yscale="log")
    ax.legend(fontsize="small")
    return ax
