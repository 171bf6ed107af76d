"""The command line, as a user meets it."""

import dataclasses
import io
import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxreg
from jaxreg import registry
from jaxreg.cli.app import app
from jaxreg.io import Layout
from jaxreg.registry import entries
from jaxreg.registry.recipes import Recipe, Rows
from jaxreg.tables import Trainer, table_model
from tests.support import table


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


@pytest.fixture
def frame():
    """Five inputs in awkward units, so the shapes are those that other tests compile."""
    X, y, _ = table()
    frame = pd.DataFrame(X * [1, 100, 0.1, 1, 1] + [0, 5000, 0, 0, 0], columns=list("abcde"))
    return frame.assign(price=1000 * (y + 3))


@pytest.fixture
def data(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    return "data.csv"


def test_compare_on_auto_mpg():
    code, out, err = run(
        "compare", "auto-mpg", "--models", "ridge,lasso,kernel-ridge,svr", "--json"
    )
    report = json.loads(out)
    rmse = {model["name"]: model["rmse"] for model in report["models"]}
    assert code == 0 and "svr" in err and report["rows"] == 398
    assert list(rmse.values()) == sorted(rmse.values())
    assert 2.9 < rmse["ridge"] < 3.1 and 2.9 < rmse["lasso"] < 3.1
    assert rmse["kernel-ridge"] < 2.85 and rmse["svr"] < 2.85
    assert {"mae", "r2", "size", "seconds", "status"} <= set(report["models"][0])


@pytest.mark.parametrize(
    ("fault", "exit_code"), [(RuntimeError("on fire"), 0), (KeyboardInterrupt, 130)]
)
def test_a_failure_or_ctrl_c_keeps_the_other_results(data, monkeypatch, fault, exit_code):
    def broken(rows):
        raise fault

    monkeypatch.setitem(entries._entries, "svr", None)  # so that the real one comes back
    registry.register("svr", jaxreg.SVR, jaxreg.Fitted, recipe=Recipe(broken))
    code, out, _ = run("compare", data, "--models", "linear,svr", "--device", "cpu")
    assert code == exit_code and "on cpu" in out
    assert re.search(r"linear .* ok", out)
    assert ("svr: on fire" in out) == (exit_code == 0)


def test_held_out_rows_do_not_steer_their_fold(frame, data):
    def first_fold():
        out = run("compare", data, "--models", "ridge", "--json")[1]
        return json.loads(out)["models"][0]["fold_settings"]

    before = first_fold()
    frame.iloc[next(jaxreg.KFold().splits(len(frame)))[1], -1] *= -300
    frame.to_csv(data, index=False)
    after = first_fold()
    assert after[0] == before[0] and after[1:] != before[1:]


@pytest.mark.parametrize("name", registry.names())
def test_fit_predict_and_show(name, frame, data):
    assert run("fit", data, "--model", name, "-o", "model")[0] == 0
    frame.iloc[:, ::-1].drop(columns="price").to_csv("new.csv", index=False)
    assert run("predict", "model", "new.csv", "-o", "out.csv")[0] == 0
    result = pd.read_csv("out.csv")
    assert list(result) == ["prediction", "std"][: 1 + (name in ("linear", "gp", "rvr"))]
    assert np.std(result.prediction - frame.price) < 0.7 * frame.price.std()
    code, out, _ = run("show", "model", "--exact")
    assert code == 0 and "price" in out
    if name in ("linear", "ridge", "lasso", "polynomial"):
        equation = out.split("\n\n")[1].removeprefix("price = ").replace("^", "**")
        shown = eval(f"({equation})", {}, dict(frame))
        assert_allclose(shown, result.prediction, rtol=1e-3 if name == "polynomial" else 1e-7)


def test_settings_are_kept_and_the_rest_is_tuned(data):
    run("fit", data, "--model", "svr", "--set", "C=7", "--set", "epsilon=0.2", "-o", "model")
    model = jaxreg.load("model")
    assert model.fitted.epsilon == 0.2 and np.abs(model.fitted.coef).max() <= 7
    assert set(model.settings) == {"C", "epsilon", "kernel.lengthscale"}
    assert len(pd.read_csv(io.StringIO(run("predict", "model", data)[1]))) == 40


def test_a_model_that_tunes_itself_does_so_on_a_sample_of_a_long_table(frame, monkeypatch):
    recipe = dataclasses.replace(registry.recipe_named("gp"), tuning_rows=35)
    monkeypatch.setitem(entries._entries, "short", None)  # so that it is removed again
    registry.register("short", jaxreg.GaussianProcess, jaxreg.Fitted, recipe=recipe)
    trainer = Trainer("short", Layout.infer(frame))
    trained = trainer.train(frame)
    X, y = trained.encoder.encode(frame)
    sample = np.sort(np.random.default_rng(0).permutation(40)[:35])
    wanted = recipe.model(Rows(X, y, ())).fit(X[sample], y[sample])
    assert trainer.notes == ["tuned on 35 rows"] and trained.fitted.size == 40
    assert_allclose(trained.fitted.noise, wanted.noise)
    fixed = Trainer("short", trainer.layout, given={"optimize": False, "per_feature": False})
    fixed.train(frame)
    assert fixed.notes == []


def test_describe_keeps_names_as_text(frame, data):
    frame.loc[0, "b"] = np.nan
    frame.rename(columns={"a": "[red]a\x1b[2J"}).to_csv(data, index=False)
    code, out, _ = run("describe", data)
    assert code == 0 and "[red]a\\x1b[2J" in out and "\x1b" not in out
    assert re.search(rf"\nb +numeric +1 +39 +{frame.b.corr(frame.price):.2f}", out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare absent.csv", "absent.csv"),
        ("compare data.csv --models forest", "Unknown model 'forest'"),
        ("compare data.csv --target prize", "prize"),
        ("compare data.csv --folds 99", "99 folds from 40 rows"),
        ("describe data.csv --read comma=yes", "no option 'comma'"),
        ("fit data.csv --model svr --set C=-1 -o m", "C must be positive"),
        ("fit data.csv --model svr --set C -o m", "name=value"),
        ("fit data.csv --model svr --set gamma=1 -o m", "no setting 'gamma'"),
        ("fit data.csv --model ridge -o data.csv", "also an input"),
        ("fit data.csv --model ridge -o nowhere/m", "does not exist"),
        ("predict data.csv data.csv", "model file"),
    ],
)
def test_a_mistake_gives_one_message(data, arguments, message):
    code, out, err = run(*arguments.split())
    assert code == 1 and out == "" and err.count("error: ") == 1 and message in err


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_asking_for_a_missing_gpu_fails(data):
    code, _, err = run("compare", data, "--device", "gpu")
    assert code == 1 and "no GPU" in err


