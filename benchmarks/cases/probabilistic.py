"""Relevance vector regression and Gaussian processes."""

from typing import Any

import numpy as np

import jaxreg
from benchmarks.cases.kernel import ALPHA, EXACT_SIZES, GAMMA, KERNEL, TORCH
from benchmarks.data import friedman
from benchmarks.spec import Case, Data, Entrant, gpu_case, ours
from jaxreg.models.gaussian_process import GaussianProcess
from jaxreg.models.rvr import RVR

RVR_GAMMA = 0.05
RVR_FIT = RVR(jaxreg.kernels.RBF((2 * RVR_GAMMA) ** -0.5)).fit
RVR_WORK = f"Friedman, gamma {RVR_GAMMA}"
GP_FIT = GaussianProcess(KERNEL, ALPHA).fit
GP_WORK = f"Friedman, gamma {GAMMA}, noise {ALPHA}"
PERPLEXITY = "exp(-log evidence / rows)"


def fastrvm_fit(X: Any, y: Any) -> Any:
    import fastrvm

    return fastrvm.RVR(gamma=RVR_GAMMA, fit_intercept=True).fit(X, y)


def rvr_perplexity(model: Any, prediction: np.ndarray, data: Data) -> float:
    """One formula for both libraries, from their vectors, weights and noise.

    fastrvm reports precisions in other units, and none for the constant. So each precision is the
    one that its weight implies, and the constant is given the best one.
    """
    if isinstance(model, jaxreg.Fitted):
        vectors, noise = model.relevance_vectors, float(model.noise)
        weights, intercept = np.asarray(model.coef)[: len(vectors)], float(model.intercept)
    else:
        vectors, noise = model.relevance_vectors_, 1 / model.beta_
        weights, intercept = model.dual_coef_[0], model.intercept_
    basis = np.exp(-RVR_GAMMA * ((data.X[:, None] - vectors[None]) ** 2).sum(axis=2))
    residual = data.y - basis @ weights - intercept
    scaled, n = basis * np.sqrt(np.abs(weights / (residual @ basis))), len(data.y)
    U, values, _ = np.linalg.svd(scaled, full_matrices=False)
    V = np.c_[data.y, np.ones(n)]
    inside = (U.T @ V) * (values / np.hypot(values, 1))[:, None]
    (fit, q), (_, A) = (V.T @ V - inside.T @ inside) / noise
    theta = max(q * q / A, 1)
    log_det = np.log1p(values**2).sum() + n * np.log(2 * np.pi * noise)
    return float(np.exp((log_det + fit - (theta - 1 - np.log(theta))) / (2 * n)))


def sklearn_gp(X: Any, y: Any) -> Any:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.RBF(float(KERNEL.lengthscale))
    return GaussianProcessRegressor(kernel, alpha=ALPHA, optimizer=None).fit(X, y)


def sklearn_tuned_gp(X: Any, y: Any) -> Any:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = 1.0 * kernels.RBF(np.full(X.shape[1], 3.0)) + kernels.WhiteKernel(ALPHA)
    return GaussianProcessRegressor(kernel).fit(X, y)


def gp_perplexity(model: Any, prediction: np.ndarray, data: Data) -> float:
    mine = isinstance(model, jaxreg.Fitted)
    evidence = model.log_evidence if mine else model.log_marginal_likelihood_value_
    return float(np.exp(-evidence / len(data.y)))


CASES = [
    Case(
        "rvr",
        RVR_WORK,
        friedman,
        4000,
        (ours(RVR_FIT), Entrant("fastrvm", fastrvm_fit, requires="fastrvm", target=8)),
        smaller_rows=(600, 200),
        metric=PERPLEXITY,
        score=rvr_perplexity,
        slack=1e-6,
    ),
    Case(
        "gp",
        GP_WORK,
        friedman,
        6000,
        (ours(GP_FIT), Entrant("scikit-learn", sklearn_gp, requires="sklearn", target=1)),
        smaller_rows=(2000, 600, 200),
    ),
    Case(
        "gp-tuned",
        "Friedman, tuning the noise, the variance and 10 lengthscales",
        friedman,
        1000,
        (
            ours(GaussianProcess(optimize=True, per_feature=True).fit),
            Entrant("scikit-learn", sklearn_tuned_gp, requires="sklearn", target=1),
        ),
        quick_rows=100,
        metric=PERPLEXITY,
        score=gp_perplexity,
    ),
    # The two precisions can end at different local optima, which the check on the CPU would refuse.
    gpu_case(
        "rvr",
        RVR_WORK,
        friedman,
        (50_000, 2000),
        ours(RVR_FIT),
        cpu_rows=2000,
        dtype="float64",
        slack=0.01,
        target_seconds=20,
        large=True,
    ),
    gpu_case("gp", GP_WORK, friedman, EXACT_SIZES, ours(GP_FIT), TORCH, cpu_target=20, large=True),
]
