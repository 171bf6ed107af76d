"""Fast, differentiable regression on JAX."""

import importlib
from typing import TYPE_CHECKING

from jaxreg import extend, kernels, losses, penalties
from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import shard
from jaxreg.core.errors import ConvergenceWarning, DataWarning, FitError, JaxregWarning
from jaxreg.core.hyper import hyperparameters, replace
from jaxreg.core.info import FitInfo, Status
from jaxreg.models import families, links, rbf
from jaxreg.models.basis import BasisFit, BasisRegression, PolynomialBasis
from jaxreg.models.correlation import pearson
from jaxreg.models.gaussian_process import GaussianProcess, GaussianProcessFit
from jaxreg.models.glm import GLM, SeparationError
from jaxreg.models.glm_fit import GLMFit
from jaxreg.models.kernel_model import KernelModel
from jaxreg.models.kernel_ridge import KernelRidge, KernelRidgeFit
from jaxreg.models.lasso import ElasticNet, Lasso
from jaxreg.models.linear import (
    LeastSquaresFit,
    LinearRegression,
    PenalisedFit,
    Ridge,
    RidgeCV,
    RidgeCVFit,
)
from jaxreg.models.linear_model import LinearModel, LinearModelFit
from jaxreg.models.mlp import MLP, MLPFit
from jaxreg.models.model_tree import ModelTree, ModelTreeFit
from jaxreg.models.nystrom import NystromRidge, NystromRidgeFit
from jaxreg.models.predictors import KernelExpansion, LinearFit
from jaxreg.models.rbf import RBFLayer, RBFNetwork, RBFNetworkFit
from jaxreg.models.rvr import RVR, GammaPrior, SparseBayes
from jaxreg.models.rvr_fit import RVRFit, SparseBayesFit
from jaxreg.models.svr import SVR, NuSVR, SVRFit
from jaxreg.models.tree import RegressionTree, RegressionTreeFit
from jaxreg.models.tree_base import TreeFit
from jaxreg.runtime import identity as _identity
from jaxreg.runtime.checkpoint import checkpoint
from jaxreg.runtime.memory import memory_budget
from jaxreg.selection import metrics
from jaxreg.selection.conformal import ConformalFit, QuantilePair, conformal
from jaxreg.selection.folds import GroupFolds, KFold, TimeFolds
from jaxreg.selection.influence import influence
from jaxreg.selection.kernel_ridge_cv import KernelRidgeCV, KernelRidgeCVFit
from jaxreg.selection.leave_one_out import leave_one_out
from jaxreg.selection.paths import LassoCV, LassoCVFit, LassoPath, lasso_path
from jaxreg.selection.quantiles import QuantilesFit, fit_quantiles
from jaxreg.selection.search import Search, grid_search
from jaxreg.selection.study import PreprocessedFit, standardize
from jaxreg.selection.tuning import Tuning, tune
from jaxreg.selection.validation import CrossValidation, cross_validate
from jaxreg.solvers.driver import monitor
from jaxreg.solvers.prox import elastic_net_prox, proximal_gradient

if TYPE_CHECKING:
    from jaxreg.io import load, read_table, save
    from jaxreg.tables import compare, fit

__version__ = "0.1.0"

_identity.remember_definitions()

__all__ = [
    "GLM",
    "MLP",
    "RVR",
    "SVR",
    "BasisFit",
    "BasisRegression",
    "ConformalFit",
    "ConvergenceWarning",
    "CrossValidation",
    "DataWarning",
    "ElasticNet",
    "FitError",
    "FitInfo",
    "Fitted",
    "GLMFit",
    "GammaPrior",
    "GaussianProcess",
    "GaussianProcessFit",
    "GroupFolds",
    "JaxregWarning",
    "KFold",
    "KernelExpansion",
    "KernelModel",
    "KernelRidge",
    "KernelRidgeCV",
    "KernelRidgeCVFit",
    "KernelRidgeFit",
    "Lasso",
    "LassoCV",
    "LassoCVFit",
    "LassoPath",
    "LeastSquaresFit",
    "LinearFit",
    "LinearModel",
    "LinearModelFit",
    "LinearRegression",
    "MLPFit",
    "Model",
    "ModelTree",
    "ModelTreeFit",
    "NuSVR",
    "NystromRidge",
    "NystromRidgeFit",
    "PenalisedFit",
    "PolynomialBasis",
    "PreprocessedFit",
    "QuantilePair",
    "QuantilesFit",
    "RBFLayer",
    "RBFNetwork",
    "RBFNetworkFit",
    "RVRFit",
    "RegressionTree",
    "RegressionTreeFit",
    "Ridge",
    "RidgeCV",
    "RidgeCVFit",
    "SVRFit",
    "Search",
    "SeparationError",
    "SparseBayes",
    "SparseBayesFit",
    "Status",
    "TimeFolds",
    "TreeFit",
    "Tuning",
    "checkpoint",
    "compare",
    "conformal",
    "cross_validate",
    "elastic_net_prox",
    "extend",
    "families",
    "fit",
    "fit_quantiles",
    "grid_search",
    "hyperparameters",
    "influence",
    "kernels",
    "lasso_path",
    "leave_one_out",
    "links",
    "load",
    "losses",
    "memory_budget",
    "metrics",
    "monitor",
    "pearson",
    "penalties",
    "proximal_gradient",
    "rbf",
    "read_table",
    "replace",
    "save",
    "shard",
    "standardize",
    "tune",
]


def __getattr__(name: str) -> object:
    # These need pandas or matplotlib, which a program that only fits arrays should not wait for.
    if name in ("load", "read_table", "save"):
        return getattr(importlib.import_module("jaxreg.io"), name)
    if name in ("compare", "fit"):
        return getattr(importlib.import_module("jaxreg.tables"), name)
    if name in ("io", "plot", "tables"):
        return importlib.import_module(f"jaxreg.{name}")
    raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
