"""Every constant that depends on the device: one `Profile` for a CPU, and one for a GPU.

A choice changes how fast a fit runs, and never what it converges to. Unless its docstring says how
it was measured, it was not. Measurements of a CPU are from two cores of an AMD EPYC. No value for a
GPU has been measured.
"""

import dataclasses
from typing import Literal

from jaxreg.runtime.profiles.choice import choice, chosen_for
from jaxreg.runtime.profiles.factors import FactorsChoices
from jaxreg.runtime.profiles.kernel_ridge import KernelRidgeChoices
from jaxreg.runtime.profiles.kernels import KernelsChoices
from jaxreg.runtime.profiles.lasso import LassoChoices
from jaxreg.runtime.profiles.linear import LinearChoices
from jaxreg.runtime.profiles.network import NetworkChoices
from jaxreg.runtime.profiles.rvr import RVRChoices
from jaxreg.runtime.profiles.selection import SelectionChoices
from jaxreg.runtime.profiles.svr import SVRChoices
from jaxreg.runtime.profiles.tree import TreeChoices


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """A device's choices: those that all solvers share, and then a group for each family."""

    name: str

    tile_entries: int = choice(cpu=1 << 21, gpu=1 << 26)
    """Entries in one tile of a matrix that is never stored.

    A CPU wants the tile in its cache, and a GPU wants few tiles.
    """
    row_sums_a_tile: int = choice(cpu=8, gpu=1)
    """A sum over rows takes tiles this many times smaller, as it holds several."""
    tests_every_step: bool = choice(cpu=True, gpu=False)
    """Whether a loop of light steps tests its condition after each, or only after a block of them.

    A GPU waits for the host at each test. `python -m benchmarks.syncs` counts those waits.
    """
    most_traced_capacities: int = choice(cpu=4, gpu=2)
    """The sizes of a growing solver that a trace compiles, whether it will need them or not.

    A GPU compiles each more slowly. What a larger size costs it to run was not measured.
    """
    seconds_a_call: float = choice(cpu=0.2, gpu=0.2)
    """How long an eager solver runs between returns to Python, for progress and Ctrl-C."""
    entries_a_first_call: int = choice(cpu=1 << 21, gpu=1 << 21)
    """Before its first return, a solver takes 1 to 16 steps: this over its largest array's size."""
    float32_products: Literal["full", "TF32_TF32_F32_X3", "BF16_BF16_F32_X6"] = choice(
        cpu="full", gpu="full"
    )
    """How a card multiplies two matrices of float32: in full, or by a `lax.DotAlgorithmPreset`.

    Those two add up three or six products of fewer bits, which run on its tensor cores.
    """
    most_host_checked_entries: int = choice(cpu=1 << 20, gpu=1 << 20)
    """NumPy checks the values of an X from the host with no more entries, and a program others."""
    query_block_bytes: int = choice(cpu=1 << 22, gpu=1 << 28)
    """A linear prediction takes a far larger X from the host in blocks of about this size.

    A CPU then copies each into memory that it has used before, and reads it from its cache.
    """

    factors: FactorsChoices
    linear: LinearChoices
    lasso: LassoChoices
    kernels: KernelsChoices
    kernel_ridge: KernelRidgeChoices
    svr: SVRChoices
    rvr: RVRChoices
    tree: TreeChoices
    network: NetworkChoices
    selection: SelectionChoices

    def __hash__(self) -> int:
        return hash(self.name)  # every call of a program looks its profile up


CPU = chosen_for("cpu", Profile, name="cpu")
GPU = chosen_for("gpu", Profile, name="gpu")
