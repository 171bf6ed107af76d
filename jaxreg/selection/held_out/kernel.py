"""The rules for kernel models and RBF networks."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.core.checks import Data
from jaxreg.core.hyper import Hyper
from jaxreg.kernels import Kernel
from jaxreg.losses import Pieces
from jaxreg.models.gaussian_process import GaussianProcess, GaussianProcessFit
from jaxreg.models.kernel_ridge import KernelRidge, KernelRidgeFit
from jaxreg.models.nystrom import NystromRidge, NystromRidgeFit
from jaxreg.models.rbf import RBFLayer, RBFNetwork, RBFNetworkFit
from jaxreg.models.rbf.layer import units_of
from jaxreg.models.rvr import RVR, SparseBayes
from jaxreg.models.rvr_fit import SparsePosterior
from jaxreg.models.svr import SVR, NuSVR, SVRFit
from jaxreg.runtime import is_eager, memory, program, shapes
from jaxreg.runtime.linalg import add_diagonal, eps_of, per_row, safe_divide
from jaxreg.selection.held_out.linear import squared_loss
from jaxreg.selection.kernel_ridge_cv import KernelRidgeCV, KernelRidgeCVFit
from jaxreg.selection.study import Side
from jaxreg.solvers.held_out import dual, newton, pivots
from jaxreg.solvers.held_out.problem import HeldOut, Problem, is_lost
from jaxreg.solvers.svr.dual import ROUNDING_UNITS

_FREE_ROWS = shapes.Ladder(rungs_a_doubling=4, least_step=64)


def require_memory(data: Data, side: int) -> None:
    """Refuse work on a few matrices that have a row for each row, and `side` columns."""
    n, dtype = len(data.w), data.w.dtype
    needed = (3 * n + 2 * side) * side * dtype.itemsize
    memory.require(needed, f"Leave-one-out on {n:,} rows", "Use folds, such as cv=5.", dtype)


def capacity_for(data: Data, free: Bool[Array, " n"]) -> int:
    """A size that holds the free rows. It refuses one that is beyond the memory budget."""
    n = len(free)
    capacity = min(_FREE_ROWS.rung(max(int(np.sum(np.asarray(free))), 1)), n) if is_eager() else n
    require_memory(data, capacity)
    return capacity


@program
def _ridge(
    kernel: Kernel, data: Data, alpha: Hyper, jitter: Array | np.ndarray, fit_intercept: bool
) -> HeldOut:
    alpha = jnp.asarray(alpha, jitter.dtype) + jitter
    return dual.ridge(kernel, data.X, data.y, data.w, alpha=alpha, fit_intercept=fit_intercept)


def ridge(model: KernelRidge | KernelRidgeCV, fitted: KernelRidgeFit, rows: Side) -> HeldOut:
    require_memory(rows.data, len(rows.data.w))
    alpha = fitted.alpha if isinstance(fitted, KernelRidgeCVFit) else model.alpha  # type: ignore[union-attr]
    return _ridge(fitted.kernel, rows.data, alpha, fitted.jitter, model.fit_intercept)


def gaussian_process(model: GaussianProcess, fitted: GaussianProcessFit, rows: Side) -> HeldOut:
    data, n = rows.data, len(rows.data.w)
    require_memory(data, n)
    return dual.gaussian_process(
        shapes.padded_factor(fitted.factor, n),
        data.y,
        data.w,
        noise=shapes.padded(fitted.noise, n) if fitted.noise.ndim else fitted.noise,
        jitter=fitted.jitter,
        level=fitted.intercept,
        fit_intercept=model.fit_intercept,
    )


class AtCenters(eqx.Module):
    """The features that are a kernel's values at some centres."""

    kernel: Kernel
    centers: Float[Array, "m d"]

    def __call__(self, X: Array) -> Array:
        return self.kernel.tile(X, self.centers)


def nonzero_terms(coef: Float[Array, "m *targets"]) -> Bool[Array, " m"]:
    """The terms that do not merely fill an array."""
    return jnp.any(coef.reshape(len(coef), -1) != 0, axis=1)


