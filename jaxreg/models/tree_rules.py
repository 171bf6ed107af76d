"""Print a fitted tree as rules."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxreg.core.text import printable

if TYPE_CHECKING:
    from jaxreg.models.tree_base import TreeFit

_Names: TypeAlias = Sequence[str]
Levels: TypeAlias = (
    Mapping[int, _Names]
    | Mapping[str, _Names]
    | Mapping[int | str, _Names]
    | Sequence[_Names | None]
    | None
)
"""The names of each nominal column's codes, by the column's number or name."""

_EXACT_DIGITS = 17
"""These tell any two floats apart."""


class LeafEquations(NamedTuple):
    """The parts of `clip(value + coef·(x - anchor), low, high)`, with `fill` for a missing x."""

    coef: Float[Array, "nodes d"]
    anchor: Float[Array, "nodes d"]
    low: Float[Array, " nodes"]
    high: Float[Array, " nodes"]
    fill: Float[Array, " d"]


@dataclasses.dataclass(frozen=True)
class _Range:
    """What the tests on a path allow of one feature: low <= x < high, or the given codes."""

    low: float = -math.inf
    high: float = math.inf
    codes: frozenset[int] | None = None
    missing: bool = True


def _paths(tree: "TreeFit", exact: bool) -> Iterator[tuple[int, dict[int, _Range]]]:
    """Each leaf, from left to right, with the merged tests that lead to it."""
    stack: list[tuple[int, dict[int, _Range]]] = [(0, {})]
    while stack:
        node, ranges = stack.pop()
        if tree.left[node] < 0:
            yield node, ranges
            continue
        for child, is_left in ((tree.right[node], False), (tree.left[node], True)):
            j, allowed = _narrowed(tree, node, ranges, is_left=is_left, exact=exact)
            stack.append((int(child), ranges | {j: allowed}))


def _narrowed(
    tree: "TreeFit", node: int, ranges: dict[int, _Range], *, is_left: bool, exact: bool
) -> tuple[int, _Range]:
    """The feature that a node tests, and what is left of its range on one side."""
    j = int(tree.feature[node])
    threshold = _threshold(tree.threshold[node], tree.margin[node], exact)
    old = ranges.get(j, _Range())
    low, high = old.low, old.high
    codes = None
    if j in tree.nominal:
        n_levels = np.isfinite(tree.levels[tree.nominal.index(j)]).sum()
        bits = np.unpackbits(tree.left_levels[node], count=n_levels, bitorder="little")
        codes = frozenset(np.flatnonzero(bits == is_left).tolist())
        codes = codes if old.codes is None else codes & old.codes
    elif is_left:
        high = min(high, threshold)
    else:
        low = max(low, threshold)
    return j, _Range(low, high, codes, old.missing and bool(tree.missing_left[node]) == is_left)


def _shortest(value: float, slack: float = 0) -> str:
    """The decimal with the fewest digits that is within `slack` of `value`."""
    if abs(value) <= slack:
        return "0"
    rounded = (float(f"{value:.{places}e}") for places in range(_EXACT_DIGITS))
    return repr(next((r for r in rounded if abs(r - value) <= slack), value)).removesuffix(".0")


def _threshold(value: Array, margin: Array, exact: bool) -> float:
    """The short decimal that a threshold stands for, or else the exact point where rows part."""
    if exact or not np.isfinite(value):
        return float(value - margin)
    short = _shortest(float(value), abs(float(margin)))
    digits = short.partition("e")[0].replace(".", "").strip("-0")
    return float(short if len(digits) <= np.finfo(value.dtype).precision - 1 else value - margin)


def _set_member(label: str) -> str:
    """A level as it stands between braces: in quotes if its ends would not be clear."""
    clear = label and label == label.strip() and not set(label) & set(",{}")
    return printable(label) if clear else repr(label)


class _Writer:
    """The parts of a tree's rules, with numbers rounded to `digits`."""

    def __init__(self, tree: "TreeFit", names: Sequence[str], levels: Levels, digits: int) -> None:
        self.tree = tree
        self.equations = tree._equations()
        self.names = [printable(name) for name in names]
        self.digits = digits
        self.precision = 0.5 * 10.0 ** (1 - digits)
        self.labels = {j: self._labels(j, names[j], levels) for j in tree.nominal}

    def _labels(self, j: int, name: str, levels: Levels) -> list[str]:
        padded = self.tree.levels[self.tree.nominal.index(j)]
        values = padded[np.isfinite(padded)].tolist()
        if isinstance(levels, Mapping):
            by_column: dict[object, _Names] = dict(levels.items())
            given = by_column.get(j, by_column.get(name))
        else:
            given = None if levels is None else levels[j]
        if given is None:
            return [_shortest(value) for value in values]
        if unnamed := [v for v in values if v not in range(len(given))]:
            raise ValueError(
                f"levels names {len(given)} levels of {self.names[j]}, which has the code "
                f"{unnamed[0]:g}."
            )
        return [_set_member(str(given[int(value)])) for value in values]

    def condition(self, j: int, allowed: _Range) -> str:
        name = self.names[j]
        low, high = allowed.low, allowed.high
        under, over, above = "<", ">=", "<="
        if (self.tree.margin < 0).any():
            under, over, above = "<=", ">", "<"
        if low >= high or allowed.codes == frozenset():
            return f"{name} is missing"
        if allowed.codes is not None:
            text = f"{name} in {{{', '.join(self.labels[j][i] for i in sorted(allowed.codes))}}}"
        elif low == -math.inf and high == math.inf:
            return f"{name} is not missing"
        elif low == -math.inf:
            text = f"{name} {under} {_shortest(high)}"
        elif high == math.inf:
            text = f"{name} {over} {_shortest(low)}"
        else:
            text = f"{_shortest(low)} {above} {name} {under} {_shortest(high)}"
        shown = allowed.missing and self.tree.had_missing[j]
        return f"({text} or {name} is missing)" if shown else text

    def number(self, value: float | Array, spread: float) -> str:
        """`value` to the precision of `spread`, or of itself if that is finer."""
        return _shortest(
            float(value), self.precision / 10 * min(abs(float(value)), spread or math.inf)
        )

    def range_of_predictions(self) -> float:
        leaves = self.tree.weight > 0
        if self.equations is None:
            low = high = self.tree.value
        else:
            low, high = self.equations.low, self.equations.high
        return float(high[leaves].max()) - float(low[leaves].min())

    def equation(self, leaf: int, spread: float) -> str:
        value = self.tree.value[leaf]
        if self.equations is None:
            return self.number(value, spread)
        coef, anchor = self.equations.coef[leaf], self.equations.anchor[leaf]
        low, high = self.equations.low[leaf], self.equations.high[leaf]
        if not coef.any():
            return self.number(float(np.clip(value, low, high)), spread)
        slopes = {j: float(f"{coef[j]:.{self.digits}g}") for j in np.flatnonzero(coef).tolist()}
        # The intercept makes up for the rounding of the slopes, which an offset would magnify.
        shifts = [-b * float(anchor[j]) for j, b in slopes.items()]
        text = self.number(math.fsum([value, *shifts]), spread)
        for j, b in slopes.items():
            text += f" {'-' if b < 0 else '+'} {_shortest(abs(b))} * {self.names[j]}"
        return f"clip({text}, {self.number(low, spread)}, {self.number(high, spread)})"

    def fills(self) -> list[str]:
        """A line for each feature of an equation that was sometimes missing."""
        tree, equations = self.tree, self.equations
        if equations is None:
            return []
        anchors = equations.anchor[tree.weight > 0]
        return [
            f"In the equations, a missing {self.names[j]} counts as "
            f"{self.number(equations.fill[j], float(np.ptp(anchors[:, j])))}."
            for j in np.flatnonzero(tree.had_missing & equations.coef.any(axis=0)).tolist()
        ]


