"""Programs are compiled once, are never stale, and do not pile up."""

import gc
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg.kernels import RBF, Kernel
from jaxreg.models import posterior
from jaxreg.models.posterior import centre
from jaxreg.runtime import compiler, executables, identity, lapack, loaded, program, store
from jaxreg.runtime.rehearsal import rehearse
from tests.support import compilations, table

X, y, w = table()


def traces(work):
    """The result of `work`, and the names of the programs that it traced."""
    with compilations() as names:
        result = work()
    return result, [name for name in names if name != "jit(cholesky)"]  # which binds LAPACK


def mean():
    return centre(y, w, True)[0]


def test_a_stored_fit_is_neither_traced_nor_compiled(folder, restart):
    def fit():
        return jaxreg.KernelRidge(RBF(2.0)).fit(X, y, w).predict(X)

    settings = dict(jax.config.values)
    expected, first = traces(fit)
    restart()
    found, second = traces(fit)
    assert first and not second and jax.config.values == settings
    assert_array_equal(found, expected)


def test_an_emptied_store_is_not_refilled_from_jaxs_own_cache(folder, restart):
    """Such code would be stored without its kernels."""
    assert jax.config.jax_compilation_cache_dir
    expected = mean()
    store.shrink_to(0)
    for _ in range(2):
        restart()
        assert mean() == expected


def test_with_the_store_off_a_new_process_compiles(restart, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, "off")
    mean()
    assert not traces(mean)[1]
    restart()
    assert traces(mean)[1]


def test_a_store_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, restart):
    (tmp_path / "file").touch()
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "file" / "cache"))
    assert_allclose(mean(), np.average(y, weights=w))


def test_an_entry_that_is_damaged_or_will_not_load_is_replaced(folder, restart):
    def cut_short(path):
        path.write_bytes(path.read_bytes()[:100])

    def make_unloadable(path):
        _, *trees = pickle.loads(store.read(path.stem))
        store.write(path.stem, pickle.dumps((b"no executable", *trees)))

    expected = mean()
    for spoil in (cut_short, make_unloadable):
        spoil(max(folder.iterdir(), key=lambda path: path.stat().st_size))
        for must_trace in (True, False):
            restart()
            found, names = traces(mean)
            assert found == expected and bool(names) == must_trace


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(False),
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: jax.default_device(jax.devices("cpu")[1]),
        lambda: jaxreg.memory_budget(1e6),
    ],
    ids=["x64", "precision", "device", "budget"],
)
def test_another_setting_or_device_gets_its_own_program(folder, setting):
    mean()
    with setting():
        found, names = traces(mean)
        like = jnp.asarray(y)
    assert names and (found.dtype, found.devices()) == (like.dtype, like.devices())
    assert not traces(mean)[1]


def test_committed_arrays_stay_on_their_device(folder, restart):
    for device in (*jax.devices("cpu")[1:3], jax.devices("cpu")[1]):
        restart()
        assert centre(jax.device_put(y, device), w, True)[1].devices() == {device}


def test_another_version_or_compiler_flag_shares_no_entry(folder, restart, monkeypatch):
    changes = [
        lambda: monkeypatch.setattr(jax, "__version__", "0.0.1"),
        lambda: monkeypatch.setattr(optax, "__version__", "0.0.1"),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false"),
    ]
    for count, change in enumerate([lambda: None, *changes], start=1):
        change()
        restart()
        mean()
        assert len(store.entries()) == 2 * count  # the call's, and its code's


def test_a_gpus_fusion_autotuner_is_off_unless_the_user_chose_or_xla_lacks_it(monkeypatch):
    assert compiler.options("", "gpu", iterates=True) == {compiler.FUSION_AUTOTUNER: False}
    monkeypatch.setenv("XLA_FLAGS", f"--{compiler.FUSION_AUTOTUNER}=true")
    assert compiler.options("", "gpu", iterates=True) == {}
    monkeypatch.setattr(compiler, "FUSION_AUTOTUNER", "xla_gpu_no_such_option")
    assert compiler.options("", "gpu", iterates=True) == {}


