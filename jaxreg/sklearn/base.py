"""The base class that does every estimator's work."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import equinox as eqx
import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn import exceptions
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxreg.core import errors
from jaxreg.core.base import Model
from jaxreg.core.checks import Input
from jaxreg.core.hyper import replace
from jaxreg.runtime import keys, memory

T = TypeVar("T")
_DTYPES: list[type] = [np.float64, np.float32]


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def estimator(cls: type[T]) -> type[T]:
    """Make the class's fields its keyword-only constructor arguments."""
    return dataclasses.dataclass(kw_only=True, repr=False, eq=False)(cls)


class ConvergenceWarning(errors.ConvergenceWarning, exceptions.ConvergenceWarning):
    """An unfinished fit. A filter for either library's warning catches it."""


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Allow float64, and warn of an unfinished fit as scikit-learn does."""
    with jax.enable_x64(True), errors.unfinished_fits_warn_with(ConvergenceWarning):
        yield


class Estimator(RegressorMixin, BaseEstimator):
    """Checks arrays as scikit-learn does, fits the core model, and holds it as `fitted_`.

    A subclass supplies `_build` and `_publish`. Float32 input is fitted in float32, and anything
    else in float64, whatever JAX's own setting is.

    Attributes:
        fitted_: The core model's fit, with NumPy arrays.
        n_features_in_: The number of columns of X.
        feature_names_in_: Their names, if X was a data frame whose names are all text.
    """

    _many_targets: ClassVar[bool] = False
    _allow_missing: ClassVar[bool] = False
    _sparse: ClassVar[bool] = False
    """Whether the core model takes a sparse X. For any other, X is made dense."""
    _dtypes: ClassVar[list[type]] = _DTYPES
    """The precisions in which it works. Other input takes the first."""
    _reads_rows_once: ClassVar[bool] = False
    """Whether one more pass over X would count, so that only the core looks for NaN in it."""
    _only_defaults: ClassVar[tuple[str, ...]] = ()
    """Arguments that would change the result, and that are refused unless left alone."""

    def _build(self, X: np.ndarray, w: np.ndarray) -> Model[Any]:
        """The core model that the arguments describe."""
        raise NotImplementedError

    def _publish(self, fitted: Any, X: np.ndarray) -> None:
        """Set the fitted attributes."""
        raise NotImplementedError

    def fit(self, X: Input, y: Input, sample_weight: Input = None) -> Self:
        """Fit the estimator.

        Args:
            X: The rows, of shape (n, features).
            y: The targets.
            sample_weight: A weight of k counts as k copies of its row.
        """
        return self._fit_and_publish(self._fit, X, y, sample_weight)

    def _fit_and_publish(
        self, fit: Callable[..., Any], X: Input, y: Input, sample_weight: Input
    ) -> Self:
        """All that surrounds `fit(X, y, w)`, for a public `fit` that takes other arguments."""
        X, y, w = self._training_arrays(X, y, sample_weight)
        with fitting():
            fitted = jax.device_get(fit(X, y, w))
            self._publish(fitted, X)
        self.fitted_ = fitted
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments, by name.

        Args:
            deep: Whether to add those of a kernel or another part, as in `kernel__lengthscale`.
        """
        own = super().get_params(deep)
        return own | _nested_settings(own) if deep else own

    def set_params(self, **params: Any) -> Self:
        """Change some arguments. A part such as a jaxreg kernel is replaced by a changed copy.

        Args:
            **params: The new values, by the names that `get_params` gives.
        """
        direct = {name: value for name, value in params.items() if "__" not in name}
        super().set_params(**direct)
        by_part: dict[str, dict[str, object]] = {}
        for name in params.keys() - direct.keys():
            part, _, setting = name.partition("__")
            by_part.setdefault(part, {})[setting] = params[name]
        for part, settings in by_part.items():
            value = getattr(self, part, None)
            if isinstance(value, eqx.Module):
                dotted = {name.replace("__", "."): new for name, new in settings.items()}
                setattr(self, part, replace(value, dotted))
            elif hasattr(value, "set_params"):
                value.set_params(**settings)  # type: ignore[union-attr]
            else:
                raise ValueError(
                    f"Invalid parameter {part}__{min(settings)} for {type(self).__name__}: "
                    f"{part} is {value!r}, which has no settings. Give an object as {part} first."
                )
        return self

    def predict(self, X: Input) -> np.ndarray:
        """Predict a batch of rows.

        Args:
            X: The rows, of shape (m, features).
        """
        return self._apply(X, lambda fitted, X: fitted.predict(X))

    def _predict_with_std(self, X: Input) -> tuple[np.ndarray, np.ndarray]:
        return self._apply(X, lambda fitted, X: (fitted.predict(X), fitted.predict_std(X)))

    def _training_arrays(self, X: Input, y: Input, sample_weight: Input) -> tuple[np.ndarray, ...]:
        for name in self._only_defaults:
            value = getattr(self, name)
            if not np.array_equal(value, getattr(type(self), name)):
                raise ValueError(f"{type(self).__name__} does not support {name}={value!r}.")
        plain_target = _is_plain(y, 1, _DTYPES) and _is_finite(y)
        if self._takes_as_it_is(X) and plain_target and len(X) == len(y):
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
        else:
            X, y = validate_data(
                self, X, y, y_numeric=True, multi_output=self._many_targets, **self._checks()
            )
        if hasattr(y, "todense"):
            raise ValueError("y is sparse, and only dense arrays are supported.")
        w = np.asarray(1 if sample_weight is None else sample_weight, X.dtype)
        w = np.full(len(y), w) if w.ndim == 0 else w
        if w.shape != (len(y),):
            raise ValueError(f"sample_weight must have shape ({len(y)},); got {w.shape}.")
        return X if self._sparse else self._dense(X), y, w

    def _dense(self, X: Input) -> np.ndarray:
        """Checked rows as an array, if the memory budget allows that."""
        if not hasattr(X, "toarray"):
            return X
        n, d = X.shape
        memory.require(
            n * d * X.dtype.itemsize,
            f"{type(self).__name__} must make the sparse X dense. At {n:,} x {d:,}, that",
            "Use fewer rows or columns, or Ridge, Lasso, ElasticNet or a GLM, which keep X sparse.",
        )
        return X.toarray()

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Any:
        return self._fit_model(self._build(X, w), X, y, w)

    def _fit_model(self, model: Model[Any], X: Input, y: Input, w: Any, **per_row: Input) -> Any:
        """Fit `model` with a key from `random_state`."""
        key = None
        if hasattr(self, "random_state"):
            key = keys.seeded(check_random_state(self.random_state).randint(2**31 - 1))
        return model.fit(X, y, w, key, **per_row)

    def _apply(self, X: Input, method: Callable[[Any, np.ndarray], Any]) -> Any:
        """Run `method(fitted, X)`, whose results have an entry for each row of `X`."""
        X = self._query_array(X)
        with jax.enable_x64(True):
            result = method(*self._query(X))
        return jax.tree.map(np.array, result)

    def _query_array(self, X: Input) -> np.ndarray:
        known = vars(self)
        unnamed = "fitted_" in known and "feature_names_in_" not in known
        if unnamed and self._takes_as_it_is(X) and X.shape[1] == self.n_features_in_:
            return X
        check_is_fitted(self, "fitted_")
        X = validate_data(self, X, reset=False, **self._checks())
        return X if self._sparse else self._dense(X)

    def _takes_as_it_is(self, X: Input) -> bool:
        """Whether scikit-learn's checks, which outlast a short fit, can be left out."""
        return _is_plain(X, 2, self._dtypes) and (self._reads_rows_once or _is_finite(X))

    def _checks(self) -> dict[str, object]:
        return {
            "dtype": self._dtypes,
            "accept_sparse": "csr",
            "ensure_all_finite": "allow-nan" if self._allow_missing else True,
        }

    def _query(self, X: np.ndarray) -> tuple[Any, np.ndarray]:
        """The core fit and the rows to give it."""
        return self.fitted_, X

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._many_targets
        tags.input_tags.allow_nan = self._allow_missing
        tags.input_tags.sparse = True
        return tags


