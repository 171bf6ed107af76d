"""The model that the manual builds from `jaxreg.extend`, and the register that it joins."""

import contextlib
import json
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from typer.testing import CliRunner

import jaxreg
from jaxreg import extend, registry
from jaxreg.cli.app import app
from jaxreg.io import Layout
from jaxreg.registry import entries
from jaxreg.runtime import identity
from jaxreg.tables import Comparison
from tests.saved import FOLDER
from tests.support import table

pytestmark = pytest.mark.xdist_group("extend")
ROOT = Path(__file__).parents[1]
CODE = "\n".join(
    re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(encoding="utf-8"))
)
X, y, w = table()
y[:4] += 30
DELTA, ALPHA = 0.3, 0.5


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """What the page's code defines. Its model stays registered only for these tests."""
    namespace = {"__name__": "__main__"}
    with mock.patch.dict(entries._entries):
        with contextlib.chdir(tmp_path_factory.mktemp("extend")):
            exec(CODE, namespace)
        yield types.SimpleNamespace(**namespace)


def test_the_page_uses_only_public_names(page):
    assert set(re.findall(r"from (jaxreg\S*) import", CODE)) == {"jaxreg", "jaxreg.extend"}
    assert set(re.findall(r"\bextend\.(\w+)", CODE)) <= set(extend.__all__)


def test_the_page_s_results(page):
    assert_allclose(page.fitted.coef, [1, -2, 0, 0, 0], atol=0.1)
    assert_allclose(page.fitted.outlier_share, 0.1)
    assert type(page.loaded) is page.HuberFit
    assert_array_equal(page.loaded.predict(X), page.fitted.predict(X))


@pytest.mark.parametrize(
    ("form", "atol"),
    [
        (np.asarray, 1e-7),
        pytest.param(np.float32, 1e-2, marks=pytest.mark.thorough),
        pytest.param(sparse.csr_array, 1e-7, marks=pytest.mark.thorough),
    ],
)
def test_the_fit_meets_the_optimality_condition(page, form, atol):
    fitted = page.Huber(DELTA, ALPHA).fit(form(X), y, w)
    coef = np.asarray(fitted.coef)
    residuals = y - X @ coef - float(fitted.intercept)
    pull = w * np.clip(residuals, -DELTA, DELTA)
    assert fitted.info.converged and 4 <= np.sum(np.abs(residuals) > DELTA) < 30
    assert_allclose([*(X.T @ pull), pull.sum()], [*(ALPHA * coef), 0], atol=atol)


def test_the_gradient_agrees_with_finite_differences(page):
    def loss(delta, alpha, X, y, w):
        fitted = page.Huber(delta, alpha).fit(X, y, w)
        return fitted.coef @ np.arange(1.0, 6.0) + fitted.intercept

    point = DELTA, ALPHA, X, y, w
    slopes = jax.jit(jax.grad(loss, range(5)))(*point)
    rng = np.random.default_rng(0)
    for i, slope in enumerate(slopes):
        direction = rng.normal(size=np.shape(slope))
        ahead, behind = (
            loss(*point[:i], point[i] + h * direction, *point[i + 1 :]) for h in (1e-5, -1e-5)
        )
        assert_allclose(np.sum(slope * direction), (ahead - behind) / 2e-5, rtol=1e-3)


def test_a_batch_under_jit_equals_separate_fits_and_marks_its_failure(page):
    deltas = np.array([0.1, 2.0, -1.0])
    batch = jax.jit(jax.vmap(lambda delta: page.Huber(delta, ALPHA).fit(X, y, w)))(deltas)
    for delta, coef in zip(deltas[:2], batch.coef, strict=False):
        assert_allclose(coef, page.Huber(delta, ALPHA).fit(X, y, w).coef, rtol=1e-8)
    assert batch.info.failed.tolist() == [False, False, True] and np.isnan(batch.coef[2]).all()


