"""Each row's leave-one-out error under ridge regression, for a choice of alpha by any score."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg.core import checks, padding
from jaxreg.core.checks import Input
from jaxreg.models.linear import Ridge, RidgeCV, _require_memory
from jaxreg.runtime import shapes
from jaxreg.solvers.linear.leave_one_out import ridge_errors


def left_out_errors(model: RidgeCV, X: Input, Y: Input, w: Input) -> Float[np.ndarray, "a n k"]:
    """By alpha, row and column of Y: the target less its prediction from the other rows."""
    given = checks.given_data(X, Y, w, many_targets=True, stores=())
    checks.explain(given)
    _require_memory(given.X)
    data = padding.training_rows(given, shapes.FEW_PASSES)
    alphas: Any = np.atleast_1d(model.alphas).astype(data.X.dtype)
    weighted = np.asarray(ridge_errors(data.X, data.y, data.w, alphas, model.fit_intercept))
    w = np.asarray(given.w)
    errors = weighted[:, : len(w)] / np.sqrt(np.where(w > 0, w, 1))[:, None]
    if (absent := w == 0).any():  # such a row is already left out of the whole fit
        for row, alpha in zip(errors, alphas, strict=True):
            predicted = Ridge(alpha, model.fit_intercept).fit(X, Y, w).predict(X)
            row[absent] = (np.asarray(given.y) - np.asarray(predicted))[absent]
    return errors
