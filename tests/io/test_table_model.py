import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg.io import TableModel, load, save


class Slope(eqx.Module):
    slope: jax.Array

    def predict(self, X):
        return jnp.asarray(X)[:, 0] * self.slope


class UnsureSlope(Slope):
    def predict_std(self, X):
        return jnp.ones(len(X))


class SlopeModel(eqx.Module):
    result: type = Slope

    def fit(self, X, y):
        x = jnp.asarray(X)[:, 0]
        return self.result(x @ y / (x @ x))


X = np.array([1.0, 2.0, 4.0, 7.0])
TABLE = pd.DataFrame({"x": X, "y": 100 + np.pi * X}, index=list("abcd"))


@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 1e-6), ("f8", 1e-14)])
def test_precision_follows_the_table_not_the_jax_setting(dtype, rtol):
    with jax.enable_x64(False):
        model = TableModel.fit(SlopeModel(), TABLE.astype(dtype))
        predictions = model.predict(TABLE[["x"]])
    assert type(model.fitted.slope) is np.ndarray
    assert predictions.dtype == dtype
    assert_allclose(predictions, TABLE["y"], rtol=rtol)


def test_std_is_in_the_targets_units():
    model = TableModel.fit(SlopeModel(UnsureSlope), TABLE)
    assert_allclose(model.predict_std(TABLE), TABLE["y"].std(ddof=0))
    result = model.predict_table(TABLE)
    assert (list(result), list(result.index)) == (["prediction", "std"], list("abcd"))


def test_a_model_without_std_says_so():
    model = TableModel.fit(SlopeModel(), TABLE)
    assert list(model.predict_table(TABLE)) == ["prediction"]
    with pytest.raises(ValueError, match="Slope gives no standard deviation"):
        model.predict_std(TABLE)


def test_an_overflow_is_not_returned():
    model = eqx.tree_at(lambda m: m.fitted.slope, TableModel.fit(SlopeModel(), TABLE), 1e300)
    with pytest.raises(ValueError, match="row 2 is inf"):
        model.predict(pd.DataFrame({"x": [1.0, 1e100]}))


def test_round_trip(tmp_path):
    model = TableModel.fit(SlopeModel(), "auto-mpg", name="slope", settings={"alpha": 0.5})
    save(model, tmp_path / "m")
    loaded = load(tmp_path / "m", types=[Slope])
    assert (loaded.name, loaded.settings) == ("slope", {"alpha": 0.5})
    assert_array_equal(loaded.predict("auto-mpg"), model.predict("auto-mpg"))
