"""RBF networks: XOR, coverage, every rule for centres and widths, and three ways to train.

Coverage is shown on noisy sinc with 10 centres. The rules and the training are scored by MSE on
Friedman 1, with 240 rows and 30 units, as means over 3 samples.
"""

import warnings
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, friedman, panels, sinc
from jaxreg import RBFNetwork, plot

CENTERS = ("kmeans", "ols", "random", "incremental", "all")
WIDTHS = ("auto", "max_distance", "nearest", "neighbors", "cluster")
TRAINING = {
    "staged": RBFNetwork(30),
    "joint, from the staged fit": RBFNetwork(30, training="joint"),
    "joint, from a random start": RBFNetwork(30, training="joint", init="random"),
    "perceptron": jaxreg.MLP(30),
}


def run(quick: bool, figure: Figure) -> Tables:
    # Bad widths are the subject here.
    with warnings.catch_warnings(action="ignore", category=jaxreg.DataWarning):
        return study(quick, figure)


def study(quick: bool, figure: Figure) -> Tables:
    (fields, responses, losses), coverage = panels(figure, 2, 3)
    corners, parity = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0.0, 1, 1, 0])
    two = RBFNetwork(centers=corners[[0, 3]], widths=0.7, weights=jaxreg.rbf.PseudoInverse(0.0))
    xor = [
        {
            "XOR by": name,
            "largest error": float(abs(m.fit(corners, parity).predict(corners) - parity).max()),
        }
        for name, m in {"a plane": jaxreg.LinearRegression(), "two units": two}.items()
    ]
    plot.receptive_fields(two.fit(corners, parity), corners, ax=fields).set_title("XOR")

    data, covers = sinc(np.random.default_rng(0)), []
    for ax, width in zip(coverage, (0.2, 2.0, 100.0), strict=True):
        fitted = RBFNetwork(10, widths=width).fit(data.X, data.y)
        plot.fit_1d(fitted, data.X, data.y, ax=ax).set_title(f"width {width:g}")
        row = {"width": width, "coverage": float(fitted.coverage), "overlap": float(fitted.overlap)}
        covers.append(row | {"RMSE": data.rmse(fitted)})
        if width == 2:
            plot.receptive_fields(fitted, data.X, ax=responses).set_title("the units at width 2")

    samples = [friedman(1, np.random.default_rng(seed)) for seed in range(1 if quick else 3)]

    def error(model: Any) -> float:
        return float(np.mean([data.mse(model.fit(data.X, data.y)) for data in samples]))

    few = 1 if quick else None
    rules = [
        {"centres \\ widths": centers}
        | {w: error(RBFNetwork(None if centers == "all" else 30, centers, w)) for w in WIDTHS[:few]}
        for centers in CENTERS[:few]
    ]
    chosen = list(TRAINING.items())[:: 2 if quick else 1]
    training = [{"training": name, "MSE": error(model)} for name, model in chosen]
    joint = TRAINING["joint, from a random start"].fit(*samples[0][:2])
    plot.history(joint, ax=losses).set_title("joint training from a random start")
    return [xor, covers, rules, training]
