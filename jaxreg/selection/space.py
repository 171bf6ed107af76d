"""The space in which `tune` moves: which settings, in which coordinates, within which bounds."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.core.base import Model
from jaxreg.core.hyper import Hyper, cast, hyperparameters, replace
from jaxreg.core.limits import (
    GivenBounds,
    GivenNames,
    Interval,
    Limits,
    as_bounds,
    as_names,
    matching,
)
from jaxreg.design.products import weighted_variance
from jaxreg.models.nystrom import NystromRidge
from jaxreg.models.predictors import kernel_or_default
from jaxreg.registry.sweeps import cast_like
from jaxreg.runtime import program
from jaxreg.selection import comparability
from jaxreg.selection.metrics import Metric
from jaxreg.selection.study import Study

Free = dict[str, Hyper]
"""Settings by name, each mapped from its domain to the whole line."""


class _Centers(NamedTuple):
    """Coordinates for Nyström's centres, in which a step suits any units and any number of them."""

    start: Float[Array, "m d"]
    spacing: Float[Array, " d"]
    """About the distance between neighbours, along each feature."""

    def moved(self, free: Float[Array, "m d"]) -> Float[Array, "m d"]:
        return self.start + free * self.spacing[None]


class Space(NamedTuple):
    """The settings to tune."""

    start: Free
    bounds: dict[str, Interval]
    """Those of the settings that have some."""
    free_bounds: dict[str, Interval]
    centers: _Centers | None

    def settings(self, model: Model, free: Free) -> dict[str, Array]:
        """The values of the settings at a point, or at the nearest one within the bounds."""
        maps = {name: domain.constrain for name, (_, domain) in hyperparameters(model).items()}
        if self.centers is not None:
            maps["centers"] = self.centers.moved
        values = {name: maps[name](point) for name, point in self.projected(free).items()}
        return values | {name: box.rounded_in(values[name]) for name, box in self.bounds.items()}

    def at_rest(self, model: Model, free: Free) -> dict[str, Hyper]:
        """`settings` in NumPy's float64. They keep even the bounds that float32 would round."""
        values = {name: np.asarray(v, float)[()] for name, v in self.settings(model, free).items()}
        return values | {name: np.clip(values[name], *box) for name, box in self.bounds.items()}

    def projected(self, free: Free) -> Free:
        """The nearest point within the bounds."""
        return free | {name: box.clip(free[name]) for name, box in self.free_bounds.items()}

    def projected_gradient(self, free: Free, gradient: Free) -> Free:
        """The gradient, with 0 wherever a bound stops the descent."""
        return gradient | {
            name: jnp.where(box.blocks(free[name], -gradient[name]), 0, gradient[name])
            for name, box in self.free_bounds.items()
        }


def space_of(
    model: Model,
    study: Study,
    metric: Metric,
    *,
    over: GivenNames,
    fixed: GivenNames,
    bounds: GivenBounds,
) -> tuple[Model, Space]:
    """The model, with all that is tuned spelt out, and the space for these arguments of `tune`."""
    dtype = study.whole.data.y.dtype
    known = hyperparameters(model)
    limits = _limits(model, metric, over, Limits(as_names(fixed), as_bounds(bounds)))
    boxes = limits.intervals({name: known[name] for name, _ in limits.bounds}, float)
    start = {}
    for name, (value, domain) in known.items():
        if name in limits.fixed:
            continue
        inside = np.clip(value, *boxes[name]) if name in boxes else value
        point = np.asarray(domain.unconstrain(inside), dtype)
        if np.isfinite(point).all():
            start[name] = point
        elif over is not None or name in boxes:
            raise ValueError(f"{name} = {value} is on the edge of its domain. Start it inside.")
    if over is None:
        unjudged = {n for n in start if comparability.changes_the_scale(n, metric)} - boxes.keys()
        start = {name: point for name, point in start.items() if name not in unjudged} or start

    centers = None
    if isinstance(model, NystromRidge):
        if metric == "evidence":
            model = _with_evidence(model)
        if metric == "evidence" or "centers" not in limits.fixed:
            centers = _first_centers(model, study)
            model = replace(model, {"centers": centers.start})
            if "centers" not in limits.fixed:
                start["centers"] = np.zeros(centers.start.shape, dtype)
    if not start:
        raise ValueError(f"{type(model).__name__} has no hyperparameter to tune.")
    free_boxes = {
        name: cast(box.unconstrained(known[name][1]), dtype) for name, box in boxes.items()
    }
    return model, Space(start, boxes, free_boxes, centers)


def _limits(model: Model, metric: Metric, over: GivenNames, given: Limits) -> Limits:
    """The limits by dotted names. Whatever `over` leaves out is fixed too."""
    owner = type(model).__name__
    known = list(hyperparameters(model))
    names = [*known, "centers"] if isinstance(model, NystromRidge) else known
    if over is not None:
        chosen = [full for name in as_names(over) for full in matching(name, names, owner)]
    else:  # so many coordinates as the centres have would overfit a held-out error
        chosen = names if metric == "evidence" else known
    left_out = tuple(name for name in names if name not in chosen)
    limits = Limits(given.fixed + left_out, given.bounds).in_full(names, owner)
    if any(name not in known for name, _ in limits.bounds):
        raise ValueError("The centres can be fixed, but they cannot have bounds.")
    return limits


def _with_evidence(model: NystromRidge) -> NystromRidge:
    if model.std is False:
        raise ValueError("NystromRidge(std=False) has no evidence. Leave std out.")
    return replace(model, {"std": True})


def _first_centers(model: NystromRidge, study: Study) -> _Centers:
    """The model's own centres, or those that its rule chooses among all rows."""
    data = study.prepared()[1].data
    model = cast_like(model, data.X)
    kernel = kernel_or_default(model.kernel, data.X, data.w)
    centers, used = model._chosen_centers(kernel, data, study.key)
    return _spaced(np.asarray(centers)[np.asarray(used)], data.X, data.w)


@program
def _spaced(centers: Array | np.ndarray, X: Array, w: Array) -> _Centers:
    m, d = centers.shape
    return _Centers(jnp.asarray(centers), jnp.sqrt(weighted_variance(X, w)) * m ** (-1 / d))
