"""A Gaussian process whose kernels are a function of a vector θ, on one table in float64."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxreg.core import checks, padding
from jaxreg.core.limits import Interval
from jaxreg.runtime import memory, shapes
from jaxreg.solvers.kernel import tied_evidence
from jaxreg.solvers.kernel.tied_evidence import Tied

_TOL = 1e-6
"""On the slopes of the log evidence of a row."""
_MOST_STEPS = 2000


class TiedProcess:
    """The evidence for each θ. `noise` is the known part of each row's variance."""

    def __init__(self, kernels: Tied, noise: np.ndarray, X: np.ndarray, y: np.ndarray) -> None:
        n = len(X)
        work = f"The evidence of a Gaussian process on {n:,} rows"
        memory.require(8 * n * n * X.itemsize, work, "Use RVR, NystromRidge, or fewer rows.")
        given = checks.given_data(X, y, None, many_targets=True, stores=())
        data = padding.training_rows(given, shapes.PAIRS)
        known = shapes.padded(noise, len(data.w))
        self._problem = tied_evidence.Problem(kernels, known, data.X, data.y, data.w)

    def log_evidence(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The log evidence and its gradient in θ."""
        value, gradient = tied_evidence.log_evidence(jax.device_put(theta), self._problem)
        return float(value), np.array(gradient)

    def likeliest(self, starts: Sequence[np.ndarray], bounds: Interval, name: str) -> np.ndarray:
        """The best θ that an ascent from any start reaches. Warnings begin with `name`."""
        tol = jax.device_put(np.float64(_TOL))
        ends = [
            tied_evidence.ascend(
                self._problem,
                jax.device_put(np.clip(start, *bounds)),
                bounds,
                tol=tol,
                max_iter=_MOST_STEPS,
            )
            for start in starts
        ]
        best = min(jax.device_get(ends), key=lambda end: (bool(end.info.failed), float(end.value)))
        best.info.report(name)
        return np.array(best.x)