def _as_names(names: Sequence[object] | None, d: int) -> list[str]:
    return [f"x{j}" for j in range(d)] if names is None else [str(name) for name in names]


def write(
    tree: "TreeFit", names: Sequence[str] | None, levels: Levels, *, target_name: str, digits: int
) -> str:
    """The text of `TreeFit.rules`, for a fit that holds NumPy arrays."""
    d = tree.n_features
    names = _as_names(names, d)
    if len(names) != d:
        raise ValueError(f"feature_names has {len(names)} names, but the tree has {d} features.")
    if not (levels is None or isinstance(levels, Mapping) or len(levels) == d):
        raise ValueError(f"levels must be a mapping, or have an entry for each of {d} features.")
    if not isinstance(digits, Integral) or digits < 1:
        raise ValueError(f"digits must be an integer of at least 1; got {digits!r}.")
    if tree.info.failed:
        raise ValueError(f"The fit failed, and has no rules. {tree.info.message}")
    writer = _Writer(tree, names, levels, min(digits, _EXACT_DIGITS))
    spread = writer.range_of_predictions()
    rules = []
    for number, (leaf, ranges) in enumerate(_paths(tree, digits >= _EXACT_DIGITS), 1):
        tests = " and ".join(writer.condition(j, allowed) for j, allowed in ranges.items())
        rules.append(
            f"Rule {number} (n = {tree.weight[leaf]:.7g})\n"
            + (f"  if {tests}\n  then " if tests else "  ")
            + f"{printable(target_name)} = {writer.equation(leaf, spread)}"
        )
    return "\n\n".join([*rules, *filter(None, ["\n".join(writer.fills())])])


def node_labels(
    fitted: "TreeFit", names: Sequence[object] | None, levels: Levels
) -> Callable[[int], list[str]]:
    """Short lines for a picture of each node: the test that leads left, or a leaf's prediction."""
    tree = jax.device_get(fitted)
    writer = _Writer(tree, _as_names(names, tree.n_features), levels, digits=3)

    def label(node: int) -> list[str]:
        if tree.left[node] >= 0:
            j, allowed = _narrowed(tree, node, {}, is_left=True, exact=False)
            short = dataclasses.replace(allowed, high=float(f"{allowed.high:.6g}"))
            return [writer.condition(j, short)]
        value = tree.value[node]
        terms = []
        if writer.equations is not None:
            slopes = writer.equations.coef[node]
            value -= slopes @ writer.equations.anchor[node]
            terms = [f"{slopes[j]:+.3g} {writer.names[j]}" for j in np.flatnonzero(slopes)]
        shown = terms if len(terms) <= 4 else [*terms[:3], f"and {len(terms) - 3} more terms"]
        return [f"{value:.4g}", *shown, f"n = {tree.weight[node]:.7g}"]

    return label
