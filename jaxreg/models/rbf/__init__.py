"""RBF networks: the layer, the model, and the rules of staged training."""

from jaxreg.models.rbf.centers import (
    AllCenters,
    GivenCenters,
    IncrementalCenters,
    KMeansCenters,
    OLSCenters,
    RandomCenters,
)
from jaxreg.models.rbf.layer import RBFLayer
from jaxreg.models.rbf.network import RBFNetwork, RBFNetworkFit
from jaxreg.models.rbf.stages import CenterRule, Placement, RBFTask, WeightRule, WidthRule
from jaxreg.models.rbf.weights import PseudoInverse, WidrowHoff
from jaxreg.models.rbf.widths import (
    AutoWidths,
    ClusterWidths,
    GivenWidths,
    MaxDistanceWidths,
    NearestWidths,
    NeighborWidths,
)

__all__ = [
    "AllCenters",
    "AutoWidths",
    "CenterRule",
    "ClusterWidths",
    "GivenCenters",
    "GivenWidths",
    "IncrementalCenters",
    "KMeansCenters",
    "MaxDistanceWidths",
    "NearestWidths",
    "NeighborWidths",
    "OLSCenters",
    "Placement",
    "PseudoInverse",
    "RBFLayer",
    "RBFNetwork",
    "RBFNetworkFit",
    "RBFTask",
    "RandomCenters",
    "WeightRule",
    "WidrowHoff",
    "WidthRule",
]
