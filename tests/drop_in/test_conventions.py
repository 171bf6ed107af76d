"""What scikit-learn's tools expect of any estimator: sparse X, routing, warm starts, settings."""

import warnings

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import kernel_ridge, linear_model, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import get_tags

import jaxreg
from jaxreg import kernels, losses
from jaxreg import sklearn as ours
from tests.support import table

X, y, w = table(n=60)
GROUPS = np.arange(60) % 6
LABELS = np.c_[X[:, 0] > 0, np.digitize(X[:, 1], [-0.5, 0.5])]  # five indicators


@pytest.mark.parametrize(
    "estimator",
    [ours.RidgeCV(), ours.KernelRidge(), ours.DecisionTreeRegressor(max_depth=2)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_the_sparse_output_of_an_encoder_gives_the_dense_fit(estimator):
    sparse, dense = (
        make_pipeline(OneHotEncoder(sparse_output=choice), clone(estimator)).fit(LABELS, y)
        for choice in (True, False)
    )
    assert_allclose(sparse.predict(LABELS), dense.predict(LABELS))


def test_every_estimator_declares_that_it_takes_a_sparse_x():
    assert all(get_tags(getattr(ours, name)()).input_tags.sparse for name in ours.__all__)


def test_a_sparse_x_is_not_made_dense_beyond_the_budget():
    indicators = OneHotEncoder().fit_transform(np.arange(60)[:, None])
    with jaxreg.memory_budget(10_000), pytest.raises(MemoryError, match=r"SVR must make.*60 x 60"):
        ours.SVR().fit(indicators, y)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RidgeCV", {"cv": GroupKFold(3)}),
        ("LassoCV", {"cv": GroupKFold(2), "alphas": [1, 0.3, 0.1, 0.03, 0.01], "tol": 1e-12}),
    ],
)
def test_groups_and_weights_are_routed_through_a_pipeline(name, settings):
    with sklearn.config_context(enable_metadata_routing=True):
        got, wanted = (
            make_pipeline(getattr(module, name)(**settings).set_fit_request(sample_weight=True))
            for module in (ours, linear_model)
        )
        for pipeline in (got, wanted):
            pipeline.fit(X, y, sample_weight=w, groups=GROUPS)
    assert got[0].alpha_ == wanted[0].alpha_
    assert_allclose(got[0].coef_, wanted[0].coef_, atol=1e-6)
    for score in {"best_score_", "mse_path_"} & set(vars(wanted[0])):
        assert_allclose(getattr(got[0], score), getattr(wanted[0], score), atol=1e-6)


@pytest.mark.parametrize("weighted", [True, False])
def test_the_scorer_of_leave_one_out_gets_the_weights_that_it_asks_for(weighted):
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = get_scorer("neg_mean_absolute_error").set_score_request(sample_weight=weighted)
        got, wanted = (m.RidgeCV(scoring=scorer).fit(X, y, w) for m in (ours, linear_model))
    assert_allclose(got.best_score_, wanted.best_score_)


def test_a_row_of_weight_0_has_the_prediction_of_the_others():
    absent = np.r_[0, w[1:]]
    got = ours.RidgeCV([3.0, 1.0, 9.0], scoring="r2", store_cv_results=True).fit(X, y, absent)
    wanted = linear_model.Ridge(3.0).fit(X[1:], y[1:], w[1:]).predict(X[:1])
    assert_allclose(got.cv_results_[0, 0], wanted[0])


def test_metadata_are_refused_while_routing_is_off():
    with pytest.raises(ValueError, match=r"groups.*enable_metadata_routing"):
        ours.KernelRidgeCV(cv=GroupKFold(2)).fit(X, y, groups=GROUPS)


