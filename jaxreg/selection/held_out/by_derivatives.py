"""Leave-one-out for a model of which only the derivatives are known.

For a loss of the residual, a row's leverage is the slope h of its prediction f in its own target.
The Newton step that takes the row's weight w away then moves f by -w (∂f/∂w) / (1 - h). Each row
needs a backward pass of its own, so the time grows with the square of the rows.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.core.base import Model
from jaxreg.runtime import program
from jaxreg.selection.study import Side, Study
from jaxreg.solvers.held_out.problem import HeldOut, is_lost

_MOST_PASSES = 5000
_PASSES_A_BATCH = 16


def held_out(study: Study, model: Model, rows: Side) -> HeldOut:
    """One Newton step for each row."""
    if (passes := rows.data.y.size) > _MOST_PASSES:
        raise ValueError(
            f"Leave-one-out of {type(model).__name__} takes a derivative for each of {passes:,} "
            f"targets, and the limit is {_MOST_PASSES:,}. Use folds, such as cv=5."
        )
    return _steps(study, model, rows)


@program
def _steps(study: Study, model: Model, rows: Side) -> HeldOut:
    X, y, w = rows.data.X, rows.data.y, rows.data.w
    n, targets = len(w), y.size // len(w)

    def predictions(y: Array, w: Array) -> Array:
        moved = eqx.tree_at(lambda rows: (rows.data.y, rows.data.w), rows, (y, w))
        return study.fit(model, moved).predict(X, **rows.per_row).reshape(-1)

    prediction, backward = jax.vjp(predictions, y, w)

    def own_slopes(cell: Array) -> tuple[Array, Array]:
        in_y, in_w = backward((jnp.arange(y.size) == cell).astype(prediction.dtype))
        return in_y.reshape(n, targets)[cell // targets], in_w[cell // targets]

    in_y, in_w = lax.map(own_slopes, jnp.arange(y.size), batch_size=_PASSES_A_BATCH)
    identity = jnp.eye(targets, dtype=y.dtype)[None]
    room = identity - in_y.reshape(n, targets, targets)
    doubtful = (w > 0) & is_lost(jnp.diagonal(room, axis1=1, axis2=2)).any(axis=1)
    room = jnp.where((doubtful | (w == 0))[:, None, None], identity, room)
    pull = jnp.where(w[:, None] > 0, w[:, None] * in_w.reshape(n, targets), 0)
    move = jnp.linalg.solve(room, -pull[..., None])
    return HeldOut((prediction + move.ravel()).reshape(y.shape), doubtful)
