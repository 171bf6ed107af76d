"""Prediction intervals that are calibrated on held-out rows."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression

import jaxreg
from jaxreg.tables import TableModel
from tests.saved import FOLDER, Record
from tests.test_cli import run


def fanning(n, seed):
    """A line whose noise grows tenfold from one end to the other."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 10, n)
    return pd.DataFrame({"x": x, "y": 5 * x + x * rng.normal(size=n)})


def test_the_width_is_the_conformal_quantile_of_the_held_out_errors(frame):
    X, y = frame.iloc[:, :5].to_numpy(), frame.y.to_numpy()
    errors = [
        np.abs(LinearRegression().fit(X[train], y[train]).predict(X[test]) - y[test])
        for train, test in jaxreg.KFold(5, seed=0).splits(40)
    ]
    half = np.sort(np.concatenate(errors))[int(np.ceil(0.9 * 41)) - 1]
    model = jaxreg.fit(frame, model="linear")
    lower, upper = model.predict_interval(frame, 0.9)
    assert_allclose([model.predict(frame) - lower, upper - model.predict(frame)], half)
    with pytest.raises(ValueError, match=r"40 held-out rows.*highest level is 0\.9756"):
        model.predict_interval(frame, 0.99)
    for level in (90, None):
        with pytest.raises(ValueError, match="between 0 and 1"):
            model.predict_interval(frame, level)


def test_the_folds_leave_the_fit_of_another_librarys_model_alone(frame):
    theirs, ours = TableModel.fit(LinearRegression(), frame), jaxreg.fit(frame, model="linear")
    assert_allclose(theirs.predict_interval(frame), ours.predict_interval(frame))


@pytest.mark.thorough
def test_one_heavy_row_leaves_too_few_for_a_high_level(frame):
    model = jaxreg.fit(frame.assign(w=[39] + [1] * 39), "y", "linear", weights="w")
    with pytest.raises(ValueError, match=r"40 held-out rows.*uneven weights make them worth 4"):
        model.predict_interval(frame, 0.9)


def test_intervals_hold_their_level_where_the_noise_is_small_and_where_it_is_large():
    model, new = TableModel.fit(LinearRegression(), fanning(3000, 0)), fanning(30_000, 1)
    lower, upper = model.predict_interval(new, 0.9)
    held = ((lower <= new.y) & (new.y <= upper)).groupby(pd.qcut(new.x, 3), observed=True).mean()
    assert held.between(0.87, 0.93).all()


def test_only_a_target_that_was_negative_gets_a_negative_bound(frame):
    frame["y"] = np.maximum(frame.y - 6, 0)
    model = jaxreg.fit(frame, model="linear")
    lower, upper = model.predict_interval(frame, 0.9)
    assert model.predict(frame).min() < 0 and lower.min() == 0 and (upper > lower).all()
    frame.loc[0, "y"] = -0.1
    assert jaxreg.fit(frame, model="linear").predict_interval(frame, 0.9)[0].min() < 0


@pytest.mark.parametrize("least", [0.5, 0.0])
def test_a_log_target_is_fitted_as_a_logarithm_and_answered_in_its_units(frame, least):
    frame["y"] = np.exp(frame.y - frame.y.min()) - 1 + least
    forward, inverse = (np.log, np.exp) if least else (np.log1p, np.expm1)
    model = jaxreg.fit(frame, model="linear", log_target=True)
    by_hand = jaxreg.fit(frame.assign(y=forward(frame.y)), model="linear")
    assert_allclose(model.predict(frame), np.maximum(inverse(by_hand.predict(frame)), 0))
    assert_allclose(model.predict_interval(frame), inverse(by_hand.predict_interval(frame)))
    with pytest.raises(ValueError, match="cannot be negative, but 'y' holds"):
        jaxreg.fit(frame.assign(y=frame.y - 2), log_target=True)


def test_predict_writes_the_bounds_of_a_saved_model(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    assert run("fit", "data.csv", "--model", "linear", "-o", "m")[0] == 0
    written = pd.read_csv(io.StringIO(run("predict", "m", "data.csv", "--level", 0.8)[1]))
    assert list(written) == ["prediction", "lower", "upper", "std"]
    wanted = jaxreg.fit(frame, model="linear").predict_interval(frame, 0.8)
    assert_allclose([written.lower, written.upper], wanted)


def test_an_older_file_says_that_it_has_no_calibration_and_can_be_given_one(tmp_path):
    old = jaxreg.load(FOLDER / "table.jaxreg", types=[Record]).fitted
    jaxreg.save(old, path := tmp_path / "old.jaxreg")
    assert "has no calibration" in run("show", path)[1] and "no calibration" in old._repr_html_()
    code, _, err = run("predict", path, "auto-mpg", "--level", 0.9, "-o", tmp_path / "out.csv")
    assert code == 1 and "has no calibration" in err and not Path(tmp_path / "out.csv").exists()
    cars = jaxreg.read_table("auto-mpg")
    calibrated = old.calibrated(cars)
    lower, upper = calibrated.predict_interval(cars, 0.9)
    assert_array_equal(calibrated.predict(cars), old.predict(cars))
    assert 0.9 <= cars.iloc[:, -1].between(lower, upper).mean() < 0.91
