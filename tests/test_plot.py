"""The pictures show the fit's own numbers, and names stay text."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import plot
from tests.support import table

HOSTILE = ["$\\oops$", "_hidden", "a\x1b[31m", "<b>", "100%"]


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="svg")  # a name that was taken for a formula fails here


def test_a_tube_is_epsilon_wide_and_the_vectors_are_ringed(ax):
    X, y, w = table(d=1)
    fitted = jaxreg.SVR(epsilon=0.2).fit(X, y, w)
    _, tube, rings = plot.fit_1d(fitted, X, y, ax=ax).collections
    edge = tube.get_paths()[0].vertices
    centre = np.interp(edge[:, 0], *ax.lines[0].get_data())
    assert_allclose(np.abs(edge[:, 1] - centre), 0.2)
    assert_allclose(rings.get_offsets(), np.c_[X, y][fitted.support])
    with pytest.raises(ValueError, match="rows that the model was fitted on"):
        plot.fit_1d(fitted, X[:5], y[:5], ax=ax)


def test_errors_and_correlations(ax):
    X, y, _ = table()
    plot.residuals(y, X[:, 0], name=HOSTILE[0], ax=ax)
    plot.predicted_against_true(y, X[:, 0], name=HOSTILE[0], ax=ax)
    assert_allclose(ax.collections[0].get_offsets(), np.c_[X[:, 0], y - X[:, 0]])
    assert_allclose(ax.collections[1].get_offsets(), np.c_[y, X[:, 0]])
    assert_allclose(plot.correlation_map(X, HOSTILE, ax=ax).images[0].get_array(), np.corrcoef(X.T))
    with pytest.raises(ValueError, match="one value a row"):
        plot.residuals(y, X, ax=ax)


def test_every_path_is_named(ax):
    plot.coefficient_paths([1.0, 0.1], np.c_[np.zeros(5), 5 - np.arange(5)], HOSTILE, ax=ax)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == [r"\$\oops\$", "_hidden", r"a\x1b[31m", "<b>", "100%"]
    assert_allclose(ax.lines[1].get_xydata(), [[0.1, 4], [1, 0]])


def test_a_tree_shows_its_test_and_its_leaves(ax):
    X, _, w = table()
    X[:, 0] = np.arange(40) // 10
    fitted = jaxreg.RegressionTree().fit(X, 3.0 * (X[:, 0] > 1), np.ones_like(w))
    texts = [text.get_text() for text in plot.tree(fitted, HOSTILE, ax=ax).texts]
    assert texts == ["0\nn = 20", "3\nn = 20", r"\$\oops\$ < 1.5"]


def test_networks(ax):
    layer = jaxreg.RBFLayer(np.eye(2), np.array([1.0, 2.0]), np.ones(2))
    assert_allclose(
        [c.radius for c in plot.receptive_fields(layer, np.eye(2), ax=ax).patches], [1, 2]
    )
    fitted = jaxreg.MLP(max_iter=40, patience=None).fit(*table())
    assert_allclose(plot.history(fitted, ax=ax).lines[1].get_ydata(), fitted.history.validation)
    with pytest.raises(ValueError, match="have a history"):
        plot.history(layer, ax=ax)
