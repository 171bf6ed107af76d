"""The kernels of `sklearn.gaussian_process.kernels`, as jaxreg's."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from sklearn.gaussian_process import kernels as theirs

from jaxreg import kernels
from jaxreg.kernels import Kernel
from jaxreg.solvers.kernel.tied_evidence import Tied

_SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)


class _Parts(NamedTuple):
    """A `WhiteKernel` acts only between a row and itself, so it is kept apart. None is 0."""

    signal: Kernel | None
    noise: Kernel | None
    """Only its diagonal counts."""


def _sum(*terms: Kernel | None) -> Kernel | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(kernels.Sum, present) if present else None  # type: ignore[arg-type]


def _product(left: Kernel | None, right: Kernel | None) -> Kernel | None:
    return None if left is None or right is None else kernels.Product(left, right)


def _times(left: _Parts, right: _Parts) -> _Parts:
    noise = _sum(_product(left.signal, right.noise), _product(left.noise, _sum(*right)))
    return _Parts(_product(left.signal, right.signal), noise)


def _constant(value: float) -> Kernel | None:
    return None if value == 0 else kernels.Constant(value)


def _unsupported(kernel: object, reason: str) -> ValueError:
    return ValueError(f"jaxreg does not support the kernel {kernel!r}: {reason}")


def _parts(kernel: theirs.Kernel, n_features: int) -> _Parts:
    kind = type(kernel)  # a subclass may have another formula
    if kind in (theirs.Sum, theirs.Product):
        left, right = _parts(kernel.k1, n_features), _parts(kernel.k2, n_features)
        return _times(left, right) if kind is theirs.Product else _Parts(*map(_sum, left, right))
    if kind is theirs.Exponentiation:
        if kernel.exponent < 1 or kernel.exponent != int(kernel.exponent):
            raise _unsupported(kernel, "the exponent must be a whole number of at least 1.")
        return functools.reduce(_times, [_parts(kernel.kernel, n_features)] * int(kernel.exponent))
    if kind is theirs.WhiteKernel:
        return _Parts(None, _constant(kernel.noise_level))
    return _Parts(_signal(kernel, n_features), None)


def _signal(kernel: theirs.Kernel, n_features: int) -> Kernel | None:
    kind = type(kernel)
    if kind is theirs.ConstantKernel:
        return _constant(kernel.constant_value)
    if kind is theirs.DotProduct:
        return _sum(kernels.Linear(), _constant(kernel.sigma_0**2))
    if kind is theirs.RBF:
        return kernels.RBF(np.squeeze(kernel.length_scale))
    if kind is theirs.Matern:
        if kernel.nu not in _SMOOTHNESSES:
            raise _unsupported(kernel, "nu must be 0.5, 1.5, 2.5 or infinity.")
        return kernels.Matern(float(kernel.nu), np.squeeze(kernel.length_scale))
    if kind is theirs.RationalQuadratic:
        return kernels.RationalQuadratic(kernel.length_scale, kernel.alpha)
    if kind is theirs.ExpSineSquared:
        if n_features > 1:
            reason = "on several features it is not positive definite. Use jaxreg.kernels.Periodic."
            raise _unsupported(kernel, reason)
        return kernels.Periodic(kernel.length_scale, kernel.periodicity)
    raise _unsupported(
        kernel,
        "it takes scikit-learn's RBF, Matern, RationalQuadratic, ExpSineSquared, DotProduct, "
        "ConstantKernel and WhiteKernel, with +, * and **. Write any other as a "
        "jaxreg.kernels.Kernel, and give that to GaussianProcess.",
    )


def translated(kernel: theirs.Kernel, n_features: int) -> tuple[Kernel, Kernel | None]:
    """The kernel without its white noise, and one whose diagonal is that noise, if it has any."""
    signal, noise = _parts(kernel, n_features)
    if signal is None:
        raise _unsupported(kernel, "it is 0 between any two rows. Add a term such as RBF().")
    return signal, noise


def tied(kernel: theirs.Kernel, n_features: int) -> Tied:
    """The kernel as a function of its `theta`, the logarithms of its free hyperparameters."""

    def at(theta: np.ndarray) -> tuple[Kernel, Kernel | None]:
        return translated(kernel.clone_with_theta(theta), n_features)

    def values(pair: tuple[Kernel, Kernel | None]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(pair))])

    size = len(kernel.bounds)
    base = at(np.zeros(size))
    # Each of our hyperparameters is a whole power of one of theirs, so one step in each shows it.
    powers = [np.rint(np.log(values(at(step)) / values(base))) for step in np.eye(size)]
    return Tied(*base, powers=np.reshape(powers, (size, len(values(base)))))
