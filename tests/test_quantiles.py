"""Many quantiles from one call, and conformal intervals around a pair of them."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import QuantileRegressor

import jaxreg
from jaxreg import KernelModel, LinearModel, fit_quantiles, losses
from jaxreg.kernels import RBF
from tests.support import N, table

pytestmark = pytest.mark.xdist_group("kernel-model")

MODEL = KernelModel(RBF(2.0), losses.Quantile(), 0.3, tol=1e-11)
LEVELS = np.array([0.6, 0.1, 0.9])
X, Y, W = table()
QUERY = table(seed=1)[0]


def at(level, model=MODEL):
    return jaxreg.replace(model, {"loss.level": level}).fit(X, Y, W)


def test_each_column_is_the_fit_at_its_level():
    fitted = fit_quantiles(MODEL, X, Y, W, levels=LEVELS)
    expected = np.column_stack([at(level).predict(QUERY) for level in LEVELS])
    assert_allclose(fitted.predict(QUERY), expected, atol=1e-9)
    assert fitted.info.converged and fitted.level_info.status.shape == (3,)


def test_sorting_removes_crossings_and_never_raises_the_loss():
    levels = np.array([0.52, 0.48, 0.5])
    crossing, ordered = (
        np.asarray(fit_quantiles(MODEL, X, Y, W, levels=levels, non_crossing=flag).predict(QUERY))
        for flag in (False, True)
    )
    rising = np.argsort(levels)
    assert (np.diff(crossing[:, rising]) < -1e-4).any()
    assert (np.diff(ordered[:, rising]) >= 0).all()
    before, after = (table(seed=1)[1][:, None] - p for p in (crossing, ordered))
    before, after = (np.maximum(levels * r, (levels - 1) * r).sum(axis=1) for r in (before, after))
    assert (after <= before + 1e-12).all()


@pytest.mark.parametrize("level", [0.2, 0.9], ids=["narrowed", "widened"])
def test_a_calibrated_band_holds_its_share_of_the_calibration_rows(level, tmp_path):
    X_new, y_new, _ = table(seed=2)
    calibrated = jaxreg.conformal(fit_quantiles(MODEL, X, Y, W, levels=LEVELS), X_new, y_new)
    low, high = map(np.asarray, calibrated.predict_interval(X_new, level))
    assert (low <= high).all() and np.ptp(high - low) > 0.1
    assert np.sum((low - 1e-12 <= y_new) & (y_new <= high + 1e-12)) == np.ceil(level * (N + 1))

    from_a_pair = jaxreg.conformal((at(0.1), at(0.9)), X_new, y_new)
    for found in (calibrated, from_a_pair):
        jaxreg.save(found, tmp_path / "band.jaxreg")
        again = jaxreg.load(tmp_path / "band.jaxreg").predict_interval(X_new, level)
        assert_allclose(again, (low, high), atol=1e-9)


def test_mistakes_are_named():
    for levels in ([], [0.5, 1.0], 0.5, [np.nan]):
        with pytest.raises(ValueError, match="levels must be a list"):
            fit_quantiles(MODEL, X, Y, levels=levels)
    with pytest.raises(ValueError, match="LinearModel or KernelModel"):
        fit_quantiles(jaxreg.SVR(), X, Y, levels=LEVELS)
    with pytest.raises(ValueError, match="Quantile or Expectile"):
        fit_quantiles(KernelModel(loss=losses.Huber()), X, Y, levels=LEVELS)
    with pytest.raises(ValueError, match="y holds NaN"):
        fit_quantiles(MODEL, X, Y * np.nan, levels=LEVELS)
    with pytest.warns(jaxreg.ConvergenceWarning, match="at level 0.6"):
        fit_quantiles(jaxreg.replace(MODEL, {"max_iter": 1}), X, Y, W, levels=LEVELS)
    with pytest.raises(ValueError, match="one level"):
        jaxreg.conformal(fit_quantiles(MODEL, X, Y, W, levels=[0.5]), X, Y)
    with pytest.raises(ValueError, match="not for quantiles"):
        jaxreg.conformal((at(0.1), at(0.9)), X, Y, scaled=True)


def test_columns_are_matched_by_name():
    fitted = fit_quantiles(MODEL, pd.DataFrame(X, columns=list("abcde")), Y, W, levels=LEVELS)
    reversed_query = pd.DataFrame(QUERY[:, ::-1], columns=list("edcba"))
    assert_array_equal(fitted.predict(reversed_query), fitted.predict(QUERY))


@pytest.mark.thorough
def test_a_batch_of_linear_quantiles_is_scikit_learns():
    fitted = fit_quantiles(LinearModel(), X, Y, W, levels=LEVELS, batch_size=3)
    for level, column in zip(LEVELS, fitted.predict(QUERY).T, strict=True):
        peer = QuantileRegressor(quantile=level, alpha=0).fit(X, Y, W)
        assert_allclose(column, peer.predict(QUERY), atol=1e-6)


@pytest.mark.thorough
def test_a_batch_shares_its_centres():
    model = KernelModel(RBF(2.0), losses.Expectile(), 0.3, n_centers=20)
    fitted = fit_quantiles(model, X, Y, W, levels=LEVELS, batch_size=3)
    assert fitted.fitted.coef.shape == (20, 3)
    assert_allclose(fitted.predict(QUERY)[:, 2], at(0.9, model).predict(QUERY), atol=1e-7)


@pytest.mark.derivatives
def test_a_batch_has_a_gradient_in_its_levels_and_fails_as_a_whole():
    @jax.jit
    @jax.value_and_grad
    def score(levels):
        fitted = fit_quantiles(MODEL, X, Y, W, levels=levels, non_crossing=True, batch_size=3)
        return (fitted.predict(QUERY)[:, 0] ** 2).sum()

    step = 1e-6 * np.array([1.0, -2.0, 3.0])
    rise = (score(LEVELS + step)[0] - score(LEVELS - step)[0]) / 2
    assert_allclose(np.vdot(score(LEVELS)[1], step), rise, rtol=1e-4)
    assert np.isnan(score(np.array([0.6, 0.1, 1.5]))[0])
