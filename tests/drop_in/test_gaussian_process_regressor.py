"""`GaussianProcessRegressor` against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn import gaussian_process
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import kernels as k

from jaxreg.sklearn import SVR, GaussianProcessRegressor
from tests.support import table

X, y, w = table()
QUERY = table(1)[0]
BOTH = GaussianProcessRegressor, gaussian_process.GaussianProcessRegressor
pytestmark = pytest.mark.xdist_group("gp-regressor")


def assert_same_predictions(got, wanted, query, atol):
    for wish in ("return_std", "return_cov"):
        pairs = zip(*(model.predict(query, **{wish: True}) for model in (got, wanted)), strict=True)
        for ours, theirs in pairs:
            assert ours.shape == theirs.shape
            assert_allclose(ours, theirs, atol=atol)


def test_the_defaults_are_scikit_learn_s():
    got, wanted = (cls().get_params() for cls in BOTH)
    assert got == wanted


@pytest.mark.thorough
def test_every_kind_of_kernel_has_the_same_evidence_and_posterior():
    seasons = k.ExpSineSquared(1.3, 2.0, periodicity_bounds="fixed") + k.WhiteKernel(0.2)
    kernel = (k.DotProduct(0.7) + k.WhiteKernel(0.1)) ** 2 + seasons * k.Matern(2.0, nu=1.5)
    kernel += 0.5 * k.RationalQuadratic(1.5, 0.8)
    Y = np.c_[y, 100 * X[:, 0] + 7]
    settings = {"alpha": w / 10, "optimizer": None, "normalize_y": True}
    got, wanted = (cls(kernel, **settings).fit(X[:, :1], Y) for cls in BOTH)
    assert_same_predictions(got, wanted, QUERY[:, :1], 1e-7)
    for name in ("L_", "alpha_", "y_train_", "log_marginal_likelihood_value_"):
        assert_allclose(getattr(got, name), getattr(wanted, name), atol=1e-9, err_msg=name)
    theta = kernel.theta + np.linspace(-0.5, 0.5, kernel.n_dims)
    results = (np.hstack(model.log_marginal_likelihood(theta, True)) for model in (got, wanted))
    assert_allclose(*results, rtol=1e-8)
    assert got.sample_y(QUERY[:, :1], 3).shape == (40, 2, 3)


def by_scipy(objective, theta, bounds):
    found = minimize(objective, theta, method="L-BFGS-B", jac=True, bounds=bounds)
    return found.x, found.fun


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings", [{}, {"n_restarts_optimizer": 2, "random_state": 0}, {"optimizer": by_scipy}]
)
def test_tuning_finds_the_same_kernel_within_its_bounds(settings):
    kernel = k.ConstantKernel() * k.RBF(np.ones(5), (0.1, 20)) + k.WhiteKernel()
    with pytest.warns(ConvergenceWarning, match="upper bound") as caught:
        got = GaussianProcessRegressor(kernel, normalize_y=True, **settings).fit(X, y)
    assert all("upper bound" in str(warning.message) for warning in caught)
    with pytest.warns(ConvergenceWarning):
        wanted = BOTH[1](kernel, normalize_y=True, **settings).fit(X, y)
    assert_allclose(got.kernel_.theta, wanted.kernel_.theta, atol=1e-3)
    assert_allclose(got.log_marginal_likelihood(), wanted.log_marginal_likelihood(), atol=1e-6)
    assert_same_predictions(got, wanted, QUERY, 1e-4)
    assert_allclose(kernel.theta, 0)


def test_an_unfitted_estimator_predicts_from_the_prior():
    got, wanted = (cls(k.RBF(2.0) + k.WhiteKernel(0.3), n_targets=2) for cls in BOTH)
    assert_same_predictions(got, wanted, QUERY, 1e-12)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (GaussianProcessRegressor(k.Matern(nu=1.0)), "nu must be"),
        (GaussianProcessRegressor(k.ExpSineSquared()), "not positive definite"),
        (GaussianProcessRegressor(k.RBF() ** 0.5), "whole number"),
        (GaussianProcessRegressor(k.PairwiseKernel()), "PairwiseKernel"),
        (GaussianProcessRegressor(k.WhiteKernel()), "Add a term"),
        (GaussianProcessRegressor("rbf"), "kernel must be"),
        (GaussianProcessRegressor(alpha=[1, 2]), "alpha must be"),
        (GaussianProcessRegressor(alpha=-1), "alpha must be"),
        (GaussianProcessRegressor(optimizer="adam"), "optimizer must be"),
        (GaussianProcessRegressor(n_targets=2), "n_targets=2"),
        (GaussianProcessRegressor(k.RBF(1, (1, np.inf)), n_restarts_optimizer=1), "finite"),
        (SVR(kernel=k.RBF() + k.WhiteKernel()), "WhiteKernel"),
    ],
)
def test_what_cannot_be_fitted_is_refused_by_name(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
