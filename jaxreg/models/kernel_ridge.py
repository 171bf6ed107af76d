"""Kernel ridge regression."""

import dataclasses
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import Data, Input
from jaxreg.core.hyper import NON_NEGATIVE, Hyper, flag, hyper, option, tolerance
from jaxreg.design.base import Matrix
from jaxreg.design.placement import where_the_data_lie
from jaxreg.kernels import Kernel
from jaxreg.models import updating
from jaxreg.models.predictors import KernelExpansion, kernel_or_default
from jaxreg.runtime import memory, shapes
from jaxreg.runtime.device import profile
from jaxreg.solvers import conjugate
from jaxreg.solvers.kernel import iteration, repeats, system


def _cholesky_bytes(n: int, X: Matrix) -> int:
    return 3 * n * n * X.dtype.itemsize


class KernelRidgeTraining(eqx.Module):
    """What `KernelRidgeFit.update` needs besides the centres.

    Attributes:
        targets: The training rows' targets.
        weights: Their weights, which are the diagonal of W.
        alpha: The strength of the penalty.
        fit_intercept: Whether an intercept was fitted.
        factor: The lower Cholesky factor of √W K √W + (alpha + jitter) I, if it was kept.
    """

    targets: Float[Array, "n *targets"]
    weights: Float[Array, " n"]
    alpha: Float[Array, ""]
    fit_intercept: bool = eqx.field(static=True)
    factor: Float[Array, "n n"] | None = None


class KernelRidgeFit(KernelExpansion):
    """A kernel expansion over the training rows.

    Attributes:
        jitter: What had to be added to alpha for the matrix to be factored. It is usually 0.
        training: What `update` needs. An older file has None.
    """

    jitter: Float[Array, ""]
    training: KernelRidgeTraining | None = eqx.field(default=None, kw_only=True)

    @where_the_data_lie
    def update(self, X: Input, y: Input, sample_weight: Input = None) -> "KernelRidgeFit":
        """The fit to the training rows and these, with this fit's kernel and alpha.

        It takes n² time for each new row if this fit holds its Cholesky factor, as the result does,
        and a fit with `keep_factor=True`. Otherwise, or if the matrix needs jitter, it takes n³.

        Args:
            X: The new rows, of shape (m, features).
            y: Their targets.
            sample_weight: Their weights.
        """
        if (kept := self.training) is None:
            raise ValueError("This fit is from an older file, which lacks its targets. Fit again.")
        old = Data(self.centers, kept.targets, kept.weights)
        rows = updating.joined(self, old, X, y, sample_weight)
        model = KernelRidge(self.kernel, kept.alpha, kept.fit_intercept, keep_factor=True)
        earlier = None if kept.factor is None else updating.Earlier(kept.factor, self.jitter)
        return updating.refitted(model, self, rows, earlier)

    def _trimmed(self, n: int) -> Self:
        if (kept := self.training) is not None:
            kept = dataclasses.replace(
                kept,
                targets=shapes.trimmed(kept.targets, n),
                weights=shapes.trimmed(kept.weights, n),
                factor=None if kept.factor is None else shapes.trimmed_factor(kept.factor, n),
            )
        return dataclasses.replace(super()._trimmed(n), training=kept)


