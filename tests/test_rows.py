"""Leave-one-out against a refit for each row, and influence against finite differences."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import linear_model, svm

import jaxreg
from jaxreg import losses, penalties, plot
from jaxreg.kernels import RBF
from tests.support import D, N, padded, table

X, y, w = table()
w[3] = 0
COUNTS = np.random.default_rng(1).poisson(np.exp(0.7 * X[:, 0] + 0.5)).astype(float)
thorough = pytest.mark.thorough


def refits(model, X, y, w=None, rows=None, **per_row):
    """Each row's prediction by a fit in which its weight is 0."""
    w = np.ones(len(y)) if w is None else w
    rows = range(len(y)) if rows is None else rows
    fits = ((i, model.fit(X, y, w * (np.arange(len(y)) != i), **per_row)) for i in rows)
    return np.array([np.asarray(fitted.predict(X, **per_row))[i] for i, fitted in fits])


def peer_refits(estimator, X, y):
    others = (np.arange(len(y)) != i for i in range(len(y)))
    return np.concatenate([estimator.fit(X[o], y[o]).predict(X[~o]) for o in others])


def missed(model, X, y, w=None, truth=None):
    """The share of the way from the training predictions to the refits' that is left."""
    truth = refits(model, X, y, w) if truth is None else truth
    found, fitted = jaxreg.leave_one_out(model, X, y, w), model.fit(X, y, w).predict(X)
    return np.linalg.norm(found - truth) / np.linalg.norm(fitted - truth)


def with_a_rare_feature():
    """Only row 0 has the last feature, which then fits that row's outlying target."""
    rare, outlying = X.copy(), y.copy()
    rare[:, -1] = 6.0 * (np.arange(N) == 0)
    outlying[0] += 5
    return rare, outlying


def auto_mpg(n=120):
    values = jaxreg.read_table("auto-mpg").dropna().astype(float).to_numpy()[::3][:n]
    return (values[:, :-1] - values[:, :-1].mean(0)) / values[:, :-1].std(0), values[:, -1]


