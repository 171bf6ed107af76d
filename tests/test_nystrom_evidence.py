"""Nyström ridge's evidence bound, against its formula in whole matrices and the exact evidence."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import kernels

import jaxreg
from jaxreg import GaussianProcess, NystromRidge
from jaxreg.kernels import RBF
from tests.support import D, N, col, table

pytestmark = pytest.mark.xdist_group("nystrom")

X, Y, W = table()
MODEL = NystromRidge(RBF(2.0), 0.1, 20, fit_intercept=True, tol=1e-11)


def titsias(fitted, X, y, noise):
    k, Z = kernels.RBF(2.0), np.asarray(fitted.centers)
    Q = k(X, Z) @ np.linalg.solve(k(Z), k(Z, X))
    normal = multivariate_normal(cov=Q + noise * np.eye(len(X)))
    return normal.logpdf(y - np.asarray(fitted.intercept)) - np.trace(k(X) - Q) / (2 * noise)


def test_the_bound_is_its_formula_and_lies_below_the_evidence():
    for seed, noise in enumerate([1e-3, 0.1, 10]):
        X, y, _ = table(seed)
        counts = np.random.default_rng(seed).integers(0, 4, N)
        fitted = jaxreg.replace(MODEL, {"alpha": noise}).fit(X, y, counts)
        copies = X.repeat(counts, 0), y.repeat(counts)
        assert_allclose(fitted.log_evidence, titsias(fitted, *copies, noise))
        exact = GaussianProcess(RBF(2.0), noise).fit(X, y - np.asarray(fitted.intercept), counts)
        assert fitted.log_evidence < exact.log_evidence


def test_the_bound_is_the_evidence_when_every_row_is_a_centre():
    w = W * (np.arange(N) < 15)  # so five centres only fill the array
    fitted = MODEL.fit(X, Y, w)
    exact = GaussianProcess(RBF(2.0), 0.1).fit(X, Y - np.asarray(fitted.intercept), w)
    assert_allclose(fitted.log_evidence, exact.log_evidence)


def test_a_fit_without_the_bound_says_so():
    model = jaxreg.replace(MODEL, {"std": False})
    with pytest.raises(AttributeError, match="std=True"):
        jax.eval_shape(lambda: model.fit(X, Y).log_evidence)
    with pytest.raises(ValueError, match="std=False"):
        jaxreg.tune(model, X, Y, metric="evidence")
    with pytest.raises(ValueError, match="cannot have bounds"):
        jaxreg.tune(MODEL, X, Y, metric="evidence", bounds={"centers": (0, 1)})


@pytest.mark.thorough
def test_the_bounds_of_several_targets_add_without_an_intercept():
    targets = np.stack([Y, X[:, 0]], axis=1)
    fitted = NystromRidge(RBF(2.0), 0.1, 20).fit(X, targets)
    one = jaxreg.replace(fitted, {"intercept": 0.0})
    assert_allclose(fitted.log_evidence, sum(titsias(one, X, y, 0.1) for y in targets.T))


def evidence(model, X, y, w):
    return model.fit(X, y, w).log_evidence


@pytest.mark.derivatives
def test_derivatives_match_finite_differences():
    model = NystromRidge(1.5 * RBF(np.full(D, 2.0)), 0.1, centers=X[:20] + 0.1, fit_intercept=True)
    inputs = model, X, Y, W * (np.arange(N) % 9 > 0)
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.uniform(size=np.shape(leaf)), inputs)

    def along(t):
        return evidence(*jax.tree.map(lambda leaf, d: leaf + t * d, inputs, direction))

    both = jax.jit(lambda t: jax.jvp(jax.value_and_grad(along), (t,), (1.0,)))
    ((value, slope), _), (ahead, (_, curvature)), (beyond, _) = map(both, (0.0, 1e-7, 2e-7))
    assert_allclose(slope, (ahead[0] - value) / 1e-7, rtol=1e-4)
    assert_allclose(curvature, (beyond[1] - ahead[1]) / 1e-7, rtol=1e-4)
    assert np.isnan(both(np.nan)[0][0])


@pytest.mark.thorough
def test_the_gradient_on_100_000_rows_holds_only_tiles():
    n, m = 100_000, 256
    model = NystromRidge(RBF(np.ones(D)), centers=table(n=m)[0], fit_intercept=True)
    data = (jax.ShapeDtypeStruct(shape, np.float64) for shape in [(n, D), (n,), (n,)])
    compiled = jax.jit(jax.grad(evidence)).lower(model, *data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * n * m / 4


@pytest.mark.thorough
def test_tuning_learns_the_noise_and_moves_the_centres_in_any_units():
    rng = np.random.default_rng(0)
    x = col(rng.uniform(0, 1e4, 300)).astype("f4")
    truth = np.sin(x[:, 0] / 800)
    y = (truth + 0.1 * rng.normal(size=300)).astype("f4")
    model = NystromRidge(1.0 * RBF(1e3), 1.0, centers=x[x[:, 0] < 5e3][:10])
    tuned = jaxreg.tune(model, x, y, metric="evidence", max_iter=200, patience=50)
    assert np.std(model.fit(x, y).predict(x) - truth) > 0.3
    assert np.std(tuned.fitted.predict(x) - truth) < 0.04
    assert_allclose(tuned.settings["alpha"], 0.01, rtol=0.3)
    assert_allclose(-tuned.loss * 300, tuned.fitted.log_evidence, rtol=1e-3)
    assert_array_equal(tuned.fitted.centers, tuned.settings["centers"].astype("f4"))
