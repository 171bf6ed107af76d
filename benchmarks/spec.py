"""What a benchmark case is. Each module in `benchmarks/cases` lists its own in `CASES`."""

import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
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
    most_rows: int | None = None
    """The largest size that it has time for in a GPU run."""
    one_core: bool = False

    @property
    def uses_card(self) -> bool:
        return self.requires == "torch" or (self.uses_jax and not self.on_cpu)

    def installed(self) -> bool:
        return not self.requires or importlib.util.find_spec(self.requires) is not None


def ours(fit: Callable[[Any, Any], Any], **options: Any) -> Entrant:
    return Entrant("jaxreg", fit, uses_jax=True, **options)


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
    target_seconds: float | None = None
    large: bool = False
    """Whether its full size needs so much of a card that it must have that to itself."""


def gpu_case(
    name: str,
    work: str,
    data: Callable[[int], Data],
    sizes: tuple[int, ...],
    own: Entrant,
    *peers: Entrant,
    cpu_rows: int | None = None,
    cpu_target: float | None = None,
    **options: Any,
) -> Case:
    """jaxreg on a card, and on its host's CPU up to `cpu_rows`. `sizes` start with the full one."""
    cpu = replace(own, name="jaxreg on the CPU", on_cpu=True, most_rows=cpu_rows, target=cpu_target)
    options = {"dtype": "float32", "suite": "gpu", "smaller_rows": sizes[1:]} | options
    return Case(f"gpu-{name}", work, data, sizes[0], (own, *peers, cpu), **options)


def all_cases() -> dict[str, Case]:
    package = importlib.import_module("benchmarks.cases")
    names = [f"{package.__name__}.{m.name}" for m in pkgutil.iter_modules(package.__path__)]
    return {case.name: case for name in names for case in importlib.import_module(name).CASES}
