"""From a table and a model's name to a tuned fit."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, PRNGKeyArray

from jaxreg.core.base import Fitted, Model
from jaxreg.core.errors import quietly
from jaxreg.core.hyper import hyperparameters, replace
from jaxreg.core.info import Status
from jaxreg.design import weighted_mean
from jaxreg.io.encoder import Encoder, Style
from jaxreg.io.formula import FormulaEncoder, FormulaLayout
from jaxreg.io.layout import Layout, target_values
from jaxreg.losses import Expectile, Loss, Quantile
from jaxreg.models.glm import GLM
from jaxreg.models.linear import LinearRegression
from jaxreg.registry import recipe_named
from jaxreg.registry.recipes import Grid, Rows
from jaxreg.runtime import keys
from jaxreg.selection.batching import Progress
from jaxreg.selection.folds import make_folds
from jaxreg.selection.metrics import Metric
from jaxreg.selection.search import Search, grid_search
from jaxreg.solvers.driver import monitor
from jaxreg.tables.assessment import Assessment, assess_by_refitting
from jaxreg.tables.held_out import Encoded, Error, check_error
from jaxreg.tables.moments import Moments
from jaxreg.tables.roles import Roles, tuning_splitter, weights_of
from jaxreg.tables.table_model import TableModel, check_levels
from jaxreg.tables.targets import TargetScale

Settings = dict[str, object]
"""Values of a model's fields, by a name such as "C" or "kernel.lengthscale"."""


def encoded(
    table: pd.DataFrame, layout: Layout, style: Style, roles: Roles, scale: TargetScale
) -> Encoded:
    """Learn an encoding from rows that have a target, and apply it.

    Only the "one-hot" style standardises.
    """
    seen = table
    if scale.kind != "plain":
        seen = table.copy(deep=False)
        seen[layout.target] = scale.forward(target_values(table[layout.target]))
    scaled = style == "one-hot"
    kind = FormulaEncoder if isinstance(layout, FormulaLayout) else Encoder
    encoder = kind.fit(seen, layout, style=style, standardize=scaled, standardize_target=scaled)
    return Encoded(encoder, *encoder.encode(seen), table, roles)


class Tuned(NamedTuple):
    """A model that is ready to fit, and its settings, given or chosen."""

    model: Model
    settings: Settings


