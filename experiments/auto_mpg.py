"""Auto MPG: its correlations, every model by `jaxreg compare`, and the ridge and lasso paths.

The paths are for the standardised numeric inputs, on the 392 complete rows.
"""

import json
import subprocess
import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, panels
from jaxreg import plot


def run(quick: bool, figure: Figure) -> Tables:
    (heat, bars), (ridge, lasso) = panels(figure, 2, 2)
    figure.set_size_inches(11, 8.5)
    table = jaxreg.read_table("auto-mpg").dropna().drop(columns="origin").astype(float)
    plot.correlation_map(table, ax=heat)
    names, X, y = table.columns[:-1], table.to_numpy()[:, :-1], table.to_numpy()[:, -1]
    X = (X - X.mean(axis=0)) / X.std(axis=0)

    alphas = np.logspace(-1, 5, 40)
    coef = jax.vmap(lambda alpha: jaxreg.Ridge(alpha).fit(X, y).coef)(alphas)
    plot.coefficient_paths(alphas, coef.T, names, ax=ridge).set_title("ridge")
    path = jaxreg.lasso_path(X, y)
    plot.coefficient_paths(path.alphas, path.coef, names, ax=lasso).set_title("lasso")
    entries = np.max(np.where(np.asarray(path.coef) != 0, path.alphas, 0), axis=1).tolist()
    inputs = [
        {"input": name, "correlation with mpg": r, "enters the lasso at alpha": alpha}
        for name, r, alpha in zip(names, jaxreg.pearson(X, y).tolist(), entries, strict=True)
    ]

    (device,) = path.coef.devices()
    command = [sys.executable, "-m", "jaxreg", "compare", "auto-mpg", "--json"]
    command += ["--device", device.platform, *(["--models", "linear,ridge"] * quick)]
    ranked = json.loads(subprocess.check_output(command))["models"]
    errors, spreads = ([model[key] for model in ranked] for key in ("rmse", "rmse_std"))
    bars.errorbar(errors, [model["name"] for model in ranked], xerr=spreads, fmt="o")
    bars.set(xlabel="cross-validated RMSE in mpg, ± the folds' deviation")
    bars.invert_yaxis()
    columns = {"model": "name", "RMSE": "rmse", "± sd": "rmse_std", "R²": "r2", "size": "size"}
    return [inputs, [{title: model[key] for title, key in columns.items()} for model in ranked]]
