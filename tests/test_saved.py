"""Files that earlier releases wrote still open, and give the answers that they gave then."""

import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.cases import all_cases
from tests.saved import FOLDER, Record, answers

NAMES = sorted({path.stem for path in FOLDER.glob("*.jaxreg")} | {c.name for c in all_cases()})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in NAMES]
)
def test_a_saved_model_opens_whole(name):
    saved = jaxreg.load(FOLDER / f"{name}.jaxreg", types=[Record])
    assert isinstance(saved.model, jaxreg.Model)
    now = answers(saved.fitted, saved.query)
    for method, then in saved.answers.items():
        assert_allclose(now[method], then, rtol=1e-9, atol=1e-12)
