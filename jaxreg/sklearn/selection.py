"""The estimators that choose their own alpha on folds."""

import functools
from collections.abc import Callable
from dataclasses import field
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter

import jaxreg
from jaxreg.core.capabilities import Split
from jaxreg.core.checks import Input
from jaxreg.selection.kernel_ridge_cv import KernelRidgeCVFit
from jaxreg.selection.paths import LassoCVFit
from jaxreg.sklearn import routing
from jaxreg.sklearn.base import Estimator, estimator
from jaxreg.sklearn.kernel_base import KernelEstimator
from jaxreg.sklearn.linear import STEPS_AN_ITERATION, LinearEstimator

Splitting: TypeAlias = Callable[[np.ndarray, np.ndarray], tuple[Split, ...]]


class _OnFolds(Estimator):
    """An estimator whose splitter, `cv`, may ask for metadata such as `groups`."""

    cv: object

    def fit(self, X: Input, y: Input, sample_weight: Input = None, **params: Input) -> Self:
        """Choose alpha, and fit all rows with it.

        Args:
            X: The rows, of shape (n, features).
            y: The targets.
            sample_weight: A weight of k counts as k copies of its row.
            **params: Metadata for the splitter, such as `groups`. It needs metadata routing.
        """
        routed = routing.routed(self, sample_weight, params)
        metadata = {} if routed is None else routed.splitter.split

        def splits(X: np.ndarray, y: np.ndarray) -> tuple[Split, ...]:
            return tuple(check_cv(self.cv).split(X, y, **metadata))

        fit = functools.partial(self._fit_on, splits)
        return self._fit_and_publish(fit, X, y, sample_weight)

    def _fit_on(self, splits: Splitting, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> Any:
        raise NotImplementedError

    def get_metadata_routing(self) -> MetadataRouter:
        """Where `fit` sends its metadata: to the splitter."""
        return routing.router(self, self.cv)


@estimator
class _PathCV(_OnFolds, LinearEstimator):
    """What `LassoCV` and `ElasticNetCV` share."""

    eps: float = 1e-3
    alphas: Input = 100
    fit_intercept: bool = True
    precompute: object = "auto"
    max_iter: int = 1000
    tol: float = 1e-4
    copy_X: bool = True
    cv: object = None
    verbose: bool | int = False
    n_jobs: int | None = None
    positive: bool = False
    random_state: object = None
    selection: str = "cyclic"
    n_alphas: int | None = None

    _many_targets = False

    @property
    def _count(self) -> int | None:
        """How many candidates to make, or None if they are given."""
        if self.alphas is not None and not isinstance(self.alphas, Integral):
            return None
        if self.n_alphas is not None:
            return self.n_alphas
        return 100 if self.alphas is None else int(self.alphas)

    def _model(self, l1_ratio: float) -> jaxreg.LassoCV:
        return jaxreg.LassoCV(
            alphas=np.sort(np.atleast_1d(self.alphas))[::-1] if self._count is None else None,
            l1_ratio=l1_ratio,
            n_alphas=1 if self._count is None else self._count,
            min_ratio=self.eps,
            fit_intercept=self.fit_intercept,
            positive=self.positive,
            tol=self.tol,
            max_iter=STEPS_AN_ITERATION * self.max_iter,
        )

    def _publish(self, fitted: LassoCVFit, X: np.ndarray) -> None:
        super()._publish(fitted, X)
        self.alpha_ = fitted.alpha[()]


@estimator
class LassoCV(_PathCV):
    """`sklearn.linear_model.LassoCV`: the lasso at the alpha that cross-validates best.

    It minimises Σ w (y - x·coef - intercept)² / (2 Σw) + alpha |coef|₁.

    Args:
        eps: The least of a count of alphas, as a share of the greatest.
        alphas: The candidates, or how many to space geometrically below the least alpha that
            leaves no feature. None is 100.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        precompute: Accepted, and without effect.
        max_iter: The most iterations of one fit. Ten proximal steps or pivots count as one.
        tol: The duality gap at which a fit stops, as a share of the objective at coef = 0. Each
            penalty must also be met to within a share √tol.
        copy_X: Accepted, and without effect: X is never changed.
        cv: A number of folds, a splitter, or pairs of training and test rows. By default 5 folds.
        verbose: Accepted, and without effect.
        n_jobs: Accepted, and without effect.
        positive: Whether to forbid negative coefficients.
        random_state: Accepted, and without effect.
        selection: Accepted, and without effect.
        n_alphas: How many candidates, by the name that scikit-learn 1.6 has for that.

    Attributes:
        alpha_: The chosen alpha.
        alphas_: The candidates, in falling order.
        mse_path_: The mean squared test error, by candidate and fold.
        dual_gap_: A bound on the duality gap of the last fit, in the units of the objective.
        n_iter_: The iterations of the last fit.
    """

    def _fit_on(self, splits: Splitting, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LassoCVFit:
        fitted = self._model(1.0).fit(X, y, w, cv=splits(X, y))
        self._publish_progress(fitted, y, w)
        self.alphas_, self.mse_path_ = np.array(fitted.alphas), np.array(fitted.cv_mse)
        return fitted


@estimator
class ElasticNetCV(_PathCV):
    """`sklearn.linear_model.ElasticNetCV`: the elastic net that cross-validates best.

    Args:
        eps: The least of a count of alphas, as a share of the greatest.
        alphas: The candidates, or how many to space geometrically below the least alpha that
            leaves no feature. None is 100.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        precompute: Accepted, and without effect.
        max_iter: The most iterations of one fit. Ten proximal steps or pivots count as one.
        tol: The duality gap at which a fit stops, as a share of the objective at coef = 0. Each
            penalty must also be met to within a share √tol.
        copy_X: Accepted, and without effect: X is never changed.
        cv: A number of folds, a splitter, or pairs of training and test rows. By default 5 folds.
        verbose: Accepted, and without effect.
        n_jobs: Accepted, and without effect.
        positive: Whether to forbid negative coefficients.
        random_state: Accepted, and without effect.
        selection: Accepted, and without effect.
        n_alphas: How many candidates, by the name that scikit-learn 1.6 has for that.
        l1_ratio: The share of the penalty that is an L1 penalty, or several to choose from. Each
            must be above 0.

    Attributes:
        l1_ratio_: The chosen share.
        alpha_: The chosen alpha.
        alphas_: The candidates, in falling order. With several shares and a count of alphas, it
            has a row for each share.
        mse_path_: The mean squared test error, by share if there are several, candidate and fold.
        dual_gap_: A bound on the duality gap of the last fit, in the units of the objective.
        n_iter_: The iterations of the last fit.
    """

    l1_ratio: ArrayLike = 0.5

    def _fit_on(self, splits: Splitting, X: np.ndarray, y: np.ndarray, w: np.ndarray) -> LassoCVFit:
        ratios = np.ravel(self.l1_ratio)
        if not (
            ratios.size and ratios.dtype.kind in "fiu" and np.all((ratios > 0) & (ratios <= 1))
        ):
            raise ValueError(
                "ElasticNetCV: l1_ratio must be one or more numbers above 0 and at most 1; got "
                f"{self.l1_ratio!r}. For a ratio of 0, use RidgeCV."
            )
        folds = splits(X, y)
        fits = [self._model(ratio).fit(X, y, w, cv=folds) for ratio in ratios]
        alphas = np.stack([fitted.alphas for fitted in fits])
        errors = np.stack([fitted.cv_mse for fitted in fits])
        counted = [w[train].any() and w[test].any() for train, test in folds]
        best = errors[..., counted].sum(axis=2).min(axis=1).argmin()
        self._publish_progress(fits[best], y, w)
        self.l1_ratio_ = ratios[best]
        self.alphas_ = alphas if len(fits) > 1 and self._count is not None else alphas[0]
        self.mse_path_ = np.squeeze(errors)
        return fits[best]


@estimator
class KernelRidgeCV(_OnFolds, KernelEstimator):
    """Kernel ridge regression at the one of `alphas` that cross-validates best.

    It minimises Σ w (y - f(x))² + alpha |f|².

    Args:
        alphas: The candidates.
        cv: A number of folds, a splitter, or pairs of training and test rows. None is exact
            leave-one-out.
        kernel: The name of a kernel, or a `jaxreg.kernels.Kernel`.
        gamma: The factor of the distance or the inner product in a named kernel, or "scale" or
            "auto" as in `SVR`.
        degree: The degree of the polynomial kernel.
        coef0: The constant term of the polynomial kernel.
        fit_intercept: Whether to fit an intercept, which is not penalised.

    Attributes:
        dual_coef_: The coefficient of each training row.
        intercept_: The intercept, or 0.
        alpha_: The chosen alpha.
        mse_path_: The mean squared test error, by candidate and fold. Leave-one-out is one fold.
        X_fit_: The training rows.
    """

    alphas: Input = field(default=(0.001, 0.01, 0.1, 1.0, 10.0), kw_only=False)
    cv: object = None
    kernel: Any = "rbf"
    gamma: Any = "scale"
    degree: int = 3
    coef0: float = 1
    fit_intercept: bool = False

    _many_targets = True

    def _fit_on(
        self, splits: Splitting, X: np.ndarray, y: np.ndarray, w: np.ndarray
    ) -> KernelRidgeCVFit:
        model = jaxreg.KernelRidgeCV(self._kernel(X, w), self.alphas, None, self.fit_intercept)
        folds = None if self.cv is None else splits(X, y)
        return self._fit_model(model, X, y, w, cv=folds)

    def _publish(self, fitted: KernelRidgeCVFit, X: np.ndarray) -> None:
        self.dual_coef_ = fitted.coef
        self.intercept_ = fitted.intercept[()]
        self.alpha_ = fitted.alpha[()]
        self.mse_path_ = fitted.cv_mse
        self.X_fit_ = X
