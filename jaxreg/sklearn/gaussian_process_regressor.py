"""Gaussian process regression with scikit-learn's arguments and its kernel objects."""

from collections.abc import Callable
from dataclasses import field
from numbers import Integral
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel
from sklearn.utils import Tags, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxreg.core.checks import Input
from jaxreg.core.limits import Interval
from jaxreg.models.gaussian_process import GaussianProcess, GaussianProcessFit
from jaxreg.models.tied_process import TiedProcess
from jaxreg.sklearn.base import Estimator, estimator
from jaxreg.sklearn.kernel_objects import tied, translated


def _flat(values: np.ndarray) -> np.ndarray:
    """Without its last axis, of targets, if there is only one."""
    return values[..., 0] if values.shape[-1] == 1 else values


@estimator
class GaussianProcessRegressor(Estimator):
    """`jaxreg.GaussianProcess`, with the arguments of scikit-learn's. It works in float64.

    Standard deviations and covariances include a `WhiteKernel`'s noise, and not `alpha`.

    Args:
        kernel: One of `sklearn.gaussian_process.kernels`. None is `ConstantKernel() * RBF()`.
        alpha: The known variance of the noise: one number, or one for each row.
        optimizer: "fmin_l_bfgs_b" for jaxreg's L-BFGS within the kernel's bounds, None to keep the
            kernel as given, or a function `(objective, theta, bounds) -> (theta, minimum)`.
        n_restarts_optimizer: How many more searches to start at random within the bounds.
        normalize_y: Whether to fit y with a mean of 0 and a variance of 1. Predictions are in the
            units of y, but the kernel, `alpha` and `fitted_` are not.
        copy_X_train: Whether `X_train_` is a copy.
        n_targets: The number of targets that an unfitted estimator predicts from the prior.
        random_state: The seed of the restarts.

    Attributes:
        kernel_: The kernel, as tuned.
        log_marginal_likelihood_value_: Its log evidence.
        X_train_: The training rows.
        y_train_: Their targets, after `normalize_y`.
        alpha_: The coefficient of each training row.
        L_: The lower Cholesky factor of the training rows' covariance.
    """

    kernel: Kernel | None = field(default=None, kw_only=False)
    alpha: ArrayLike = 1e-10
    optimizer: str | Callable[..., tuple[np.ndarray, float]] | None = "fmin_l_bfgs_b"
    n_restarts_optimizer: int = 0
    normalize_y: bool = False
    copy_X_train: bool = True
    n_targets: int | None = None
    random_state: int | np.random.RandomState | None = None

    _many_targets = True
    _dtypes = [np.float64]  # noqa: RUF012

    def fit(self, X: Input, y: Input) -> Self:  # type: ignore[override]
        """Tune the kernel, and condition on the rows. For unequal rows, give each its `alpha`.

        Args:
            X: The rows, of shape (n, features).
            y: The targets.
        """
        return self._fit_and_publish(self._fit, X, y, None)

    def _given_kernel(self) -> Kernel:
        if not isinstance(self.kernel, Kernel | None):
            raise ValueError(
                f"kernel must be one of sklearn.gaussian_process.kernels; got {self.kernel!r}. "
                "jaxreg.sklearn.GaussianProcess takes names and jaxreg's own kernels."
            )
        return ConstantKernel() * RBF() if self.kernel is None else clone(self.kernel)

    def _known_noise(self, n: int) -> np.ndarray:
        alpha = np.asarray(self.alpha, np.float64)
        if alpha.shape not in ((), (1,), (n,)):
            raise ValueError(
                "alpha must be a scalar or an array with same number of entries as y; "
                f"got shape {alpha.shape} for {n} rows."
            )
        if not np.all((alpha >= 0) & (alpha < np.inf)):
            raise ValueError(f"alpha must be zero or positive, and finite; got {self.alpha}.")
        return np.full(n, alpha)

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> GaussianProcessFit:
        y = y.astype(np.float64)
        columns = y.reshape(len(y), -1)
        if self.n_targets not in (None, columns.shape[1]):
            raise ValueError(
                f"The number of targets seen in `y` is {columns.shape[1]}, but "
                f"n_targets={self.n_targets}."
            )
        kernel, noise = self._given_kernel(), self._known_noise(len(y))
        mean, spread = np.zeros(columns.shape[1]), np.ones(columns.shape[1])
        if self.normalize_y:
            mean = columns.mean(axis=0)
            spread = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), 1)
            columns = (columns - mean) / spread
        shape, y = y.shape, _flat(columns)
        if self.optimizer is not None and len(kernel.bounds):
            kernel.theta = self._tuned(kernel, TiedProcess(tied(kernel, X.shape[1]), noise, X, y))
            kernel._check_bounds_params()

        signal, white = translated(kernel, X.shape[1])
        total = noise if white is None else noise + np.asarray(white.diag(X))
        fitted = GaussianProcess(signal, total if np.ptp(total) else total[0]).fit(X, y)
        self.kernel_, self.y_train_ = kernel, y.reshape(shape)
        self._noise, self._y_train_mean, self._y_train_std = noise, mean, spread
        return fitted

    def _tuned(self, kernel: Kernel, process: TiedProcess) -> np.ndarray:
        """The best `theta` of the searches from the kernel's own and from each restart."""
        bounds = kernel.bounds
        count = check_scalar(self.n_restarts_optimizer, "n_restarts_optimizer", Integral, min_val=0)
        if count and not np.isfinite(bounds).all():
            raise ValueError("n_restarts_optimizer > 0 requires that all bounds are finite.")
        if not np.all(bounds[:, 0] <= bounds[:, 1]):
            raise ValueError(
                f"The kernel's bounds must have 0 <= low <= high; got {np.exp(bounds)}."
            )
        rng = check_random_state(self.random_state)
        starts = [kernel.theta, *(rng.uniform(*bounds.T) for _ in range(count))]
        if self.optimizer == "fmin_l_bfgs_b":
            return process.likeliest(starts, Interval(*bounds.T.copy()), type(self).__name__)
        if not callable(self.optimizer):
            raise ValueError(
                f"optimizer must be 'fmin_l_bfgs_b', None or a function; got {self.optimizer!r}."
            )

        def objective(theta: ArrayLike, eval_gradient: bool = True) -> Any:
            value, gradient = process.log_evidence(np.asarray(theta, np.float64))
            return (-value, -gradient) if eval_gradient else -value

        ends = [self.optimizer(objective, start, bounds=bounds) for start in starts]
        return min(ends, key=lambda end: end[1])[0]

    def _publish(self, fitted: GaussianProcessFit, X: np.ndarray) -> None:
        self.X_train_ = X.copy() if self.copy_X_train else X
        self.log_marginal_likelihood_value_ = np.float64(fitted.log_evidence)
        self.alpha_, self.L_ = fitted.coef.reshape(self.y_train_.shape), fitted.factor

    def log_marginal_likelihood(
        self, theta: ArrayLike | None = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """The log evidence of the training targets.

        Args:
            theta: The logarithms of the kernel's free hyperparameters. None is as tuned.
            eval_gradient: Whether to return the gradient in `theta` too.
            clone_kernel: False also sets `kernel_.theta`. That does not change the predictions.
        """
        check_is_fitted(self, "fitted_")
        if theta is None:
            if eval_gradient:
                raise ValueError("Gradient can only be evaluated for theta!=None")
            return self.log_marginal_likelihood_value_
        theta = np.atleast_1d(np.asarray(theta, np.float64))
        kernels = tied(self.kernel_, self.n_features_in_)
        if theta.shape != (size := len(self.kernel_.bounds),):
            raise ValueError(f"theta must have the kernel's {size} entries; got {theta.shape}.")
        if not clone_kernel:
            self.kernel_.theta = theta
        with jax.enable_x64(True):
            process = TiedProcess(kernels, self._noise, self.X_train_, self.y_train_)
            value, gradient = process.log_evidence(theta)
        return (np.float64(value), gradient) if eval_gradient else np.float64(value)

    def predict(self, X: Input, return_std: bool = False, return_cov: bool = False) -> Any:
        """Predict a batch of rows: from the posterior, or before a fit from the prior.

        Args:
            X: The rows to predict.
            return_std: Whether to return the standard deviations too.
            return_cov: Whether to return the covariance too.
        """
        if return_std and return_cov:
            raise RuntimeError("At most one of return_std or return_cov can be requested.")
        is_fitted = "fitted_" in vars(self)
        if is_fitted:
            X, spread = self._query_array(X), self._y_train_std
        else:
            X = self._dense(validate_data(self, X, reset=False, **self._checks()))
            spread = np.ones(self.n_targets or 1)
        with jax.enable_x64(True):
            mean = np.zeros((len(X), len(spread)))
            if is_fitted:
                normalised = np.asarray(self.fitted_.predict(X)).reshape(mean.shape)
                mean = self._y_train_mean + spread * normalised
            if not (return_std or return_cov):
                return _flat(mean)
            variance = _flat(self._variance(X, full=return_cov)[..., None] * spread**2)
        return _flat(mean), variance if return_cov else np.sqrt(variance)

    def _variance(self, X: np.ndarray, *, full: bool) -> np.ndarray:
        """What all normalised targets share: the covariance, or only its diagonal."""
        fitted = vars(self).get("fitted_")
        kernel = self._given_kernel() if fitted is None else self.kernel_
        signal, white = translated(kernel, X.shape[1])
        noise = np.zeros(len(X)) if white is None else np.asarray(white.diag(X))
        if full:
            of_f = signal.gram(X) if fitted is None else fitted.predict_cov(X, include_noise=False)
            return np.asarray(of_f) + np.diag(noise)
        if fitted is None:
            return np.asarray(signal.diag(X)) + noise
        std = np.asarray(fitted.predict_std(X, include_noise=False))
        return std.reshape(len(X), -1)[:, 0] ** 2 + noise

    def sample_y(
        self, X: Input, n_samples: int = 1, random_state: int | np.random.RandomState | None = 0
    ) -> np.ndarray:
        """Joint draws at the rows of `X`, along the last axis.

        Args:
            X: The rows to predict.
            n_samples: The number of draws.
            random_state: Their seed.
        """
        rng = check_random_state(random_state)
        mean, cov = self.predict(X, return_cov=True)
        if mean.ndim == 1:
            return rng.multivariate_normal(mean, cov, n_samples).T
        targets = zip(mean.T, np.moveaxis(cov, -1, 0), strict=True)
        return np.stack([rng.multivariate_normal(*each, n_samples).T for each in targets], axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
