"""Adding rows to a fit that holds its training rows, and perhaps their Cholesky factor."""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.core import checks, columns
from jaxreg.core.base import Fitted, Model
from jaxreg.core.checks import Data, Input
from jaxreg.runtime import is_eager, shapes
from jaxreg.runtime.tracing import is_traced
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.kernel.bordering import Leading

F = TypeVar("F", bound=Fitted)

_LEAST_BORDER = 8
"""A border has this many rows, or a greater power of two, so that a new count seldom compiles."""


class Earlier(NamedTuple):
    """The factor of the rows that a fit already has."""

    factor: Float[Array, "n n"]
    jitter: Float[Array, ""]

    def within(self, data: Data) -> Leading:
        """The factor as that of the first rows of `data`, which may be padded."""
        L, jitter = held(self)
        count, length = len(L), len(data.w)
        if is_eager():
            L = shapes.padded_factor(L, length)
        else:
            added = np.arange(count, length, dtype=np.int32)
            L = jnp.pad(L, (0, length - count)).at[added, added].set(1)
        width = max(_LEAST_BORDER, 1 << (data.n_given - count - 1).bit_length())
        return Leading(L, jitter, jax.device_put(np.int32(count)), width)


def appended(old: Array | np.ndarray, new: Array | np.ndarray) -> Array:
    """Both arrays' rows. NumPy joins concrete ones, so that a new length compiles nothing."""
    join = np.concatenate if is_eager() else jnp.concatenate
    return join([old, new], dtype=old.dtype)  # type: ignore[return-value]


def joined(fitted: Fitted, old: Data, X: Input, y: Input, sample_weight: Input) -> Data:
    """A fit's `old` rows and then the new ones, which are checked and take the fit's precision."""
    old = checks.given_data(old.X, old.y, old.w, many_targets=True, stores=())
    X = checks.given_rows(columns.matched(X, fitted.column_names), fitted.n_features)
    if old.X.dtype == np.float32:
        checks.warn_if_narrowed(X, "X")
    X = checks.as_float(X, "X", old.X.dtype)
    new = checks.given_data(X, y, sample_weight, many_targets=old.y.ndim > 1, stores=())
    if new.y.shape[1:] != old.y.shape[1:]:
        wanted = (len(X), *old.y.shape[1:])
        raise ValueError(f"y must have shape {wanted}, like the fit's targets; got {new.y.shape}.")
    # This names a bad cell by its place among the new rows. Unlike a fit's, all may weigh nothing.
    weightless = not is_traced(new.w) and not np.any(np.asarray(new.w))
    checks.explain(Data(new.X, new.y, jax.device_put(np.ones(1)) if weightless else new.w))
    return jax.tree.map(appended, old, new)


def refitted(model: Model[F], fitted: Fitted, rows: Data, earlier: Earlier | None) -> F:
    """`model`'s fit to `rows`. Its `_fit` takes the `earlier` factor."""
    fit = functools.partial(type(model)._fit, earlier=earlier)  # type: ignore[call-arg]
    return columns.named(model._checked_fit(fit, rows.X, rows.y, rows.w, None), fitted.column_names)
