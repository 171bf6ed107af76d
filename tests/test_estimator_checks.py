"""scikit-learn's own checks, on every estimator."""

import pytest
from sklearn.gaussian_process.kernels import RBF
from sklearn.utils.estimator_checks import check_estimator

from jaxreg import sklearn as ours
from tests.cases import all_cases

# Each runs beside the case whose compiled code it shares.
ESTIMATORS = [(case.name, case.name, case.estimator) for case in all_cases() if case.estimator] + [
    ("poisson", "glm", ours.PoissonRegressor(tol=1e-10)),
    ("decision-tree", "tree", ours.DecisionTreeRegressor()),
    ("elastic-net-cv", "lasso-cv", ours.ElasticNetCV(l1_ratio=[1], alphas=5, cv=2, tol=1e-10)),
    ("gp-regressor", "gp", ours.GaussianProcessRegressor(RBF(), optimizer=None)),
]


@pytest.mark.filterwarnings("ignore")  # the checks use degenerate data on purpose
@pytest.mark.estimator_checks
@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(e, id=name, marks=pytest.mark.xdist_group(group))
        for name, group, e in ESTIMATORS
    ],
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None)
    failures = [f"{r['check_name']}: {r['exception']}" for r in results if r["status"] == "failed"]
    assert len(results) > 40
    assert not failures, "\n".join(failures)
