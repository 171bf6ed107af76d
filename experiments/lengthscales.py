"""One lengthscale for each input, tuned by gradient, against the best single one from a grid.

Friedman 1 has 10 inputs, of which the last five are useless. Training has 240 rows with noise of
standard deviation 1, and testing has 1,000 rows with none.
"""

import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, friedman, panels
from jaxreg.kernels import RBF

MODELS = {
    "kernel ridge": (
        jaxreg.KernelRidge(RBF(), fit_intercept=True),
        {"alpha": np.logspace(-5, 0, 6)},
        "mse",
    ),
    "SVR": (jaxreg.SVR(RBF(), epsilon=0.5), {"C": [10, 100, 1000, 10_000]}, "mse"),
    "RVR": (jaxreg.RVR(RBF()), {}, "evidence"),
}


def run(quick: bool, figure: Figure) -> Tables:
    rows, ax = [], panels(figure, 1, 1)
    ax.set(xlabel="input", ylabel="median lengthscale", yscale="log", xticks=range(10))
    for name, (model, grid, metric) in list(MODELS.items())[: 1 if quick else None]:
        errors, scales = [], []
        for seed in range(1 if quick else 5):
            rng = np.random.default_rng(seed)
            X, y, X_test, y_test = friedman(1, rng)
            single = jaxreg.grid_search(model, {"kernel.lengthscale": [0.5, 1, 2, 4], **grid}, X, y)
            lengthscales = np.full(10, single.settings["kernel.lengthscale"])
            start = jaxreg.replace(single.model, {"kernel.lengthscale": lengthscales})
            tuned = jaxreg.tune(start, X, y, metric=metric, steps=5 if quick else 60)
            errors.append(
                [np.mean((r.fitted.predict(X_test) - y_test) ** 2) for r in (single, tuned)]
            )
            scales.append(tuned.settings["kernel.lengthscale"])
        before, after = np.mean(errors, axis=0)
        useful, useless = np.split(np.array(scales), 2, axis=1)
        ax.plot(np.median(scales, axis=0), "o-", label=name)
        rows.append(
            {
                "model": name,
                "test MSE, one lengthscale": float(before),
                "test MSE, ten": float(after),
                "median lengthscale, useful inputs": float(np.median(useful)),
                "useless inputs": float(np.median(useless)),
            }
        )
    ax.legend()
    return [rows]
