"""The accuracy and memory figures of docs/rbf-networks.md.

    python -m experiments.rbf_networks FOLDER [STUDY...]

FOLDER holds gzipped CSV tables with the target last, kin8nm.csv.gz among them.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxreg
from benchmarks.data import friedman
from benchmarks.spec import Data
from jaxreg import RBFNetwork

CENTERS = ("kmeans", "ols", "random", "incremental", "all")


def read(path: Path, most_rows: int) -> Data:
    """A random four fifths for training, cut to `most_rows`, and the rest. Standardised."""
    frame = pd.read_csv(path)
    table = np.c_[pd.get_dummies(frame.iloc[:, :-1]).to_numpy(float), frame.iloc[:, -1]]
    table = np.random.default_rng(0).permutation(table)
    n = min(len(table) * 4 // 5, most_rows)
    spread = np.where(np.ptp(table[:n], axis=0) > 0, table[:n].std(axis=0), 1)
    table = (table - table[:n].mean(axis=0)) / spread
    return Data(table[:n, :-1], table[:n, -1], table[n:, :-1], table[n:, -1])


def error(model: Any, data: Data, seed: int = 0) -> float:
    fitted = model.fit(data.X, data.y, key=jax.random.key(seed))
    return float(np.sqrt(np.mean((np.asarray(fitted.predict(data.X_test)) - data.y_test) ** 2)))


def defaults(folder: Path) -> Iterator[list[Any]]:
    models = {
        "least squares": jaxreg.LinearRegression(),
        **{name: RBFNetwork(centers=name) for name in CENTERS},
        "joint": RBFNetwork(training="joint"),
        "MLP": jaxreg.MLP(),
    }
    yield ["table", *models]
    for path in sorted(folder.glob("*.csv.gz")):
        data = read(path, 2000)
        yield [path.name.partition(".")[0], *(error(model, data) for model in models.values())]


def kin8nm(folder: Path) -> Iterator[list[Any]]:
    data = read(folder / "kin8nm.csv.gz", 8192)
    yield ["centres", "random", "kmeans", "ols", "kmeans, then joint"]
    for k in (25, 100):
        models = [RBFNetwork(k, name) for name in ("random", "kmeans", "ols")]
        models.append(RBFNetwork(k, training="joint"))
        errors = np.array([[error(model, data, seed) for seed in range(3)] for model in models])
        yield [k, *(f"{row.mean():.3f} ± {row.std(ddof=1):.3f}" for row in errors)]


def memory(folder: Path) -> Iterator[list[Any]]:
    data, start = friedman(1_000_000), time.perf_counter()
    rmse = error(RBFNetwork(1000), data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    yield ["test RMSE", "seconds", "peak GB of the process"]
    yield [rmse, time.perf_counter() - start, peak / 1e9]


def main() -> None:
    studies = {study.__name__: study for study in (memory, kin8nm, defaults)}
    parser = argparse.ArgumentParser("python -m experiments.rbf_networks", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(studies))
    args = parser.parse_args()
    if unknown := set(args.studies) - set(studies):
        parser.error(f"unknown study {unknown.pop()!r}; the studies are {', '.join(studies)}")
    jax.config.update("jax_enable_x64", True)
    for name in args.studies or studies:
        print(f"\n## {name}\n")
        for number, row in enumerate(studies[name](args.folder)):
            cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
            print("|", " | ".join(cells), "|", flush=True)
            if number == 0:
                print("|", " | ".join(["---"] * len(row)), "|")


if __name__ == "__main__":
    main()
