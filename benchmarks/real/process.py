"""One library in a process of its own. For each race named on its input, it prints a line of JSON.

The first request for a race times its first fit. Each later one times some warm fits.
"""

import functools
import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.real.races import RACES

MOST_RUNS, ENOUGH_SECONDS = 10, 0.2
"""A round of warm fits ends at either."""
MARK = "figures "
"""Begins a line of results, since a peer may print too."""
Scores = dict[str, float]
"""The test RMSE, and the objective if the race has one."""


def timer(library: str, name: str, folder: Path) -> Callable[[], tuple[float, Scores]]:
    """A function that fits and predicts, and returns the seconds and the scores."""
    with np.load(folder / f"{name}.npz") as arrays:
        X, y, X_test, y_test = (arrays[part] for part in ("X", "y", "X_test", "y_test"))
    estimator = RACES[name].entrants[library]()

    def run() -> tuple[float, Scores]:
        start = time.perf_counter()
        prediction = estimator.fit(X, y).predict(X_test)
        seconds = time.perf_counter() - start
        error = np.ravel(prediction).astype(float) - y_test
        scores = {"rmse": float(np.sqrt(np.mean(error**2)))}
        if objective := RACES[name].objective:
            scores["objective"] = objective(estimator, X, y)
        return seconds, scores

    return run


def serve(library: str, folder: Path) -> None:
    current = functools.lru_cache(1)(functools.partial(timer, library, folder=folder))
    last = None
    for name in map(str.strip, sys.stdin):
        run = current(name)
        seconds, scores = run()
        times = [seconds]
        while name == last and len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS:
            times.append(run()[0])
        last = name
        print(f"\n{MARK}{json.dumps({'times': times, 'scores': scores})}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # an unfinished fit shows in its error
    serve(sys.argv[1], Path(sys.argv[2]))
