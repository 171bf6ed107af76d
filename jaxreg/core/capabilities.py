"""What a fit or a splitter can do, as protocols for annotations and for `isinstance`.

A class needs no base to have a capability: it only defines the members. `isinstance` tests that
they exist, and not their signatures. Each is a method, a field or a cheap property, because the
test evaluates properties on Python 3.11. From 3.12 it ignores what only `__getattr__` supplies.
"""

from collections.abc import Iterable
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg.core.checks import Input

Split = tuple[np.ndarray, np.ndarray]
"""The numbers of a fold's training rows and of its test rows."""


@runtime_checkable
class PredictsStd(Protocol):
    """A fit of a class that predicts standard deviations. Test a given fit with `has_std`."""

    def predict_std(self, X: Input) -> Float[Array, "m *targets"]:
        """The standard deviation of a new target at each row of X."""


@runtime_checkable
class PredictsInterval(Protocol):
    """A fit of a class that predicts intervals. Test a given fit with `has_intervals`."""

    def predict_interval(self, X: Input, level: float = ...) -> tuple[Array, Array]:
        """The lower and upper ends of intervals that hold a share `level` of new targets."""


@runtime_checkable
class MayLackStd(Protocol):
    """A fit whose `predict_std` and `predict_interval` work only under some settings."""

    @property
    def has_std(self) -> bool:
        """Whether they work for this fit."""


@runtime_checkable
class _MayLackInterval(Protocol):
    @property
    def has_interval(self) -> bool: ...


@runtime_checkable
class HasEvidence(Protocol):
    """The fit of a Bayesian model, which `tune(metric="evidence")` can judge."""

    @property
    def log_evidence(self) -> Float[Array, ""]:
        """The log marginal likelihood of the training targets."""


@runtime_checkable
class HasEvidenceTrace(Protocol):
    """The fit of a solver that climbs the evidence."""

    @property
    def evidence_trace(self) -> Float[Array, " steps"]:
        """The objective after each of `info.n_iter` steps. Later entries are padding."""


@runtime_checkable
class HasDeviance(Protocol):
    """A fit with a loss of its own, which the metric "deviance" averages."""

    def unit_deviance(self, X: Input, y: Input) -> Float[Array, " m"]:
        """The deviance of each row."""


class Report(Protocol):
    """What `summary` returns. It prints as a table."""

    @property
    def notes(self) -> Iterable[str]:
        """What a reader of the table should know."""


@runtime_checkable
class HasSummary(Protocol):
    """A fit that tabulates its coefficients."""

    def summary(self, feature_names: Iterable[object] | None = None) -> Report:
        """The table, with a row for each of `feature_names`."""


class History(Protocol):
    """The course of training by epochs."""

    @property
    def training(self) -> Float[Array, " epochs"]:
        """The loss on the training rows."""

    @property
    def validation(self) -> Float[Array, " epochs"]:
        """The loss on the held-out rows."""

    @property
    def best_epoch(self) -> Int[Array, ""]:
        """The epoch whose parameters were kept."""


@runtime_checkable
class HasHistory(Protocol):
    """The fit of a model that may be trained by epochs."""

    @property
    def history(self) -> History | None:
        """None if this fit was not."""


@runtime_checkable
class Splitter(Protocol):
    """A way to split rows into folds, such as `KFold`."""

    def splits(self, n: int) -> Iterable[Split]:
        """The training and test rows of each fold, for a table of n rows."""


@runtime_checkable
class ScikitSplitter(Protocol):
    """A splitter with scikit-learn's interface."""

    def split(self, X: np.ndarray) -> Iterable[Split]:
        """The training and test rows of each fold of X."""

    def get_n_splits(self) -> int:
        """The number of folds. It tells a splitter from a string, which also has `split`."""


def has_std(fitted: object) -> TypeGuard[PredictsStd]:
    """Whether `fitted.predict_std` works.

    Args:
        fitted: A fit of any class.
    """
    return isinstance(fitted, PredictsStd) and not _lacks_std(fitted)


def has_intervals(fitted: object) -> TypeGuard[PredictsInterval]:
    """Whether `fitted.predict_interval` works.

    Args:
        fitted: A fit of any class.
    """
    if isinstance(fitted, _MayLackInterval) and not fitted.has_interval:
        return False
    return isinstance(fitted, PredictsInterval) and not _lacks_std(fitted)


def _lacks_std(fitted: object) -> bool:
    return isinstance(fitted, MayLackStd) and not fitted.has_std
