import numpy as np

from jaxreg.models.glm import GLM
from jaxreg.sklearn.glm import GLM as GLMEstimator
from tests.cases import Case

SETTINGS = {"alpha": 0.05, "l1_ratio": 0.7, "penalty_factor": [1, 0.5, 2, 1, 1]}

CASES = [
    Case(
        "glm",
        GLM("tweedie", tol=1e-11, **SETTINGS),
        GLMEstimator(),
        GLM("tweedie", **SETTINGS),
        target=lambda y: np.abs(y) + 0.5,
    )
]
