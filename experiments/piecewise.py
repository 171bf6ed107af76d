"""Three straight pieces with a kink and a step, at 300 points with noise of deviation 0.2."""

import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, curve, panels
from jaxreg import plot

MODELS = {
    "line": jaxreg.LinearRegression(),
    "polynomial of degree 9": jaxreg.BasisRegression(9),
    "regression tree": jaxreg.RegressionTree(min_samples_leaf=5, complexity=0.002),
    "model tree": jaxreg.ModelTree(),
    "model tree, unsmoothed": jaxreg.ModelTree(smoothing=0.0),
}


def pieces(x: np.ndarray) -> np.ndarray:
    return np.select([x < 3, x < 7], [x, 6 - x], 2 + 0.5 * (x - 7))


def run(quick: bool, figure: Figure) -> Tables:
    data = curve(pieces, 0, 10, 0.2 * np.random.default_rng(0).normal(size=300))
    (*axes, diagram), rows = panels(figure, 2, 3).flat, []
    for ax, (name, model) in zip(axes, MODELS.items(), strict=True):
        fitted = model.fit(data.X, data.y)
        plot.fit_1d(fitted, data.X, data.y, ax=ax).set_title(name)
        errors = np.abs(fitted.predict(data.X_test) - data.y_test)
        row = {"model": name, "RMSE": data.rmse(fitted), "median error": float(np.median(errors))}
        rows.append(row | {"terms or leaves": int(fitted.size)})
    plot.tree(fitted, ["x"], ax=diagram).set_title(name)
    return [rows]
