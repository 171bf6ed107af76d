"""Variance weights, robust and clustered errors, intervals, and the estimated overdispersion."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxreg
from jaxreg import GLM, LinearRegression, families
from jaxreg.core.capabilities import has_intervals
from jaxreg.models.distributions import Target, profile_log_density, quantile
from tests.glm.shared import (
    COPIES,
    COUNTS,
    LOG,
    OFFSET,
    PEER,
    POISSON,
    SIZES,
    SUCCESSES,
    W,
    X,
    Y,
    assert_agrees,
)
from tests.support import N

ROWS = sm.add_constant(X)
GROUPS = np.arange(N) % 9
CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}
SPREAD = 1.0 * np.random.default_rng(0).negative_binomial(2, 2 / (2 + np.exp(2 + X[:, 0] / 2)))
ESTIMATING = GLM("negative_binomial", fit_overdispersion=True)
thorough = pytest.mark.thorough
pytestmark = pytest.mark.filterwarnings("ignore:cov_type not fully supported")


def test_a_summary_takes_a_frames_names():
    frame = pd.DataFrame(X, columns=list("abcde"))
    for model in (LinearRegression(), POISSON, jaxreg.Ridge()):
        assert model.fit(frame, COUNTS).summary().names == ("(intercept)", *"abcde")
    assert POISSON.fit(frame, COUNTS).summary(list("vwxyz")).names[1] == "v"
    assert POISSON.fit(pd.DataFrame(X), COUNTS).summary().names[1] == "x0"


def test_a_summary_says_what_the_weights_were_taken_for():
    assert "weights" not in str(POISSON.fit(X, COUNTS).summary())
    assert "Frequency weights" in str(POISSON.fit(X, COUNTS, COPIES).summary())
    for model in (LinearRegression(), POISSON):
        with pytest.warns(jaxreg.DataWarning, match='not whole numbers.*weight_type="variance"'):
            assert model.fit(X, COUNTS, W).summary().weight_type == "frequency"


@pytest.mark.parametrize(
    "cov_type", [*(pytest.param(c, marks=thorough) for c in (None, "HC1", "HC2")), "HC3", "cluster"]
)
def test_weighted_least_squares_agrees_with_statsmodels(cov_type):
    if cov_type == "cluster":
        labels = [f"firm {group}" for group in GROUPS]
        fitted = LinearRegression(weight_type="variance").fit(X, Y, W, clusters=labels)
        peer = sm.WLS(Y, ROWS, W).fit(**CLUSTERED, use_t=True)
    else:
        fitted = LinearRegression(weight_type="variance", cov_type=cov_type).fit(X, Y, W)
        peer = sm.WLS(Y, ROWS, W).fit(cov_type=cov_type or "nonrobust", use_t=True)
    table = fitted.summary()
    assert_allclose(table.robust_std_error if cov_type else table.std_error, peer.bse)
    assert_allclose(table.conf_int, peer.conf_int())
    assert_allclose([table.aic, table.dispersion, table.n_obs], [peer.aic, peer.scale, N])
    assert_allclose(fitted.summary(robust=False).p_value, sm.WLS(Y, ROWS, W).fit().pvalues)
    assert "Variance weights" in str(table)
    new = peer.get_prediction(ROWS, weights=COPIES)
    assert_allclose(fitted.predict_interval(X, sample_weight=COPIES), new.conf_int(obs=True).T)


@thorough
def test_frequency_weights_are_copies_to_each_robust_error_of_each_target():
    copies, targets = np.arange(N) % 4, np.c_[Y, Y**2]
    y, rows, groups = (np.repeat(a, copies, axis=0) for a in (Y**2, X, GROUPS))
    model = LinearRegression(fit_intercept=False, cov_type="HC3")
    fitted, peer = model.fit(X, targets, copies), sm.OLS(y, rows).fit(cov_type="HC3")
    assert_allclose(fitted.summary(target=1).robust_std_error, peer.bse)
    assert_allclose(fitted.predict_std(X)[:, 1], peer.get_prediction(X).se_obs)
    clustered = jax.jit(LinearRegression(False).fit)(X, targets, copies, clusters=7 * GROUPS)
    peer = sm.OLS(y, rows).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(clustered.summary(target=1).robust_std_error, peer.bse)


def test_a_row_of_leverage_1_is_named_and_bad_arguments_are_refused():
    model = LinearRegression(weight_type="variance", cov_type="HC3")
    table = model.fit(np.c_[X[:, :4], np.arange(N) == 3], Y).summary()
    assert "1 row(s) have a leverage of 1" in str(table)
    rest = sm.OLS(np.delete(Y, 3), np.delete(ROWS[:, :5], 3, axis=0)).fit()
    assert_allclose(table.robust_std_error[:5], rest.HC3_se)
    for labels, message in (
        (GROUPS[1:], r"shape \(40,\)"),
        (np.zeros(N), "two clusters or more"),
        (np.where(GROUPS == 2, np.nan, GROUPS), "no label at row 2"),
        (pd.Series(GROUPS, dtype="string").mask(GROUPS == 4), "no label at row 4"),
    ):
        with pytest.raises(ValueError, match=message):
            LinearRegression().fit(X, Y, clusters=labels)
    for mistake, message in (
        (lambda: model.fit(X, Y, clusters=GROUPS), "not both"),
        (lambda: model.fit(X, Y).summary(robust="HC1"), "cov_type="),
        (lambda: model.fit(X, Y).predict_std(X, sample_weight=0), "must be positive"),
        (lambda: GLM(weight_type="exposure"), "weight_type must be one of"),
        (lambda: GLM("poisson", fit_overdispersion=True), "negative_binomial"),
    ):
        with pytest.raises(ValueError, match=message):
            mistake()


@pytest.mark.parametrize(
    ("model", "family", "y"),
    [
        pytest.param(POISSON, PEER.Poisson(), COUNTS / W, id="poisson"),
        pytest.param(GLM(), PEER.Gaussian(), Y, id="normal", marks=thorough),
        pytest.param(GLM("gamma", "log"), PEER.Gamma(LOG), SIZES, id="gamma", marks=thorough),
    ],
)
def test_variance_weights_and_intervals_agree_with_statsmodels(model, family, y):
    fitted = jaxreg.replace(model, {"weight_type": "variance"}).fit(X, y, W, offset=OFFSET)
    peer = assert_agrees(fitted.summary(), sm.GLM(y, ROWS, family, OFFSET, var_weights=W))
    assert_allclose(fitted.summary().aic, peer.aic)
    of_mean = fitted.predict_interval(X, 0.9, include_noise=False, offset=OFFSET)
    assert_allclose(of_mean, peer.get_prediction(ROWS, offset=OFFSET).conf_int(alpha=0.1).T, 1e-6)
    of_target = fitted.predict_interval(X, 0.9, offset=OFFSET, plug_in=True)
    assert_allclose(of_target, family.get_distribution(peer.mu, peer.scale).interval(0.9), 1e-6)
    if model is POISSON:
        rates = fitted.predict_interval(X, 0.9, sample_weight=W, offset=OFFSET, plug_in=True)
        assert_allclose(rates, stats.poisson(W * peer.mu).interval(0.9) / W[None])


def test_a_targets_interval_allows_for_the_error_of_its_mean():
    rng = np.random.default_rng(0)
    new, held = 3 * X, {True: [], False: []}
    for _ in range(60):
        y, target = (rng.poisson(np.exp(3 + 0.2 * rows[:, 0])) for rows in (X, new))
        for plug_in, shares in held.items():
            low, high = np.array(POISSON.fit(X, y).predict_interval(new, 0.9, plug_in=plug_in))
            shares.append(np.mean((low <= target) & (target <= high)))
    assert np.mean(held[True]) < 0.85 and 0.89 < np.mean(held[False]) < 0.95


@thorough
def test_a_glm_without_intervals_says_why():
    assert has_intervals(POISSON.fit(X, COUNTS))
    for model, message in ((GLM("poisson", alpha=1), "penalised"), (GLM("tweedie"), "not known")):
        fitted = model.fit(X, COUNTS)
        assert not has_intervals(fitted)
        with pytest.raises(ValueError, match=f"{message}.*conformal"):
            fitted.predict_interval(X)
    with pytest.raises(ValueError, match="not available under jit"):
        jax.eval_shape(POISSON.fit(X, COUNTS).predict_interval, X)


@thorough
def test_a_glms_clustered_and_leverage_corrected_errors(tmp_path):
    jaxreg.save(POISSON.fit(X, COUNTS, clusters=GROUPS), tmp_path / "model")
    fitted, model = jaxreg.load(tmp_path / "model"), sm.GLM(COUNTS, ROWS, PEER.Poisson())
    peer = model.fit(**CLUSTERED, tol=1e-13)
    assert_allclose(fitted.summary().conf_int, peer.conf_int(), rtol=1e-6)
    bounds = fitted.predict_interval(X, include_noise=False)
    assert_allclose(bounds, peer.get_prediction(ROWS).conf_int().T, rtol=1e-6)
    # statsmodels answers HC3 for a GLM with HC0, but has the parts that define it.
    model = sm.GLM(np.c_[SUCCESSES, COPIES - SUCCESSES], ROWS, PEER.Binomial())
    peer = model.fit(tol=1e-13)
    influence = model.score_obs(peer.params) @ peer.cov_params()
    wanted = np.linalg.norm(influence / (1 - peer.get_hat_matrix_diag())[:, None], axis=0)
    table = GLM("binomial", cov_type="HC3").fit(X, SUCCESSES / COPIES, COPIES).summary()
    assert_allclose(table.robust_std_error, wanted, rtol=1e-6)


@thorough
def test_quantiles_agree_with_scipy_from_rare_events_to_huge_counts():
    mu, ones, trials = np.logspace(-3, 7, N), np.ones(N), np.round(np.logspace(0, 8, N))
    for share in (1e-4, 0.025, 0.975):
        for family, target, peer in (
            (families.Poisson(), Target(mu, ones, ones), stats.poisson(mu)),
            (families.NegativeBinomial(1e-13), Target(mu, ones, ones), stats.poisson(mu)),
            (
                families.NegativeBinomial(0.5),
                Target(mu, ones, ones),
                stats.nbinom(2, 2 / (2 + mu)),
            ),
            (families.Binomial(), Target(ones / 50, 1 / trials, trials), stats.binom(trials, 0.02)),
            (families.Gamma(), Target(ones, 0.01 / mu, ones), stats.gamma(100 * mu, 0, 0.01 / mu)),
        ):
            found = quantile(family, target, share * ones) * target.weight
            assert_allclose(found, peer.ppf(share), rtol=1e-6)


def negative_binomial_peer(y, rows, options=None, **data):
    model = sm.NegativeBinomial(y, rows, **data)
    start = model.fit(disp=False, maxiter=500).params
    return model.fit(start, "newton", disp=False, tol=1e-13, **options or {})


@thorough
def test_the_overdispersion_and_its_errors_agree_with_statsmodels():
    table = ESTIMATING.fit(X, SPREAD, COPIES, offset=OFFSET).summary()
    y, rows, offset = (np.repeat(a, COPIES, axis=0) for a in (SPREAD, ROWS, OFFSET))
    peer = negative_binomial_peer(y, rows, offset=offset)
    assert_allclose([*table.coef, table.overdispersion], peer.params, rtol=1e-6)
    assert_allclose([*table.std_error, table.overdispersion_std_error], peer.bse, rtol=1e-6)
    assert_allclose(table.aic, peer.aic)
    robust = negative_binomial_peer(y, rows, {"cov_type": "HC0"}, offset=offset)
    assert_allclose(table.robust_std_error, robust.bse[:-1], rtol=1e-6)
    with pytest.warns(jaxreg.DataWarning, match="no more than Poisson's"):
        even = ESTIMATING.fit(X, np.round(SIZES), offset=OFFSET)
    assert_allclose(even.coef, POISSON.fit(X, np.round(SIZES), offset=OFFSET).coef, atol=1e-7)
    assert np.isnan(even.summary().overdispersion_std_error)


@thorough
def test_the_overdispersion_in_float32():
    fitted = ESTIMATING.fit(X.astype(np.float32), SPREAD)
    found = [fitted.intercept, *fitted.coef, fitted.family.overdispersion]
    assert_allclose(found, negative_binomial_peer(SPREAD, ROWS).params, atol=2e-5)


@pytest.mark.derivatives
def test_the_estimated_overdispersion_is_differentiable():
    model = jaxreg.replace(ESTIMATING, {"inference": False, "tol": 1e-12})

    def outputs(step):
        fitted = model.fit(X, SPREAD, offset=step * X[:, 0] ** 2)
        return fitted.family.overdispersion + fitted.coef[0]

    def by_statsmodels(step):
        return (
            negative_binomial_peer(SPREAD, ROWS, offset=step * X[:, 0] ** 2).params[[1, -1]].sum()
        )

    value, slope = jax.jit(jax.value_and_grad(outputs))(0.0)
    wanted = (by_statsmodels(1e-5) - by_statsmodels(-1e-5)) / 2e-5
    assert_allclose([value, slope], [by_statsmodels(0), wanted], rtol=1e-6)


def greatest(log_likelihood):
    found = optimize.minimize_scalar(lambda t: -log_likelihood(np.exp(t)), (-2, -1), tol=1e-10)
    return -found.fun


@thorough
def test_the_log_density_takes_the_best_dispersion():
    mu, density = SIZES * W, jax.jit(profile_log_density)
    cases = [
        (families.Normal(), SIZES, lambda phi: stats.norm(mu, phi**0.5).logpdf(SIZES)),
        (families.Gamma(), SIZES, lambda phi: stats.gamma(1 / phi, 0, mu * phi).logpdf(SIZES)),
    ]
    for power, y in ((1.2, COUNTS * W), (1.5, COUNTS), (1.9, SIZES), (1.5, mu + 0.3 * OFFSET**0.1)):
        peer = PEER.Tweedie(var_power=power)
        cases.append(
            (families.Tweedie(power), y, lambda phi, p=peer, y=y: p.loglike_obs(y, mu, 1, phi))
        )
    for family, y, peer in cases:
        wanted = greatest(lambda phi, peer=peer: np.average(peer(phi), weights=COPIES))
        assert_allclose(density(family, y, family.unit_deviance(y, mu), 1.0 * COPIES), wanted, 1e-7)


@thorough
def test_the_likelihood_chooses_a_tweedie_power():
    rng = np.random.default_rng(0)
    mu = np.exp(1 + 1.5 * X[:, 0])
    y = rng.gamma(rng.poisson(mu**0.5 / 0.5) + 1e-300, 0.5 * mu**0.5)
    grid, cv = {"family.power": [1.05, 1.5, 1.95]}, [(np.arange(20), np.arange(20, N))]
    search = jaxreg.grid_search(GLM("tweedie"), grid, X, y, cv=cv, metric="log_density")
    assert search.settings == {"family.power": 1.5}
    fit = np.asarray(search.model.fit(X, y, np.arange(N) < 20).predict(X))
    peer = PEER.Tweedie(var_power=1.5)
    assert_allclose(
        search.score, greatest(lambda phi: peer.loglike_obs(y, fit, 1, phi)[20:].mean()), 1e-7
    )


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"family": ["poisson", "normal"]}, {}, "a probability with one that gives it a density"),
        ({"family": [families.Tweedie(2.5)]}, {}, "power between 1 and 2"),
        ({"family": ["normal"]}, {"cv": N}, "a fold has only one"),
    ],
)
def test_likelihoods_that_cannot_be_compared_are_refused(grid, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.grid_search(GLM(), grid, X, COUNTS, metric="log_density", **options)
