"""Metadata routing, for the estimators that pass weights or groups to a splitter or a scorer."""

from typing import Any

from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from jaxreg.core.checks import Input


def is_on() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def router(owner: BaseEstimator, cv: object, scorer: object = None) -> MetadataRouter:
    """The routes from the owner's `fit`: to itself, to `cv`, and to a scorer if it has one."""
    routes = MetadataRouter(owner=type(owner).__name__).add_self_request(owner)
    splitter = cv if hasattr(cv, "split") else None  # a generator of folds must not be used up
    routes.add(splitter=splitter, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    if scorer is not None:
        routes.add(scorer=scorer, method_mapping=MethodMapping().add(caller="fit", callee="score"))
    return routes


def routed(owner: BaseEstimator, sample_weight: Input, params: dict[str, Any]) -> Bunch | None:
    """The arguments of `fit`, by the consumer that asked for each. None if routing is off."""
    if is_on():
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return process_routing(owner, "fit", **weights, **params)
    if params:
        raise ValueError(
            f"Passing {', '.join(params)} to {type(owner).__name__}.fit is only supported if "
            "enable_metadata_routing=True. Call sklearn.set_config(enable_metadata_routing=True)."
        )
    return None
