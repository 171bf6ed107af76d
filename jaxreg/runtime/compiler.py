"""How hard XLA's compiler works on a program. A small one compiles for longer than it runs.

The options go with each compilation, so no setting of JAX changes. They follow from the program
alone, so that a fit gives the same bits every time. docs/benchmarks.md has their effect.
"""

import functools
import math
import os
import re

import jax
import jaxlib

_TINY = 1 << 14
"""Up to this many entries in its largest array, a program that runs once is not optimised."""
_SMALL = 1 << 20
"""Up to this many, a program takes the code generator that compiles faster."""

_HAS_TWO_GENERATORS = jaxlib.__version__.startswith("0.10.")

FUSION_AUTOTUNER = "xla_gpu_experimental_enable_fusion_autotuner"
"""With this on, XLA also compiles each reduction with Triton, to time it. That can take minutes.

docs/gpu.md has the case.
"""


def options(stablehlo: str, platform: str, iterates: bool) -> dict[str, int | bool]:
    """XLA's options for a program. `iterates` says whether it holds a solver's loop."""
    if platform != "cpu":
        is_chosen = FUSION_AUTOTUNER in os.environ.get("XLA_FLAGS", "")
        return {FUSION_AUTOTUNER: False} if not is_chosen and _knows(FUSION_AUTOTUNER) else {}
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", stablehlo))
    largest = max((math.prod(map(int, shape[:-1].split("x"))) for shape in shapes), default=1)
    # By default, XLA leaves half of each AVX-512 register unused. Other processors ignore this.
    chosen: dict[str, int | bool] = {"xla_cpu_prefer_vector_width": 512}
    if largest > _SMALL:
        return chosen
    chosen["xla_cpu_parallel_codegen_split_count"] = 1
    if _HAS_TWO_GENERATORS:
        chosen["xla_cpu_use_fusion_emitters"] = False
    if largest <= _TINY and not iterates:
        chosen["xla_backend_optimization_level"] = 0
    return chosen


@functools.cache
def _knows(option: str) -> bool:
    """XLA refuses an option that it does not know, and any release may drop an experimental one."""
    try:
        jax.jit(lambda: None).lower().compile({option: False})
    except jax.errors.JaxRuntimeError:
        return False
    return True
