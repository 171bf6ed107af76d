import jaxreg
from jaxreg import sklearn
from jaxreg.kernels import RBF
from jaxreg.losses import Quantile
from tests.cases import Case

CASES = [
    Case(
        "kernel-ridge",
        jaxreg.KernelRidge(RBF(2.0), 0.1, fit_intercept=True),
        sklearn.KernelRidge(),
    ),
    Case(
        "nystrom",
        jaxreg.NystromRidge(RBF(2.0), 0.1, 20, fit_intercept=True, tol=1e-11),
        sklearn.NystromRidge(),
        jaxreg.NystromRidge(RBF(2.0), 0.1, 20, fit_intercept=True),
    ),
    Case(
        "svr",
        jaxreg.SVR(RBF(2.0), tol=1e-11),
        sklearn.SVR(tol=1e-10),
        jaxreg.SVR(RBF(2.0), tol=1e-4),
    ),
    Case(
        "nu-svr",
        jaxreg.NuSVR(RBF(2.0), tol=1e-11),
        sklearn.NuSVR(tol=1e-10),
        jaxreg.NuSVR(RBF(2.0), tol=1e-4),
    ),
    Case(
        "kernel-model",
        jaxreg.KernelModel(RBF(2.0), Quantile(0.7), 0.3, tol=1e-11),
        sklearn.KernelModel(tol=1e-10),
        jaxreg.KernelModel(RBF(2.0), Quantile(0.7), 0.3, tol=1e-4),
    ),
]