@pytest.mark.thorough
def test_a_warm_start_goes_on_from_the_last_fit():
    collinear = X + 3 * X[:, :1]
    wanted = linear_model.ElasticNet(0.01, tol=1e-14, max_iter=10**5).fit(collinear, y).coef_
    warm = ours.ElasticNet(0.01, tol=1e-12, warm_start=True).fit(collinear, y)
    assert warm.fitted_.info.n_iter > 0
    assert warm.fit(collinear, y).fitted_.info.n_iter == 0
    warm.set_params(alpha=1.0).fit(collinear, y).set_params(alpha=0.01).fit(collinear, y)
    assert_allclose(warm.coef_, wanted, atol=1e-5)
    with pytest.raises(ValueError, match=r"warm_start=True.*4 features"):
        warm.fit(X[:, :4], y)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        (ours.PoissonRegressor, np.exp(y)),
        (ours.HuberRegressor, y),
        (ours.MultiTaskLasso, np.c_[y, X[:, 1] - y]),
    ],
    ids=["glm", "huber", "multi-task"],
)
def test_a_warm_start_saves_steps_and_ends_at_the_same_fit(kind, targets):
    shifted = X + 3
    cold = kind(alpha=0.05, tol=1e-9).fit(shifted, targets)
    warm = clone(cold).set_params(warm_start=True).fit(shifted, targets).fit(shifted, targets)
    assert warm.fitted_.info.n_iter <= 1 and warm.fitted_.info.n_iter < cold.fitted_.info.n_iter
    for factor in (0.9, -300):
        warm.coef_ = factor * cold.coef_
        warm.fit(shifted, targets)
        assert_allclose(warm.predict(shifted), cold.predict(shifted), atol=1e-6)


def test_either_library_s_filter_catches_an_unfinished_fit():
    for category in (ConvergenceWarning, jaxreg.ConvergenceWarning):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", category)
            with pytest.raises(category, match="max_iter"):
                ours.SVR(max_iter=1).fit(X, y)


def test_a_search_sets_the_parameters_of_either_kind_of_kernel():
    def scores(estimator, name):
        search = GridSearchCV(estimator, {name: [0.5, 3.0]}, cv=4).fit(X, y)
        return search.cv_results_["mean_test_score"]

    wanted = scores(kernel_ridge.KernelRidge(kernel=RBF()), "kernel__length_scale")
    assert_allclose(scores(ours.KernelRidge(kernel=RBF()), "kernel__length_scale"), wanted)
    assert_allclose(scores(ours.KernelRidge(kernel=kernels.RBF()), "kernel__lengthscale"), wanted)


def test_nested_settings_are_listed_changed_and_checked():
    kernel = 2.0 * kernels.RBF() + kernels.Linear()
    model = ours.KernelModel(kernel=kernel, loss=losses.Quantile(0.3))
    model.set_params(kernel__left__kernel__lengthscale=4)
    assert model.get_params()["kernel__left__kernel__lengthscale"] == 4
    assert kernel.left.kernel.lengthscale == 1
    assert clone(model).set_params(**model.get_params()).kernel.left.variance == 2
    assert ours.SVR().set_params(kernel__nu=0.5, kernel=kernels.Matern()).kernel.nu == 0.5
    with pytest.raises(ValueError, match="no setting 'width'"):
        model.set_params(kernel__width=1)
    with pytest.raises(ValueError, match="variance must be positive"):
        model.set_params(kernel__left__variance=-1)
    with pytest.raises(ValueError, match="kernel is 'rbf', which has no settings"):
        ours.SVR().set_params(kernel__lengthscale=1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("peer", "settings"),
    [
        (svm.SVR, {"kernel": lambda A, B: (A @ B.T + 1) ** 2, "tol": 1e-9, "C": 0.01}),
        (
            kernel_ridge.KernelRidge,
            {"kernel": lambda a, b, c: (a @ b + c) ** 2, "kernel_params": {"c": 2}},
        ),
        (linear_model.LinearRegression, {"positive": True}),
    ],
    ids=["svr", "kernel-ridge", "positive"],
)
def test_functions_as_kernels_and_positive_least_squares(peer, settings):
    got, wanted = (cls(**settings).fit(X, y) for cls in (getattr(ours, peer.__name__), peer))
    assert_allclose(got.predict(X[:40] + 1), wanted.predict(X[:40] + 1), atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PoissonRegressor", {}),
        ("GammaRegressor", {"alpha": 0.1}),
        ("TweedieRegressor", {"power": 1.5, "alpha": 0}),
        ("TweedieRegressor", {}),
    ],
)
def test_the_generalised_linear_models_agree(name, settings):
    assert getattr(ours, name)().get_params() == getattr(linear_model, name)().get_params()
    amounts = np.exp(y / 3)
    got, wanted = (
        getattr(module, name)(**settings, solver="newton-cholesky", tol=1e-10).fit(X, amounts, w)
        for module in (ours, linear_model)
    )
    assert_allclose(np.r_[got.coef_, got.intercept_], np.r_[wanted.coef_, wanted.intercept_], 1e-6)
    assert_allclose(got.score(X, amounts, w), wanted.score(X, amounts, w))
