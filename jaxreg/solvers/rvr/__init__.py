"""Sparse Bayesian regression: the prior precisions that maximise the evidence, and the posterior.

The solvers work with ratios, each a weight's precision times the noise variance. With the ratios
held, the best noise has a closed form, and changing it changes no factorisation.
"""

from jaxreg.solvers.rvr.problem import FeatureBasis, KernelBasis, Problem
from jaxreg.solvers.rvr.solution import Solution, solve

__all__ = ["FeatureBasis", "KernelBasis", "Problem", "Solution", "solve"]
