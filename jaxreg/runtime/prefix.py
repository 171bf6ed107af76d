"""Running counts and sums, and gathers whose indices need no check."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime import sequential
from jaxreg.runtime.device import profile

_TERMS_A_PASS = 16


def take(array: Array, index: Array | tuple[Array, ...]) -> Array:
    """`array[index]` for an index that is known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(array: Array, index: Array, values: Array) -> Array:
    """`array` with `values` added at an index that is known to be in range."""
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def set_in_place(array: Array, index: Array, values: Array) -> Array:
    """`array` with `values` at those indices that are in range, where they are read from `array`.

    XLA would otherwise read them while it writes, and copy the whole array to make that safe.
    """
    index, values = lax.optimization_barrier((index, values))
    return array.at[index].set(values, mode="drop")


def counts_before(mask: Bool[Array, " n"]) -> Int[Array, " n+1"]:
    """How many entries of `mask` hold before each position, and at the end how many in all.

    The mask is packed into words, so that only one entry in 32 goes through XLA's slow `cumsum`.
    """
    n = len(mask)
    bit = jnp.arange(sequential.BITS, dtype=jnp.uint32)[None]
    words = sequential.as_words(mask)
    in_word = lax.population_count(words)
    before_word = jnp.cumsum(in_word) - in_word
    lower_bits = words[:, None] & ((jnp.uint32(1) << bit) - 1)
    counts = before_word[:, None] + lax.population_count(lower_bits)
    return counts.ravel()[: n + 1].astype(jnp.int32)


def running_sums(
    values: Float[Array, "n k"], place: Int[Array, " n"], length: Int[Array, ""], longest: int
) -> Float[Array, "n k"]:
    """Cumulative sums within runs of at most `longest` rows, given each row's place in its run.

    From `length` on, `values` must be 0.
    """
    if profile().tree.sums_in_sequence:
        return jnp.asarray(sequential.running_sums(values, place == 0, length))

    # Hillis and Steele's scan, with many terms a pass: each pass is one launch.
    reach = 1
    while reach < longest:
        sums = values
        for back in range(reach, min(reach * _TERMS_A_PASS, longest, len(values)), reach):
            earlier = jnp.pad(values[:-back], ((back, 0), (0, 0)))
            sums += jnp.where(place[:, None] >= back, earlier, 0)
        values = lax.optimization_barrier(sums)
        reach *= _TERMS_A_PASS
    return values
