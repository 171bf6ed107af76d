"""Run jaxreg and its peers side by side, and print the tables."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

# Each entrant has a process of its own, so none may claim the whole card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import report
from benchmarks.measure import measure
from benchmarks.spec import Case, Entrant, all_cases

GPU_SECONDS, GPU_SECONDS_AN_ENTRANT = 460, 100


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    card = f"{jax.devices('gpu')[0].device_kind} beside " if device == "gpu" else ""
    cpu = f"{os.cpu_count()} cores of {next(names, platform.processor())}"
    return f"{card}{cpu}, JAX {jax.__version__}"


def version(module: str | None) -> str | None:
    names = importlib.metadata.packages_distributions().get(module or "")
    return names and f"{names[0]} {importlib.metadata.version(names[0])}"


def verify(case: Case, device: str) -> None:
    """Stop unless a small fit on the device scores as it does in float64 on the CPU."""
    got = measure(case, case.entrants[0], case.quick_rows, device, 0)["score"]
    wanted = measure(case, case.entrants[0], case.quick_rows, "cpu", 0, "float64")["score"]
    if not abs(got - wanted) <= max(case.slack, 0.01) * abs(wanted):
        sys.exit(f"{case.name}: {case.metric} is {got} here, but {wanted} in float64 on the CPU.")


def enter(
    case: Case, entrant: Entrant, device: str, quick: bool, deadline: float
) -> dict[str, Any]:
    if entrant.requires and not importlib.util.find_spec(entrant.requires):
        return {"skipped": f"skipped: {entrant.requires} is not installed"}
    if quick:
        result = measure(case, entrant, case.quick_rows, device, 1) | {"peak_bytes": None}
        if not math.isfinite(result["score"]):
            sys.exit(f"{case.name}: {entrant.name} has a score of {result['score']}.")
        return {"sizes": [result]}
    seconds = min(deadline - time.monotonic(), GPU_SECONDS_AN_ENTRANT) if device == "gpu" else None
    if seconds is not None and seconds < 10:
        return {"skipped": "skipped: out of time; run this case by name"}
    arguments = [case.name, case.entrants.index(entrant), device, case.rows, *case.smaller_rows]
    command = [sys.executable, "-m", "benchmarks.measure", *map(str, arguments)]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds, env=environment)
    except subprocess.TimeoutExpired:
        return {"skipped": f"stopped after {seconds:.0f} s"}
    if done.returncode:
        return {"skipped": f"failed with status {done.returncode}", "failed": True}
    return {"sizes": json.loads(done.stdout.splitlines()[-1]), "version": version(entrant.requires)}


def main() -> int:
    cases = all_cases()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--suite", choices=["cpu", "gpu"], help="which cases; default: the device's"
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
    folder = args.output or (None if args.quick else report.RESULTS / args.device)

    deadline = time.monotonic() + GPU_SECONDS
    for case in chosen:
        if "gpu" in (args.device, case.suite):
            log(f"{case.name}: checking against float64 on the CPU")
            verify(case, args.device)
    results = []
    for case in chosen:
        result = {key: getattr(case, key) for key in ("name", "work", "dtype", "metric", "slack")}
        result |= {"machine": machine(args.device), "entrants": []}
        for entrant in case.entrants:
            log(f"{case.name}: {entrant.name}")
            figures = enter(case, entrant, args.device, args.quick, deadline)
            result["entrants"].append({"name": entrant.name, "target": entrant.target, **figures})
        results.append(result)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{case.name}.json").write_text(json.dumps(result, indent=1) + "\n")
    print(report.tables(results))
    return any(entrant.get("failed") for result in results for entrant in result["entrants"])


if __name__ == "__main__":
    sys.exit(main())
