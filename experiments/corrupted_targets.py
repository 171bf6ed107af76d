"""Finding corrupted targets in Auto MPG by each row's influence.

Of the 392 complete rows, 100 are held out for validation and 92 for testing. A tenth of the 200
training rows get the mileage of another car, from which their own differs by at least 5 mpg. So no
corrupted value is unusual by itself. Kernel ridge is fitted to the rest as it stands, and the rows
are ranked in four ways. Each ranking's first 20 rows are then dropped, and the model is refitted.

The left panel is one draw. The other panels and the table are means over 20 draws.
"""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, panels
from jaxreg import plot
from jaxreg.kernels import RBF

MODEL = jaxreg.KernelRidge(RBF(2.0), alpha=0.1, fit_intercept=True)
TRAINING, VALIDATION, CORRUPTED = 200, 100, 20
LEAST_ERROR = 5.0
DROPPED = np.arange(0, 61, 5)


class Draw(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    corrupted: np.ndarray
    validation: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]

    def rmse_without(self, rows: np.ndarray) -> float:
        weights = np.ones(len(self.y))
        weights[rows] = 0
        X, y = self.test
        return float(jaxreg.metrics.rmse(y, MODEL.fit(self.X, self.y, weights).predict(X)))


def draw(X: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Draw:
    train, validation, test = np.split(rng.permutation(len(y)), [TRAINING, TRAINING + VALIDATION])
    X = (X - X[train].mean(axis=0)) / X[train].std(axis=0)
    targets = y[train]
    corrupted = rng.choice(TRAINING, CORRUPTED, replace=False)
    for row in corrupted:
        targets[row] = rng.choice(y[train][np.abs(y[train] - targets[row]) >= LEAST_ERROR])
    return Draw(X[train], targets, corrupted, (X[validation], y[validation]), (X[test], y[test]))


def suspicions(data: Draw, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """By each way of ranking, a number for each row that is greatest for the most suspect."""
    X, y = data.X, data.y
    found = {
        "influence on validation rows": jaxreg.influence(MODEL, X, y, validation=data.validation),
        "influence on five folds": jaxreg.influence(MODEL, X, y),
        "leave-one-out error": np.abs(y - jaxreg.leave_one_out(MODEL, X, y)),
        "at random": rng.random(len(y)),
    }
    return {name: np.asarray(values) for name, values in found.items()}


def run(quick: bool, figure: Figure) -> Tables:
    table = jaxreg.read_table("auto-mpg").dropna().astype(float).to_numpy()
    stems, recall, errors = panels(figure, 1, 3)
    found, rmse, clean = {}, {}, []
    for seed in range(1 if quick else 20):
        rng = np.random.default_rng(seed)
        data = draw(table[:, :-1], table[:, -1], rng)
        clean.append(data.rmse_without(data.corrupted))
        for name, suspicion in suspicions(data, rng).items():
            order = np.argsort(-suspicion)
            hits = np.cumsum(np.isin(order, data.corrupted))
            found.setdefault(name, []).append(np.append(0, hits) / CORRUPTED)
            rmse.setdefault(name, []).append([data.rmse_without(order[:k]) for k in DROPPED])
            if seed == 0 and len(found) == 1:
                plot.influence(suspicion, named=0, ax=stems)
                rings = {"s": 30, "facecolors": "none", "edgecolors": "k", "label": "corrupted"}
                stems.scatter(data.corrupted, suspicion[data.corrupted], **rings)

    rows = [{"rows dropped": "none", "corrupted among them": 0.0, "test RMSE": 0.0}]
    for name in found:
        share, error = np.mean(found[name], axis=0), np.mean(rmse[name], axis=0)
        recall.plot(share, label=name)
        errors.plot(DROPPED, error)
        rows[0]["test RMSE"] = error[0]
        at_twenty = CORRUPTED * share[CORRUPTED], error[DROPPED == CORRUPTED].item()
        rows.append(dict(zip(rows[0], (name, *at_twenty), strict=True)))
    ideal = "the corrupted rows", float(CORRUPTED), np.mean(clean)
    rows.append(dict(zip(rows[0], ideal, strict=True)))
    errors.axhline(np.mean(clean), color="0.3", linestyle=":", label="without the corrupted rows")
    recall.set(xlabel="rows inspected", ylabel="share of the corrupted rows found")
    errors.set(xlabel="rows dropped", ylabel="test RMSE in mpg")
    for ax in (stems, recall, errors):
        ax.legend(fontsize="small")
    return [rows]
