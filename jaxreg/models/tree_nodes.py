"""A regression tree as a table of its nodes, in depth-first order, and its path of pruning."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxreg.models.tree import RegressionTreeFit
from jaxreg.runtime import shapes
from jaxreg.solvers.tree import nodes
from jaxreg.solvers.tree.nodes import Statistics

_LEAST_ROOM = 512
"""All smaller trees are padded to this many nodes, and so share their programs."""


def _padded(values: np.ndarray, fill: float) -> jax.Array:
    return shapes.padded(values, max(_LEAST_ROOM, 1 << (len(values) - 1).bit_length()), fill)


def depth_first(
    fitted: RegressionTreeFit, X: np.ndarray, y: np.ndarray, w: np.ndarray
) -> tuple[RegressionTreeFit, Statistics]:
    """The same tree in that order, and the statistics of its used nodes on its training rows."""
    length = shapes.MANY_PASSES.rung(len(X))
    rows = [shapes.padded(a, length, 0) for a in (np.asarray(fitted.apply(X)), y, w)]
    fitted = jax.device_get(fitted)
    left, right = (_padded(np.asarray(side), -1) for side in (fitted.left, fitted.right))
    found = jax.device_get(nodes.statistics(left, right, *rows))
    room = len(fitted.left)
    used = found.rows[:room] > 0
    order = np.argsort(np.where(used, found.place[:room], room), stable=True)
    fields = {name: getattr(fitted, name)[order] for name in fitted._by_node}
    for side in ("left", "right"):
        fields[side] = np.where(fields[side] >= 0, found.place[fields[side]], -1)
    kept = order[: used.sum()]
    return dataclasses.replace(fitted, **fields), jax.tree.map(lambda a: a[kept], found)


def pruning_path(
    left: np.ndarray, right: np.ndarray, error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The costs of a leaf at which a depth-first tree loses a subtree, and its error after each."""
    arrays = _padded(left, -1), _padded(right, -1), _padded(error, 0)
    path = jax.device_get(nodes.weakest_links(*arrays))
    return np.array(path.cost[: path.length]), np.array(path.error[: path.length])


def partial_dependence(
    fitted: RegressionTreeFit, weight: np.ndarray, points: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """The mean prediction where `features` are at each point, given each used node's weight."""

    def used(values: Any, fill: float) -> jax.Array:
        return _padded(np.asarray(values)[: len(weight)], fill)

    matches = np.asarray(fitted.feature)[:, None] == np.ravel(features)[None]
    columns = matches.any(axis=1), matches.argmax(axis=1), fitted.threshold, weight
    forks = nodes.Forks(*(used(column, 0) for column in columns))
    tree = used(fitted.left, -1), used(fitted.right, -1), used(fitted.value, 0)
    grid = jax.device_put(np.asarray(points, weight.dtype))
    return np.array(nodes.partial_dependence(*tree, forks, grid))
