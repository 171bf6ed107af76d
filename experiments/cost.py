"""The time of linear ridge against the features d, and of kernel ridge against the rows n.

The operations grow as d² (at 20,000 rows) and as n³. Times are the least of three warm fits in
float64, and each exponent is the slope through the three largest sizes.
"""

import os
import time
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxreg
from experiments.common import Tables, panels


def seconds(model: Any, n: int, d: int) -> float:
    rng = np.random.default_rng(0)
    X, y = jax.device_put((rng.normal(size=(n, d)), rng.normal(size=n)))
    times = []
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready(model.fit(X, y))
        times.append(time.perf_counter() - started)
    return min(times[1:])


def run(quick: bool, figure: Figure) -> Tables:
    (chosen,) = jax.numpy.zeros(()).devices()
    studies = {
        "ridge": ("d", 25, lambda d: seconds(jaxreg.Ridge(), 200 if quick else 20_000, d)),
        "kernel ridge": ("n", 250, lambda n: seconds(jaxreg.KernelRidge(), n, 10)),
    }
    rows = []
    for ax, (name, (axis, least, cost)) in zip(panels(figure, 1, 2), studies.items(), strict=True):
        for device in dict.fromkeys([jax.devices("cpu")[0], chosen]):
            on_cpu = device.platform == "cpu"
            sizes = least * 2 ** np.arange(2 if quick else 6 if on_cpu else 8)
            with jax.default_device(device):
                times = [cost(size) for size in sizes]
            exponent = float(np.polyfit(np.log(sizes[-3:]), np.log(times[-3:]), 1)[0])
            label = f"{os.cpu_count()} CPU cores" if on_cpu else device.device_kind
            ax.loglog(sizes, times, "o-", label=f"{label}: {axis}^{exponent:.1f}")
            row = {"model": name, "device": label, "largest size": f"{axis} = {sizes[-1]:,}"}
            rows.append(row | {"seconds": times[-1], "exponent": exponent})
        ax.set(title=name, xlabel=axis, ylabel="seconds")
        ax.set_xticks(sizes, map(str, sizes))
        ax.minorticks_off()
        ax.legend()
    return [rows]
