"""Kernels, their algebra, and the tiled kernel product."""

from jaxreg.kernels.base import Constant, Kernel, OnColumns, Product, Scaled, Sum
from jaxreg.kernels.dot import Linear, Polynomial, Precomputed
from jaxreg.kernels.stationary import (
    RBF,
    Laplacian,
    Matern,
    Periodic,
    RationalQuadratic,
    default_kernel,
)

__all__ = [
    "RBF",
    "Constant",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "OnColumns",
    "Periodic",
    "Polynomial",
    "Precomputed",
    "Product",
    "RationalQuadratic",
    "Scaled",
    "Sum",
    "default_kernel",
]
