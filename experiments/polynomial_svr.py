"""Polynomial SVR on the shifted parabola y = (x - 1)², with noise of deviation 0.3 at 100 points.

In one dimension the homogeneous kernel (xz)^p spans only x^p, so its fit is b + βx^p. The last
column is how far each fit lies from that family. Epsilon is 0.3.
"""

import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, curve, panels
from jaxreg import plot
from jaxreg.kernels import RBF, Polynomial

# The degree, coef0 and C. No degree stands for an RBF kernel of lengthscale 1.
DRAWN = [(2, 0, 10), (3, 0, 10), (2, 1, 10), (2, 1, 0.001), (7, 1, 10), (None, 0, 10)]
OTHERS = [(1, 1, 10), (3, 1, 10), (2, 0.0001, 10), (2, 0.01, 10), (2, 1, 0.1), (2, 1, 1000)]


def run(quick: bool, figure: Figure) -> Tables:
    data = curve(lambda x: (x - 1) ** 2, -2, 2, 0.3 * np.random.default_rng(0).normal(size=100))
    axes, rows = iter(panels(figure, 2, 3).flat), []
    for degree, coef0, C in DRAWN[:1] if quick else DRAWN + OTHERS:
        kernel = Polynomial(degree, 0.5, coef0) if degree else RBF(1.0)
        name = f"degree {degree}, coef0 {coef0:g}" if degree else "RBF"
        fitted = jaxreg.SVR(kernel, C, epsilon=0.3).fit(data.X, data.y)
        if ax := next(axes, None):
            plot.fit_1d(fitted, data.X, data.y, ax=ax).set_title(f"{name}, C {C:g}")
        row = {"kernel": name, "C": C, "RMSE": data.rmse(fitted), "vectors": int(fitted.size)}
        power, values = data.X_test ** (degree or 1), fitted.predict(data.X_test)
        distance = abs(jaxreg.LinearRegression().fit(power, values).predict(power) - values).max()
        rows.append(row | {"largest distance from b + βx^p": float(distance) if degree else ""})
    return [rows]
