"""The generalised linear model."""

from collections.abc import Iterable
from dataclasses import field, fields
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxreg.core.checks import Input
from jaxreg.models import glm
from jaxreg.models.families import Family
from jaxreg.models.links import Link
from jaxreg.models.summary import Summary
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.linear import LinearEstimator


def _offsets(offset: Input, n: int) -> np.ndarray:
    offset = np.asarray(offset, np.float64)
    if offset.shape not in ((), (n,)):
        raise ValueError(f"offset must have shape ({n},), one a row; got {offset.shape}.")
    return np.broadcast_to(offset, (n,))


@estimator
class GLM(LinearEstimator):
    """`jaxreg.GLM`. `predict` gives the mean, which for the Bernoulli family is a probability.

    Args:
        family: The distribution of the target: a name, as in `jaxreg.GLM`, or a `Family`.
        link: A name or a `Link`. None is the family's own.
        alpha: The strength of the penalty, beside half the mean deviance.
        l1_ratio: The share of it that is an L1 penalty.
        penalty_factor: Multiplies alpha for each feature. 0 leaves a feature unpenalised.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        positive: Whether to allow no negative coefficient.
        tol: The Newton step at which to stop, in units of the noise of one row. By default it is
            1e-7 in float64 and 1e-5 in float32.
        max_iter: The most Newton steps.
        inference: False saves the time that an unpenalised fit spends on standard errors.

    Attributes:
        deviance_: The weighted sum over the training rows.
    """

    family: str | Family = field(default="normal", kw_only=False)
    link: str | Link | None = None
    alpha: float = 0.0
    l1_ratio: float = 0.0
    penalty_factor: ArrayLike | None = None
    fit_intercept: bool = True
    positive: bool = False
    tol: float | None = None
    max_iter: int = 100
    inference: bool = True

    _many_targets, _sparse = False, True

    def _build(self, X: np.ndarray, w: np.ndarray) -> glm.GLM:
        return glm.GLM(**{setting.name: getattr(self, setting.name) for setting in fields(GLM)})

    def _publish(self, fitted: glm.GLMFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.n_iter_ = max(int(fitted.info.n_iter), 1)
        self.deviance_ = float(fitted.deviance)

    def fit(self, X: Input, y: Input, sample_weight: Input = None, offset: Input = None) -> Self:
        """Fit the estimator.

        Args:
            X: The rows, of shape (n, features).
            y: The targets, which must be possible under the family.
            sample_weight: A weight of k counts as k copies of its row.
            offset: A number, or one for each row, to add to the linear predictor.
        """

        def fit(X: np.ndarray, y: np.ndarray, w: np.ndarray) -> glm.GLMFit:
            offsets = None if offset is None else _offsets(offset, len(y))
            return self._fit_model(self._build(X, w), X, y, w, offset=offsets)

        return self._fit_and_publish(fit, X, y, sample_weight)

    def predict(self, X: Input, offset: Input = None) -> np.ndarray:
        """The mean at each row.

        Args:
            X: The rows, of shape (m, features).
            offset: A number, or one for each row, to add to the linear predictor.
        """
        if offset is None:
            return super().predict(X)
        return self._apply(X, lambda fitted, X: fitted.predict(X, _offsets(offset, X.shape[0])))

    def score(self, X: Input, y: Input, sample_weight: Input = None, offset: Input = None) -> float:
        """R² of the predicted means.

        Args:
            X: The rows, of shape (m, features).
            y: Their targets.
            sample_weight: Their weights.
            offset: A number, or one for each row, to add to the linear predictor.
        """
        return float(r2_score(y, self.predict(X, offset), sample_weight=sample_weight))

    def summary(
        self, feature_names: Iterable[object] | None = None, **options: float | bool
    ) -> Summary:
        """The table of coefficients.

        Args:
            feature_names: A name for each feature. By default, those of a data frame's columns.
            **options: The `level` and `robust` of `jaxreg.GLMFit.summary`.
        """
        check_is_fitted(self, "fitted_")
        if feature_names is None:
            feature_names = getattr(self, "feature_names_in_", None)
        return self.fitted_.summary(feature_names, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        name = self.family.name if isinstance(self.family, Family) else self.family
        tags.target_tags.positive_only = name != "normal"
        return tags
