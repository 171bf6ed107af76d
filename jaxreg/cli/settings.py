"""The name=value pairs of `--set` and `--read`."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxreg import losses, penalties
from jaxreg.io import read_table
from jaxreg.kernels.names import KERNELS

_WORDS = {"true": True, "false": False, "none": None}
_WHOLE = {"header_line": "a line number", "dayfirst": "true or false", "century_start": "a year"}
_LOSSES = {
    "squared": losses.Squared,
    "huber": losses.Huber,
    "quantile": losses.Quantile,
    "expectile": losses.Expectile,
    "epsilon-insensitive": losses.EpsilonInsensitive,
}
_PENALTIES: dict[str, Callable[[], object]] = {
    "l1": penalties.L1,
    "l2": penalties.L2,
    "elastic-net": penalties.ElasticNet,
    "group-lasso": lambda: penalties.GroupLasso(groups=1),
    "sparse-group-lasso": lambda: penalties.SparseGroupLasso(groups=1),
    "mcp": penalties.MCP,
    "scad": penalties.SCAD,
    "bounds": penalties.Bounds,
}
_NAMED_PARTS: dict[str, tuple[str, Mapping[str, Callable[[], object]]]] = {
    "kernel": ("kernels", KERNELS),
    "loss": ("losses", _LOSSES),
    "penalty": ("penalties", _PENALTIES),
}
"""The settings whose values are modules: for each, its plural and its classes by name."""


def _pairs(texts: Sequence[str], option: str) -> list[tuple[str, str]]:
    for text in texts:
        if "=" not in text:
            raise ValueError(f"{option} takes name=value; got {text!r}.")
    return [(name.strip(), value) for name, _, value in (text.partition("=") for text in texts)]


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return _WORDS.get(text.lower(), text)


def model_settings(texts: Sequence[str]) -> dict[str, object]:
    """The settings that `--set` gives, with a kernel, a loss or a penalty for its name."""
    settings = {name: _literal(value) for name, value in _pairs(texts, "--set")}
    for part, (plural, classes) in _NAMED_PARTS.items():
        if part not in settings or (part == "penalty" and settings[part] is None):
            continue
        name = str(settings[part]).lower()
        if name not in classes:
            raise ValueError(f"Unknown {part} {name!r}. The {plural} are {', '.join(classes)}.")
        settings[part] = classes[name]()
    return settings


def read_options(texts: Sequence[str]) -> dict[str, Any]:
    """The arguments for `read_table` that `--read` gives."""
    known = list(inspect.signature(read_table).parameters)[1:]
    options: dict[str, Any] = {}
    for name, text in _pairs(texts, "--read"):
        value = _literal(text)
        if name not in known:
            raise ValueError(f"--read has no option {name!r}; it has {', '.join(known)}.")
        if name in ("columns", "categorical", "missing"):
            options.setdefault(name, []).extend(map(str, value) if type(value) is list else [text])
        elif name in _WHOLE:
            if not isinstance(value, int):
                raise ValueError(f"--read {name} must be {_WHOLE[name]}; got {text!r}.")
            options[name] = value
        else:
            options[name] = (value if isinstance(value, str) else text).replace("\\t", "\t")
    return options
