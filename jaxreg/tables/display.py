"""A `TableModel`'s fit, described by the display that was registered for it."""

import dataclasses

import equinox as eqx

from jaxreg import registry
from jaxreg.io.encoder import Encoder, Feature
from jaxreg.registry.displays import Listing, Spreads, Units
from jaxreg.tables.table_model import TableModel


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
    return Units(
        target=encoder.layout.target,
        features=encoder.feature_names,
        factors=list(map(_factor_name, features)),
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
