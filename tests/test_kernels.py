"""Kernels, the tiled product, and kernel ridge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import kernels as peers
from sklearn.metrics import pairwise

import jaxreg
from jaxreg import kernels as k
from jaxreg.kernels.distance import squared_distance
from tests.support import D, col, compilations, padded, table

X, Z = table(0)[0], table(1)[0]
SCALES = np.arange(1.0, D + 1)


class Cauchy(k.Kernel):
    def __call__(self, x, z):
        return 1 / (1 + jnp.sum((x - z) ** 2))


def periodic(X, Z):
    return np.prod(
        [peers.ExpSineSquared(2, 3)(col(x), col(z)) for x, z in zip(X.T, Z.T, strict=True)], 0
    )


@pytest.mark.parametrize(
    ("kernel", "peer"),
    [
        (k.RBF(SCALES), peers.RBF(SCALES)),
        *[(k.Matern(nu, SCALES), peers.Matern(SCALES, nu=nu)) for nu in (0.5, 1.5, 2.5)],
        (k.Laplacian(4), lambda X, Z: pairwise.laplacian_kernel(X, Z, 0.25)),
        (k.RationalQuadratic(2, 3), peers.RationalQuadratic(2, 3)),
        (k.Periodic(2, 3), periodic),
        (k.Polynomial(3, 0.5, 0), lambda X, Z: pairwise.polynomial_kernel(X, Z, 3, 0.5, 0)),
        (Cauchy(), lambda X, Z: 1 / (1 + pairwise.euclidean_distances(X, Z) ** 2)),
        (np.float64(2) * k.RBF(2) * k.Linear() + 3, 2 * peers.RBF(2) * peers.DotProduct(0) + 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_formulas(kernel, peer):
    assert_allclose(kernel.gram(X, Z), peer(X, Z), atol=1e-12)
    assert_allclose(kernel.diag(X), np.diag(peer(X, X)), atol=1e-12)


def test_two_points():
    assert_allclose(k.RBF(2)([0, 0], [3, 4]), np.exp(-25 / 8))


@pytest.mark.parametrize("d", [1, 6])
def test_distances_beside_an_offset_in_float32(d):
    X = np.repeat(col(30000 + np.arange(4.0)), d, axis=1).astype("f4")
    assert_allclose(jax.jit(squared_distance)(X, X)[0], d * np.array([0, 1, 4, 9]), rtol=1e-5)


@pytest.mark.parametrize("d", [3, 6])
def test_near_duplicates_have_finite_values_and_gradients(d):
    X = np.repeat(np.random.default_rng(0).uniform(4e3, 6e3, (10, d)), 2, 0)
    X[1::2] += 1e-7
    kernel = k.Matern(0.5) + k.Matern(1.5)
    assert jax.jit(squared_distance)(X, X).min() >= 0
    total, gradients = jax.jit(jax.value_and_grad(lambda f, X: f.gram(X).sum(), (0, 1)))(kernel, X)
    assert_allclose(total, 80, rtol=1e-6)
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradients))


def test_tiled_product_and_its_gradient_never_hold_the_matrix():
    rng = np.random.default_rng(0)
    X, Z, v = rng.normal(size=(5001, 2)), rng.normal(size=(1203, 2)), rng.normal(size=1203)
    squared = pairwise.euclidean_distances(X, Z, squared=True)
    assert_allclose(k.RBF().matvec(X, Z, v), np.exp(-squared / 2) @ v, atol=1e-10)
    slope = jax.jit(jax.grad(lambda scale, X, Z, v: k.RBF(scale).matvec(X, Z, v).sum()))
    assert_allclose(slope(1.0, X, Z, v), (squared * np.exp(-squared / 2) @ v).sum())
    many = np.zeros((100_000, 2))
    assert (
        slope.lower(1.0, many, many, many[:, 0]).compile().memory_analysis().temp_size_in_bytes
        < 3e8
    )


def test_bad_kernel_arguments_are_named():
    with pytest.raises(ValueError, match="lengthscale has 2 values, but X has 5"):
        k.RBF([1, 2]).gram(X)
    with pytest.raises(ValueError, match="nu must be one of"):
        k.Matern(2)
    with pytest.raises(ValueError, match="variance must be positive"):
        -1 * k.RBF()
    with pytest.raises(ValueError, match="kernel must be a kernel"):
        jaxreg.KernelRidge("rbf").fit(*table())


def along_a_line(x):
    return np.pad(col(x), ((0, 0), (0, D - 1)))


def test_a_shifted_target_moves_only_the_intercept():
    x = np.linspace(0, 6, 30)
    model, query = jaxreg.KernelRidge(k.RBF(), 0.01, True), along_a_line(np.linspace(0, 50, 40))
    low, high = (
        model.fit(*padded(along_a_line(x), c + np.sin(x))).predict(query) for c in (0, 500)
    )
    assert abs(high[-1] - 500) < 0.2
    assert_allclose(high - low, 500, rtol=1e-12)


def test_repeated_rows_with_no_penalty_get_jitter():
    rows = padded(along_a_line(np.repeat([0.0, 1, 2], 2)), [1.0, 3, 2, 4, 0, 2])
    with pytest.warns(jaxreg.DataWarning, match="jitter"):
        fitted = jaxreg.KernelRidge(k.RBF(), 0.0, True).fit(*rows)
    assert fitted.jitter > 0
    assert_allclose(fitted.predict(rows[0])[:6:2], [2, 3, 1], atol=1e-6)


def test_an_indefinite_kernel_fails_by_name():
    matrix = np.eye(40) - 0.5
    with pytest.raises(jaxreg.FitError, match="positive definite"):
        jaxreg.KernelRidge(k.Precomputed(matrix)).fit(col(np.arange(40)), table()[1])


def test_the_gradient_at_a_weight_of_0_is_the_one_sided_slope():
    X, y, w = table()
    w[0] = 0

    def at_first_row(w):
        return jaxreg.KernelRidge(k.RBF(2.0), 0.1, True).fit(X, y, w).predict(X)[0]

    expected = (at_first_row(w + 1e-8 * np.eye(40)[0]) - at_first_row(w)) / 1e-8
    assert_allclose(jax.grad(at_first_row)(w)[0], expected, rtol=1e-4)


def test_the_default_kernel_follows_the_units_and_ignores_absent_rows():
    X, y, w = table()
    model, w = jaxreg.KernelRidge(fit_intercept=True), w * (np.arange(40) > 3)
    expected = model.fit(X, y, w).predict(Z)
    X[:4] = 1e6
    with compilations() as names:
        assert_allclose(model.fit(1e3 * X + 7, y, w).predict(1e3 * Z + 7), expected)
    assert_array_equal(names, [])


def test_a_matrix_past_the_budget_is_refused():
    with (
        jaxreg.memory_budget(1e9),
        pytest.raises(MemoryError, match=r"20,000 rows needs about 9\.6 GB"),
    ):
        jaxreg.KernelRidge(solver="cholesky").fit(np.zeros((20_000, 1)), np.zeros(20_000))
