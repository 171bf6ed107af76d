"""How a fit ended. Failure is data: a status, each with one piece of advice."""

import enum

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxreg.core.errors import ConvergenceWarning, DataWarning, FitError, warn

_UNFINISHED, _FAILED = 100, 200


class Status(enum.IntEnum):
    """Below 100 a fit has converged, below 200 it is usable but unfinished, and above it failed.

    Model files store these numbers, so they never change.
    """

    CONVERGED = 0
    FLAT = 1
    JITTERED = 2
    RUNNING = 100
    MAX_ITER = 101
    STALLED = 102
    TIME_LIMIT = 103
    CAPACITY = 104
    BOUNDARY = 105
    BAD_INPUT = 200
    NOT_FINITE = 201
    NOT_POSITIVE_DEFINITE = 202
    DIVERGED = 203
    SEPARATION = 204
    LEVERAGE = 205

    @property
    def advice(self) -> str:
        """What the status means, and what to do about it."""
        return self.advice_in(None)

    def advice_in(self, dtype: DTypeLike | None) -> str:
        """The advice, without the remedy of float64 for a fit that is in float64 already.

        Args:
            dtype: The precision of the fit.
        """
        may_widen = self in _EASED_BY_FLOAT64 and dtype != "float64"
        return _ADVICE[self] + (" Or use float64." if may_widen else "")


_EASED_BY_FLOAT64 = (Status.JITTERED, Status.STALLED, Status.NOT_FINITE, Status.LEVERAGE)
_ADVICE = {
    Status.CONVERGED: "The fit converged.",
    Status.FLAT: "The fit is flat, because epsilon covers the target's whole range. "
    "Lower epsilon, or scale the target.",
    Status.JITTERED: "The kernel matrix is singular at this precision, so jitter was added to its "
    "diagonal (see `fitted.jitter`). Regularise more.",
    Status.RUNNING: "The solver has not finished.",
    Status.MAX_ITER: "The solver reached max_iter and has not converged. "
    "Check the scaling of the features, regularise more, or raise max_iter.",
    Status.STALLED: "Rounding error stopped the solver, and it has not converged. Check the "
    "scaling of the features and the kernel, regularise more, or raise tol.",
    Status.TIME_LIMIT: "The solver reached its time limit and has not converged. Allow more time.",
    Status.CAPACITY: "The model reached its capacity and has not converged. Raise the capacity.",
    Status.BOUNDARY: "The best fit puts a mean on the edge of the family's range, where the solver "
    "cannot converge. Use a link that keeps the mean inside it, such as log or logit.",
    Status.BAD_INPUT: "The data hold NaN, infinity or invalid weights, or a hyperparameter is out "
    "of range. Run the same fit outside jit and vmap to see which.",
    Status.NOT_FINITE: "The computation overflowed or gave NaN. "
    "Check the scaling of the features and the target.",
    Status.NOT_POSITIVE_DEFINITE: "The kernel matrix is not finite and positive definite. "
    "Check the kernel and the scaling of the features, or regularise more.",
    Status.DIVERGED: "Training diverged. Lower the learning rate, or scale the data.",
    Status.SEPARATION: "Separation: the features predict some rows perfectly, so no finite "
    "estimate exists. Add a penalty (alpha > 0).",
    Status.LEVERAGE: "The fit follows some rows so closely that it does not tell what would happen "
    "without them. Regularise more, or use folds, such as cv=5.",
}


class FitInfo(eqx.Module):
    """How a fit ended. Under `vmap`, each field has an entry for each fit.

    Attributes:
        status: The number of a `Status`.
        n_iter: The solver's steps. The model's `max_iter` says what one step is.
        optimality: The duality gap or the optimality residual, in the unit of the model's `tol`.
    """

    status: Int[Array, ""]
    n_iter: Int[Array, ""]
    optimality: Float[Array, ""]

    @classmethod
    def of(cls, status: ArrayLike, n_iter: ArrayLike, optimality: Array) -> "FitInfo":
        """Build one from plain numbers or arrays.

        Args:
            status: A `Status`, or an array that holds one.
            n_iter: The steps taken.
            optimality: The gap or residual, in the dtype of the fit.
        """
        return cls(jnp.asarray(status, jnp.int32), jnp.asarray(n_iter, jnp.int32), optimality)

    @classmethod
    def after_step(
        cls,
        n_iter: ArrayLike,
        optimality: Array,
        tol: ArrayLike,
        max_iter: ArrayLike,
        stalled: ArrayLike = False,
    ) -> "FitInfo":
        """The verdict on an iterative solver's state: converged, running, stopped or not finite.

        Args:
            n_iter: The steps taken so far.
            optimality: The gap or residual, in the dtype of the fit.
            tol: The optimality at or below which the solver has converged.
            max_iter: The steps after which it stops.
            stalled: Whether rounding error keeps it from going on.
        """
        status = jnp.where(jnp.asarray(n_iter) >= max_iter, Status.MAX_ITER, Status.RUNNING)
        status = jnp.where(stalled, Status.STALLED, status)
        status = jnp.where(optimality <= tol, Status.CONVERGED, status)
        status = jnp.where(jnp.isfinite(optimality), status, Status.NOT_FINITE)
        return cls.of(status, n_iter, optimality)

    def mark(self, status: Status, where: ArrayLike = True) -> "FitInfo":
        """A copy with another status.

        Args:
            status: The new status.
            where: The condition under which it replaces the old one.
        """
        return FitInfo.of(jnp.where(where, status, self.status), self.n_iter, self.optimality)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the fit met its tolerance."""
        return self.status < _UNFINISHED

    @property
    def running(self) -> Bool[Array, ""]:
        """Whether the solver has further steps to take."""
        return self.status == int(Status.RUNNING)

    @property
    def failed(self) -> Bool[Array, ""]:
        """Whether there is no usable result."""
        return self.status >= _FAILED

    @property
    def message(self) -> str:
        """The advice for a concrete status."""
        return Status(int(self.status)).advice_in(self.optimality.dtype)

    def report(self, name: str) -> None:
        """Raise for a concrete failure, and warn of anything else but plain convergence.

        Args:
            name: The model's name, with which the message begins.
        """
        status = int(self.status)
        if status >= _FAILED:
            raise FitError(f"{name}: {self.message}")
        if status >= _UNFINISHED:
            detail = f"{int(self.n_iter)} steps, optimality {float(self.optimality):.3g}"
            warn(f"{name}: {self.message} ({detail})", ConvergenceWarning)
        elif status != Status.CONVERGED:
            warn(f"{name}: {self.message}", DataWarning)
