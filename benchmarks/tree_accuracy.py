"""Cross-validate the trees on tables: `python -m benchmarks.tree_accuracy FOLDER [NAME...]`.

Each name is a CSV or ARFF file somewhere in the folder, with the target last. Every column is read
as a number, rows with a missing cell are dropped, and row i is in fold i mod 5.
"""

import argparse
import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

import jaxreg
from benchmarks.cases.tree import cubist_fit

FOLDS = 5
TABLES = ["autoMpg", "cpu", "housing", "concrete", "power_plant", "kin8nm", "california_housing"]
Fit = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]


def load(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Labels that are not numbers become codes, in alphabetical order."""
    files = [f for end in ("arff", "csv", "csv.gz") for f in folder.rglob(f"{name}.{end}")]
    if not files:
        raise SystemExit(f"{folder} holds no CSV or ARFF file named {name}.")

    def numbers(column: pd.Series) -> np.ndarray:
        try:
            return np.asarray(column, float)
        except ValueError:
            return np.unique(np.asarray(column, str), return_inverse=True)[1]

    table = np.column_stack([numbers(c) for _, c in jaxreg.read_table(files[0]).dropna().items()])
    return table[:, :-1], table[:, -1]


def pooled_rmse(fit: Fit, X: np.ndarray, y: np.ndarray) -> float:
    """`fit(X, y, train)` gives a model of the rows that `train` marks."""
    fold, prediction = np.arange(len(y)) % FOLDS, np.empty(len(y))
    for k in range(FOLDS):
        prediction[fold == k] = np.asarray(fit(X, y, fold != k).predict(X))[fold == k]
    return float(np.sqrt(np.mean((prediction - y) ** 2)))


def entrants() -> dict[str, Fit]:
    cart = DecisionTreeRegressor(min_samples_leaf=5, random_state=0)
    fits: dict[str, Fit] = {
        "CART": lambda X, y, train: cart.fit(X[train], y[train]),
        "RegressionTree": jaxreg.RegressionTree(min_samples_leaf=5).fit,
        "ModelTree": jaxreg.ModelTree().fit,
    }
    if importlib.util.find_spec("cubist"):
        fits["Cubist"] = lambda X, y, train: cubist_fit(X[train], y[train])
    return fits


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tree_accuracy", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=TABLES)
    args, fits = parser.parse_args(), entrants()
    warnings.filterwarnings("ignore", "X does not have valid feature names")  # Cubist invents them

    def show(*cells: Any) -> None:
        texts = (f"{float(f'{c:.4g}'):g}" if isinstance(c, float) else c for c in cells)
        print("|", " | ".join(texts), "|", flush=True)

    show("table", *fits)
    show(*["---"] * (len(fits) + 1))
    errors = []
    with jax.enable_x64(True):
        for name in args.names:
            X, y = load(args.folder, name)
            errors.append([pooled_rmse(fit, X, y) for fit in fits.values()])
            show(name, *errors[-1])
    show("geometric mean", *np.exp(np.log(errors).mean(axis=0)))


if __name__ == "__main__":
    main()
