"""Which rule serves which model, and which models are refused."""

from collections.abc import Callable
from typing import Any

from jaxreg.core.base import Model
from jaxreg.core.errors import warn
from jaxreg.models.basis import BasisRegression
from jaxreg.models.gaussian_process import GaussianProcess
from jaxreg.models.glm import GLM
from jaxreg.models.kernel_model import KernelModel
from jaxreg.models.kernel_ridge import KernelRidge
from jaxreg.models.lasso import ElasticNet, Lasso
from jaxreg.models.linear import LinearRegression, Ridge, RidgeCV
from jaxreg.models.linear_model import LinearModel
from jaxreg.models.mlp import MLP
from jaxreg.models.model_tree import ModelTree
from jaxreg.models.nystrom import NystromRidge
from jaxreg.models.rbf import RBFNetwork
from jaxreg.models.rbf.weights import PseudoInverse, WidrowHoff
from jaxreg.models.rvr import RVR, SparseBayes
from jaxreg.models.svr import SVR, NuSVR
from jaxreg.models.tree import RegressionTree
from jaxreg.selection.held_out import any_loss, kernel, linear, trees
from jaxreg.selection.kernel_ridge_cv import KernelRidgeCV
from jaxreg.selection.paths import LassoCV
from jaxreg.selection.study import Side, Study
from jaxreg.solvers.held_out.problem import HeldOut

Rule = Callable[[Any, Any, Side], HeldOut]
"""`rule(model, fitted, rows)`. The rows may have been padded since the fit."""

_RULES: dict[type, Rule] = {
    LinearRegression: linear.ridge,
    Ridge: linear.ridge,
    RidgeCV: linear.ridge,
    Lasso: linear.elastic_net,
    ElasticNet: linear.elastic_net,
    LassoCV: linear.elastic_net,
    GLM: linear.generalised,
    LinearModel: any_loss.linear_model,
    KernelModel: any_loss.kernel_model,
    KernelRidge: kernel.ridge,
    KernelRidgeCV: kernel.ridge,
    GaussianProcess: kernel.gaussian_process,
    NystromRidge: kernel.nystrom,
    SVR: kernel.support_vectors,
    NuSVR: kernel.support_vectors,
    RVR: kernel.sparse_bayes,
    SparseBayes: kernel.sparse_bayes,
    RBFNetwork: kernel.network,
    RegressionTree: trees.regression_tree,
    ModelTree: trees.model_tree,
}
"""By exact class, since a subclass may minimise something else."""

_CHOSEN_BY_TARGETS: dict[type, str] = {
    RegressionTree: "splits",
    ModelTree: "splits",
    RVR: "relevance vectors",
    SparseBayes: "precisions",
}
"""What these fits choose so freely that each target has a say in it."""


def rule_for(model: Model) -> Rule | None:
    """None for a model of which only the derivatives are known."""
    if isinstance(model, RBFNetwork) and type(model.weights) is not PseudoInverse:
        return None
    if isinstance(model, LinearModel) and not any_loss.knows(model._penalty):
        return None
    return _RULES.get(type(model))


def is_smooth(model: Model) -> bool:
    """Whether the held-out predictions are continuous in the hyperparameters.

    They jump wherever an active set changes, and their slope between the jumps misses the trend.
    """
    if isinstance(model, BasisRegression):
        return is_smooth(model.model)
    if isinstance(model, GLM):
        return not linear.has_kinks(model)
    return isinstance(
        model, LinearRegression | Ridge | KernelRidge | GaussianProcess | NystromRidge
    )


def require_derivatives(model: object, work: str) -> None:
    """Refuse a model that is known to have no derivative in its weights."""
    if isinstance(model, MLP) or (isinstance(model, RBFNetwork) and model.training == "joint"):
        cause = "is trained by backpropagation"
    elif isinstance(model, RBFNetwork) and isinstance(model.weights, WidrowHoff):
        cause = "is trained by the Widrow-Hoff rule"
    else:
        return
    raise ValueError(
        f"{work} needs the derivative of a fit in its weights. This {type(model).__name__} "
        f"{cause}, and has none. Use cross_validate with folds, such as cv=5."
    )


def check_selection(study: Study, *models: Model) -> None:
    """If the study leaves one out, refuse the models that cannot, and warn where it flatters."""
    if not study.leaves_one_out:
        return
    for model in models:
        require_derivatives(model, "Leave-one-out")
    for kind in _CHOSEN_BY_TARGETS.keys() & set(map(type, models)):
        warn(
            f"Leave-one-out keeps the {_CHOSEN_BY_TARGETS[kind]} of {kind.__name__}, which each "
            "row helped to choose, so its errors are too small. To compare models or settings, "
            "use folds, such as cv=5."
        )