@dataclasses.dataclass
class Trainer:
    """Encodes a table, tunes a registered model by its recipe, and fits it.

    Args:
        name: The model's registered name, such as "svr".
        layout: The table's target and inputs, or a `FormulaLayout`.
        seed: Seeds the samples, the inner folds and the model.
        given: Settings to fix. The recipe tunes the rest.
        most_rows: On a longer table, it trains on a sample of this size.
        progress: Called with the number of tuning fits that are done, and their total.
        metric: The held-out error that tuning minimises: "rmse" or "mae". A model of a quantile or
            an expectile is tuned on its own loss, since neither error is least at its answer.
        scale: The scale on which the model sees the target.

    Attributes:
        notes: What a user should know of the training so far, such as that it used a sample.
    """

    name: str
    layout: Layout
    seed: int = 0
    given: Mapping[str, object] = dataclasses.field(default_factory=dict)
    most_rows: int | None = None
    progress: Progress | None = None
    metric: Error = "rmse"
    scale: TargetScale = dataclasses.field(default_factory=TargetScale)
    notes: list[str] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        check_error(self.metric)

    def train(
        self,
        table: pd.DataFrame,
        around_fit: contextlib.AbstractContextManager | None = None,
        *,
        roles: Roles | None = None,
        folds: int = 5,
        time_limit: float | None = None,
    ) -> TableModel:
        """Learn the encoding, the settings, the fit and its intervals, with 64-bit types enabled.

        Args:
            table: The training rows.
            around_fit: A context for the one fit that follows tuning, such as `jaxreg.monitor`.
            roles: The weights, groups or times of the rows that have a target.
            folds: The tuned model is fitted again without each of so many folds, for its intervals
                and importances. With 0 it has neither.
            time_limit: So many seconds after tuning, a running solver stops.
        """
        rows = self.layout.labelled(table)
        style = recipe_named(self.name).style
        training = self._capped(encoded(rows, self.layout, style, roles or Roles(), self.scale))
        if folds and not training.roles.shuffles:
            # Too few groups or times are refused before the work starts.
            make_folds(training.roles.splitter(folds, self.seed), len(training.y))
        with jax.enable_x64(True):
            tuned = self._tuned(training)
            with monitor(time_limit=time_limit):
                with around_fit or contextlib.nullcontext():
                    fitted = self._final_fit(tuned.model, training)
                assessment = self._assessed(tuned.model, fitted, training, folds)
        for note in assessment.notes:
            self._note(note)
        return TableModel(
            training.encoder,
            fitted,
            self.name,
            tuned.settings,
            scale=self.scale,
            calibration=assessment.calibration,
            explanation=assessment.explanation,
            moments=Moments.of(training),
            notes=tuple(self.notes),
        )

    def _assessed(self, model: Model, fitted: Fitted, training: Encoded, folds: int) -> Assessment:
        if folds and fitted.info.status == Status.TIME_LIMIT:
            return Assessment(notes=("no intervals or importances: the fit is unfinished",))
        weights = weights_of(training.roles, len(training.y))

        def fit(kept: np.ndarray) -> Fitted:
            # Rows of weight 0 keep the shapes, and so the programs, of the fit to all rows.
            return self._fit(model, training._replace(roles=Roles(weights * kept)))

        return assess_by_refitting(
            fit, training, self.scale, folds=folds, metric=self.metric, seed=self.seed
        )

    def _capped(self, training: Encoded) -> Encoded:
        """The rows to train on: all, or a sample of `most_rows`."""
        if not self.most_rows or len(training.y) <= self.most_rows:
            return training
        self._note(f"trained on {self.most_rows:,} rows")
        return self._sample(training, self.most_rows)

    def _fit(self, model: Model, training: Encoded) -> Fitted:
        key = keys.seeded(self.seed)
        return model.fit(training.X, training.y, training.roles.weights, key=key)

    def _final_fit(self, model: Model, training: Encoded) -> Fitted:
        """Rows that are held out together are not independent, so errors are clustered by them."""
        weights, groups = training.roles.weights, training.roles.groups
        if groups is not None and isinstance(model, LinearRegression | GLM) and not model.cov_type:
            return model.fit(training.X, training.y, weights, clusters=groups)
        return self._fit(model, training)

    def _tuned(self, training: Encoded) -> Tuned:
        """The recipe's model for these rows, with the settings that a search chose for it."""
        recipe, rows = recipe_named(self.name), _rows(training)
        model = replace(self._as_the_formula_says(recipe.model(rows)), self.given)
        check_levels(model, training.encoder)
        key = keys.seeded(self.seed)
        grid = _left_open(recipe.grid(rows), model, self.given)
        if len(rows.y) > recipe.tuning_rows:
            training = self._sample(training, recipe.tuning_rows)
            pretuned = recipe.pretune(model, _rows(training), key)
            if grid or pretuned is not model:
                self._note(f"tuned on {recipe.tuning_rows:,} rows")
            model = pretuned
        if not grid:
            return Tuned(model, dict(self.given))
        search = self._search(model, grid, training, key)
        return Tuned(search.model, {**self.given, **search.settings})

    def _as_the_formula_says(self, model: Model) -> Model:
        if not isinstance(self.layout, FormulaLayout) or self.layout.intercept:
            return model
        if any(field.name == "fit_intercept" for field in dataclasses.fields(model)):
            return replace(model, {"fit_intercept": False})
        self._note("keeps any constant term of its own, although the formula has no intercept")
        return model

    def _search(self, model: Model, grid: Grid, training: Encoded, key: PRNGKeyArray) -> Search:
        n = len(training.y)
        if n < 3:
            raise ValueError(f"Tuning {self.name} needs 3 rows or more; got {n}.")
        with quietly():  # a candidate that does not converge just loses
            return grid_search(
                model,
                grid,
                training.X,
                training.y,
                training.roles.weights,
                cv=tuning_splitter(training.roles, min(n, 5) if n < 200 else 3, self.seed),
                metric=_own_metric(model) or self.metric,
                key=key,
                refit=False,
                progress=self.progress,
            )

    def _sample(self, training: Encoded, count: int) -> Encoded:
        order = np.random.default_rng(self.seed).permutation(len(training.y))
        return training.take(np.sort(order[:count]))

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _rows(training: Encoded) -> Rows:
    return Rows(training.X, training.y, tuple(np.flatnonzero(training.encoder.nominal).tolist()))


@runtime_checkable
class _HasLoss(Protocol):
    loss: object


class _MeanLoss(eqx.Module):
    """A loss as a metric. Its level is a leaf, so that a new one compiles nothing."""

    loss: Loss

    def __call__(self, y: Array, prediction: Array, w: Array) -> Array:
        return weighted_mean(self.loss(y - prediction), w)


def _own_metric(model: Model) -> Metric | None:
    if isinstance(model, _HasLoss) and isinstance(model.loss, Quantile | Expectile):
        return _MeanLoss(model.loss)
    return None


def _left_open(grid: Grid, model: Model, given: Mapping[str, object]) -> Grid:
    """A recipe's grid, less what the user has set and what the model then no longer has."""
    fixed = set(given)
    if any(name.startswith(("link", "family")) for name in given):
        fixed.add("family")  # a GLM's link, and a family's parameter, suit only some families
    known = hyperparameters(model)
    return {
        name: values
        for name, values in grid.items()
        if name not in fixed and ("." not in name or name in known)
    }
