"""The fit to all rows, its rule, and the refits of the rows that the rule leaves in doubt."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Data
from jaxreg.core.errors import FitError, is_quiet, quietly
from jaxreg.core.info import FitInfo, Status
from jaxreg.models.basis import BasisFit, BasisRegression
from jaxreg.models.glm_fit import GLMFit
from jaxreg.runtime import is_eager, program, shapes
from jaxreg.runtime.linalg import per_row
from jaxreg.selection import metrics
from jaxreg.selection.held_out import by_derivatives
from jaxreg.selection.held_out.rules import rule_for
from jaxreg.selection.study import Side, Study
from jaxreg.solvers.held_out.problem import HeldOut

_MOST_REFITS = 100
_DOMINANT_SHARE = 0.1
"""Of the held-out squared error. An error of 5% in such a row's residual moves the RMSE by 0.5%."""


class Found(NamedTuple):
    """The held-out predictions of some rows, and the fit to all of them."""

    rows: Side
    fitted: Fitted
    held_out: HeldOut
    prediction: Float[Array, "n *targets"]
    info: FitInfo

    def score(self, metric: metrics.Metric) -> Float[Array, ""]:
        """A metric of the held-out predictions."""
        # Most metrics need only the predictions, and then compile once for every kind of model.
        needs_family = metric in ("deviance", "log_density")
        fitted = self.fitted if needs_family and isinstance(self.fitted, GLMFit) else None
        if metric == "log_density" and fitted is None and self.held_out.std is None:
            raise ValueError(
                'With cv="loo", log_density needs a GLM or a GaussianProcess. Use folds, such as '
                "cv=5, or another metric."
            )
        return _score(metric, fitted, self.rows.data, self.held_out, self.prediction)


@program
def _score(
    metric: metrics.Metric, fitted: GLMFit | None, data: Data, held_out: HeldOut, prediction: Array
) -> Array:
    X, y, w = data.X, data.y, data.w
    if metric == "log_density" and held_out.std is not None:
        std = jnp.broadcast_to(per_row(jnp.where(w > 0, held_out.std, 1), y), y.shape)
        return metrics.log_density(y, prediction, std, w)
    if fitted is None:
        return metrics.score(metric, None, X=X, y=y, prediction=prediction, w=w)
    # This offset takes each row from the full fit to its held-out predictor.
    offset = held_out.predictor - fitted.linear_predictor(X, 0.0)
    return metrics.score(metric, fitted, X=X, y=y, prediction=prediction, w=w, offset=offset)


def _predictor(fitted: Fitted, rows: Side) -> Array:
    """The predictions at these rows, before any link."""
    if isinstance(fitted, GLMFit):
        return fitted.linear_predictor(rows.data.X, **rows.per_row)
    return fitted.predict(rows.data.X, **rows.per_row)


def _padded(model: Model, rows: Side) -> Side:
    """The rows up to a rung of the model's ladder, so that a new length seldom compiles."""
    X, w = rows.data.X, rows.data.w
    n, d = X.shape
    ladder = model._ladder_for(X)
    length = ladder and ladder.length_for(X, d)
    if not length or n < d:
        return rows
    rows = jax.tree.map(lambda array: shapes.padded(array, length), rows)
    return eqx.tree_at(lambda rows: rows.data.w, rows, shapes.padded(w, length, 0))


def _stepped(study: Study, model: Model, fitted: Fitted, rows: Side) -> HeldOut:
    rule = rule_for(model)
    if rule is None:
        return by_derivatives.held_out(study, model, rows)
    w = rows.data.w
    result = rule(model, fitted, _padded(model, rows))
    if is_eager():
        result = jax.tree.map(lambda array: shapes.trimmed(array, len(w)), result)
    if is_eager() and np.asarray(w).all():
        return result
    return _with_absent_rows(result, w, _predictor(fitted, rows))


@program
def _with_absent_rows(result: HeldOut, w: Array, of_full_fit: Array) -> HeldOut:
    """A row of weight 0 is held out already."""
    predictor = jnp.where(per_row(w > 0, of_full_fit), result.predictor, of_full_fit)
    return result._replace(predictor=predictor, doubtful=result.doubtful & (w > 0))