class KernelRidge(Model[KernelRidgeFit]):
    """Kernel ridge regression.

    It minimises Σ w (y - f(x) - intercept)² + alpha |f|², where |f| is the kernel's norm. Without
    weights or an intercept, that is the system (K + alpha I) coef = y.

    Args:
        kernel: By default, an RBF kernel scaled to the data.
        alpha: The strength of the penalty.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        solver: "cholesky" takes n³ time and n² memory. Outside a transform, equal rows of a long
            table count once in n. "cg", conjugate gradients, takes n² time a step and never holds
            K. "auto" is the first if it fits the memory budget.
        tol: Conjugate gradients stop when the residual is at most this share of the right-hand
            side, both in the preconditioner's norm. The default is 1e-6, or 1e-3 in float32, and
            ten times that is accepted if rounding stops them sooner.
        max_iter: The most steps of conjugate gradients. A step is one pass over the kernel.
        keep_factor: Whether the fit holds its n x n Cholesky factor, so that its first `update`
            need not find it again.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.KernelRidge(jaxreg.kernels.RBF(2.0), alpha=0.1).fit(X, y)
        >>> bool(np.allclose(y - fitted.predict(X), 0.1 * fitted.coef, atol=1e-4))
        True
    """

    kernel: Kernel | None = None
    alpha: Hyper = hyper(NON_NEGATIVE, 1.0)
    fit_intercept: bool = flag(False)
    solver: str = option("auto", choices=("auto", "cholesky", "cg"))
    tol: float | None = tolerance()
    max_iter: int = option(1000, least=1)
    keep_factor: bool = flag(False)

    many_targets = True

    def _ladder_for(self, X: Matrix) -> shapes.Ladder | None:
        # The padding must not choose the solver.
        given, padded = (_cholesky_bytes(n, X) for n in (len(X), shapes.PAIRS.rung(len(X))))
        return None if given <= memory.budget() < padded else shapes.PAIRS

    def _fit(
        self, data: Data, key: PRNGKeyArray, earlier: updating.Earlier | None = None
    ) -> KernelRidgeFit:
        n = len(data.X)
        kernel = kernel_or_default(self.kernel, data.X, data.w)
        needed = _cholesky_bytes(n, data.X)
        factor = None
        if self.keep_factor:
            fit, factor = self._factorise(kernel, data, earlier)
        elif self.solver == "cg" or (self.solver == "auto" and needed > memory.budget()):
            fit = self._iterate(kernel, data, key)
        else:
            instead = "Use solver='cg', or NystromRidge."
            memory.require(needed, f"KernelRidge on {n:,} rows", instead)
            fit = repeats.solve(
                kernel, data.X, data.y, data.w, alpha=self.alpha, fit_intercept=self.fit_intercept
            )
        return KernelRidgeFit(
            kernel=kernel,
            centers=data.X,
            coef=fit.coef,
            intercept=fit.intercept,
            jitter=fit.jitter,
            training=KernelRidgeTraining(data.y, data.w, self.alpha, self.fit_intercept, factor),
            info=fit.info,
        )

    def _factorise(
        self, kernel: Kernel, data: Data, earlier: updating.Earlier | None
    ) -> tuple[system.Fit, Float[Array, "n n"]]:
        """The fit and its factor, in which equal rows stay apart."""
        if self.solver == "cg":
            raise ValueError("KernelRidge: solver='cg' has no factor to keep.")
        memory.require(
            _cholesky_bytes(len(data.X), data.X),
            f"KernelRidge's factor of {data.n_given:,} rows",
            "Fit all the rows without keep_factor or update, or use NystromRidge.",
        )
        return system.solve_with_factor(
            kernel,
            data.X,
            data.y,
            data.w,
            alpha=self.alpha,
            fit_intercept=self.fit_intercept,
            leading=None if earlier is None else earlier.within(data),
        )

    def _iterate(self, kernel: Kernel, data: Data, key: PRNGKeyArray) -> system.Fit:
        Y = data.y.reshape(len(data.y), -1)
        rank = _affordable_rank(data, n_targets=Y.shape[1])
        problem = system.Problem(
            kernel=kernel,
            X=data.X,
            Y=Y,
            w=data.w,
            alpha=self.alpha,
            fit_intercept=self.fit_intercept,
        )
        stop = conjugate.Stopping.of(self.tol, self.max_iter, Y.dtype)
        a, b, info = iteration.solve(problem, rank, stop, key)
        no_jitter = jnp.zeros((), Y.dtype)
        return system.Fit(a.reshape(data.y.shape), b.reshape(data.y.shape[1:]), no_jitter, info)


def _affordable_rank(data: Data, n_targets: int) -> int:
    """The rank of conjugate gradients' preconditioner. It refuses a table that is too long."""
    choices = profile().kernel_ridge
    n, d = data.X.shape
    column_bytes = n * data.X.dtype.itemsize
    state_bytes = (2 * d + 12 * n_targets) * column_bytes
    bytes_a_rank = 3 * column_bytes
    work = f"KernelRidge on {data.n_given:,} rows"
    least_bytes = state_bytes + min(n, choices.least_preconditioner_rank) * bytes_a_rank
    memory.require(least_bytes, work, "Use NystromRidge.")
    if data.n_given > (most := choices.most_iterated_rows):
        raise ValueError(f"{work} would take too long: the limit is {most:,}. Use NystromRidge.")
    return min(n, choices.preconditioner_rank, (memory.budget() - state_bytes) // bytes_a_rank)


def require_sweep_memory(X: Array) -> None:
    """Refuse a sweep of kernel ridge on X whose four n x n matrices exceed the budget."""
    needed = 4 * len(X) ** 2 * X.dtype.itemsize
    memory.require(needed, f"Choosing kernel ridge's alpha on {len(X):,} rows", "Use fewer rows.")
