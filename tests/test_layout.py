"""The layers, and what the mathematics may know of devices and storage."""

import ast
import re
from pathlib import Path

import pytest

import jaxreg

PACKAGE = Path(jaxreg.__file__).parent
LAYERS = [
    "runtime",
    "design",
    "core",
    "kernels",
    "losses",
    "penalties",
    "solvers",
    "models",
    "registry",
    "selection",
    "io",
    "plot",
    "tables",
    "sklearn",
    "cli",
]
KEPT_PATHS = {
    (PACKAGE / "io" / "__init__.py", "jaxreg.tables.TableModel"),
    (PACKAGE / "tables" / "report.py", "jaxreg.__version__"),
}
"""Upward imports that keep a public name where it was promised, or read the version."""
EDGE_ONLY = {
    "pandas": ("io", "tables", "cli"),
    "sklearn": ("sklearn",),
    "typer": ("cli",),
    "rich": ("cli",),
}

MATHEMATICS = [*(PACKAGE / "solvers").rglob("*.py"), *(PACKAGE / "models").rglob("*.py")]

ABOUT_DEVICES = {"on_cpu", "platform", "platform_dependent", "default_backend", "device_kind"}
ABOUT_DEVICES |= {"devices", "local_devices", "default_device", "CPU", "GPU"}
KINDS_OF_X = {"Store", "Dense", "Sparse", "Streamed", "Sharded", "Picked", "Blocked"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_downward(layer):
    for path in [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]:
        for name in imports(path):
            top, _, rest = name.partition(".")
            assert not name.startswith(("jax._src", "equinox.internal", "scipy", "statsmodels")), (
                path
            )
            assert layer in EDGE_ONLY.get(top, [layer]), (path, name)
            if (
                top == "jaxreg"
                and layer not in ("sklearn", "cli")
                and (path, name) not in KEPT_PATHS
            ):
                assert rest.partition(".")[0] in LAYERS[: LAYERS.index(layer) + 1], (path, name)


def names_in(source):
    """Every variable, attribute and import that some code names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield node.name


@pytest.mark.parametrize(
    "forbidden",
    [ABOUT_DEVICES, {"optimization_barrier"}, KINDS_OF_X, {"hasattr"}],
    ids=["devices", "barriers", "kinds of X", "probes"],
)
def test_solvers_and_models_never_ask(forbidden):
    for path in MATHEMATICS:
        source = path.read_text(encoding="utf-8")
        assert not forbidden.intersection(names_in(source)), path
        assert not re.search(r"profile\(\)\.name", source), path
