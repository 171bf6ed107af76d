"""The evidence as a function of a caller's own vector θ, and its ascent from a given start.

`evidence_tuning` chooses its own starts, and tunes a variance and one noise. Here the caller says
what θ is. One entry may set several hyperparameters, and the noise may depend on θ and on the row.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from jaxreg.core.limits import Interval
from jaxreg.design.products import weighted_mean
from jaxreg.kernels import Kernel
from jaxreg.runtime import program
from jaxreg.runtime.cholesky import cholesky
from jaxreg.runtime.linalg import eps_of, matmul
from jaxreg.solvers import lbfgs
from jaxreg.solvers.driver import step_limit
from jaxreg.solvers.kernel import gaussian_process
from jaxreg.solvers.kernel.evidence_tuning import rounding_of

_LEAST_NOISE = 100
"""In roundings of the prior variance. A fit's jitter raises the noise to about as much."""


class Tied(eqx.Module):
    """Two kernels whose hyperparameters at θ are their own, times exp(θ `powers`).

    Attributes:
        signal: The covariance of f.
        noise: A kernel whose diagonal is added to the variance of the noise, or None.
        powers: A column for each entry of the two kernels' leaves, in order.
    """

    signal: Kernel
    noise: Kernel | None
    powers: Float[ArrayLike, "k values"]

    def at(self, theta: Float[Array, " k"]) -> tuple[Kernel, Kernel | None]:
        values, rebuild = ravel_pytree((self.signal, self.noise))
        return rebuild(values * jnp.exp(matmul(theta, jnp.asarray(self.powers))))


class Problem(eqx.Module):
    kernels: Tied
    known_noise: Float[Array, " n"]
    X: Float[Array, "n d"]
    y: Float[Array, "n *targets"]
    w: Float[Array, " n"]


def _loss(theta: Array, p: Problem) -> tuple[Array, Array]:
    """Minus the log evidence of a row and target, and its rounding error."""
    kernel, white = p.kernels.at(theta)
    noise = p.known_noise if white is None else p.known_noise + white.diag(p.X)
    floor = _LEAST_NOISE * eps_of(theta) * weighted_mean(kernel.diag(p.X), p.w)
    noise = jnp.maximum(noise, floor)
    A = gaussian_process.covariance(kernel, p.X, p.w, noise)
    L = cholesky(lax.stop_gradient(A))
    evidence = gaussian_process.condition(A, L, y=p.y, w=p.w, noise=noise).log_evidence
    loss = -evidence / (jnp.sum(p.w) * p.y[0].size)
    return loss, rounding_of(loss, A, L, p.w)


@program
def log_evidence(theta: Array, p: Problem) -> tuple[Float[Array, ""], Float[Array, " k"]]:
    """The log evidence and its gradient: -∞ and 0 where the matrix cannot be factored."""
    (loss, _), gradient = jax.value_and_grad(_loss, has_aux=True)(theta, p)
    scale, sound = -jnp.sum(p.w) * p.y[0].size, jnp.isfinite(loss)
    return jnp.where(sound, scale * loss, -jnp.inf), jnp.where(sound, scale * gradient, 0)


def ascend(p: Problem, start: Array, bounds: Interval, *, tol: Array, max_iter: int) -> lbfgs.State:
    """L-BFGS within the bounds. The state's `value` is minus the log evidence of a row."""
    return lbfgs.minimise(lbfgs.Problem(_loss, p, tol, step_limit(max_iter), bounds), start)
