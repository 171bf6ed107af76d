"""The races: an estimator of `jaxreg.sklearn` and its peers, with like settings, on one table."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import objectives
from benchmarks.real import tables
from benchmarks.spec import Data

Build = Callable[[], Any]
"""Makes an estimator. It imports its library only then, so that each process loads just one."""

LIBRARIES = {
    "jaxreg": "jaxreg",
    "scikit-learn": "sklearn",
    "scikit-learn-intelex": "sklearnex",
    "skglm": "skglm",
    "glum": "glum",
    "fastrvm": "fastrvm",
    "Cubist": "cubist",
}


@dataclass(frozen=True)
class Race:
    name: str
    model: str
    """The row of the summary that it counts towards."""
    table: str
    entrants: dict[str, Build]
    """By library."""
    rows: int | None = None
    target: float | None = None
    """How many times as fast as scikit-learn jaxreg aims to be."""
    slack: float = 0.01
    """The share by which jaxreg's score may exceed a peer's before the ratio is void."""
    dtype: str = "float64"
    objective: objectives.Objective | None = None
    """The score, if it is not the test RMSE."""
    group: int = 1
    """The size of a group of columns. Those that would not fill the last group are left out."""

    @property
    def score(self) -> str:
        """The name of the figure on which the entrants are matched."""
        return "objective" if self.objective else "rmse"

    def data(self, most_rows: int | None = None) -> Data:
        rows = min(filter(None, (self.rows, most_rows)), default=None)
        data = tables.load(self.table, rows, counts=self.model == "Poisson", dtype=self.dtype)
        width = data.X.shape[1] // self.group * self.group
        return data._replace(X=data.X[:, :width], X_test=data.X_test[:, :width])


def built(path: str, **settings: Any) -> Build:
    module, _, name = path.rpartition(".")
    return lambda: getattr(importlib.import_module(module), name)(**settings)


def ours(name: str, **settings: Any) -> dict[str, Build]:
    return {"jaxreg": built(f"jaxreg.sklearn.{name}", **settings)}


def same(module: str, name: str, *, intelex: bool = False, **settings: Any) -> dict[str, Build]:
    """For an estimator that has scikit-learn's name and arguments."""
    peers = {"scikit-learn": built(f"sklearn.{module}.{name}", **settings)}
    if intelex:
        peers["scikit-learn-intelex"] = built(f"sklearnex.{module}.{name}", **settings)
    return ours(name, **settings) | peers


def lasso(alpha: float, max_iter: int = 20_000) -> dict[str, Build]:
    entrants = same("linear_model", "Lasso", alpha=alpha, max_iter=max_iter)
    return entrants | {"skglm": built("skglm.Lasso", alpha=alpha)}


@dataclass
class AtDrawnCenters:
    """jaxreg's Nyström ridge, at the rows that scikit-learn's `Nystroem` draws with the seed 0.

    Another draw would move the test error by as much as a race allows.
    """

    estimator: Any
    centers: int

    def fit(self, X: np.ndarray, y: np.ndarray) -> Any:
        drawn = np.random.RandomState(0).permutation(len(X))[: self.centers]
        return self.estimator.set_params(centers=X[drawn]).fit(X, y)


def nystrom(gamma: float, alpha: float, centers: int) -> dict[str, Build]:
    features = built(
        "sklearn.kernel_approximation.Nystroem", gamma=gamma, n_components=centers, random_state=0
    )
    ridge = built("sklearn.linear_model.Ridge", alpha=alpha)
    own = built("jaxreg.sklearn.NystromRidge", gamma=gamma, alpha=alpha)

    def pipeline() -> Any:
        from sklearn.pipeline import make_pipeline

        return make_pipeline(features(), ridge())

    return {"jaxreg": lambda: AtDrawnCenters(own(), centers), "scikit-learn": pipeline}


def sklearn_gp() -> Any:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    return GaussianProcessRegressor(1.0 * kernels.RBF(3.0) + kernels.WhiteKernel(0.1))


@dataclass
class KMeansThenRidge:
    """A staged RBF network from scikit-learn's parts."""

    centers: int
    gamma: float
    alpha: float

    def fit(self, X: np.ndarray, y: np.ndarray) -> "KMeansThenRidge":
        from sklearn.cluster import KMeans
        from sklearn.linear_model import Ridge

        self.centers_ = KMeans(self.centers, random_state=0).fit(X).cluster_centers_
        self.ridge_ = Ridge(self.alpha).fit(self._units(X), y)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.ridge_.predict(self._units(X))

    def _units(self, X: np.ndarray) -> np.ndarray:
        from sklearn.metrics.pairwise import rbf_kernel

        return rbf_kernel(X, self.centers_, self.gamma)


def rbf(centers: int, gamma: float, alpha: float = 1e-3) -> dict[str, Build]:
    def network() -> Any:
        from jaxreg import rbf, sklearn

        width, weights = (2 * gamma) ** -0.5, rbf.PseudoInverse(alpha)
        return sklearn.RBFNetwork(n_centers=centers, widths=width, weights=weights, random_state=0)

    return {"jaxreg": network, "scikit-learn": lambda: KMeansThenRidge(centers, gamma, alpha)}


def rvr(gamma: float) -> dict[str, Build]:
    peer = built("fastrvm.RVR", gamma=gamma, fit_intercept=True)
    return ours("RVR", gamma=gamma) | {"fastrvm": peer}


def quantile(name: str, table: str, level: float, rows: int) -> Race:
    entrants = same("linear_model", "QuantileRegressor", quantile=level, alpha=0)
    objective = objectives.pinball(level)
    return Race(name, "Quantile", table, entrants, rows, 10, slack=1e-8, objective=objective)


