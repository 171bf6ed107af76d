"""Formulas in `fit`, `compare`, model files and the command line. Most have five columns."""

import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg
from tests.test_cli import run

FORMULA = "y ~ b * C(zone) + np.sin(a) + c"


@pytest.fixture
def frame(frame):
    return frame.assign(zone=["north", "south"] * 20, firm=np.arange(40) // 4, w=np.exp(frame.e))


def assert_same(summary, wanted):
    names = [name.replace("(intercept)", "Intercept") for name in summary.names]
    assert sorted(names) == sorted(wanted.params.index)
    assert_allclose(summary.coef, wanted.params[names], rtol=1e-6)
    assert_allclose(summary.conf_int, wanted.conf_int().loc[names], rtol=1e-6)


@pytest.mark.parametrize("formula", [FORMULA, "np.log(y) ~ 0 + C(zone) + a + b + c"])
def test_a_summary_is_that_of_statsmodels(frame, formula):
    model, wanted = (
        jaxreg.fit(frame, model="linear", formula=formula),
        smf.ols(formula, frame).fit(),
    )
    assert_same(model.summary(), wanted)
    inverse = np.exp if "log" in formula else np.asarray
    assert_allclose(model.predict(frame), inverse(wanted.fittedvalues))


@pytest.mark.thorough
def test_groups_cluster_the_errors_and_weights_follow_their_rows_past_gaps(frame):
    frame.loc[3, "c"] = frame.loc[8, "y"] = np.nan
    options = {"groups": "firm", "weights": "w", "settings": {"weight_type": "variance"}}
    with pytest.warns(jaxreg.DataWarning, match="2 of 40"):
        model = jaxreg.fit(frame, model="linear", formula=FORMULA, **options)
    rows = frame.dropna()
    wanted = smf.wls(FORMULA, rows, weights=rows.w)
    assert_same(model.summary(), wanted.fit("pinv", "cluster", {"groups": rows.firm}, use_t=True))


@pytest.mark.thorough
def test_a_glm_takes_a_formula(frame):
    frame["y"] = frame.y.round()
    model = jaxreg.fit(frame, model="glm", formula=FORMULA, settings={"family": "poisson"})
    assert_same(model.summary(), smf.glm(FORMULA, frame, family=sm.families.Poisson()).fit())


@pytest.mark.thorough
def test_each_fold_learns_its_own_knots(frame):
    formula = "y ~ cr(a, df=3, constraints='center') + b + c"
    ranking = jaxreg.compare(frame, models=["linear"], formula=formula)
    for train, test in jaxreg.KFold(5, seed=0).splits(40):
        inside = test[frame.a[test].between(frame.a[train].min(), frame.a[train].max())]
        wanted = smf.ols(formula, frame.iloc[train]).fit().predict(frame.iloc[inside])
        assert_allclose(ranking["linear"].predictions[inside], wanted)
    assert ranking.best.formula == formula and formula in repr(ranking)


def test_the_command_line_stores_a_formula_and_uses_it(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    frame[["zone", "c", "b", "a"]].to_csv("new.csv", index=False)
    assert run("fit", "data.csv", "--model", "linear", "--formula", FORMULA, "-o", "m")[0] == 0
    written = pd.read_csv(io.StringIO(run("predict", "m", "new.csv", "--level", 0.9)[1]))
    assert_allclose(written.prediction, smf.ols(FORMULA, frame).fit().fittedvalues)
    assert frame.y.between(written.lower, written.upper).mean() >= 0.9
    out = run("show", "m")[1]
    assert out.startswith(f"linear: {FORMULA}\n") and "* b:C(zone)[T.south]\n" in out
    assert list(jaxreg.load("m").importance.index) == ["b", "a", "c", "zone"]
    out = run("compare", "data.csv", "--models", "linear", "--formula", FORMULA, "--json")[1]
    assert json.loads(out)["formula"] == FORMULA


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["ridge", "polynomial", "tree", "kernel-ridge"])
def test_a_formula_of_plain_columns_changes_nothing(frame, name):
    plain = jaxreg.fit(frame[[*"abcde", "y"]], model=name)
    model = jaxreg.fit(frame, model=name, formula="y ~ . - w - zone", drop=["firm"])
    assert_allclose(model.predict_interval(frame), plain.predict_interval(frame))
    pd.testing.assert_frame_equal(model.importance, plain.importance)


def test_a_file_whose_formula_names_other_code_does_not_load(frame, tmp_path, capsys):
    jaxreg.save(jaxreg.fit(frame, model="linear", formula=FORMULA, folds=0), tmp_path / "m")
    with zipfile.ZipFile(tmp_path / "m") as old, zipfile.ZipFile(tmp_path / "edited", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"np.sin(a)", b"print(12)"))
    with pytest.raises(ValueError, match="'print' is not a known transform"):
        jaxreg.load(tmp_path / "edited")
    assert capsys.readouterr().out == ""


@pytest.mark.thorough
def test_a_term_that_refuses_shuffled_rows_loses_only_the_importances(frame):
    frame["d"] = frame.a + np.exp(frame.d)
    model = jaxreg.fit(frame, model="linear", formula="y ~ log(d - a) + a + b + c + e")
    assert model.calibration.rows == 40
    with pytest.raises(ValueError, match=r"no importances.*log\(d - a\)"):
        _ = model.importance


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": FORMULA, "target": "a"}, "the formula's is 'y'"),
        ({"target": FORMULA}, "Give it as the formula"),
        ({"formula": "log(firm) ~ a"}, "Use log1p"),
        ({"formula": "log(a) ~ b"}, "cannot be negative"),
        ({"formula": "y ~ log(a)"}, r"'log\(a\)': the value is not finite where a = -"),
        ({"formula": "y ~ height"}, "'height'"),
    ],
)
@pytest.mark.parametrize("workflow", [jaxreg.fit, jaxreg.compare])
def test_a_mistake_is_named(frame, workflow, options, message):
    with pytest.raises(ValueError, match=message):
        workflow(frame, **options)
