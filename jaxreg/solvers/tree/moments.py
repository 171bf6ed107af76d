"""Ridge regressions from one node's second moments, by the sweep operator.

A sweep gives the coefficients, the error and the inverse at once, and dropping a term is one more
rank-one update. The last variable is always the target. Callers `vmap` over nodes.

R is the correlation matrix of the features and the target, and b the slopes on standardised
features. A is R after a sweep of every feature: its last row holds b and the error.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.design.products import weighted_mean
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import add_diagonal, eps_of, safe_divide, safe_sqrt
from jaxreg.solvers.tree.table import column_range, resolution


class Variables(eqx.Module):
    """The features with missing values filled in, the target and a 1; and each one's range."""

    values: Float[Array, "n d+2"]
    scale: Float[Array, " d+2"]
    fill: Float[Array, " d"]

    @classmethod
    def of(cls, X: Array, y: Array, w: Array) -> "Variables":
        known = ~jnp.isnan(X) & (w[:, None] > 0)
        weights = jnp.where(known, (w / w.max())[:, None], 0)
        weights = jnp.where(known.any(axis=0)[None], weights, 1)
        fill = jax.vmap(weighted_mean, 1)(jnp.where(known, X, 0), weights)
        values = jnp.column_stack(
            [jnp.where(known, X, fill[None]), jnp.where(w > 0, y, 0), jnp.ones_like(y)]
        )
        return cls(values, column_range(values, w), fill)

    def about(self, origin: Float[Array, "*m d+2"], rows: Array) -> Float[Array, "*m d+2"]:
        """The rows as scaled differences from the row `origin`, except that the 1 stays."""
        varies = jnp.arange(len(self.scale)) < len(self.scale) - 1
        varies = jnp.expand_dims(varies, range(rows.ndim))
        scale = jnp.expand_dims(self.scale, range(rows.ndim))
        return (self.values[rows] - jnp.where(varies, origin, 0)) * (1 / scale)


class Moments(NamedTuple):
    """The total weight, the mean, and the sum of w (u - mean) (u - mean)ᵀ."""

    weight: Float[Array, ""]
    mean: Float[Array, " q"]
    scatter: Float[Array, "q q"]


def centred(raw: Float[Array, "q+1 q+1"]) -> Moments:
    """From the sum of w [u, 1] [u, 1]ᵀ. A variable that varies only by rounding has no scatter."""
    weight = raw[-1, -1]
    mean = safe_divide(raw[-1, :-1], weight)
    scatter = raw[:-1, :-1] - weight * mean[:, None] * mean[None]
    varies = jnp.diagonal(scatter) > resolution(raw) * jnp.diagonal(raw)[:-1]
    return Moments(weight, mean, jnp.where(varies[:, None] & varies[None], scatter, 0))


def correlations(scatter: Float[Array, "q q"], terms: Bool[Array, " q-1"]) -> tuple[Array, Array]:
    """The correlation matrix, zero outside `terms` and the target, and each variable's 1 / norm."""
    norm = safe_sqrt(jnp.diagonal(scatter))
    inverse = jnp.where(jnp.append(terms, True), safe_divide(1.0, norm), 0)
    return scatter * inverse[:, None] * inverse[None], inverse


def swept(R: Float[Array, "q q"], ridge: Float[Array, ""]) -> Float[Array, "q q"]:
    """[[-H, b], [bᵀ, penalised error]], where H inverts the features' block plus `ridge`."""
    index = jnp.arange(len(R))
    ridge = ridge + resolution(R)

    def sweep(k: Array, A: Array) -> Array:
        here = index == k
        column = lax.dynamic_index_in_dim(A, k, keepdims=False)
        pivot = lax.dynamic_index_in_dim(column, k, keepdims=False)
        # No pivot is below the ridge, except by rounding.
        inverse = 1 / jnp.where(pivot > ridge / 2, pivot, ridge / 2)
        edge = jnp.where(here, -1, column) * inverse
        inner = A - column[:, None] * edge[None]
        return jnp.where(here[:, None], edge[None], jnp.where(here[None], edge[:, None], inner))

    start = add_diagonal(R, ridge * (index < len(R) - 1))
    return lax.fori_loop(0, len(R) - 1, sweep, start, unroll=profile().tree.unrolled_sweeps)


def unexplained(R: Float[Array, "q q"], b: Float[Array, " q-1"]) -> Float[Array, ""]:
    """The share of the target's variance that the standardised coefficients leave."""
    v = jnp.append(-b, 1)
    return jnp.maximum(jnp.sum(R * v[:, None] * v[None]), 0)


class _Elimination(NamedTuple):
    A: Float[Array, "q q"]
    terms: Bool[Array, " q-1"]
    dropped_one: Bool[Array, ""]


def _useful_terms(A: Array, terms: Array, count: Array) -> Bool[Array, " q-1"]:
    """Backward elimination from a swept matrix, by Schwarz's criterion.

    Akaike's would keep one useless term in six, and smoothing hands each one to every leaf below.
    """
    cost = jnp.log(jnp.maximum(count, 8))

    def drop_one(state: _Elimination) -> _Elimination:
        A, terms, _ = state
        loss = jnp.where(terms, A[-1, :-1] ** 2 / -jnp.diagonal(A)[:-1], jnp.inf)
        # Of terms that are tied, as copies of a column are, the last goes.
        tied = loss <= loss.min() * (1 + resolution(A) ** 0.25)
        k = len(terms) - 1 - jnp.argmax(tied[::-1])
        freedom = count - terms.sum().astype(count.dtype) - 1
        useless = (loss[k] * freedom <= cost * A[-1, -1]) | (loss[k] <= eps_of(A))
        useless &= terms.any()
        A = A - A[k][:, None] * A[k][None] / A[k, k]
        return _Elimination(A, terms & ~(useless & (jnp.arange(len(terms)) == k)), useless)

    start = _Elimination(A, terms, jnp.bool_(True))
    return lax.while_loop(lambda state: state.dropped_one, drop_one, start).terms


class NodeModel(NamedTuple):
    """A node's slopes, its squared error and its number of parameters."""

    slopes: Float[Array, " q-1"]
    error: Float[Array, ""]
    parameters: Float[Array, ""]


def node_model(
    scatter: Float[Array, "q q"], count: Array, numeric: Bool[Array, " q-1"], alpha: Array
) -> NodeModel:
    """A ridge regression on the useful terms.

    The ridge on standardised features is alpha / count times the share of the variance that is
    noise, as a Gaussian prior would have it. So data that a plane fits exactly are not shrunk.
    """
    terms = numeric & (jnp.diagonal(scatter)[:-1] > 0)
    R, inverse = correlations(scatter, terms)
    ridge = safe_divide(alpha, count)
    ridge *= unexplained(R, swept(R, ridge)[-1, :-1])
    terms = _useful_terms(swept(*lax.stop_gradient((R, ridge))), terms, lax.stop_gradient(count))
    R = correlations(scatter, terms)[0]
    b = swept(R, ridge)[-1, :-1]
    slopes = b * inverse[:-1] * safe_sqrt(scatter[-1, -1])
    return NodeModel(slopes, unexplained(R, b) * scatter[-1, -1], terms.sum().astype(R.dtype) + 1)
