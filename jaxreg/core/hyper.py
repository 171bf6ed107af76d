"""Hyperparameter fields: pytree leaves that declare their domain once."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool

from jaxreg.runtime.tracing import is_traced

T = TypeVar("T")
Hyper: TypeAlias = Any
"""A number or an array: `np.float64` at rest, a JAX array during a fit."""


@dataclasses.dataclass(frozen=True)
class Domain:
    """An interval of finite numbers, with a map to the whole line for gradient descent.

    Args:
        text: The interval in words, as they follow "must be" in an error.
        low: The lower end.
        high: The upper end.
        includes_low: Whether the lower end belongs to the interval.
        includes_high: Whether the upper end does, if it is finite.
    """

    text: str
    low: float = -math.inf
    high: float = math.inf
    includes_low: bool = False
    includes_high: bool = True

    def contains(self, value: Hyper) -> ArrayLike:
        """Whether each entry lies in the interval.

        Args:
            value: A number or an array.
        """
        above = value >= self.low if self.includes_low else value > self.low
        below = value <= self.high if self.includes_high else value < self.high
        return above & below & (value < math.inf)

    def unconstrain(self, value: Hyper) -> Array:
        """Map to the whole line: by the logit, the logarithm or the identity.

        Args:
            value: A number or an array in the interval.
        """
        if math.isfinite(self.high):
            return jax.scipy.special.logit((value - self.low) / (self.high - self.low))
        return jnp.log(value - self.low) if math.isfinite(self.low) else jnp.asarray(value)

    def constrain(self, free: Array) -> Array:
        """The inverse of `unconstrain`.

        Args:
            free: Real numbers.
        """
        if math.isfinite(self.high):
            return self.low + (self.high - self.low) * jax.nn.sigmoid(free)
        return self.low + jnp.exp(free) if math.isfinite(self.low) else free


REAL = Domain("finite")
POSITIVE = Domain("positive and finite", low=0.0)
NON_NEGATIVE = Domain("zero or positive, and finite", low=0.0, includes_low=True)
UNIT = Domain("between 0 and 1", low=0.0, high=1.0, includes_low=True)
SHARE = Domain("above 0 and at most 1", low=0.0, high=1.0)


def _as_leaf(value: object) -> Hyper:
    # A Python float would be static under filter_jit, and jnp.asarray would round it.
    if value is None or isinstance(value, jax.Array | str):
        return value
    if any(map(is_traced, jax.tree.leaves(value))):
        return jnp.asarray(value)
    try:
        return np.array(value, dtype=np.float64)[()]
    except (TypeError, ValueError):
        return repr(value)  # refused by `validate`, which knows the field's name


def hyper(domain: Domain, default: object = dataclasses.MISSING, *, vector: bool = False) -> Any:
    """Declare a field as a hyperparameter: a leaf that can be batched, differentiated and tuned.

    Args:
        domain: The values that it may take.
        default: Its default. If that is None, so may any given value be.
        vector: Whether it may also be a 1-D array.
    """
    metadata = {"domain": domain, "vector": vector}
    return eqx.field(default=default, converter=_as_leaf, metadata=metadata)


def option(
    default: object, *, choices: tuple[object, ...] | None = None, least: int | None = None
) -> Any:
    """Declare a field as a static setting. Each of its values compiles anew.

    Args:
        default: Its default.
        choices: The values that it may take.
        least: If given, it must be an integer of at least this.
    """
    return eqx.field(default=default, static=True, metadata={"choices": choices, "least": least})


def flag(default: bool) -> Any:
    """Declare a field as a static setting that is true or false.

    Args:
        default: Its default.
    """
    return option(default, choices=(True, False))


def tolerance() -> Any:
    """Declare `tol`. Its default, None, leaves the value to the solver and the dtype."""
    return eqx.field(default=None, static=True, converter=_plain, metadata={"tolerance": True})


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _fault(field: dataclasses.Field[object], value: Hyper) -> str | None:
    """What `value` should have been, or None if it is fine."""
    rules = field.metadata
    if value is None and field.default is None:
        return None
    if domain := rules.get("domain"):
        if value is None or isinstance(value, str):
            return "a number"
        if np.ndim(value) > rules["vector"] or np.size(value) == 0:
            return (
                "a number or a 1-D array" if rules["vector"] else "one number (vmap over several)"
            )
        if not is_traced(value) and not np.all(domain.contains(np.asarray(value))):
            return domain.text
    if rules.get("choices") and value not in rules["choices"]:
        return "one of " + ", ".join(map(repr, rules["choices"]))
    if (least := rules.get("least")) is not None and not (
        isinstance(value, Integral) and int(value) >= least
    ):
        return f"an integer of at least {least}"
    if rules.get("tolerance") and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        return NON_NEGATIVE.text
    return None


class Tunable(eqx.Module):
    """A module whose declared fields are checked when it is built."""

    def __check_init__(self) -> None:
        validate(self)


def _children(module: eqx.Module) -> list[tuple[dataclasses.Field[object], Hyper]]:
    return [(field, getattr(module, field.name)) for field in dataclasses.fields(module)]


def validate(module: eqx.Module) -> None:
    """Refuse any concrete setting outside its domain, in nested modules too."""
    for field, value in _children(module):
        if wanted := _fault(field, value):
            shown = repr(value) if isinstance(value, str) else value
            raise ValueError(
                f"{type(module).__name__}: {field.name} must be {wanted}; got {shown}."
            )
        if isinstance(value, eqx.Module):
            validate(value)


def hyperparameters(module: eqx.Module) -> dict[str, tuple[Hyper, Domain]]:
    """Each hyperparameter's value and domain, by dotted name such as `kernel.lengthscale`.

    Args:
        module: A model, a kernel, or another module with declared fields.
    """
    found = {}
    for field, value in _children(module):
        if "domain" in field.metadata and value is not None:
            found[field.name] = (value, field.metadata["domain"])
        elif isinstance(value, eqx.Module):
            found |= {f"{field.name}.{k}": v for k, v in hyperparameters(value).items()}
    return found


def in_domain(module: eqx.Module) -> Bool[Array, ""]:
    """The traced counterpart of `validate`."""
    checks = [jnp.all(domain.contains(value)) for value, domain in hyperparameters(module).values()]
    return jnp.all(jnp.array([True, *checks]))


def replace(module: T, settings: Mapping[str, object]) -> T:
    """A copy of a module with some settings replaced and checked.

    Args:
        module: A model, a kernel, or another module with declared fields.
        settings: The new values, by dotted name such as `kernel.lengthscale`.
    """
    names = [field.name for field in dataclasses.fields(module)]  # type: ignore[arg-type]
    direct = {name: value for name, value in settings.items() if "." not in name}
    nested: dict[str, dict[str, object]] = {}
    for name, value in settings.items():
        head, dot, rest = name.partition(".")
        if head not in names:
            raise ValueError(
                f"{type(module).__name__} has no setting {head!r}; it has {', '.join(names)}."
            )
        if dot:
            nested.setdefault(head, {})[rest] = value
    # Plain names go first: one of them may be the module that a dotted name reaches into.
    module = dataclasses.replace(module, **direct) if direct else module  # type: ignore[type-var]
    children = {}
    for head, inner in nested.items():
        child = getattr(module, head)
        if not isinstance(child, eqx.Module):
            raise ValueError(
                f"Cannot set {head}.{next(iter(inner))}: {head} is {child!r}. "
                f"Give the model an explicit {head} first."
            )
        children[head] = replace(child, inner)
    return dataclasses.replace(module, **children) if children else module  # type: ignore[type-var]


def cast(tree: T, dtype: DTypeLike) -> T:
    """A pytree with every floating-point array in one precision.

    Args:
        tree: The pytree, such as a model.
        dtype: The precision.
    """
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree)
