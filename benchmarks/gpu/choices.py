"""The GPU profile's open choices, as races in order of value."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import kernel
from benchmarks.data import friedman
from benchmarks.gpu import refinement
from benchmarks.spec import Case, all_cases
from jaxreg.runtime.compiler import FUSION_AUTOTUNER
from jaxreg.runtime.profiles import CPU


class Workload(NamedTuple):
    case: Case
    negligible: float
    """An error that counts against no contender: the solver's tolerance, or rounding."""


class Contender(NamedTuple):
    name: str
    choices: Mapping[str, object] = {}
    """Its changes to the profile."""
    flag: str = ""
    """What it adds to XLA_FLAGS."""
    fit: Callable[[Any, Any], Any] | None = None
    """Its own method, in place of the workload's."""


class Race(NamedTuple):
    workloads: tuple[Workload, ...]
    rivals: tuple[Contender, ...]

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return BUILT_IN, *self.rivals


BUILT_IN = Contender("built in")


def _workload(name: str, rows: int, negligible: float, **changes: Any) -> Workload:
    case = all_cases()[f"gpu-{name}"]
    return Workload(dataclasses.replace(case, **{"name": name, "rows": rows} | changes), negligible)


def _product(features: int) -> Workload:
    data = functools.partial(friedman, features=features)
    product = _workload("kernel-product", 200_000, 1e-6, data=data)
    return product._replace(case=dataclasses.replace(product.case, name=f"product-{features}"))


def _values(choice: str, *values: object) -> tuple[Contender, ...]:
    return tuple(Contender(f"{choice} = {value}", {choice: value}) for value in values)


def _blocks(rows: int) -> Contender:
    choices = {"factors.blocked_from_rows": 2 * rows, "factors.block_rows": rows}
    return Contender(f"blocks of {rows} rows", choices | {"factors.divided_rows": rows})


def _in_float32(X: Any, y: Any) -> Any:
    return kernel.FIT(X.astype(np.float32), y.astype(np.float32))


_SVR = _workload("svr", 50_000, 2e-3)
_LARGE_C = _workload("svr-large-c", 8000, 2e-3)
_BUFFERS = "--xla_gpu_enable_command_buffer="
_FREE_PAIR_STEPS = dict.fromkeys(CPU.svr.costs._fields, 0) | {"newton_overhead": 1}
"""Costs under which SMO never hands over."""

RACES = {
    "race-products": Race(
        (_product(28), _workload("nystrom", 50_000, 2e-3)),
        _values("float32_products", "TF32_TF32_F32_X3", "BF16_BF16_F32_X6"),
    ),
    "race-command-buffers": Race(
        (_workload("lasso-cv", 1000, 2e-3), _SVR),
        (
            Contender("loops in command buffers", flag=f"{_BUFFERS}+WHILE,+CONDITIONAL"),
            Contender("no command buffers", flag=_BUFFERS),
        ),
    ),
    "race-autotuner": Race(
        (_product(3), _product(28)),
        (Contender("the fusion autotuner", flag=f"--{FUSION_AUTOTUNER}=true"),),
    ),
    "race-tiles": Race(
        (_product(10), _product(28)), _values("tile_entries", 1 << 22, 1 << 24, 1 << 28)
    ),
    "race-distances": Race(
        (_product(10), _product(28)), _values("kernels.most_features_by_differences", 4, 32)
    ),
    "race-working-set": Race((_SVR,), _values("svr.working_set_rows", 512, 2048, 4096)),
    "race-newton": Race(
        (_SVR, _LARGE_C),
        (
            Contender("SMO alone", {"svr.costs": _FREE_PAIR_STEPS}),
            Contender("Newton when a CPU would", {"svr.costs": CPU.svr.costs._asdict()}),
        ),
    ),
    "race-blocks": Race((_workload("kernel-ridge", 16_000, 1e-5),), (_blocks(1024), _blocks(4096))),
    "race-refinement": Race(
        (_workload("kernel-ridge", 12_000, 1e-8, dtype="float64"),),
        (
            Contender("a float32 factor, refined", fit=refinement.fit),
            Contender("float32 alone", fit=_in_float32),
        ),
    ),
}
