from jaxreg.kernels import RBF
from jaxreg.models.gaussian_process import GaussianProcess
from jaxreg.models.rvr import RVR, SparseBayes
from jaxreg.sklearn import gaussian_process, rvr
from tests.cases import Case

CASES = [
    Case(
        "gp",
        GaussianProcess(RBF(2.0), 0.1, fit_intercept=True),
        gaussian_process.GaussianProcess(),
    ),
    Case("rvr", RVR(RBF(2.0), tol=1e-18), rvr.RVR(tol=1e-16), RVR(RBF(2.0), tol=1e-7)),
    Case("sparse-bayes", SparseBayes(tol=1e-18), rvr.SparseBayes(tol=1e-16), SparseBayes(tol=1e-7)),
]
