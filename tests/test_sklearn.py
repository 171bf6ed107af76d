"""Changing the import is enough."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import kernel_ridge, linear_model, svm
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score

from jaxreg import kernels
from jaxreg import sklearn as ours
from tests.support import compilations, table

X, y, w = table(n=60)
Y, QUERY = np.c_[y, X[:, 3] - y], table(1)[0]
TIGHT, LINEAR = {"tol": 1e-12}, ("coef_", "intercept_")
SUPPORT = ("support_", "support_vectors_", "dual_coef_", "intercept_", "n_support_")
IS_1_6 = sklearn.__version__.startswith("1.6.")
FIVE_ALPHAS = {"n_alphas" if IS_1_6 else "alphas": 5}
RESPELT = {"store_cv_values", "store_cv_results", "alphas", "n_alphas"} if IS_1_6 else set()
"""Arguments whose defaults later versions of scikit-learn write otherwise."""


@pytest.mark.parametrize(
    ("peer", "settings", "target", "attributes"),
    [
        (linear_model.LinearRegression, {}, Y, (*LINEAR, "rank_")),
        (linear_model.Ridge, {"alpha": np.array([1.0, 30.0])}, Y, LINEAR),
        (linear_model.RidgeCV, {}, y, (*LINEAR, "alpha_", "best_score_")),
        (linear_model.RidgeCV, {"cv": 3}, y, (*LINEAR, "alpha_", "best_score_")),
        (
            linear_model.RidgeCV,
            {"scoring": "neg_median_absolute_error", "store_cv_results": True},
            Y,
            (*LINEAR, "alpha_", "best_score_", "cv_results_"),
        ),
        (
            linear_model.RidgeCV,
            {"alphas": (0.01, 0.3, 3), "alpha_per_target": True, "store_cv_results": True},
            np.c_[y, np.sin(9 * y)],
            (*LINEAR, "alpha_", "best_score_", "cv_results_"),
        ),
        (linear_model.RidgeCV, {"store_cv_results": True}, y[:, None], (*LINEAR, "cv_results_")),
        (linear_model.Lasso, {"alpha": 0.1, **TIGHT}, Y, LINEAR),
        (linear_model.ElasticNet, {"alpha": 0.1, "positive": True, "tol": 1e-14}, y, LINEAR),
        (
            linear_model.LassoCV,
            {**FIVE_ALPHAS, "cv": 2, **TIGHT},
            y,
            (*LINEAR, "alphas_", "mse_path_"),
        ),
        pytest.param(
            linear_model.ElasticNetCV,
            {"l1_ratio": [0.3, 1], **FIVE_ALPHAS, "cv": 2, "tol": 1e-14},
            y,
            (*LINEAR, "alphas_", "mse_path_", "alpha_", "l1_ratio_"),
            marks=pytest.mark.thorough,
        ),
        (kernel_ridge.KernelRidge, {"kernel": 2 * Matern()}, y, ("dual_coef_",)),
        (kernel_ridge.KernelRidge, {}, y, ("dual_coef_", "X_fit_")),
        (kernel_ridge.KernelRidge, {"kernel": "poly", "degree": 2}, Y, ("dual_coef_",)),
        (svm.SVR, {"gamma": "auto", **TIGHT}, y, SUPPORT),
        (svm.NuSVR, {"gamma": 0.3, **TIGHT}, y, SUPPORT),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_same_results(peer, settings, target, attributes):
    ours_class = getattr(ours, peer.__name__)
    defaults = {name: value for name, value in peer().get_params().items() if name not in RESPELT}
    assert defaults.items() <= ours_class().get_params().items()
    got, wanted = (cls(**settings).fit(X, target, w) for cls in (ours_class, peer))
    assert type(got.predict(QUERY)) is np.ndarray
    assert_allclose(got.predict(QUERY), wanted.predict(QUERY), atol=1e-5)
    for name in attributes:
        assert np.shape(getattr(got, name)) == np.shape(getattr(wanted, name)), name
        assert_allclose(getattr(got, name), getattr(wanted, name), atol=1e-5, err_msg=name)


def test_default_gamma():
    got, wanted = (cls(**TIGHT).fit(3 * X + 1, y).predict(QUERY) for cls in (ours.SVR, svm.SVR))
    assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("cls", "peer", "settings"),
    [(ours.SVR, svm.SVR, TIGHT), (ours.KernelRidge, kernel_ridge.KernelRidge, {})],
)
def test_precomputed_kernels(cls, peer, settings):
    K = rbf_kernel(X)
    got, wanted = (cross_val_score(c(kernel="precomputed", **settings), K, y) for c in (cls, peer))
    assert_allclose(got, wanted, atol=1e-5)
    with pytest.raises(ValueError, match="square"):
        cls(kernel="precomputed").fit(X, y)


def test_kernel_ridge_cv_is_a_grid_search():
    alphas, peer = [1e-5, 0.03, 3.0], kernel_ridge.KernelRidge(kernel="rbf", gamma=0.05)
    search = GridSearchCV(peer, {"alpha": alphas}, cv=4, scoring="neg_mean_squared_error").fit(X, Y)
    got = ours.KernelRidgeCV(alphas, cv=4, gamma=0.05).fit(X, Y)
    assert got.alpha_ == search.best_params_["alpha"]
    assert_allclose(got.mse_path_.mean(axis=1), -search.cv_results_["mean_test_score"], rtol=1e-5)
    assert_allclose(got.predict(QUERY), search.predict(QUERY), atol=1e-7)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (ours.LinearRegression(tol=0.1), "tol=0.1"),
        (ours.RidgeCV(cv=3, alpha_per_target=True), "alpha_per_target=True"),
        (ours.ElasticNetCV(l1_ratio=[0, 1]), "l1_ratio must be"),
        (ours.TweedieRegressor(power=0.5), "power=0.5"),
        (ours.TweedieRegressor(link="logit"), "link must be"),
        (ours.SVR(kernel="sigmoid"), "kernel='sigmoid'"),
        (ours.SVR(gamma=-1), "gamma must be"),
        (ours.KernelRidge(kernel_params={"a": 1}), "kernel_params"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)


@pytest.mark.parametrize("estimator", [ours.Ridge, ours.Lasso, ours.KernelRidge])
def test_fresh_estimators_with_other_alphas_compile_nothing(estimator):
    estimator(alpha=0.5).fit(X, Y).predict(QUERY)
    with compilations() as names:
        for alpha in np.logspace(-2, 1, 20):
            estimator(alpha=alpha).fit(X, Y).predict(QUERY)
    assert not names


def test_a_kernel_that_scikit_learn_does_not_name_takes_the_lengthscale_of_rbf():
    X, y, _ = table()
    fitted = ours.KernelRidge(kernel="matern", gamma=0.125).fit(X, y)
    K = Matern(length_scale=2.0, nu=kernels.Matern().nu)(X)
    peer = kernel_ridge.KernelRidge(kernel="precomputed").fit(K, y)
    assert_allclose(fitted.predict(X), peer.predict(K), rtol=1e-7)
