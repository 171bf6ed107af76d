"""Epsilon-SVR, nu-SVR and RVR: the error against the number of vectors.

The figure and the first table are means over 10 samples of noisy sinc, with C = 1 for the RBF
kernel and 10 for the polynomial one. The second table sets means over 10 samples beside those of
Tipping (2001, JMLR 1, section 4.4.1) over 100. Its errors are RMSE for sinc, as Bishop and Tipping
reprint them, and MSE for the rest. Five-fold cross-validation picks the width, C and epsilon.
"""

import warnings
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Problem, Tables, friedman, panels, sinc
from jaxreg.kernels import RBF, Polynomial

KERNELS = {"RBF": (RBF(2.5), 1.0), "polynomial of degree 10": (Polynomial(10, 0.01, 1.0), 10.0)}
# The data, the widths to try, and Tipping's errors and vectors for the SVM and the RVM.
PUBLISHED = {
    "sinc, normal noise": (sinc, [1.5, 2.2, 3.3], (0.0378, 0.0326, 45.2, 6.7)),
    "sinc, uniform noise": (lambda r: sinc(r, True), [1.5, 2.2, 3.3], (0.0215, 0.0187, 44.3, 7.0)),
    "Friedman 1": (lambda r: friedman(1, r), [1, 2, 4], (2.92, 2.80, 116.6, 59.4)),
    "Friedman 2": (lambda r: friedman(2, r), [0.7, 1.5, 3], (4140, 3505, 110.3, 6.9)),
    "Friedman 3": (lambda r: friedman(3, r), [0.4, 0.8, 1.6], (0.0202, 0.0164, 106.5, 11.5)),
}


def mean_point(model: Any, samples: list[Problem]) -> tuple[float, float]:
    """The mean number of vectors, and the mean RMSE."""
    fits = [(data, model.fit(data.X, data.y)) for data in samples]
    return tuple(np.mean([(int(f.size), data.rmse(f)) for data, f in fits], axis=0).tolist())


def tuned_pair(data: Problem, widths: list[float], squared: bool) -> list[float]:
    """The errors of SVR and RVR, then their vectors."""
    spread, grid = data.y.std(), {"kernel.lengthscale": widths}
    more = {"C": spread * np.array([1, 10, 100, 1000]), "epsilon": spread * np.array([0.1, 0.25])}
    searches = (jaxreg.SVR(RBF()), grid | more), (jaxreg.RVR(RBF()), grid)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxreg.ConvergenceWarning)  # such a candidate just loses
        fits = [jaxreg.grid_search(*search, data.X, data.y).fitted for search in searches]
    return [*(data.mse(f) if squared else data.rmse(f) for f in fits), *(int(f.size) for f in fits)]


def run(quick: bool, figure: Figure) -> Tables:
    seeds, best = range(1 if quick else 10), []
    samples = [sinc(np.random.default_rng(seed)) for seed in seeds]
    kernels = list(KERNELS.items())[: 1 if quick else None]
    for ax, (name, (kernel, C)) in zip(panels(figure, 1, 2), kernels, strict=False):
        families = {
            "epsilon-SVR": [jaxreg.SVR(kernel, C, e) for e in (0.01, 0.05, 0.1, 0.15, 0.2, 0.3)],
            "nu-SVR": [jaxreg.NuSVR(kernel, C, nu) for nu in (0.02, 0.05, 0.1, 0.25, 0.5, 0.9)],
            "RVR": [jaxreg.RVR(kernel)],
        }
        for family, models in families.items():
            points = [mean_point(model, samples) for model in models]
            ax.plot(*zip(*points, strict=True), "o-", label=family)
            vectors, error = min(points, key=lambda point: point[1])
            best.append({"kernel": name, "model": family, "least RMSE": error, "vectors": vectors})
        ax.set(xlabel="vectors", ylabel="RMSE", title=name)
        ax.legend()

    beside = []
    columns = "SVM error", "RVM error", "SVM vectors", "RVM vectors"
    for name, (make, widths, his) in list(PUBLISHED.items())[: 1 if quick else None]:
        draws = (make(np.random.default_rng(seed)) for seed in seeds)
        ours = np.mean([tuned_pair(data, widths, "Friedman" in name) for data in draws], axis=0)
        for source, values in (("jaxreg", ours.tolist()), ("Tipping", map(str, his))):
            beside.append({"data": name, "by": source, **dict(zip(columns, values, strict=True))})
    return [best, beside]
