"""Exact Gaussian process regression."""

import dataclasses
from collections.abc import Callable
from numbers import Integral
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core import checks
from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Data, Input
from jaxreg.core.columns import matched
from jaxreg.core.hyper import NON_NEGATIVE, Hyper, flag, hyper, option, tolerance
from jaxreg.core.info import FitInfo, Status
from jaxreg.core.limits import Bounds, Limits, as_bounds, as_names
from jaxreg.design.placement import where_the_data_lie
from jaxreg.design.products import weighted_mean
from jaxreg.kernels import Kernel
from jaxreg.models import updating
from jaxreg.models.posterior import GaussianPredictions, centre, in_batches
from jaxreg.models.predictors import KernelExpansion, kernel_or_default
from jaxreg.runtime import is_eager, memory, program, shapes
from jaxreg.runtime.cholesky import cho_solve
from jaxreg.runtime.linalg import matmul, per_row, safe_divide, safe_sqrt
from jaxreg.runtime.triangular import inverse_factor
from jaxreg.solvers.derivatives import entering
from jaxreg.solvers.kernel import absent_rows, evidence_tuning, gaussian_process, variance
from jaxreg.solvers.kernel.factoring import Regularised


class GaussianProcessFit(KernelExpansion, GaussianPredictions):
    """The posterior process. Its `centers` are the training rows, and its `kernel` is as tuned.

    Several targets share one covariance.

    Attributes:
        noise: The variance of the noise, as given or as tuned.
        jitter: What had to be added to the noise for the matrix to be factored. It is usually 0.
        log_evidence: The log marginal likelihood of the targets, summed over their columns.
        factor: The lower Cholesky factor of √W K √W + diag(noise + jitter).
        weights: The training rows' weights, which are the diagonal of W.
        targets: The training rows' targets.
        fit_intercept: Whether the intercept is the mean of the targets. An older file has None.
    """

    noise: Float[Array, "*n"]
    jitter: Float[Array, ""]
    log_evidence: Float[Array, ""]
    factor: Float[Array, "n n"]
    weights: Float[Array, " n"]
    targets: Float[Array, "n *targets"]
    fit_intercept: bool | None = eqx.field(default=None, static=True, kw_only=True)

    outputs = ("coef", "intercept", "log_evidence")

    def predict_std(self, X: Input, include_noise: bool = True) -> Float[Array, "m *targets"]:
        """The standard deviation of a new observation, or of f alone.

        If each training row has its own noise, a new observation is given their mean.

        Args:
            X: The rows to predict.
            include_noise: Whether it is that of a new observation.
        """
        return self._on_rows(GaussianProcessFit._std, X, bool(include_noise))

    def predict_cov(self, X: Input, include_noise: bool = True) -> Float[Array, "m m"]:
        """The covariance of new observations at the rows of `X`, or of f alone.

        Args:
            X: The rows to predict.
            include_noise: Whether it is that of new observations.
        """
        return self._on_rows(
            GaussianProcessFit._cov, self._few_rows(X), bool(include_noise), row_by_row=False
        )

    def sample(
        self, X: Input, key: PRNGKeyArray, n_samples: int = 1, include_noise: bool = False
    ) -> Float[Array, "n_samples m *targets"]:
        """Joint draws of f, or of new observations, at the rows of `X`.

        Args:
            X: The rows to predict.
            key: A JAX random key.
            n_samples: The number of draws.
            include_noise: Whether they are draws of new observations.
        """
        if not (isinstance(n_samples, Integral) and n_samples >= 1):
            raise ValueError(f"n_samples must be an integer of at least 1; got {n_samples!r}.")
        if not isinstance(key, jax.Array | np.ndarray):
            raise ValueError(f"key must be a JAX random key, such as jax.random.key(0); got {key}.")
        arguments = key, int(n_samples), bool(include_noise)
        return self._on_rows(
            GaussianProcessFit._sample, self._few_rows(X), *arguments, row_by_row=False
        )

    def leave_one_out(self, include_noise: bool = True) -> tuple[Array, Array]:
        """The mean and standard deviation at each training row, given only the other rows.

        The row goes with all its weight. The kernel, the noise and the intercept are held.

        Args:
            include_noise: Whether the standard deviation is that of an observation, or of f alone.
        """
        X = checks.as_rows(self.centers)
        method = GaussianProcessFit._left_out
        both = self._on_rows(method, X, bool(include_noise), row_by_row=False)
        return both[0], both[1]

    @where_the_data_lie
    def update(
        self, X: Input, y: Input, sample_weight: Input = None, noise: Input = None
    ) -> "GaussianProcessFit":
        """The fit to the training rows and these, in n² time for each new row.

        It equals a fit to all rows with this fit's `kernel` and `noise`, which are not tuned again.
        A matrix that needs jitter is factored anew, in n³ time.

        Args:
            X: The new rows, of shape (m, features).
            y: Their targets.
            sample_weight: Their weights.
            noise: The variance of their noise, as one number or one for each. It is needed if each
                training row has its own.
        """
        old = Data(self.centers, self.targets, self.weights)
        rows = updating.joined(self, old, X, y, sample_weight)
        centred = self.fit_intercept
        if centred is None:
            centred = bool(np.asarray(self.intercept).any())
        model = GaussianProcess(self.kernel, self._noise_with(noise, len(rows.w)), centred)
        return updating.refitted(model, self, rows, updating.Earlier(self.factor, self.jitter))

    def _noise_with(self, noise: Input, length: int) -> Hyper:
        """The noise of all `length` rows, given that of the new ones."""
        n = len(self.weights)
        if noise is None:
            if self.noise.ndim:
                raise ValueError("Each training row has its own noise, so update needs a noise.")
            return self.noise
        noise = checks.as_float(noise, "noise")
        if noise.shape not in ((), (length - n,)):
            raise ValueError(
                f"noise must be one number, or one for each of the {length - n} new rows; "
                f"got shape {noise.shape}."
            )
        spread = np.broadcast_to if is_eager() else jnp.broadcast_to
        return updating.appended(spread(self.noise, (n,)), spread(noise, (length - n,)))

    def _trimmed(self, n: int) -> Self:
        return dataclasses.replace(
            super()._trimmed(n),
            noise=shapes.trimmed(self.noise, n) if self.noise.ndim else self.noise,
            factor=shapes.trimmed_factor(self.factor, n),
            weights=shapes.trimmed(self.weights, n),
            targets=shapes.trimmed(self.targets, n),
        )

    def _padded(self, method: Callable[..., Array]) -> Fitted:
        if method in (KernelExpansion._predict, GaussianProcessFit._left_out):
            return super()._padded(method)
        centers, coef = self._padded_terms()
        length = len(centers)
        return dataclasses.replace(
            self,
            centers=centers,
            coef=coef,
            noise=shapes.padded(self.noise, length) if self.noise.ndim else self.noise,
            factor=shapes.padded_factor(self.factor, length),
            weights=shapes.padded(self.weights, length, 0),
            targets=shapes.padded(self.targets, length),
        )

    def _few_rows(self, X: Input) -> Array:
        X = checks.as_rows(matched(X, self.column_names), self.n_features)
        entries = 4 * len(X) * (len(X) + len(self.centers))
        work = f"The covariance of {len(X):,} rows"
        memory.require(entries * X.dtype.itemsize, work, "Use predict_std, or fewer rows.")
        return X

    def _rows(self) -> absent_rows.Rows:
        return absent_rows.Rows(
            kernel=self.kernel,
            X=self.centers,
            w=self.weights,
            noise=self.noise + self.jitter,
            L=self.factor,
        )

    def _variance(self, X: Array, include_noise: bool) -> Array:
        noise = weighted_mean(self.noise, self.weights) if self.noise.ndim else self.noise

        def batch(X: Array) -> Array:
            return variance.at(self._rows(), X, include_noise * noise)

        # The intercept is NaN after a failed fit under a trace.
        return in_batches(batch, X, len(self.centers)) + 0 * jnp.sum(self.intercept)

    def _for_each_target(self, values: Float[Array, " m"]) -> Float[Array, "m *targets"]:
        return jnp.broadcast_to(per_row(values, self.coef), values.shape + self.intercept.shape)

    def _std(self, X: Array, include_noise: bool) -> Array:
        return self._for_each_target(safe_sqrt(self._variance(X, include_noise)))

    def _cov(self, X: Array, include_noise: bool) -> Array:
        cross = self.kernel.tile(X, self.centers) * safe_sqrt(self.weights)[None]
        V = solve_triangular(self.factor, cross.T, lower=True).T
        C = self.kernel.tile(X, X) - matmul(V, V.T)
        C = entering(C, self._rows(), X, effect=absent_rows.on_covariance)
        diagonal = self._variance(X, include_noise)
        return jnp.where(jnp.eye(len(X), dtype=bool), diagonal[:, None], (C + C.T) / 2)

    def _sample(self, X: Array, key: PRNGKeyArray, count: int, include_noise: bool) -> Array:
        root = variance.symmetric_root(self._cov(X, include_noise))
        draws = jax.random.normal(key, (count, *self.intercept.shape, len(X)), X.dtype)
        return self._predict(X)[None] + jnp.moveaxis(matmul(draws, root), -1, 1)

    def _left_out(self, X: Array, include_noise: bool) -> Array:
        w = self.weights
        noise = self.noise + self.jitter
        # A row's variance given the others is the reciprocal of its diagonal entry of the inverse.
        diagonal = jnp.sum(inverse_factor(self.factor) ** 2, axis=0)
        pivot = 1 / entering(diagonal, self._rows(), effect=absent_rows.on_inverse)
        # Beside a small jitter, `coef` may come from another one than `factor` does.
        root = per_row(safe_sqrt(w), self.coef)
        again = root * cho_solve(self.factor, root * (self.targets - self.intercept[None]))
        coef = jnp.where(self.jitter > 0, again, self.coef)
        mean = self.targets - coef * per_row(safe_divide(pivot, w), coef)
        mean = jnp.where(per_row(w, mean) > 0, mean, self._predict(X))
        # Two forms of one variance. The first cancels at a high leverage, the second at a low one.
        within = self._variance(X, False)
        low = (w == 0) | (pivot < 2 * noise)
        grown = within / (1 - jnp.where(low, safe_divide(w * within, noise), 0))
        without = jnp.where(low, grown, safe_divide(pivot - noise, w))
        std = safe_sqrt(without + include_noise * self.noise)
        return jnp.stack([mean, self._for_each_target(std)])


