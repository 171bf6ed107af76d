"""Support vector regression, against libsvm in scikit-learn and against Intel's oneDAL."""

import importlib
from dataclasses import replace
from typing import Any

import jaxreg
from benchmarks.data import friedman, robot_arm
from benchmarks.spec import Case, Entrant, gpu_case, ours


def fit(name: str, gamma: float, **settings: Any) -> Any:
    kernel = jaxreg.kernels.RBF((2 * gamma) ** -0.5)
    return getattr(jaxreg, name)(kernel, tol=1e-3, **settings).fit


def peer(package: str, target: float | None, name: str, **settings: Any) -> Entrant:
    def fit(X: Any, y: Any) -> Any:
        return getattr(importlib.import_module(f"{package}.svm"), name)(**settings).fit(X, y)

    label = {"sklearn": "scikit-learn", "sklearnex": "scikit-learn-intelex"}[package]
    return Entrant(label, fit, requires=package, target=target)


def entrants(name: str, targets: dict[str, float | None], **settings: Any) -> tuple[Entrant, ...]:
    peers = (peer(package, target, name, **settings) for package, target in targets.items())
    return ours(fit(name, **settings)), *peers


WORK = "Friedman, C 1, epsilon 0.1, gamma 0.1, tol 1e-3"
NU_WORK = WORK.replace("epsilon 0.1", "nu 0.5")
LARGE_C_WORK = "robot arm, C 100, epsilon 0.1, gamma 1/8, tol 1e-3"
SVR = entrants("SVR", {"sklearn": 4, "sklearnex": 1.5}, gamma=0.1)
NU_SVR = entrants("NuSVR", {"sklearn": 3, "sklearnex": None}, gamma=0.1)
LARGE_C = entrants("SVR", {"sklearn": 4}, gamma=1 / 8, C=100.0)
LIBSVM = replace(SVR[1], target=100, one_core=True, most_rows=50_000)

CASES = [
    Case("svr", WORK, friedman, 20_000, SVR, smaller_rows=(2000, 200)),
    Case("svr-float32", WORK, friedman, 20_000, SVR, "float32", smaller_rows=(2000, 200)),
    Case("nu-svr", NU_WORK, friedman, 20_000, NU_SVR, smaller_rows=(2000, 200)),
    Case("svr-large-c", LARGE_C_WORK, robot_arm, 8000, LARGE_C, smaller_rows=(2000, 200)),
    gpu_case(
        "svr",
        WORK,
        friedman,
        (100_000, 50_000, 5000),
        SVR[0],
        LIBSVM,
        cpu_rows=50_000,
        target_seconds=5,
    ),
    gpu_case("nu-svr", NU_WORK, friedman, (50_000, 5000), NU_SVR[0], cpu_rows=5000),
    gpu_case(
        "svr-large-c",
        LARGE_C_WORK,
        robot_arm,
        (20_000, 2000),
        LARGE_C[0],
        cpu_rows=2000,
        dtype="float64",
    ),
]