def _nested_settings(parts: dict[str, Any]) -> dict[str, Any]:
    """The settings, at any depth, of those values that are jaxreg's modules."""
    found: dict[str, Any] = {}
    for name, part in parts.items():
        if isinstance(part, eqx.Module):
            own = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
            found |= {f"{name}__{k}": value for k, value in (own | _nested_settings(own)).items()}
    return found


def _is_plain(array: object, ndim: int, dtypes: list[type]) -> bool:
    if type(array) is not np.ndarray:
        return False
    return array.dtype in dtypes and array.ndim == ndim and array.size > 0


def _is_finite(array: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isfinite(array.sum()))


def fit_each_target(fit: Callable[[int], Any], n_targets: int) -> Any:
    """Join the fits of single targets into one whose `coef` and `intercept` have a column each."""
    fits = jax.device_get([fit(target) for target in range(n_targets)])
    joined = {
        name: np.stack([getattr(one, name) for one in fits], axis=-1)
        for name in ("coef", "intercept")
    }
    worst = max(fits, key=lambda one: (one.info.status, one.info.n_iter))
    return dataclasses.replace(worst, **joined)


def alpha_for_each_target(alpha: ArrayLike, y: np.ndarray) -> np.ndarray:
    if np.shape(alpha) != y.shape[1:]:
        raise ValueError(f"alpha has {np.size(alpha)} values, but y has shape {y.shape}.")
    return np.asarray(alpha)
