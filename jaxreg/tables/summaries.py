"""A fit's table of coefficients, restated for the table that it was fitted on."""

import dataclasses

import numpy as np

from jaxreg.core.text import printable
from jaxreg.io.encoder import Encoder
from jaxreg.models.summary import Summary
from jaxreg.tables.targets import TargetScale

_STANDARDISED = (
    "These figures are for standardised columns. For the table's own units, use "
    'jaxreg.fit(table, model="linear") or model="glm".'
)


def in_table_terms(summary: Summary, encoder: Encoder, scale: TargetScale) -> Summary:
    """The summary with its target named, and bare coefficients in the table's units."""
    target = printable(scale.label(encoder.layout.target))
    summary = dataclasses.replace(summary, title=f"{summary.title}, for {target}")
    offsets, scales = (
        [*encoder.offsets, encoder.target_offset],
        [*encoder.scales, encoder.target_scale],
    )
    if not any(offsets) and set(scales) == {1}:
        return summary
    if summary.std_error is not None or summary.deviance is not None:
        return dataclasses.replace(summary, notes=(*summary.notes, _STANDARDISED))
    slopes, intercept = encoder.decode_linear(summary.coef[1:], summary.coef[0])
    return dataclasses.replace(summary, coef=np.append(intercept, slopes))
