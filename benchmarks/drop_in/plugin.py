"""A pytest plugin that puts jaxreg's estimators in place of scikit-learn's, and logs each test."""

import importlib
import json
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest
from sklearn.utils import all_estimators

import jaxreg.sklearn
from jaxreg.sklearn.base import Estimator

PACKAGES = ("gaussian_process", "kernel_ridge", "linear_model", "svm", "tree")


def swap_estimators() -> None:
    """Change the public names alone, as a user who changes an import does."""
    all_estimators()  # so that scikit-learn's other modules have imported its own classes
    for package in PACKAGES:
        module = importlib.import_module(f"sklearn.{package}")
        for name in set(jaxreg.sklearn.__all__) & set(vars(module)):
            theirs, ours = getattr(module, name), getattr(jaxreg.sklearn, name)
            if hasattr(theirs, "_get_loss"):  # the GLM tests find their right answers with it
                ours._get_loss = theirs._get_loss
            setattr(module, name, ours)


def read_log(path: Path) -> dict[str, dict[str, Any]]:
    """The latest record of each test."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {record["test"]: record for record in map(json.loads, lines)}


class Recorder:
    """Appends a line to `log` as each test ends, and stops any after `timeout` core-seconds.

    Tests whose outcome in the log is one of `settled` are not run again.
    """

    def __init__(self, log: Path, timeout: int, settled: set[str]) -> None:
        self.log, self.timeout = log, timeout
        self.done = {test for test, record in read_log(log).items() if record["outcome"] in settled}
        self.used: set[str] = set()
        self.outcome, self.error = "passed", ""

    def pytest_configure(self) -> None:
        swap_estimators()

        def new(cls: type, *args: object, **kwargs: object) -> object:
            self.used.add(cls.__name__)
            return object.__new__(cls)

        def attribute(estimator: Estimator, name: str) -> object:
            if not name.startswith("__"):  # pytest itself looks at a parameter's class
                self.used.add(type(estimator).__name__)
            return object.__getattribute__(estimator, name)

        Estimator.__new__, Estimator.__getattribute__ = new, attribute

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.done]
        for item in items:
            if any(not mark.args for mark in item.iter_markers("xfail")):
                item.add_marker(pytest.mark.skip("scikit-learn expects its own estimator to fail."))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            pytest.exit(f"{report.nodeid} could not be imported:\n{report.longreprtext}", 2)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        self.used.clear()
        self.outcome, self.error = "passed", ""
        started = time.monotonic()
        result = yield
        record = {
            "test": item.nodeid,
            "outcome": self.outcome if self.used or self.outcome == "skipped" else "unrelated",
            "estimators": sorted(self.used),
            "error": self.error,
            "seconds": round(time.monotonic() - started, 2),
        }
        with self.log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Iterator[None]:
        def stop(*_: object) -> NoReturn:
            pytest.fail(f"Timed out after {self.timeout} core-seconds.")

        signal.signal(signal.SIGPROF, stop)
        signal.setitimer(signal.ITIMER_PROF, self.timeout)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Iterator[None]:
        report = yield
        if hasattr(report, "wasxfail"):  # scikit-learn does not expect it of its own estimator
            self.outcome = "skipped"
        elif not report.passed and self.outcome == "passed":
            self.outcome = report.outcome
            if call.excinfo is not None:
                self.error = " ".join(call.excinfo.exconly().split())[:400]
        return report
