"""Generalised linear models, by Newton's method with step halving."""

from jaxreg.solvers.glm.problem import Problem
from jaxreg.solvers.glm.solution import Details, solve

__all__ = ["Details", "Problem", "solve"]
