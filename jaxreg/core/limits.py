"""Limits on a search over hyperparameters: some are fixed, and some stay within bounds."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool

from jaxreg.core.hyper import Domain, Hyper

End: TypeAlias = float | tuple[float, ...]
Bounds: TypeAlias = tuple[tuple[str, tuple[End, End]], ...]
"""Names with their lower and upper ends, in a form that can be hashed and saved."""
GivenBounds: TypeAlias = Mapping[str, tuple[Hyper, Hyper]] | Bounds | None
GivenNames: TypeAlias = str | Iterable[str] | None


def as_names(names: GivenNames) -> tuple[str, ...]:
    """One name, several or None, as a tuple."""
    if names is None:
        return ()
    found = tuple(names) if np.iterable(names) and not isinstance(names, str) else (names,)
    if isinstance(names, Mapping) or not all(isinstance(name, str) for name in found):
        raise ValueError(f'Name the hyperparameters, as in "noise" or ["noise"]; got {names!r}.')
    return tuple(map(str, found))


def as_bounds(bounds: GivenBounds) -> Bounds:
    """A mapping from names to `(low, high)`, checked. An end of None is infinite."""
    try:
        pairs = {
            name: (_as_end(low, -math.inf), _as_end(high, math.inf))
            for name, (low, high) in dict(() if bounds is None else bounds).items()
        }
        disordered = [name for name, ends in pairs.items() if not np.all(np.less_equal(*ends))]
    except (TypeError, ValueError):
        raise ValueError(
            'bounds must map names to concrete (low, high), as in {"noise": (0.01, None)}; '
            f"got {bounds!r}."
        ) from None
    if disordered:
        name = disordered[0]
        raise ValueError(f"The bounds of {name} must have low <= high; got {pairs[name]}.")
    return tuple(zip(as_names(list(pairs)), pairs.values(), strict=True))


def _as_end(end: Hyper, default: float) -> End:
    values = np.asarray(default if end is None else end, float)
    return tuple(map(float, values.tolist())) if values.ndim else float(values)


def matching(name: str, known: Collection[str], owner: str = "The model") -> list[str]:
    """The dotted name that is `name`, or else all those that end with it."""
    found = [name] if name in known else [full for full in known if full.endswith(f".{name}")]
    if not found:
        has = ", ".join(known) or "none"
        raise ValueError(f"{owner} has no hyperparameter {name!r}; it has {has}.")
    return found


class Interval(NamedTuple):
    """The bounds of each entry of an array. They may be infinite, and they may be equal."""

    low: Array | np.ndarray
    high: Array | np.ndarray

    def clip(self, x: ArrayLike) -> Array:
        """The nearest point within. On a bound its slope is 1, where `jnp.clip` has a half."""
        return jnp.where(x < self.low, self.low, jnp.where(x > self.high, self.high, x))

    def rounded_in(self, x: Array) -> Array:
        """`clip` for an x that only rounding has put outside, so that it keeps its slope."""
        inside = self.clip(x)
        return jnp.where(inside == x, x, inside + (x - lax.stop_gradient(x)))

    def blocks(self, x: Array, direction: Array) -> Bool[Array, "..."]:
        """Which entries of x are on a bound, and would cross it in this direction."""
        return ((x <= self.low) & (direction < 0)) | ((x >= self.high) & (direction > 0))

    def unconstrained(self, domain: Domain) -> "Interval":
        """The image of the interval on the whole line."""
        return Interval(domain.unconstrain(self.low), domain.unconstrain(self.high))


@dataclasses.dataclass(frozen=True)
class Limits:
    """The names of the fixed hyperparameters, and the bounds of others."""

    fixed: tuple[str, ...] = ()
    bounds: Bounds = ()

    def names(self) -> set[str]:
        return {*self.fixed, *dict(self.bounds)}

    def in_full(self, known: Collection[str], owner: str = "The model") -> "Limits":
        """The limits by dotted names. Of two bounds that match a name, the later counts."""
        fixed = tuple(full for name in self.fixed for full in matching(name, known, owner))
        bounds: dict[str, tuple[End, End]] = {}
        for name, ends in self.bounds:
            tuned = [full for full in matching(name, known, owner) if full not in fixed]
            if not tuned:
                raise ValueError(f"{name} has bounds, but it is not tuned.")
            bounds |= dict.fromkeys(tuned, ends)
        return Limits(fixed, tuple(bounds.items()))

    def renamed(self, names: Mapping[str, str]) -> "Limits":
        fixed = tuple(names.get(name, name) for name in self.fixed)
        return Limits(fixed, tuple((names.get(name, name), ends) for name, ends in self.bounds))

    def intervals(
        self, known: Mapping[str, tuple[Hyper, Domain]], dtype: DTypeLike
    ) -> dict[str, Interval]:
        """For each hyperparameter, the part of its domain within its bounds, in its own shape."""
        bounds = dict(self.bounds)
        found = {}
        for name, (value, domain) in known.items():
            low, high = ends = bounds.get(name, (-math.inf, math.inf))
            shape = np.shape(value)
            if not {np.shape(low), np.shape(high)} <= {(), shape}:
                raise ValueError(f"The bounds of {name}, {ends}, do not fit its shape, {shape}.")
            if np.any(np.less_equal(high, domain.low) | np.greater_equal(low, domain.high)):
                raise ValueError(
                    f"The bounds of {name}, {ends}, leave no room: it must be {domain.text}."
                )
            within = (np.clip(end, domain.low, domain.high) for end in ends)
            found[name] = Interval(*(np.full(shape, end, dtype) for end in within))
        return found
