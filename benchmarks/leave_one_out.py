"""`jaxreg.leave_one_out` beside a refit for each row: `python -m benchmarks.leave_one_out`.

For each model on a public table, it prints the RMSE of the refits, how far from that are the RMSEs
of the training predictions and of `leave_one_out`, and the warm time of `leave_one_out` in fits.
That time includes its own fit. The exit status is 1 if a case misses its bound on either.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxreg
from benchmarks import markdown
from benchmarks.real import tables
from jaxreg import losses, penalties
from jaxreg.kernels import RBF

MOST_FITS = 5
RUNS = 9


class Case(NamedTuple):
    name: str
    model: jaxreg.Model
    table: str
    rows: int | None = None
    """Before a fifth of them is set aside."""
    bound: float | None = None
    """On the relative error of the RMSE."""

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        data = tables.load(self.table, self.rows, counts=isinstance(self.model, jaxreg.GLM))
        return data.X, data.y


POISSON = jaxreg.GLM("poisson", alpha=1e-3)
CASES = [
    Case("lasso", jaxreg.Lasso(0.01), "hitters", bound=0.01),
    Case("lasso", jaxreg.Lasso(0.001), "meats", bound=0.01),
    Case("lasso", jaxreg.Lasso(0.002), "ames", bound=0.01),
    Case("lasso", jaxreg.Lasso(0.005), "hotel", 1000, bound=0.01),
    Case("poisson", POISSON, "doctor", 2500, bound=0.01),
    Case("poisson", POISSON, "vietnam", 1250, bound=0.01),
    Case("gamma", jaxreg.GLM("gamma", "log"), "hitters", bound=0.01),
    Case("svr", jaxreg.SVR(C=10.0), "hitters", bound=0.03),
    Case("svr", jaxreg.SVR(C=10.0), "concrete", bound=0.03),
    Case("svr", jaxreg.SVR(C=10.0), "saratoga", 800, bound=0.03),
    Case("svr", jaxreg.SVR(C=10.0), "computers", 800, bound=0.03),
    Case("nu-svr", jaxreg.NuSVR(C=10.0), "concrete", 500, bound=0.03),
    Case("huber", jaxreg.LinearModel(losses.Huber(0.3), penalties.L1(0.005)), "saratoga", 400),
    Case("median", jaxreg.LinearModel(losses.Quantile(0.5)), "hitters"),
    Case("mcp", jaxreg.LinearModel(penalty=penalties.MCP(0.03)), "saratoga", 400),
    Case(
        "kernel-quantile", jaxreg.KernelModel(RBF(3.0), losses.Quantile(0.8), 0.1), "concrete", 300
    ),
    Case("nystrom", jaxreg.NystromRidge(RBF(3.0), 0.01, 50), "concrete", 300),
    Case("rbf", jaxreg.RBFNetwork(30), "concrete", 300),
    Case("sparse-bayes", jaxreg.SparseBayes(), "hitters"),
    Case("rvr", jaxreg.RVR(RBF(3.0)), "concrete", 200),
    Case("tree", jaxreg.RegressionTree(min_samples_leaf=5), "concrete", 300),
    Case("model-tree", jaxreg.ModelTree(), "concrete", 400),
]


def refits(model: jaxreg.Model, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's prediction by a fit in which its weight is 0."""
    rows = np.arange(len(y))
    return np.array([model.fit(X, y, 1.0 * (rows != i)).predict(X[i : i + 1])[0] for i in rows])


def cost_in_fits(fit: Callable[[], object], held_out: Callable[[], object]) -> float:
    """The ratio of their median times. They take turns, so that a busy moment slows both."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - start

    times = [(seconds(fit), seconds(held_out)) for _ in range(RUNS)]
    of_fit, of_held_out = map(statistics.median, zip(*times, strict=True))
    return of_held_out / of_fit


def measure(case: Case) -> tuple[list[str], bool]:
    """The case's row of the table, and whether it meets its bounds."""
    model, (X, y) = case.model, case.data()
    predictions = refits(model, X, y), model.fit(X, y).predict(X), jaxreg.leave_one_out(model, X, y)
    truth, *others = (float(jaxreg.metrics.rmse(y, p)) for p in predictions)
    training, error = (other / truth - 1 for other in others)
    cost = cost_in_fits(lambda: model.fit(X, y), lambda: jaxreg.leave_one_out(model, X, y))
    cells = [case.name, case.table, "{:,} x {}".format(*X.shape), f"{truth:.4g}"]
    cells += [f"{training:+.1%}", f"{error:+.2%}", f"{cost:.1f}"]
    return cells, case.bound is None or (abs(error) <= case.bound and cost <= MOST_FITS)


def main() -> None:
    names = list(dict.fromkeys(case.name for case in CASES))
    parser = argparse.ArgumentParser("python -m benchmarks.leave_one_out", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown model {unknown.pop()!r}; the models are {', '.join(names)}")
    header = ["model", "table", "shape", "RMSE of refits", "training", "`leave_one_out`", "fits"]
    print(markdown.table(header, []), flush=True)
    missed = []
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Leave-one-out keeps")  # the table shows by how much
        for case in (case for case in CASES if case.name in chosen):
            cells, met = measure(case)
            print("|", " | ".join(cells), "|", flush=True)
            missed += [] if met else [f"{case.name} on {case.table}"]
    if missed:
        raise SystemExit(f"Beyond a bound: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
