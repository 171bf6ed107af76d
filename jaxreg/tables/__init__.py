"""Workflows on whole tables, which the command line and a program share."""

from jaxreg.tables.calibration import Calibration
from jaxreg.tables.comparison import Comparison, Result
from jaxreg.tables.explanation import Dependence, Explanation
from jaxreg.tables.ranking import Ranking, Setting
from jaxreg.tables.roles import Roles
from jaxreg.tables.table_model import TableModel
from jaxreg.tables.targets import TargetScale
from jaxreg.tables.training import Trainer
from jaxreg.tables.workflows import compare, fit

__all__ = [
    "Calibration",
    "Comparison",
    "Dependence",
    "Explanation",
    "Ranking",
    "Result",
    "Roles",
    "Setting",
    "TableModel",
    "TargetScale",
    "Trainer",
    "compare",
    "fit",
]
