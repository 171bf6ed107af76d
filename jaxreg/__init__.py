"""Fast, differentiable regression on JAX."""

from jaxreg.core.errors import ConvergenceWarning, DataWarning, FitError, JaxregWarning

__all__ = ["ConvergenceWarning", "DataWarning", "FitError", "JaxregWarning"]
