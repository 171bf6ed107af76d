"""The GPU run, whose time would mostly go to compilation if its entrants took turns at that too.

So each entrant has a process, and all compile at once. jaxreg's smallest fit of each case is then
checked against float64 on the CPU. Only then do the entrants take turns to be timed.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.measure import Trial
from benchmarks.spec import Case, Entrant, all_cases

SECONDS, SECONDS_A_TURN = 460, 110
UNCACHED = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
_REFERENCE = "float64"


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Worker:
    """A process that says "ready" with a score, waits for its turn, and then reports each size."""

    def __init__(self, case: Case, entrant: Entrant, platform: str, sizes: list[int]) -> None:
        self.case, self.entrant, self.sizes = case, entrant, sizes
        self.on_card = platform == "gpu" and entrant.uses_card
        arguments = map(str, [case.name, case.entrants.index(entrant), platform, *sizes])
        environment = os.environ | UNCACHED
        if not (self.on_card and entrant.uses_jax):
            environment["JAX_PLATFORMS"] = "cpu"
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            bufsize=0,
        )
        self.messages: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self.process.stdout:
            if line.startswith(b"{"):
                self.messages.put(json.loads(line))
        self.messages.put(None)

    def receive(self, deadline: float) -> Any:
        """The next message, or None if the process has ended or the time is up."""
        with contextlib.suppress(queue.Empty):
            left = deadline - time.monotonic()
            if message := self.messages.get(timeout=min(max(left, 0), threading.TIMEOUT_MAX)):
                return message
            self.process.wait()
            self.messages.put(None)
        return None

    def go(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")

    def collect(self, deadline: float) -> dict[str, Any]:
        sizes = [m for _ in self.sizes if (m := self.receive(deadline))][::-1]
        status = self.process.poll()
        self.stop()
        if status:
            return {"skipped": f"failed with status {status}", "failed": True}
        return {"sizes": sizes} if sizes else {"skipped": "out of time; run this case by name"}

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def _sizes(case: Case, entrant: Entrant, quick: bool) -> list[int]:
    sizes = [case.quick_rows] if quick else sorted({case.rows, *case.smaller_rows})
    return [rows for rows in sizes if rows <= (entrant.most_rows or rows)]


def _fault(case: Case, found: Any, wanted: Any) -> str | None:
    if not (found and wanted):
        return "failed: the check against float64 did not finish"
    found, wanted = found["ready"], wanted["ready"]
    if not abs(found - wanted) <= max(case.slack, 0.01) * abs(wanted):
        return f"failed: {case.metric} is {found:.6g}, but {wanted:.6g} in float64 on the CPU"
    return None


def _wave(cases: list[Case], device: str, quick: bool, deadline: float) -> dict[str, dict]:
    figures: dict[str, dict] = {case.name: {} for case in cases}
    with contextlib.ExitStack() as stack:

        def start(case: Case, entrant: Entrant, platform: str, sizes: list[int]) -> _Worker:
            stack.callback((worker := _Worker(case, entrant, platform, sizes)).stop)
            return worker

        workers = [
            start(case, entrant, device, sizes)
            for case in cases
            for entrant in filter(Entrant.installed, case.entrants)
            if (sizes := _sizes(case, entrant, quick))
        ]
        ours = [w for w in workers if w.entrant is w.case.entrants[0]]
        references = [start(w.case, w.entrant, _REFERENCE, w.sizes[:1]) for w in ours]
        ready = {worker: worker.receive(deadline) for worker in workers + references}
        for worker, reference in zip(ours, references, strict=True):
            reference.stop()
            fault = _fault(worker.case, ready[worker], ready[reference])
            log(f"{worker.case.name}: {fault or 'agrees with float64 on the CPU'}")
            if fault:
                figures[worker.case.name][worker.entrant.name] = {"skipped": fault, "failed": True}
                workers.remove(worker)
                worker.stop()

        def turn(worker: _Worker) -> tuple[int, int, bool]:
            lane = 1 if worker.entrant.one_core else 0 if worker.on_card else 2
            return (
                lane,
                worker.case.rows * (lane == 0 and worker.case.large),
                not worker.entrant.target,
            )

        # A peer that uses one core runs beside the card's turns, which leave most cores idle.
        early = [w for w in workers if w.entrant.one_core and device == "gpu"]
        limit = SECONDS_A_TURN if device == "gpu" else float("inf")
        for worker in early:
            worker.go()
        for worker in sorted(workers, key=turn):
            if worker not in early:
                worker.go()
            started = time.monotonic()
            figures[worker.case.name][worker.entrant.name] = worker.collect(
                min(deadline, started + limit)
            )
            log(f"{worker.case.name}: {worker.entrant.name}, {time.monotonic() - started:.0f} s")
    return figures


def run(cases: list[Case], device: str, quick: bool) -> Iterator[tuple[Case, dict]]:
    """Each case with its entrants' figures. Only a run on a card has a time limit."""
    deadline = time.monotonic() + (SECONDS if device == "gpu" else float("inf"))
    at_once = (os.cpu_count() or 1) * 5 // 4
    for first in range(0, len(cases), at_once):
        wave = cases[first : first + at_once]
        figures = _wave(wave, device, quick, deadline)
        yield from ((case, figures[case.name]) for case in wave)


def _work(name: str, index: str, platform: str, *rows: str) -> None:
    case, sizes = all_cases()[name], list(map(int, rows))
    entrant = case.entrants[int(index)]
    where = ("cpu", _REFERENCE) if platform == _REFERENCE else (platform,)
    # A fit that needs much of the card, or all the cores, waits for its turn.
    waits = case.large or not entrant.uses_card
    early = sizes[:-1] if waits and len(sizes) > 1 else sizes
    trials = {n: Trial(case, entrant, n, *where) for n in early}
    print(json.dumps({"ready": trials[sizes[0]].figures["score"]}), flush=True)
    if sys.stdin.readline():
        for n in sizes:
            trial = trials.pop(n, None) or Trial(case, entrant, n, *where)
            print(json.dumps(trial.finish(5, 0.5)), flush=True)


if __name__ == "__main__":
    _work(*sys.argv[1:])
