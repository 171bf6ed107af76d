"""Searches in which some hyperparameters are fixed or bounded."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jaxreg
from jaxreg import GaussianProcess
from jaxreg.core.limits import Interval
from jaxreg.kernels import RBF, Linear, Periodic
from jaxreg.solvers import lbfgs
from tests.support import D, N, table

pytestmark = [
    pytest.mark.xdist_group("gp"),
    pytest.mark.filterwarnings("ignore:The optimal value found"),
]

X, Y, W = table()
QUERY = table(seed=1)[0]


def squares(x, inputs):
    A, b = inputs
    value = jnp.sum((A @ x - b) ** 2) / 2
    return value, 1e-15 * value


def test_bounded_lbfgs_solves_bounded_least_squares():
    rng = np.random.default_rng(0)
    for _ in range(30):
        A, b = rng.normal(size=(12, 8)) + rng.normal(size=(12, 1)), 3 * rng.normal(size=12)
        low = rng.choice([-np.inf, -0.5, 0], 8)
        high = rng.choice([0.1, 1, np.inf], 8)
        stop = np.float64(1e-8), np.int32(500)
        problem = lbfgs.Problem(squares, (A, b), *stop, Interval(low, high))
        end = lbfgs.minimise(problem, np.clip(rng.normal(size=8), low, high))
        assert end.info.converged
        assert_allclose(end.x, lsq_linear(A, b, (low, high), "bvls").x, atol=1e-6)


def test_the_evidence_search_matches_scikit_learn_within_limits():
    bounds = {"lengthscale": (1, [2, 50, 50, 50, 50]), "variance": (None, 4)}
    model = GaussianProcess(
        RBF(3.0), 0.02, optimize=True, per_feature=True, fixed="noise", bounds=bounds
    )
    fitted = model.fit(X, Y)
    ends = [(1, 2)] + [(1, 50)] * 4
    kernel = kernels.ConstantKernel(1, (1e-9, 4)) * kernels.RBF(np.full(D, 2.0), ends)
    peer = GaussianProcessRegressor(kernel, alpha=0.02).fit(X, Y)
    assert_allclose(fitted.log_evidence, peer.log_marginal_likelihood_value_, atol=1e-4)
    assert_allclose(fitted.kernel.kernel.lengthscale, peer.kernel_.k2.length_scale, rtol=1e-3)
    assert fitted.noise == 0.02 and 4 - 1e-12 < fitted.kernel.variance <= 4


def test_bad_limits_are_named():
    for limits, message in [
        ({"fixed": "period"}, "no hyperparameter 'period'; it has .*kernel.lengthscale"),
        ({"fixed": {"noise": 0.1}}, "Name the hyperparameters"),
        ({"bounds": (0, 1)}, "must map names"),
        ({"bounds": {"noise": 1}}, "must map names"),
        ({"bounds": {"noise": (2, 1)}}, "low <= high"),
        ({"bounds": {"noise": (np.nan, 1)}}, "low <= high"),
        ({"bounds": {"noise": (-2, 0)}}, "leave no room"),
        ({"bounds": {"lengthscale": ([1, 2], 3)}}, "do not fit its shape"),
        ({"bounds": {"noise": (1, 2)}, "fixed": "noise"}, "not tuned"),
    ]:
        with pytest.raises(ValueError, match=message):
            GaussianProcess(RBF(), optimize=True, **limits).fit(X, Y)
        with pytest.raises(ValueError, match=message):
            jaxreg.tune(GaussianProcess(RBF()), X, Y, **limits)
    with pytest.raises(ValueError, match="fixed needs optimize"):
        GaussianProcess(fixed="noise").fit(X, Y)


def test_limits_are_saved(tmp_path):
    model = GaussianProcess(optimize=True, fixed="noise", bounds={"lengthscale": ([1, 2], None)})
    jaxreg.save(model, tmp_path / "model.jaxreg")
    loaded = jaxreg.replace(jaxreg.load(tmp_path / "model.jaxreg"), {"noise": 1.0})
    assert (loaded.fixed, loaded.bounds) == (model.fixed, model.bounds)


@pytest.mark.thorough
def test_a_mixed_kernel_keeps_its_period_and_the_variance_of_a_term():
    y = np.sin(np.pi * X[:, 0]) + np.cos(X[:, 1]) + X[:, 4] + 0.05 * QUERY[:, 0]
    kernel = 1.0 * Periodic(period=2.0).on(0) + 1.0 * RBF().on([1, 3]) + 0.7 * Linear().on(-1)
    limits = {"fixed": ["period", "kernel.right.variance"], "bounds": {"noise": (0.01, 1)}}
    fitted = GaussianProcess(kernel, optimize=True, per_feature=True, **limits).fit(X, y)
    terms = fitted.kernel.kernel
    assert fitted.kernel.variance == 1 and terms.right.variance == 0.7
    assert terms.left.left.kernel.kernel.period == 2
    assert_allclose(fitted.noise, 0.01, rtol=1e-12)
    useful, idle = terms.left.right.kernel.kernel.lengthscale
    assert idle > 10 * useful


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*jitter")
def test_a_noise_fixed_at_0_interpolates_in_float32():
    x = np.linspace(0, 1, N, dtype="f4")[:, None]
    fitted = GaussianProcess(noise=0.0, optimize=True, fixed="noise").fit(x, np.sin(6 * x[:, 0]))
    assert fitted.noise == 0
    assert_allclose(fitted.predict(x), np.sin(6 * x[:, 0]), atol=0.01)


@pytest.mark.derivatives
def test_the_search_has_derivatives_in_a_fixed_value_and_beside_a_bound():
    def outputs(t):
        limits = {"fixed": "noise", "bounds": {"lengthscale": (None, 2.5)}}
        model = GaussianProcess(RBF(), 0.05 + t, optimize=True, tol=1e-11, **limits)
        fitted = model.fit(X, Y + t * QUERY[:, 0], W)
        found = fitted.predict(QUERY).sum(), fitted.log_evidence, fitted.kernel.variance
        return jnp.stack([*found, fitted.kernel.kernel.lengthscale])

    both = jax.jit(jax.jacrev(lambda t: (outputs(t),) * 2, has_aux=True))
    (slopes, at_0), (_, ahead), (_, behind) = map(both, (0.0, 1e-5, -1e-5))
    assert_allclose(at_0[-1], 2.5)
    assert_allclose(slopes, (ahead - behind) / 2e-5, rtol=1e-4, atol=1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", [{}, {"optimizer": optax.lbfgs()}], ids=["adam", "lbfgs"])
def test_tune_reaches_the_evidence_of_scikit_learn_within_limits(optimizer):
    model = GaussianProcess(1.0 * RBF(np.full(D, 9.0)), 0.02)
    limits = {"fixed": "noise", "bounds": {"lengthscale": (1, 7.3)}}
    tuned = jaxreg.tune(model, X, Y, metric="evidence", n_starts=2, **limits, **optimizer)
    kernel = 1.0 * kernels.RBF(np.full(D, 7.3), (1, 7.3))
    peer = GaussianProcessRegressor(kernel, alpha=0.02).fit(X, Y)
    assert_allclose(tuned.fitted.log_evidence, peer.log_marginal_likelihood_value_, atol=0.01)
    assert_array_equal(list(tuned.settings), ["kernel.kernel.lengthscale", "kernel.variance"])
    assert 7.3 - 1e-12 < tuned.model.kernel.kernel.lengthscale.max() <= 7.3


@pytest.mark.thorough
def test_tune_on_folds_stops_on_a_bound_that_float32_cannot_hold():
    data = X.astype("f4"), Y.astype("f4")
    tuned = jaxreg.tune(jaxreg.Ridge(1e3), *data, bounds={"alpha": (30.3, None)})
    assert 30.3 <= tuned.settings["alpha"] < 30.3001
