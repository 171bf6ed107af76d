"""`DecisionTreeRegressor` against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import tree
from sklearn.inspection import partial_dependence

import jaxreg
from jaxreg.sklearn import DecisionTreeRegressor
from tests.support import table

X, y, w = table(n=60)
X = X.astype(np.float32).astype(float)  # as scikit-learn rounds it
BOTH = DecisionTreeRegressor, tree.DecisionTreeRegressor
ARRAYS = "children_left children_right feature threshold value impurity n_node_samples"


def test_the_defaults_are_scikit_learn_s():
    got, wanted = (cls().get_params() for cls in BOTH)
    assert wanted.items() <= got.items()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"max_depth": 2, "random_state": 3}, w),
        ({"min_samples_leaf": 0.11}, 5 * w),
        ({"min_samples_split": 20}, w),
        ({"min_weight_fraction_leaf": 0.12}, None),
        ({"min_impurity_decrease": 0.06}, w),
        ({"ccp_alpha": 0.06}, w),
        ({"max_leaf_nodes": 6}, w),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_limit_gives_the_same_tree(settings, weights):
    got, wanted = (cls(**settings).fit(X, y, weights) for cls in BOTH)
    query = table(1, n=60)[0]
    assert_allclose(got.predict(query), wanted.predict(query))
    assert_allclose(got.feature_importances_, wanted.feature_importances_, atol=1e-12)
    assert (got.get_depth(), got.get_n_leaves()) == (wanted.get_depth(), wanted.get_n_leaves())
    if "max_leaf_nodes" not in settings:  # for which scikit-learn numbers the nodes otherwise
        for name in (*ARRAYS.split(), "weighted_n_node_samples"):
            assert_allclose(getattr(got.tree_, name), getattr(wanted.tree_, name), 0, 1e-9, name)
        assert_array_equal(got.apply(query), wanted.apply(query))
        assert (got.decision_path(query) != wanted.decision_path(query)).nnz == 0


def test_scikit_learn_s_tools_read_the_tree():
    got, wanted = (cls(min_samples_leaf=8).fit(X, y, w) for cls in BOTH)
    assert tree.export_text(got) == tree.export_text(wanted)
    assert tree.export_graphviz(got, filled=True) == tree.export_graphviz(wanted, filled=True)
    assert_array_equal(got.tree_.compute_node_depths(), wanted.tree_.compute_node_depths())
    assert_allclose(got.tree_.predict(X), wanted.tree_.predict(X.astype(np.float32)))
    means = [partial_dependence(t, X, [2, 0], grid_resolution=6).average for t in (got, wanted)]
    assert np.ptp(means[1]) > 0
    assert_allclose(*means)


def test_a_gap_that_training_did_not_see_follows_the_most_rows():
    got, wanted = (cls(min_samples_leaf=8).fit(X, y, w) for cls in BOTH)
    gaps = np.where(table(1, n=60)[0] > 0, np.nan, X)
    assert_allclose(got.predict(gaps), wanted.predict(gaps))


def test_several_targets_are_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"several targets.*MultiOutputRegressor"):
        DecisionTreeRegressor().fit(X, np.c_[y, y])


def test_the_path_of_pruning():
    got, wanted = (cls().cost_complexity_pruning_path(X, y, w) for cls in BOTH)
    assert_allclose(got.ccp_alphas, wanted.ccp_alphas, atol=1e-12)
    assert_allclose(got.impurities, wanted.impurities, atol=1e-12)
    assert DecisionTreeRegressor(ccp_alpha=got.ccp_alphas[-1]).fit(X, y, w).get_n_leaves() == 1


def test_a_value_on_a_threshold_goes_left():
    even = np.repeat(2.0 * (np.arange(60) % 2)[:, None], 5, axis=1)
    got, wanted = (cls().fit(even, even[:, 0]) for cls in BOTH)
    assert_array_equal(got.predict(even / 2), wanted.predict(even / 2))
    assert "x0 <= 1" in got.rules() and "x0 > 1" in got.rules()


def test_the_seed_chooses_between_tied_features():
    copies = np.repeat(X[:, :1], 5, axis=1)
    roots = [
        DecisionTreeRegressor(random_state=seed).fit(copies, y).tree_.feature[0]
        for seed in (None, 0, 0, 1, 2, 3, 4, 5)
    ]
    assert roots[0] == 0 and roots[1] == roots[2] and len(set(roots)) > 2


@pytest.mark.thorough
def test_each_node_draws_its_own_features():
    def grown(seed, X=X, count=1):
        return DecisionTreeRegressor(max_features=count, random_state=seed).fit(X, y)

    trees = [grown(seed) for seed in range(40)]
    assert_array_equal(grown(0).tree_.feature, trees[0].tree_.feature)
    assert {each.tree_.feature[0] for each in trees} == set(range(5))
    assert all(each.feature_importances_.all() for each in trees)
    # The best feature is among 4 of the 5 in four draws out of five.
    best = tree.DecisionTreeRegressor().fit(X, y).tree_.feature[0]
    assert 24 <= sum(grown(seed, count=4).tree_.feature[0] == best for seed in range(40)) < 40
    # Indicators soon run out, and the tree must go on with the one feature that is left.
    mixed = np.c_[X[:, 0], X[:, 1:] > 0]
    assert_allclose(grown(0, mixed).predict(mixed), y)


@pytest.mark.thorough
def test_many_distinct_values_are_split_exactly():
    X, y, _ = table(n=600, d=1)
    assert_allclose(DecisionTreeRegressor().fit(X, y).predict(X), y)


def test_the_core_s_limit_on_leaves():
    padded = np.pad(X, ((0, 0), (0, 7)))
    assert [int(jaxreg.RegressionTree(max_leaves=k).fit(padded, y).size) for k in (1, 99)] == [
        1,
        60,
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"criterion": "poisson"}, "criterion='poisson'"),
        ({"splitter": "random"}, "splitter='random'"),
        ({"monotonic_cst": [1, 0, 0, 0, 0]}, "monotonic_cst"),
        ({"min_weight_fraction_leaf": 0.2}, "unequal weights"),
        ({"max_features": "all"}, "max_features must be"),
        ({"ccp_alpha": -1}, "ccp_alpha"),
        ({"min_samples_split": 1}, "min_samples_split"),
    ],
)
def test_a_setting_that_cannot_be_met_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeRegressor(**settings).fit(X, y, w)
