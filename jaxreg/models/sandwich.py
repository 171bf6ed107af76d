"""Robust covariances: HC0 to HC3, as statsmodels defines them for least squares, and clustered.

Each is H⁻¹ (Σ g gᵀ) H⁻¹, where H is the Hessian of the loss and g is the score of one observation
or one cluster. The sums are taken in the basis in which H is the identity, so nearly collinear
features cost them no digits.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.core.checks import Data, Input
from jaxreg.design import Matrix, sum_over_tiles
from jaxreg.design.sharded import whole
from jaxreg.runtime import shapes
from jaxreg.runtime.linalg import eps_of, matmul
from jaxreg.runtime.tracing import bucket, is_traced

WEIGHT_TYPES = ("frequency", "variance")
COV_TYPES = (None, "HC0", "HC1", "HC2", "HC3")
_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}
"""A score is divided by this power of 1 - leverage."""


class Clusters(NamedTuple):
    """The number of each row's cluster, and a static bound on those numbers."""

    codes: Int[Array, " n"]
    bound: int


class Assumptions(NamedTuple):
    """What a weight means, and which robust covariance is wanted.

    `weight_type` may also be "trials", and `cov_type` "clustered".
    """

    weight_type: str
    cov_type: str | None
    clusters: Clusters | None

    def split(self, w: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """How many observations each row stands for, and the precision of each of those."""
        if self.weight_type == "frequency":
            return w, jnp.ones_like(w)
        return (w > 0).astype(w.dtype), jnp.where(w > 0, w, 1)


def assumptions(weight_type: str, cov_type: str | None, clusters: Input, data: Data) -> Assumptions:
    """The assumptions of a fit to `data`, with the labels of its clusters checked and numbered."""
    if clusters is None:
        return Assumptions(weight_type, cov_type, None)
    if cov_type is not None:
        raise ValueError(f"Give clusters or cov_type={cov_type!r}, not both.")
    clusters, n = whole(clusters), data.n_given
    if np.shape(clusters) != (n,):
        raise ValueError(
            f"clusters must have shape ({n},), one label a row; got {np.shape(clusters)}."
        )
    if is_traced(clusters):
        codes, bound = jnp.unique(clusters, return_inverse=True, size=n)[1], len(data.w)
    else:
        codes = _numbered(clusters)
        weighed = codes if is_traced(data.w) else codes[np.asarray(whole(data.w))[:n] > 0]
        if np.ptp(weighed) == 0:
            raise ValueError("Clustered errors need two clusters or more; all rows are in one.")
        bound = bucket(int(codes.max()) + 1, len(data.w))
    return Assumptions(weight_type, "clustered", Clusters(shapes.padded(codes, len(data.w)), bound))


def _numbered(clusters: Input) -> np.ndarray:
    labels = np.asarray(clusters, object if isinstance(clusters, list | tuple) else None)
    numbers: dict[object, int] = {}
    codes = [numbers.setdefault(label, len(numbers)) for label in labels.tolist()]
    for label, number in numbers.items():
        # NaN and NaT differ from themselves, and pandas' NA answers with neither True nor False.
        if label is None or not isinstance(same := label == label, bool | np.bool_) or not same:
            raise ValueError(f"clusters has no label at row {codes.index(number)}.")
    return np.array(codes, np.int32)


class InverseHessian(NamedTuple):
    """An inverse Hessian, in the fields that `FitStatistics` has for it."""

    centre: Float[Array, " d"]
    root: Float[Array, "d r"]
    level_variance: Float[Array, ""]

    def whitened(self, X: Float[Array, "m d"]) -> Float[Array, "m r+1"]:
        """The rows, after a constant, in the basis in which the Hessian is the identity."""
        constant = jnp.full((len(X), 1), jnp.sqrt(self.level_variance))
        return jnp.concatenate([constant, matmul(X - self.centre[None], self.root)], axis=1)


class Sandwich(eqx.Module):
    """A robust covariance of the intercept and the coefficients.

    Attributes:
        centre: With `root` and `level_variance`, the inverse of the observed Hessian.
        root: See `centre`.
        level_variance: See `centre`.
        meat: For each target, the covariance in the basis in which that Hessian is the identity.
        n_clusters: The number of clusters that have a row of positive weight, or None.
        n_pivotal: How many rows HC2 or HC3 left out for having a leverage of 1.
        cov_type: "HC0" to "HC3", or "clustered".
    """

    centre: Float[Array, " d"]
    root: Float[Array, "d r"]
    level_variance: Float[Array, ""]
    meat: Float[Array, "k r+1 r+1"]
    n_clusters: Float[Array, ""] | None
    n_pivotal: Float[Array, ""]
    cov_type: str = eqx.field(static=True)

    def variance_at(self, X: Float[Array, "m d"]) -> Float[Array, "m k"]:
        """The variance of the linear predictor at each row."""
        return self._along(InverseHessian(self.centre, self.root, self.level_variance).whitened(X))

    def of_coefficients(self) -> Float[Array, "d+1 k"]:
        """The variances of the intercept and then of the coefficients."""
        at_origin = self.variance_at(jnp.zeros_like(self.centre)[None])
        return jnp.concatenate([at_origin, self._along(jnp.pad(self.root, [(0, 0), (1, 0)]))])

    def _along(self, Z: Float[Array, "m r+1"]) -> Float[Array, "m k"]:
        forms = jax.vmap(lambda meat: jnp.sum(matmul(Z, meat) * Z, axis=1), out_axes=1)(self.meat)
        return jnp.maximum(forms, 0)


class Scores(NamedTuple):
    """The derivatives of each row's loss in its linear predictor, at weight 1.

    If a further parameter was estimated, an observation's score loses `nuisance`, its slope in that
    parameter, times `coupling`.
    """

    slope: Float[Array, "n k"]
    curvature: Float[Array, " n"]
    nuisance: Float[Array, " n"]
    coupling: Float[Array, " r+1"] | None = None


def sandwich(
    X: Matrix,
    w: Float[Array, " n"],
    inverse: InverseHessian,
    scores: Scores,
    assumed: Assumptions,
    *,
    n_parameters: Array,
) -> Sandwich:
    """The covariance that `assumed` asks for, or else HC0."""
    cov_type = assumed.cov_type or "HC0"
    copies, precision = assumed.split(w)
    n = jnp.sum(copies)
    df = jnp.where(n > n_parameters, n - n_parameters, jnp.nan)
    slope = jnp.where(w[:, None] > 0, precision[:, None] * scores.slope, 0)
    width = (inverse.root.shape[1] + 1) * (slope.shape[1] + 1)

    def whitened_scores(Z: Array, slope: Array, nuisance: Array) -> Float[Array, "m k r+1"]:
        direct = slope[:, :, None] * Z[:, None]
        if scores.coupling is None:
            return direct
        return direct - nuisance[:, None, None] * scores.coupling[None, None]

    def by_row(copies: Array, X: Array, curvature: Array, *parts: Array) -> tuple[Array, Array]:
        Z = inverse.whitened(X)
        scale, pivotal = jnp.sqrt(copies), jnp.zeros_like(copies)
        if cov_type in _LEVERAGE_POWERS:
            rest = 1 - curvature * jnp.sum(Z**2, axis=1)
            usable = rest > eps_of(rest) ** (2 / 3)
            scale = jnp.where(usable, scale / rest ** _LEVERAGE_POWERS[cov_type], 0)
            pivotal = jnp.where(usable, 0, copies)
        return _squares(scale[:, None, None] * whitened_scores(Z, *parts)), jnp.sum(pivotal)

    if assumed.clusters is None:
        curvature = precision * scores.curvature
        meat, n_pivotal = sum_over_tiles(
            by_row, copies, X, curvature, slope, scores.nuisance, width=width
        )
        meat = meat * n / df if cov_type == "HC1" else meat
        return Sandwich(*inverse, meat, None, n_pivotal, cov_type)

    codes, bound = assumed.clusters

    def by_cluster(copies: Array, X: Array, codes: Array, *parts: Array) -> tuple[Array, Array]:
        rows = copies[:, None, None] * whitened_scores(inverse.whitened(X), *parts)
        return jax.ops.segment_sum(rows, codes, bound), jax.ops.segment_sum(copies, codes, bound)

    totals, sizes = sum_over_tiles(
        by_cluster, copies, X, codes, slope, scores.nuisance, width=width
    )
    count = jnp.sum(sizes > 0).astype(n.dtype)
    meat = _squares(totals) * count / (count - 1) * (n - 1) / df
    return Sandwich(*inverse, meat, count, jnp.zeros_like(n), cov_type)


def _squares(scores: Float[Array, "m k r"]) -> Float[Array, "k r r"]:
    return jax.vmap(lambda G: matmul(G.T, G), in_axes=1)(scores)