def _dominant(result: HeldOut, prediction: Array, data: Data) -> list[int]:
    """The one row, if any, whose step changed the active set and makes much of all the error."""
    if result.off_active_set is None:
        return []
    squares = np.nan_to_num(np.asarray(data.w) * (np.asarray(data.y) - np.asarray(prediction)) ** 2)
    inexact = squares * np.asarray(result.off_active_set)
    return [int(inexact.argmax())] if inexact.max() > _DOMINANT_SHARE * squares.sum() else []


def _in_doubt(prediction: Array) -> list[int]:
    values = np.asarray(prediction).reshape(len(prediction), -1)
    return np.flatnonzero(~np.isfinite(values).all(axis=1)).tolist()


def _refitted(study: Study, model: Model, rows: Side, result: HeldOut, which: list[int]) -> HeldOut:
    """The result with a true refit for each of those rows. Not under a trace."""
    predictor, doubtful = np.array(result.predictor), np.array(result.doubtful)
    on_host = jax.device_get(rows)
    for i in which:
        w = on_host.data.w * (np.arange(len(doubtful)) != i)
        with quietly():
            fitted = study.fit(model, eqx.tree_at(lambda s: s.data.w, rows, w))
            row = jax.tree.map(lambda array, i=i: array[i : i + 1], on_host)
            if np.asarray(fitted.info.status) < Status.RUNNING:
                predictor[i], doubtful[i] = np.asarray(_predictor(fitted, row))[0], False
    return result._replace(predictor=jax.device_put(predictor), doubtful=jax.device_put(doubtful))


@program
def _concluded(result: HeldOut, glm: GLMFit | None, info: FitInfo) -> tuple[Array, FitInfo]:
    """The predictions, which are NaN where they are in doubt, and the status."""
    prediction = result.predictor if glm is None else glm.link.mean(result.predictor)
    finite = jnp.isfinite(prediction).reshape(len(prediction), -1).all(axis=1)
    # A product, unlike `where`, makes the gradient NaN too.
    poison = jnp.where(result.doubtful | info.failed, jnp.nan, 1.0)
    info = info.mark(Status.LEVERAGE, ~info.failed & jnp.any(result.doubtful | ~finite))
    return prediction * per_row(poison, prediction), info


def _refuse(model: Model, prediction: Array) -> None:
    lost = _in_doubt(prediction)
    detail = f"The fit without row {lost[0]} does not converge, or has no finite prediction there."
    if len(lost) > _MOST_REFITS:
        detail = f"{len(lost):,} rows would need a refit each, and the limit is {_MOST_REFITS}."
    advice = Status.LEVERAGE.advice_in(prediction.dtype)
    raise FitError(f"Leave-one-out of {type(model).__name__}: {detail} {advice}")


def each_row(study: Study, model: Model) -> Found:
    """Fit all rows once, and find each row's held-out prediction."""
    _, given = study.prepared()
    whole = study.fit(model, given)
    fitted, rows = whole, given
    if type(model) is BasisRegression and isinstance(whole, BasisFit):
        model, fitted = model.model, whole.linear
        rows = eqx.tree_at(lambda rows: rows.data.X, given, whole.transform(given.data.X))
    result = _stepped(study, model, fitted, rows)
    glm = fitted if isinstance(fitted, GLMFit) else None
    prediction, info = _concluded(result, glm, whole.info)
    if is_eager() and np.asarray(whole.info.status) < Status.BAD_INPUT:
        which = _in_doubt(prediction) or _dominant(result, prediction, rows.data)
        if 0 < len(which) <= _MOST_REFITS:
            result = _refitted(study, model, rows, result, which)
            prediction, info = _concluded(result, glm, whole.info)
        if not is_quiet() and np.asarray(info.status) == Status.LEVERAGE:
            _refuse(model, prediction)
    return Found(given, whole, result, prediction, info)
