"""Basis regression, against least squares on explicit terms."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

import jaxreg
from jaxreg.models.basis import BasisRegression, PolynomialBasis
from tests.support import col, table

X, Y, W = table()
QUERY = table(seed=1)[0]


def least_squares(A, y, w):
    return np.linalg.lstsq(np.sqrt(w)[:, None] * A, np.sqrt(w) * y)[0]


@pytest.mark.parametrize(("degree", "d", "intercept"), [(2, 5, True), (3, 3, False)])
def test_polynomial_is_least_squares_on_the_monomials(degree, d, intercept):
    terms = PolynomialFeatures(degree, include_bias=intercept)
    coef = least_squares(terms.fit_transform(3 + X[:, :d]), Y, W)
    fitted = BasisRegression(degree, jaxreg.LinearRegression(intercept)).fit(3 + X[:, :d], Y, W)
    assert_allclose(fitted.predict(3 + QUERY[:, :d]), terms.transform(3 + QUERY[:, :d]) @ coef)
    monomials = fitted.monomials()
    assert_allclose([monomials[tuple(powers)] for powers in terms.powers_], coef, atol=1e-8)
    assert len(monomials) == len(coef) + (not intercept)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-11), ("f4", 1e-4)])
def test_degree_10_far_from_the_origin(dtype, tolerance):
    x = 1900 + 2.5 * np.arange(40)
    y = np.polynomial.Polynomial(np.cos(np.arange(11)))((x - 1950) / 50)
    X = col(x).astype(dtype)
    fitted = BasisRegression(10).fit(X, y)
    assert fitted.linear.rank == 10 and np.linalg.cond(fitted.transform(X)) < 10
    assert_allclose(fitted.predict(X), y, atol=tolerance)


def test_constant_and_binary_columns_add_no_false_terms():
    X2 = np.c_[X[:, :3], X[:, 3] > 0, np.full(len(X), 0.1)]
    A = PolynomialFeatures(2).fit_transform(X2)
    assert_allclose(BasisRegression(2).fit(X2, Y, W).predict(X2), A @ least_squares(A, Y, W))


def test_without_interactions_each_term_has_one_feature():
    A = np.c_[np.ones(len(X)), X, X**2, X**3, X**4]
    fitted = BasisRegression(PolynomialBasis(4, interactions=False)).fit(X, Y, W)
    assert_allclose(fitted.predict(X), A @ least_squares(A, Y, W))


def test_your_own_function_under_another_linear_model():
    lasso = jaxreg.Lasso(0.05, tol=1e-13)
    fitted = BasisRegression(jnp.sin, lasso).fit(X, Y, W)
    assert_allclose(fitted.predict(QUERY), lasso.fit(np.sin(X), Y, W).predict(np.sin(QUERY)))
    with pytest.raises(ValueError, match="The basis of X holds NaN at row 0, column 1"):
        BasisRegression(jnp.log).fit(X, Y)


@pytest.mark.parametrize(("degree", "d"), [(10, 100), (1000, 1000)])
def test_a_huge_expansion_is_refused_at_once(degree, d):
    with pytest.raises(MemoryError, match="terms on 40 rows"):
        BasisRegression(degree).fit(np.ones((40, d)), Y)


def test_bad_settings_are_named():
    for arguments, message in [
        ((0,), "degree must be"),
        ((2.5,), "basis must be"),
        ((2, jaxreg.Ridge), "must be a linear model"),
        ((2, jaxreg.KernelRidge()), "must be a linear model"),
    ]:
        with pytest.raises(ValueError, match=message):
            BasisRegression(*arguments)
