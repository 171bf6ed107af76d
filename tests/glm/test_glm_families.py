"""Families and links, built in and of a user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import mean_tweedie_deviance

import jaxreg
from jaxreg.core.hyper import replace
from jaxreg.models import families, links
from jaxreg.models.glm import GLM
from tests.glm.shared import (
    COUNTS,
    PEER,
    SIZES,
    W,
    X,
    Y,
    assert_agrees,
)
from tests.support import N


@pytest.mark.parametrize("power", [1.0, 1.5, 2.0, 3.0])
def test_tweedie_deviance_at_every_power(power):
    y = COUNTS if power < 2 else COUNTS + 0.5
    got = families.Tweedie(power).unit_deviance(y, SIZES).mean()
    assert_allclose(got, mean_tweedie_deviance(y, SIZES, power=power))


class SquareRoot(links.Link):
    def mean(self, eta):
        return eta**2

    def predictor(self, mu):
        return jnp.sqrt(mu)


class InverseGaussian(families.Family):
    default_link = SquareRoot
    mean_range = (0.0, np.inf)

    def variance(self, mu):
        return mu**3

    def unit_deviance(self, y, mu):
        return (y - mu) ** 2 / (y * mu**2)


@pytest.mark.filterwarnings("ignore:The Sqrt link")
def test_a_family_and_a_link_of_ones_own_without_an_intercept(tmp_path):
    rows = np.c_[X[:, :-1], 3 + 0.1 * X[:, -1]]
    y = (rows @ [0.1, -0.1, 0, 0, 0.5]) ** 2 * np.random.default_rng(6).uniform(0.8, 1.2, N)
    jaxreg.save(GLM(InverseGaussian(), fit_intercept=False).fit(rows, y), tmp_path / "model")
    table = jaxreg.load(tmp_path / "model", types=[InverseGaussian, SquareRoot]).summary()
    peer = PEER.InverseGaussian(PEER.links.Sqrt(), check_link=False)
    assert_agrees(table, sm.GLM(y, rows, peer))
    assert table.title == "GLM: InverseGaussian family, SquareRoot link"


class Huber(families.Normal):
    def unit_deviance(self, y, mu):
        size = jnp.abs(y - mu)
        return jnp.where(size < 0.3, size**2, 0.6 * size - 0.09)


@pytest.mark.parametrize("outlier", [0, 30, 1e5])
def test_a_deviance_that_its_variance_does_not_imply_is_minimised(outlier):
    y, rows = Y + outlier * (np.arange(N) % 13 == 0), sm.add_constant(X)
    fitted = GLM(Huber()).fit(X, y, W)
    error = np.asarray(fitted.predict(X) - y)
    assert_allclose((W * np.clip(error, -0.3, 0.3)) @ rows, 0, atol=1e-7)
    with pytest.warns(jaxreg.DataWarning, match="not whole numbers"):
        assert np.isnan(fitted.summary().aic)
    inside = W * (np.abs(error) < 0.3)
    wanted = np.linalg.solve(rows.T * inside @ rows, rows.T * inside)[1]
    assert_allclose(jax.grad(lambda y: GLM(Huber()).fit(X, y, W).coef[0])(y), wanted, atol=1e-9)


def test_a_replaced_part_of_a_family_is_never_hidden_by_an_inherited_closed_form():
    class ByHand(families.Poisson):
        def unit_deviance(self, y, mu):
            return 6 * (jax.scipy.special.xlogy(y, y / mu) - y + mu)

    class Quasi(families.Poisson):
        def variance(self, mu):
            return 3 * mu

    terms, mu = jax.jit(lambda family: family.terms(links.LogLink(), COUNTS, Y)), np.exp(Y)
    assert (COUNTS == 0).any()
    assert_allclose(terms(ByHand())[1], 3 * (mu - COUNTS))
    assert_allclose(terms(Quasi())[1:], [(mu - COUNTS) / 3, mu / 3])


def likelihood_cases():
    """A family, a link, targets, weights, a dispersion, and the log-likelihood of each mean."""
    rng, ones = np.random.default_rng(7), np.ones(N)
    for mean in (5, 3e6):
        counts = rng.poisson(mean, N) * 1.0
        yield families.Poisson(), "log", counts, ones, 1, lambda y, mu: stats.poisson.logpmf(y, mu)
        for size in (2.0**20, 2.0):
            counts = rng.negative_binomial(size, size / (size + mean), N) * 1.0
            peer = lambda y, mu, size=size: stats.nbinom.logpmf(y, size, size / (size + mu))  # noqa: E731
            yield families.NegativeBinomial(1 / size), "log", counts, ones, 1, peer
    for shape in (2.0, 2.0**20):
        peer = lambda y, mu, shape=shape: stats.gamma.logpdf(y, shape, scale=mu / shape)  # noqa: E731
        yield families.Gamma(), "log", rng.gamma(shape, 7 / shape, N), ones, 1 / shape, peer
    for trials, share in ((8, 0.5), (2**20, 0.3), (2**20, 0.999)):
        peer = lambda y, mu, n=trials: stats.binom.logpmf(n * y, n, mu)  # noqa: E731
        shares = rng.binomial(trials, share, N) / trials
        yield families.Binomial(), "logit", shares, trials * ones, 1, peer


def test_likelihoods_and_deviances_keep_their_digits_in_float32():
    @jax.jit
    def figures(family, link, y, eta, w, dispersion):
        deviance = jnp.sum(w * family.terms(link, y, eta)[0]) / dispersion
        return family.log_likelihood_at(link, y, eta, w, dispersion), deviance

    for family, name, y, w, dispersion, peer in likelihood_cases():
        link, y = links.LINKS[name](), y.astype("f4").astype(float)
        mean = y.mean()
        eta = np.full(N, np.log(mean if name == "log" else mean / (1 - mean)), "f4").astype(float)
        mu = np.exp(eta) if name == "log" else 1 / (1 + np.exp(-eta))
        wanted = peer(y, mu).sum(), 2 * np.sum(peer(y, y) - peer(y, mu))
        inputs = jax.tree.map(np.float32, (family, link, y, eta, w, dispersion))
        assert_allclose(figures(*inputs), wanted, rtol=3e-4, err_msg=repr(family))


def test_the_default_link_follows_a_replaced_family():
    assert isinstance(replace(GLM(), {"family": "poisson"}).fit(X, COUNTS).link, links.LogLink)
    with pytest.raises(ValueError, match=r"family must be one of 'normal'.*got 'posson'"):
        GLM("posson")
    with pytest.raises(ValueError, match="link must be one of 'identity'"):
        GLM(link=links.LogLink)
