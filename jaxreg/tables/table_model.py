"""A fitted model that takes tables and answers in the target's units."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.core.base import Model
from jaxreg.core.capabilities import HasSummary, has_std
from jaxreg.io.columns import label
from jaxreg.io.encoder import Encoder
from jaxreg.io.formula import FormulaLayout
from jaxreg.io.layout import target_values
from jaxreg.io.nodes import is_key
from jaxreg.io.table import Source, read_table
from jaxreg.models.model_tree import ModelTree
from jaxreg.models.summary import Summary, check_level
from jaxreg.models.tree import RegressionTree
from jaxreg.models.tree_base import check_level_count
from jaxreg.tables.assessment import assess, assess_by_refitting
from jaxreg.tables.calibration import Calibration
from jaxreg.tables.explanation import Explanation
from jaxreg.tables.held_out import Encoded, Error, HeldOut, check_error
from jaxreg.tables.moments import Moments
from jaxreg.tables.roles import Roles
from jaxreg.tables.summaries import in_table_terms
from jaxreg.tables.targets import TargetScale

T = TypeVar("T")

_CELLS_A_PART = 2_000_000
_HELD_OUT_NOTES = ("no intervals", "no importances")


def _on_host(tree: T) -> T:
    """The tree with NumPy leaves, which keep float64 whatever JAX's setting and hold no device."""
    return jax.tree.map(
        lambda x: np.asarray(x) if isinstance(x, jax.Array) and not is_key(x) else x, tree
    )


def check_levels(model: object, encoder: Encoder) -> None:
    """Refuse a column with more levels than a tree takes, by its name and its count in the table.

    The tree itself would know only a number for it, and only the levels in a fold or a sample.
    """
    if not isinstance(model, RegressionTree | ModelTree) or encoder.style != "raw":
        return
    for j, column in enumerate(encoder.layout.columns):
        seen = np.count_nonzero(encoder.counts.get(column.name, ()))
        if j in model.nominal and seen > model.max_bins:
            check_level_count(type(model).__name__, column.name, len(column.levels), model.max_bins)


