"""Running a race: each contender's times and errors, and which of them wins."""

import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import markdown
from benchmarks.gpu.choices import BUILT_IN, RACES, Contender, Race, Workload
from benchmarks.gpu.run import Run
from benchmarks.gpu.worker import Worker, say, wait_for_turn
from benchmarks.measure import Trial
from jaxreg.runtime.identity import cores
from jaxreg.runtime.profiles import files

LEAST_GAIN = 1.05
"""A rival must be this many times as fast, as a geometric mean over the workloads."""
MOST_ERROR = 2
"""And its error on each at most this many times the built-in profile's, or negligible."""

_CORES_A_RACE = 3
_REFERENCE = Contender("float64")
Results = dict[str, dict[str, Any]]


def run_races(run: Run, names: list[str]) -> None:
    """In waves of as many races as the host can compile at once."""
    at_once = max(cores() // _CORES_A_RACE, 1)
    for first in range(0, len(names), at_once):
        if not run.has_time():
            return
        with tempfile.TemporaryDirectory() as folder:
            wave = {name: _enter(run, name, Path(folder)) for name in names[first:][:at_once]}
            run.let_compile(itertools.chain(*wave.values()), messages=2)
            for name, (reference, *workers) in wave.items():
                _race(run, name, reference, workers)


def _enter(run: Run, name: str, folder: Path) -> list[Worker]:
    """The reference's worker, and then each contender's."""
    workers = []
    for number, contender in enumerate([_REFERENCE, *RACES[name].contenders]):
        settings = environment(contender, run.device, folder / f"{name}-{number}.json")
        arguments = name, contender.name, run.device, int(run.quick)
        workers.append(run.start(__name__, *arguments, environment=settings))
    return workers


def _race(run: Run, name: str, reference: Worker, workers: list[Worker]) -> None:
    reference.resume()
    has_reference = reference.hear(1, run.end_of_turn())
    reference.stop()
    for contender, worker in zip(RACES[name].contenders, workers, strict=True):
        if has_reference:
            figures = _turn(worker, reference.heard[0]["predictions"], run.end_of_turn())
        else:
            figures = reference.excuse()
            figures["skipped"] += " in float64"
        worker.stop()
        asked = {"choices": contender.choices, "flag": contender.flag}
        run.records.add_row(name, contender.name, figures | asked)
        run.tell(f"{name}: {contender.name}, {figures.get('skipped', 'timed')}")
    if won := winners(run.records.steps):
        run.records.add_profile({run.device: won.choices})


def environment(contender: Contender, device: str, file: Path) -> dict[str, str]:
    """The variables that impose a contender as a user would, by a profile written to `file`."""
    file.write_text(json.dumps({device: contender.choices}))
    flags = f"{os.environ.get('XLA_FLAGS', '')} {contender.flag}".strip()
    return {files.VARIABLE: str(file), "XLA_FLAGS": flags}


def _turn(worker: Worker, wanted: dict[str, list[float]], deadline: float) -> dict[str, Any]:
    worker.go()
    if not worker.hear(3, deadline):
        return worker.excuse()
    found, _, timed = worker.heard
    errors = {name: _error(found["predictions"][name], wanted[name]) for name in wanted}
    if not all(map(np.isfinite, errors.values())):
        return {"skipped": "failed: its predictions are not finite", "failed": True}
    return {"rows": timed["rows"], "seconds": timed["seconds"], "errors": errors}


def _error(found: list[float], wanted: list[float]) -> float:
    return float(np.linalg.norm(np.subtract(found, wanted)) / np.linalg.norm(wanted))


def _gain(figures: dict[str, Any], built_in: dict[str, Any]) -> float:
    times = figures["seconds"]
    return statistics.geometric_mean(built_in["seconds"][name] / times[name] for name in times)


def _is_accurate(race: Race, figures: dict[str, Any], built_in: dict[str, Any]) -> bool:
    allowed = {case.name: negligible for case, negligible in race.workloads}
    return all(
        error <= max(MOST_ERROR * built_in["errors"][name], allowed[name])
        for name, error in figures["errors"].items()
    )


def winner(race: Race, results: Results) -> Contender | None:
    """The quickest accurate rival, or else the built-in profile. None if that was not timed."""
    if "seconds" not in (built_in := results.get(BUILT_IN.name, {})):
        return None
    best, best_gain = BUILT_IN, LEAST_GAIN
    for rival in race.rivals:
        figures = results.get(rival.name, {})
        accurate = "seconds" in figures and _is_accurate(race, figures, built_in)
        if accurate and (gain := _gain(figures, built_in)) >= best_gain:
            best, best_gain = rival, gain
    return best


def winners(steps: dict[str, Results]) -> Contender | None:
    """The changes of every race's winner together, or None if no race was decided."""
    won = [w for name in RACES if (w := winner(RACES[name], steps.get(name, {})))]
    choices = {name: value for contender in won for name, value in contender.choices.items()}
    flags = " ".join(contender.flag for contender in won if contender.flag)
    return Contender("the winners", choices, flags) if won else None


def table(name: str, results: Results) -> str:
    race, rows = RACES[name], []
    best, built_in = winner(race, results), results.get(BUILT_IN.name)
    for contender, figures in results.items():
        if "seconds" not in figures:
            rows.append([contender, "", "", "", "", figures["skipped"]])
            continue
        verdict = ""
        if best and contender == best.name:
            verdict = "**wins**"
        elif best and not _is_accurate(race, figures, built_in):
            verdict = "void: less accurate"
        for work, seconds in figures["seconds"].items():
            numbers = (
                f"{figures['rows'][work]:,}",
                f"{seconds:.3g}",
                f"{figures['errors'][work]:.1e}",
            )
            rows.append([contender, work, *numbers, verdict])
    return markdown.table(["contender", "work", "rows", "fit s", "error", "verdict"], rows)


def _trials(
    workloads: Iterable[Workload], contender: Contender, device: str, quick: bool
) -> dict[str, Trial]:
    dtype = "float64" if contender is _REFERENCE else None
    trials = {}
    for case, _ in workloads:
        entrant = replace(case.entrants[0], fit=contender.fit or case.entrants[0].fit)
        rows = case.quick_rows if quick else case.rows
        trials[case.name] = Trial(case, entrant, rows, device, dtype)
    return trials


def _work(name: str, who: str, device: str, quick: str) -> None:
    race, is_quick = RACES[name], bool(int(quick))
    contender = next(c for c in (_REFERENCE, *race.contenders) if c.name == who)
    trials = _trials(race.workloads[: 1 if is_quick else None], contender, device, is_quick)
    say(predictions={work: trial.prediction.tolist() for work, trial in trials.items()})
    if wait_for_turn():
        seconds = {work: statistics.median(trial.warm(7, 0.3)) for work, trial in trials.items()}
        say(seconds=seconds, rows={work: trial.figures["rows"] for work, trial in trials.items()})


if __name__ == "__main__":
    _work(*sys.argv[1:])
