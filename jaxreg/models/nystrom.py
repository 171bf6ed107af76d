"""Kernel ridge on a few centres, for tables too long for the whole kernel matrix."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxreg.core import checks
from jaxreg.core.base import Model
from jaxreg.core.checks import Data, Input
from jaxreg.core.hyper import POSITIVE, Hyper, flag, hyper, option, tolerance
from jaxreg.design.base import Matrix
from jaxreg.design.rows import resident
from jaxreg.kernels import Kernel
from jaxreg.models.posterior import GaussianPredictions, in_batches
from jaxreg.models.predictors import KernelExpansion, kernel_or_default
from jaxreg.runtime import memory, program, shapes
from jaxreg.runtime.cholesky import solve_lower
from jaxreg.runtime.device import profile
from jaxreg.runtime.linalg import per_row, safe_sqrt
from jaxreg.solvers import conjugate, sampling
from jaxreg.solvers.kernel import nystrom, nystrom_evidence, nystrom_features
from jaxreg.solvers.kernel.pivoting import pivoted_cholesky
from jaxreg.solvers.network import kmeans

_RULES = ("random", "kmeans", "pivoted")
_MOST_CENTERS_WITH_STD = 1024
_CANDIDATES_A_CENTER = 3
_LEAST_CANDIDATES = 1000
"""Pivots are chosen among a draw of the rows. These two set its size."""


class InducingPosterior(eqx.Module):
    """A `NystromRidgeFit` as a Gaussian process. The features of x are L⁻¹ (k(x) - mean).

    Attributes:
        L: The Cholesky factor of the kernel among the centres, with jitter.
        ridge: That of the features' weighted Gram matrix, plus alpha I.
        mean: The mean of k(x) over the training rows, or 0 without an intercept.
        used: False for the centres that only fill the array.
        noise: The variance of the noise, which is alpha.
        level_variance: The variance of the prediction where k(x) is `mean`.
        log_evidence: The variational lower bound on the log evidence. An older file has None.
    """

    L: Float[Array, "m m"]
    ridge: Float[Array, "m m"]
    mean: Float[Array, " m"]
    used: Bool[Array, " m"]
    noise: Float[Array, ""]
    level_variance: Float[Array, ""]
    log_evidence: Float[Array, ""] | None = None


class NystromRidgeFit(KernelExpansion, GaussianPredictions):
    """A kernel expansion on the centres. With too few distinct rows, some have a `coef` of 0.

    Attributes:
        jitter: What was added to the diagonal of the kernel among the centres.
        posterior: What `predict_std` and `log_evidence` need, or None if the model did not keep it.
    """

    jitter: Float[Array, ""]
    posterior: InducingPosterior | None

    @property
    def has_std(self) -> bool:
        """Whether `predict_std` can be called."""
        return self.posterior is not None

    @property
    def log_evidence(self) -> Float[Array, ""]:
        """Titsias's (2009) lower bound on the log evidence, summed over the targets.

        The evidence is that of a Gaussian process with this kernel, a noise variance of alpha, and
        the intercept as its prior mean. The two are equal if every row is a centre.
        """
        if self.posterior is None or self.posterior.log_evidence is None:
            raise AttributeError("This fit has no log_evidence. Use NystromRidge(std=True).")
        return _unless_failed(self.posterior.log_evidence, self.intercept)

    def predict_std(self, X: Input, include_noise: bool = True) -> Float[Array, "m *targets"]:
        """The standard deviation of a Gaussian process whose inducing points are the centres.

        Its noise has the variance alpha. Far from the centres, that of f is the kernel's own.

        Args:
            X: The rows to predict.
            include_noise: Whether it is that of a new observation, or of f alone.
        """
        if not self.has_std:
            raise ValueError("This fit has no standard deviation. Use NystromRidge(std=True).")
        return self._on_rows(NystromRidgeFit._std, X, bool(include_noise))

    def _trimmed(self, n: int) -> Self:
        if len(self.centers) <= n:
            return self
        fitted, p = super()._trimmed(n), self.posterior
        if p is None:
            return fitted
        L, ridge = (shapes.trimmed_factor(a, n) for a in (p.L, p.ridge))
        mean, used = (shapes.trimmed(a, n) for a in (p.mean, p.used))
        posterior = dataclasses.replace(p, L=L, ridge=ridge, mean=mean, used=used)
        return dataclasses.replace(fitted, posterior=posterior)

    def _std(self, X: Array, include_noise: bool) -> Array:
        p = self.posterior
        assert p is not None

        def variance(X: Array) -> Array:
            K = self.kernel.tile(self.centers, X) * p.used[:, None]
            features = solve_lower(p.L, K)
            missed = jnp.maximum(self.kernel.diag(X) - jnp.sum(features**2, axis=0), 0)
            spread = solve_lower(p.ridge, features - solve_lower(p.L, p.mean[:, None]))
            return missed + p.noise * (jnp.sum(spread**2, axis=0) + include_noise)

        std = safe_sqrt(in_batches(variance, X, len(p.L)) + p.level_variance)
        # The intercept is NaN after a failed fit under a trace.
        return per_row(std, self.coef) + 0 * self.intercept[None]


@program
def _unless_failed(value: Array, intercept: Array) -> Array:
    """`value`, or NaN after a failed fit under a trace, whose intercept is NaN."""
    return value + 0 * jnp.sum(intercept)


def _as_centers(value: Input) -> "_Rule | Array":
    if isinstance(value, _Rule):
        return value
    if isinstance(value, str) and value in _RULES:
        return _Rule(value)
    if isinstance(value, str) or value is None or jnp.ndim(jnp.asarray(value)) != 2:
        raise ValueError(
            f"NystromRidge: centers must be {', '.join(map(repr, _RULES))}, or an array with a row "
            f"for each centre; got {value!r}. To set their number, use n_centers."
        )
    centers = checks.as_float(value, "centers")
    checks.refuse_non_finite(centers, "centers")
    return centers


class _Rule(eqx.Module):
    """A rule's name, kept out of the pytree's leaves so that the model passes through `jit`."""

    __saved_as__ = "NystromCenterRule"
    name: str = eqx.field(static=True)


class NystromRidge(Model[NystromRidgeFit]):
    """Kernel ridge on a few centres, in time linear in the rows.

    It minimises the objective of `KernelRidge` among the functions Σ coef[j] kernel(centers[j], x).

    Args:
        kernel: By default, an RBF kernel scaled to the data.
        alpha: The strength of the penalty.
        n_centers: How many centres to choose.
        centers: How to choose them. "random" draws distinct rows by weight, "pivoted" takes the
            pivots of a randomly pivoted Cholesky factorisation, and "kmeans" takes cluster means.
            Or an array of the centres themselves, in which the fit is then differentiable.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        std: Whether to keep what `predict_std` and `log_evidence` need, which takes n n_centers²
            time. By default it is kept for up to 1,024 centres.
        tol: Conjugate gradients stop when the residual is at most this share of the right-hand
            side, both in the preconditioner's norm. The default is 1e-6, or 1e-3 in float32, and
            ten times that is accepted if rounding stops them sooner.
        max_iter: The most steps of conjugate gradients. A step is one pass over the kernel.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> model = jaxreg.NystromRidge(jaxreg.kernels.RBF(2.0), alpha=0.1, n_centers=20)
        >>> fitted = model.fit(X, y)
        >>> fitted.centers.shape
        (20, 5)
        >>> bool(np.std(y - fitted.predict(X)) < np.std(y) / 2)
        True
    """

    kernel: Kernel | None = None
    alpha: Hyper = hyper(POSITIVE, 1.0)
    n_centers: int = option(1000, least=1)
    centers: Any = eqx.field(default="random", converter=_as_centers)
    fit_intercept: bool = flag(False)
    std: bool | None = option(None, choices=(None, True, False))
    tol: float | None = tolerance()
    max_iter: int = option(1000, least=1)

    many_targets = True

    def _stores(self) -> checks.Stores:
        return checks.DENSE_STORES

    def _ladder_for(self, X: Matrix) -> shapes.Ladder | None:
        # On a short table every row is a centre.
        return shapes.PAIRS if len(X) < self.n_centers else shapes.MANY_PASSES

    def _trimmed(self, fitted: NystromRidgeFit, n: int) -> NystromRidgeFit:
        return super()._trimmed(fitted, n) if isinstance(self.centers, _Rule) else fitted

    def _fit(self, data: Data, key: PRNGKeyArray) -> NystromRidgeFit:
        return self._prepare(data, key)(self.alpha)

    def _center_count(self, n: int) -> int:
        return min(int(self.n_centers), n) if isinstance(self.centers, _Rule) else len(self.centers)

    def _has_few_centers(self, n: int) -> bool:
        """Whether the exact Gram matrix is about as quick as the steps that it saves."""
        return self._center_count(n) <= profile().kernel_ridge.most_exact_centers

    def _require_memory(self, X: Matrix, m: int) -> None:
        sketched = 0 if self._has_few_centers(len(X)) else nystrom_features.sketch_rows(len(X), m)
        for_centers = max(8 * m, 4 * m + 3 * sketched) * m
        for_rows = 4 * resident(X)
        memory.require(
            (for_rows + for_centers) * X.dtype.itemsize,
            f"NystromRidge on {len(X):,} rows with {m:,} centres",
            "Lower n_centers." if for_centers > for_rows else "Use fewer rows.",
            X.dtype,
        )

    def _chosen_centers(
        self, kernel: Kernel, data: Data, key: PRNGKeyArray
    ) -> tuple[Float[Array, "m d"], Bool[Array, " m"]]:
        """The centres, and which of them do more than fill the array."""
        n, d = data.X.shape
        m = self._center_count(n)
        given = not isinstance(self.centers, _Rule)
        if given and (self.centers.shape[1] != d or m == 0):
            raise ValueError(
                f"NystromRidge: centers has shape {self.centers.shape}, but X has {d} features."
            )
        self._require_memory(data.X, m)
        if given:
            return self.centers, jax.device_put(np.ones(m, bool))
        if self.centers.name == "kmeans":
            centers, used, _ = kmeans.kmeans(sampling.distinct(data.X, data.w), m, key)
            return centers, used
        pivoted = self.centers.name == "pivoted"
        return _among_rows(kernel, data.X, data.w, m=m, pivoted=pivoted, key=key)

    def _problem(self, data: Data, key: PRNGKeyArray) -> nystrom.Problem:
        kernel = kernel_or_default(self.kernel, data.X, data.w)
        centers, used = self._chosen_centers(kernel, data, key)
        problem = nystrom.Problem(
            kernel=kernel,
            centers=centers,
            used=used,
            X=data.X,
            Y=_as_columns(data.y),
            w=data.w,
            alpha=self.alpha,
            stop=conjugate.Stopping.of(self.tol, self.max_iter, data.X.dtype),
            fit_intercept=self.fit_intercept,
        )
        return nystrom_features.with_stored_kernel(problem)

    def _prepare(self, data: Data, key: PRNGKeyArray) -> Callable[[Array], NystromRidgeFit]:
        """Choose the centres and whiten them. The result fits a given alpha."""
        problem = self._problem(data, key)
        std = len(problem.centers) <= _MOST_CENTERS_WITH_STD if self.std is None else bool(self.std)
        f = nystrom.features(problem, exact=std or self._has_few_centers(len(data.w)), smooth=std)

        def finish(alpha: Array) -> NystromRidgeFit:
            posed = dataclasses.replace(problem, alpha=alpha)
            fit = nystrom.solve(posed, f, smooth=std)
            coef, intercept, level_variance = _by_target(
                (fit.coef, fit.intercept), data, alpha, self.fit_intercept
            )
            posterior = None
            if fit.ridge is not None:
                posterior = InducingPosterior(
                    L=f.L,
                    ridge=fit.ridge,
                    mean=f.mean,
                    used=problem.used,
                    noise=alpha,
                    level_variance=level_variance,
                    log_evidence=nystrom_evidence.bound(posed, f, fit.ridge, fit.coef),
                )
            return NystromRidgeFit(
                kernel=problem.kernel,
                centers=problem.centers,
                coef=coef,
                intercept=intercept,
                jitter=f.jitter,
                posterior=posterior,
                info=fit.info,
            )

        return finish


@program
def _as_columns(y: Float[Array, "n *targets"]) -> Float[Array, "n k"]:
    return y.reshape(len(y), -1)


@program
def _by_target(
    solution: tuple[Array, Array], data: Data, alpha: Array, fit_intercept: bool
) -> tuple[Array, Array, Array]:
    """The coefficients and intercepts in the shape of the targets, and an intercept's variance."""
    coef, intercept = solution
    targets = data.y.shape[1:]
    level_variance = fit_intercept * alpha / jnp.sum(data.w)
    return coef.reshape(len(coef), *targets), intercept.reshape(targets), level_variance


@program
def _among_rows(
    kernel: Kernel, X: Array, w: Array, *, m: int, pivoted: bool, key: PRNGKeyArray
) -> tuple[Float[Array, "m d"], Bool[Array, " m"]]:
    """Distinct rows, drawn by weight, or pivots among a few times as many such draws."""
    rows, weights = sampling.distinct_rows(X, w)
    count = min(max(_CANDIDATES_A_CENTER * m, _LEAST_CANDIDATES), len(X)) if pivoted else m
    drawn, used = sampling.draw_rows(weights, count, key)
    rows = rows[drawn]
    if pivoted:
        pivot_key = jax.random.fold_in(key, 1)
        _, pivots, used = pivoted_cholesky(
            kernel, X[rows], used.astype(X.dtype), rank=m, key=pivot_key
        )
        rows = rows[pivots]
    return X[rows], used
