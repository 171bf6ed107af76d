"""What a kernel is, and how kernels combine."""

import abc
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.core.base import JittableMethods
from jaxreg.core.checks import SHARDED_STORES, Input, Stores, as_float, as_rows
from jaxreg.core.columns import matched, names_of
from jaxreg.core.hyper import POSITIVE, Hyper, Tunable, cast, hyper
from jaxreg.design import Matrix, as_design, map_rows
from jaxreg.design.placement import where_the_data_lie
from jaxreg.kernels.product import tiled_product
from jaxreg.runtime import memory, program


class Kernel(Tunable, JittableMethods):
    """A positive semi-definite function of two points. Subclass it and write `__call__`."""

    __array_ufunc__ = None  # so that a NumPy number times a kernel reaches __rmul__

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        """The value k(x, z).

        Args:
            x: A point.
            z: Another point.
        """

    def tile(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        """The matrix of values, with no checks or casts. Override it with a faster form.

        Args:
            X: The points of its rows.
            Z: The points of its columns.
        """
        return jax.vmap(lambda x: jax.vmap(lambda z: self(x, z))(Z))(X)

    def gram(self, X: Input, Z: Input = None) -> Float[Array, "n m"]:
        """The matrix k(X[i], Z[j]).

        Args:
            X: The points of its rows.
            Z: The points of its columns. The default is `X`.
        """
        X, Z = _pair(X, X if Z is None else Z)
        memory.require(
            len(X) * len(Z) * X.dtype.itemsize,
            f"A {len(X):,} x {len(Z):,} Gram matrix",
            "`kernel.matvec` multiplies by it without storing it.",
        )
        return _compiled(type(self).tile, self, X, Z)

    def diag(self, X: Input) -> Float[Array, " n"]:
        """The values k(X[i], X[i]).

        Args:
            X: The points.
        """
        return _compiled(_diagonal, self, as_rows(X))

    @where_the_data_lie
    def matvec(self, X: Input, Z: Input, v: Input) -> Float[Array, "n *k"]:
        """`gram(X, Z) @ v`, a tile at a time: neither it nor its gradient stores the matrix.

        Args:
            X: The points of the matrix's rows. They may be sharded over devices.
            Z: The points of its columns.
            v: A vector, or a matrix, with a row for each row of `Z`.
        """
        X, Z = _pair(X, Z, SHARDED_STORES)
        v = as_float(v, "v", X.dtype)
        if v.shape[:1] != Z.shape[:1] or v.ndim > 2:
            raise ValueError(f"v must have a row for each of Z's {len(Z)}; got shape {v.shape}.")
        return _compiled(_product, self, X, *as_design(X).alongside((Z, v)))

    def on(self, columns: int | Sequence[int] | np.ndarray) -> "OnColumns":
        """This kernel on some columns of X, blind to the others.

        Args:
            columns: A position, several of them, or a mask with an entry for each column.
        """
        return OnColumns(self, _as_positions(columns))

    def __add__(self, other: "Kernel | Hyper") -> "Kernel":
        return Sum(self, other if isinstance(other, Kernel) else Constant(other))

    def __radd__(self, other: "Kernel | Hyper") -> "Kernel":
        return self if isinstance(other, int) and other == 0 else self + other  # `sum` starts at 0

    def __mul__(self, other: "Kernel | Hyper") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    def __rmul__(self, other: "Kernel | Hyper") -> "Kernel":
        return self * other


def _product(kernel: Kernel, X: Matrix, Z: Array, v: Array) -> Array:
    return map_rows(lambda X: tiled_product(kernel, X, Z, v), X)


def _pair(X: Input, Z: Input, stores: Stores = ()) -> tuple[Array, Array]:
    X, Z = as_rows(X, stores=stores), as_rows(matched(Z, names_of(X), "Z"))
    if X.shape[1] != Z.shape[1]:
        raise ValueError(f"X has {X.shape[1]} features and Z has {Z.shape[1]}.")
    dtype = jnp.promote_types(X.dtype, Z.dtype)
    return X if X.dtype == dtype else cast(X, dtype), as_float(Z, "Z", dtype)


@program
def _compiled(function: Callable[..., Array], kernel: Kernel, X: Array, *args: Array) -> Array:
    return function(cast(kernel, X.dtype), X, *args)


def _diagonal(kernel: Kernel, X: Array) -> Array:
    return jax.vmap(lambda x: kernel(x, x))(X)


class TiledKernel(Kernel):
    """A kernel written as a `tile`, from which its value at two points follows."""

    @abc.abstractmethod
    def tile(self, X: Array, Z: Array) -> Array: ...

    def __call__(self, x: Input, z: Input) -> Array:
        x, z = (jnp.atleast_1d(as_float(p, "A point"))[None] for p in (x, z))
        x, z = _pair(x, z)
        return cast(self, x.dtype).tile(x, z)[0, 0]


class Constant(TiledKernel):
    """k(x, z) = value. Adding a number to a kernel makes one.

    Args:
        value: The kernel's value at every pair of points.
    """

    value: Hyper = hyper(POSITIVE, 1.0)

    def tile(self, X: Array, Z: Array) -> Array:
        return jnp.full((len(X), len(Z)), self.value, X.dtype)


class Scaled(TiledKernel):
    """variance * k(x, z). Multiplying a kernel by a number makes one.

    Args:
        kernel: The kernel k.
        variance: The factor.
    """

    kernel: Kernel
    variance: Hyper = hyper(POSITIVE, 1.0)

    def tile(self, X: Array, Z: Array) -> Array:
        return self.variance * self.kernel.tile(X, Z)


class Sum(TiledKernel):
    """left(x, z) + right(x, z). Adding two kernels makes one.

    Args:
        left: The first term.
        right: The second term.
    """

    left: Kernel
    right: Kernel

    def tile(self, X: Array, Z: Array) -> Array:
        return self.left.tile(X, Z) + self.right.tile(X, Z)


class Product(TiledKernel):
    """left(x, z) * right(x, z). Multiplying two kernels makes one.

    Args:
        left: The first factor.
        right: The second factor.
    """

    left: Kernel
    right: Kernel

    def tile(self, X: Array, Z: Array) -> Array:
        return self.left.tile(X, Z) * self.right.tile(X, Z)


def _as_positions(columns: int | Sequence[int] | np.ndarray) -> tuple[int, ...]:
    given = np.atleast_1d(columns)
    if given.dtype == bool and given.ndim == 1:
        given = np.flatnonzero(given)
    if given.size == 0 or given.ndim != 1 or given.dtype.kind not in "iu":
        raise ValueError(
            f"columns must be one or more positions, such as [0, 2] or range(3); got {columns!r}. "
            "For names, use frame.columns.isin(names)."
        )
    return tuple(given.tolist())


class OnColumns(TiledKernel):
    """k(x[columns], z[columns]). `kernel.on(columns)` makes one.

    Args:
        kernel: The kernel k. A lengthscale for each feature has a value for each of `columns`.
        columns: Their positions, from 0. A negative one counts from the end.

    Examples:
        >>> from jaxreg.kernels import RBF, Linear
        >>> kernel = RBF().on([0, 1]) + Linear().on(2)
        >>> float(kernel([0.0, 0.0, 2.0], [0.0, 0.0, 3.0]))
        7.0
    """

    kernel: Kernel
    columns: tuple[int, ...] = eqx.field(static=True, converter=_as_positions)

    def chosen(self, X: Float[Array, "n d"]) -> Float[Array, "n columns"]:
        """The columns that the kernel sees.

        Args:
            X: The points, with all their columns.
        """
        d = X.shape[1]
        if outside := [column for column in self.columns if not -d <= column < d]:
            raise ValueError(f"A kernel acts on column {outside[0]}, but X has {d} features.")
        return X[:, np.array(self.columns, np.int32) % d]

    def tile(self, X: Array, Z: Array) -> Array:
        return self.kernel.tile(self.chosen(X), self.chosen(Z))
