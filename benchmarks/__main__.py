"""Run jaxreg and its peers side by side, and print the tables."""

import argparse
import dataclasses
import functools
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Each entrant has a process of its own, so none may claim the whole card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import gpu, report
from benchmarks.gpu import UNCACHED, log
from benchmarks.measure import Trial
from benchmarks.spec import Case, Entrant, all_cases

RECORDED = ("name", "work", "dtype", "metric", "slack", "target_seconds", "rows")


def machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    card = f"{jax.devices('gpu')[0].device_kind} beside " if device == "gpu" else ""
    cpu = f"{os.cpu_count()} cores of {next(names, platform.processor())}"
    return f"{card}{cpu}, JAX {jax.__version__}"


@functools.cache
def version(module: str | None) -> str | None:
    names = importlib.metadata.packages_distributions().get(module or "")
    return names and f"{names[0]} {importlib.metadata.version(names[0])}"


def enter(case: Case, entrant: Entrant, device: str, quick: bool) -> dict[str, Any]:
    if quick:
        result = Trial(case, entrant, case.quick_rows, device).finish(1) | {"peak_bytes": None}
        if not math.isfinite(result["score"]):
            sys.exit(f"{case.name}: {entrant.name} has a score of {result['score']}.")
        return {"sizes": [result]}
    sizes, found = [case.rows, *case.smaller_rows], []
    # A process has one peak of memory, so where each size's matters, each has its own process.
    for group in [[rows] for rows in sizes] if case.suite == "growth" else [sizes]:
        arguments = map(str, [case.name, case.entrants.index(entrant), device, *group])
        command = [sys.executable, "-m", "benchmarks.measure", *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | UNCACHED)
        if done.returncode:
            return {"skipped": f"failed with status {done.returncode}", "failed": True}
        found += json.loads(done.stdout.splitlines()[-1])
    return {"sizes": found}


def one_by_one(cases: list[Case], device: str, quick: bool) -> Iterator[tuple[Case, dict]]:
    for case in cases:
        figures = {}
        for entrant in filter(Entrant.installed, case.entrants):
            log(f"{case.name}: {entrant.name}")
            figures[entrant.name] = enter(case, entrant, device, quick)
        yield case, figures


def main() -> int:
    cases = all_cases()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--suite", choices=["cpu", "gpu", "growth"], help="which cases; default: the device's"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it all runs")
    parser.add_argument(
        "--output", type=Path, help="the folder for JSON; default: benchmarks/results"
    )
    parser.add_argument("--one-size", action="store_true", help="skip each case's smaller sizes")
    parser.add_argument("--publish", action="store_true", help="only rewrite docs/benchmarks.md")
    args = parser.parse_args()
    if args.publish:
        report.publish()
        return 0
    if unknown := set(args.cases) - set(cases):
        parser.error(f"unknown case {unknown.pop()!r}; the cases are {', '.join(cases)}")
    if args.device == "gpu" and jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU")
    suite = args.suite or args.device
    chosen = [cases[n] for n in args.cases] or [c for c in cases.values() if c.suite == suite]
    if args.one_size:
        chosen = [dataclasses.replace(case, smaller_rows=()) for case in chosen]
    growth = all(case.suite == "growth" for case in chosen)
    folder = report.RESULTS / ("growth" if growth and args.device == "cpu" else args.device)
    folder = args.output or (None if args.quick else folder)

    together = args.device == "gpu" or any(case.suite == "gpu" for case in chosen)
    results = []
    for case, figures in (gpu.run if together else one_by_one)(chosen, args.device, args.quick):
        result = {key: getattr(case, key) for key in RECORDED}
        result |= {"machine": machine(args.device), "entrants": []}
        for entrant in case.entrants:
            about = {"name": entrant.name, "target": entrant.target}
            if entrant.name in figures:
                about |= {"version": version(entrant.requires), **figures[entrant.name]}
            else:
                about["skipped"] = f"skipped: {entrant.requires} is not installed"
            result["entrants"].append(about)
        results.append(result)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{case.name}.json").write_text(json.dumps(result, indent=1) + "\n")
    print((report.growth if growth and not args.quick else report.tables)(results))
    return any(entrant.get("failed") for result in results for entrant in result["entrants"])


if __name__ == "__main__":
    sys.exit(main())
