"""One step of the proximal point method on a quadratic model, which collinearity does not slow.

From β, where the model has the gradient g and the Hessian K, the step δ minimises the objective
plus |δ|² / (2 t). Here t is `reach` times the size of a gradient step, and as it grows, δ becomes
Newton's step. δ is the root of

    F(u) = u - (prox(β - t (g + K u), t) - β).

K F is the gradient of a convex dual function. So the semismooth Newton method on F converges from
anywhere, if each of its moves d stops before dᵀK F turns positive. The duality gap is FᵀK F / 2.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime.linalg import eps_of
from jaxreg.solvers.linear.composite.problem import Coef
from jaxreg.solvers.linear.composite.quadratic import Model, descended, forward, steps_for

FIRST_REACH = 1e3
_MOST_NEWTON_STEPS = 12
_BISECTIONS = 8
"""Of the logarithm of a move's length, which lies between rounding and 1."""


class Leap(NamedTuple):
    coef: Coef
    gain: Float[Array, ""]
    """The fall of the objective, less its rounding."""
    reach: Float[Array, ""]
    """For the next step: longer if this one was easy, and shorter if it was not found."""
    n_factorisations: Int[Array, ""]


class _Root(NamedTuple):
    u: Coef
    residual: Coef
    is_found: Bool[Array, ""]
    n_steps: Int[Array, ""]


def longest_reach(like: Array) -> float:
    """Beyond this, the proximal term would be lost in the rounding of the Hessian."""
    return 0.25 / eps_of(like)


def _root(model: Model, coef: Coef, gradient: Coef, t: Array, most_steps: int) -> _Root:
    penalty, K = model.penalty, model.hessian_times
    stepped = forward(penalty, coef, gradient, t)
    unit = jnp.sqrt(t)  # of the unknowns, which balances the Jacobian

    def F(u: Coef, K_u: Coef) -> Coef:
        return u - (penalty.prox(stepped - t * K_u, t) - coef)

    def newton(root: _Root) -> _Root:
        u, K_u = root.u, K(root.u)
        _, prox_jacobian = jax.linearize(lambda z: penalty.prox(z, t), stepped - t * K_u)

        def column(one_hot: Array) -> Array:
            v = unit * one_hot.reshape(coef.shape)
            return ((v + prox_jacobian(t * K(v))) / unit).ravel()

        jacobian = jax.vmap(column, out_axes=1)(jnp.eye(coef.size, dtype=coef.dtype))
        d = -unit * jnp.linalg.solve(jacobian, (root.residual / unit).ravel()).reshape(coef.shape)
        K_d = K(d)

        def slope(length: Array) -> Array:
            return jnp.sum(K_d * F(u + length * d, K_u + length * K_d))

        def bisect(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = jnp.sqrt(ends[0] * ends[1])
            is_short = slope(middle) < 0
            return jnp.where(is_short, middle, ends[0]), jnp.where(is_short, ends[1], middle)

        ends = jnp.asarray(eps_of(u), u.dtype), jnp.ones((), u.dtype)
        short, long = lax.fori_loop(0, _BISECTIONS, bisect, ends)
        # The secant between the two ends. It passes the kink that stopped the move.
        below, above = slope(short), slope(long)
        share = jnp.where((below < 0) & (above > 0), below / (below - above), 1)
        u += (short + jnp.maximum(share, 1e-3) * (long - short)) * d
        residual = F(u, K(u))
        promise = jnp.sum(u * (K(u) + u / t))
        return _Root(u, residual, jnp.sum(residual * K(residual)) <= promise / 10, root.n_steps + 1)

    zero = jnp.zeros_like(coef)
    start = _Root(zero, F(zero, zero), jnp.bool_(False), jnp.int32(0))
    return lax.while_loop(lambda r: ~r.is_found & (r.n_steps < most_steps), newton, start)


def leap(
    model: Model, coef: Coef, reach: Array, lipschitz: Array, most_steps: int = _MOST_NEWTON_STEPS
) -> Leap:
    """The step from `coef`, followed by a proximal gradient step, which makes its zeros exact."""
    penalty, gradient = model.penalty, model.gradient_at(coef)
    step = steps_for(penalty, model.diagonal, coef)
    root = _root(model, coef, gradient, reach * step, most_steps)
    new = descended(
        penalty, coef + root.u, gradient + model.hessian_times(root.u), step / lipschitz
    )
    rounding = eps_of(coef) * (jnp.sum((new - coef) ** 2 / step) + 4 * jnp.abs(penalty(coef)))
    gain = -model.change(coef, gradient, new) - rounding
    growth = jnp.where(root.is_found, jnp.where(root.n_steps <= 2, 100, 4), 0.1)
    return Leap(new, gain, jnp.clip(reach * growth, 1, longest_reach(coef)), root.n_steps)
