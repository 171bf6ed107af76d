"""`KernelModel` under each kind of loss. The contract suite covers it under a quantile's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm

import jaxreg
from jaxreg import KernelModel, losses
from jaxreg.core.hyper import POSITIVE, Hyper, hyper
from jaxreg.kernels import RBF
from tests.support import N, choices, padded, table

KERNEL = RBF(2.0)
QUERY = table(seed=1)[0]
EXACT = {"tol": 1e-11}


class LogCosh(losses.Loss):
    def __call__(self, residual):
        return jnp.logaddexp(residual, -residual)


class Lopsided(losses.PiecewiseLinear):
    epsilon: Hyper = hyper(POSITIVE, 0.2)
    above: Hyper = hyper(POSITIVE, 2.0)

    def pieces(self):
        return losses.Pieces(below=0.5, above=self.above, epsilon=self.epsilon)


def gram(X, Z):
    return np.exp(-np.sum((X[:, None] - Z[None]) ** 2, axis=2) / 8)


def residuals(fitted, X, y):
    centers, coef = (np.asarray(a, float) for a in (fitted.centers, fitted.coef))
    return y - gram(X, centers) @ coef - float(fitted.intercept)


def gap(fitted, X, y, w, alpha, below, above, epsilon=0.0):
    """The duality gap for a unit of weight, after checking that the coefficients are feasible."""
    u, r = alpha * np.asarray(fitted.coef, float), residuals(fitted, X, y)
    rounding = 20 * np.finfo(fitted.coef.dtype).eps
    assert np.all((-(below + rounding) * w <= u) & (u <= (above + rounding) * w))
    assert abs(u.sum()) <= rounding * w.sum()
    loss = np.where(r > 0, above, below) * np.maximum(np.abs(r) - epsilon, 0)
    return np.sum(w * loss - u * r + epsilon * np.abs(u)) / w.sum()


def awkward(seed):
    """A table with outliers, ties or rows of weight 0, and an alpha."""
    X, y, w = table(seed)
    rng = np.random.default_rng(seed)
    if seed % 3 == 0:
        y[:3] += 1e3
    if seed % 3 == 1:
        X, y = np.round(X / 2), np.round(y)
    return X, y, w * (rng.random(N) < 0.8), 10 ** rng.uniform(-2, 2)


@pytest.mark.xdist_group("kernel-model")
@pytest.mark.parametrize("level", [0.01, 0.3, 0.5, 0.9])
def test_a_quantile_has_no_duality_gap(level):
    for seed in range(6):
        X, y, w, alpha = awkward(seed)
        fitted = KernelModel(KERNEL, losses.Quantile(level), alpha, **EXACT).fit(X, y, w)
        assert gap(fitted, X, y, w, alpha, 1 - level, level) < 1e-10
        r = residuals(fitted, X, y)
        assert w[r < -1e-9].sum() - 1e-9 <= level * w.sum() <= w[r < 1e-9].sum() + 1e-9


@pytest.mark.xdist_group("kernel-model")
def test_an_unfinished_quantile_warns_and_is_no_worse_than_a_constant():
    X, y, _ = table()
    loss = losses.Quantile(0.9)
    with pytest.warns(jaxreg.ConvergenceWarning, match="max_iter"):
        fitted = KernelModel(KERNEL, loss, 0.01, max_iter=1, **EXACT).fit(X, y)

    def pinball(r):
        return np.maximum(0.9 * r, -0.1 * r).sum()

    assert pinball(residuals(fitted, X, y)) <= min(pinball(y - c) for c in y) + 1e-9


@pytest.mark.xdist_group("kernel-huber")
@pytest.mark.parametrize("delta", [1e-3, 0.2, 1e4])
def test_hubers_coefficients_are_its_clipped_residuals(delta):
    for seed in range(6):
        X, y, w, alpha = awkward(seed)
        fitted = KernelModel(KERNEL, losses.Huber(delta), alpha).fit(X, y, w)
        pull = w * np.clip(residuals(fitted, X, y), -delta, delta)
        assert fitted.info.converged
        assert_allclose(alpha * np.asarray(fitted.coef), pull, atol=1e-6 * np.abs(pull).max())
        assert abs(pull.sum()) < 1e-6 * np.abs(pull).sum()


@pytest.mark.xdist_group("kernel-huber")
def test_a_smooth_loss_on_one_row_and_with_too_few_steps():
    X, y, _ = table()
    fitted = KernelModel(KERNEL, losses.Huber()).fit(*padded(X[:1], y[:1]))
    assert_allclose(residuals(fitted, QUERY, y[0]), 0, atol=1e-12)
    with pytest.warns(jaxreg.ConvergenceWarning, match="max_iter"):
        KernelModel(KERNEL, losses.Huber(0.01), 0.01, max_iter=1).fit(X, y)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="loss must be a loss"):
        KernelModel(loss="huber")
    with pytest.raises(ValueError, match="n_centers must be an integer"):
        KernelModel(n_centers=0)

    class Concave(losses.PiecewiseLinear):
        def pieces(self):
            return losses.Pieces(below=-0.5, above=1.0, epsilon=0.0)

    with pytest.raises(ValueError, match="pieces of Concave must be zero or positive"):
        KernelModel(loss=Concave())


@pytest.mark.thorough
def test_work_beyond_the_budget_is_refused():
    X, y, _ = table(n=400)
    with jaxreg.memory_budget(1e6):
        with pytest.raises(MemoryError, match="Set n_centers"):
            KernelModel(KERNEL, losses.Huber()).fit(X, y)
        with pytest.raises(MemoryError, match="Lower n_centers"):
            KernelModel(KERNEL, losses.Huber(), n_centers=200).fit(X, y)


@pytest.mark.thorough
def test_two_losses_are_kernel_ridge_and_svr():
    X, y, w = table()
    ridge = jaxreg.KernelRidge(KERNEL, 0.1, fit_intercept=True).fit(X, y, w)
    fitted = KernelModel(KERNEL, losses.Squared(), 0.1).fit(X, y, w)
    assert_allclose(fitted.predict(QUERY), ridge.predict(QUERY), atol=1e-9)
    assert fitted.info.n_iter == 1

    peer = svm.SVR(gamma=1 / 8, C=10, epsilon=0.2, tol=1e-10).fit(X, y, w)
    fitted = KernelModel(KERNEL, losses.EpsilonInsensitive(0.2), 0.1, **EXACT).fit(X, y, w)
    assert_allclose(fitted.predict(QUERY), peer.predict(QUERY), atol=1e-5)
    assert fitted.size == len(peer.support_)


@pytest.mark.thorough
def test_an_expectile_and_a_users_losses_meet_their_conditions():
    X, y, w = table()
    slopes = [
        (losses.Expectile(0.9), lambda r: np.where(r > 0, 1.8, 0.2) * r),
        (LogCosh(), np.tanh),
    ]
    for loss, slope in slopes:
        fitted = KernelModel(KERNEL, loss, 0.1).fit(X, y, w)
        assert_allclose(0.1 * fitted.coef, w * slope(residuals(fitted, X, y)), atol=1e-7)
    fitted = KernelModel(KERNEL, Lopsided(), 0.1, **EXACT).fit(X, y, w)
    rows = gram(np.asarray(fitted.centers), X).argmax(axis=1)  # the support vectors come first
    assert fitted.size < N
    assert gap(fitted, X[rows], y[rows], w[rows], 0.1, below=0.5, above=2.0, epsilon=0.2) < 1e-10


@pytest.mark.thorough
@pytest.mark.parametrize("loss", [losses.Huber(0.2), losses.Quantile(0.7)], ids=["huber", "0.7"])
def test_with_every_row_a_centre_the_fit_is_the_exact_one(loss):
    X, y, w = table()
    exact = KernelModel(KERNEL, loss, 0.3, **EXACT).fit(X, y, w)
    fitted = KernelModel(KERNEL, loss, 0.3, n_centers=100, **EXACT).fit(X, y, w)
    assert fitted.centers.shape == X.shape
    assert_allclose(fitted.predict(QUERY), exact.predict(QUERY), atol=1e-6)


@pytest.mark.thorough
def test_working_sets_and_newton_find_a_quantile_in_float32():
    """The product of K with the centre is 10,000 times the targets, and must not be formed."""
    X, y, w = (a.astype(np.float32) for a in table(n=400, d=2))
    few = {"working_set_rows": 64, "undivided_rows": 64, "costs": None}
    with choices(svr=few), jax.enable_x64(False):
        fitted = KernelModel(KERNEL, losses.Quantile(0.95), 0.005).fit(X, y, w)
    assert fitted.info.converged
    assert gap(fitted, *(a.astype(float) for a in (X, y, w)), 0.005, 0.05, 0.95) < 2e-5


@pytest.mark.derivatives
@pytest.mark.parametrize(
    "model",
    [
        KernelModel(KERNEL, losses.Huber(0.2), 0.3, **EXACT),
        KernelModel(KERNEL, Lopsided(), 0.3, **EXACT),
        KernelModel(KERNEL, losses.Quantile(0.7), 0.3, n_centers=20, **EXACT),
    ],
    ids=["smooth", "a user's pieces", "centres"],
)
def test_gradients_match_finite_differences(model):
    def score(model, X, y, w):
        return jnp.sum(jnp.sin(model.fit(X, y, w).predict(QUERY)))

    inputs, rng, h = (model, *table()), np.random.default_rng(0), 1e-5
    evaluate = jax.jit(jax.value_and_grad(lambda inputs: score(*inputs)))
    leaves, tree = jax.tree.flatten(inputs)
    for i, slope in enumerate(jax.tree.leaves(evaluate(inputs)[1])):
        direction = rng.normal(size=np.shape(slope))
        ahead, behind = (
            evaluate(tree.unflatten([*leaves[:i], leaves[i] + t * direction, *leaves[i + 1 :]]))[0]
            for t in (h, -h)
        )
        assert_allclose(np.vdot(slope, direction), (ahead - behind) / (2 * h), rtol=1e-4, atol=1e-5)