@pytest.mark.parametrize(
    "model",
    [
        jaxreg.LinearRegression(),
        jaxreg.Ridge(2.0),
        jaxreg.KernelRidge(RBF(2.0), 0.1, fit_intercept=True),
        jaxreg.GaussianProcess(RBF(2.0), 0.1, fit_intercept=True),
        pytest.param(jaxreg.RidgeCV([3.0], fit_intercept=False), marks=thorough),
        pytest.param(jaxreg.KernelRidgeCV(RBF(2.0), [0.1]), marks=thorough),
        pytest.param(jaxreg.GaussianProcess(RBF(2.0), np.linspace(0.1, 1, N)), marks=thorough),
        pytest.param(jaxreg.NystromRidge(RBF(2.0), 0.1, centers=X[:9], tol=1e-11), marks=thorough),
        pytest.param(jaxreg.BasisRegression(jax.numpy.sin, jaxreg.Ridge(0.1)), marks=thorough),
        pytest.param(jaxreg.KernelModel(RBF(2.0), alpha=0.1), marks=thorough),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_quadratic_objective_is_exact(model):
    np.testing.assert_allclose(jaxreg.leave_one_out(model, X, y, w), refits(model, X, y, w), 1e-7)


@thorough
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("alpha", [0.0, 1e-3, 10.0])
@pytest.mark.parametrize("d", [D, 50])
def test_ridge_is_exact_on_awkward_tables_of_two_targets(seed, alpha, d):
    X, y, w = table(seed, d=d)
    X[:, 1] = 2 * X[:, 0]
    X[:, 2] = X[:, 2] * 30 + 1e4
    X[:, 3] = 7
    X[:, 4] = X[:, 0] + 1e-5 * X[:, 4]
    Y, model = np.column_stack([y, y**2]), jaxreg.Ridge(alpha)
    w[seed] = 0
    found = jaxreg.leave_one_out(model, X, Y, w)
    np.testing.assert_allclose(found, refits(model, X, Y, w), rtol=1e-6, atol=1e-6)


def test_a_row_of_leverage_1_is_refitted():
    model, data = jaxreg.LinearRegression(), with_a_rare_feature()
    np.testing.assert_allclose(jaxreg.leave_one_out(model, *data), refits(model, *data), 1e-8)


@thorough
def test_under_a_trace_only_that_row_is_nan():
    model, data = jaxreg.LinearRegression(), with_a_rare_feature()
    result = jax.jit(lambda X, y: jaxreg.cross_validate(model, X, y, cv="loo"))(*data)
    assert result.info.status[0] == jaxreg.Status.LEVERAGE
    assert np.isnan(result.predictions[0])
    np.testing.assert_allclose(result.predictions[1:], refits(model, *data)[1:], 1e-8)


def test_too_many_refits_are_refused(monkeypatch):
    monkeypatch.setattr("jaxreg.selection.held_out.rows._MOST_REFITS", 0)
    with pytest.raises(jaxreg.FitError, match=r"1 rows would need a refit.*Regularise more"):
        jaxreg.leave_one_out(jaxreg.LinearRegression(), *with_a_rare_feature())


def test_the_lasso_drops_a_feature_with_its_only_row(monkeypatch):
    monkeypatch.setattr("jaxreg.selection.held_out.rows._MOST_REFITS", 0)
    data = with_a_rare_feature()
    truth = peer_refits(linear_model.Lasso(0.05, tol=1e-12), *data)
    found = np.asarray(jaxreg.leave_one_out(jaxreg.Lasso(0.05, tol=1e-13), *data))
    assert data[1][0] - found[0] > 4
    # Wherever the other signs stay, the step is exact.
    assert abs(found[0] - truth[0]) < 1e-6
    assert np.median(np.abs(found - truth)) < 1e-6


@pytest.mark.parametrize(
    ("model", "rtol"),
    [
        (jaxreg.Lasso(0.05, tol=1e-13), 1e-9),
        # Its ridge weakens with the row's weight, which is followed to first order only.
        pytest.param(jaxreg.ElasticNet(0.1, positive=True, tol=1e-13), 1e-4, marks=thorough),
    ],
    ids=["lasso", "elastic net"],
)
def test_a_column_enters_when_the_row_that_kept_it_out_leaves(model, rtol, monkeypatch):
    monkeypatch.setattr("jaxreg.selection.held_out.rows._MOST_REFITS", 0)
    rare, _ = with_a_rare_feature()
    rare[0, 1], rare[0, -1] = -9, 1
    targets, w = X[:, 0] + 0.3 * X[:, 1] + 0.1 * y, np.linspace(2, 0.5, N)
    targets[0] += 5
    rare[0, 2] = 6
    with_row, without = (model.fit(rare, targets, v) for v in (w, w * (np.arange(N) != 0)))
    assert np.any((np.asarray(with_row.coef) <= 0) & (np.asarray(without.coef) > 0))
    found = jaxreg.leave_one_out(model, rare, targets, w)
    np.testing.assert_allclose(np.asarray(found)[0], np.asarray(without.predict(rare))[0], rtol)


@thorough
def test_a_glm_follows_its_loss_along_a_long_step():
    far, counts = X.copy(), COUNTS.copy()
    far[0, 0], counts[0] = 6, 3
    model, offset = jaxreg.GLM("poisson", alpha=0.01), np.linspace(-0.3, 0.3, N)
    found = jaxreg.leave_one_out(model, far, counts, w, offset=offset)
    truth = refits(model, far, counts, w, offset=offset)
    assert truth[0] > 5 * model.fit(far, counts, w, offset=offset).predict(far, offset)[0]
    np.testing.assert_allclose(found, truth, rtol=0.02)
    scores = jaxreg.cross_validate(
        model, far, counts, w, cv="loo", offset=offset, metrics="deviance"
    )
    deviance = model.family.unit_deviance(counts, found)
    np.testing.assert_allclose(scores["deviance"], np.average(deviance, weights=w), 1e-9)


@thorough
@pytest.mark.parametrize(
    ("model", "peer", "bound"),
    [
        (jaxreg.Lasso(0.1), linear_model.Lasso(0.1, tol=1e-10), 0.01),
        (jaxreg.GLM("gamma", "log"), linear_model.GammaRegressor(alpha=0, tol=1e-8), 0.01),
        (
            jaxreg.SVR(RBF(2.0), C=100.0, epsilon=0.5),
            svm.SVR(gamma=1 / 8, C=100, epsilon=0.5),
            0.03,
        ),
    ],
    ids=["lasso", "gamma", "svr"],
)
def test_the_rmse_on_a_real_table_is_that_of_a_peers_refits(model, peer, bound):
    X, y = auto_mpg()
    truth = jaxreg.metrics.rmse(y, peer_refits(peer, X, y))
    assert jaxreg.metrics.rmse(y, model.fit(X, y).predict(X)) < (1 - 2 * bound) * truth
    assert abs(jaxreg.metrics.rmse(y, jaxreg.leave_one_out(model, X, y)) / truth - 1) < bound


@thorough
@pytest.mark.parametrize("present", [16, 3])
def test_svr_is_exact_if_every_row_is_a_neighbour(present):
    model = jaxreg.SVR(RBF(2.0), tol=1e-11)
    data = padded(X[:present], y[:present], w[4 : 4 + present])
    found, truth = np.asarray(jaxreg.leave_one_out(model, *data)), refits(model, *data)
    # With no free row the intercept may lie anywhere in an interval.
    close = np.isclose(found, truth, atol=1e-4)
    assert close.all() if present == 16 else np.isfinite(found).all()


@thorough
def test_svr_on_a_long_table_computes_its_tableau_in_parts(monkeypatch):
    from jaxreg.solvers.held_out import pivots

    model = jaxreg.SVR(RBF(2.0), tol=1e-11)
    stored = jaxreg.leave_one_out(model, X, y, w)
    monkeypatch.setattr(pivots, "_MOST_STORED_ROWS", 0)
    monkeypatch.setattr(pivots, "solve", jax.jit(pivots.solve.__wrapped__, static_argnums=2))
    np.testing.assert_allclose(jaxreg.leave_one_out(model, X, y, w), stored, atol=1e-8)


@thorough
@pytest.mark.parametrize(
    ("model", "most"),
    [
        (jaxreg.ElasticNet(0.05, 0.7), 0.1),
        (jaxreg.NuSVR(RBF(2.0), tol=1e-11), 0.2),
        (jaxreg.LinearModel(losses.Huber(0.5), penalties.GroupLasso(2, 0.05)), 0.1),
        (jaxreg.LinearModel(losses.Expectile(0.8), penalties.Bounds(-0.3, 0.8)), 0.2),
        (jaxreg.KernelModel(RBF(2.0), losses.Quantile(0.7), 0.5), 0.1),
        (jaxreg.RBFNetwork(centers=X[:8], widths=2.0, weights=jaxreg.rbf.PseudoInverse(0.1)), 1e-6),
        (jaxreg.SparseBayes(), 0.3),
    ],
    ids=["elastic net", "nu-svr", "huber", "expectile", "kernel quantile", "rbf", "sparse bayes"],
)
@pytest.mark.filterwarnings("ignore:Leave-one-out keeps")
def test_a_step_covers_most_of_the_way_to_the_refits(model, most):
    assert missed(model, X, y, w) < most


@thorough
def test_a_quantile_fit_loses_as_much_as_its_refits():
    X, y = auto_mpg()
    model = jaxreg.LinearModel(losses.Quantile(0.7))
    predictions = model.fit(X, y).predict(X), jaxreg.leave_one_out(model, X, y), refits(model, X, y)
    training, found, truth = (np.mean(model.loss(y - np.asarray(p))) for p in predictions)
    assert abs(found - truth) < 0.4 * (truth - training)


class Shrunk(jaxreg.Ridge):
    """A user's model, of which only the derivatives are known."""

    def _fit(self, data, key):
        return jaxreg.Ridge(10 * self.alpha)._fit(data, key)


@thorough
def test_a_users_model_is_served_by_its_derivatives():
    found = jaxreg.leave_one_out(Shrunk(0.2), X, y, w)
    np.testing.assert_allclose(found, refits(jaxreg.Ridge(2.0), X, y, w), 1e-8)
    with pytest.raises(ValueError, match="derivative for each of 6,000"):
        jaxreg.leave_one_out(Shrunk(), np.ones((6000, 1)), np.ones(6000))


@thorough
def test_trees_keep_their_splits_and_say_so():
    step = np.where(X[:, 0] > 0, 20.0, 0) + y
    step[0] = 1000
    stump = jaxreg.RegressionTree(max_depth=2)
    sorted_apart = np.column_stack([np.sign(X[:, 0]), np.arange(N) == 0, np.zeros((N, D - 2))])
    with pytest.warns(jaxreg.DataWarning, match="keeps the splits of RegressionTree"):
        found = jaxreg.leave_one_out(stump, sorted_apart, step, w)
    np.testing.assert_allclose(found, refits(stump, sorted_apart, step, w), 1e-9)


@thorough
def test_a_model_tree_leaves_the_row_out_of_every_node_above_it():
    apart = X.copy()
    apart[:, 0] += 3 * np.sign(X[:, 0])
    target = y + np.sign(X[:, 0]) * (10 + 3 * X[:, 1])
    model = jaxreg.ModelTree(max_depth=1, alpha=0.0, extrapolation=10.0)
    with pytest.warns(jaxreg.DataWarning, match="keeps the splits of ModelTree"):
        found = jaxreg.leave_one_out(model, apart, target)
    fitted, truth = model.fit(apart, target), refits(model, apart, target)
    assert fitted.size == 2
    assert np.median(np.abs((found - truth) / (fitted.predict(apart) - truth))) < 0.35


@thorough
@pytest.mark.parametrize(
    "model", [jaxreg.Ridge(2.0), jaxreg.Lasso(0.05), jaxreg.SVR(RBF(2.0), tol=1e-4)], ids=type
)
def test_float32_agrees(model):
    rare, outlying = with_a_rare_feature()
    found = jaxreg.leave_one_out(model, rare.astype(np.float32), outlying, w)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, jaxreg.leave_one_out(model, rare, outlying, w), atol=2e-3)


@pytest.mark.derivatives
@pytest.mark.parametrize(
    "build",
    [
        lambda a: jaxreg.Lasso(a, tol=1e-13),
        lambda a: jaxreg.KernelRidge(RBF(40 * a), a, fit_intercept=True),
    ],
    ids=["lasso", "kernel ridge"],
)
def test_gradients_match_finite_differences(build):
    data = with_a_rare_feature()

    def loss(alpha):
        return jaxreg.metrics.mse(data[1], jaxreg.leave_one_out(build(alpha), *data, w))

    value, slope = jax.jit(jax.value_and_grad(loss))(0.05)
    np.testing.assert_allclose(value, loss(0.05), 1e-8)
    np.testing.assert_allclose(slope, (loss(0.05 + 1e-6) - loss(0.05 - 1e-6)) / 2e-6, 1e-4)


def test_a_search_scores_each_candidate_by_leave_one_out():
    alphas = [0.01, 1.0, 100.0]
    search = jaxreg.grid_search(jaxreg.Ridge(), {"alpha": alphas}, X, y, w, cv="loo")
    truth = [jaxreg.metrics.rmse(y, refits(jaxreg.Ridge(a), X, y, w), w) for a in alphas]
    np.testing.assert_allclose([row["score"] for row in search.table], truth, 1e-9)
    assert search.settings == {"alpha": alphas[np.argmin(truth)]}


def test_a_gaussian_process_has_a_held_out_density():
    model = jaxreg.GaussianProcess(RBF(2.0), 0.1, fit_intercept=True)
    fits = [model.fit(X, y, w * (np.arange(N) != i)) for i in range(N)]
    mean, std = np.array([(f.predict(X)[i], f.predict_std(X)[i]) for i, f in enumerate(fits)]).T
    result = jaxreg.cross_validate(model, X, y, w, cv="loo", metrics="log_density")
    np.testing.assert_allclose(result["log_density"], jaxreg.metrics.log_density(y, mean, std, w))


@thorough
@pytest.mark.parametrize("kind", [jaxreg.Ridge, jaxreg.Lasso])
def test_tune_climbs_to_the_best_penalty(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N, 20))
    y = X[:, 0] + rng.normal(size=N)
    grid = jaxreg.grid_search(
        kind(), {"alpha": np.logspace(-2, 3, 40)}, X, y, cv="loo", metric="mse"
    )
    start = grid.settings["alpha"] / 8
    tuned = jaxreg.tune(kind(start), X, y, cv="loo")
    assert tuned.settings["alpha"] > 3 * start
    assert tuned.loss < 1.03 * grid.score