def test_the_report_is_one_page_in_which_names_stay_text(frame, data):
    frame.rename(columns={"price": "<script>$\\x$", "a": '"><img src=x>'}).to_csv(data, index=False)
    code, out, _ = run("compare", data, "--models", "linear,ridge", "--json", "--report", "r.html")
    page = Path("r.html").read_text(encoding="utf-8")
    assert code == 0 and "<script" not in page and "&lt;script&gt;$\\x$" in page
    assert re.findall(r'<[^>]*src="?(\w+)', page) == ["data"] * 4
    assert f"<td>{json.loads(out)['models'][0]['rmse']:.4g}</td>" in page
    assert "<td>alpha</td>" in page and jax.__version__ in page


def test_predict_streams_and_a_late_fault_leaves_the_old_output(frame, data, monkeypatch):
    assert run("fit", data, "--model", "linear", "-o", "m")[0] == 0
    wanted = pd.read_csv(io.StringIO(run("predict", "m", data)[1]))
    monkeypatch.setattr(table_model, "_CELLS_A_PART", 120)
    frame.to_parquet("data.parquet")
    for source in (data, "data.parquet"):
        assert run("predict", "m", source, "-o", "out.csv")[0] == 0
        assert_allclose(pd.read_csv("out.csv"), wanted)
    Path(data).write_text(Path(data).read_text() + "1,2\n")
    code, _, err = run("predict", "m", data, "-o", "out.csv")
    assert code == 1 and "line 42" in err and len(pd.read_csv("out.csv")) == len(frame)


def test_fit_stops_at_its_time_limit_and_can_go_on(data):
    command = "fit", data, "--model", "lasso", "--set", "alpha=0.01", "-o", "m", "--checkpoint", "c"
    assert "time limit" in run(*command, "--time-limit", 0)[2]
    assert run(*command)[0] == 0 and jaxreg.load("m").fitted.info.converged
    assert len(np.load("c")) > 1
