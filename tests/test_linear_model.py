"""`LinearModel` and its estimators, against other libraries and the conditions for a minimum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import linear_model
from sklearn.utils.estimator_checks import check_estimator

import jaxreg
from jaxreg import LinearModel, extend, losses, penalties, sklearn
from tests.support import D, N, choices, table

X, Y, W = table()
SPOILED = Y + 30 * (np.arange(N) < 3)
TARGETS = np.column_stack([Y, 3 * X[:, 0] - X[:, 1] + np.cos(Y)])
smooth_case = pytest.mark.xdist_group("linear-model")
piecewise_case = pytest.mark.xdist_group("quantile")


def residuals(fitted, X=X, y=Y):
    return y - X @ np.asarray(fitted.coef, float) - np.asarray(fitted.intercept, float)


def descent(slopes, X=X, w=W):
    """Minus the mean loss's gradient in the coefficients. That in the intercept must be 0."""
    assert_allclose(np.average(slopes, axis=0, weights=w), 0, atol=1e-7)
    return (X.T * w) @ slopes / w.sum()


def assert_subgradient(pull, coef, slope):
    """`pull` balances a penalty that has this slope in |coef|."""
    assert_allclose(pull[coef != 0], (slope * np.sign(coef))[coef != 0], atol=1e-7)
    assert np.all((np.abs(pull) <= slope + 1e-7)[coef == 0])


def pinball(r, level, w=W):
    return np.average(np.maximum(level * r, (level - 1) * r), weights=w)


def awkward_tables():
    """By name, X, y and w that float32 holds exactly."""
    rows = np.arange(N)
    tables = {
        "a repeated column": (X[:, [0, 0, 1, 2, 3]], Y, W),
        "constant columns": (X * [1, 1, 1, 0, 0] + [0, 0, 0, 7, 0], Y, W),
        "nearly collinear": (X[:, :1] + X * [0, 1e-2, 1, 1, 1], Y, W),
        "mixed units": (X * np.logspace(-3, 3, D), Y, W),
        "far from 0": (X + 100, Y + 100, W),
        "far outliers": (X, Y + 1e7 * (rows < 2), W),
        "ties": (X > 0, np.round(Y), np.ones(N)),
        "an exact fit": (X, X @ np.arange(D), W),
        "uneven weights": (X, Y, np.logspace(-3, 3, N)),
    }
    return {
        name: [array.astype(np.float32).astype(float) for array in arrays]
        for name, arrays in tables.items()
    }


# Smooth losses.


@smooth_case
def test_huber_with_a_sparse_group_penalty_meets_its_conditions():
    alpha, ratio = 0.04, 0.6
    penalty = penalties.SparseGroupLasso(2, alpha, l1_ratio=ratio)
    fitted = LinearModel(losses.Huber(0.3), penalty).fit(X, SPOILED, W)
    coef = np.asarray(fitted.coef)
    pull = descent(np.clip(residuals(fitted, y=SPOILED), -0.3, 0.3))
    assert_array_equal(coef != 0, [True, True, True, False, False])
    for group in (slice(0, 2), slice(2, 4)):
        norm_slope = alpha * (1 - ratio) * np.sqrt(2) * coef[group] / np.linalg.norm(coef[group])
        assert_subgradient(pull[group] - norm_slope, coef[group], alpha * ratio)
    assert abs(pull[4]) < alpha and not fitted.is_local and fitted.scale is None


@smooth_case
def test_an_unfinished_fit_warns():
    model = LinearModel(losses.Huber(0.01), penalties.SparseGroupLasso(2, 1e-4), max_iter=1)
    with pytest.warns(jaxreg.ConvergenceWarning):
        fitted = model.fit(X, SPOILED, W)
    assert fitted.info.status == jaxreg.Status.MAX_ITER and fitted.info.optimality > 1e-9


