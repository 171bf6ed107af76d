"""Which inputs matter, and what `show` makes of a model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import jaxreg
from jaxreg.cli import show
from jaxreg.tables import TableModel
from tests.test_cli import run


@pytest.fixture(scope="module")
def exact():
    """A model that is exactly right, of independent inputs, and its table."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "idle": rng.normal(size=2000),
            "x": rng.normal(size=2000),
            "zone": rng.choice(list("ABC"), 2000),
            "count": rng.integers(0, 50, 2000),
        }
    )
    zone = table.zone.map({"A": 0.0, "B": 1.0, "C": 4.0})
    table["y"] = 3 * table.x + zone + 0.05 * table["count"]
    return TableModel.fit(LinearRegression(), table), table, zone


def test_shuffling_an_additive_term_adds_twice_its_variance(exact):
    model, table, zone = exact
    found = model.importance
    assert list(found.index) == ["x", "zone", "count", "idle"]
    deviations = [3 * table.x.std(), zone.std(), 0.05 * table["count"].std(), 0]
    assert_allclose(found.importance, np.sqrt(2) * np.array(deviations), rtol=0.03, atol=1e-9)
    assert (found.spread / found.importance)[:3].between(0.005, 0.1).all()


def test_the_partial_dependence_of_an_additive_term_is_that_term(exact):
    model, table, _ = exact
    by_x, by_zone = model.partial_dependence("x"), model.partial_dependence("zone")
    assert_allclose(np.diff(by_x) / np.diff(by_x.index), 3)
    assert_allclose(by_zone[["B", "C"]] - by_zone["A"], [1, 4])
    assert model.partial_dependence("count").index.isin(table["count"]).all()
    with pytest.raises(ValueError, match="not among the leading inputs"):
        model.partial_dependence("y")


@pytest.mark.thorough
def test_show_ranks_and_rounds_terms_and_lists_the_inputs(frame, tmp_path):
    frame["b"] *= 1000  # the smallest coefficient, and the term that varies most
    model = jaxreg.fit(frame, model="linear")
    jaxreg.save(model, path := tmp_path / "m")
    code, out, _ = run("show", path, "--plot", tmp_path / "inputs.svg")
    equation = out.split("\n\n")[1].removeprefix("y = ")
    _, *terms = equation.splitlines()
    assert code == 0 and [term[-1] for term in terms[:3]] == ["b", "a", "c"]
    assert all(len(term.split()[1].lstrip("0.").replace(".", "")) <= 4 for term in terms)
    shown = eval(f"({equation})", {}, dict(frame))
    assert_allclose(shown, model.predict(frame), atol=0.003 * frame.y.std())
    assert f"\nb      {model.importance.importance['b']:12.3g}" in out
    assert "as one input varies" in out and "<svg" in (tmp_path / "inputs.svg").read_text()


def test_a_summary_has_the_tables_names_and_units(frame):
    frame["b"] = 5000 + 100 * frame.b
    model = jaxreg.fit(frame, model="ridge")
    summary = model.summary()
    assert summary.names == ("(intercept)", *"abcde")
    assert_allclose(summary.coef[0] + frame.iloc[:, :5] @ summary.coef[1:], model.predict(frame))
    assert "standardised" in str(TableModel.fit(jaxreg.LinearRegression(), frame).summary())


@pytest.mark.thorough
def test_names_stay_text_in_a_notebook(frame):
    frame = frame.rename(columns={"b": "<b>b\x1b", "y": "<script>"})
    ranking = jaxreg.compare(frame, models=["linear"])
    for page in (ranking._repr_html_(), ranking.best._repr_html_()):
        assert "&lt;script&gt;" in page and "<script" not in page
    assert "<td>&lt;b&gt;b\\x1b</td>" in page and "<b>" not in page
    assert ranking.best.explanation.figure()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_a_long_display_is_cut_unless_all_is_asked_for(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(show, "_MOST_LINES", 4)
    formula = "y ~ {a - e} + b + c + I(d + 1) + e"
    jaxreg.save(jaxreg.fit(frame, model="linear", formula=formula), path := tmp_path / "m")
    cut, whole = run("show", path)[1], run("show", path, "--all")[1]
    assert "more lines, which --all lists" in cut and "p-value" not in cut and "shuffled" in cut
    assert "p-value" in whole and " * (a - e)\n" in whole and " * I(d + 1)\n" in whole
