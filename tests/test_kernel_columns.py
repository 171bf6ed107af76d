"""Kernels on chosen columns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels

import jaxreg
from jaxreg.kernels import RBF, Linear
from tests.support import table

X, Y, _ = table()
QUERY = table(seed=1)[0]
MIXED = 2.0 * RBF([1.0, 3.0]).on([3, 0]) + (RBF().on(0) * Linear().on(-1)).on(range(1, 3))


def expected(A, B):
    first = 2 * kernels.RBF([1.0, 3.0])(A[:, [3, 0]], B[:, [3, 0]])
    return first + kernels.RBF()(A[:, [1]], B[:, [1]]) * np.outer(A[:, 2], B[:, 2])


def test_a_mixed_kernel_is_its_terms_on_their_columns_after_loading_too(tmp_path):
    jaxreg.save(MIXED, tmp_path / "kernel.jaxreg")
    for kernel in (MIXED, jaxreg.load(tmp_path / "kernel.jaxreg")):
        assert_allclose(kernel.gram(X, QUERY), expected(X, QUERY))
    assert RBF().on(np.array([True, False, True])).columns == (0, 2)


@pytest.mark.thorough
def test_a_fit_is_blind_to_the_other_columns():
    fitted = jaxreg.KernelRidge(MIXED, 0.1).fit(X, Y)
    coef = np.linalg.solve(expected(X, X) + 0.1 * np.eye(len(X)), Y)
    assert_allclose(fitted.predict(QUERY), expected(QUERY, X) @ coef)
    slopes = np.asarray(jax.jit(jax.grad(lambda x: fitted(x)))(QUERY[0]))
    assert slopes[:4].all() and slopes[4] == 0


def test_bad_columns_are_named():
    for columns in ([], "age", [0.5], [[0, 1]], [False], slice(2), None):
        with pytest.raises(ValueError, match="columns must be one or more positions"):
            RBF().on(columns)
    for column in (5, -6):
        with pytest.raises(ValueError, match=f"column {column}, but X has 5 features"):
            RBF().on(column).gram(X)
    with pytest.raises(ValueError, match="lengthscale has 5 values"):
        RBF(np.ones(5)).on([0, 1]).gram(X)
