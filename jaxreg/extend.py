"""All that the author of a model, a kernel, a loss or a penalty needs."""

from jaxreg.core.base import Fitted, Model
from jaxreg.core.capabilities import (
    HasDeviance,
    HasEvidence,
    HasEvidenceTrace,
    HasHistory,
    HasSummary,
    MayLackStd,
    PredictsInterval,
    PredictsStd,
    Splitter,
    has_intervals,
    has_std,
)
from jaxreg.core.checks import ALL_STORES, DENSE_STORES, SHARDED_STORES, SPARSE_STORES, Data, Input
from jaxreg.core.hyper import (
    NON_NEGATIVE,
    POSITIVE,
    REAL,
    SHARE,
    UNIT,
    Domain,
    Hyper,
    Tunable,
    cast,
    flag,
    hyper,
    option,
    tolerance,
)
from jaxreg.core.info import FitInfo, Status
from jaxreg.design import (
    Matrix,
    centred_product,
    centred_sums,
    columns,
    gram,
    map_rows,
    sum_rows,
    times,
    transposed_times,
    weighted_mean,
    weighted_variance,
)
from jaxreg.kernels import Kernel
from jaxreg.kernels.product import tiled_product
from jaxreg.losses import Loss, Pieces, PiecewiseLinear
from jaxreg.models.predictors import KernelExpansion, LinearFit, kernel_or_default
from jaxreg.penalties import Penalty
from jaxreg.registry import register
from jaxreg.registry.displays import Listing, Units, equation
from jaxreg.registry.recipes import Recipe, Rows
from jaxreg.registry.sweeps import Sweep, in_turn
from jaxreg.runtime import program
from jaxreg.runtime.cholesky import cho_solve, cholesky
from jaxreg.runtime.linalg import add_diagonal, matmul, safe_divide, safe_sqrt
from jaxreg.runtime.tracing import when
from jaxreg.solvers.conjugate import Jacobi, Stopping, System
from jaxreg.solvers.conjugate import solve as conjugate_gradients
from jaxreg.solvers.conjugate import solve_or_nan as conjugate_gradients_or_nan
from jaxreg.solvers.driver import State, run, step_limit
from jaxreg.solvers.implicit import Implicit

__all__ = [
    "ALL_STORES",
    "DENSE_STORES",
    "NON_NEGATIVE",
    "POSITIVE",
    "REAL",
    "SHARDED_STORES",
    "SHARE",
    "SPARSE_STORES",
    "UNIT",
    "Data",
    "Domain",
    "FitInfo",
    "Fitted",
    "HasDeviance",
    "HasEvidence",
    "HasEvidenceTrace",
    "HasHistory",
    "HasSummary",
    "Hyper",
    "Implicit",
    "Input",
    "Jacobi",
    "Kernel",
    "KernelExpansion",
    "LinearFit",
    "Listing",
    "Loss",
    "Matrix",
    "MayLackStd",
    "Model",
    "Penalty",
    "Pieces",
    "PiecewiseLinear",
    "PredictsInterval",
    "PredictsStd",
    "Recipe",
    "Rows",
    "Splitter",
    "State",
    "Status",
    "Stopping",
    "Sweep",
    "System",
    "Tunable",
    "Units",
    "add_diagonal",
    "cast",
    "centred_product",
    "centred_sums",
    "cho_solve",
    "cholesky",
    "columns",
    "conjugate_gradients",
    "conjugate_gradients_or_nan",
    "equation",
    "flag",
    "gram",
    "has_intervals",
    "has_std",
    "hyper",
    "in_turn",
    "kernel_or_default",
    "map_rows",
    "matmul",
    "option",
    "program",
    "register",
    "run",
    "safe_divide",
    "safe_sqrt",
    "step_limit",
    "sum_rows",
    "tiled_product",
    "times",
    "tolerance",
    "transposed_times",
    "weighted_mean",
    "weighted_variance",
    "when",
]
