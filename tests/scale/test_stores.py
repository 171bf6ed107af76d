"""Streamed and sharded rows give the answer of rows in memory."""

import gc
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.core import checks
from jaxreg.design import streamed
from jaxreg.kernels import RBF
from tests.support import compilations, table

ROWS, BUDGET = 1001, 1.2e6
MODELS = {
    "linear": jaxreg.LinearRegression(),
    "ridge": jaxreg.Ridge(3.0),
    "glm": jaxreg.GLM("poisson"),
    "nystrom": jaxreg.NystromRidge(n_centers=12, fit_intercept=True),
    "rbf": jaxreg.RBFNetwork(6),
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def data():
    """With rows of weight 0 that lie far away, and with copies of rows."""
    X, y, w = table(n=ROWS, d=40)
    w[::7], X[7], X[500:520] = 0, 1e6, X[520:540]
    return X, np.abs(y), w


@pytest.fixture
def mesh():
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))


def assert_same(found, wanted, X):
    assert_allclose(found.predict(X[:7]), wanted.predict(X[:7]), rtol=1e-8)
    if hasattr(wanted, "statistics"):
        for robust in (False, True):
            with pytest.warns(jaxreg.DataWarning, match="not whole numbers"):
                errors = [f.summary(robust=robust).std_error for f in (found, wanted)]
            assert_allclose(*errors, rtol=1e-6)


@each_model
@pytest.mark.thorough
def test_a_memory_mapped_array_gives_the_same_fit(name, data, tmp_path):
    np.save(tmp_path / "X.npy", data[0])
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    with jaxreg.memory_budget(BUDGET):
        assert isinstance(checks.as_rows(X, stores=MODELS[name]._stores()), streamed.Streamed)
        found = MODELS[name].fit(X, *data[1:])
    assert_same(found, MODELS[name].fit(*data), data[0])


