"""Equinox modules to and from the JSON nodes of a model file, as docs/model-files.md specifies."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias, runtime_checkable

import equinox as eqx
import jax
import numpy as np

Node: TypeAlias = bool | int | float | str | list["Node"] | dict[str, "Node"] | None
"""A JSON value."""


class Mismatch(Exception):
    """A sound file that this program cannot open. The message follows the file's name."""


@runtime_checkable
class _ChecksLoaded(Protocol):
    def __check_loaded__(self) -> None:
        """Raise a `ValueError` if the fields that a file gave are not to be used."""


def saved_name(cls: type) -> str:
    """The name of a class in files. A class that is renamed keeps its old one in `__saved_as__`."""
    return vars(cls).get("__saved_as__", cls.__name__)


def own_classes() -> list[type]:
    """The module and enum classes of jaxreg that a file may hold.

    Those of solvers are left out: they are working state, free to change and to share names.
    """
    found = {*_subclasses(eqx.Module), *_subclasses(enum.Enum)}
    return [
        cls for cls in found if _is_own(cls) and not cls.__module__.startswith("jaxreg.solvers")
    ]


def _subclasses(base: type) -> Iterator[type]:
    cls: type
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)


def _is_own(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "jaxreg"


def is_key(value: object) -> bool:
    """Whether a value is a typed random key, which has no NumPy form."""
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


class NodeWriter:
    """Turns values into nodes, and gathers their arrays by member name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._own = own_classes()

    def write(self, value: Any, where: str) -> Node:
        """The node for `value`, which errors call `where`."""
        # Exact types: a subclass, such as a named tuple, would come back as its base.
        cls = type(value)
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"type": "float", "value": repr(value)}
        if cls in (list, tuple):
            items: list[Node] = [self.write(item, f"{where}[{i}]") for i, item in enumerate(value)]
            return {"type": cls.__name__, "items": items}
        if cls is dict:
            items = [
                [self.write(key, where), self.write(item, f"{where}[{key!r}]")]
                for key, item in value.items()
            ]
            return {"type": "dict", "items": items}
        if isinstance(value, enum.Enum):
            return {"type": "enum", **self._class(cls, where), "member": value.name}
        if isinstance(value, eqx.Module):
            fields: dict[str, Node] = {
                field.name: self.write(getattr(value, field.name), f"{where}.{field.name}")
                for field in dataclasses.fields(value)
            }
            return {"type": "module", **self._class(cls, where), "fields": fields}
        if isinstance(value, np.dtype):
            return {"type": "dtype", "name": value.name}
        if isinstance(value, jax.core.Tracer):
            raise ValueError(f"Cannot save {where}: it is traced. Save outside jit, vmap and grad.")
        if is_key(value):
            file = self._store(jax.random.key_data(value), where)
            return {"type": "key", "file": file, "impl": str(jax.random.key_impl(value))}
        if isinstance(value, np.generic | np.ndarray | jax.Array):
            kind = "scalar" if isinstance(value, np.generic) else "array"
            return {"type": kind, "file": self._store(value, where)}
        raise ValueError(
            f"Cannot save {where}: a model file holds arrays, plain values and equinox modules, "
            f"not a {cls.__name__}. Make it an equinox module, and pass its class to "
            "load(path, types=[...])."
        )

    def _store(self, value: np.generic | np.ndarray | jax.Array, where: str) -> str:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcU":
            raise ValueError(f"Cannot save {where}: .npy has no portable form for {array.dtype}.")
        name = f"arrays/{len(self.arrays)}.npy"
        self.arrays[name] = array
        return name

    def _class(self, cls: type, where: str) -> dict[str, Node]:
        name = saved_name(cls)
        if not _is_own(cls):
            return {"class": name, "custom": True}
        if cls not in self._own:
            raise ValueError(f"Cannot save {where}: {name} is a solver's working state.")
        if sum(saved_name(other) == name for other in self._own) > 1:
            raise ValueError(f"Cannot save {where}: two jaxreg classes are saved as {name!r}.")
        return {"class": name}


def files_named(node: Any) -> Iterator[str]:
    """The member behind each array at or below a node."""
    match node:
        case {"type": "module", "fields": dict(fields)}:
            yield from files_named(list(fields.values()))
        case {"type": "array" | "scalar" | "key", "file": file}:
            yield file
        case {"items": [*items]} | [*items]:
            for item in items:
                yield from files_named(item)


class NodeReader:
    """Turns nodes back into values, given a way to fetch arrays and the user's own classes."""

    def __init__(self, fetch: Callable[[str], np.ndarray], types: Iterable[type]) -> None:
        self._fetch = fetch
        self._own = {saved_name(cls): cls for cls in own_classes()}
        self._custom = {saved_name(cls): cls for cls in types}

    def read(self, node: Any) -> object:
        """The value of a node."""
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"type": "float", "value": text}:
                return float(text)
            case {"type": "list", "items": items}:
                return [self.read(item) for item in items]
            case {"type": "tuple", "items": items}:
                return tuple(self.read(item) for item in items)
            case {"type": "dict", "items": items}:
                return {self.read(key): self.read(item) for key, item in items}
            case {"type": "enum", "member": member}:
                members = {item.name: item for item in self._class(node)}
                if member not in members:
                    raise Mismatch(f"holds the unknown {node['class']}.{member}. Upgrade jaxreg.")
                return members[member]
            case {"type": "module", "fields": dict(fields)}:
                return self._module(self._class(node), fields)
            case {"type": "dtype", "name": name}:
                return np.dtype(name)
            case {"type": "key", "file": file, "impl": impl}:
                return jax.random.wrap_key_data(jax.numpy.asarray(self._fetch(file)), impl=impl)
            case {"type": "scalar", "file": file}:
                return self._fetch(file)[()]
            case {"type": "array", "file": file}:
                return self._fetch(file)
        raise ValueError(f"unknown node {str(node)[:60]}")

    def _class(self, node: dict[str, Any]) -> Any:
        name = node["class"]
        # A custom class may share its name with one of ours, today or in a later release.
        if node.get("custom"):
            if name not in self._custom:
                raise Mismatch(f"holds the custom class {name}. Use load(path, types=[{name}]).")
            return self._custom[name]
        if name not in self._own:
            raise Mismatch(f"holds a {name}, which this jaxreg does not have. Upgrade jaxreg.")
        return self._own[name]

    def _module(self, cls: type, saved: dict[str, Node]) -> object:
        fields = dataclasses.fields(cls)
        if unknown := sorted(saved.keys() - {field.name for field in fields}):
            raise Mismatch(
                f"holds {cls.__name__}.{unknown[0]}, a field that the class does not have here. "
                "It was saved by a newer version: upgrade."
            )
        # __init__ may take other arguments than the fields, and would convert the saved values.
        module: object = object.__new__(cls)
        for field in fields:
            value = self.read(saved[field.name]) if field.name in saved else _default(cls, field)
            object.__setattr__(module, field.name, value)
        if isinstance(module, _ChecksLoaded):
            module.__check_loaded__()
        return module


def _default(cls: type, field: dataclasses.Field[object]) -> object:
    """The value of a field that was added after the file was saved."""
    if field.default is not dataclasses.MISSING:
        value = field.default
    elif field.default_factory is not dataclasses.MISSING:
        value = field.default_factory()
    else:
        raise Mismatch(f"lacks {cls.__name__}.{field.name}, which has no default.")
    converter = field.metadata.get("converter")
    return converter(value) if converter else value
