"""The kernel product and kernel ridge."""

import functools
from typing import Any

import jax
import numpy as np

import jaxreg
from benchmarks.data import friedman, robot_arm, split
from benchmarks.spec import Case, Data, Entrant, ours, ours_on_cpu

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


def nystrom(centers: int) -> tuple[Entrant, Entrant]:
    gamma, alpha = 1 / 8, 0.1

    def sklearn(X: Any, y: Any) -> Any:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import Ridge
        from sklearn.pipeline import make_pipeline

        features = Nystroem(gamma=gamma, n_components=min(centers, len(X)), random_state=0)
        return make_pipeline(features, Ridge(alpha, fit_intercept=False)).fit(X, y)

    model = jaxreg.NystromRidge(jaxreg.kernels.RBF((2 * gamma) ** -0.5), alpha, centers)
    return ours(model.fit), Entrant("scikit-learn", sklearn, requires="sklearn", target=7)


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
        "gpu-nystrom",
        "Friedman, 28 features, 20,000 centres",
        functools.partial(friedman, features=28),
        10_000_000,
        (ours(jaxreg.NystromRidge(n_centers=20_000).fit),),
        "float32",
        "gpu",
    ),
    Case(
        "gpu-kernel-product",
        "RBF kernel times a vector, n x n, 3 features",
        points,
        1_000_000,
        (ours(product, predict=lambda model, X: KERNEL.matvec(X, *model[:2])),),
        "float32",
        "gpu",
        metric="mean entry",
        score=lambda model, prediction, data: float(np.mean(model[2])),
    ),
    Case(
        "gpu-kernel-ridge",
        WORK,
        friedman,
        30_000,
        (
            ours(FIT),
            Entrant("torch", torch_fit, torch_predict, requires="torch", target=1),
            ours_on_cpu(FIT, target=20),
        ),
        "float32",
        "gpu",
    ),
]
