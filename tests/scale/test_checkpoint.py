"""A fit that is stopped goes on from its checkpoint."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxreg
from jaxreg.solvers import driver
from tests.support import table


def interrupt(info):
    if info.n_iter >= 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("model", [jaxreg.MLP(max_iter=40, patience=None), jaxreg.RVR()])
def test_a_resumed_fit_skips_the_saved_steps_and_ends_the_same(model, tmp_path, monkeypatch):
    # One step a call, or a quick fit could end within the call that is interrupted.
    monkeypatch.setattr(driver, "_SECONDS_A_CALL", 0)
    X, y, w = table()
    path, steps = tmp_path / "fit.npz", []
    with pytest.raises(KeyboardInterrupt), jaxreg.checkpoint(path), jaxreg.monitor(interrupt):
        model.fit(X, y, w)
    with jaxreg.checkpoint(path), jaxreg.monitor(lambda info: steps.append(int(info.n_iter))):
        resumed = model.fit(X, y, w)
    assert steps[0] > 2
    assert_array_equal(resumed.predict(X), model.fit(X, y, w).predict(X))

    X[3, 1] += 1
    with jaxreg.checkpoint(path):
        other = model.fit(X, y, w)
    assert_array_equal(other.predict(X), model.fit(X, y, w).predict(X))


def test_the_stages_after_a_time_limit_are_not_saved(tmp_path):
    X, y, w = table()
    model = jaxreg.RBFNetwork(6, weights="widrow_hoff")
    limited = jaxreg.monitor(time_limit=0)
    with jaxreg.checkpoint(tmp_path / "fit"), limited, pytest.warns(jaxreg.ConvergenceWarning):
        model.fit(X, y, w)
    with jaxreg.checkpoint(tmp_path / "fit"):
        resumed = model.fit(X, y, w)
    assert_array_equal(resumed.predict(X), model.fit(X, y, w).predict(X))


@pytest.mark.processes
def test_a_process_killed_while_it_writes_leaves_the_last_checkpoint(tmp_path):
    path = tmp_path / "fit.npz"
    with jaxreg.checkpoint(path):
        jaxreg.Lasso(0.01).fit(*table())
    before = path.read_bytes()
    program = (
        "import os, sys, numpy, jaxreg\n"
        "def die(file, **_): file.write(b'PK'); file.flush(); os.kill(os.getpid(), 9)\n"
        "numpy.savez = die\n"
        "with jaxreg.checkpoint(sys.argv[1]): pass"
    )
    done = subprocess.run([sys.executable, "-c", program, path], cwd=Path(__file__).parents[2])
    assert done.returncode == -signal.SIGKILL and path.read_bytes() == before


def test_another_file_is_refused_and_kept(tmp_path):
    np.savez(tmp_path / "data.npz", a=1)
    (tmp_path / "notes").write_text("notes")
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(ValueError, match="not a checkpoint"), jaxreg.checkpoint(path):
            pass
        assert path.read_bytes() == before
