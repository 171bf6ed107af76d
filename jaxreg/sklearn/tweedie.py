"""The Poisson, gamma and Tweedie regressors, with scikit-learn's arguments."""

from numbers import Real

import numpy as np
from sklearn.metrics import d2_tweedie_score
from sklearn.utils import Tags

from jaxreg.core.checks import Input
from jaxreg.models import families, glm
from jaxreg.sklearn.base import estimator
from jaxreg.sklearn.linear import LinearEstimator


@estimator
class _PowerVariance(LinearEstimator):
    """A GLM with an L2 penalty, whose variance is a power of its mean."""

    alpha: float = 1.0
    fit_intercept: bool = True
    solver: str = "lbfgs"
    max_iter: int = 100
    tol: float = 1e-4
    warm_start: bool = False
    verbose: int = 0

    _many_targets, _sparse = False, True

    @property
    def _power(self) -> float:
        raise NotImplementedError

    def _link(self) -> str:
        return "log"

    def _family(self) -> str | families.Family:
        power = self._power
        if not (isinstance(power, Real) and (power == 0 or power >= 1)):
            raise ValueError(
                f"{type(self).__name__} does not support power={power!r}. Give 0, or at least 1."
            )
        return {0: "normal", 1: "poisson", 2: "gamma"}.get(power) or families.Tweedie(power)

    def _build(self, X: np.ndarray, w: np.ndarray) -> glm.GLM:
        return glm.GLM(
            self._family(),  # type: ignore[arg-type]
            self._link(),  # type: ignore[arg-type]
            alpha=self.alpha,
            fit_intercept=self.fit_intercept,
            tol=self.tol,
            max_iter=self.max_iter,
            inference=False,
        )

    def _fit(self, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> glm.GLMFit:
        if start := self._warm_start(X, y):
            return glm.fit_from(self._build(X, w), start, X, y, w)
        return super()._fit(X, y, w)

    def _publish(self, fitted: glm.GLMFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.n_iter_ = max(int(fitted.info.n_iter), 1)

    def score(self, X: Input, y: Input, sample_weight: Input = None) -> float:
        """D²: the share of the deviance about the mean of y that the predictions remove.

        Args:
            X: The rows, of shape (m, features).
            y: Their targets.
            sample_weight: Their weights.
        """
        predicted = self.predict(X)
        return float(d2_tweedie_score(y, predicted, sample_weight=sample_weight, power=self._power))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self._power, Real) and bool(self._power > 0)
        return tags


@estimator
class PoissonRegressor(_PowerVariance):
    """`jaxreg.GLM` for counts and rates, with the log link and scikit-learn's arguments.

    Args:
        alpha: The factor of |coef|² / 2, beside half the mean deviance.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        solver: Has no effect: the fit takes Newton steps.
        max_iter: The most Newton steps.
        tol: The Newton step at which to stop, in units of the noise of one row.
        warm_start: Whether to start from the last fit, if it explains y better than its mean.
        verbose: Has no effect. `jaxreg.monitor` reports progress.
    """

    _power = 1


@estimator
class GammaRegressor(_PowerVariance):
    """`jaxreg.GLM` for positive amounts, with the log link and scikit-learn's arguments.

    Args:
        alpha: The factor of |coef|² / 2, beside half the mean deviance.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        solver: Has no effect: the fit takes Newton steps.
        max_iter: The most Newton steps.
        tol: The Newton step at which to stop, in units of the noise of one row.
        warm_start: Whether to start from the last fit, if it explains y better than its mean.
        verbose: Has no effect. `jaxreg.monitor` reports progress.
    """

    _power = 2


@estimator
class TweedieRegressor(_PowerVariance):
    """`jaxreg.GLM` with a variance of mean^power, and scikit-learn's arguments.

    Args:
        alpha: The factor of |coef|² / 2, beside half the mean deviance.
        fit_intercept: Whether to fit an intercept, or to hold it at 0.
        solver: Has no effect: the fit takes Newton steps.
        max_iter: The most Newton steps.
        tol: The Newton step at which to stop, in units of the noise of one row.
        warm_start: Whether to start from the last fit, if it explains y better than its mean.
        verbose: Has no effect. `jaxreg.monitor` reports progress.
        power: 0 for the normal family, or at least 1. Below 2, a target may be exactly 0.
        link: "identity", "log", or "auto", which is the identity for power 0 and otherwise the log.
    """

    power: float = 0.0
    link: str = "auto"

    @property
    def _power(self) -> float:
        return self.power

    def _link(self) -> str:
        if self.link not in ("auto", "identity", "log"):
            raise ValueError(f"link must be 'auto', 'identity' or 'log'; got {self.link!r}.")
        if self.link == "auto":
            return "identity" if self.power == 0 else "log"
        return self.link
