"""What both kinds of tree share: their settings, their structure, and the way to a leaf."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxreg.core.base import Fitted
from jaxreg.core.checks import Input
from jaxreg.core.info import Status
from jaxreg.models import tree_rules
from jaxreg.models.predictors import count_terms
from jaxreg.runtime import memory, program
from jaxreg.runtime.rehearsal import usually
from jaxreg.runtime.tracing import bucket, is_traced
from jaxreg.solvers.tree.bins import MOST_BINS, position_in
from jaxreg.solvers.tree.growth import Growth
from jaxreg.solvers.tree.splits import Splits
from jaxreg.solvers.tree.table import Table

_LEAST_ROOM = 512
"""A grown tree keeps room for this many nodes, so that all small trees share the later programs."""


class TreeFit(Fitted):
    """A tree as arrays with an entry for each node. Node 0 is the root; some may be unused.

    Attributes:
        left: The node's left child, or -1 in a leaf.
        right: The node's right child, or -1 in a leaf.
        feature: The column that the node tests.
        threshold: A row goes left if `x[feature] < threshold`.
        margin: A few roundings. A value this little below the threshold counts as equal to it. If
            it is negative, a value on the threshold goes left.
        left_levels: For a nominal feature, a bit for each of its `levels`, lowest bit first: set
            if that level goes left.
        missing_left: Whether NaN, or a level that training did not see, goes left.
        value: A leaf's prediction.
        weight: The training weight in a leaf, and 0 in any other node.
        levels: The values that each nominal column took, ascending and padded with infinity.
        had_missing: Which columns had missing values in training.
        nominal: The columns that hold labels.
    """

    left: Int[Array, " nodes"]
    right: Int[Array, " nodes"]
    feature: Int[Array, " nodes"]
    threshold: Float[Array, " nodes"]
    margin: Float[Array, " nodes"]
    missing_left: Bool[Array, " nodes"]
    left_levels: UInt8[Array, "nodes bytes"]
    value: Float[Array, " nodes"]
    weight: Float[Array, " nodes"]
    levels: Float[Array, "nominal bins"]
    had_missing: Bool[Array, " d"]
    nominal: tuple[int, ...] = eqx.field(static=True)

    outputs: ClassVar[tuple[str, ...]] = ("value",)
    allow_missing = True
    _by_node: ClassVar[tuple[str, ...]] = (
        *("left", "right", "feature", "threshold", "margin", "missing_left", "left_levels"),
        *("value", "weight"),
    )
    _by_feature: ClassVar[tuple[str, ...]] = ("had_missing",)

    @property
    def n_features(self) -> int:
        """The number of columns of X."""
        return len(self.had_missing)

    @property
    def size(self) -> Array:
        """The number of leaves."""
        return count_terms(self.weight)

    def apply(self, X: Input) -> Int[Array, " m"]:
        """The number of the leaf that each row reaches.

        Args:
            X: The rows, of shape (m, features).
        """
        return self._on_rows(TreeFit._leaves, X)

    def rules(
        self,
        feature_names: Sequence[str] | None = None,
        levels: tree_rules.Levels = None,
        target_name: str = "y",
        digits: int = 7,
    ) -> str:
        """The tree as text, with one rule for each leaf.

        Args:
            feature_names: A name for each column; by default x0, x1 and so on.
            levels: The names of each nominal column's codes 0, 1, 2 and so on: a sequence with an
                entry for every column, or a mapping from a column's number or name.
            target_name: What the rules call the target.
            digits: How many significant digits an equation keeps. With 17, nothing is rounded.
        """
        if any(map(is_traced, jax.tree.leaves(self))) or np.ndim(self.left) != 1:
            raise ValueError("rules() prints one fitted tree, outside jit, vmap and grad.")
        return tree_rules.write(
            jax.device_get(self), feature_names, levels, target_name=target_name, digits=digits
        )

    def _equations(self) -> tree_rules.LeafEquations | None:
        """What a leaf's prediction has besides `value`, if anything."""
        return None

    def _leaves(self, X: Array, start: Int[Array, " m"] | None = None) -> Int[Array, " m"]:
        """The leaf that each row reaches from the root, or from its node in `start`."""
        X = lax.stop_gradient(X)
        levels = lax.stop_gradient(self.levels)
        if self.nominal:
            columns = np.array(self.nominal)
            codes = jax.vmap(position_in)(levels, X[:, columns].T)
            seen = X[:, columns] == jnp.take_along_axis(levels, codes, axis=1).T
            X = X.at[:, columns].set(jnp.where(seen, codes.T.astype(X.dtype), jnp.nan))
        splits = Splits(
            feature=self.feature,
            threshold=lax.stop_gradient(self.threshold),
            margin=lax.stop_gradient(self.margin),
            missing_left=self.missing_left,
            left_levels=self.left_levels,
        )

        def descend(node: Array) -> Array:
            leftward = splits.send_left(node, X, jnp.arange(len(X)), self.nominal)
            # A child's number is above its parent's, and a leaf's children are -1.
            return jnp.maximum(node, jnp.where(leftward, self.left[node], self.right[node]))

        start = jnp.zeros(len(X), jnp.int32) if start is None else start
        return lax.while_loop(lambda node: (self.left[node] > node).any(), descend, start)


