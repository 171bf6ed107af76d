"""Both trees against scikit-learn's CART, exhaustive search, and functions with a known tree.

Each shape of table compiles for seconds, so small cases are filled to a common one.
"""

import itertools
import re

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import DecisionTreeRegressor

import jaxreg
from jaxreg.runtime import sequential
from jaxreg.sklearn import ModelTree, RegressionTree
from jaxreg.solvers.tree.table import find_repeats
from tests.support import D, choices, col, gpu_code, padded, table

pytestmark = pytest.mark.xdist_group("tree")
BOTH = pytest.mark.parametrize("Tree", [RegressionTree, ModelTree])
NAMES, COLOURS = ["size", "colour", "age"], ["red", "green", "blue", "grey", "pink", "teal"]


def mixed(seed=0, n=250):
    """A number, a label and a number with few values; the first two are sometimes missing."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=n), rng.integers(6, size=n), rng.integers(20, size=n) / 10]
    y = 3 * np.abs(X[:, 0]) + 4 * (X[:, 1] % 2) * X[:, 2] + 0.1 * rng.normal(size=n)
    X[:, :2][rng.random((n, 2)) < 0.1] = np.nan
    return X, y


def wide(X):
    """X with constant columns up to the common width."""
    X = np.reshape(X, (len(X), -1))
    return np.pad(X, ((0, 0), (0, D - X.shape[1])))


def filled(X, y):
    """X, y and weights in the common shape. The rows that are added have weight 0."""
    return padded(wide(X), y, n=256)


def squared_error(y, w):
    return np.sum(w * (y - np.average(y, weights=w)) ** 2)


def least_error(X, y, w, nominal=()):
    """The error that the best split leaves, by trying every one."""
    best = squared_error(y, w)
    for j, x in enumerate(X.T):
        values = np.unique(x[~np.isnan(x)])
        sets = [values[: i + 1] for i in range(len(values))]
        if j in nominal:
            sets = [s for k in range(len(values)) for s in itertools.combinations(values, k + 1)]
        for chosen, missing in itertools.product(sets, (False, True)):
            left = np.where(np.isnan(x), missing, np.isin(x, chosen))
            if not left.all():
                best = min(best, sum(squared_error(y[s], w[s]) for s in (left, ~left)))
    return best


def follow(text, X):
    """Predict from printed rules alone. Exactly one rule must hold for each row."""
    fills = {k: float(v) for k, v in re.findall(r"a missing (\w+) counts as (\S+)\.$", text, re.M)}
    text = re.sub(r"(\w+) is not missing", r"\1 == \1", text)
    text = re.sub(r"(\w+) is missing", r"\1 != \1", text)
    rules = [
        (compile(test or "True", "if", "eval"), compile(equation, "then", "eval"))
        for test, equation in re.findall(r"(?:if (.*)\n  then )?price = (.*)", text)
    ]
    predictions = []
    for row in X:
        scope = dict(zip(NAMES + COLOURS, [*row, *range(6)], strict=True), clip=np.clip)
        (equation,) = [equation for test, equation in rules if eval(test, scope)]
        scope |= {name: fill for name, fill in fills.items() if np.isnan(scope[name])}
        predictions.append(eval(equation, scope))
    return predictions


@pytest.mark.parametrize(
    "limits", [{"max_depth": 3}, {"min_samples_leaf": 12}, {"max_depth": 4, "min_samples_leaf": 9}]
)
def test_matches_cart(limits):
    X, y, w = table(n=250)
    X, w, query = X.astype(np.float32).astype(float), w / 2, table(1, n=250)[0]
    ours = RegressionTree(**limits).fit(X, y, w)
    cart = DecisionTreeRegressor(**limits, random_state=0).fit(X, y, w)
    assert ours.n_leaves_ == cart.get_n_leaves()
    assert_allclose(ours.predict(query), cart.predict(query), rtol=1e-12)
    assert_allclose(ours.feature_importances_, cart.feature_importances_, atol=1e-12)


@pytest.mark.parametrize("share", [1e-3, 1e-2, 0.1, 1.0])
def test_pruning_and_least_gain_match_cart(share):
    X, y, w = table(n=250)
    variance = squared_error(y, w) / w.sum()
    for ours, theirs in (("complexity", "ccp_alpha"), ("min_gain", "min_impurity_decrease")):
        cart = DecisionTreeRegressor(**{theirs: share * variance}).fit(X, y, w)
        fitted = RegressionTree(**{ours: share}).fit(X, y, w)
        assert fitted.n_leaves_ == cart.get_n_leaves()
        assert_allclose(fitted.predict(X), cart.predict(X), rtol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_level_sets_and_missing_values_get_the_best_split(seed):
    rng = np.random.default_rng(seed)
    X, w = mixed(seed, n=60)[0], rng.uniform(0.5, 2, 60)
    y = rng.normal(size=60) + rng.normal(size=7)[np.nan_to_num(X[:, 1], nan=6).astype(int)] / 2
    stump = RegressionTree(max_depth=1, nominal=[1]).fit(*padded(X, y, w, n=256))
    assert_allclose(np.sum(w * (stump.predict(X) - y) ** 2), least_error(X, y, w, nominal=[1]))


@pytest.mark.thorough
def test_a_deep_tree_is_optimal_in_every_node_and_stores_only_its_nodes():
    X, y = mixed(n=1100)
    X[:, 0] = X[:, 0].round(1)
    fitted = jax.device_get(jaxreg.RegressionTree(max_depth=200, nominal=(1,)).fit(X, y))
    assert len(fitted.left) < 4 * fitted.size
    leaf = np.asarray(fitted.apply(X))
    rows = {}
    for node in reversed(range(2 * int(fitted.size) - 1)):
        sides = [rows[child[node]] for child in (fitted.left, fitted.right) if child[node] >= 0]
        rows[node] = here = np.concatenate(sides) if sides else np.flatnonzero(leaf == node)
        if node % 16 == 0:
            error = sum(squared_error(y[s], np.ones(len(s))) for s in sides or [here])
            assert_allclose(
                error, least_error(X[here], y[here], np.ones(len(here)), [1]), atol=1e-9
            )
    assert len(rows[0]) == len(y)


@pytest.mark.parametrize("seed", range(4))
def test_two_valued_and_constant_features_get_the_best_split(seed):
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((80, 6)) < [0.1, 0.9, 0.3, 0.7, 1, 0], -3.5, 2)
    X[:, 2:][rng.random((80, 4)) < 0.2] = np.nan
    w = rng.uniform(0.5, 2, 80)
    for x in X.T:
        y = rng.normal(size=80) + 3 * (np.isnan(x) if seed % 2 else x < 0)
        stump = RegressionTree(max_depth=1).fit(X, y, w)
        assert_allclose(np.sum(w * (stump.predict(X) - y) ** 2), least_error(X, y, w))


@pytest.mark.thorough
def test_merged_rows_and_many_indicators_match_cart():
    rng = np.random.default_rng(0)
    kinds = np.c_[rng.integers(9, size=(50, 2)), rng.random((50, 38)) < rng.random(38)]
    X = kinds[rng.integers(50, size=256)].astype(float)
    y = X @ rng.normal(size=40) + rng.normal(size=256)
    w = rng.uniform(0.2, 1, 256) * (rng.random(256) < 0.9)
    present = X[w > 0], y[w > 0], w[w > 0]
    alpha = 0.002 * squared_error(y, w) / w.sum()
    cart = DecisionTreeRegressor(min_samples_leaf=6, ccp_alpha=alpha).fit(*present)
    eager = {"least_rows_to_merge": 0, "most_columns_to_merge": 40, "least_merged_rows": 128}
    with choices(tree=eager):
        assert find_repeats(X, w).room == 128
        ours = RegressionTree(min_samples_leaf=6, complexity=0.002).fit(X, y + 1e6, w)
    assert ours.n_leaves_ == cart.get_n_leaves() > 10
    assert_allclose(ours.predict(present[0]) - 1e6, cart.predict(present[0]), atol=1e-8)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the loops serve only a CPU")
def test_xla_makes_one_kernel_of_each_sequential_loop():
    """If a release of XLA stops doing so, trees stay right but take many times as long."""
    rows, values = np.arange(8, dtype="i4"), np.ones((8, 7))
    lists = sequential.Lists(np.zeros((8, 40), "u2"), rows % 3)
    runs = sequential.Runs(rows, values[:, :4], rows, rows + 1, rows)
    for loop, arguments, depth in [
        (sequential.running_sums, (values, rows > 3, rows[5]), 1),
        (sequential.listed, (lists.entries, lists.entries == 0, np.uint16(0)), 3),
        (sequential.add_runs, (values[:, :3], lists, runs), 3),
    ]:
        code = jax.jit(loop).lower(*arguments).compile().as_text()
        assert code.count("xla_cpu_small_call") >= depth


def test_frequent_values_keep_their_own_bins_beside_a_long_tail():
    x = np.r_[np.arange(4.0), np.arange(4.0), 10 + np.arange(32.0)]
    X, y = np.column_stack([x] * 5), 1.0 * (x % 2 == 1) * (x < 4)
    fitted = jaxreg.RegressionTree(max_bins=20).fit(X, y, np.where(x < 4, 100, 1))
    assert_array_equal(fitted.predict(X), y)


@pytest.mark.thorough
@pytest.mark.parametrize("sign", [1, -1])
def test_a_long_tail_is_predicted_about_as_well_as_by_exact_splits(sign):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, X_test = sign * rng.lognormal(0, 1.2, (2, 20_000, 1))
        y, y_test = (10 * A[:, 0] + rng.normal(size=len(A)) for A in (X, X_test))
        X[0], y[0] = -sign * 1e30, 0  # one far value must not take all the bins
        ours, exact = (
            np.mean((np.asarray(Tree(min_samples_leaf=5).fit(X, y).predict(X_test)) - y_test) ** 2)
            for Tree in (jaxreg.RegressionTree, DecisionTreeRegressor)
        )
        assert ours < 1.25 * exact


def test_xor_is_found_though_its_first_split_gains_nothing():
    X, y = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), [0, 1, 1, 0]
    assert_array_equal(RegressionTree().fit(*filled(X, y)).predict(wide(X)), y)
    assert RegressionTree(max_depth=1).fit(*filled(X, y)).n_leaves_ == 1


def test_missing_values_and_new_levels():
    X = np.c_[np.zeros(9), [7, 7, 7, 7, 7, 7, -2.5, -2.5, -2.5]]
    fitted = RegressionTree(nominal=[1]).fit(X, X[:, 1])
    assert_array_equal(fitted.predict([[0, -2.5], [0, 3], [0, np.nan]]), [-2.5, 7, 7])
    fitted = RegressionTree().fit(*filled([1, 2, 3, np.nan], [0, 0, 0, 5]))
    assert_array_equal(fitted.predict(wide([-9, 1e300, np.nan])), [0, 0, 5])
    assert re.findall("if (.*)", fitted.rules()) == ["x0 is not missing", "x0 is missing"]


@pytest.mark.thorough
@pytest.mark.parametrize("model", [RegressionTree(), ModelTree(min_samples_leaf=4)], ids=repr)
def test_a_step_is_exact_in_any_units(model):
    X, y = col(np.arange(8.0)), np.repeat([0.0, 1], 4)
    neighbours = 1 + np.finfo(float).eps * X
    tiny = (1e-30 * X).astype("f4"), (1e-30 * y).astype("f4")
    for features, target in ((1.7e9 + X, y), (X, 1e-9 * y), (X, 1e9 + y), (neighbours, y)):
        assert model.fit(*filled(features, target)).n_leaves_ == 2
        assert_array_equal(model.predict(wide(features)), target)
    assert model.fit(*tiny).n_leaves_ == 2
    assert_array_equal(model.predict(tiny[0]), tiny[1])


def test_fractional_weights_let_a_light_row_have_a_leaf_of_its_own():
    """Such a row counts as 1, the least leaf, but as a difference of sums it can round to less."""
    rng = np.random.default_rng(0)
    for _ in range(20):
        X, y, w = filled(np.arange(8.0), np.arange(8) == 7)
        w[:8] = *rng.uniform(15 / 7, 16 / 7, 7), 0.5  # the last row carries the sum past 16
        tree = RegressionTree(max_depth=1).fit(X, y, w)
        assert_allclose(tree.predict(X[:8]), y[:8], atol=1e-12)


@BOTH
def test_units_offsets_and_the_scale_of_small_weights_change_nothing(Tree):
    (X, y), query = mixed(), mixed(1)[0]
    query[:, 2] += 0.05  # right on the thresholds
    scale, offset = np.array([1e-20, 1, 0.7]), np.array([0, 0, 1e3])
    expected = Tree(nominal=[1]).fit(X, y).predict(query)
    other = Tree(nominal=[1]).fit(X * scale + offset, 1e12 * y - 3e13, np.full(len(y), 1e-6))
    assert_allclose((other.predict(query * scale + offset) + 3e13) / 1e12, expected, atol=1e-8)


@BOTH
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_printed_rules_predict_what_the_tree_does(Tree, offset):
    (X, y), query = mixed(), mixed(1)[0] * [3, 1, 1] + [0, 0, offset + 0.05]
    query[:, 2] = [float(f"{x:.2f}") for x in query[:, 2]]  # on thresholds, as a file gives them
    model = Tree(min_samples_leaf=8, nominal=[1]).fit(X + np.array([0, 0, offset]), y)
    text = model.rules(NAMES, {"colour": COLOURS}, "price")
    assert text == model.rules(NAMES, [(), COLOURS, None], "price")
    assert text.count("Rule") == model.n_leaves_ > 3
    assert_allclose(follow(text, query), model.predict(query), atol=2e-5)
    if not offset:
        exact = model.rules(NAMES, {1: COLOURS}, "price", digits=17)
        assert_allclose(follow(exact, query), model.predict(query), atol=1e-12)


def test_rules_merge_intervals_and_use_a_frames_names():
    frame = pd.DataFrame({"size": [-0.3, -0.2, -0.1, 0.1, 0.15, 0.2, 0.4, 0.5], "colour": 0.0})
    text = RegressionTree(nominal=["colour"]).fit(frame, [0, 0, 0, 5, 5, 5, 1.25, 1.25]).rules()
    assert text == (
        "Rule 1 (n = 3)\n  if size < 0\n  then y = 0\n\n"
        "Rule 2 (n = 3)\n  if 0 <= size < 0.3\n  then y = 5\n\n"
        "Rule 3 (n = 2)\n  if size >= 0.3\n  then y = 1.25"
    )


@pytest.mark.parametrize(("kink", "noise"), [(0, 0), (0.4, 0), (0, 0.05)])
def test_a_v_gives_two_leaves(kink, noise):
    rng = np.random.default_rng(0)
    X = wide(rng.uniform(-1, 1, (250, 3)))
    y = np.abs(X[:, 1] - kink)
    noisy = y + noise * rng.normal(size=250)
    assert ModelTree().fit(X, noisy).n_leaves_ == 2
    assert_allclose(ModelTree(smoothing=0).fit(X, noisy).predict(X), y, atol=noise + 1e-4)


def test_a_kink_and_a_step_are_found_inside_a_bin():
    x = np.linspace(-1, 1, 256)
    for y in (np.abs(x), x + (x > 0)):  # the two values beside 0 share a bin
        model = ModelTree(smoothing=0).fit(wide(x), y)
        assert model.n_leaves_ == 2
        assert_allclose(model.predict(wide(x)), y, atol=1e-4)


def test_a_slope_that_changes_with_another_feature_gives_two_leaves():
    X = np.random.default_rng(0).uniform(-1, 1, (250, 3))
    X[:, 1] = np.arange(250) % 2
    for left in (X[:, 2] < 0.3, X[:, 1] == 0):
        y = np.where(left, X[:, 0], -X[:, 0])
        model = ModelTree(smoothing=0, nominal=[1]).fit(X, y)
        assert model.n_leaves_ == 2
        assert_allclose(model.predict(X), y, atol=1e-3)


def test_a_plane_is_one_leaf_without_its_useless_terms():
    X = table(n=250)[0]
    y = 1 + 2 * X[:, 0] - 3 * X[:, 3]
    text = ModelTree().fit(X, y).rules(digits=4)
    assert text.startswith("Rule 1 (n = 250)\n  y = clip(1 + 2 * x0 - 3 * x3, ")
    y += 0.3 * np.random.default_rng(1).normal(size=250)
    fitted = ModelTree(alpha=0).fit(X, y).fitted_
    slopes = np.linalg.lstsq(np.c_[X[:, [0, 3]], np.ones(250)], y)[0]
    assert fitted.size == 1
    assert_allclose(fitted.coef[0], [slopes[0], 0, 0, slopes[1], 0], rtol=1e-8)


def test_smoothing_follows_quinlans_formula():
    x = np.linspace(0, 3, 120)
    y = np.interp(x, [0, 1, 2, 3], [0, 4, 3, 9])
    settings = {"alpha": 0, "extrapolation": 10, "pruning": 0}
    model = ModelTree(**settings).fit(*filled(x, y))
    fitted = model.fitted_

    def smoothed(node, rows):
        own = np.polyval(np.polyfit(x[rows], y[rows], 1), x)
        if fitted.left[node] < 0:
            return own
        left = x < fitted.threshold[node]
        blends = [
            (side.sum() * smoothed(child[node], side) + 15 * own) / (side.sum() + 15)
            for child, side in ((fitted.left, rows & left), (fitted.right, rows & ~left))
        ]
        return np.where(left, *blends)

    assert fitted.size >= 3
    assert_allclose(model.predict(wide(x)), smoothed(0, x >= 0), atol=1e-7)


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-3])
def test_nearly_collinear_features_give_small_slopes_and_bounded_predictions(gap):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 200))
    y = np.abs(a) + 0.1 * noise
    model = ModelTree().fit(*filled(np.c_[a, a + gap * b], y))
    assert np.abs(model.fitted_.coef).max() < 2
    far = model.predict(1e6 * wide(np.c_[a, b]))
    assert y.min() - 0.1 * np.ptp(y) <= far.min() and far.max() <= y.max() + 0.1 * np.ptp(y)


@pytest.mark.thorough
def test_predictions_are_differentiable_in_x_and_in_the_leaf_models():
    X, y, w = table()
    fitted = jaxreg.ModelTree(extrapolation=10).fit(X, y, w)
    leaf, x = int(fitted.apply(X)[0]), X[0]
    by_model, by_x = eqx.filter_jit(eqx.filter_grad(lambda both: both[0](both[1])))((fitted, x))
    assert np.any(by_x)
    assert_allclose(by_x, fitted.coef[leaf])
    assert_array_equal(by_model.value, np.arange(len(fitted.value)) == leaf)
    assert_allclose(by_model.coef[leaf], x - fitted.anchor[leaf])


def test_no_leaf_has_less_than_its_share_of_the_rows():
    X, y, _ = table(n=250)
    w = np.where(np.arange(250) % 2, 10, 1e4)
    weight = ModelTree().fit(X, y, w).fitted_.weight
    assert (weight > 0).sum() > 20 and weight[weight > 0].min() >= w.sum() / 2048


def test_a_time_limit_leaves_a_usable_tree():
    X, y, w = table()
    with jaxreg.monitor(time_limit=-1), pytest.warns(jaxreg.ConvergenceWarning, match="time limit"):
        fitted = jaxreg.RegressionTree().fit(X, y, w)
    assert_allclose(fitted.predict(X), np.average(y, weights=w))


def test_bad_settings_are_named():
    X, y, _ = table()
    for settings, message in [
        ({"nominal": (5,)}, "column 5, but X has 5"),
        ({"nominal": (True, False)}, "column numbers"),
        ({"nominal": (-1,)}, "column numbers"),
        ({"max_bins": 10**6}, "at most"),
        ({"min_samples_leaf": 0.1}, "min_samples_leaf"),
    ]:
        for Model in (jaxreg.RegressionTree, jaxreg.ModelTree):
            with pytest.raises(ValueError, match=message):
                Model(**settings).fit(X, y)
    with pytest.raises(ValueError, match="column 1 has 256 levels"):
        RegressionTree(nominal=[1]).fit(*table(n=256)[:2])
    with pytest.raises(ValueError, match="'colour', which is not a column"):
        RegressionTree(nominal=["colour"]).fit(X, y)
    with jaxreg.memory_budget(1e4), pytest.raises(MemoryError, match="max_leaves"):
        jaxreg.ModelTree().fit(X, y)
    fitted = RegressionTree(nominal=[1]).fit(*mixed())
    with pytest.raises(ValueError, match="2 names"):
        fitted.rules(["a", "b"])
    with pytest.raises(ValueError, match="code 5"):
        fitted.rules(levels={1: COLOURS[:5]})


@pytest.mark.thorough
@pytest.mark.parametrize("model", [jaxreg.RegressionTree(), jaxreg.ModelTree()])
def test_a_gpus_tiles_grow_the_same_tree(model):
    X, y, w = table()
    wanted = model.fit(X, y, w).predict(X + 0.1)
    with gpu_code():
        assert_allclose(model.fit(X, y, w).predict(X + 0.1), wanted, rtol=1e-9)