@pytest.fixture
def no_cpu_back_end(monkeypatch):
    """Asking for a CPU by name fails, and so does JAX's callback, as under JAX_PLATFORMS=cuda."""
    local_devices = jax.local_devices

    def without_cpu(process_index=None, backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return local_devices(process_index, backend)

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    monkeypatch.setattr(jax, "pure_callback", lambda *args, **kwargs: without_cpu(backend="cpu"))


@pytest.mark.thorough
def test_streaming_needs_no_cpu_back_end(data, no_cpu_back_end):
    X, y, w = data[0][:, :39], *data[1:]  # a shape whose programs no other test has loaded
    rows, picked = streamed.Streamed.of(X, X.dtype), np.array([[3, 1, 4], [1, 5, 9]])
    assert_allclose(rows[picked], X[picked], rtol=0)
    assert_allclose(jax.jit(jax.vmap(rows.__getitem__, 1))(picked), X[picked.T], rtol=0)
    with jaxreg.memory_budget(BUDGET):
        assert isinstance(checks.as_rows(X, stores=(streamed.Streamed,)), streamed.Streamed)
        fitted = jaxreg.Ridge(3.0).fit(X, y, w)
    residual = w * (y - X @ np.asarray(fitted.coef) - float(fitted.intercept))
    assert_allclose(residual @ X, 3.0 * fitted.coef, atol=1e-8)


def test_batches_give_the_same_fit_and_leave_no_file_open(data):
    def batches():
        return zip(*(np.split(a, [1, 300, 300, 777]) for a in data), strict=True)

    model, open_before = MODELS["ridge"], len(streamed._arrays)
    wanted = model.fit(*data)
    assert_same(model.fit(batches()), wanted, data[0])
    with jaxreg.memory_budget(BUDGET):
        model.fit(batches())
        with compilations() as compiled:
            found = model.fit(batches())
    assert_same(found, wanted, data[0])
    gc.collect()
    assert not compiled and len(streamed._arrays) <= open_before


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "yields no rows"),
        ([np.ones((3, 2))], "batch 0 is not that"),
        ([[1.0, 2.0], [3.0, 4.0]], "y is None"),
        ([(np.ones((3, 2)), np.ones(2))], "Batch 0 has 3 rows"),
        (
            [(np.ones((3, 2)), np.ones(3)), (np.ones((3, 4)), np.ones(3))],
            "Batch 1 has the features",
        ),
    ],
)
def test_bad_batches_are_named(batches, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.Ridge().fit(batches)


def test_streaming_keeps_the_rank_the_gradient_and_the_errors(data):
    X, y, w = data[0].copy(), *data[1:]
    X[:, 1], X[:, 2] = 2 * X[:, 0], 5.0

    def loss(alpha):
        return jaxreg.Ridge(alpha).fit(X, y, w).predict(X[:3]).sum()

    wanted, slope = MODELS["linear"].fit(X, y, w), jax.grad(loss)(2.0)
    with jaxreg.memory_budget(BUDGET):
        found = MODELS["linear"].fit(X, y, w)
        assert found.rank == 38
        assert_allclose(found.coef, wanted.coef, atol=1e-10)
        assert_allclose(found.predict(X), X @ wanted.coef + wanted.intercept, rtol=1e-8)
        assert_allclose(jax.jit(jax.grad(loss))(2.0), slope, rtol=1e-8)
        X[900, 3] = np.nan
        with pytest.raises(ValueError, match="NaN at row 900, column 3"):
            MODELS["ridge"].fit(X, y)
    with jaxreg.memory_budget(1e5), pytest.raises(MemoryError, match="read it in blocks"):
        jaxreg.SVR().fit(X, y)


@pytest.mark.thorough
@each_model
def test_four_devices_give_the_same_fit(name, data, mesh):
    X, y, w = jaxreg.shard(*data, mesh=mesh)
    assert {part.data.shape for part in X.array.addressable_shards} == {(251, 40)}
    found = MODELS[name].fit(X, y, w)
    assert_same(found, MODELS[name].fit(*data), data[0])


@pytest.mark.thorough
def test_an_array_on_a_mesh_is_used_where_it_lies(data, mesh):
    X, y, w = (a[8:1000] for a in data)
    spread = jax.device_put((X, y, w), NamedSharding(mesh, PartitionSpec(("a", "b"))))

    def loss(lengthscale, *rows):
        model = jaxreg.NystromRidge(RBF(lengthscale), n_centers=12)
        return model.fit(*rows).predict(X[:3]).sum()

    both = jax.value_and_grad(loss)
    assert_allclose(both(6.0, *spread), both(6.0, X, y, w), rtol=1e-7)
    assert_allclose(RBF(6.0).matvec(spread[0], spread[0], spread[1]), RBF(6.0).gram(X) @ y)
    fit = jax.jit(MODELS["ridge"].fit).lower(*jaxreg.shard(X, y, w, mesh=mesh)).compile()
    assert "f64[248,40]" in fit.as_text() and "f64[992,40]" not in fit.as_text()


def test_grid_search_on_a_mesh_gives_the_same_table(mesh):
    X, y, w = table()
    grid = {"kernel.lengthscale": [1.0, 2.0, 4.0], "alpha": [0.1, 1.0]}
    found, wanted = (
        jaxreg.grid_search(jaxreg.KernelRidge(), grid, X, y, w, cv=3, mesh=m) for m in (mesh, None)
    )
    assert_allclose(*([row["fold_scores"] for row in s.table] for s in (found, wanted)), rtol=1e-6)


@pytest.mark.parametrize("default", [False, True], ids=["given", "default"])
@pytest.mark.parametrize(
    "model",
    [jaxreg.SVR(RBF(2.0)), jaxreg.Lasso(0.05), jaxreg.RegressionTree(min_samples_leaf=3)],
    ids=["svr", "lasso", "tree"],
)
def test_rows_on_explicit_axes_give_the_same_fit(model, default, mesh):
    rows = table()
    wanted = model.fit(*rows).predict(rows[0])
    spread = jax.device_put(rows, NamedSharding(mesh, PartitionSpec(("a", "b"))))
    with jax.set_mesh(mesh if default else None):
        assert_allclose(model.fit(*spread, key=jax.random.key(1)).predict(spread[0]), wanted)
        traced = jax.eval_shape(lambda X, y, w: model.fit(X, y, w).predict(X), *spread)
    assert traced.shape == wanted.shape


def test_a_model_tree_traces_with_rows_on_explicit_axes(mesh):
    spread = jax.device_put(table(), NamedSharding(mesh, PartitionSpec(("a", "b"))))
    traced = jax.eval_shape(lambda X, y, w: jaxreg.ModelTree().fit(X, y, w).predict(X), *spread)
    assert traced.shape == spread[1].shape


def test_sharding_and_searching_under_a_default_mesh(data, mesh):
    X, y, w = table()
    model, grid = MODELS["ridge"], {"kernel.lengthscale": [1.0, 2.0, 4.0], "alpha": [0.1, 1.0]}
    with jax.set_mesh(mesh):
        rows = jaxreg.shard(*data, mesh=mesh)
        fits = model.fit(*rows), jax.jit(model.fit)(*rows)
        found = jaxreg.grid_search(jaxreg.KernelRidge(), grid, X, y, w, cv=3, mesh=mesh)
    for fitted in fits:
        assert_allclose(fitted.coef, model.fit(*data).coef, rtol=1e-6)
    wanted = jaxreg.grid_search(jaxreg.KernelRidge(), grid, X, y, w, cv=3)
    assert_allclose(found.score, wanted.score, rtol=1e-6)


@pytest.mark.processes
def test_two_processes_with_their_own_rows_give_the_same_fits(tmp_path):
    from tests.scale import process

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", process.__name__, str(port), str(tmp_path)]
    running = [subprocess.Popen([*command, str(i)], cwd=Path(__file__).parents[2]) for i in (0, 1)]
    try:
        wanted = process.results(*process.DATA, mesh=None)
        assert [one.wait(600) for one in running] == [0, 0]
    finally:
        for one in running:
            one.kill()
    for i in (0, 1):
        assert_allclose(np.load(tmp_path / f"{i}.npy"), wanted, rtol=1e-6)
