"""What the kernel estimators share: kernels by scikit-learn's names, and precomputed matrices."""

import dataclasses
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.gaussian_process.kernels import Kernel as TheirKernel
from sklearn.utils import Tags, check_array

from jaxreg import kernels
from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Input
from jaxreg.core.hyper import replace
from jaxreg.kernels.names import KERNELS
from jaxreg.runtime import shapes
from jaxreg.sklearn.base import Estimator
from jaxreg.sklearn.kernel_objects import translated

_NAMES = (*KERNELS, "precomputed")
_MOST_PADDED = 4096


def _row_numbers(X: np.ndarray) -> np.ndarray:
    return np.arange(len(X), dtype=X.dtype)[:, None]


def _precomputed(matrix: np.ndarray) -> kernels.Precomputed:
    """A short matrix is padded as the row numbers will be, or each size would compile anew."""
    extra = [(0, shapes.PAIRS.rung(n) - n if n <= _MOST_PADDED else 0) for n in matrix.shape]
    return kernels.Precomputed(np.pad(matrix, extra) if np.any(extra) else matrix)


class KernelEstimator(Estimator):
    """An estimator with `kernel`, `gamma`, `degree` and `coef0`, whose fit has a `kernel` field.

    The names that scikit-learn has keep its meaning of `gamma`. The others take the lengthscale
    that "rbf" would, 1 / √(2 gamma).
    """

    kernel: str | kernels.Kernel
    gamma: float | str | None
    degree: Any
    coef0: float

    _takes_functions: ClassVar[bool] = False
    """Whether `kernel` may be a function on NumPy arrays, from which `_matrix` makes a matrix."""

    @property
    def _is_function(self) -> bool:
        is_object = isinstance(self.kernel, kernels.Kernel | TheirKernel)
        return self._takes_functions and callable(self.kernel) and not is_object

    @property
    def _precomputed(self) -> bool:
        """Whether the core model sees the kernel only as a matrix."""
        return self._is_function or (isinstance(self.kernel, str) and self.kernel == "precomputed")

    def _matrix(self, X: np.ndarray, Z: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _against_training_rows(self, X: np.ndarray) -> np.ndarray:
        K = check_array(self._matrix(X, self._rows), dtype=X.dtype, input_name="The kernel matrix")
        if K.shape != (wanted := (len(X), len(self._rows))):
            raise ValueError(f"The kernel must give a matrix of shape {wanted}; got {K.shape}.")
        return K

    def _training_arrays(self, X: Input, y: Input, sample_weight: Input) -> tuple[np.ndarray, ...]:
        X, y, w = super()._training_arrays(X, y, sample_weight)
        if self._is_function:
            self._rows = X.copy()
            X = self._against_training_rows(X)
        return X, y, w

    def _query_array(self, X: Input) -> np.ndarray:
        X = super()._query_array(X)
        return self._against_training_rows(X) if self._is_function else X

    def _need_kernel(self, what: str) -> None:
        if self._precomputed:
            raise ValueError(
                f"{what} needs the kernel between the new rows themselves, which "
                "kernel='precomputed' does not give. Pass a jaxreg.kernels.Kernel instead."
            )

    def _gamma(self, X: np.ndarray, w: np.ndarray) -> float:
        if self.gamma is None or (isinstance(self.gamma, str) and self.gamma == "auto"):
            return 1 / X.shape[1]
        if isinstance(self.gamma, str) and self.gamma == "scale":
            if not (np.isfinite(w).all() and w.sum() > 0):
                return 1.0  # the fit will name what is wrong with the weights
            mean = np.average(X.mean(axis=1, dtype=float), weights=w)
            variance = np.average(((X - mean) ** 2).mean(axis=1), weights=w)
            return float(1 / (X.shape[1] * variance)) if variance > 0 else 1.0
        if not (isinstance(self.gamma, Real) and 0 < float(self.gamma) < np.inf):
            raise ValueError(f"gamma must be positive, 'scale' or 'auto'; got {self.gamma!r}.")
        return float(self.gamma)

    def _kernel(self, X: np.ndarray, w: np.ndarray) -> kernels.Kernel:
        if isinstance(self.kernel, kernels.Kernel):
            return self.kernel
        if isinstance(self.kernel, TheirKernel):
            signal, noise = translated(self.kernel, X.shape[1])
            if noise is not None:
                raise ValueError(
                    f"{type(self).__name__} does not support a WhiteKernel. Take it out of the "
                    "kernel, or use GaussianProcessRegressor."
                )
            return signal
        if self.kernel not in _NAMES and not self._is_function:
            raise ValueError(
                f"{type(self).__name__} does not support kernel={self.kernel!r}. "
                f"Give one of {', '.join(_NAMES)}, or a kernel object."
            )
        if self._precomputed:
            if X.shape[0] != X.shape[1]:
                raise ValueError(f"A precomputed kernel must be a square matrix; got {X.shape}.")
            return _precomputed(X)
        kind = KERNELS[self.kernel]
        if kind is kernels.Linear:
            return kind()
        gamma = self._gamma(X, w)
        if kind is kernels.Polynomial:
            whole = isinstance(self.degree, float) and self.degree.is_integer()
            return kernels.Polynomial(int(self.degree) if whole else self.degree, gamma, self.coef0)
        if kind is kernels.Laplacian:
            return kernels.Laplacian(1 / gamma)
        return replace(kind(), {"lengthscale": (2 * gamma) ** -0.5})

    def _fit_model(
        self, model: Model, X: np.ndarray, y: np.ndarray, w: np.ndarray, **per_row: object
    ) -> Any:
        if not self._precomputed:
            return super()._fit_model(model, X, y, w, **per_row)
        fitted = super()._fit_model(model, _row_numbers(X), y, w, **per_row)
        return dataclasses.replace(fitted, kernel=None)  # each prediction brings its own matrix

    def _query(self, X: np.ndarray) -> tuple[Fitted, np.ndarray]:
        if not self._precomputed:
            return self.fitted_, X
        kernel = _precomputed(X)
        return dataclasses.replace(self.fitted_, kernel=kernel), _row_numbers(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._precomputed and not self._is_function
        return tags
