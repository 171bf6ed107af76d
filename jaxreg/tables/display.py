"""A `TableModel`'s fit, described by the display that was registered for it."""

import dataclasses
import re

import equinox as eqx
import jax

from jaxreg import registry
from jaxreg.core.base import Fitted
from jaxreg.io.encoder import Encoder, Feature
from jaxreg.io.formula import FormulaEncoder
from jaxreg.registry.displays import Listing, Spreads, Units, listed_settings
from jaxreg.tables import markup
from jaxreg.tables.table_model import TableModel

_MOST_LINES = 60


def display(model: TableModel, exact: bool = False) -> str | Listing:
    """The fit in the table's names and units or, if it has no display, its fields.

    Unless it is to be `exact`, an equation's terms are ranked and rounded.
    """
    describe = registry.display_of(model.fitted, model.name)
    if describe is None:
        return eqx.tree_pformat(model.fitted)
    units = _units(model.encoder)
    spreads = None if exact else _spreads(model, units)
    target = model.scale.label(units.target)
    return describe(model.fitted, dataclasses.replace(units, target=target, spreads=spreads))


def heading(model: TableModel) -> list[str]:
    """Lines on what the model predicts from what, its settings, and what to know of its fit."""
    layout = model.encoder.layout
    inputs = ", ".join(column.name for column in layout.columns)
    lines = [f"{model.name}: {model.formula or f'{layout.target} from {inputs}'}"]
    if model.settings:
        lines.append(f"settings: {listed_settings(model.settings)}")
    lines += model.notes
    if isinstance(model.fitted, Fitted) and model.fitted.info.status:
        lines.append(model.fitted.info.message)
    return lines


def calibration_note(model: TableModel) -> str:
    """Whether the model has intervals, and from how many rows."""
    if model.calibration is None:
        return "This model has no calibration, and so no intervals or importances."
    return f"Intervals are calibrated on {model.calibration.rows:,} held-out rows."


def as_html(model: TableModel) -> str:
    """What a notebook shows: the heading, the start of the fit's display, and the importances."""
    with jax.enable_x64(True):
        body = display(model)
    lines, hidden = shortened(body.text if isinstance(body, Listing) else body, _MOST_LINES)
    if hidden:
        lines.append(f"... and {hidden:,} more lines")
    parts = [markup.tag("p", line) for line in heading(model)]
    parts.append(markup.preformatted(lines))
    if model.explanation is not None:
        parts.append(markup.table(*model.explanation.cells()))
    return markup.notebook_output([*parts, markup.tag("p", calibration_note(model))])


def _spreads(model: TableModel, units: Units) -> Spreads | None:
    if (moments := model.moments) is None:
        return None
    return Spreads(
        moments.means * units.scales + units.offsets,
        moments.deviations * units.scales,
        moments.target_deviation * units.target_scale,
    )


def _units(encoder: Encoder) -> Units:
    features = encoder.features
    is_formula = isinstance(encoder, FormulaEncoder)
    return Units(
        target=encoder.layout.target,
        features=encoder.feature_names,
        factors=list(map(_term_name if is_formula else _factor_name, features)),
        levels=[feature.column.levels or None for feature in features],
        offsets=encoder.offsets,
        scales=encoder.scales,
        target_offset=encoder.target_offset,
        target_scale=encoder.target_scale,
        decode_target=encoder.decode_target,
        decode_linear=encoder.decode_linear,
    )


def _factor_name(feature: Feature) -> str:
    """A name for a formula: an indicator is bracketed, and a date counts days since 1970."""
    if feature.level is not None:
        return f"[{feature.name}]"
    return f"days({feature.name})" if feature.column.kind == "datetime" else feature.name


def _term_name(feature: Feature) -> str:
    """A formula's term, bracketed if it has an operator outside all brackets, as {a + b} does."""
    outside, removed = feature.name, 1
    while removed:
        outside, removed = re.subn(r"\([^()]*\)|\[[^][]*]", "", outside)
    return f"({feature.name})" if re.search("[-+*/%<>=&|]", outside) else feature.name


def shortened(text: str, most_lines: int) -> tuple[list[str], int]:
    """The first lines of a display, and how many are left. A tree's last rule stays whole."""
    lines = text.splitlines()
    if len(lines) <= most_lines:
        return lines, 0
    breaks = [i for i in range(most_lines // 2, most_lines + 1) if not lines[i]]
    kept = max(breaks, default=most_lines)
    return lines[:kept], len(lines) - kept