@pytest.mark.thorough
@pytest.mark.xdist_group("huber-regressor")
def test_huber_regressor_is_scikit_learn_s():
    own = sklearn.HuberRegressor(alpha=2.0, tol=1e-10).fit(X, SPOILED, W)
    peer = linear_model.HuberRegressor(alpha=2.0, tol=1e-12, max_iter=1000).fit(X, SPOILED, W)
    for name in ("coef_", "intercept_", "scale_", "outliers_"):
        assert_allclose(getattr(own, name), getattr(peer, name), atol=1e-4)
    with pytest.raises(ValueError, match="epsilon must be at least 1"):
        sklearn.HuberRegressor(epsilon=0.5).fit(X, Y)


@pytest.mark.thorough
@pytest.mark.xdist_group("huber-regressor")
def test_huber_with_a_scale_on_awkward_tables_and_in_float32():
    model = LinearModel(losses.Huber(1.35), penalties.L2(1e-3), fit_scale=True)
    for name, (X, y, w) in awkward_tables().items():
        fitted = model.fit(X, y, w)
        r, scale = residuals(fitted, X, y), float(fitted.scale)
        if name != "an exact fit":  # whose scale is 0
            slopes = np.clip(r / scale, -1.35, 1.35)
            pull = descent(slopes, X - X.mean(axis=0), w) - 1e-3 * np.asarray(fitted.coef)
            assert np.all(np.abs(pull) <= 1e-7 * (1 + X.std(axis=0))), name
            # The slope in the scale is 0, unless a few heavy rows are met and take the scale to 0.
            scale_slope = 1 - np.average(slopes**2, weights=w)
            assert abs(scale_slope) < 1e-7 or (scale < 1e-7 and scale_slope > 0), name
        rough = model.fit(*(array.astype(np.float32) for array in (X, y, w)))
        assert_allclose(residuals(rough, X, y), r, atol=2e-3, err_msg=name)


@pytest.mark.thorough
def test_multi_task_lasso_is_scikit_learn_s():
    own = sklearn.MultiTaskLasso(0.2, tol=1e-10).fit(X, TARGETS, W)
    peer = linear_model.MultiTaskLasso(0.2, tol=1e-14).fit(X, TARGETS)
    assert not np.allclose(own.coef_, peer.coef_)  # the weights count
    own.fit(X, TARGETS)
    assert_allclose(own.coef_, peer.coef_, atol=1e-8)
    assert_allclose(own.predict(X), peer.predict(X), atol=1e-8)
    assert_array_equal(own.coef_ == 0, peer.coef_ == 0)
    assert (peer.coef_ == 0).any()


