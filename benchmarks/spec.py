"""What a benchmark case is. Each module in `benchmarks/cases` lists its own in `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Data(NamedTuple):
    X: Any
    y: Any
    X_test: Any
    y_test: Any


def rmse(model: Any, prediction: np.ndarray, data: Data) -> float:
    return float(np.sqrt(np.mean((prediction.astype(float) - data.y_test) ** 2)))


@dataclass(frozen=True)
class Entrant:
    """One library's way through a case."""

    name: str
    fit: Callable[[Any, Any], Any]
    predict: Callable[[Any, Any], Any] = lambda model, X: model.predict(X)
    requires: str | None = None
    """The module without which it is skipped."""
    target: float | None = None
    """How many times faster than this peer jaxreg aims to be."""
    uses_jax: bool = False
    """Whether its data are put on the device first. That transfer is timed apart."""
    prepare: Callable[[np.ndarray], Any] = np.asarray
    """Puts X in the layout that the library prefers, before any timing."""
    on_cpu: bool = False
    """Whether it stays on the host's CPU in a GPU run."""


def ours(fit: Callable[[Any, Any], Any], **options: Any) -> Entrant:
    return Entrant("jaxreg", fit, uses_jax=True, **options)


def ours_on_cpu(fit: Callable[[Any, Any], Any], **options: Any) -> Entrant:
    return Entrant("jaxreg on the CPU", fit, uses_jax=True, on_cpu=True, **options)


@dataclass(frozen=True)
class Case:
    name: str
    work: str
    """The problem in a few words, for the table."""
    data: Callable[[int], Data]
    """Float64 data with that many training rows."""
    rows: int
    entrants: tuple[Entrant, ...]
    """jaxreg, then its peers."""
    dtype: str = "float64"
    suite: str = "cpu"
    quick_rows: int = 300
    smaller_rows: tuple[int, ...] = ()
    """Further sizes, timed to find where jaxreg starts to win."""
    metric: str = "test RMSE"
    score: Callable[[Any, np.ndarray, Data], float] = rmse
    """From the model, its test predictions and the data. Lower is better."""
    slack: float = 0.001
    """The share by which jaxreg's score may exceed a peer's before the ratio is void."""


def all_cases() -> dict[str, Case]:
    package = importlib.import_module("benchmarks.cases")
    names = [f"{package.__name__}.{m.name}" for m in pkgutil.iter_modules(package.__path__)]
    return {case.name: case for name in names for case in importlib.import_module(name).CASES}
