"""Losses of the residual r = y - prediction. Their parameters are hyperparameters."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.core.hyper import NON_NEGATIVE, POSITIVE, Domain, Hyper, Tunable, hyper

LEVEL = Domain("above 0 and below 1", low=0.0, high=1.0, includes_high=False)


class Loss(Tunable):
    """A convex loss with a continuous slope. Subclass it and write `__call__`."""

    @abc.abstractmethod
    def __call__(self, residual: Float[Array, "*n"]) -> Float[Array, "*n"]:
        """The loss of each residual.

        Args:
            residual: The targets minus the predictions.
        """


class Pieces(NamedTuple):
    """A loss that is 0 within `epsilon` of a residual of 0, and rises in a line on each side.

    Attributes:
        below: The steepness of the line where the target is below the prediction.
        above: The same where it is above.
        epsilon: Half the width of the flat part.
    """

    below: Hyper
    above: Hyper
    epsilon: Hyper


class PiecewiseLinear(Loss):
    """A loss with kinks, which is minimised exactly. Subclass it and write `pieces`."""

    @abc.abstractmethod
    def pieces(self) -> Pieces:
        """The loss's two slopes and its flat part."""

    def __call__(self, residual: Array) -> Array:
        below, above, epsilon = self.pieces()
        excess = jnp.maximum(jnp.abs(residual) - epsilon, 0)
        return jnp.where(residual > 0, above, below) * excess


class Squared(Loss):
    """r² / 2, whose minimum is the mean."""

    def __call__(self, residual: Array) -> Array:
        return residual**2 / 2


class Huber(Loss):
    """r² / 2 up to |r| = delta, and delta (|r| - delta / 2) beyond.

    Args:
        delta: The residual beyond which a row pulls no harder, in the units of the target.
    """

    delta: Hyper = hyper(POSITIVE, 1.0)

    def __call__(self, residual: Array) -> Array:
        size = jnp.abs(residual)
        linear = self.delta * (size - self.delta / 2)
        return jnp.where(size <= self.delta, residual**2 / 2, linear)


class Expectile(Loss):
    """level r² where r > 0, and (1 - level) r² elsewhere. At a level of 0.5 it is `Squared`.

    Args:
        level: The weight of the targets above the prediction.
    """

    level: Hyper = hyper(LEVEL, 0.5)

    def __call__(self, residual: Array) -> Array:
        return jnp.where(residual > 0, self.level, 1 - self.level) * residual**2


class Quantile(PiecewiseLinear):
    """The pinball loss: level r where r > 0, and (level - 1) r elsewhere.

    Args:
        level: The share of the targets that lie below the prediction.
    """

    level: Hyper = hyper(LEVEL, 0.5)

    def pieces(self) -> Pieces:
        return Pieces(below=1 - self.level, above=self.level, epsilon=jnp.zeros_like(self.level))


class EpsilonInsensitive(PiecewiseLinear):
    """max(|r| - epsilon, 0), the loss of support vector regression.

    Args:
        epsilon: The largest residual that costs nothing, in the units of the target.
    """

    epsilon: Hyper = hyper(NON_NEGATIVE, 0.1)

    def pieces(self) -> Pieces:
        one = jnp.ones_like(self.epsilon)
        return Pieces(below=one, above=one, epsilon=self.epsilon)
