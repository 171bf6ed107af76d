"""Each training row's effect on a validation loss."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import Input
from jaxreg.core.errors import FitError
from jaxreg.core.hyper import validate
from jaxreg.core.info import FitInfo
from jaxreg.design.placement import where_the_data_lie
from jaxreg.runtime import program
from jaxreg.runtime.tracing import is_traced
from jaxreg.selection import held_out
from jaxreg.selection.folds import CV
from jaxreg.selection.metrics import Metric, name_of, sign_of
from jaxreg.selection.study import Preprocess, Study
from jaxreg.selection.validation import FoldResults, Trial, fit_and_score, report_folds, run_folds


def _fold_with_test_weights_held(trial: Trial, k: Array) -> FoldResults:
    train, test = trial[0].fold(k)
    return fit_and_score(
        trial, train, eqx.tree_at(lambda s: s.data.w, test, replace_fn=lax.stop_gradient)
    )


@program
def _effects(study: Study, model: Model, metric: Metric, n: int) -> tuple[Array, FitInfo]:
    """Those of the first n rows, and how the folds' fits ended."""

    def loss(w: Array) -> tuple[Array, FitInfo]:
        weighted = eqx.tree_at(lambda s: s.whole.data.w, study, w)
        results = run_folds(weighted, model, (metric,), task=_fold_with_test_weights_held)
        return sign_of(metric) * jnp.mean(results.scores[0]), results.info

    w = study.whole.data.w
    slopes, info = jax.grad(loss, has_aux=True)(w)
    return jnp.where(w > 0, w * slopes, 0)[:n], info


@where_the_data_lie
def influence(
    model: Model,
    X: Input,
    y: Input,
    sample_weight: Input = None,
    *,
    validation: tuple[Input, ...] | None = None,
    cv: CV = 5,
    metric: Metric = "mse",
    preprocess: Preprocess | None = None,
    offset: Input = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, " n"]:
    """Each training row's effect on a validation loss: its weight times the loss's slope in it.

    A row of positive effect does harm: without it, the loss would be lower by about that much. All
    effects come from one fit and one implicit derivative, or with folds, from one of each a fold.

    Args:
        model: An unfitted model that has derivatives in its weights.
        X: The features, with a row for each sample.
        y: The targets.
        sample_weight: The weight of each row. A row of weight 0 has no effect.
        validation: (X, y) or (X, y, weights), on which the loss is measured.
        cv: Without `validation`, the folds, as for `cross_validate`. The loss is then their mean,
            and a row acts on it through the folds that train on it.
        metric: A metric of `cross_validate`. It is negated if higher is better.
        preprocess: Such as `jaxreg.standardize`. It is learned from the training rows.
        offset: A GLM's offset for each row.
        key: Seeds a model that draws random numbers.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X, X_new = np.random.default_rng(0).normal(size=(2, 40, 5))
        >>> y, y_new = X[:, 0] + X[:, 1], X_new[:, 0] + X_new[:, 1]
        >>> y[7] += 10
        >>> int(jaxreg.influence(jaxreg.Ridge(), X, y, validation=(X_new, y_new)).argmax())
        7
    """
    name_of(metric)
    study, scoring = Study.scored_on(
        validation, model, X, y, sample_weight, cv=cv, preprocess=preprocess, offset=offset, key=key
    )
    if scoring.leaves_one_out:
        raise ValueError('influence needs folds or validation rows, and does not take cv="loo".')
    held_out.require_derivatives(model, "influence")
    validate(model)
    effects, info = _effects(scoring, model, metric, len(study.whole.data.y))
    if is_traced(effects):
        return effects
    if np.any(failed := np.asarray(info.failed)):
        # Outside a trace, the fit itself can name the cause.
        scoring.fit(model, scoring.fold(jnp.int32(failed.argmax()))[0])
    report_folds(info, type(model).__name__)
    if not np.isfinite(np.asarray(effects)).all():
        raise FitError(
            f"The loss of {type(model).__name__} has no finite derivative in the weights. Check "
            "that the metric is finite on the validation rows, regularise more, or use float64."
        )
    return effects
