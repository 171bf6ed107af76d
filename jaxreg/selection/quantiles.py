"""Many quantiles from one call, and the rearrangement that keeps them from crossing."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core import checks
from jaxreg.core.base import Fitted
from jaxreg.core.checks import Data, Input
from jaxreg.core.columns import named, names_of
from jaxreg.core.errors import is_quiet
from jaxreg.core.hyper import replace
from jaxreg.core.info import FitInfo
from jaxreg.design.placement import where_the_data_lie
from jaxreg.losses import LEVEL, Expectile, Quantile, Squared
from jaxreg.models.kernel_model import KernelModel
from jaxreg.models.linear_model import LinearModel
from jaxreg.models.predictors import KernelExpansion, LinearFit, kernel_or_default
from jaxreg.runtime import program
from jaxreg.runtime.tracing import is_traced
from jaxreg.selection import batching


class QuantilesFit(Fitted):
    """Fits at several levels. A prediction has a column for each level.

    Attributes:
        fitted: The fits as one, whose `coef` and `intercept` have a column for each level.
        levels: The levels, in the order in which they were given.
        level_info: How each level's fit ended. `info` is that of the worst.
        non_crossing: Whether each row's predictions are sorted into the order of the levels.
    """

    fitted: LinearFit | KernelExpansion
    levels: Float[Array, " k"]
    level_info: FitInfo
    non_crossing: bool = eqx.field(static=True)

    def _predict(self, X: Array) -> Array:
        return self.predict(X)

    def predict(self, X: Input) -> Float[Array, "m k"]:
        """Each row's prediction at each level.

        Args:
            X: The rows, of shape (m, features).
        """
        predictions = self.fitted.predict(X)
        return _rearranged(predictions, self.levels) if self.non_crossing else predictions

    @property
    def n_features(self) -> int:
        return self.fitted.n_features

    @property
    def size(self) -> Array:
        return self.fitted.size


@program
def _rearranged(predictions: Float[Array, "m k"], levels: Float[Array, " k"]) -> Array:
    rank = jnp.argsort(jnp.argsort(levels))
    # A failed level's NaN would be sorted last and shift the others, so it spoils them all.
    spoiled = 0 * jnp.max(jnp.abs(predictions), axis=1, keepdims=True)
    return jnp.sort(predictions, axis=1)[:, rank] + spoiled


class _Terms(NamedTuple):
    """What differs from level to level, and the centres if they were drawn."""

    coef: Array
    intercept: Array
    info: FitInfo
    centers: Array | None


def _at_level(
    shared: tuple[LinearModel | KernelModel, Data, PRNGKeyArray | None], level: Array
) -> _Terms:
    model, data, key = shared
    fitted = replace(model, {"loss.level": level}).fit(data.X, data.y, data.w, key)
    has_drawn = isinstance(model, KernelModel) and model.n_centers is not None
    centers = fitted.centers if has_drawn and isinstance(fitted, KernelExpansion) else None
    return _Terms(fitted.coef, fitted.intercept, fitted.info, centers)


@program
def _joined(each: _Terms) -> _Terms:
    """The stacked terms as those of one fit, with the verdict of the worst level."""
    centers = None if each.centers is None else each.centers[0]  # one key draws them all
    return _Terms(each.coef.T, each.intercept, jax.tree.map(jnp.max, each.info), centers)


def _with_a_level(model: object) -> LinearModel | KernelModel:
    if not isinstance(model, LinearModel | KernelModel):
        raise ValueError(
            f"fit_quantiles takes an unfitted LinearModel or KernelModel; got {model!r:.60}."
        )
    if type(model.loss) not in (Quantile, Expectile, Squared):
        raise ValueError(
            f"fit_quantiles needs the loss Quantile or Expectile; got {type(model.loss).__name__}."
        )
    return replace(model, {"loss": Quantile()}) if type(model.loss) is Squared else model


def _as_levels(levels: Input) -> Array | np.ndarray:
    traced = any(map(is_traced, jax.tree.leaves(levels)))
    array = jnp.asarray(levels) if traced else np.asarray(levels, np.float64)
    if array.ndim != 1 or array.size == 0 or not (traced or np.all(LEVEL.contains(array))):
        raise ValueError(
            f"levels must be a list of numbers {LEVEL.text}, such as [0.1, 0.9]; got {levels}."
        )
    return array


@where_the_data_lie
def fit_quantiles(
    model: LinearModel | KernelModel,
    X: Input,
    y: Input,
    sample_weight: Input = None,
    *,
    levels: Input,
    non_crossing: bool = False,
    key: PRNGKeyArray | None = None,
    batch_size: int | None = None,
) -> QuantilesFit:
    """Fit a model at several quantiles. It works under `jit`, `vmap` and `grad`.

    Args:
        model: A `LinearModel` or a `KernelModel`, whose loss is `Quantile` or is left at its
            default. With `Expectile`, the result holds expectiles.
        X: The rows, of shape (n, features).
        y: The targets, of shape (n,).
        sample_weight: A weight of k counts as k copies of its row.
        levels: The levels, each above 0 and below 1. They replace the loss's own.
        non_crossing: Whether to sort each row's predictions into the order of the levels. That
            never raises the row's pinball loss, summed over the levels.
        key: Seeds the draw of a `KernelModel`'s centres, which all levels share.
        batch_size: How many levels are fitted at once. By default the device and its memory decide.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> model = jaxreg.KernelModel(jaxreg.kernels.RBF(2.0))
        >>> fitted = jaxreg.fit_quantiles(model, X, y, levels=[0.1, 0.5, 0.9], non_crossing=True)
        >>> bool((np.diff(fitted.predict(X)) >= 0).all())
        True
    """
    model, levels = _with_a_level(model), _as_levels(levels)
    data = checks.as_data(X, y, sample_weight, many_targets=False, stores=model._stores())
    checks.explain(data, allow_missing=False)
    each = batching.run(_at_level, (model, data, key), levels, batch_size=batch_size)
    coef, intercept, info, centers = _joined(each)
    if not (is_traced(info.status) or is_quiet()):
        worst = np.argmax(np.asarray(each.info.status))
        info.report(f"{type(model).__name__} at level {levels[worst]:g}")
    fitted: LinearFit | KernelExpansion = LinearFit(coef, intercept, info=info)
    if isinstance(model, KernelModel):
        kernel = kernel_or_default(model.kernel, data.X, data.w)
        centers = data.X if centers is None else centers
        fitted = KernelExpansion(kernel, centers, coef, intercept, info=info)
    names = names_of(X)
    found = QuantilesFit(named(fitted, names), levels, each.info, bool(non_crossing), info=info)
    return named(found, names)
