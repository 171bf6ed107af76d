"""Folded concave penalties, which select as the lasso does and spare large coefficients."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.core.hyper import POSITIVE, Domain, Hyper, hyper
from jaxreg.penalties.base import Coef, by_feature
from jaxreg.penalties.elastic_net import Thresholding


def _ramp(x: Array, width: Array) -> Array:
    """The integral up to x of a slope that rises from 0 at x = 0 to `width`, and stays there."""
    return jnp.where(x > width, width * (x - width / 2), jnp.where(x > 0, x**2 / 2, 0))


class _Folded(Thresholding):
    """`L1` plus a concave term, whose sum is flat beyond gamma alpha."""

    gamma: eqx.AbstractVar[Hyper]  # type: ignore[misc]

    convex = False

    def __call__(self, coef: Coef) -> Array:
        # Far out, the two terms would cancel each other's digits.
        reach = self.gamma * by_feature(self.alpha, coef)
        return super().__call__(jnp.minimum(jnp.abs(coef), reach))


class MCP(_Folded):
    """The minimax concave penalty. It is not convex, and leaves large coefficients unshrunk.

    Its slope in |coef| falls in a line from alpha at 0, to 0 at gamma alpha.

    Args:
        alpha: The slope at 0, or one for each feature.
        gamma: How far the slope lasts. As it grows, the penalty becomes `L1`.
    """

    gamma: Hyper = hyper(POSITIVE, 3.0)

    def concave(self, coef: Coef) -> Coef:
        return -_ramp(jnp.abs(coef), self.gamma * by_feature(self.alpha, coef)) / self.gamma


class SCAD(_Folded):
    """The smoothly clipped absolute deviation. Like `MCP`, it is not convex.

    Its slope in |coef| is alpha up to alpha, and then falls in a line to 0 at gamma alpha.

    Args:
        alpha: The slope at 0, or one for each feature.
        gamma: How far the slope lasts. As it grows, the penalty becomes `L1`.
    """

    gamma: Hyper = hyper(Domain("above 1, and finite", low=1.0), 3.7)

    def concave(self, coef: Coef) -> Coef:
        alpha = by_feature(self.alpha, coef)
        return -_ramp(jnp.abs(coef) - alpha, (self.gamma - 1) * alpha) / (self.gamma - 1)