@pytest.mark.thorough
def test_positive_ridge_is_non_negative_least_squares():
    own = sklearn.Ridge(3.0, positive=True).fit(X, Y, W)
    root, centred = np.sqrt(W), X - np.average(X, axis=0, weights=W)
    rows = np.vstack([root[:, None] * centred, np.sqrt(3) * np.eye(D)])
    expected, _ = optimize.nnls(rows, np.pad(root * Y, (0, D)))
    assert_allclose(own.coef_, expected, atol=1e-8)
    assert own.coef_[2] == 0
    peer = linear_model.Ridge(3.0, positive=True, tol=1e-10).fit(X, Y, W)
    assert_allclose(own.predict(X), peer.predict(X), atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_group_lasso_on_a_wide_table_meets_its_conditions(form):
    X, y, w = table(d=60)
    labels, alpha = np.arange(60) % 20, 0.05
    with choices(lasso={"least_new_columns": 8, "capacity_growth": 4.0}):
        own = sklearn.GroupLasso(labels, alpha, tol=1e-10).fit(form(X), y, w)
    pull = descent(y - own.predict(X), X, w).reshape(3, 20) / (alpha * np.sqrt(3))
    coef = own.coef_.reshape(3, 20)
    kept = coef.any(axis=0)
    assert 3 <= kept.sum() < 20
    assert_allclose(pull[:, kept], coef[:, kept] / np.linalg.norm(coef[:, kept], axis=0), atol=1e-6)
    assert np.all(np.linalg.norm(pull[:, ~kept], axis=0) <= 1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("penalty", "falls_from"), [(penalties.MCP(0.2, 4), 0), (penalties.SCAD(0.2, 4), 0.2)]
)
def test_a_non_convex_fit_is_stationary_and_says_that_it_is_local(penalty, falls_from, tmp_path):
    fitted = LinearModel(penalty=penalty).fit(X, Y, W)
    coef = np.asarray(fitted.coef)
    slope = np.interp(np.abs(coef), [falls_from, 0.8], [0.2, 0])
    assert_subgradient(descent(residuals(fitted)), coef, slope)
    assert (coef == 0).any() and (slope == 0).any() and ((slope > 0) & (slope < 0.2)).any()
    jaxreg.save(fitted, tmp_path / "fit.jaxreg")
    loaded = jaxreg.load(tmp_path / "fit.jaxreg")
    assert loaded.is_local and "this fit is local" in str(loaded.summary())


@pytest.mark.thorough
def test_a_non_convex_fit_is_stationary_in_the_columns_beyond_its_first_working_set():
    X, y, w = table(d=60)
    with choices(lasso={"least_new_columns": 24}):
        fitted = LinearModel(penalty=penalties.MCP(0.03, 4)).fit(X, y, w)
    coef = np.asarray(fitted.coef)
    slope = np.interp(np.abs(coef), [0, 0.12], [0.03, 0])
    assert_subgradient(descent(residuals(fitted, X, y), X, w), coef, slope)
    assert fitted.info.n_iter > 1 and coef.any()


@pytest.mark.thorough
def test_bounded_expectiles_of_two_targets_without_an_intercept():
    lower, upper = np.array([-np.inf, -0.5, 0.2, -1, -1]), 1.0
    model = LinearModel(losses.Expectile(0.8), penalties.Bounds(lower, upper), fit_intercept=False)
    fitted = model.fit(X, TARGETS, W)
    for y, coef in zip(TARGETS.T, np.asarray(fitted.coef).T, strict=True):
        root = np.sqrt(W * np.where(y > X @ coef, 0.8, 0.2))
        best = optimize.lsq_linear(root[:, None] * X, root * y, (lower, upper), "bvls")
        assert_allclose(coef, best.x, atol=1e-7)
        assert best.active_mask.any()
    assert not np.any(fitted.intercept)


# Piecewise-linear losses.


@pytest.mark.thorough
@pytest.mark.xdist_group("quantile-regressor")
@pytest.mark.parametrize(("level", "alpha"), [(0.5, 0), (0.9, 0.03), (0.02, 0.001)])
def test_quantile_regressor_is_scikit_learn_s(level, alpha):
    own = sklearn.QuantileRegressor(quantile=level, alpha=alpha).fit(X, SPOILED, W)
    peer = linear_model.QuantileRegressor(quantile=level, alpha=alpha).fit(X, SPOILED, W)
    assert_allclose(own.predict(X), peer.predict(X), atol=1e-8)
    assert_array_equal(own.coef_ == 0, peer.coef_ == 0)


@pytest.mark.thorough
@pytest.mark.xdist_group("quantile-regressor")
@pytest.mark.parametrize(("dtype", "slack"), [(np.float64, 1e-8), (np.float32, 1e-4)])
@pytest.mark.parametrize("alpha", [0, 0.01])
def test_quantiles_of_awkward_tables_reach_the_linear_program_s_minimum(dtype, slack, alpha):
    model = LinearModel(losses.Quantile(0.7), penalties.L1(alpha))
    for name, (X, y, w) in awkward_tables().items():
        fitted = model.fit(*(array.astype(dtype) for array in (X, y, w)))
        peer = linear_model.QuantileRegressor(quantile=0.7, alpha=alpha).fit(X, y, w)
        excess = pinball(residuals(fitted, X, y), 0.7, w) - pinball(y - peer.predict(X), 0.7, w)
        excess += alpha * (np.abs(np.asarray(fitted.coef)).sum() - np.abs(peer.coef_).sum())
        assert excess <= slack, name


@pytest.mark.thorough
def test_a_flat_loss_within_bounds_solves_its_linear_program_for_each_target():
    model = LinearModel(losses.EpsilonInsensitive(0.1), penalties.Bounds(-0.3, [2, 0.5, 2, 2, 2]))
    fitted = model.fit(X, TARGETS, W)
    A = np.column_stack([X, np.ones(N)])
    bounds = [(-0.3, top) for top in (2, 0.5, 2, 2, 2)] + [(None, None)] + [(0, None)] * N
    for target, y in enumerate(TARGETS.T):
        sides = np.block([[A, -np.eye(N)], [-A, -np.eye(N)]]), np.concatenate([y, -y]) + 0.1
        best = optimize.linprog(np.pad(W, (D + 1, 0)), *sides, bounds=bounds).x
        assert_allclose(fitted.coef[:, target], best[:D], atol=1e-8)
        assert_allclose(fitted.intercept[target], best[D], atol=1e-8)
    assert fitted.coef[1, 0] == 0.5 and fitted.coef[2, 0] == -0.3


@piecewise_case
def test_a_quantile_with_the_elastic_net_has_multipliers_that_prove_it():
    fitted = LinearModel(losses.Quantile(0.3), penalties.ElasticNet(0.1)).fit(X, Y, W)
    r, coef = residuals(fitted), np.asarray(fitted.coef)
    on_kink, slopes = np.abs(r) < 1e-8, np.where(r > 0, 0.3, -0.7)
    A = np.column_stack([X[:, coef != 0], np.ones(N)]).T * W / W.sum()
    wanted = np.append(0.05 * (np.sign(coef) + coef)[coef != 0], 0)
    slopes[on_kink] = np.linalg.lstsq(A[:, on_kink], wanted - A @ (slopes * ~on_kink), None)[0]
    assert np.all((slopes >= -0.7) & (slopes <= 0.3)) and (coef == 0).any()
    assert_subgradient(descent(slopes) - 0.05 * coef, coef, 0.05)


# A user's own parts.


class LogCosh(extend.Loss):
    width: extend.Hyper = extend.hyper(extend.POSITIVE, 1.0)

    def __call__(self, residual):
        return self.width * jnp.logaddexp(residual / self.width, -residual / self.width)


class Roughness(extend.Penalty):
    """It couples neighbours, so it is not separable."""

    alpha: extend.Hyper = extend.hyper(extend.NON_NEGATIVE, 1.0)

    def __call__(self, coef):
        return self.alpha * jnp.sum(jnp.diff(coef) ** 2) / 2

    def prox(self, point, step):
        differences = jnp.diff(jnp.eye(len(point)), axis=0)
        matrix = jnp.eye(len(point)) + jnp.max(step) * self.alpha * differences.T @ differences
        return jnp.linalg.solve(matrix, point)


class Lopsided(extend.PiecewiseLinear):
    def pieces(self):
        return extend.Pieces(below=1.0, above=4.0, epsilon=0.0)


@pytest.mark.thorough
def test_a_user_s_smooth_loss_and_penalty(tmp_path):
    model = LinearModel(LogCosh(0.5), Roughness(0.2))
    scaled = X * [1, 5, 1, 0.2, 1]
    fitted = model.fit(scaled, SPOILED, W)
    differences = np.diff(np.eye(D), axis=0)
    pull = descent(np.tanh(residuals(fitted, scaled, SPOILED) / 0.5), scaled)
    assert_allclose(pull, 0.2 * differences.T @ differences @ fitted.coef, atol=1e-7)
    jaxreg.save(model, tmp_path / "model.jaxreg")
    assert jaxreg.load(tmp_path / "model.jaxreg", types=[LogCosh, Roughness]).loss.width == 0.5


@pytest.mark.thorough
def test_a_user_s_piecewise_loss():
    peer = linear_model.QuantileRegressor(quantile=0.8, alpha=0).fit(X, Y, W)
    assert_allclose(LinearModel(Lopsided()).fit(X, Y, W).predict(X), peer.predict(X), atol=1e-8)


def test_a_subclass_that_is_another_function_is_not_taken_for_its_base():
    class Positive(penalties.L1):
        def prox(self, point, step):
            return jnp.maximum(super().prox(point, step), 0)

    for penalty in (Positive(), penalties.Bounds(upper=1, penalty=Positive())):
        with pytest.raises(ValueError, match="Use a smooth loss"):
            LinearModel(losses.Quantile(), penalty)


# Derivatives. The contract suite has those of two more models, and second derivatives.

DIFFERENTIATED = {
    "scale": LinearModel(losses.Huber(1.35), penalties.L2(0.05), fit_scale=True, tol=1e-13),
    "mcp": LinearModel(losses.Expectile(0.7), penalties.MCP(0.2, 4), tol=1e-13),
    "multi-task": LinearModel(losses.Huber(0.5), penalties.MultiTaskLasso(0.1), tol=1e-13),
    "bounds": LinearModel(penalty=penalties.Bounds(-0.1, 0.8, penalties.L1(0.05)), tol=1e-13),
    "user's": LinearModel(LogCosh(0.5), Roughness(0.2), tol=1e-13),
    "flat": LinearModel(
        losses.EpsilonInsensitive(0.1), penalties.Bounds(-0.1, 0.4, penalties.L2(1.0)), tol=1e-12
    ),
}


@pytest.mark.derivatives
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients_match_finite_differences(name):
    inputs = DIFFERENTIATED[name], X, TARGETS if name == "multi-task" else Y, W

    @jax.jit
    @jax.value_and_grad
    def summarised(inputs):
        fitted = inputs[0].fit(*inputs[1:])
        scale = 0 if fitted.scale is None else fitted.scale
        return jnp.sum(jnp.sin(fitted.predict(X[::-1] ** 2))) + scale

    leaves, structure = jax.tree.flatten(inputs)
    rng, h = np.random.default_rng(0), 1e-6
    for i, slope in enumerate(jax.tree.leaves(summarised(inputs)[1])):
        direction = rng.normal(size=slope.shape)
        ahead, behind = (
            summarised(structure.unflatten([*leaves[:i], leaves[i] + move, *leaves[i + 1 :]]))[0]
            for move in (h * direction, -h * direction)
        )
        assert_allclose(np.vdot(slope, direction), (ahead - behind) / (2 * h), rtol=1e-4)
        assert np.any(slope), i


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "huber"}, "loss must be a loss"),
        ({"penalty": penalties.L1}, "penalty must be None or a penalty"),
        ({"fit_scale": True}, "fit_scale needs the loss Huber"),
        ({"loss": losses.Quantile(), "penalty": penalties.MCP()}, "got MCP. Use a smooth loss"),
        ({"penalty": penalties.L1([1, 2])}, "alpha has 2 values, but X has 5 features"),
        ({"penalty": penalties.Bounds([1, 2])}, "lower has 2 values, but X has 5 features"),
        ({"penalty": penalties.GroupLasso([0, 0, 1])}, "groups has 3 features, but X has 5"),
        ({"penalty": penalties.GroupLasso(2, 1, [1, 1])}, "2 values, but there are 3 groups"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        LinearModel(**settings).fit(X, Y, W)


@pytest.mark.filterwarnings("ignore")  # the checks use degenerate data on purpose
@pytest.mark.estimator_checks
@pytest.mark.parametrize(
    "estimator",
    [
        # One check has more features than rows, where only the penalty picks the fit.
        sklearn.HuberRegressor(alpha=1.0, tol=1e-12),
        sklearn.MultiTaskLasso(0.01, tol=1e-10),
        sklearn.GroupLasso(2, 0.01, tol=1e-10),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_the_estimators_that_have_no_case_pass_scikit_learn_s_checks(estimator):
    check_estimator(estimator)
