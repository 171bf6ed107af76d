"""Formulas: their columns, what they store, and what they refuse."""

import formulaic
import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg.io.formula import FormulaEncoder
from tests.support import N, table

X, Y, W = table()
FRAME = pd.DataFrame(
    {
        "a": X[:, 0],
        "b": np.array(["low", "mid", "top"])[np.arange(N) % 3],
        "c": 2 + 4 * (np.arange(N) // 14),
        "x": X[:, 1],
        "unit price": W,
        "y": Y,
    }
)
NEW = FRAME.iloc[::7].assign(a=lambda rows: rows.a / 2, x=lambda rows: rows.x / 2)


@pytest.mark.parametrize(
    "right",
    [
        "a * b + C(c) + bs(x, df=5)",
        "b:C(c) + a:b",
        "0 + b + C(c) + a",
        "(a + x + b)**2 - a:x",
        "b / a + x %in% C(c)",
        "C(b, Treatment('mid')) + C(c, Sum) + C(b, Helmert):x",
        "C(c, contr.treatment(base=6)):a + C(b, Diff) + C(b, levels=['top', 'low', 'mid']):x",
        "poly(a, 3) + scale(x):b + center(np.log(`unit price`)) + `unit price`",
        "cr(x, df=4, constraints='center') + cc(a, df=4) + standardize(c)",
        "bs(x, knots=[-0.5, 0.5], degree=2, include_intercept=True):b",
        "I(a ** 2) + {a * x} + I((x > 0) & (b == 'top')) + np.sqrt(Q('unit price'))",
    ],
)
def test_the_columns_are_formulaics_own_after_saving(right, tmp_path):
    jaxreg.save(FormulaEncoder.of(FRAME, f"y ~ {right}"), tmp_path / "encoder")
    encoder, peer = jaxreg.load(tmp_path / "encoder"), formulaic.model_matrix(right, FRAME)
    assert encoder.layout.intercept == ("Intercept" in peer)
    for rows, wanted in ((FRAME, peer), (NEW, peer.model_spec.get_model_matrix(NEW))):
        wanted = wanted.drop(columns="Intercept", errors="ignore")
        assert list(encoder.feature_names) == list(wanted)
        assert_allclose(encoder.transform(rows), wanted.to_numpy(float), atol=1e-12)


def test_the_columns_span_those_of_patsy():
    formula = "y ~ a * b + C(c) + bs(x, df=5)"
    found, y = FormulaEncoder.of(FRAME, formula).encode(FRAME)
    peer = patsy.dmatrices(formula, FRAME, return_type="dataframe")[1].drop(columns="Intercept")
    assert_allclose(np.sort(found, axis=1), np.sort(peer, axis=1), atol=1e-12)
    assert_array_equal(y, Y)


def test_a_dot_and_awkward_names():
    frame = FRAME.rename(columns={"a": "Sepal.Length", "x": "µg", "c": "class", "b": "log"})
    encoder = FormulaEncoder.of(frame, "y ~ . - `unit price` + exp(µg + Sepal.Length)")
    names = ("Sepal.Length", "log[T.mid]", "log[T.top]", "class", "µg", "exp(µg + Sepal.Length)")
    assert encoder.feature_names == names
    assert_allclose(encoder.transform(frame)[:, -1], np.exp(X[:, 0] + X[:, 1]))


def test_gaps_are_dropped_in_training_and_filled_with_a_warning_afterwards():
    frame = FRAME.assign(a=FRAME.a.mask(FRAME.index == 3), x=np.nan)
    with pytest.warns(jaxreg.DataWarning, match="missing value of 'a': 1 of 40"):
        encoder = FormulaEncoder.of(frame, "y ~ a + b + C(c)")
    assert_array_equal(encoder.encode(frame)[1], np.delete(Y, 3))
    with pytest.warns(jaxreg.DataWarning) as caught:
        row = encoder.transform(pd.DataFrame({"a": [np.nan], "b": ["new"], "c": [7]}))
    assert len(caught) == 3 and "did not see: 'new'" in str(caught[-1].message)
    assert_allclose(row[0], [frame.a.median(), *encoder.encode(frame)[0][:, 1:].mean(axis=0)])


def test_a_spline_extrapolates_with_a_warning():
    encoder = FormulaEncoder.of(FRAME, "y ~ bs(x, df=4)")
    with pytest.warns(jaxreg.DataWarning, match=r"bs\(x, df=4\) is extrapolated"):
        far = encoder.transform(pd.DataFrame({"x": [10.0, 11, 12, 13, 14]}))
    assert_allclose(np.diff(far, 4, axis=0), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("a + b", "target ~ terms"),
        ("y ~ a +", "target ~ terms"),
        ("y + x ~ a", "target ~ terms"),
        ("y ~ a | b", "cannot have '|'"),
        ("y ~ log(a", "stray quote or bracket"),
        ("y ~ 1", "a term that uses a column"),
        ("y ~ y + a", "target 'y' as an input"),
        ("y ~ z", "no column is named 'z'"),
        ("sqrt(y) ~ a", "left side"),
        ("y ~ log(a)", r"'log\(a\)': the value is not finite where a = -"),
        ("y ~ log(b)", "labels are used as numbers"),
        ("y ~ C(b, Treatment('none'))", "reference 'none' is not among"),
        ("y ~ bs(x, df=2)", r"'bs\(x, df=2\)': Invalid value for `df`"),
        ("y ~ bs(x, df=100000)", "df must be a whole number up to 200"),
        ("y ~ I(9 ** 9 ** 9 * a)", "not finite"),
        ("y ~ print(a)", "'print' is not a known transform"),
        ("y ~ np.load('a')", "'np.load' is not a known transform"),
        ("y ~ a.to_csv('out')", "is not a known transform"),
        ("y ~ I(a.__class__)", "no column is named 'a.__class__'"),
        ("y ~ I([z for z in a])", "is not allowed"),
        ("y ~ I((lambda: a)())", "is not a known transform"),
        ("y ~ Q(print('a'))", "Q cannot take those arguments"),
        ("y ~ bs(x, _state=a)", "bs takes the options df, "),
        ("y ~ bs(x, knots=print(1))", "must be a plain number"),
    ],
)
def test_a_mistake_or_unknown_code_is_refused(formula, message, capsys):
    with pytest.raises(ValueError, match=message):
        FormulaEncoder.of(FRAME, formula)
    assert not capsys.readouterr().out