def huber(name: str, table: str) -> Race:
    """At its default of 100 steps, scikit-learn's stops short of the minimum on these tables."""
    entrants = same("linear_model", "HuberRegressor", max_iter=10_000)
    objective = objectives.scaled_huber()
    return Race(name, "Huber", table, entrants, target=2, slack=1e-8, objective=objective)


def group_lasso(name: str, table: str, size: int, alpha: float) -> Race:
    settings = {"groups": size, "alpha": alpha, "tol": 1e-6}
    entrants = ours("GroupLasso", weights=1, **settings)
    entrants |= {"skglm": built("skglm.GroupLasso", **settings)}
    objective = objectives.group_lasso(size, alpha)
    return Race(name, "Group lasso", table, entrants, slack=1e-8, objective=objective, group=size)


def mcp(name: str, table: str, alpha: float) -> Race:
    def own() -> Any:
        from jaxreg import penalties, sklearn

        return sklearn.LinearModel(penalty=penalties.MCP(alpha), tol=1e-6)

    entrants = {"jaxreg": own, "skglm": built("skglm.MCPRegression", alpha=alpha, tol=1e-6)}
    return Race(name, "MCP", table, entrants, slack=0.001, objective=objectives.mcp(alpha))


RIDGE = same("linear_model", "Ridge", intelex=True)
LASSO_CV = same("linear_model", "LassoCV", cv=5, alphas=50, max_iter=20_000)
POISSON = ours("GLM", family="poisson", alpha=1e-3) | {
    "scikit-learn": built(
        "sklearn.linear_model.PoissonRegressor", alpha=1e-3, solver="newton-cholesky"
    ),
    "glum": built("glum.GeneralizedLinearRegressor", family="poisson", alpha=1e-3, l1_ratio=0),
}
KERNEL_RIDGE = same("kernel_ridge", "KernelRidge", kernel="rbf", alpha=0.1)
GP = ours("GaussianProcess", fit_intercept=False) | {"scikit-learn": sklearn_gp}
SVR = same("svm", "SVR", intelex=True, C=10)
_SIZE = {"max_depth": 10, "min_samples_leaf": 20}
TREE = ours("RegressionTree", **_SIZE) | {
    "scikit-learn": built("sklearn.tree.DecisionTreeRegressor", **_SIZE, random_state=0)
}
MODEL_TREE = ours("ModelTree") | {"Cubist": built("cubist.Cubist", random_state=0)}

_RACES = [
    Race("ridge-short", "Ridge", "hitters", RIDGE),
    Race("ridge", "Ridge", "doctor", RIDGE, target=1),
    Race("ridge-wide", "Ridge", "hotel", RIDGE),
    Race("ridge-long", "Ridge", "flights", RIDGE),
    Race("lasso", "Lasso", "ames", lasso(0.002), target=5.3),
    Race("lasso-collinear", "Lasso", "meats", lasso(0.001, 200_000), target=5),
    Race("lasso-long", "Lasso", "diamonds", lasso(0.001)),
    Race("lasso-cv-short", "LassoCV", "hitters", LASSO_CV),
    Race("lasso-cv", "LassoCV", "ames", LASSO_CV, target=2),
    Race("lasso-cv-long", "LassoCV", "diamonds", LASSO_CV),
    quantile("quantile", "flights", 0.9, rows=25_000),
    huber("huber", "diamonds"),
    huber("huber-wide", "ames"),
    group_lasso("group-lasso", "ames", size=4, alpha=0.01),
    mcp("mcp", "ames", alpha=0.01),
    mcp("mcp-sparse", "ames", alpha=0.1),
    mcp("mcp-long", "diamonds", alpha=0.01),
    Race("poisson", "Poisson", "doctor", POISSON, target=2),
    Race("poisson-skewed", "Poisson", "vietnam", POISSON),
    Race("kernel-ridge-short", "Kernel ridge", "concrete", KERNEL_RIDGE),
    Race("kernel-ridge", "Kernel ridge", "computers", KERNEL_RIDGE, rows=4000, target=1.5),
    Race("kernel-ridge-wide", "Kernel ridge", "hotel", KERNEL_RIDGE, rows=5000),
    Race(
        "nystrom", "Nyström ridge", "doctor", nystrom(0.05, 0.01, 2000), target=5, dtype="float32"
    ),
    Race("nystrom-long", "Nyström ridge", "diamonds", nystrom(0.01, 0.01, 1000)),
    Race("gp-short", "Gaussian process", "hitters", GP),
    Race("gp", "Gaussian process", "concrete", GP),
    Race("svr-small", "SVR", "saratoga", SVR, rows=800, target=1.5),
    Race("svr-wide", "SVR", "ames", SVR, target=4),
    Race("svr", "SVR", "computers", SVR, target=8),
    Race("svr-long", "SVR", "diamonds", SVR, rows=15_000),
    Race("rvr-short", "RVR", "concrete", rvr(0.1), slack=0.05),
    Race("rvr", "RVR", "saratoga", rvr(0.01), slack=0.05),
    Race("rbf-short", "RBF network", "concrete", rbf(100, 0.05), slack=0.05),
    Race("rbf", "RBF network", "diamonds", rbf(300, 0.01), slack=0.05),
    Race("tree-short", "Regression tree", "concrete", TREE, slack=0.02),
    Race("tree-wide", "Regression tree", "ames", TREE, target=1.5, slack=0.02),
    Race("tree", "Regression tree", "earnings", TREE, target=2, slack=0.02),
    Race("tree-long", "Regression tree", "flights", TREE, slack=0.02),
    Race("model-tree-short", "Model tree", "concrete", MODEL_TREE, slack=0.05),
    Race("model-tree", "Model tree", "diamonds", MODEL_TREE, rows=25_000, slack=0.05),
]
RACES = {race.name: race for race in _RACES}
