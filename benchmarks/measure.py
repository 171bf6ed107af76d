"""Time one entrant on one case. Run as a program, it prints the result as JSON."""

import json
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.spec import Case, Data, Entrant, all_cases

MOST_RUNS, ENOUGH_SECONDS = 7, 6.0


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(work())
    return result, time.perf_counter() - start


def _warm(work: Callable[[], Any], most: int) -> list[float]:
    times = [_timed(work)[1]]
    while len(times) < most and (sum(times) < ENOUGH_SECONDS or len(times) == 2):
        times.append(_timed(work)[1])
    return times


def _peak_bytes(device: Any) -> int:
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    if sys.platform == "linux":  # ru_maxrss would include the parent's peak
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(
    case: Case, entrant: Entrant, rows: int, platform: str, most_runs: int, dtype: str | None = None
) -> dict[str, Any]:
    """Seconds for the transfer, the first fit, a warm fit and prediction, with score and memory."""
    dtype = dtype or case.dtype
    data = case.data(rows)
    X, y, X_test = (np.ascontiguousarray(a, dtype) for a in data[:3])
    data = Data(X, y, X_test, data.y_test)
    device = jax.devices("cpu" if entrant.on_cpu or not entrant.uses_jax else platform)[0]
    with jax.enable_x64(dtype == "float64"), jax.default_device(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an unfinished fit shows in its score
        X, transfer = entrant.prepare(X), None
        if entrant.uses_jax:
            (X, y), transfer = _timed(lambda: jax.device_put((X, y), device))
        model, first = _timed(lambda: entrant.fit(X, y))
        peak = _peak_bytes(device)
        # Beside so long a fit, a peer has no start-up cost worth a second run.
        once = most_runs == 0 or (first > 45 and not entrant.uses_jax)
        fits = [first] if once else _warm(lambda: entrant.fit(X, y), most_runs)
        prediction = np.asarray(entrant.predict(model, X_test))
        predictions = _warm(lambda: entrant.predict(model, X_test), min(most_runs, 3))
        score = case.score(model, prediction, data)
    return {
        "rows": rows,
        "transfer": transfer,
        "first": first,
        "fit": statistics.median(fits),
        "runs": len(fits),
        "predict": statistics.median(predictions),
        "peak_bytes": peak,
        "score": score,
    }


def main(name: str, index: str, platform: str, *sizes: str) -> None:
    case = all_cases()[name]
    entrant = case.entrants[int(index)]
    print(json.dumps([measure(case, entrant, int(rows), platform, MOST_RUNS) for rows in sizes]))


if __name__ == "__main__":
    main(*sys.argv[1:])
