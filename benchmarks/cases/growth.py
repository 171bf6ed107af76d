"""Every model with its default settings, at n rows and at 10n."""

from typing import Any

import jaxreg
from benchmarks.data import friedman
from benchmarks.spec import Case, ours

_EPOCHS = {"max_iter": 5, "patience": None}
_MODELS: dict[str, tuple[str, Any, int]] = {
    "linear": ("LinearRegression", jaxreg.LinearRegression(), 100_000),
    "ridge": ("Ridge", jaxreg.Ridge(), 100_000),
    "lasso": ("Lasso, alpha 0.01", jaxreg.Lasso(0.01), 100_000),
    "elastic-net": ("ElasticNet, alpha 0.01", jaxreg.ElasticNet(0.01), 100_000),
    "glm": ("GLM", jaxreg.GLM(), 100_000),
    "polynomial": ("BasisRegression", jaxreg.BasisRegression(), 20_000),
    "kernel-ridge": ("KernelRidge", jaxreg.KernelRidge(), 600),
    "kernel-ridge-cg": ("KernelRidge, cg", jaxreg.KernelRidge(solver="cg"), 2000),
    "nystrom": ("NystromRidge", jaxreg.NystromRidge(), 5000),
    "gp": ("GaussianProcess", jaxreg.GaussianProcess(), 600),
    "svr": ("SVR", jaxreg.SVR(), 2000),
    "nu-svr": ("NuSVR", jaxreg.NuSVR(), 2000),
    "rvr": ("RVR", jaxreg.RVR(jaxreg.kernels.RBF(10**0.5)), 400),
    "rbf": ("RBFNetwork, 200 centres", jaxreg.RBFNetwork(200), 20_000),
    "rbf-joint": (
        "RBFNetwork, 200 centres, 5 joint epochs",
        jaxreg.RBFNetwork(200, training="joint", init="random", **_EPOCHS),
        20_000,
    ),
    "mlp": ("MLP, 5 epochs", jaxreg.MLP(**_EPOCHS), 20_000),
    "tree": ("RegressionTree, depth 10", jaxreg.RegressionTree(max_depth=10), 100_000),
    "model-tree": ("ModelTree", jaxreg.ModelTree(), 20_000),
}

CASES = [
    Case(
        f"growth-{name}", work, friedman, 10 * n, (ours(m.fit),), suite="growth", smaller_rows=(n,)
    )
    for name, (work, m, n) in _MODELS.items()
]
