"""Support vector regression: the solvers of its dual, its intercept, and its derivatives."""

from jaxreg.solvers.svr.dual import Problem
from jaxreg.solvers.svr.solution import solve

__all__ = ["Problem", "solve"]
