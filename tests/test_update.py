"""Adding rows to a Gaussian process or to kernel ridge, against a refit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import GaussianProcess, KernelRidge
from jaxreg.kernels import RBF
from tests.saved import FOLDER, Record
from tests.support import N, choices, compilations, table

pytestmark = pytest.mark.xdist_group("gp")

X, Y, W = table()
QUERY = table(seed=1)[0]
GP = GaussianProcess(RBF(2.0), 0.1, fit_intercept=True)
RIDGE = KernelRidge(RBF(2.0), 0.1, fit_intercept=True, keep_factor=True)
both_models = pytest.mark.parametrize("model", [GP, RIDGE], ids=["gp", "kernel-ridge"])


def rows(start, stop, w=W):
    return X[start:stop], Y[start:stop], w[start:stop]


def assert_same(updated, refit, atol=1e-10):
    assert jax.tree.structure(updated) == jax.tree.structure(refit)
    for ours, theirs in zip(*map(jax.tree.leaves, (updated, refit)), strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours, theirs, atol=atol)


@both_models
def test_updates_equal_a_refit_and_compile_once(model):
    w = np.where(np.arange(N) % 17 == 2, 0, W)
    fitted = model.fit(*rows(0, 33, w)).update(*rows(33, 36, w))
    with compilations() as names:
        for i in range(36, N):
            fitted = fitted.update(*rows(i, i + 1, w))
    assert names == []
    assert_same(fitted, model.fit(X, Y, w))


def test_an_update_builds_on_the_factor_that_it_is_given():
    fitted = GP.fit(*rows(0, 35))
    marked = dataclasses.replace(fitted, factor=1.5 * np.asarray(fitted.factor))
    assert_allclose(np.asarray(marked.update(*rows(35, N)).factor)[:35, :35], marked.factor)


def test_a_saved_fit_takes_a_frame_by_its_names(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde"))
    jaxreg.save(RIDGE.fit(frame[:35], Y[:35]), tmp_path / "fit.jaxreg")
    updated = jaxreg.load(tmp_path / "fit.jaxreg").update(frame[35:][list("edcba")], Y[35:])
    assert_same(updated, RIDGE.fit(frame, Y))


def test_bad_rows_are_named():
    fitted = GP.fit(*rows(0, 35))
    for arguments, message in [
        ((X[:2, :4], Y[:2]), "fitted on 5"),
        ((X[:2], Y[:3]), "y must have shape"),
        ((X[:2], X[:2]), "y must have shape"),
        ((X[:0], Y[:0]), "no rows"),
        ((X[:2], [0, np.nan]), "y holds NaN at row 1"),
        ((X[:2], Y[:2], [1, -1]), "negative at row 1"),
        ((X[:2], Y[:2], None, [1, 2, 3]), "each of the 2 new rows"),
        ((X[:2], Y[:2], None, -1), "noise must be zero or positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.update(*arguments)
    with pytest.raises(ValueError, match="no factor to keep"):
        KernelRidge(RBF(2.0), 0.1, solver="cg", keep_factor=True).fit(X, Y)
    with pytest.raises(ValueError, match="older file"):
        jaxreg.load(FOLDER / "kernel-ridge.jaxreg", types=[Record]).fitted.update(X, Y)
    with jaxreg.memory_budget(1e4), pytest.raises(MemoryError, match="GaussianProcess on 37"):
        fitted.update(X[:2], Y[:2])


@pytest.mark.thorough
def test_a_fit_that_kept_no_factor_or_chose_its_alpha_is_updated_too():
    plain = jaxreg.replace(RIDGE, {"keep_factor": False}).fit(*rows(0, 35))
    chosen = jaxreg.KernelRidgeCV(RBF(2.0), [0.1, 100], fit_intercept=True).fit(*rows(0, 35))
    assert plain.training.factor is None
    for fitted in (plain, chosen):
        assert_same(fitted.update(*rows(35, N)), RIDGE.fit(X, Y, W))


@pytest.mark.thorough
def test_an_older_file_shows_by_its_intercept_whether_it_had_one():
    older = dataclasses.replace(GP.fit(*rows(0, 35)), fit_intercept=None)
    assert_same(older.update(*rows(35, N)), GP.fit(X, Y, W))


@pytest.mark.thorough
def test_new_rows_may_bring_their_own_noise():
    noise = np.r_[np.full(34, 0.1), 0.2, 0.3, np.full(4, 0.4)]
    fitted = GP.fit(*rows(0, 34)).update(*rows(34, 36), noise=noise[34:36])
    refit = jaxreg.replace(GP, {"noise": noise}).fit(X, Y, W)
    assert_same(fitted.update(*rows(36, N), noise=0.4), refit)
    with pytest.raises(ValueError, match="needs a noise"):
        fitted.update(*rows(36, N))


@pytest.mark.thorough
@both_models
def test_a_repeated_row_without_noise_gets_the_jitter_of_a_refit(model):
    model = jax.tree.map(lambda leaf: leaf * (leaf != 0.1), model)
    X_all = np.where((np.arange(N) == 36)[:, None], X[:1], X)
    fitted = model.fit(X_all[:35], Y[:35])
    assert fitted.jitter == 0
    with pytest.warns(jaxreg.DataWarning, match="jitter"):
        for start, stop in [(35, 38), (38, N)]:
            fitted = fitted.update(X_all[start:stop], Y[start:stop])
            assert_same(fitted, model.fit(X_all[:stop], Y[:stop]))


@pytest.mark.thorough
@both_models
def test_several_targets_in_float32_past_the_padding_and_in_blocks(model):
    X, y, w = (a.astype("f4") for a in table(n=96))
    targets = np.stack([y, X[:, 0]], axis=1)
    with choices(factors={"blocked_from_rows": 64, "block_rows": 32}):
        fitted = model.fit(X[:60], targets[:60], w[:60])
        for part in (slice(60, 80), slice(80, 96)):
            fitted = fitted.update(X[part].astype(float), targets[part], w[part])
        assert_same(fitted, model.fit(X, targets, w), atol=2e-4)


@pytest.mark.derivatives
@both_models
def test_a_batch_of_updates_has_the_gradients_of_refits(model):
    def loss(fitted):
        spread = fitted.predict_std(QUERY).sum() + fitted.log_evidence if model is GP else 0
        return jnp.sum(jnp.sin(fitted.predict(QUERY))) + spread

    def updated(model, X, y, w):
        return loss(model.fit(X[:30], y[:30], w[:30]).update(X[30:], y[30:], w[30:]))

    def batch(function):
        gradient = jax.value_and_grad(function, (0, 1, 2, 3))
        weights = np.stack([W, W * (np.arange(N) % 7 > 0), np.where(np.arange(N) == 35, -1, W)])
        return jax.jit(jax.vmap(gradient, (None, None, None, 0)))(model, X, Y, weights)

    ours, refits = batch(updated), batch(lambda model, *data: loss(model.fit(*data)))
    assert np.isnan(ours[0][2])
    assert_same(*jax.tree.map(lambda a: a[:2], (ours, refits)), atol=1e-8)
