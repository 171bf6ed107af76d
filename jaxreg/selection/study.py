"""The rows, folds and preprocessing that cross-validation, searching and tuning all work on."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core import checks
from jaxreg.core.base import Fitted, Model
from jaxreg.core.capabilities import has_std
from jaxreg.core.checks import Data, Input
from jaxreg.core.columns import matched, names_of
from jaxreg.core.hyper import Hyper, replace
from jaxreg.design.products import weighted_mean, weighted_variance
from jaxreg.kernels import Kernel, default_kernel
from jaxreg.runtime import keys, program, shapes
from jaxreg.runtime.linalg import safe_sqrt
from jaxreg.runtime.tracing import is_traced
from jaxreg.selection.folds import CV, EachRow, Folds, make_folds

Preprocess = Callable[[Array, Array], Callable[[Array], Array]]
"""`preprocess(X, weights)` learns from training rows, and returns the map to apply to any rows."""


@runtime_checkable
class _Fits(Protocol):
    """What model selection asks of a model. One that does not derive from `Model` will do."""

    many_targets: bool
    allow_missing: bool

    def fit(self, X: Input, y: Input, sample_weight: Input, key: PRNGKeyArray) -> Fitted: ...


@runtime_checkable
class _HasKernel(Protocol):
    kernel: Kernel | None


@runtime_checkable
class _HasNoise(Protocol):
    noise: Hyper


class Standardizer(eqx.Module):
    """The map from X to (X - mean) / scale.

    Attributes:
        mean: Each feature's weighted mean.
        scale: Its weighted standard deviation, or 1 if it is constant.
    """

    mean: Float[Array, " d"]
    scale: Float[Array, " d"]

    def __call__(self, X: Array) -> Array:
        return (X - self.mean[None]) / self.scale[None]


@program
def standardize(X: Float[Array, "n d"], weights: Float[Array, " n"]) -> Standardizer:
    """Preprocessing that gives each feature mean 0 and, unless it is constant, variance 1.

    Pass it as `preprocess=jaxreg.standardize`, and it is learned anew inside each fold.

    Args:
        X: The training rows.
        weights: Their weights.
    """
    scale = safe_sqrt(weighted_variance(X, weights))
    return Standardizer(weighted_mean(X, weights), jnp.where(scale > 0, scale, 1))


class PreprocessedFit(Fitted):
    """A fit behind its preprocessing, so that it takes rows as they were given.

    Attributes:
        transform: The map that `preprocess` learned from the training rows.
        fitted: The fit to the transformed rows.
        n_inputs: The number of features before the transform.
    """

    transform: Callable[[Array], Array]
    fitted: Any
    n_inputs: int = eqx.field(static=True)

    allow_missing: ClassVar[bool] = True  # the inner fit decides

    def _predict(self, X: Array) -> Array:
        return self.fitted.predict(self.transform(X))

    def predict(self, X: Input, **options: object) -> Array:
        """Predict a batch of rows.

        Args:
            X: The rows, before preprocessing.
            **options: Passed to the inner fit's `predict`, such as a GLM's `offset`.
        """
        return self.fitted.predict(self._rows(X), **options)

    @property
    def has_std(self) -> bool:
        """Whether the inner fit predicts standard deviations."""
        return has_std(self.fitted)

    def predict_std(self, X: Input, **options: object) -> Array:
        """The inner fit's standard deviations, if it `has_std`.

        Args:
            X: The rows, before preprocessing.
            **options: Passed to the inner fit's `predict_std`.
        """
        return self.fitted.predict_std(self._rows(X), **options)

    def _rows(self, X: Input) -> Array:
        return self.transform(checks.as_rows(matched(X, self.column_names), self.n_inputs))

    @property
    def n_features(self) -> int:
        return self.n_inputs

    @property
    def size(self) -> Array:
        return self.fitted.size


class Side(eqx.Module):
    """The training or the test rows of one fold, with what else `fit` takes for each row."""

    data: Data
    per_row: dict[str, Array]


@program
def _sides(whole: Side, folds: Folds, k: Array) -> tuple[Side, Side]:
    def take(rows: Array, real: Array) -> Side:
        side = jax.tree.map(lambda array: array[rows], whole)
        return eqx.tree_at(lambda s: s.data.w, side, side.data.w * real)

    return take(folds.train[k], folds.train_real[k]), take(folds.test[k], folds.test_real[k])


class Study(eqx.Module):
    """Checked rows with their folds, their preprocessing and the key for every fit."""

    whole: Side
    folds: Folds
    preprocess: Preprocess | None
    key: PRNGKeyArray

    @classmethod
    def of(
        cls,
        model: object,
        X: Input,
        y: Input,
        sample_weight: Input,
        *,
        cv: CV,
        preprocess: Preprocess | None,
        offset: Input,
        key: PRNGKeyArray | None,
    ) -> "Study":
        """Check everything that would otherwise fail once for each fold."""
        if isinstance(model, type) or not isinstance(model, _Fits):
            raise ValueError(f"model must be an unfitted model, such as Ridge(); got {model!r}.")
        data = checks.as_data(X, y, sample_weight, many_targets=model.many_targets)
        checks.explain(data, allow_missing=model.allow_missing or preprocess is not None)
        n = len(data.y)
        per_row = {}
        if offset is not None:
            per_row["offset"] = checks.as_float(offset, "offset", data.y.dtype)
            if per_row["offset"].shape != (n,):
                raise ValueError(f"offset must have shape ({n},); got {per_row['offset'].shape}.")
            checks.refuse_non_finite(per_row["offset"], "offset")
        key = keys.default() if key is None else key
        if isinstance(cv, str) and cv == "loo":
            if n < 2 or (not is_traced(data.w) and np.count_nonzero(np.asarray(data.w)) < 2):
                raise ValueError("Leave-one-out needs two rows or more of positive weight.")
            return cls(Side(data, per_row), EachRow.of(n), preprocess, key)
        if isinstance(model, _HasNoise) and np.ndim(model.noise):
            raise ValueError("Folds cannot split a noise for each row. Give sample_weight instead.")
        folds = make_folds(cv, n)
        if not is_traced(data.w):
            w = np.asarray(data.w)
            for name, rows in (("training", folds.train), ("test", folds.test)):
                if not (present := (w[rows] > 0).any(axis=1)).all():
                    raise ValueError(f"Every {name} row of fold {present.argmin()} has weight 0.")
        return cls(Side(data, per_row), folds, preprocess, key)

    @classmethod
    def scored_on(
        cls,
        validation: tuple[Input, ...] | None,
        model: Model,
        X: Input,
        y: Input,
        sample_weight: Input,
        *,
        cv: CV,
        **options: Any,
    ) -> tuple["Study", "Study"]:
        """The study of the training rows, and the one that scores on `validation` if it is given.

        That has one fold, which trains on all of the first study's rows.
        """
        if validation is None:
            study = cls.of(model, X, y, sample_weight, cv=cv, **options)
            return study, study
        if not (isinstance(validation, tuple | list) and len(validation) in (2, 3)):
            raise ValueError("validation must be (X, y) or (X, y, weights).")
        if options["offset"] is not None:
            raise ValueError("With an offset, give the validation rows as cv=[(train, test)].")
        study = cls.of(model, X, y, sample_weight, cv="loo", **options)  # its folds are not used
        train = study.whole.data
        rows, targets, weights = (*validation, None)[:3]
        rows = matched(rows, names_of(X), "The validation X")
        test = checks.as_data(rows, targets, weights, many_targets=model.many_targets)
        if (train.X.shape[1:], train.y.shape[1:]) != (test.X.shape[1:], test.y.shape[1:]):
            raise ValueError(
                "The validation rows must have the same features and targets as X and y."
            )
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b.astype(a.dtype)]), train, test)
        split = np.arange(len(train.y)), np.arange(len(train.y), len(both.y))
        return study, cls.of(model, both.X, both.y, both.w, cv=[split], **options)

    @property
    def leaves_one_out(self) -> bool:
        """Whether each row is held out of one fit to all rows, in place of folds."""
        return isinstance(self.folds, EachRow)

    def padded(self) -> "Study":
        """The study for its folds alone, with rows that none of them reads, up to a rung."""
        X = self.whole.data.X
        length = shapes.FEW_PASSES.length_for(X, X.shape[1])
        traced = any(map(is_traced, jax.tree.leaves(self.whole)))
        if length is None or traced or self.leaves_one_out:
            return self
        whole = jax.tree.map(lambda array: shapes.padded(array, length), self.whole)
        return dataclasses.replace(self, whole=whole)

    def fold(self, k: Array) -> tuple[Side, Side]:
        """Fold k's training and test rows, preprocessed as its training rows alone dictate."""
        train, test = _sides(self.whole, self.folds, k)
        if self.preprocess is None:
            return train, test
        transform = self.preprocess(train.data.X, train.data.w)
        train, test = (
            eqx.tree_at(lambda s: s.data.X, s, transform(s.data.X)) for s in (train, test)
        )
        return train, test

    def fit(self, model: Model, side: Side) -> Fitted:
        """Fit the rows of one side."""
        return model.fit(side.data.X, side.data.y, side.data.w, self.key, **side.per_row)

    def prepared(self) -> tuple[Callable[[Array], Array] | None, Side]:
        """The transform that all rows give, or None, and those rows after it."""
        if self.preprocess is None:
            return None, self.whole
        transform = self.preprocess(self.whole.data.X, self.whole.data.w)
        return transform, eqx.tree_at(lambda s: s.data.X, self.whole, transform(self.whole.data.X))

    def refit(self, model: Model) -> Fitted:
        """Fit on all rows. The result takes rows as they were before preprocessing."""
        transform, side = self.prepared()
        fitted = self.fit(model, side)
        if transform is None:
            return fitted
        return PreprocessedFit(transform, fitted, self.whole.data.X.shape[1], info=fitted.info)

    def with_kernel(self, model: Model) -> Model:
        """`model` with its default kernel spelt out, so that the kernel's settings have names."""
        if not isinstance(model, _HasKernel) or model.kernel is not None:
            return model
        data = self.prepared()[1].data
        return replace(model, {"kernel": default_kernel(data.X, data.w)})
