"""The device's choices for support vector regression."""

import dataclasses
from typing import NamedTuple

from jaxreg.runtime.profiles.choice import choice


class Costs(NamedTuple):
    """Rough seconds of the two solvers' work. Only ratios matter, to within a factor of two."""

    pair_step_a_member: float
    """One pair step, for each row of the working set."""
    pair_step_a_row: float
    """One pair step's share of the work between working sets, for each row of the table."""
    newton_overhead: float
    """A run of Newton steps, whatever its size."""
    factorisation_a_cube: float
    """A Cholesky factorisation of m rows, for each of m³."""
    product_an_entry: float
    """A Newton step's kernel products, for each pair of a free row and any row."""


@dataclasses.dataclass(frozen=True)
class SVRChoices:
    working_set_rows: int = choice(cpu=512, gpu=1024)
    """The rows that SMO works on between two updates of all residuals. A multiple of 4.

    On one core, 256 was slower on the ames table, and 1,024 on the computers table.
    """
    undivided_rows: int = choice(cpu=768, gpu=1536)
    """A table of up to this many rows is one working set. Not measured."""
    fuses_pair_steps: bool = choice(cpu=True, gpu=False)
    """Whether the loop of pair steps is compiled into one function, by `runtime.fusion`.

    On one core with JAX 0.10.2, a step on 512 rows in float64 then takes 2 µs, not 3 to 5.
    """
    maximum_lanes: int | None = choice(cpu=32, gpu=None)
    """A pair step's maxima first compare runs of this length, element by element, if it is set.

    On one core, that takes a third off the time of a step on 512 rows.
    """
    stored_rows: int = choice(cpu=2048, gpu=0)
    """An eager fit stores the kernel matrix of a table of up to this many rows.

    On one core, that saves a sixth of a fit to 2,000 rows of Friedman's 10 features.
    """
    stored_rows_a_feature: int = choice(cpu=128, gpu=0)
    """It also does so with up to this many rows for each feature, as entries then cost more.

    Where the two ways cost the same was not measured.
    """
    most_stored_rows: int = choice(cpu=6144, gpu=0)
    """It never does so with more rows than this, which limits the memory. Not measured."""
    stored_rows_a_chunk: int = choice(cpu=8, gpu=8)
    """A product with a stored matrix adds up this many of its rows in one pass.

    On one core, 256 rows of 2,368 then take half as long as by gathers of 32.
    """
    halvings_a_round: int = choice(cpu=1, gpu=4)
    """A bisection tries 2^this - 1 points at once, which saves kernel launches. Not measured."""
    most_newton_rows: int = choice(cpu=8192, gpu=32_768)
    """The largest free set that an eager Newton step may factor. Not measured."""
    most_traced_newton_rows: int = choice(cpu=2048, gpu=2048)
    """The same under a trace, which reserves the memory whether used or not. Not measured."""
    least_newton_rows: int = choice(cpu=512, gpu=512)
    """The least capacity for which a Newton step is compiled. Not measured."""
    least_traced_newton_rows: int = choice(cpu=512, gpu=2048)
    """The same under a trace. A GPU compiles one size only. What that costs was not measured."""
    costs: Costs | None = choice(
        cpu=Costs(
            pair_step_a_member=4e-9,
            pair_step_a_row=5e-10,
            newton_overhead=0.2,
            factorisation_a_cube=5e-12,
            product_an_entry=2e-9,
        ),
        gpu=None,
    )
    """What decides when SMO hands over to Newton. With None it does so at the first review.

    The first is from timing pair steps on 512 rows. The others are rough estimates for two cores.
    """