class TableModel(eqx.Module):
    """An encoder and the model that was fitted on its output.

    Calls run with 64-bit types enabled, so they are not for use under `jit`, `vmap` or `grad`: use
    `fitted` there.

    Args:
        encoder: Turns a table into X, and predictions back into the target's units.
        fitted: The fit to the encoder's X and y. Its arrays are moved to the host.
        name: What the model is called.
        settings: A record of the settings that were given or tuned.
        scale: What was done to the target before the encoder saw it, such as taking its logarithm.
        calibration: The held-out errors behind `predict_interval`, or None.
        explanation: The importances and partial dependences, or None.
        moments: The sizes of the encoded columns, by which `jaxreg show` ranks and rounds terms.
        notes: What a user should know of the training, such as that it used a sample.
    """

    encoder: Encoder
    fitted: Any = eqx.field(converter=_on_host)
    name: str = ""
    settings: dict[str, object] = eqx.field(default_factory=dict, converter=_on_host)
    scale: TargetScale = eqx.field(default_factory=TargetScale)
    calibration: Calibration | None = None
    explanation: Explanation | None = None
    moments: Moments | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def fit(
        cls,
        model: Model,
        table: Source,
        encoder: Encoder | None = None,
        *,
        name: str | None = None,
        settings: dict[str, object] | None = None,
        folds: int = 5,
    ) -> "TableModel":
        """Fit a model to the rows of a table that have a target.

        Args:
            model: An unfitted model.
            table: A data frame, or anything else that `read_table` takes.
            encoder: By default `Encoder.fit(table)`, which takes the last column as the target.
            name: By default, the name of the model's class.
            settings: A record of how the model was chosen. It does not change the fit.
            folds: The model is fitted again without each of so many folds, for its intervals and
                importances. With 0 it has neither.
        """
        if encoder is None:
            table = read_table(table)
            encoder = Encoder.fit(table)
        check_levels(model, encoder)
        rows = encoder.layout.labelled(table)
        X, y = encoder.encode(rows)
        training = Encoded(encoder, X, y, rows, Roles())

        def refit(kept: np.ndarray) -> object:
            if isinstance(model, Model):
                return model.fit(X, y, kept.astype(y.dtype))
            # Another library's model may take no weights, and may keep its fit in itself.
            return copy.deepcopy(model).fit(X[kept], y[kept])

        with jax.enable_x64(True):
            fitted = model.fit(X, y)
            found = assess_by_refitting(
                refit, training, TargetScale(), folds=folds, metric="rmse", seed=0
            )
        name = name or type(model).__name__
        moments = Moments.of(training)
        return cls(encoder, fitted, name, settings or {}, moments=moments, **found._asdict())

    def calibrated(self, table: Source, *, metric: Error = "rmse", seed: int = 0) -> "TableModel":
        """The same fit, with intervals and importances from rows that it was not trained on.

        Args:
            table: Those rows, with their targets.
            metric: The error that the importances measure: "rmse" or "mae".
            seed: Seeds the shuffles.
        """
        check_error(metric)
        layout = self.encoder.layout
        rows = layout.labelled(table)
        if rows.empty:
            raise ValueError(f"No row has a value of {layout.target!r} to calibrate on.")
        was_negative = self.calibration is not None and self.calibration.floor < 0
        never_negative = not was_negative and target_values(rows[layout.target]).min() >= 0
        held_out = HeldOut(self.encoder, self.fitted, rows, np.ones(len(rows)), len(rows))
        with jax.enable_x64(True):
            found = assess(
                [held_out], self.scale, never_negative=never_negative, metric=metric, seed=seed
            )
        if found.calibration is None:
            raise ValueError(f"These rows give {found.notes[0]}")
        notes = [note for note in self.notes if not note.startswith(_HELD_OUT_NOTES)]
        return dataclasses.replace(self, **found._replace(notes=(*notes, *found.notes))._asdict())

    @property
    def has_std(self) -> bool:
        """Whether the model gives a standard deviation. One of a log target does not."""
        return has_std(self.fitted) and self.scale.kind == "plain"

    @property
    def formula(self) -> str | None:
        """The formula that the model was given, if any."""
        layout = self.encoder.layout
        return layout.formula if isinstance(layout, FormulaLayout) else None

    def summary(self, **options: Any) -> Summary:
        """A linear model's table of coefficients, by the names of the table's columns or terms.

        Args:
            **options: Passed to the fit's `summary`, such as `level` and `robust`.
        """
        if not isinstance(self.fitted, HasSummary):
            raise ValueError(
                f"{self.name or 'This model'} has no table of coefficients. "
                "Its `importance` says which inputs matter."
            )
        with jax.enable_x64(True):
            table = self.fitted.summary(self.encoder.feature_names, **options)
        return in_table_terms(cast(Summary, table), self.encoder, self.scale)

    @property
    def importance(self) -> pd.DataFrame:
        """For each input, how much shuffling it raises the held-out error, and the spread of that.

        The columns are "importance" and "spread", and the most important input comes first.
        """
        return self._required(self.explanation, "importances").to_frame()

    def partial_dependence(self, column: str) -> pd.Series:
        """The mean prediction for the held-out rows, with a column set to each of some values.

        Args:
            column: One of the leading inputs, of which there are up to six.
        """
        dependences = self._required(self.explanation, "partial dependences").dependences
        leading = {dependence.column.name: dependence for dependence in dependences}
        if label(column) not in leading:
            raise ValueError(f"{column!r} is not among the leading inputs, {list(leading)}.")
        return leading[label(column)].to_series()

    def _required(self, part: T | None, what: str) -> T:
        if part is None:
            cause = "".join(f" ({note})" for note in self.notes if note.startswith(_HELD_OUT_NOTES))
            raise ValueError(
                f"This model has no calibration on held-out rows, and so no {what}{cause}. "
                "Fit it again, or use model.calibrated(rows) with rows that it has not seen."
            )
        return part

    def predict(self, table: Source) -> Float[np.ndarray, " n"]:
        """One prediction a row, in the target's units.

        Args:
            table: The rows. Columns are matched by name, and others are ignored.
        """
        return self._columns(self.encoder.transform(table))["prediction"]

    def predict_interval(
        self, table: Source, level: float = 0.95
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """The lower and upper ends of intervals that hold about `level` of new targets.

        That is on average, over rows like those that were held out. If the target was never
        negative, no bound is.

        Args:
            table: The rows.
            level: A share between 0 and 1, such as 0.9.
        """
        check_level(level)
        columns = self._columns(self.encoder.transform(table), level)
        return columns["lower"], columns["upper"]

    def predict_std(self, table: Source, **options: object) -> Float[np.ndarray, " n"]:
        """The standard deviation of each prediction, in the target's units.

        Args:
            table: The rows.
            **options: Passed to the fit's `predict_std`, such as `include_noise`.
        """
        if self.scale.kind != "plain":
            raise ValueError("A log target has no standard deviation. Use predict_interval.")
        if not self.has_std:
            raise ValueError(f"{type(self.fitted).__name__} gives no standard deviation.")
        return self._std(self.encoder.transform(table), **options)

    def predict_table(
        self, table: Source, level: float | None = None, **options: Any
    ) -> pd.DataFrame:
        """The columns "prediction", "lower" and "upper" if asked for, and any "std".

        Args:
            table: The rows.
            level: The level of the intervals, as for `predict_interval`, or None for none.
            **options: How to read a file, as for `read_table`.
        """
        return pd.concat(self.predict_parts(table, level, **options))

    def predict_parts(
        self, table: Source, level: float | None = None, **options: Any
    ) -> Iterator[pd.DataFrame]:
        """`predict_table`, a part of a long file at a time.

        Args:
            table: The rows.
            level: The level of the intervals, or None for none.
            **options: How to read a file, as for `read_table`.
        """
        done = 0
        for rows in self.encoder.layout.read_parts(table, _CELLS_A_PART, **options):
            X = self.encoder.transform(rows)
            # Parts of a few lengths share compiled code.
            X = np.pad(X, ((0, -len(X) % 4096 if done else 0), (0, 0)), "edge")
            columns = self._columns(X, level, done)
            if self.has_std:
                columns["std"] = self._std(X)
            yield pd.DataFrame(columns)[: len(rows)].set_axis(rows.index)
            done += len(rows)

    def _repr_html_(self) -> str:
        from jaxreg.tables.display import as_html  # which imports this module

        return as_html(self)

    def _columns(
        self, X: np.ndarray, level: float | None = None, before: int = 0
    ) -> dict[str, np.ndarray]:
        """The predictions and, given a level, their bounds, in the target's units."""
        with jax.enable_x64(True):
            found = {"prediction": self.encoder.decode_target(self.fitted.predict(X))}
        if level is not None:
            calibration = self._required(self.calibration, "intervals")
            found["lower"], found["upper"] = calibration.bounds(found["prediction"], level)
        return {name: _finite(self.scale.inverse(values), before) for name, values in found.items()}

    def _std(self, X: np.ndarray, **options: object) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(self.fitted.predict_std(X, **options)) * self.encoder.target_scale


def _finite(predictions: np.ndarray, before: int) -> np.ndarray:
    if (bad := np.flatnonzero(~np.isfinite(predictions))).size:
        raise ValueError(
            f"The prediction for row {before + bad[0] + 1} is {predictions[bad[0]]}. "
            "Check that row for values far outside the training data."
        )
    return predictions
