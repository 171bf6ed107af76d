"""Displays: a fit as text, in the names and units of the table that it was fitted on."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxreg.core.hyper import hyperparameters
from jaxreg.core.text import printable

F = TypeVar("F")


class Spreads(NamedTuple):
    """How the training rows vary, in the table's units."""

    means: Float[np.ndarray, " d"]
    deviations: Float[np.ndarray, " d"]
    target_deviation: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Units:
    """How the arrays that a model saw relate to the table.

    The table's values are X * scales + offsets, and its target is y * target_scale + target_offset.

    Attributes:
        target: The target's name.
        features: The name of each column of X.
        factors: Those names for a formula: an indicator is bracketed, and a date is `days(name)`.
        levels: The levels of the table's column behind each column of X, or None if it has none.
        offsets: What was subtracted from each feature.
        scales: What each feature was then divided by.
        target_offset: What was subtracted from the target.
        target_scale: What the target was then divided by.
        decode_target: Maps predictions to the target's units.
        decode_linear: Maps a linear fit's coefficients and intercept to the table's units.
        spreads: The features' means and deviations, by which terms are ranked and rounded, or None
            if an equation is to be given in full.
    """

    target: str
    features: Sequence[str]
    factors: Sequence[str]
    levels: Sequence[Sequence[str] | None]
    offsets: Float[np.ndarray, " d"]
    scales: Float[np.ndarray, " d"]
    target_offset: float
    target_scale: float
    decode_target: Callable[[np.ndarray], np.ndarray]
    decode_linear: Callable[[np.ndarray, float], tuple[np.ndarray, float]]
    spreads: Spreads | None = None

    @property
    def unchanged(self) -> bool:
        """Whether the model saw the table's own units."""
        return bool(self.target_scale == 1 and (self.scales == 1).all() and not self.offsets.any())


class Listing(NamedTuple):
    """A text, and below it a table of numbers that may be cut short.

    Attributes:
        text: What the table means.
        header: The name of each column.
        rows: The numbers, with the most important row first.
    """

    text: str
    header: Sequence[str]
    rows: Float[np.ndarray, "rows columns"]


Display: TypeAlias = Callable[[F, Units], str | Listing]
"""`display(fitted, units)` describes a fit."""


def equation(left: str, intercept: float, terms: Iterable[tuple[str, float]]) -> str:
    """`left` = `intercept`, then a line for each named term whose coefficient is not 0.

    Args:
        left: The left-hand side, such as the target's name.
        intercept: The constant term.
        terms: The name and the coefficient of each other term.
    """
    lines = [f"{left} = {intercept:.10g}"]
    lines += [f"    {'-' if c < 0 else '+'} {abs(c):.10g} * {name}" for name, c in terms if c]
    return "\n".join(map(printable, lines))


class Term(NamedTuple):
    """A coefficient, times a product of features, each of which is given with its power."""

    name: str
    coefficient: float
    powers: Mapping[int, int]


def ranked_equation(left: str, intercept: float, terms: Sequence[Term], units: Units) -> str:
    """An `equation` whose terms are ranked by how much they vary, and have no needless digits.

    Each number keeps three digits, and as many more as keep its term right to about a thousandth of
    the target's deviation. Large terms that nearly cancel, as those of a date do, need many.
    """
    if units.spreads is None:
        return equation(left, intercept, [(term.name, term.coefficient) for term in terms])
    means, deviations, target_deviation = units.spreads
    sizes = np.hypot(means, deviations)

    def size(term: Term) -> float:
        return abs(term.coefficient) * math.prod(sizes[j] ** p for j, p in term.powers.items())

    def variation(term: Term) -> float:
        shares = [p * deviations[j] / sizes[j] for j, p in term.powers.items() if sizes[j]]
        return size(term) * math.hypot(*shares)

    # Behind a GLM's link, the terms are not in the target's units.
    unit = min(target_deviation, max(map(variation, terms), default=0))

    def rounded(value: float, size: float) -> float:
        # Rounding to k digits changes a number by a share of at most 5 / 10^k.
        needed = math.log10(np.clip(5000 * size / unit, 1e3, 1e10)) if unit > 0 else 10
        return float(f"{value:.{math.ceil(needed)}g}")

    ranked = sorted(terms, key=variation, reverse=True)
    shown = [(term.name, rounded(term.coefficient, size(term))) for term in ranked]
    return equation(left, rounded(intercept, abs(intercept)), shown)


def weighted_centers(
    text: str,
    units: Units,
    *,
    centers: ArrayLike,
    weights: ArrayLike,
    widths: ArrayLike | None = None,
) -> Listing:
    """The terms of a weighted sum over centres, heaviest first, without those of weight 0."""
    weights = np.asarray(weights) * units.target_scale
    heaviest = np.argsort(-np.abs(weights), stable=True)[: np.count_nonzero(weights)]
    leading = {"weight": weights} if widths is None else {"weight": weights, "width": widths}
    places = np.asarray(centers) * units.scales + units.offsets
    rows = np.column_stack([*leading.values(), places])
    return Listing(text, [*leading, *units.features], rows[heaviest])


def number(value: float | None, digits: int = 4) -> str:
    """A number to so many significant digits, with no exponent for everyday sizes."""
    if value is None or value != value:
        return ""
    return f"{value:.0f}" if 10**digits <= abs(value) + 0.5 < 1e12 else f"{value:.{digits}g}"


def setting_text(value: object) -> str:
    """A setting's value on one line. A kernel or a family shows its hyperparameters."""
    if isinstance(value, eqx.Module):
        settings = {name: leaf for name, (leaf, _) in hyperparameters(value).items()}
        return f"{type(value).__name__}({listed_settings(settings)})"
    if np.asarray(value).dtype.kind != "f":
        return str(value)
    return np.array2string(
        np.asarray(value), 10**6, formatter={"float_kind": lambda x: number(float(x))}
    )


def listed_settings(settings: Mapping[str, object]) -> str:
    """Settings as name=value, separated by commas."""
    return ", ".join(f"{name}={setting_text(value)}" for name, value in settings.items())
