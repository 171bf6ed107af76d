"""Regression trees and model trees."""

from typing import Any

from benchmarks.data import friedman
from benchmarks.spec import Case, Entrant, gpu_case, ours
from jaxreg import ModelTree, RegressionTree

DEPTH = 10
TREE, MODEL_TREE = RegressionTree(max_depth=DEPTH).fit, ModelTree().fit


def sklearn_fit(X: Any, y: Any) -> Any:
    from sklearn.tree import DecisionTreeRegressor

    return DecisionTreeRegressor(max_depth=DEPTH, random_state=0).fit(X, y)


def cubist_fit(X: Any, y: Any) -> Any:
    from cubist import Cubist

    return Cubist().fit(X, y)


CASES = [
    Case(
        "tree",
        f"Friedman, depth {DEPTH}",
        friedman,
        100_000,
        (ours(TREE), Entrant("scikit-learn", sklearn_fit, requires="sklearn", target=3)),
        smaller_rows=(10_000, 1000),
        slack=0.02,
    ),
    Case(
        "model-tree",
        "Friedman, default settings",
        friedman,
        100_000,
        (ours(MODEL_TREE), Entrant("Cubist", cubist_fit, requires="cubist", target=5)),
        smaller_rows=(10_000,),
        slack=0.05,
    ),
    Case(
        "model-tree-large", "Friedman, default settings", friedman, 1_000_000, (ours(MODEL_TREE),)
    ),
    gpu_case(
        "tree", f"Friedman, depth {DEPTH}", friedman, (1_000_000, 10_000), ours(TREE), slack=0.02
    ),
    gpu_case(
        "model-tree",
        "Friedman, default settings",
        friedman,
        (200_000, 5000),
        ours(MODEL_TREE),
        slack=0.05,
    ),
]
