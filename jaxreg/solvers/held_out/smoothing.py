"""The derivatives that give a Newton step for a piecewise linear loss of a few coefficients.

The loss has no curvature off its kinks. But a row that leaves moves the fit through many kinks, so
what resists is their density: the mean curvature of the loss, smoothed over a small width. A row on
a kink has the slope that balances all the other rows and the penalty.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.design import weighted_mean, weighted_variance
from jaxreg.losses import Pieces
from jaxreg.runtime.linalg import add_diagonal, eps_of, inner_products, matmul, safe_divide
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.held_out.newton import inverse_factor
from jaxreg.solvers.held_out.problem import Derivatives, Problem
from jaxreg.solvers.svr.dual import bisect

_HALVINGS = 24


def _slope(pieces: Pieces, residual: Array) -> Array:
    """The loss's slope in the prediction, off the kinks."""
    side = jnp.where(residual > 0, -pieces.above, pieces.below)
    return jnp.where(jnp.abs(residual) > pieces.epsilon, side, 0)


def _balancing(p: Problem, known: Array, on_kink: Array, penalty_slope: Array) -> Array:
    """The weighted slopes of least norm at the rows on kinks, for which the gradient is 0."""
    features = p.features(p.X)
    centre = weighted_mean(features, p.w) * p.fit_intercept
    spread = jnp.sqrt(held(weighted_variance(features, p.w, centre)))
    scale = jnp.pad(safe_divide(1.0, spread), (1, 0), constant_values=1)
    design = p.design(p.X, centre) * scale[None]
    gradient = (
        matmul(known, design) + jnp.pad(jnp.where(p.active, penalty_slope, 0), (1, 0)) * scale
    )
    w = p.w * on_kink
    size = jnp.sum(w) + jnp.all(w == 0)
    gram = add_diagonal(inner_products(design * w[:, None], design), eps_of(w) ** 0.6 * size)
    R, _ = inverse_factor(gram, size)
    return -w * matmul(design, matmul(matmul(R, gradient), R))


def derivatives(
    p: Problem, residual: Float[Array, " n"], pieces: Pieces, penalty_slope: Float[Array, " k"]
) -> Derivatives:
    """For a problem that is complete but for its own `derivatives`."""
    w, eps = p.w, eps_of(p.w)
    residual = jnp.where(w > 0, residual, 0)
    distance = held(jnp.abs(jnp.abs(residual) - pieces.epsilon))
    farthest = jnp.max(distance * (w > 0))

    def width_around(weight: Array) -> Array:
        """The distance from the kinks within which so much weight lies."""

        def missing(log_width: Array) -> Array:
            return held(weight - jnp.sum(w * (distance <= farthest * jnp.exp(log_width))))

        least = jnp.log(jnp.asarray(eps, w.dtype))
        return farthest * jnp.exp(bisect(missing, least, jnp.zeros_like(least), _HALVINGS))

    rounding = 16 * eps * jnp.max(jnp.abs(held(p.eta)) * (w > 0))
    on_kink = (w > 0) & (distance <= eps**0.4 * width_around(0.9 * jnp.sum(w)) + rounding)
    known = jnp.where(on_kink, 0, w * _slope(pieces, residual))
    balancing = _balancing(p, known, on_kink, penalty_slope)
    slope = known + jnp.clip(balancing, -w * pieces.above, w * pieces.below)

    # The fit itself has drawn a row to a kink for each coefficient, so those tell no density.
    rows = jnp.sum(w > 0).astype(w.dtype)
    tied = jnp.sum(on_kink).astype(w.dtype)
    drawn = jnp.minimum(tied, jnp.sum(p.active) + p.fit_intercept).astype(w.dtype)
    width = width_around(jnp.sum(w) * (tied + (rows - tied) ** (2 / 3)) / rows)
    rise = _slope(pieces, residual - width) - _slope(pieces, residual + width)
    counted = w * jnp.where(on_kink, 1 - safe_divide(drawn, tied), 1)
    curvature = safe_divide(jnp.sum(counted * rise), 2 * width * jnp.sum(counted))
    return Derivatives(slope, w * curvature)