@pytest.mark.parametrize("batch_size", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_grid_search_runs_the_registered_sweep(page, batch_size):
    model = page.Huber(DELTA)
    with mock.patch.object(page.Huber, "_fit", side_effect=AssertionError("It fitted apart.")):
        search = jaxreg.grid_search(
            model, {"alpha": [10, 0.1]}, X, y, w, refit=False, batch_size=batch_size
        )
    for row in search.table:
        alone = jaxreg.cross_validate(page.Huber(DELTA, row["alpha"]), X, y, w)
        assert_allclose(row["fold_scores"], alone["rmse"], rtol=1e-7)


def test_the_command_line_serves_a_registered_model(page, tmp_path, monkeypatch):
    def run(command):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(X, columns=list("abcde")).assign(price=y)
    frame.to_csv("data.csv", index=False)
    compared = json.loads(run("compare data.csv --models huber,linear --json"))["models"]
    mae = {model["name"]: model["mae"] for model in compared}
    assert mae["huber"] < 0.7 * mae["linear"]
    run("fit data.csv --model huber -o model")
    _, equation, outliers, *_ = run("show model").split("\n\n")
    assert outliers.startswith("10% of the rows")
    predictions = np.array(run("predict model data.csv").split()[1:], float)
    shown = eval(f"({equation.removeprefix('price = ')})", {}, dict(frame))
    assert_allclose(shown, predictions, rtol=1e-7)


@pytest.mark.parametrize("cv", [5, 40])
def test_a_comparison_scores_as_cross_validation_does(cv):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(price=y)
    (result,) = Comparison(frame, Layout.infer(frame), cv).results(["linear"])
    wanted = jaxreg.cross_validate(jaxreg.LinearRegression(), X, y, cv=cv)
    assert_allclose([result.rmse, result.mae, result.r2], list(wanted.mean.values()))
    assert_allclose(result.predictions, wanted.predictions)


def test_registering_leaves_stored_programs_their_fast_path(page):
    assert "huber" in registry.names() and identity._is_as_written()


def test_an_entry_s_parts_have_defaults(monkeypatch):
    class Own(jaxreg.Ridge):
        pass

    monkeypatch.setitem(entries._entries, "own", None)  # so that it is removed again
    extend.register("own", Own, jaxreg.PenalisedFit)
    recipe, fitted = registry.recipe_named("own"), jaxreg.Ridge().fit(X, y)
    assert type(recipe.model(None)) is Own and recipe.grid(None) == {}
    assert registry.sweep_of(Own()) is None
    assert registry.display_of(fitted, "own") is registry.display_of(fitted, "ridge") is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a,b", jaxreg.Ridge, jaxreg.LinearFit), "no comma"),
        (("own", jaxreg.Ridge(), jaxreg.LinearFit), "model must be a subclass of Model"),
        (("own", jaxreg.Ridge, jaxreg.Ridge), "fitted must be a subclass of Fitted"),
    ],
)
def test_a_bad_registration_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        extend.register(*arguments)


def test_every_fitted_type_is_public():
    def below(cls):
        return {cls}.union(*map(below, cls.__subclasses__()))

    own = [cls for cls in below(jaxreg.Fitted) if cls.__module__.startswith("jaxreg.")]
    leaves = [cls.__name__ for cls in own if not below(cls) & set(own) - {cls}]
    assert "SVRFit" in leaves and set(leaves) <= set(jaxreg.__all__)


@pytest.mark.processes
@pytest.mark.parametrize("first", ["import jaxreg", "import jaxreg.tables.comparison"])
def test_a_table_model_opens_whichever_layer_is_imported_first(first):
    program = (
        f"{first}; import sys; from tests.saved import Record;"
        "fitted = jaxreg.load(sys.argv[1], types=[Record]).fitted;"
        "from jaxreg.io import TableModel; assert type(fitted) is TableModel"
    )
    command = [sys.executable, "-c", program, str(FOLDER / "table.jaxreg")]
    assert subprocess.run(command, cwd=ROOT).returncode == 0
