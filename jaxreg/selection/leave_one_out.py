"""Leave-one-out predictions from one fit."""

from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.base import Model
from jaxreg.core.checks import Input
from jaxreg.design.placement import where_the_data_lie
from jaxreg.selection import held_out
from jaxreg.selection.study import Preprocess, Study


@where_the_data_lie
def leave_one_out(
    model: Model,
    X: Input,
    y: Input,
    sample_weight: Input = None,
    *,
    preprocess: Preprocess | None = None,
    offset: Input = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "n *targets"]:
    """Each row's prediction by the model fitted to the other rows, from one fit to all of them.

    It is exact for least squares, ridge, kernel ridge and Gaussian processes. Other models take a
    Newton step on their active set. What the fit chose from the data stays as it is: a default
    kernel, centres, a tree's splits, and hyperparameters that the model tunes itself.

    It works under `jit`, `vmap` and `grad`. A row that the step cannot settle, such as one of
    leverage 1, is refitted outside them, and is NaN inside them.

    Args:
        model: An unfitted model that has derivatives in its weights.
        X: The features, with a row for each sample.
        y: The targets.
        sample_weight: The weight of each row. A row leaves with all of it.
        preprocess: Such as `jaxreg.standardize`. It is learned once, from all rows.
        offset: A GLM's offset for each row.
        key: Seeds a model that draws random numbers.

    Examples:
        >>> import jaxreg, numpy as np
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> y = np.sin(X[:, 0]) + X[:, 1]
        >>> held_out = jaxreg.leave_one_out(jaxreg.Ridge(), X, y)
        >>> bool(np.isclose(held_out[0], jaxreg.Ridge().fit(X[1:], y[1:])(X[0]), atol=1e-4))
        True
    """
    study = Study.of(
        model, X, y, sample_weight, cv="loo", preprocess=preprocess, offset=offset, key=key
    )
    held_out.check_selection(study, model)
    return held_out.each_row(study, model).prediction
