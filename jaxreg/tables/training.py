"""From a table and a model's name to a tuned fit."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, PRNGKeyArray

from jaxreg.core.base import Fitted, Model
from jaxreg.core.errors import quietly
from jaxreg.core.hyper import hyperparameters, replace
from jaxreg.design import weighted_mean
from jaxreg.io.encoder import Encoder, Style
from jaxreg.io.layout import Layout
from jaxreg.losses import Expectile, Loss, Quantile
from jaxreg.registry import recipe_named
from jaxreg.registry.recipes import Grid, Rows
from jaxreg.runtime import keys
from jaxreg.selection.batching import Progress
from jaxreg.selection.folds import KFold
from jaxreg.selection.metrics import Metric
from jaxreg.selection.search import Search, grid_search
from jaxreg.tables.table_model import TableModel, check_levels

Settings = dict[str, object]
"""Values of a model's fields, by a name such as "C" or "kernel.lengthscale"."""
Error = Literal["rmse", "mae"]
"""The errors by which a model can be tuned and ranked."""


def check_error(metric: str) -> None:
    if metric not in ("rmse", "mae"):
        raise ValueError(f'metric must be "rmse" or "mae"; got {metric!r}.')


class Encoded(NamedTuple):
    """Training rows as arrays, and the encoder that was learned from them."""

    encoder: Encoder
    X: np.ndarray
    y: np.ndarray


def encoded(table: pd.DataFrame, layout: Layout, style: Style) -> Encoded:
    """Learn an encoding from `table` and apply it. Only the "one-hot" style standardises."""
    scaled = style == "one-hot"
    encoder = Encoder.fit(table, layout, style=style, standardize=scaled, standardize_target=scaled)
    return Encoded(encoder, *encoder.encode(table))


@dataclasses.dataclass
class Trainer:
    """Encodes a table, tunes a registered model by its recipe, and fits it.

    Args:
        name: The model's registered name, such as "svr".
        layout: The table's target and inputs.
        seed: Seeds the samples, the inner folds and the model.
        given: Settings to fix. The recipe tunes the rest.
        most_rows: On a longer table, it trains on a sample of this size.
        progress: Called with the number of tuning fits that are done, and their total.
        metric: The held-out error that tuning minimises: "rmse" or "mae". A model of a quantile or
            an expectile is tuned on its own loss, since neither error is least at its answer.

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
    notes: list[str] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        check_error(self.metric)

    def train(
        self, table: pd.DataFrame, around_fit: contextlib.AbstractContextManager | None = None
    ) -> TableModel:
        """Learn the encoding, the settings and the fit, with 64-bit types enabled.

        Args:
            table: The training rows.
            around_fit: A context for the one fit that follows tuning, such as `jaxreg.monitor`.
        """
        training = encoded(table, self.layout, recipe_named(self.name).style)
        with jax.enable_x64(True):
            fitted, settings = self._fit(training, around_fit)
        return TableModel(training.encoder, fitted, self.name, settings)

    def _fit(
        self, training: Encoded, around_fit: contextlib.AbstractContextManager | None = None
    ) -> tuple[Fitted, Settings]:
        """The fit to rows that are encoded already, and its settings, given or tuned."""
        nominal = tuple(np.flatnonzero(training.encoder.nominal).tolist())
        rows = Rows(training.X, training.y, nominal)
        if self.most_rows and len(rows.y) > self.most_rows:
            self._note(f"trained on {self.most_rows:,} rows")
            rows = self._sample(rows, self.most_rows)
        model = replace(recipe_named(self.name).model(rows), self.given)
        check_levels(model, training.encoder)
        key = keys.seeded(self.seed)
        model, chosen = self._tuned(model, rows, key)
        with around_fit or contextlib.nullcontext():
            return model.fit(rows.X, rows.y, key=key), {**self.given, **chosen}

    def _tuned(self, model: Model, rows: Rows, key: PRNGKeyArray) -> tuple[Model, Settings]:
        """The model to fit to all rows, and the settings that a search chose for it."""
        recipe = recipe_named(self.name)
        grid = _left_open(recipe.grid(rows), model, self.given)
        if len(rows.y) > recipe.tuning_rows:
            rows = self._sample(rows, recipe.tuning_rows)
            pretuned = recipe.pretune(model, rows, key)
            if grid or pretuned is not model:
                self._note(f"tuned on {recipe.tuning_rows:,} rows")
            model = pretuned
        if not grid:
            return model, {}
        search = self._search(model, grid, rows, key)
        return search.model, search.settings

    def _search(self, model: Model, grid: Grid, rows: Rows, key: PRNGKeyArray) -> Search:
        n = len(rows.y)
        if n < 3:
            raise ValueError(f"Tuning {self.name} needs 3 rows or more; got {n}.")
        folds = KFold(min(n, 5) if n < 200 else 3, seed=self.seed)
        with quietly():  # a candidate that does not converge just loses
            return grid_search(
                model,
                grid,
                rows.X,
                rows.y,
                cv=folds,
                metric=_own_metric(model) or self.metric,
                key=key,
                refit=False,
                progress=self.progress,
            )

    def _sample(self, rows: Rows, count: int) -> Rows:
        kept = np.sort(np.random.default_rng(self.seed).permutation(len(rows.y))[:count])
        return rows._replace(X=rows.X[kept], y=rows.y[kept])

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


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
