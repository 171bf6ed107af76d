"""Model selection, batches of fits, and the cost of a gradient."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxreg
from benchmarks.cases.linear import TALL, wide
from benchmarks.data import friedman
from benchmarks.spec import Case, Data, Entrant, gpu_case, ours

IN_ORDER = jaxreg.KFold(5, shuffle=False)
GAMMA, ALPHAS = 0.1, np.logspace(-3, 2, 20)
KERNEL = jaxreg.kernels.RBF((2 * GAMMA) ** -0.5)


def lasso_cv(X: Any, y: Any) -> Any:
    # scikit-learn's default tolerance, which it measures against twice our yardstick.
    return jaxreg.LassoCV(n_alphas=50, min_ratio=0.01, tol=2e-4).fit(X, y, cv=IN_ORDER)


def sklearn_lasso_cv(X: Any, y: Any) -> Any:
    from sklearn.linear_model import LassoCV

    return LassoCV(alphas=50, eps=0.01, cv=5).fit(X, y)


def kernel_ridge_cv(X: Any, y: Any) -> Any:
    return jaxreg.KernelRidgeCV(KERNEL, ALPHAS).fit(X, y, cv=IN_ORDER)


def sklearn_grid(X: Any, y: Any) -> Any:
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.model_selection import GridSearchCV

    model = KernelRidge(kernel="rbf", gamma=GAMMA)
    return GridSearchCV(model, {"alpha": ALPHAS}, scoring="neg_mean_squared_error").fit(X, y)


def himalaya(X: Any, y: Any) -> Any:
    from himalaya.kernel_ridge import KernelRidgeCV

    return KernelRidgeCV(ALPHAS, kernel="rbf", kernel_params={"gamma": GAMMA}, cv=5).fit(X, y)


def small_problems(rows: int) -> Data:
    """Problems of 200 x 20, with 20 test rows each."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(max(rows // 200, 2), 220, 20))
    coef = rng.normal(size=(len(X), 20)) * (np.arange(20) < 5)
    y = np.einsum("bnd,bd->bn", X, coef) + rng.normal(size=X.shape[:2])
    return Data(X[:, :200], y[:, :200], X[:, 200:], y[:, 200:])


def sklearn_loop(X: Any, y: Any) -> Any:
    from sklearn.linear_model import Lasso

    return [Lasso(0.1).fit(*problem) for problem in zip(X, y, strict=True)]


LASSO_CV = (
    ours(lasso_cv),
    Entrant(
        "scikit-learn", sklearn_lasso_cv, requires="sklearn", target=3, prepare=np.asfortranarray
    ),
)
KERNEL_CV = (
    ours(kernel_ridge_cv),
    Entrant("scikit-learn", sklearn_grid, requires="sklearn", target=5),
    Entrant("himalaya", himalaya, requires="himalaya", target=1.2),
)
BATCH = (
    ours(
        jax.jit(jax.vmap(jaxreg.Lasso(0.1, tol=2e-4).fit)),
        predict=jax.jit(jax.vmap(lambda fitted, X: fitted.predict(X))),
    ),
    Entrant(
        "scikit-learn loop",
        sklearn_loop,
        lambda models, X: [model.predict(rows) for model, rows in zip(models, X, strict=True)],
        requires="sklearn",
        target=10,
    ),
)


def gradient_case(name: str, model: Any, data: Callable[[int], Data], rows: int) -> Case:
    """A fit with the gradient of its error on a fifth of the rows, against the same without."""

    def loss(model: Any, X: Any, y: Any) -> tuple[jax.Array, Any]:
        cut = len(y) // 5
        fitted = model.fit(X, y)
        return jaxreg.metrics.mse(y[:cut], fitted.predict(X[:cut])), fitted

    def entrant(label: str, work: Callable[..., Any], **options: Any) -> Entrant:
        compiled = jax.jit(work)
        return Entrant(
            label,
            lambda X, y: compiled(model, X, y),
            lambda result, X: result[1].predict(X),
            uses_jax=True,
            **options,
        )

    return Case(
        f"gradient-{name}",
        "a fit and its gradient in the hyperparameters, under jit",
        data,
        rows,
        (
            entrant("jaxreg", jax.grad(loss, has_aux=True)),
            entrant("the fit alone", loss, target=0.5),
        ),
        quick_rows=100,
    )


LASSO_WORK = "10,000 correlated features, 5 folds x 50 alphas down to alpha_max/100"
KERNEL_WORK = "Friedman, 5 folds x 20 alphas from 0.001 to 100"
BATCH_WORK = "lassos of 200 x 20 under vmap"


CASES = [
    Case("lasso-cv", LASSO_WORK, wide, 2000, LASSO_CV, quick_rows=100, smaller_rows=(600, 200)),
    Case("kernel-ridge-cv", KERNEL_WORK, friedman, 3000, KERNEL_CV, smaller_rows=(1000, 200)),
    Case("batch", f"1,000 {BATCH_WORK}", small_problems, 200_000, BATCH, smaller_rows=(2000,)),
    gradient_case("ridge", jaxreg.Ridge(), TALL, 500_000),
    gradient_case("lasso", jaxreg.Lasso(0.01, tol=1e-6), wide, 2000),
    gradient_case("kernel-ridge", jaxreg.KernelRidge(KERNEL, 0.1), friedman, 6000),
    gradient_case("svr", jaxreg.SVR(KERNEL), friedman, 20_000),
    gpu_case("lasso-cv", LASSO_WORK, wide, (2000, 200), LASSO_CV[0], quick_rows=100),
    gpu_case(
        "kernel-ridge-cv", KERNEL_WORK, friedman, (10_000, 2000, 300), KERNEL_CV[0], cpu_rows=2000
    ),
    gpu_case("batch", BATCH_WORK, small_problems, (2_000_000, 20_000), BATCH[0]),
]
