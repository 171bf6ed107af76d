"""Tables in, arrays out, and model files."""

import importlib
from typing import TYPE_CHECKING

from jaxreg.io.archive import load, save
from jaxreg.io.encoder import Encoder, Feature
from jaxreg.io.formula import FormulaEncoder, FormulaLayout
from jaxreg.io.layout import Column, Layout
from jaxreg.io.table import column_kind, read_table
from jaxreg.runtime.atomic import atomic_write

if TYPE_CHECKING:
    from jaxreg.tables import TableModel

# `TableModel` lives in the layer above. `load` knows only the classes that have been imported, so
# that layer is imported now. It may be what is importing this one, so the name is looked up late.
_tables = importlib.import_module("jaxreg.tables")

__all__ = [
    "Column",
    "Encoder",
    "Feature",
    "FormulaEncoder",
    "FormulaLayout",
    "Layout",
    "TableModel",
    "atomic_write",
    "column_kind",
    "load",
    "read_table",
    "save",
]


def __getattr__(name: str) -> type:
    if name == "TableModel":
        return _tables.TableModel
    raise AttributeError(f"module 'jaxreg.io' has no attribute {name!r}")