@program
def _nystrom_problem(
    fitted: NystromRidgeFit, data: Data, alpha: Hyper, fit_intercept: bool
) -> Problem:
    features, eta = AtCenters(fitted.kernel, fitted.centers), fitted._predict(data.X)
    norm = add_diagonal(features(fitted.centers), fitted.jitter)
    return Problem(
        features=features,
        X=data.X,
        w=data.w,
        eta=eta,
        derivatives=squared_loss(data, eta),
        coef=fitted.coef,
        active=nonzero_terms(fitted.coef),
        stiffness=jnp.asarray(alpha, eta.dtype) * norm,
        fit_intercept=fit_intercept,
        quadratic=True,
    )


def nystrom(model: NystromRidge, fitted: NystromRidgeFit, rows: Side) -> HeldOut:
    problem = _nystrom_problem(fitted, rows.data, model.alpha, model.fit_intercept)
    return newton.solve(problem, ill_conditioned=True)


@program
def _network_problem(layer: RBFLayer, data: Data, alpha: Hyper) -> Problem:
    eta = layer.batch(data.X)
    derivatives = squared_loss(data, eta)
    if alpha is None:
        # The fit chose it. At the optimum, alpha |weights|² = Σ w (y - f) (f - c) for any c.
        level = jnp.sum(per_row(data.w, eta) * eta, axis=0, keepdims=True) / jnp.sum(data.w)
        shrinkage = -jnp.sum(derivatives.slope * (eta - level))
        alpha = jnp.maximum(safe_divide(shrinkage, jnp.sum(layer.weights**2)), 0)
    return Problem(
        features=units_of(layer),
        X=data.X,
        w=data.w,
        eta=eta,
        derivatives=derivatives,
        coef=layer.weights,
        active=nonzero_terms(layer.weights),
        stiffness=jnp.full(len(layer.weights), alpha, eta.dtype),
        fit_intercept=True,
    )


def network(model: RBFNetwork, fitted: RBFNetworkFit, rows: Side) -> HeldOut:
    problem = _network_problem(fitted.network, rows.data, model.weights.alpha)
    return newton.solve(problem, ill_conditioned=True)


@program
def _from_posterior(data: Data, mean: Array, std: Array, noise: Array) -> HeldOut:
    room = 1 - data.w * std**2 / noise
    doubtful = is_lost(room)
    return HeldOut(data.y - (data.y - mean) / jnp.where(doubtful, 1, room), doubtful)


def sparse_bayes(model: RVR | SparseBayes, fitted: SparsePosterior, rows: Side) -> HeldOut:
    """With the precisions held, a row's leverage is its posterior variance over the noise."""
    X = rows.data.X
    std = fitted.predict_std(X, include_noise=False)
    return _from_posterior(rows.data, fitted.predict(X), std, fitted.noise)


@program
def with_kinks(
    kernel: Kernel, data: Data, a: Array, prediction: Array, pieces: Pieces, C: Hyper
) -> tuple[dual.Expansion, pivots.Kinks]:
    """The fit with the duals `a`, for C times a piecewise linear loss."""
    below, above, epsilon, C = (jnp.asarray(value, a.dtype) for value in (*pieces, C))
    low, high = -below * C * data.w, above * C * data.w
    rounding = ROUNDING_UNITS * eps_of(a) * (high - low)
    free = (a != 0) & (low + rounding < a) & (a < high - rounding)
    a = jnp.where(data.w > 0, a, 0)
    expansion = dual.Expansion(kernel, data.X, data.w, a, prediction, free, jnp.zeros_like(a))
    return expansion, pivots.Kinks(data.y, low, high, epsilon)


@program
def _by_row(coef: Array, rows: Array, w: Array) -> Float[Array, " n"]:
    return jnp.zeros_like(w).at[rows].add(coef)


def support_vectors(model: SVR | NuSVR, fitted: SVRFit, rows: Side) -> HeldOut:
    """nu-SVR's tube keeps the width that it learned."""
    data, one = rows.data, np.float64(1)
    a, pieces = _by_row(fitted.coef, fitted.rows, data.w), Pieces(one, one, fitted.epsilon)
    expansion, kinks = with_kinks(fitted.kernel, data, a, fitted.predict(data.X), pieces, model.C)
    return pivots.solve(expansion, kinks, capacity_for(data, expansion.free))
