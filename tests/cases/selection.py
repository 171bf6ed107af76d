import jaxreg
from jaxreg import sklearn
from jaxreg.kernels import RBF
from tests.cases import Case

CASES = [
    Case(
        "lasso-cv",
        jaxreg.LassoCV([0.05, 5.0], l1_ratio=0.9, tol=1e-16),
        sklearn.LassoCV(alphas=5, cv=2, tol=1e-10),
        jaxreg.LassoCV([0.05, 5.0], l1_ratio=0.9),
    ),
    Case(
        "kernel-ridge-cv",
        jaxreg.KernelRidgeCV(RBF(2.0), [0.1, 100.0], cv=5, fit_intercept=True),
        sklearn.KernelRidgeCV(),
    ),
]