@pytest.mark.parametrize("tool", [jaxreg.leave_one_out, jaxreg.influence])
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (jaxreg.MLP(), "backpropagation"),
        (jaxreg.RBFNetwork(training="joint"), "backpropagation"),
        (jaxreg.RBFNetwork(weights="widrow_hoff"), "Widrow-Hoff"),
        (jaxreg.Ridge, "an unfitted model"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(tool, model, cause):
    with pytest.raises(ValueError, match=cause):
        tool(model, X, y)


def test_bad_input_is_named():
    ridge = jaxreg.Ridge(2.0)
    with pytest.raises(ValueError, match="two rows or more"):
        jaxreg.leave_one_out(ridge, X, y, np.arange(N) == 0)
    with pytest.raises(ValueError, match="y holds NaN at row 2"):
        jaxreg.leave_one_out(ridge, X, np.where(np.arange(N) == 2, np.nan, y))
    with pytest.raises(ValueError, match="needs a GLM or a GaussianProcess"):
        jaxreg.cross_validate(ridge, X, y, cv="loo", metrics="log_density")
    with pytest.raises(ValueError, match='take cv="loo"'):
        jaxreg.LassoCV().fit(X, y, cv="loo")
    with pytest.raises(ValueError, match='does not take cv="loo"'):
        jaxreg.influence(ridge, X, y, cv="loo")
    with pytest.raises(ValueError, match=r"validation must be \(X, y\)"):
        jaxreg.influence(ridge, X, y, validation=X)
    kernel_ridge = jaxreg.KernelRidge(RBF(2.0), 0.1, fit_intercept=True)
    with jaxreg.memory_budget(3e7), pytest.raises(MemoryError, match="Leave-one-out on"):
        jaxreg.leave_one_out(kernel_ridge, *table(n=2000)[:2])


def slopes_by_differences(loss, rows):
    steps = (1e-6 * w * (np.arange(N) == i) for i in rows)
    return [(loss(w + step) - loss(w - step)) / 2e-6 for step in steps]


def test_influence_is_the_slope_of_the_validation_loss():
    model, (X_new, y_new, w_new) = jaxreg.Ridge(2.0), table(1)

    def loss(w):
        return jaxreg.metrics.mse(y_new, model.fit(X, y, w).predict(X_new), w_new)

    frame, shuffled = (
        pd.DataFrame(X, columns=list("abcde")),
        pd.DataFrame(X_new, columns=list("abcde")),
    )
    validation = shuffled[list("edcba")], y_new, w_new
    effects = jaxreg.influence(model, frame, y, w, validation=validation)
    np.testing.assert_allclose(effects, slopes_by_differences(loss, range(N)), atol=1e-8)
    assert effects[3] == 0


@thorough
def test_influence_on_folds_holds_the_test_weights():
    model, folds = jaxreg.Lasso(0.05, tol=1e-13), list(jaxreg.KFold(2).splits(N))

    def loss(moved):
        total = 0
        for train, test in folds:
            weights = moved * np.isin(np.arange(N), train)
            Z = jaxreg.standardize(X, weights)(X)
            prediction = np.asarray(model.fit(Z, y, weights).predict(Z))
            total -= jaxreg.metrics.r2(y[test], prediction[test], w[test]) / 2
        return total

    effects = jaxreg.influence(model, X, y, w, cv=2, metric="r2", preprocess=jaxreg.standardize)
    np.testing.assert_allclose(effects[:6], slopes_by_differences(loss, range(6)), atol=1e-7)


def test_the_plot_names_the_most_harmful_rows():
    effects = np.random.default_rng(0).normal(size=20_000)
    effects[[7, 12_345]] = 30, 20
    ax = plot.influence(effects, named=2, ax=Figure().subplots())
    assert [text.get_text() for text in ax.texts] == ["7", "12345"]
    assert [12_345, 20] in [line[1].tolist() for line in ax.collections[0].get_segments()]
    with pytest.raises(ValueError, match="2 labels for 3 rows"):
        plot.influence([1, 2, 3], ["a", "b"])
