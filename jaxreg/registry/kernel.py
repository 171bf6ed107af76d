"""The entries of the kernel machines."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import Data
from jaxreg.core.hyper import cast
from jaxreg.core.info import FitInfo
from jaxreg.core.text import printable
from jaxreg.kernels import Kernel
from jaxreg.kernels.product import tiled_product
from jaxreg.losses import Quantile
from jaxreg.models.gaussian_process import GaussianProcess
from jaxreg.models.kernel_model import KernelModel
from jaxreg.models.kernel_ridge import KernelRidge, require_sweep_memory
from jaxreg.models.nystrom import NystromRidge
from jaxreg.models.predictors import KernelExpansion, kernel_or_default
from jaxreg.models.rvr import RVR
from jaxreg.models.svr import SVR, NuSVR, solve_dual
from jaxreg.registry.displays import Listing, Units, setting_text, weighted_centers
from jaxreg.registry.entries import register
from jaxreg.registry.recipes import Grid, Recipe, Rows, decades
from jaxreg.registry.sweeps import (
    Sweep,
    Swept,
    cast_like,
    from_one_start,
    in_closed_form,
    in_turn,
)
from jaxreg.runtime import program
from jaxreg.solvers.kernel import nystrom
from jaxreg.solvers.kernel import path as kernel_path


def _show_expansion(fitted: KernelExpansion, units: Units) -> Listing:
    intercept = float(units.decode_target(np.asarray(fitted.intercept)))
    text = (
        f"{printable(units.target)} = {intercept:.10g} + the sum of weight * kernel(vector, row) "
        f"over {int(fitted.size):,} vectors\n"
        f"kernel, on standardised features: {setting_text(fitted.kernel)}"
    )
    return weighted_centers(text, units, centers=fitted.centers, weights=fitted.coef)


@program
def _expansions(
    kernel: Kernel, centers: Array, coef: Float[Array, "k m"], intercept: Array, X: Array
) -> Float[Array, "k t"]:
    """The predictions of several fits on the same centres, from one pass over the kernel."""
    return tiled_product(kernel, X, centers, coef.T).T + intercept[:, None]


@program
def _sweep_kernel_ridge(
    model: KernelRidge, alphas: Array, data: Data, X: Array, key: PRNGKeyArray
) -> Swept:
    require_sweep_memory(data.X)
    kernel = cast(kernel_or_default(model.kernel, data.X, data.w), X.dtype)
    K, rows = kernel.tile(data.X, data.X), jnp.arange(len(data.X))[None]
    coef, b = kernel_path.solve(K, data.y[:, None], rows, data.w[None], alphas, model.fit_intercept)
    return in_closed_form(kernel.matvec(X, data.X, coef[0, :, 0].T).T + b[0])


register(
    "kernel-ridge",
    KernelRidge,
    KernelExpansion,
    recipe=Recipe(
        lambda rows: KernelRidge(rows.kernel, fit_intercept=True),
        lambda rows: {**rows.lengthscales(0.25, 0.5, 1, 2, 4), "alpha": decades(-3, 1)},
        tuning_rows=2000,
        compare_rows=8000,
    ),
    sweep=Sweep("alpha", _sweep_kernel_ridge),
    display=_show_expansion,
)


def _sweep_nystrom(
    model: NystromRidge, alphas: Array, data: Data, X: Array, key: PRNGKeyArray
) -> Swept:
    """With an exact Gram matrix in float64, conjugate gradients would have nothing to correct."""
    if X.dtype != jnp.float64 or not model._has_few_centers(len(data.w)):
        return from_one_start(model, alphas, data, X, key)
    problem = cast_like(model, X)._problem(data, key)
    return _exact_nystrom(problem, nystrom.features(problem, exact=True, smooth=False), alphas, X)


@program
def _exact_nystrom(p: nystrom.Problem, f: nystrom.Features, alphas: Array, X: Array) -> Swept:
    coef, intercept = nystrom.path(p, f, alphas)
    return in_closed_form(_expansions(p.kernel, p.centers, coef[..., 0], intercept[:, 0], X))


register(
    "nystrom",
    NystromRidge,
    KernelExpansion,
    recipe=Recipe(
        lambda rows: NystromRidge(rows.kernel, fit_intercept=True, std=False),
        lambda rows: {**rows.lengthscales(0.25, 0.5, 1, 2), "alpha": decades(-3, 0, 1)},
        tuning_rows=4000,
    ),
    sweep=Sweep("alpha", _sweep_nystrom),
    display=_show_expansion,
)


def _gaussian_process(rows: Rows) -> GaussianProcess:
    few_features = rows.X.shape[1] <= 30
    return GaussianProcess(rows.kernel, fit_intercept=True, optimize=True, per_feature=few_features)


def _pretune_gaussian_process(model: Model, sample: Rows, key: PRNGKeyArray) -> Model:
    if not (isinstance(model, GaussianProcess) and model.optimize):
        return model
    tuned = model.fit(sample.X, sample.y, key=key)
    kernel, noise = jax.device_get((tuned.kernel, tuned.noise))
    return GaussianProcess(kernel, noise, model.fit_intercept)


register(
    "gp",
    GaussianProcess,
    KernelExpansion,
    recipe=Recipe(
        _gaussian_process, tuning_rows=1000, compare_rows=8000, pretune=_pretune_gaussian_process
    ),
    display=_show_expansion,
)


def _support_vector_grid(rows: Rows) -> Grid:
    return {**rows.lengthscales(0.5, 1, 2), "C": [0.3, 1, 3, 10, 30]}


@program
def _rescaled(duals: Array, old_C: Array, C: Array) -> Array:
    return jnp.where(jnp.isfinite(duals).all(), duals / old_C * C, 0)


def _sweep_support_vectors(
    model: SVR | NuSVR, Cs: Array, data: Data, X: Array, key: PRNGKeyArray
) -> Swept:
    """Each fit starts from the one before, scaled to the new bounds, which keeps it feasible."""
    model = cast_like(model, X)
    kernel = kernel_or_default(model.kernel, data.X, data.w)

    def fit(previous: tuple, C: Array) -> tuple[tuple, tuple[Array, Array, FitInfo]]:
        duals, old_C = previous
        duals, intercept, _, info = solve_dual(model, kernel, C, data, _rescaled(duals, old_C, C))
        return (duals, C), (duals, intercept, info)

    nothing = np.zeros(data.y.shape, X.dtype), np.ones((), X.dtype)
    duals, intercept, info = in_turn(fit, nothing, Cs)
    return _expansions(kernel, data.X, duals, intercept, X), info


register(
    "svr",
    SVR,
    KernelExpansion,
    recipe=Recipe(
        lambda rows: SVR(rows.kernel), _support_vector_grid, tuning_rows=2000, compare_rows=20_000
    ),
    sweep=Sweep("C", _sweep_support_vectors, as_a_fit=True),
    display=_show_expansion,
)
register(
    "nu-svr",
    NuSVR,
    KernelExpansion,
    recipe=Recipe(
        lambda rows: NuSVR(rows.kernel), _support_vector_grid, tuning_rows=2000, compare_rows=20_000
    ),
    sweep=Sweep("C", _sweep_support_vectors, as_a_fit=True),
    display=_show_expansion,
)
register(
    "kernel-model",
    KernelModel,
    KernelExpansion,
    recipe=Recipe(
        lambda rows: KernelModel(rows.kernel, Quantile(0.5)),
        lambda rows: {**rows.lengthscales(0.5, 1, 2), "alpha": [0.03, 0.1, 0.3, 1]},
        tuning_rows=2000,
        compare_rows=20_000,
    ),
    display=_show_expansion,
)
register(
    "rvr",
    RVR,
    KernelExpansion,
    recipe=Recipe(
        lambda rows: RVR(rows.kernel),
        lambda rows: rows.lengthscales(0.5, 1, 2),
        tuning_rows=1000,
        compare_rows=4000,
    ),
    display=_show_expansion,
)
