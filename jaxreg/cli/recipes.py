"""The models by name: how each wants a table encoded, and what is tuned for it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jaxreg
from jaxreg.io.encoder import Style
from jaxreg.kernels import RBF


class Rows(NamedTuple):
    """Encoded training rows, from which a recipe takes its scales."""

    X: np.ndarray
    y: np.ndarray
    nominal: tuple[int, ...]

    @property
    def kernel(self) -> RBF:
        return RBF(float(np.sqrt(self.X.var(axis=0).sum() / 2)) or 1.0)

    def lengthscales(self, *factors: float) -> dict[str, Any]:
        return {"kernel.lengthscale": self.kernel.lengthscale * np.array(factors)}


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: Callable[[Rows], Any]
    grid: Callable[[Rows], dict[str, Any]] = lambda rows: {}
    style: Style = "one-hot"
    """"one-hot" also standardises the features and the target. The others keep their units."""
    tuning_rows: int = 50_000
    """On a longer table, hyperparameters are chosen on a sample of this size."""
    compare_rows: int | None = None
    """On a longer table, `compare` trains on a sample of this size."""


def _decades(first: int, last: int, steps_a_decade: int = 2) -> np.ndarray:
    return np.logspace(first, last, (last - first) * steps_a_decade + 1)


def _families(rows: Rows) -> dict[str, Any]:
    if np.isin(rows.y, (0, 1)).all():
        return {"family": ["bernoulli"]}
    if rows.y.min() < 0:
        return {}
    return {"family": ["normal", "tweedie" if (rows.y % 1).any() else "poisson"]}


def _polynomial(rows: Rows) -> jaxreg.BasisRegression:
    basis = jaxreg.PolynomialBasis(3 if rows.X.shape[1] <= 12 else 2, rows.X.shape[1] <= 60)
    return jaxreg.BasisRegression(basis, jaxreg.Ridge())


def _support_vector_grid(rows: Rows) -> dict[str, Any]:
    return {**rows.lengthscales(0.5, 1, 2), "C": [0.3, 1, 3, 10, 30]}


RECIPES = {
    "linear": Recipe(lambda rows: jaxreg.LinearRegression(), style="reference"),
    "ridge": Recipe(lambda rows: jaxreg.Ridge(), lambda rows: {"alpha": _decades(-3, 4)}),
    "lasso": Recipe(
        lambda rows: jaxreg.Lasso(tol=1e-6), lambda rows: {"alpha": _decades(-4, 0, 3)}
    ),
    "elastic-net": Recipe(
        lambda rows: jaxreg.ElasticNet(tol=1e-6),
        lambda rows: {"alpha": _decades(-4, 0, 3), "l1_ratio": [0.2, 0.8]},
    ),
    "glm": Recipe(lambda rows: jaxreg.GLM(), _families, style="reference"),
    "polynomial": Recipe(
        _polynomial, lambda rows: {"model.alpha": _decades(-4, 2, 1)}, tuning_rows=10_000
    ),
    "kernel-ridge": Recipe(
        lambda rows: jaxreg.KernelRidge(rows.kernel, fit_intercept=True),
        lambda rows: {**rows.lengthscales(0.25, 0.5, 1, 2, 4), "alpha": _decades(-3, 1)},
        tuning_rows=2000,
        compare_rows=8000,
    ),
    "nystrom": Recipe(
        lambda rows: jaxreg.NystromRidge(rows.kernel, fit_intercept=True, std=False),
        lambda rows: {**rows.lengthscales(0.25, 0.5, 1, 2), "alpha": _decades(-3, 0, 1)},
        tuning_rows=4000,
    ),
    "gp": Recipe(
        lambda rows: jaxreg.GaussianProcess(
            rows.kernel, fit_intercept=True, optimize=True, per_feature=rows.X.shape[1] <= 30
        ),
        tuning_rows=1000,
        compare_rows=8000,
    ),
    "svr": Recipe(
        lambda rows: jaxreg.SVR(rows.kernel),
        _support_vector_grid,
        tuning_rows=2000,
        compare_rows=20_000,
    ),
    "nu-svr": Recipe(
        lambda rows: jaxreg.NuSVR(rows.kernel),
        _support_vector_grid,
        tuning_rows=2000,
        compare_rows=20_000,
    ),
    "rvr": Recipe(
        lambda rows: jaxreg.RVR(rows.kernel),
        lambda rows: rows.lengthscales(0.5, 1, 2),
        tuning_rows=1000,
        compare_rows=4000,
    ),
    "rbf": Recipe(lambda rows: jaxreg.RBFNetwork()),
    "rbf-joint": Recipe(lambda rows: jaxreg.RBFNetwork(training="joint"), compare_rows=10_000),
    "mlp": Recipe(lambda rows: jaxreg.MLP(), compare_rows=50_000),
    "tree": Recipe(
        lambda rows: jaxreg.RegressionTree(min_samples_leaf=5, nominal=rows.nominal),
        lambda rows: {"complexity": _decades(-5, -2)},
        style="raw",
    ),
    "model-tree": Recipe(lambda rows: jaxreg.ModelTree(nominal=rows.nominal), style="raw"),
}


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise ValueError(f"Unknown model {name!r}. The models are {', '.join(RECIPES)}.")
    return RECIPES[name]
