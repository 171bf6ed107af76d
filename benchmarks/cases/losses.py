"""Linear models with other losses and penalties: quantile, Huber, the group lasso and MCP."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import objectives
from benchmarks.cases.linear import wide
from benchmarks.data import TEST_ROWS, linear, split
from benchmarks.real.races import built
from benchmarks.spec import Case, Data, Entrant, gpu_case, ours
from jaxreg import LinearModel, losses, penalties

FEATURES, GROUP, LEVEL = 50, 5, 0.9
SHARE_OF_ALPHA_MAX = 0.05
TOL = 1e-6


def heavy_tailed(rows: int) -> Data:
    """Correlated features, and Student's noise with 3 degrees of freedom whose size varies."""
    rng = np.random.default_rng(1)
    X_train, _, X_test, _ = linear(rows, FEATURES, FEATURES, correlation=0.6)
    X = np.concatenate([X_test, X_train])
    noise = np.exp(0.3 * X[:, 0]) * rng.standard_t(3, size=len(X))
    return split(X, X @ rng.normal(size=FEATURES) + noise)


def grouped(rows: int) -> Data:
    """A group of features a row, of which one in a hundred counts. alpha = 1 leaves no group."""
    rng = np.random.default_rng(1)
    X_train, _, X_test, _ = linear(rows, GROUP * rows, 1, correlation=0.6)
    X = np.concatenate([X_test, X_train])
    coef = rng.normal(size=(rows, GROUP)) * (rng.permutation(rows) < rows / 100)[:, None]
    y = X @ coef.ravel() + rng.normal(size=len(X))
    correlations = (y[TEST_ROWS:] - y[TEST_ROWS:].mean()) @ X_train / rows
    return split(X, y / np.linalg.norm(correlations.reshape(-1, GROUP), axis=1).max())


def peer(library: str, path: str, target: float, **settings: Any) -> Entrant:
    make, module = built(path, **settings), path.partition(".")[0]
    layout = np.asfortranarray if module == "skglm" else np.asarray
    return Entrant(
        library, lambda X, y: make().fit(X, y), requires=module, target=target, prepare=layout
    )


def matched_on(objective: objectives.Objective) -> dict[str, Any]:
    return {"metric": "objective", "score": lambda model, _, data: objective(model, *data[:2])}


def huber(X: Any, y: Any) -> Any:
    """With the penalty and the tolerance of scikit-learn's."""
    penalty = penalties.L2(1e-4 / len(y))
    return LinearModel(losses.Huber(1.35), penalty, fit_scale=True, tol=1e-5).fit(X, y)


def on_a_card(case: Case, sizes: tuple[int, ...], peer_rows: int, cpu_rows: int) -> Case:
    """The same race in float32. Its peer has no target there, and stops at `peer_rows`."""
    own, other = case.entrants
    return gpu_case(
        case.name,
        case.work,
        case.data,
        sizes,
        own,
        replace(other, target=None, most_rows=peer_rows),
        cpu_rows=cpu_rows,
        metric=case.metric,
        score=case.score,
        slack=max(case.slack, 1e-4),
        quick_rows=case.quick_rows,
    )


QUANTILE = Case(
    "quantile",
    f"{FEATURES} features, heavy tails, level {LEVEL}",
    heavy_tailed,
    20_000,
    (
        ours(LinearModel(losses.Quantile(LEVEL)).fit),
        peer("scikit-learn", "sklearn.linear_model.QuantileRegressor", 10, quantile=LEVEL, alpha=0),
    ),
    smaller_rows=(2000,),
    slack=1e-8,
    **matched_on(objectives.pinball(LEVEL)),
)
HUBER = Case(
    "huber",
    f"{FEATURES} features, heavy tails, with the scale",
    heavy_tailed,
    20_000,
    (ours(huber), peer("scikit-learn", "sklearn.linear_model.HuberRegressor", 2)),
    smaller_rows=(2000,),
    slack=1e-8,
    **matched_on(objectives.scaled_huber()),
)
GROUP_LASSO = Case(
    "group-lasso",
    f"{GROUP} correlated features a row in groups of {GROUP}, alpha_max/20",
    grouped,
    2000,
    (
        ours(LinearModel(penalty=penalties.GroupLasso(GROUP, SHARE_OF_ALPHA_MAX, 1), tol=TOL).fit),
        peer("skglm", "skglm.GroupLasso", 1, groups=GROUP, alpha=SHARE_OF_ALPHA_MAX, tol=TOL),
    ),
    smaller_rows=(600,),
    quick_rows=40,
    slack=1e-8,
    **matched_on(objectives.group_lasso(GROUP, SHARE_OF_ALPHA_MAX)),
)
MCP = Case(
    "mcp",
    "5 correlated features a row, alpha_max/20",
    wide,
    2000,
    (
        ours(LinearModel(penalty=penalties.MCP(SHARE_OF_ALPHA_MAX), tol=TOL).fit),
        peer("skglm", "skglm.MCPRegression", 1, alpha=SHARE_OF_ALPHA_MAX, tol=TOL),
    ),
    smaller_rows=(600,),
    quick_rows=40,
    **matched_on(objectives.mcp(SHARE_OF_ALPHA_MAX)),
)

CASES = [
    QUANTILE,
    HUBER,
    GROUP_LASSO,
    MCP,
    on_a_card(QUANTILE, (1_000_000, 20_000, 2000), peer_rows=2000, cpu_rows=20_000),
    on_a_card(HUBER, (1_000_000, 20_000), peer_rows=20_000, cpu_rows=1_000_000),
    on_a_card(GROUP_LASSO, (6000, 2000), peer_rows=2000, cpu_rows=6000),
    on_a_card(MCP, (6000, 2000), peer_rows=2000, cpu_rows=6000),
]
