"""The kernel product and kernel ridge."""

import functools
from typing import Any

import jax
import numpy as np

import jaxreg
from benchmarks.data import friedman, robot_arm, split
from benchmarks.spec import Case, Data, Entrant, gpu_case, ours

GAMMA, ALPHA = 0.1, 0.1
KERNEL = jaxreg.kernels.RBF((2 * GAMMA) ** -0.5)
FIT = jaxreg.KernelRidge(KERNEL, ALPHA).fit
WORK = f"Friedman, gamma {GAMMA}, alpha {ALPHA}"


def sklearn_fit(X: Any, y: Any) -> Any:
    from sklearn.kernel_ridge import KernelRidge

    return KernelRidge(ALPHA, kernel="rbf", gamma=GAMMA).fit(X, y)


def torch_fit(X: Any, y: Any) -> Any:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    X, y = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device)
    K = torch.cdist(X, X).square_().mul_(-GAMMA).exp_()
    K.diagonal().add_(ALPHA)
    return X, torch.cholesky_solve(y[:, None], torch.linalg.cholesky(K)).cpu()


def torch_predict(model: Any, X: Any) -> Any:
    import torch

    K = torch.exp(-GAMMA * torch.cdist(torch.as_tensor(X), model[0].cpu()) ** 2)
    return (K @ model[1])[:, 0].numpy()


TORCH = Entrant("torch", torch_fit, torch_predict, requires="torch", target=1)
EXACT_SIZES = (30_000, 3000, 300)


def within_budget(X: Any, y: Any) -> Any:
    with jaxreg.memory_budget(2e9):
        return jaxreg.KernelRidge(jaxreg.kernels.RBF(2.0), 0.1).fit(X, y)


def nystrom(centers: int) -> tuple[Entrant, ...]:
    gamma, alpha = 1 / 8, 0.1

    def sklearn(X: Any, y: Any) -> Any:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import Ridge
        from sklearn.pipeline import make_pipeline

        features = Nystroem(gamma=gamma, n_components=min(centers, len(X)), random_state=0)
        return make_pipeline(features, Ridge(alpha, fit_intercept=False)).fit(X, y)

    model = jaxreg.NystromRidge(jaxreg.kernels.RBF((2 * gamma) ** -0.5), alpha, centers)
    return (
        ours(model.fit),
        Entrant("scikit-learn", sklearn, requires="sklearn", target=7),
        Entrant("jaxreg, tol 0.01", jaxreg.replace(model, {"tol": 0.01}).fit, uses_jax=True),
    )


def points(rows: int) -> Data:
    rng = np.random.default_rng(0)
    return split(rng.normal(size=(rows + 2000, 3)), rng.random(rows + 2000))


def product(X: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    return X, v, KERNEL.matvec(X, X, v)


CASES = [
    Case(
        "kernel-ridge",
        WORK,
        friedman,
        6000,
        (ours(FIT), Entrant("scikit-learn", sklearn_fit, requires="sklearn", target=1)),
        smaller_rows=(2000, 600, 200),
    ),
    Case(
        "nystrom",
        "robot arm, 4,000 centres, gamma 1/8, alpha 0.1",
        robot_arm,
        36_000,
        nystrom(4000),
        "float32",
        smaller_rows=(2000,),
        slack=0.01,
    ),
    Case(
        "nystrom-large",
        "Friedman, 2,000 centres",
        friedman,
        1_000_000,
        nystrom(2000)[:1],
        "float32",
    ),
    Case(
        "kernel-ridge-cg",
        "robot arm, gamma 1/8, alpha 0.1, a memory budget of 2 GB",
        robot_arm,
        36_000,
        (ours(within_budget),),
    ),
    gpu_case(
        "nystrom",
        "Friedman, 28 features, a centre for 10 rows up to 20,000",
        functools.partial(friedman, features=28),
        (10_000_000, 30_000, 1000),
        ours(lambda X, y: jaxreg.NystromRidge(n_centers=min(len(X) // 10, 20_000)).fit(X, y)),
        cpu_rows=30_000,
        slack=0.01,
        target_seconds=60,
        large=True,
    ),
    gpu_case(
        "kernel-product",
        "RBF kernel times a vector, n x n, 3 features",
        points,
        (1_000_000, 30_000, 1000),
        ours(product, predict=lambda model, X: KERNEL.matvec(X, *model[:2])),
        cpu_rows=30_000,
        target_seconds=1,
        metric="mean entry",
        score=lambda model, prediction, data: float(np.mean(model[2])),
    ),
    gpu_case(
        "kernel-ridge", WORK, friedman, EXACT_SIZES, ours(FIT), TORCH, cpu_target=20, large=True
    ),
]
