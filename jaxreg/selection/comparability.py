"""Refusing a search whose score cannot tell its candidates apart."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import equinox as eqx
import numpy as np

from jaxreg.models.distributions import has_density
from jaxreg.models.families import Family, Gamma, Tweedie
from jaxreg.models.glm import GLM
from jaxreg.runtime.tracing import is_traced
from jaxreg.selection.metrics import Metric, has_log_density, name_of
from jaxreg.selection.pooling import held_out_targets, needs_spread
from jaxreg.selection.study import Study


def changes_the_scale(setting: str, metric: Metric) -> bool:
    """Whether a setting changes the metric itself, and not only the fit that it scores."""
    return metric == "deviance" and setting.partition(".")[0] == "family"


def refuse_settings(model: object, settings: Sequence[str], metric: Metric) -> None:
    """Refuse to tune a setting on a metric that it defines."""
    for setting in settings:
        if changes_the_scale(setting, metric) or (
            metric == "deviance" and _estimates_its_family(model)
        ):
            _refuse_deviance(setting, _families([model]))


def refuse_candidates(models: Sequence[object], settings: Sequence[str], metric: Metric) -> None:
    """`refuse_settings` for a grid, which may give a setting just one value."""
    for setting in settings:
        if changes_the_scale(setting, metric) and not eqx.tree_equal(*_families(models)):
            _refuse_deviance(setting, _families(models))


@runtime_checkable
class _HasFamily(Protocol):
    family: Family


def _families(models: Sequence[object]) -> list[Family]:
    return [model.family for model in models if isinstance(model, _HasFamily)]


def _refuse_deviance(setting: str, families: Sequence[Family]) -> None:
    instead = 'metric="mse" or "mae", which judge the predicted means alone'
    if all(map(has_log_density, families)) and len(set(map(_is_continuous, families))) == 1:
        instead = 'metric="log_density", the held-out log-likelihood'
    raise ValueError(
        f"The deviance cannot judge {setting}, which changes the deviance's own scale. "
        f"Use {instead}."
    )


def _is_continuous(family: Family) -> bool:
    return has_density(family) or isinstance(family, Gamma)


def refuse_likelihoods(models: Sequence[object], study: Study, metric: Metric) -> None:
    """Refuse GLMs whose held-out likelihoods do not exist, or are not of one kind."""
    if metric == "deviance" and len(models) > 1 and any(map(_estimates_its_family, models)):
        _refuse_deviance("a model with fit_overdispersion", _families(models))
    if metric != "log_density":
        return
    families = _families(models)
    for power in (family.power for family in families if type(family) is Tweedie):
        if not (is_traced(power) or 1 < power < 2):
            raise ValueError(f"log_density needs a Tweedie power between 1 and 2; got {power}.")
    y = study.whole.data.y
    has_zeros = not is_traced(y) and (np.asarray(y) == 0).any()
    if len({(_is_continuous(f), has_zeros and type(f) is Tweedie) for f in families}) > 1:
        raise ValueError(
            "log_density cannot compare a family that gives a target a probability with one that "
            'gives it a density. Use metric="mse" or "mae".'
        )
    if not any(map(has_density, families)) or study.leaves_one_out:
        return
    if not is_traced(real := study.folds.test_real) and np.asarray(real).sum(axis=1).min() < 2:
        raise ValueError(
            "log_density takes this family's dispersion from each fold's test rows, and a fold has "
            'only one. Use fewer folds, or cv="loo".'
        )


def _estimates_its_family(model: object) -> bool:
    return isinstance(model, GLM) and model.fit_overdispersion


def refuse_equal_targets(study: Study, metric: Metric) -> None:
    """Refuse a metric that is undefined even for all the held-out rows together."""
    if not needs_spread(metric):
        return
    data = study.whole.data
    held_out = np.concatenate(held_out_targets(data.y, data.w, study.folds))
    if not np.ptp(held_out, axis=0).any():
        raise ValueError(
            f"{name_of(metric)} is undefined, because all the held-out targets are equal. "
            'Use metric="rmse".'
        )
