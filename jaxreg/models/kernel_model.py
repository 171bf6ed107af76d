"""Kernel regression under any convex loss."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import Data
from jaxreg.core.hyper import POSITIVE, Hyper, hyper, option, tolerance
from jaxreg.core.info import FitInfo, Status
from jaxreg.core.padding import is_built_in
from jaxreg.core.robust import bulk
from jaxreg.design import Matrix
from jaxreg.kernels import Kernel
from jaxreg.losses import EpsilonInsensitive, Loss, PiecewiseLinear, Quantile, Squared
from jaxreg.models.linear_model import LinearModel
from jaxreg.models.predictors import KernelExpansion, LinearFit, compact, kernel_or_default
from jaxreg.models.svr import _conclude, _pose
from jaxreg.penalties import L2
from jaxreg.runtime import memory, program, shapes
from jaxreg.runtime.linalg import eps_of
from jaxreg.runtime.tracing import is_traced
from jaxreg.solvers import svr
from jaxreg.solvers.driver import step_limit
from jaxreg.solvers.kernel import feature_map, smooth_loss

_MOST_NEWTON_STEPS = 200
_MATRICES_A_NEWTON_STEP = 3
_COPIES_OF_FEATURES = 7
"""The features, the kernel that they come from, and what `LinearModel` makes of them."""


class _Terms(NamedTuple):
    """A solution, with a coefficient for each training row or centre."""

    coef: Float[Array, " m"]
    intercept: Float[Array, ""]
    info: FitInfo


class KernelModel(Model[KernelExpansion]):
    """Kernel regression under a loss of your choice, such as Huber's or a quantile's.

    It minimises Σ w loss(y - f(x) - intercept) + alpha |f|² / 2, where |f| is the kernel's norm.
    With `Squared` that is `KernelRidge` with an intercept, and with `EpsilonInsensitive` it is
    `SVR` at C = 1 / alpha.

    Args:
        kernel: By default, an RBF kernel scaled to the data.
        loss: One of `jaxreg.losses`, or your own. SVR's solvers fit a piecewise linear one, in
            memory linear in n. Newton's method fits a smooth one, in n³ time and n² memory.
        alpha: The strength of the penalty.
        n_centers: If given, f is a sum over this many rows, drawn by weight, and the time is linear
            in n. The fit is then a `LinearModel` on their Nyström features, and `tol` and
            `max_iter` are that model's.
        tol: The largest violation of an optimality condition that may remain, in the units of y.
            The default is 0.001 of y's spread, or 1e-8 of it for a smooth loss in float64.
        max_iter: The most steps. The default is SVR's for a piecewise linear loss, and otherwise
            200 Newton steps.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> model = jaxreg.KernelModel(jaxreg.kernels.RBF(2.0), jaxreg.losses.Quantile(0.9))
        >>> bool(np.mean(y > model.fit(X, y).predict(X) + 0.01) <= 0.1)
        True
    """

    kernel: Kernel | None = None
    loss: Loss = eqx.field(default_factory=Squared)
    alpha: Hyper = hyper(POSITIVE, 1.0)
    n_centers: int | None = option(None, least=1)
    tol: float | None = tolerance()
    max_iter: int | None = option(None, least=1)

    def __check_init__(self) -> None:
        if not isinstance(self.loss, Loss):
            raise ValueError(
                "KernelModel: loss must be a loss, such as jaxreg.losses.Huber(); "
                f"got {self.loss!r}."
            )
        if isinstance(self.loss, PiecewiseLinear) and not is_built_in(self.loss):
            pieces = self.loss.pieces()
            if not any(map(is_traced, pieces)) and not all(piece >= 0 for piece in pieces):
                raise ValueError(
                    f"KernelModel: the pieces of {type(self.loss).__name__} must be zero or "
                    f"positive; got {pieces}."
                )

    def _ladder_for(self, X: Matrix) -> shapes.Ladder | None:
        is_long = self.n_centers is not None and len(X) >= self.n_centers
        return shapes.MANY_PASSES if is_long else shapes.PAIRS

    def _fit(self, data: Data, key: PRNGKeyArray) -> KernelExpansion:
        kernel = kernel_or_default(self.kernel, data.X, data.w)
        centers = data.X
        if self.n_centers is not None:
            centers, (coef, intercept, info) = _by_features(self, kernel, data, key)
        elif isinstance(self.loss, PiecewiseLinear):
            coef, intercept, info = _by_duals(self, kernel, data)
            if not isinstance(self.loss, Quantile):  # which has no tube to leave rows out
                centers, coef, _ = compact(centers, coef)
        else:
            coef, intercept, info = _by_newton(self, kernel, data)
        return KernelExpansion(kernel, centers, coef, intercept, info=info)


def _given_tol(model: KernelModel, data: Data) -> np.ndarray | None:
    return None if model.tol is None else np.asarray(model.tol, data.y.dtype)


def _by_duals(model: KernelModel, kernel: Kernel, data: Data) -> _Terms:
    assert isinstance(model.loss, PiecewiseLinear)
    max_iter = step_limit(model.max_iter or 1_000_000 + 2000 * data.n_given)
    problem, level = _dual_problem(
        kernel, model.loss, model.alpha, data, tol=_given_tol(model, data), max_iter=max_iter
    )
    return _from_duals(svr.solve(problem), level, data, model.loss)


@program
def _dual_problem(
    kernel: Kernel,
    loss: PiecewiseLinear,
    alpha: Array,
    data: Data,
    *,
    tol: np.ndarray | None,
    max_iter: Int[Array, ""],
) -> tuple[svr.Problem, Float[Array, ""]]:
    """SVR's problem for the targets less a level, and that level.

    A row's coefficient lies between -below w / alpha and above w / alpha.
    """
    below, above, epsilon = (jnp.asarray(piece, alpha.dtype) for piece in loss.pieces())
    posed = _pose(kernel, data, C=jnp.maximum(below, above) / alpha, nu=None, tol=tol)
    X, y = data.X, posed.y
    least, most = -below * data.w / alpha, above * data.w / alpha
    if type(loss) is EpsilonInsensitive:
        problem = svr.Problem(svr.Gram(kernel, X), y, most, epsilon, None, posed.tol, max_iter)
        return problem, posed.level
    if type(loss) is not Quantile:
        # A centre allows no tube. So each row comes twice, once for each edge of its tube.
        X, y = jnp.concatenate([X, X]), jnp.concatenate([y - epsilon, y + epsilon])
        least, most = jnp.pad(least, (len(least), 0)), jnp.pad(most, (0, len(most)))
    centre = (most + least) / 2
    problem = svr.Problem(
        K=svr.Gram(kernel, X),
        y=y,
        bound=(most - least) / 2,
        epsilon=jnp.zeros_like(epsilon),
        budget=None,
        tol=posed.tol,
        max_iter=max_iter,
        start=-centre,
        centre=centre,
    )
    return problem, posed.level


@program
def _from_duals(solution: svr.Solution, level: Array, data: Data, loss: PiecewiseLinear) -> _Terms:
    pieces = loss.pieces()
    a, intercept, _, info = _conclude(solution, level, data, pieces.epsilon)
    info = info.mark(Status.BAD_INPUT, ~jnp.all(jnp.array(pieces) >= 0))
    return _Terms(a.reshape(-1, len(data.y)).sum(axis=0), intercept, info)


def _by_newton(model: KernelModel, kernel: Kernel, data: Data) -> _Terms:
    needed = _MATRICES_A_NEWTON_STEP * len(data.y) ** 2 * data.y.dtype.itemsize
    work = f"KernelModel with a smooth loss on {data.n_given:,} rows"
    memory.require(needed, work, "Set n_centers.", data.y.dtype)
    max_iter = step_limit(model.max_iter or _MOST_NEWTON_STEPS)
    problem, level = _smooth_problem(
        kernel, model.loss, model.alpha, data, tol=_given_tol(model, data), max_iter=max_iter
    )
    (coef, intercept), info = smooth_loss.solve(problem)
    return _Terms(coef, _raised(intercept, level), info)


@program
def _smooth_problem(
    kernel: Kernel,
    loss: Loss,
    alpha: Array,
    data: Data,
    *,
    tol: np.ndarray | None,
    max_iter: Int[Array, ""],
) -> tuple[smooth_loss.Problem, Float[Array, ""]]:
    """The problem for the targets less a level, and that level."""
    usual = bulk(data.y, data.w)
    # Where most targets are equal, one outlier sets the spread, but moves f by no more than this.
    steepness = jnp.max(loss(jnp.stack([usual.spread, -usual.spread]))) / usual.spread
    pull = steepness / alpha * jnp.max(jnp.where(data.w > 0, kernel.diag(data.X), 0))
    spread = jnp.where(usual.tied & (pull > 0), jnp.minimum(usual.spread, pull), usual.spread)
    spread = lax.stop_gradient(jnp.where(spread > 0, spread, 1))
    wanted = (1e-3 if spread.dtype == jnp.float32 else 1e-8) * spread if tol is None else tol
    problem = smooth_loss.Problem(
        kernel=kernel,
        loss=loss,
        X=data.X,
        y=data.y - usual.level,
        w=data.w,
        alpha=alpha,
        spread=spread,
        tol=jnp.maximum(wanted, 4 * eps_of(spread) * spread),
        max_iter=max_iter,
    )
    return problem, usual.level


@program
def _raised(intercept: Array, level: Array) -> Array:
    return intercept + level


def _by_features(
    model: KernelModel, kernel: Kernel, data: Data, key: PRNGKeyArray
) -> tuple[Float[Array, "m d"], _Terms]:
    assert model.n_centers is not None
    n = len(data.y)
    m = min(int(model.n_centers), n)
    needed = _COPIES_OF_FEATURES * (n + 3 * m) * m * data.y.dtype.itemsize
    work = f"KernelModel on {data.n_given:,} rows with {m:,} centres"
    memory.require(needed, work, "Lower n_centers.", data.y.dtype)
    basis, features = feature_map.on_drawn_rows(kernel, data.X, data.w, m=m, key=key)
    max_iter = model.max_iter or _MOST_NEWTON_STEPS
    linear = _linear_model(model.loss, model.alpha, data.w, tol=model.tol, max_iter=max_iter)
    fitted = linear._fit(Data(features, data.y, data.w, data.count), key)
    return basis.centers, _from_features(fitted, basis)


@program
def _linear_model(
    loss: Loss, alpha: Array, w: Array, *, tol: float | None, max_iter: int
) -> LinearModel:
    """The model with the same minimum. It averages the loss, where `KernelModel` sums it."""
    return LinearModel(loss, L2(alpha / jnp.sum(w)), tol=tol, max_iter=max_iter)


@program
def _from_features(fitted: LinearFit, basis: feature_map.FeatureMap) -> _Terms:
    info = fitted.info.mark(Status.NOT_POSITIVE_DEFINITE, ~basis.sound)
    return _Terms(basis.expansion(fitted.coef), fitted.intercept, info)