class GaussianProcess(Model[GaussianProcessFit]):
    """Exact Gaussian process regression, in n³ time and n² memory.

    The model is y = f(x) + e, where f has the covariance `kernel`, and e is independent normal
    noise. The evidence is the likelihood of y with f integrated out.

    Args:
        kernel: By default, an RBF kernel scaled to the data.
        noise: The variance of e. It is one number, or one for each row, which is then not tuned.
        fit_intercept: Whether the prior mean is the mean of y, and not 0.
        optimize: Whether to maximise the evidence, by L-BFGS, over the noise, the kernel's
            hyperparameters and its variance.
        per_feature: Whether that search gives each feature a lengthscale of its own.
        n_starts: The number of starting points from which it runs. They are the likeliest of ten.
        tol: It stops when no slope of the log evidence exceeds this, in nats for each row and
            target, and for a unit change in the logarithm of a hyperparameter. The default is 1e-5,
            or 1e-3 in float32.
        max_iter: The most steps of L-BFGS from each start. A step evaluates the evidence once.
        fixed: The hyperparameters that the search leaves as given. A name is a dotted one such as
            "kernel.left.period", or an ending such as "period", which means all that end so.
        bounds: For names of that kind, the `(low, high)` within which the search stays. An end is
            a number, one for each entry of a vector, or None.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> fitted = jaxreg.GaussianProcess(jaxreg.kernels.RBF(2.0), noise=0.01).fit(X, y)
        >>> near, far = fitted.predict_std(X), fitted.predict_std(X + 10)
        >>> bool(near.max() < 0.2 < 1 < far.min())
        True
    """

    kernel: Kernel | None = None
    noise: Hyper = hyper(NON_NEGATIVE, 0.1, vector=True)
    fit_intercept: bool = flag(False)
    optimize: bool = flag(False)
    per_feature: bool = flag(False)
    n_starts: int = option(1, choices=tuple(range(1, evidence_tuning.N_STARTS + 1)), least=1)
    tol: float | None = tolerance()
    max_iter: int = option(500, least=1)
    fixed: tuple[str, ...] = eqx.field(default=(), static=True, converter=as_names)
    bounds: Bounds = eqx.field(default=(), static=True, converter=as_bounds)

    many_targets = True

    _ladder = shapes.PAIRS

    def _padded(self, data: Data) -> Self:
        if np.shape(self.noise) not in ((), (data.n_given,)):
            raise ValueError(
                "GaussianProcess: noise must be one number, or one for each of the "
                f"{data.n_given} rows; got {np.size(self.noise)}."
            )
        if np.ndim(self.noise) == 0 or data.count is None:
            return self
        noise = shapes.padded(np.asarray(self.noise), len(data.w))
        return eqx.tree_at(lambda model: model.noise, self, noise)

    def _fit(
        self, data: Data, key: PRNGKeyArray, earlier: updating.Earlier | None = None
    ) -> GaussianProcessFit:
        n = len(data.X)
        dtype = data.X.dtype
        for name in ("per_feature", "fixed", "bounds"):
            if getattr(self, name) and not self.optimize:
                raise ValueError(f"GaussianProcess: {name} needs optimize=True.")
        memory.require(
            (8 if self.optimize else 3) * n * n * dtype.itemsize,
            f"GaussianProcess on {n:,} rows",
            "Use RVR, which also gives a standard deviation, or fewer rows.",
        )
        kernel = kernel_or_default(self.kernel, data.X, data.w)
        noise = self.noise
        search = None
        level, y = centre(data.y, data.w, self.fit_intercept)
        if self.optimize:
            tol = (1e-3 if dtype == np.float32 else 1e-5) if self.tol is None else self.tol
            kernel, noise, search = evidence_tuning.tune(
                kernel,
                noise,
                X=data.X,
                y=y,
                w=data.w,
                limits=Limits(self.fixed, self.bounds),
                each_feature=self.per_feature,
                n_starts=self.n_starts,
                tol=jax.device_put(np.asarray(tol, dtype)),
                max_iter=self.max_iter,
            )
        A = Regularised(kernel, data.X, data.w, noise)
        leading = None if earlier is None else earlier.within(data)
        posterior, jitter, info = gaussian_process.solve(A, y, leading)
        return GaussianProcessFit(
            kernel=kernel,
            centers=data.X,
            coef=posterior.coef,
            intercept=level,
            noise=noise,
            jitter=jitter,
            log_evidence=posterior.log_evidence,
            factor=posterior.L,
            weights=data.w,
            targets=data.y,
            fit_intercept=bool(self.fit_intercept),
            info=info if search is None else _combine(search, info),
        )


@program
def _combine(search: FitInfo, solve: FitInfo) -> FitInfo:
    """The search's record, with the graver status. A search fails if no start can be factored."""
    search = search.mark(Status.NOT_POSITIVE_DEFINITE, search.failed)
    return FitInfo(jnp.maximum(search.status, solve.status), search.n_iter, search.optimality)