def test_another_kind_of_device_has_other_keys():
    def keys(**changed):
        client = types.SimpleNamespace(platform_version=changed.pop("driver", "13.0"))
        facts = {"platform": "gpu", "device_kind": "H100", "id": 0, "client": client} | changed
        device = types.SimpleNamespace(**facts)
        return identity.call_key("call", device), identity.code_key("text", (), device)

    found = [keys(), keys(device_kind="H200"), keys(driver="12.8"), keys(platform="cpu")]
    assert keys() == found[0] and len({key for pair in found for key in pair}) == 8


def test_a_patched_function_is_not_taken_for_the_source(folder, restart, monkeypatch):
    mean()
    restart()
    monkeypatch.setattr(posterior, "weighted_mean", lambda values, w: values.max())
    assert mean() == y.max()


POWER = 1


class Powered(Kernel):
    """Its class can be pickled by name, and its meaning changes under that name."""

    def __call__(self, x, z):
        return (1 + jnp.sum(x * z)) ** POWER


@program
def powered(x):
    return x**POWER


def test_a_users_changed_kernel_or_program_is_not_stale(folder, restart, monkeypatch):
    for power in (1, 2):
        restart()
        monkeypatch.setitem(globals(), "POWER", power)
        fitted = jaxreg.KernelRidge(Powered()).fit(X, y)
        K = (1 + X @ X.T) ** power
        assert_allclose(fitted.predict(X), K @ np.linalg.solve(K + np.eye(len(X)), y), atol=1e-9)
        assert_allclose(powered(y), y**power)


def test_another_optimiser_is_not_stale(restart):
    def loss_after_an_epoch(rate):
        restart()
        model = jaxreg.MLP(2, optimizer=optax.sgd(rate), max_iter=1, patience=None)
        return model.fit(X, y).history.validation

    still, moved = loss_after_an_epoch(0.0), loss_after_an_epoch(0.1)
    assert still[1] == still[0] == moved[0] > moved[1]


@program
def shifted(x, by):
    return x + by


def test_static_values_of_different_types_are_different_programs(folder):
    ints = np.arange(3)
    assert [shifted(ints, by).dtype.kind for by in (1, 1.0, True)] == ["i", "f", "i"]


@pytest.mark.parametrize(("bound", "value"), [("MOST_PROGRAMS", 4), ("MOST_SIZE", 2000)])
def test_old_programs_are_unloaded(folder, monkeypatch, bound, value):
    monkeypatch.setattr(loaded, bound, value)
    codes = []
    for n in range(1, 13):
        assert shifted(np.zeros(n), 1).sum() == n
        codes.append(weakref.ref(next(reversed(loaded._entries.values())).executable.code.result()))
    gc.collect()
    alive = [code() is not None for code in codes]
    assert 1 <= sum(alive) <= 4 and alive[-1]


def test_a_program_does_not_hand_back_the_callers_own_array():
    given = np.ones(64)
    kept = program(lambda x: x)(given)
    given[:] = 2
    assert (kept == 1).all()


def test_a_rehearsal_compiles_programs_side_by_side_and_runs_none(folder, monkeypatch):
    both, compile_one = threading.Barrier(min(identity.cores(), 2)), executables._compile

    def meet_then_compile(*arguments):
        both.wait(timeout=60)
        return compile_one(*arguments)

    def work():
        reached.append(float(shifted(shifted(np.ones(()), 1), 2)))

    reached = []
    monkeypatch.setattr(executables, "_compile", meet_then_compile)
    assert len(traces(lambda: rehearse(work))[1]) == 2 and not reached
    assert not traces(work)[1] and reached == [4]


@program
def singular_values(A):
    return jnp.linalg.svd(A, compute_uv=False)


def test_batched_lapack_calls_take_turns(folder, restart, monkeypatch):
    """Side by side, they can take every thread of XLA's pool, and wait for each other."""
    A = np.random.default_rng(0).normal(size=(16, 60, 60))
    alone, run_alone = [], lapack.run_alone
    monkeypatch.setattr(lapack, "run_alone", lambda *a: alone.append(1) or run_alone(*a))
    singular_values(A[0])
    assert not alone
    singular_values(A)
    restart()
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda _: np.asarray(singular_values(A)), range(40), timeout=60))
    assert len(alone) == 41
    assert_allclose(found, [np.linalg.svd(A, compute_uv=False)] * 40, atol=1e-10)
