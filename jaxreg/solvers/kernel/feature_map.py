"""Nyström features as an array, on which any linear solver can fit a kernel model.

With L Lᵀ the kernel among the centres, the features are Φ = K(X, centres) L⁻ᵀ. The function Φ v is
the expansion on the centres with the coefficients L⁻ᵀ v, and its norm is |v|.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxreg.kernels import Kernel
from jaxreg.runtime import program, triangular
from jaxreg.runtime.linalg import add_diagonal, eps_of, matmul
from jaxreg.solvers import sampling
from jaxreg.solvers.kernel.nystrom_features import factor


class FeatureMap(NamedTuple):
    centers: Float[Array, "m d"]
    whitening: Float[Array, "m m"]
    """L⁻¹, with 0 for the centres that only fill the array."""
    sound: Bool[Array, ""]
    """Whether the kernel among the centres could be factored."""

    def expansion(self, v: Float[Array, " m"]) -> Float[Array, " m"]:
        """The centres' coefficients, from those of the features."""
        return matmul(v, self.whitening)


@program
def on_drawn_rows(
    kernel: Kernel, X: Float[Array, "n d"], w: Float[Array, " n"], *, m: int, key: PRNGKeyArray
) -> tuple[FeatureMap, Float[Array, "n m"]]:
    """The map for m distinct rows, drawn by weight, and the features of X. Both differentiable."""
    centers, used = sampling.draw(sampling.distinct(X, w), m, key)
    among = kernel.tile(centers, centers) * (used[:, None] & used[None])
    count = jnp.sum(used, dtype=w.dtype)
    mean = jnp.trace(among) / count
    scale = jnp.where(mean > 0, mean, 1)
    L, _, sound = factor(
        add_diagonal(among, scale * ~used),
        least_jitter=4 * eps_of(w) * jnp.sqrt(count + 1) * scale,
        scale=scale,
        smooth=True,
    )
    whitening = triangular.inverse_factor(L) * used[None]
    features = triangular.times_transposed(kernel.tile(X, centers), whitening)
    return FeatureMap(centers, whitening, sound), features
