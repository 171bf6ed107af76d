"""Ridge and the lasso."""

import functools
from typing import Any

import numpy as np

import jaxreg
from benchmarks.data import TEST_ROWS, linear, split
from benchmarks.spec import Case, Data, Entrant, gpu_case, ours

GAP, SPARSE_COLUMNS = 1e-6, 100_000


def sklearn_ridge(X: Any, y: Any) -> Any:
    from sklearn.linear_model import Ridge

    return Ridge().fit(X, y)


def wide(rows: int) -> Data:
    """Five features a row, with the target scaled so that alpha = 1 leaves no feature."""
    X, y, X_test, y_test = linear(rows, 5 * rows, rows // 20, correlation=0.6)
    alpha_max = np.abs((y - y.mean()) @ X).max() / rows
    return Data(X, y / alpha_max, X_test, y_test / alpha_max)


def relative_gap(coef: np.ndarray, alpha: float, X: np.ndarray, y: np.ndarray) -> float:
    """The lasso's duality gap, as a share of its objective at 0."""
    y, fit = y - y.mean(), X @ coef
    residual = y - (fit - fit.mean())
    dual = residual * min(1, alpha * len(y) / np.abs(residual @ X).max())
    primal = residual @ residual + 2 * len(y) * alpha * np.abs(coef).sum()
    return float((primal - y @ y + (y - dual) @ (y - dual)) / (y @ y))


def lasso_case(divisor: int, skglm_tol: float) -> Case:
    alpha = 1 / divisor

    def skglm(X: Any, y: Any) -> Any:
        from skglm import Lasso

        return Lasso(alpha, tol=skglm_tol).fit(X, y)

    def sklearn(X: Any, y: Any) -> Any:
        from sklearn.linear_model import Lasso

        return Lasso(alpha, tol=GAP / 2, max_iter=100_000).fit(X, y)

    def gap(model: Any, prediction: np.ndarray, data: Data) -> float:
        coef = model.coef if isinstance(model, jaxreg.Fitted) else model.coef_
        return max(relative_gap(np.asarray(coef), alpha, data.X, data.y), GAP)

    return Case(
        f"lasso-{divisor}",
        f"10,000 correlated features, 100 true, alpha_max/{divisor}",
        wide,
        2000,
        (
            ours(jaxreg.Lasso(alpha, tol=GAP).fit),
            Entrant("skglm", skglm, requires="skglm", target=1.5, prepare=np.asfortranarray),
            Entrant("scikit-learn", sklearn, requires="sklearn", prepare=np.asfortranarray),
        ),
        smaller_rows=(600, 200),
        quick_rows=100,
        metric="relative gap ≤",
        score=gap,
    )


def on_sparse(model: Any) -> Entrant:
    """The benchmark's X holds 20 column numbers a row, and those columns are 1."""

    def matrix(X: Any) -> Any:
        from scipy import sparse

        cells = np.ones(X.size), X.astype(int).ravel(), np.arange(len(X) + 1) * X.shape[1]
        return sparse.csr_array(cells, (len(X), SPARSE_COLUMNS))

    return Entrant("jaxreg", model.fit, lambda fit, X: fit.predict(matrix(X)), prepare=matrix)


def indicators(rows: int) -> Data:
    """Counts that depend on 1,000 of the columns."""
    rng = np.random.default_rng(0)
    X = rng.integers(SPARSE_COLUMNS, size=(rows + TEST_ROWS, 20))
    coef = np.pad(0.5 * rng.normal(size=1000), (0, SPARSE_COLUMNS - 1000))
    return split(X.astype(float), rng.poisson(np.exp(1 + coef[X].sum(axis=1))).astype(float))


SPARSE = {
    "ridge": jaxreg.Ridge(100.0),
    "lasso": jaxreg.Lasso(2e-4),
    "glm": jaxreg.GLM("poisson", alpha=2e-4, l1_ratio=0.5),
}
TALL = functools.partial(linear, features=50, true_features=50)
RIDGE = (
    ours(jaxreg.Ridge().fit),
    Entrant("scikit-learn", sklearn_ridge, requires="sklearn", target=1),
)

CASES = [
    Case("ridge", "50 features", TALL, 500_000, RIDGE, smaller_rows=(50_000, 5000, 500)),
    lasso_case(20, skglm_tol=1e-6),
    lasso_case(100, skglm_tol=1e-6),
    *(
        Case(
            f"sparse-{name}",
            "100,000 columns, 20 entries a row",
            indicators,
            100_000,
            (on_sparse(model),),
        )
        for name, model in SPARSE.items()
    ),
    gpu_case("ridge", "50 features", TALL, (1_000_000, 30_000, 1000), *RIDGE),
]
