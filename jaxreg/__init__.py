"""Fast, differentiable regression on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxreg import kernels
from jaxreg.core.base import Fitted, Model
from jaxreg.core.errors import ConvergenceWarning, DataWarning, FitError, JaxregWarning
from jaxreg.core.info import FitInfo, Status
from jaxreg.core.memory import memory_budget
from jaxreg.models.correlation import pearson
from jaxreg.models.kernel_ridge import KernelRidge
from jaxreg.models.lasso import ElasticNet, Lasso
from jaxreg.models.linear import LinearRegression, Ridge, RidgeCV
from jaxreg.models.svr import SVR, NuSVR
from jaxreg.solvers.driver import monitor
from jaxreg.solvers.prox import elastic_net_prox, proximal_gradient

if TYPE_CHECKING:
    from jaxreg.io import load, read_table, save

__version__ = "0.1.0"

__all__ = [
    "SVR",
    "ConvergenceWarning",
    "DataWarning",
    "ElasticNet",
    "FitError",
    "FitInfo",
    "Fitted",
    "JaxregWarning",
    "KernelRidge",
    "Lasso",
    "LinearRegression",
    "Model",
    "NuSVR",
    "Ridge",
    "RidgeCV",
    "Status",
    "elastic_net_prox",
    "kernels",
    "load",
    "memory_budget",
    "monitor",
    "pearson",
    "proximal_gradient",
    "read_table",
    "save",
]


def __getattr__(name: str) -> Any:
    # These need pandas, which a program that only fits arrays should not wait for.
    if name in ("load", "read_table", "save"):
        return getattr(importlib.import_module("jaxreg.io"), name)
    raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
