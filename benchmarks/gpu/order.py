"""The steps of the run in order of value, and the report of those that it reached."""

import dataclasses
import json
import shlex
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.gpu import precision, races, real_table
from benchmarks.gpu.choices import RACES, Contender
from benchmarks.gpu.run import Run
from benchmarks.gpu.timings import time_cases
from benchmarks.records import Records
from benchmarks.spec import Case
from jaxreg.runtime.profiles import files

CHECK, CHECK_OF_WINNERS = "check", "check-winners"
STEPS = (CHECK, real_table.STEP, *RACES)
"""What can be asked for by name, beside the cases."""
QUICK_STEPS = (CHECK, real_table.STEP, "race-products", "race-refinement")
FIRST_CASES = ("gpu-kernel-product", "gpu-svr", "gpu-kernel-ridge")


def work_through(run: Run, cases: list[Case], steps: list[str]) -> None:
    first = [case for name in FIRST_CASES for case in cases if case.name == name]
    rest = sorted((case for case in cases if case not in first), key=_has_no_target)
    if run.quick and run.device == "cpu":
        rest = list(map(_without_twin, rest))

    if CHECK in steps:
        precision.check_models(run, CHECK, run.halfway())
    time_cases(run, first)
    if CHECK in steps:  # those that had no time
        others_follow = rest or len(steps) > 1
        precision.check_models(run, CHECK, run.halfway() if others_follow else run.deadline)
    time_cases(run, rest)
    if real_table.STEP in steps and run.has_time():
        real_table.compare(run)
    races.run_races(run, [name for name in RACES if name in steps])
    won = races.winners(run.records.steps)
    if won and (won.choices or won.flag) and run.has_time():
        with tempfile.TemporaryDirectory() as folder:
            environment = races.environment(won, run.device, Path(folder, "profile.json"))
            precision.check_models(run, CHECK_OF_WINNERS, run.deadline, environment)
    run.wait_for_tasks()


def _has_no_target(case: Case) -> bool:
    return not (case.target_seconds or any(entrant.target for entrant in case.entrants))


def _without_twin(case: Case) -> Case:
    """Without a card, jaxreg on the host's CPU would only compile the same fit again."""
    return dataclasses.replace(case, entrants=tuple(e for e in case.entrants if not e.on_cpu))


def summary(records: Records, device: str, asked: list[str]) -> str:
    """All results as Markdown, with the winning profile last."""
    parts = [f"## cases\n\n{report.tables(list(records.cases.values()))}"] if records.cases else []
    for step, results in records.steps.items():
        if step in RACES:
            table = races.table(step, results)
        else:
            table = (real_table if step == real_table.STEP else precision).table(results)
        parts.append(f"## {step}\n\n{table}")
    if missed := [name for name in asked if name not in records.cases | records.steps]:
        parts.append(f"Not reached: {' '.join(missed)}")
    if won := races.winners(records.steps):
        parts.append(f"## the winning profile\n\n{_how_to_load(won, device, records.folder)}")
    return "\n\n".join(parts)


def _how_to_load(won: Contender, device: str, folder: Path | None) -> str:
    if not (won.choices or won.flag):
        return "No race that was decided changes the built-in profile."
    path = (folder / "run" / "profile.json").resolve() if folder else "profile.json"
    lines = [f"export {files.VARIABLE}={shlex.quote(str(path))}"]
    lines += [f'export XLA_FLAGS="$XLA_FLAGS {won.flag}"'] if won.flag else []
    advice = "It is in this file" if folder else "Save it as this file"
    return f"{json.dumps({device: won.choices})}\n\n{advice}:\n\n" + "\n".join(lines)
