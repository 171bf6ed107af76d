"""Staged and joint training of RBF networks."""

import functools
from typing import Any

import numpy as np

from benchmarks.data import friedman
from benchmarks.spec import Case, Entrant, gpu_case, ours
from jaxreg.models.rbf import PseudoInverse, RBFNetwork

GAMMA, ALPHA, RATE = 0.05, 1e-3, 0.01


def n_centers(X: Any, most: int) -> int:
    return min(most, len(X) // 10)  # so that a quick run has rows to spare


def staged_fit(X: Any, y: Any, most: int = 500) -> Any:
    model = RBFNetwork(n_centers(X, most), "kmeans", (2 * GAMMA) ** -0.5, PseudoInverse(ALPHA))
    return model.fit(X, y)


def sklearn_fit(X: Any, y: Any, **options: Any) -> Any:
    from sklearn.cluster import KMeans
    from sklearn.linear_model import Ridge
    from sklearn.metrics.pairwise import rbf_kernel

    centers = KMeans(n_centers(X, 500), random_state=0, **options).fit(X).cluster_centers_
    return centers, Ridge(ALPHA).fit(rbf_kernel(X, centers, GAMMA), y)


def sklearn_predict(model: Any, X: Any) -> Any:
    from sklearn.metrics.pairwise import rbf_kernel

    return model[1].predict(rbf_kernel(X, model[0], GAMMA))


def joint_fit(X: Any, y: Any, most: int, batch: int, epochs: int) -> Any:
    model = RBFNetwork(
        n_centers(X, most),
        training="joint",
        init="random",
        learning_rate=RATE,
        batch_size=batch,
        max_iter=epochs,
        patience=None,
    )
    return model.fit(X, y)


def torch_forward(parameters: Any, X: Any) -> Any:
    import torch

    centers, log_widths, weights, bias = parameters
    X = torch.as_tensor(X, device=centers.device)
    squared = torch.addmm(X.square().sum(1, True) + centers.square().sum(1), X, centers.T, alpha=-2)
    return torch.exp(squared * (-0.5 * torch.exp(-2 * log_widths))) @ weights + bias


def torch_fit(X: Any, y: Any, most: int, batch: int, epochs: int) -> Any:
    """The same network, start and schedule: a tenth of the rows pick the best epoch."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    X, y = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device)
    k, held = n_centers(X, most), len(X) // 10
    log_width = torch.log(0.7 * X.var(0).sum().sqrt())
    weights = 0.1 * k**-0.5 * (2 * torch.rand(k, device=device, dtype=X.dtype) - 1)
    start = X[held : held + k], log_width.expand(k), weights, y.mean()
    parameters = [value.clone().requires_grad_() for value in start]
    optimizer = torch.optim.Adam(parameters, RATE, fused=True)
    least, best = np.inf, parameters
    for _ in range(epochs):
        for rows in (held + torch.randperm(len(X) - held, device=device)).split(batch):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(torch_forward(parameters, X[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            outputs = torch.cat([torch_forward(parameters, part) for part in X[:held].split(batch)])
            if (loss := float((outputs - y[:held]).square().mean())) < least:
                least, best = loss, [value.clone() for value in parameters]
    return best


def joint_case(rows: int, most: int, batch: int, epochs: int, on_gpu: bool = False) -> Case:
    fit, peer = (
        functools.partial(f, most=most, batch=batch, epochs=epochs) for f in (joint_fit, torch_fit)
    )
    entrants = [
        ours(fit),
        Entrant("torch", peer, lambda model, X: torch_forward(model, X).cpu(), requires="torch"),
    ]
    work = (
        f"Friedman, {most:,} centres, Adam, batches of {batch:,}, {epochs} epochs: "
        f"{rows * 9 // 10 * epochs:,} rows trained a fit"
    )
    if on_gpu:
        sizes = rows, rows // 30
        return gpu_case("rbf-joint", work, friedman, sizes, *entrants, cpu_target=20, slack=0.02)
    return Case("rbf-joint", work, friedman, rows, tuple(entrants), "float32", slack=0.02)


CASES = [
    Case(
        "rbf",
        f"Friedman, 500 k-means centres, gamma {GAMMA}, alpha {ALPHA}",
        friedman,
        100_000,
        (
            ours(staged_fit),
            Entrant("scikit-learn", sklearn_fit, sklearn_predict, requires="sklearn", target=2),
            # jaxreg stops k-means sooner than scikit-learn's default, so show that apart.
            Entrant(
                "scikit-learn, 15 Lloyd steps",
                functools.partial(sklearn_fit, max_iter=15),
                sklearn_predict,
                requires="sklearn",
            ),
        ),
        smaller_rows=(10_000, 1000),
        slack=0.01,
    ),
    joint_case(100_000, 256, 256, 10),
    joint_case(1_000_000, 2000, 4096, 3, on_gpu=True),
]
