"""RVR on 100 points of y = 2x with noise of deviation 0.1: stopped early, and converged.

The closed-form updates start from no vectors, and gradient descent from all of them. The lower row
sets RVR's uncertainty on noisy sinc beside a Gaussian process's.
"""

import warnings

import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, curve, panels, sinc
from jaxreg import plot
from jaxreg.kernels import RBF


def run(quick: bool, figure: Figure) -> Tables:
    (early, late, climb), bands = panels(figure, 2, 3)
    line = curve(lambda x: 2 * x, -2, 2, 0.1 * np.random.default_rng(0).normal(size=100))
    runs, fits = [], {}
    for solver, steps in [("gradient", n) for n in (5, 20, 50, 2000)] + [("closed-form", 2000)]:
        if quick and steps != 2000:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jaxreg.ConvergenceWarning)  # the status is in the table
            fitted = jaxreg.RVR(RBF(1.0), solver=solver, max_iter=steps).fit(line.X, line.y)
        fits[solver, steps] = fitted
        row = {"solver": solver, "steps": int(fitted.info.n_iter), "vectors": int(fitted.size)}
        row |= {"log evidence": f"{fitted.log_evidence:.2f}", "RMSE": line.rmse(fitted)}
        runs.append(row | {"status": jaxreg.Status(int(fitted.info.status)).name.lower()})
    plot.fit_1d(next(iter(fits.values())), line.X, line.y, ax=early)
    early.set_title(f"gradient descent, {runs[0]['steps']} steps")
    plot.fit_1d(fits["closed-form", 2000], line.X, line.y, ax=late).set_title("converged")
    for solver in ("gradient", "closed-form"):
        plot.history(fits[solver, 2000], ax=climb).lines[-1].set_label(solver)
    climb.set(xscale="log")
    climb.legend()

    data, spreads = sinc(np.random.default_rng(0)), []
    rvr = jaxreg.RVR(RBF(2.5)).fit(data.X, data.y)
    gp = jaxreg.GaussianProcess(RBF(2.5), optimize=not quick).fit(data.X, data.y)
    kinds = {"RVR": (rvr, {}), "RVR, augmented": (rvr, {"augmented": True}), "GP": (gp, {})}
    for ax, (name, (fitted, options)) in zip(bands, kinds.items(), strict=True):
        options |= {"include_noise": False}
        plot.fit_1d(fitted, data.X, data.y, limits=(-25, 25), ax=ax, **options)
        ax.set(title=f"{name}: f alone", ylim=(-0.9, 1.4))
        inside, outside = fitted.predict_std(np.array([[0.0], [25.0]]), **options).tolist()
        spreads.append({"model": name, "deviation of f at x = 0": inside, "at x = 25": outside})
    return [runs, spreads]
