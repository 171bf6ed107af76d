import jaxreg
from jaxreg import losses, penalties, sklearn
from tests.cases import Case

CASES = [
    Case("linear", jaxreg.LinearRegression(), sklearn.LinearRegression()),
    Case("ridge", jaxreg.Ridge(2.0), sklearn.Ridge()),
    Case("ridge-cv", jaxreg.RidgeCV([0.1, 100.0]), sklearn.RidgeCV()),
    Case("lasso", jaxreg.Lasso(0.05, tol=1e-13), sklearn.Lasso(tol=1e-10), jaxreg.Lasso(0.05)),
    Case(
        "elastic-net",
        jaxreg.ElasticNet(0.05, 0.7, tol=1e-20),
        sklearn.ElasticNet(tol=1e-10),
        jaxreg.ElasticNet(0.05, 0.7),
    ),
    Case(
        "linear-model",
        jaxreg.LinearModel(losses.Huber(0.3), penalties.SparseGroupLasso(2, 0.05), tol=1e-13),
        sklearn.LinearModel(losses.Huber(), penalties.L2(0.01)),
        jaxreg.LinearModel(losses.Huber(0.3), penalties.SparseGroupLasso(2, 0.05)),
    ),
    Case(
        "quantile",
        jaxreg.LinearModel(losses.Quantile(0.3), penalties.ElasticNet(0.1)),
        sklearn.QuantileRegressor(alpha=0.01),
    ),
]
