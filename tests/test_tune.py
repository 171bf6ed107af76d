"""Hyperparameters by gradient descent."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg.kernels import RBF
from tests.support import D, table

pytestmark = pytest.mark.xdist_group("tune")
X, y, _ = table()
MODEL = jaxreg.KernelRidge(RBF(np.full(D, 2.0)), 0.1, fit_intercept=True)


@pytest.mark.thorough
def test_lengthscales_by_feature_beat_the_best_single_one():
    def target(X):
        return np.sin(2 * X[:, 0]) + 0.05 * np.cos(1e3 * X[:, 1])

    y = target(X)
    grid = {"kernel.lengthscale": [1, 2, 4, 8], "alpha": [1e-3, 1e-2, 0.1]}
    single = jaxreg.grid_search(MODEL, grid, X, y, cv=3)
    tuned = jaxreg.tune(MODEL, X, y, n_starts=2)
    X_new = table(1)[0]
    errors = [jaxreg.metrics.mse(target(X_new), r.fitted.predict(X_new)) for r in (single, tuned)]
    assert errors[1] < errors[0] / 2
    assert tuned.settings["kernel.lengthscale"].argmin() == 0  # the one that matters
    assert tuned.loss == np.nanmin(tuned.history)
    assert_allclose(
        jaxreg.cross_validate(tuned.model, X, y, metrics="mse")["mse"].mean(), tuned.loss
    )


def test_the_units_of_the_target_do_not_matter():
    a, b = (jaxreg.tune(MODEL, X, scale * y, steps=10).settings["alpha"] for scale in (1, 1e-9))
    assert_allclose(a, b, rtol=1e-6)


def test_the_counts_of_steps_and_starts_have_two_names_each():
    one = jaxreg.tune(MODEL, X, y, max_iter=3).history
    two = jaxreg.tune(MODEL, X, y, max_iter=3, n_starts=2).history
    old = jaxreg.tune(MODEL, X, y, steps=3, restarts=1).history
    assert_array_equal(old, two)
    assert_array_equal(two[:3], one)
    assert len(two) == 6 and two[3] != two[0]


def test_an_interruption_and_a_time_limit_keep_the_best_step():
    def interrupt(step, loss):
        if step == 4:
            raise KeyboardInterrupt

    with pytest.warns(jaxreg.ConvergenceWarning, match="interrupted"):
        tuned = jaxreg.tune(MODEL, X, y, progress=interrupt)
    assert len(tuned.history) == 4 and tuned.loss < tuned.history[0]
    with pytest.warns(jaxreg.ConvergenceWarning, match="time limit"):
        assert len(jaxreg.tune(MODEL, X, y, time_limit=0).history) == 1


def test_a_failed_fit_is_a_rejected_step():
    # The first step makes alpha overflow.
    noise = np.random.default_rng(0).normal(size=len(y))
    tuned = jaxreg.tune(
        jaxreg.Ridge(), X, noise, validation=(X, -noise), optimizer=optax.adam(2000.0), steps=6
    )
    assert np.isnan(tuned.history[1]) and tuned.loss < tuned.history[0]
    assert_allclose(tuned.loss, jaxreg.metrics.mse(-noise, tuned.fitted.predict(X)))


@pytest.mark.thorough
def test_the_evidence_reaches_the_optimum_of_the_model_s_own_search():
    model = jaxreg.GaussianProcess(1.0 * RBF(2.0))
    tuned = jaxreg.tune(model, X, y, metric="evidence", optimizer=optax.lbfgs())
    own = jaxreg.GaussianProcess(RBF(2.0), optimize=True).fit(X, y)
    assert_allclose(tuned.fitted.log_evidence, own.log_evidence, atol=1e-2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (jaxreg.Ridge(), {"over": "C"}, "no hyperparameter 'C'; it has alpha"),
        (jaxreg.Ridge(0.0), {"over": "alpha"}, "edge of its domain"),
        (jaxreg.LinearRegression(), {}, "no hyperparameter to tune"),
        (jaxreg.Ridge(), {"metric": "evidence"}, "has no evidence"),
        (jaxreg.Ridge(), {"steps": 0}, "steps must be at least 1"),
        (jaxreg.Ridge(), {"n_starts": 0}, "n_starts must be at least 1"),
        (jaxreg.Ridge(), {"restarts": -1}, "restarts must be at least 0"),
        (jaxreg.Ridge(), {"n_starts": 2, "restarts": 1}, "not both"),
        (jaxreg.Ridge(), {"metric": "auc"}, "Unknown metric"),
        (
            jaxreg.GLM("negative_binomial"),
            {"metric": "deviance", "over": "family.overdispersion"},
            'cannot judge family.overdispersion.*"log_density"',
        ),
        (jaxreg.GLM("tweedie"), {"metric": "deviance"}, 'cannot judge family.power.*"log_density"'),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.tune(model, X, y, **options)
