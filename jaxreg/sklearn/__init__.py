"""Mutable estimators with scikit-learn's conventions: NumPy in, NumPy out."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError("jaxreg.sklearn needs scikit-learn: pip install scikit-learn") from error

from jaxreg.sklearn.decision_tree import DecisionTreeRegressor
from jaxreg.sklearn.gaussian_process import GaussianProcess
from jaxreg.sklearn.gaussian_process_regressor import GaussianProcessRegressor
from jaxreg.sklearn.glm import GLM
from jaxreg.sklearn.kernel_model import KernelModel
from jaxreg.sklearn.kernel_ridge import KernelRidge, NystromRidge
from jaxreg.sklearn.linear import ElasticNet, Lasso, LinearRegression, Ridge
from jaxreg.sklearn.losses import (
    GroupLasso,
    HuberRegressor,
    LinearModel,
    MultiTaskLasso,
    QuantileRegressor,
)
from jaxreg.sklearn.networks import MLP, BasisRegression, RBFNetwork
from jaxreg.sklearn.ridge_cv import RidgeCV
from jaxreg.sklearn.rvr import RVR, SparseBayes
from jaxreg.sklearn.selection import ElasticNetCV, KernelRidgeCV, LassoCV
from jaxreg.sklearn.svr import SVR, NuSVR
from jaxreg.sklearn.tree import ModelTree, RegressionTree
from jaxreg.sklearn.tweedie import GammaRegressor, PoissonRegressor, TweedieRegressor

__all__ = [
    "GLM",
    "MLP",
    "RVR",
    "SVR",
    "BasisRegression",
    "DecisionTreeRegressor",
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "GaussianProcess",
    "GaussianProcessRegressor",
    "GroupLasso",
    "HuberRegressor",
    "KernelModel",
    "KernelRidge",
    "KernelRidgeCV",
    "Lasso",
    "LassoCV",
    "LinearModel",
    "LinearRegression",
    "ModelTree",
    "MultiTaskLasso",
    "NuSVR",
    "NystromRidge",
    "PoissonRegressor",
    "QuantileRegressor",
    "RBFNetwork",
    "RegressionTree",
    "Ridge",
    "RidgeCV",
    "SparseBayes",
    "TweedieRegressor",
]
