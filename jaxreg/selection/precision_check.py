"""Whether each model's fit in float32, on the current device, agrees with float64 on the CPU."""

import time
import warnings
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.core.base import Model
from jaxreg.core.errors import JaxregWarning
from jaxreg.kernels import RBF
from jaxreg.losses import Huber, Quantile
from jaxreg.models.basis import BasisRegression
from jaxreg.models.families import Poisson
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
from jaxreg.models.rvr import RVR, SparseBayes
from jaxreg.models.svr import SVR, NuSVR
from jaxreg.models.tree import RegressionTree
from jaxreg.penalties import L1, GroupLasso
from jaxreg.selection.kernel_ridge_cv import KernelRidgeCV
from jaxreg.selection.paths import LassoCV

_ROWS, _FEATURES = 256, 16

_DIRECT = 2e-5
"""The allowance of a direct solver. Products rounded to 10 bits would exceed it."""
_ITERATIVE = 1e-2
"""That of a solver which stops at a tolerance, as a rule 0.001 in float32."""
_SEARCH = 0.1
"""That of a search with many local optima, among which rounding may choose."""


class Check(NamedTuple):
    model: Model
    allowed: float


class Agreement(NamedTuple):
    """One check's result. `error` is the RMS difference of predictions, over the target's sd."""

    name: str
    error: float | None
    allowed: float
    seconds: float
    fault: str | None


def checks() -> dict[str, Check]:
    """A check for every model. The first few cover the most families for the least compilation."""
    kernel = RBF(4.0)
    briefly: dict = {"learning_rate": 0.03, "max_iter": 40, "patience": None}
    return {
        "ridge": Check(Ridge(), _DIRECT),
        "kernel-ridge": Check(KernelRidge(kernel, 0.1), _DIRECT),
        "svr": Check(SVR(kernel), _ITERATIVE),
        "lasso": Check(Lasso(0.02), _ITERATIVE),
        "gp": Check(GaussianProcess(kernel, 0.1), _DIRECT),
        "glm": Check(GLM(Poisson()), _ITERATIVE),
        "tree": Check(RegressionTree(min_samples_leaf=8), _SEARCH),
        "nystrom": Check(NystromRidge(kernel, 0.1, 64), _ITERATIVE),
        "mlp": Check(MLP(8, **briefly), _SEARCH),
        "rbf": Check(RBFNetwork(), _SEARCH),
        "rvr": Check(RVR(kernel), _SEARCH),
        "model-tree": Check(ModelTree(), _SEARCH),
        "linear": Check(LinearRegression(), _DIRECT),
        "ridge-cv": Check(RidgeCV([0.1, 100.0]), _DIRECT),
        "elastic-net": Check(ElasticNet(0.02, 0.5), _ITERATIVE),
        "lasso-cv": Check(LassoCV([0.02, 2.0]), _ITERATIVE),
        "basis": Check(BasisRegression(2, Ridge(10.0)), _DIRECT),
        "kernel-ridge-cv": Check(KernelRidgeCV(kernel, [0.1, 100.0]), _ITERATIVE),
        "nu-svr": Check(NuSVR(kernel), _ITERATIVE),
        "kernel-model": Check(KernelModel(kernel, Quantile(0.7), 0.3), _ITERATIVE),
        "linear-model": Check(LinearModel(Huber(0.3), GroupLasso(4, 0.01)), _ITERATIVE),
        "quantile": Check(LinearModel(Quantile(0.7), L1(0.01)), _ITERATIVE),
        "rbf-joint": Check(RBFNetwork(training="joint", init="random", **briefly), _SEARCH),
        "sparse-bayes": Check(SparseBayes(), _SEARCH),
    }


def agreement(name: str) -> Agreement:
    """Run one of the `checks`. A fit that raises is a fault of that check, and no exception."""
    model, allowed = checks()[name]
    began = time.monotonic()
    try:
        error = _error(model)
        fault = None if error <= allowed else "differs from float64"
    except Exception as cause:  # a back end fails in its own ways
        error, fault = None, f"{type(cause).__name__}: {cause}".splitlines()[0]
    return Agreement(name, error, allowed, time.monotonic() - began, fault)


def _error(model: Model) -> float:
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(2, _ROWS, _FEATURES)).astype(np.float32)
    signal = np.sin(X[:, 0]) + X[:, 1] - 0.5 * X[:, 2] + 0.1 * rng.normal(size=_ROWS)
    y = (signal - signal.min()).astype(np.float32)

    def predictions(dtype: type[np.floating]) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxregWarning)  # an unfinished fit shows in the error
            fitted = model.fit(X.astype(dtype), y.astype(dtype))
        return np.asarray(fitted.predict(queries.astype(dtype)))

    found = predictions(np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = predictions(np.float64)
    if wanted.dtype != np.float64:
        raise ValueError("The check needs float64 to be enabled.")
    return float(np.sqrt(np.mean((found - wanted) ** 2)) / y.std())
