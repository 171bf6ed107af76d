"""The losses and the penalties against their definitions, and each `prox` against a search."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special
from sklearn.metrics import mean_pinball_loss

import jaxreg
from jaxreg import losses, penalties
from jaxreg.io.nodes import own_classes, saved_name

pytestmark = pytest.mark.xdist_group("penalties")
POINT = np.array([1.5, -0.2, 0.0, -3.0, 0.7])
ALPHAS = np.array([0.5, 0.1, 1.0, 0.0, 2.0])
LABELS = np.array(["b", "a", "b", "c", "b"])


def group_norms(x):
    return np.array([np.linalg.norm(x[label == LABELS]) for label in "abc"])


def within(x, lower, upper):
    return 0 if np.all((lower <= x) & (x <= upper)) else np.inf


DEFINITIONS = {
    "l1": (penalties.L1(ALPHAS), lambda x: ALPHAS @ np.abs(x)),
    "l2": (penalties.L2(0.7), lambda x: 0.35 * x @ x),
    "elastic-net": (penalties.ElasticNet(2, 0.25), lambda x: 0.5 * np.abs(x).sum() + 0.75 * x @ x),
    "group": (
        penalties.GroupLasso(LABELS, 0.6),
        lambda x: 0.6 * np.sqrt([1, 3, 1]) @ group_norms(x),
    ),
    "sparse-group": (
        penalties.SparseGroupLasso([[1], [4, 0, 2], [3]], 2, weights=[1, 0.5, 0], l1_ratio=0.6),
        lambda x: 1.2 * np.abs(x).sum() + 0.8 * np.array([1, 0.5, 0]) @ group_norms(x),
    ),
    "bounds": (
        penalties.Bounds([0, -np.inf, 0.1, -1, 0], 1, penalties.L1(0.3)),
        lambda x: 0.3 * np.abs(x).sum() + within(x, np.array([0, -np.inf, 0.1, -1, 0]), 1),
    ),
}


def test_the_losses_are_their_definitions():
    r = POINT
    pinball = [mean_pinball_loss([one], [0], alpha=0.2) for one in r]
    for loss, expected in [
        (losses.Squared(), r**2 / 2),
        (losses.Huber(0.8), special.huber(0.8, r)),
        (losses.Expectile(0.2), np.abs(0.2 - (r < 0)) * r**2),
        (losses.Quantile(0.2), pinball),
        (losses.EpsilonInsensitive(0.5), [1, 0, 0, 2.5, 0.2]),
    ]:
        assert_allclose(jax.jit(type(loss).__call__)(loss, r), expected, atol=1e-15)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_no_search_improves_on_a_prox(name):
    penalty, definition = DEFINITIONS[name]
    step = 0.5

    def objective(x):
        return definition(x) + np.sum((x - POINT) ** 2) / (2 * step)

    found, value = jax.jit(lambda p: (x := p.prox(POINT, step), p(x)))(penalty)
    found = np.asarray(found)
    assert_allclose(value, definition(found), rtol=1e-12)
    # The objective is convex, so a minimum among its neighbours is the minimum.
    rng = np.random.default_rng(0)
    moves = rng.normal(size=(600, 5)) * (rng.random((600, 5)) < 0.4) * 1e-5
    assert min(objective(found + move) for move in moves) >= objective(found) - 1e-15


def test_the_multi_task_prox_shrinks_each_row_along_itself():
    point, step = np.column_stack([POINT, POINT[::-1]]), 0.9
    found = jax.jit(penalties.MultiTaskLasso.prox)(penalties.MultiTaskLasso(ALPHAS), point, step)
    for row, alpha, shrunk in zip(point, ALPHAS, np.asarray(found), strict=True):
        best = optimize.minimize(
            lambda x, row, alpha: alpha * np.linalg.norm(x) + np.sum((x - row) ** 2) / (2 * step),
            row,
            (row, alpha),
            "Nelder-Mead",
            options={"xatol": 1e-9, "fatol": 1e-15},
        )
        assert_allclose(shrunk, best.x, atol=1e-6)


@pytest.mark.parametrize(
    ("penalty", "slope"),
    [
        (penalties.MCP(0.5, 2.5), lambda t: np.interp(t, [0, 1.25], [0.5, 0])),
        (penalties.SCAD(0.5, 2.5), lambda t: np.interp(t, [0.5, 1.25], [0.5, 0])),
    ],
    ids=["mcp", "scad"],
)
def test_a_folded_penalty_is_the_integral_of_its_slope(penalty, slope):
    sizes = np.array([0, 0.3, -0.8, 1.25, -1e12])
    found = jax.jit(jax.vmap(lambda size: penalty(size[None])))(sizes)
    expected = [integrate.quad(slope, 0, min(abs(s), 2), points=[0.5, 1.25])[0] for s in sizes]
    assert_allclose(found, expected, rtol=1e-10)
    assert not penalty.convex and not penalties.Bounds(0, penalty=penalty).convex


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.Quantile(1), "level must be above 0 and below 1"),
        (lambda: losses.Huber(0), "delta must be positive"),
        (lambda: penalties.L1(-1), "alpha must be zero or positive"),
        (lambda: penalties.SCAD(gamma=1), "gamma must be above 1"),
        (lambda: penalties.GroupLasso(0), "groups must be a positive size"),
        (lambda: penalties.GroupLasso([[0, 1], [1, 2]]), "each column exactly once"),
        (lambda: penalties.GroupLasso([[0, 1], 2]), "each column exactly once"),
        (lambda: penalties.GroupLasso([0, [1, 2]]), "each column exactly once"),
        (lambda: penalties.Bounds(1, [2, 0]), "lower must not exceed upper"),
        (lambda: penalties.Bounds(lower=np.inf), "lower must be finite or -inf"),
        (lambda: penalties.Bounds(0, penalty=penalties.GroupLasso(2)), "separable"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_no_two_classes_share_a_name_in_model_files(tmp_path):
    names = [saved_name(cls) for cls in own_classes()]
    assert len(names) == len(set(names))
    for penalty, _ in DEFINITIONS.values():
        jaxreg.save(jaxreg.LinearModel(penalty=penalty), tmp_path / "model.jaxreg")
        assert repr(jaxreg.load(tmp_path / "model.jaxreg").penalty) == repr(penalty)