T = TypeVar("T", bound=TreeFit)


def nominal_columns() -> tuple[int, ...]:
    """Declare the numbers of the columns whose values are labels, not amounts."""
    return cast(tuple[int, ...], eqx.field(default=(), static=True, converter=_as_columns))


def _as_columns(value: Any) -> tuple[int, ...]:
    items = () if value is None else value
    items = list(items) if np.iterable(items) else [items]
    if not all(isinstance(j, Integral) and not isinstance(j, bool) and int(j) >= 0 for j in items):
        raise ValueError(f"nominal must hold column numbers, such as (0, 3); got {value!r}.")
    return tuple(sorted({int(j) for j in items}))


def check_settings(name: str, d: int, nominal: tuple[int, ...], max_bins: int) -> None:
    """Refuse settings that do not suit data with d columns."""
    if nominal and nominal[-1] >= d:
        raise ValueError(f"{name}: nominal names column {nominal[-1]}, but X has {d} columns.")
    if max_bins > MOST_BINS:
        raise ValueError(f"{name}: max_bins must be at most {MOST_BINS}; got {max_bins}.")


def check_memory(name: str, X: Array, max_bins: int, *, node_entries: int, limit: str) -> None:
    """Refuse a fit whose nodes take too many numbers. `limit` is the setting that bounds them."""
    n, d = X.shape
    memory.require(
        (n * (6 * d + 16) + 24 * d * min(n, max_bins) + node_entries) * X.dtype.itemsize,
        f"{name} on {n:,} rows of {d:,} features",
        f"Use fewer features or rows, or lower {limit}.",
    )


def check_levels(name: str, table: Table) -> None:
    """Refuse a concrete nominal column whose levels would have to share bins."""
    if is_traced(table.bins.distinct) or not table.nominal:
        return
    distinct = np.asarray(usually(table.bins.distinct, np.zeros(table.X.shape[1])))
    j = max(table.nominal, key=lambda j: distinct[j])
    check_level_count(name, j, int(distinct[j]), table.n_bins)


def check_level_count(name: str, column: int | str, n_levels: int, max_bins: int) -> None:
    """Refuse a nominal column, known by its number or its name, that has more levels than bins."""
    if n_levels <= max_bins:
        return
    advice = f"Raise max_bins to {n_levels}, merge some levels, or drop the column."
    if n_levels > MOST_BINS:
        advice = f"A tree takes at most {MOST_BINS:,}: merge some levels, or drop the column."
    raise ValueError(
        f"{name}: nominal column {column!r} has {n_levels:,} levels, and max_bins is "
        f"{max_bins}. {advice}"
    )


def structure(table: Table, tree: Growth) -> dict[str, Any]:
    """The fields of a `TreeFit` other than `value` and `weight`."""
    columns = np.array(table.nominal, int)
    crowded = (table.bins.distinct[columns] > table.n_bins).any()
    splits = tree.nodes.splits
    return {
        **{field.name: getattr(splits, field.name) for field in dataclasses.fields(Splits)},
        "left": tree.nodes.left,
        "right": tree.nodes.right,
        "levels": table.bins.low[columns],
        "had_missing": table.census.has_missing,
        "nominal": table.nominal,
        "info": tree.info.mark(Status.BAD_INPUT, crowded),
    }


def trimmed(tree: Growth, min_samples_leaf: int) -> Growth:
    """A large concrete tree without most of the room that it did not use."""
    if is_traced(tree.size) or tree.room <= _LEAST_ROOM:
        return tree
    size = int(usually(tree.size, tree.room // min_samples_leaf))
    room = bucket(max(size, _LEAST_ROOM), tree.room)
    return tree if room == tree.room else _first_nodes(tree, room)


@program
def _first_nodes(tree: Growth, room: int) -> Growth:
    return dataclasses.replace(tree, nodes=jax.tree.map(lambda a: a[:room], tree.nodes))


def compacted(fitted: T) -> T:
    """A concrete fit without its pruned nodes, padded so that `predict` seldom recompiles."""
    if is_traced(fitted.left):
        return fitted
    left, right = np.asarray(fitted.left), np.asarray(fitted.right)
    used = np.zeros(len(left), bool)
    used[0] = used[left[left >= 0]] = used[right[right >= 0]] = True
    nodes = np.argsort(~used, stable=True)[: bucket(int(used.sum()), len(used))]
    return _take(fitted, nodes.astype(np.int32), np.cumsum(used, dtype=np.int32) - 1)


@program
def _take(fitted: T, nodes: np.ndarray, renumbered: np.ndarray) -> T:
    fields = {name: getattr(fitted, name)[nodes] for name in fitted._by_node}
    for side in ("left", "right"):
        fields[side] = jnp.where(fields[side] >= 0, renumbered[fields[side]], -1)
    return dataclasses.replace(fitted, **fields)
