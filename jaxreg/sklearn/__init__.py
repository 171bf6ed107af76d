"""Mutable estimators with scikit-learn's conventions: NumPy in, NumPy out."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError("jaxreg.sklearn needs scikit-learn: pip install scikit-learn") from error

from jaxreg.sklearn.kernel_ridge import KernelRidge
from jaxreg.sklearn.linear import ElasticNet, Lasso, LinearRegression, Ridge, RidgeCV
from jaxreg.sklearn.svr import SVR, NuSVR

__all__ = [
    "SVR",
    "ElasticNet",
    "KernelRidge",
    "Lasso",
    "LinearRegression",
    "NuSVR",
    "Ridge",
    "RidgeCV",
]
