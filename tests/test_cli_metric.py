"""Ranking and tuning by the mean absolute error, and naming a loss on the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg.io import Layout
from jaxreg.registry.recipes import Rows
from jaxreg.tables import Comparison, Result, Trainer
from jaxreg.tables.comparison import ranked
from tests.support import table
from tests.test_cli import run


@pytest.fixture
def frame(tmp_path, monkeypatch):
    """A table with two outliers, also written to data.csv."""
    X, y, _ = table()
    y[:2] += 8
    frame = pd.DataFrame(X, columns=list("abcde")).assign(price=y)
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    return frame


def test_each_error_has_its_own_order():
    def result(name, rmse, mae):
        return Result(name=name, rmse=rmse, mae=mae, status="ok", seconds=0, notes=())

    results = [result("failed", None, None), result("robust", 3, 1), result("mean", 2, 1.5)]
    names = [r.name for r in results]
    assert [r.name for r in ranked(results, names)] == ["mean", "robust", "failed"]
    assert [r.name for r in ranked(results, names, "mae")] == ["robust", "mean", "failed"]


def test_compare_ranks_and_tunes_by_mae(frame):
    command = "compare", "data.csv", "--models", "linear,ridge"
    by_rmse = json.loads(run(*command, "--json")[1])
    by_mae = json.loads(run(*command, "--json", "--metric", "mae")[1])
    assert (by_rmse["metric"], by_mae["metric"]) == ("rmse", "mae")
    errors = [model["mae"] for model in by_mae["models"]]
    assert errors == sorted(errors)
    before, after = (
        next(model for model in report["models"] if model["name"] == "ridge")
        for report in (by_rmse, by_mae)
    )
    assert before["fold_settings"] != after["fold_settings"]
    assert after["mae_std"] == pytest.approx(np.std(after["fold_mae"], ddof=1))

    ranking = Comparison(frame, Layout.infer(frame), metric="mae").ranking(["linear", "ridge"])
    assert [result.mae for result in ranking] == pytest.approx(errors)
    _, out, err = run(*command, "--metric", "mae")
    assert out.index("MAE") < out.index("± sd") < out.index("RMSE") and "ridge: MAE" in err


def test_an_unknown_metric_or_loss_is_named(frame):
    with pytest.raises(ValueError, match='"rmse" or "mae"'):
        Comparison(frame, Layout.infer(frame), metric="r2")
    assert run("compare", "data.csv", "--metric", "r2")[0] == 2
    code, _, err = run("fit", "data.csv", "--model", "kernel-model", "--set", "loss=x", "-o", "m")
    assert code == 1 and "The losses are squared, huber" in err


@pytest.mark.thorough
def test_the_report_follows_the_metric(frame):
    run("compare", "data.csv", "--models", "linear", "--metric", "mae", "--report", "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<th>MAE</th><th>± sd</th>" in page and "The MAE of each model" in page


@pytest.mark.thorough
def test_a_quantile_is_tuned_on_its_own_loss(frame):
    settings = "--set", "loss=quantile", "--set", "loss.level=0.9"
    assert run("fit", "data.csv", "--model", "kernel-model", *settings, "-o", "model")[0] == 0
    trained = jaxreg.load("model")
    X, y = trained.encoder.encode(frame)
    recipe, rows = jaxreg.registry.recipe_named("kernel-model"), Rows(X, y, ())

    def pinball(y, prediction, w):
        r = y - prediction
        return (w * r * (0.9 - (r < 0))).sum() / w.sum()

    model = jaxreg.replace(recipe.model(rows), {"loss.level": 0.9})
    search = jaxreg.grid_search(model, recipe.grid(rows), X, y, metric=pinball, refit=False)
    assert search.settings.items() <= trained.settings.items()
    median = Trainer("kernel-model", Layout.infer(frame)).train(frame)
    assert np.mean(trained.predict(frame) - median.predict(frame)) > 0


@pytest.mark.thorough
def test_a_linear_model_takes_a_loss_and_a_group_penalty(frame):
    settings = "loss=huber", "penalty=group-lasso", "penalty.groups=2", "penalty.alpha=0.1"
    options = [word for setting in settings for word in ("--set", setting)]
    assert run("fit", "data.csv", "--model", "linear-model", *options, "-o", "model")[0] == 0
    trained = jaxreg.load("model")
    model = jaxreg.LinearModel(jaxreg.losses.Huber(), jaxreg.penalties.GroupLasso(2, 0.1))
    expected = model.fit(*trained.encoder.encode(frame)).coef
    np.testing.assert_allclose(trained.fitted.coef, expected, atol=1e-7)
    assert expected[0] != 0 and expected[4] == 0
