"""scikit-learn's own checks, on every estimator."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from tests.cases import all_cases, as_params


@pytest.mark.filterwarnings("ignore")  # the checks use degenerate data on purpose
@pytest.mark.estimator_checks
@pytest.mark.parametrize("case", as_params(c for c in all_cases() if c.estimator is not None))
def test_check_estimator(case):
    results = check_estimator(case.estimator, on_fail=None)
    failures = [f"{r['check_name']}: {r['exception']}" for r in results if r["status"] == "failed"]
    assert len(results) > 40
    assert not failures, "\n".join(failures)
