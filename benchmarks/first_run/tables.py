"""The results of the first-run cases as Markdown."""

from typing import Any

from benchmarks.markdown import table

Runs = dict[str, Any]
"""A case's figures under "now", and perhaps under the name of an earlier commit."""


def _first_fit(runs: Runs) -> str:
    now, *earlier = runs.values()
    header = ["model", "warm s", "first in a later process s", "first ever s"]
    rows = [
        [name, f"{r['warm']:.3f}", f"{r['again']:.2f}"]
        + [f"{run[name]['ever']:.1f}" for run in runs.values()]
        for name, r in now.items()
    ]
    sums = [f"**{sum(r['ever'] for r in run.values()):.0f}**" for run in (now, *earlier)]
    header += [f"at {commit}" for commit in list(runs)[1:]]
    return table(header, [*rows, ["all", "", "", *sums]])


def _compare(runs: Runs) -> str:
    now, *earlier = runs.values()
    rows = [
        [label, *(f"{run[key]:.1f} s" for run in runs.values())]
        + [f"**{run[key] / now[key]:.1f}x**" for run in earlier]
        for label, key in {"The first time": "cold", "Again": "again"}.items()
    ]
    text = table(["`jaxreg compare auto-mpg`", *runs, *["speed-up"] * len(earlier)], rows)
    for run in earlier:
        change = max(abs(now["rmse"][name] / rmse - 1) for name, rmse in run["rmse"].items())
        text += f"\n\nNo model's RMSE differs between the two by more than {change:.0e} of itself."
    return text


def _added_rows(runs: Runs) -> str:
    rows = [[name, *(str(run[name]) for run in runs.values())] for name in runs["now"]]
    return table(["of 25 fits that each add a row, those that compile", *runs], rows)


def _padding(runs: Runs) -> str:
    rows = [[name, *(f"{run[name]:.3g}" for run in runs.values())] for name in runs["now"]]
    return table(["warm s, at the most padding", *runs], rows)


def _many_shapes(runs: Runs) -> str:
    rows = [[str(r["fits"]), f"{r['kB'] / 1000:.0f}", f"{r['mappings']:,}"] for r in runs["now"]]
    return table(["`Ridge` fits, each of a new shape", "resident MB", "memory mappings"], rows)


_TABLES = {
    "first-fit": _first_fit,
    "compare": _compare,
    "added-rows": _added_rows,
    "padding": _padding,
    "many-shapes": _many_shapes,
}


def tables(results: list[dict[str, Any]]) -> str:
    machines = "; ".join(dict.fromkeys(case["machine"] for case in results))
    runs = {case["name"]: case["runs"] for case in results}
    parts = [render(runs[name]) for name, render in _TABLES.items() if name in runs]
    return "\n\n".join([f"Measured on {machines}.", *parts])
