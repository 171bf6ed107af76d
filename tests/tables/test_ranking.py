"""`jaxreg.compare`: its folds, scores, baseline, ties and time budget."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

import jaxreg
from jaxreg.tables import ties
from tests.test_cli import run

SHUFFLED = list(jaxreg.KFold(5, seed=0).splits(40))


def fold_rmse(estimator, frame, splits, w=None, log=False):
    X, y = frame[list("abcde")].to_numpy(), frame.y.to_numpy()
    w = np.ones(len(y)) if w is None else np.asarray(w)
    errors = []
    for train, test in splits:
        estimator.fit(X[train], np.log(y[train]) if log else y[train], w[train])
        found = np.exp(estimator.predict(X[test])) if log else estimator.predict(X[test])
        errors.append(np.average((found - y[test]) ** 2, weights=w[test]) ** 0.5)
    return errors


@pytest.mark.parametrize("log", [False, True])
def test_weighted_scores_and_the_mean_row_are_scikit_learns(frame, log):
    w = np.arange(40) % 3 + 1
    weighted = pd.concat([frame.assign(w=w), frame[:2].assign(y=1e6, w=0)])
    ranking = jaxreg.compare(weighted, "y", ["linear"], weights="w", log_target=log)
    wanted = fold_rmse(LinearRegression(), frame, SHUFFLED, w, log)
    assert_allclose(ranking["linear"].fold_rmse, wanted)
    assert_allclose(ranking["mean"].fold_rmse, fold_rmse(DummyRegressor(), frame, SHUFFLED, w))
    assert ranking.to_frame().versus_best.to_dict() == {"linear": "best", "mean": "worse"}
    X, y = frame[list("abcde")], np.log(frame.y) if log else frame.y
    assert_allclose(ranking.best.summary().coef[1:], LinearRegression().fit(X, y, w).coef_)


def test_a_group_is_held_out_whole_and_is_no_input(frame):
    frame["site"] = list("pqrst") * 8
    ranking = jaxreg.compare(frame, "y", ["linear"], groups="site")
    splits = [(frame.site != site, frame.site == site) for site in "pqrst"]
    wanted = fold_rmse(LinearRegression(), frame, splits)
    assert_allclose(sorted(ranking["linear"].fold_rmse), sorted(wanted))
    assert "grouped by site" in repr(ranking) and "site" not in ranking.best.importance.index


@pytest.mark.thorough
def test_a_group_with_two_spellings_gives_a_warning(frame):
    frame["site"] = ["Oslo", "OSLO", "Bodø", "Molde", "Moss"] * 8
    with pytest.warns(jaxreg.DataWarning, match="'Oslo' and 'OSLO'"):
        jaxreg.compare(frame, "y", ["linear"], groups="site")


def test_folds_in_time_order_train_on_the_past_whatever_the_order_of_the_rows(frame):
    day = np.random.default_rng(0).permutation(40) // 2
    frame["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    ranking = jaxreg.compare(frame, "y", ["linear"], time="date", drop=["date"], folds=3)
    splits = [(day < first, (first <= day) & (day < first + 5)) for first in (5, 10, 15)]
    assert_allclose(ranking["linear"].fold_rmse, fold_rmse(LinearRegression(), frame, splits))
    assert np.isnan(ranking["linear"].predictions).tolist() == (day < 5).tolist()
    assert ranking.best.calibration.rows == 30


@pytest.mark.parametrize("folds", [2, 3, 5, 10])
def test_a_tie_is_the_corrected_t_test(folds):
    first, second = np.random.default_rng(folds).uniform(1, 2, (2, folds))
    differences = np.log(first / second)
    t = differences.mean() / np.sqrt((1 / folds + 0.25) * differences.var(ddof=1))
    assert_allclose(ties.p_value(first, second, 0.25), 2 * stats.t.sf(abs(t), folds - 1))


def test_ties_are_marked_and_noise_is_no_better_than_the_mean(frame):
    ranking = jaxreg.compare(frame, models="linear,ridge")
    assert [result.versus_best for result in ranking.rows] == ["best", "tied", "worse"]
    noise = jaxreg.compare(frame.assign(y=frame.y[::-1].to_numpy()), models=["linear"])
    assert "No model is clearly better than predicting the mean." in noise.notes


def test_a_spent_budget_skips_all_but_the_first_model(frame, tmp_path):
    frame.to_csv(data := tmp_path / "data.csv", index=False)
    options = "--models", "linear,svr,gp", "--time-budget", 0, "--json", "-o", tmp_path / "m"
    code, out, _ = run("compare", data, *options)
    statuses = {model["name"]: model["status"] for model in json.loads(out)["models"]}
    assert code == 0 and statuses == {"linear": "ok", "svr": "skipped", "gp": "skipped"}
    assert jaxreg.load(tmp_path / "m").calibration.rows == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "a"}, "No weight may be negative"),
        ({"weights": "y"}, "both the target and the weights"),
        ({"weights": np.ones(40)}, "must name a column"),
        ({"target": np.ones(40)}, "target must name a column"),
        ({"groups": "gappy"}, "'gappy' has no value in 1 of 40 rows"),
        ({"groups": "site"}, "5 folds from 2 groups"),
        ({"groups": "site", "time": "a"}, "either groups or time"),
        ({"time": "site"}, "dates or numbers"),
        ({"time": "when"}, "'when'"),
        ({"time_budget": -1}, "0 seconds or more"),
        ({"models": [jaxreg.Ridge()]}, "given by name"),
    ],
)
def test_a_mistake_is_named(frame, options, message):
    frame = frame.assign(site=["p", "q"] * 20, gappy=[np.nan, *range(39)])
    with pytest.raises(ValueError, match=message):
        jaxreg.compare(frame, **{"target": "y", "models": ["linear"]} | options)
