"""Penalties on the coefficients of a linear model. Their parameters are hyperparameters.

`coef` has a row for each feature, and with several targets a column for each. A parameter that is
an array has a value for each feature, which holds for every target.
"""

from jaxreg.penalties.base import Penalty
from jaxreg.penalties.bounds import Bounds
from jaxreg.penalties.elastic_net import L1, L2, ElasticNet
from jaxreg.penalties.folded import MCP, SCAD
from jaxreg.penalties.groups import GroupLasso, MultiTaskLasso, SparseGroupLasso

__all__ = [
    "L1",
    "L2",
    "MCP",
    "SCAD",
    "Bounds",
    "ElasticNet",
    "GroupLasso",
    "MultiTaskLasso",
    "Penalty",
    "SparseGroupLasso",
]
