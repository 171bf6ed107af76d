"""The entries of the models that are linear in their coefficients."""

import typing

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg.core.capabilities import HasSummary
from jaxreg.core.checks import Data
from jaxreg.losses import Huber, Quantile
from jaxreg.models.basis import BasisFit, BasisRegression, PolynomialBasis, transformed
from jaxreg.models.glm import GLM
from jaxreg.models.glm_fit import GLMFit
from jaxreg.models.lasso import ElasticNet, Lasso, pose
from jaxreg.models.linear import LinearRegression, Ridge
from jaxreg.models.linear_model import LinearModel, LinearModelFit
from jaxreg.models.predictors import LinearFit
from jaxreg.penalties import L1, L2
from jaxreg.registry.displays import Term, Units, ranked_equation
from jaxreg.registry.entries import register
from jaxreg.registry.recipes import Grid, Recipe, Rows, decades
from jaxreg.registry.sweeps import Sweep, Swept, cast_like, in_closed_form
from jaxreg.runtime import program
from jaxreg.runtime.linalg import matmul
from jaxreg.solvers.linear import lasso, leave_one_out


def _show_linear(fitted: LinearFit, units: Units, left: str | None = None) -> str:
    slopes, intercept = units.decode_linear(np.asarray(fitted.coef), float(fitted.intercept))
    terms = [Term(name, slopes[j], {j: 1}) for j, name in enumerate(units.factors)]
    text = ranked_equation(left or units.target, intercept, terms, units)
    if not isinstance(fitted, HasSummary):
        return text
    summary = fitted.summary(units.features)
    # The summary's numbers are in the units that the model saw.
    return "\n\n".join([text, str(summary)] if units.unchanged else [text, *summary.notes])


@program
def _predictions(
    coef: Float[Array, "k d"], intercept: Float[Array, " k"], X: Float[Array, "m d"]
) -> Float[Array, "k m"]:
    return matmul(coef, X.T) + intercept[:, None]


register(
    "linear",
    LinearRegression,
    LinearFit,
    recipe=Recipe(lambda rows: LinearRegression(), style="reference"),
    display=_show_linear,
)


@program
def _sweep_ridge(model: Ridge, alphas: Array, data: Data, X: Array, key: PRNGKeyArray) -> Swept:
    coef, intercept = leave_one_out.ridge_path(data.X, data.y, data.w, alphas, model.fit_intercept)
    return in_closed_form(_predictions(coef, intercept, X))


register(
    "ridge",
    Ridge,
    LinearFit,
    recipe=Recipe(lambda rows: Ridge(), lambda rows: {"alpha": decades(-3, 4)}),
    sweep=Sweep("alpha", _sweep_ridge, direct=True),
    display=_show_linear,
)


def _sweep_elastic_net(
    model: Lasso | ElasticNet, alphas: Array, data: Data, X: Array, key: PRNGKeyArray
) -> Swept:
    l1_ratio = model.l1_ratio if isinstance(model, ElasticNet) else 1.0
    coef, intercept, info = lasso.solve_path(pose(model, data, 1.0, l1_ratio), alphas)
    return _predictions(coef, intercept, X), info


register(
    "lasso",
    Lasso,
    LinearFit,
    recipe=Recipe(lambda rows: Lasso(tol=1e-6), lambda rows: {"alpha": decades(-4, 0, 3)}),
    sweep=Sweep("alpha", _sweep_elastic_net),
    display=_show_linear,
)
register(
    "elastic-net",
    ElasticNet,
    LinearFit,
    recipe=Recipe(
        lambda rows: ElasticNet(tol=1e-6),
        lambda rows: {"alpha": decades(-4, 0, 3), "l1_ratio": [0.2, 0.8]},
    ),
    sweep=Sweep("alpha", _sweep_elastic_net),
    display=_show_linear,
)
register(
    "huber",
    LinearModel,
    LinearModelFit,
    recipe=Recipe(
        lambda rows: LinearModel(Huber(1.35), L2(1e-3), fit_scale=True, tol=1e-6),
        lambda rows: {"penalty.alpha": decades(-4, 1, 1)},
    ),
    display=_show_linear,
)
register(
    "linear-model",
    LinearModel,
    LinearModelFit,
    recipe=Recipe(
        lambda rows: LinearModel(Quantile(0.5), L1(1e-3)),
        lambda rows: {"penalty.alpha": decades(-4, -1)},
        tuning_rows=10_000,
    ),
    display=_show_linear,
)


def _suitable_families(rows: Rows) -> Grid:
    if np.isin(rows.y, (0, 1)).all():
        return {"family": ["bernoulli"]}
    if rows.y.min() < 0:
        return {}
    return {"family": ["normal", "tweedie" if (rows.y % 1).any() else "poisson"]}


def _show_glm(fitted: GLMFit, units: Units) -> str:
    link = type(fitted.link).__name__.lower().removesuffix("link")
    return _show_linear(fitted, units, left=f"{link}(mean {units.target})")


register(
    "glm",
    GLM,
    GLMFit,
    recipe=Recipe(lambda rows: GLM(), _suitable_families, style="reference"),
    display=_show_glm,
)


def _polynomial(rows: Rows) -> BasisRegression:
    d = rows.X.shape[1]
    return BasisRegression(PolynomialBasis(3 if d <= 12 else 2, interactions=d <= 60), Ridge())


def _sweep_ridge_on_basis(
    model: BasisRegression, alphas: Array, data: Data, X: Array, key: PRNGKeyArray
) -> Swept:
    basis, terms = cast_like(model, X)._expanded(data)
    return _sweep_ridge(typing.cast(Ridge, model.model), alphas, terms, transformed(basis, X), key)


def _show_polynomial(fitted: BasisFit, units: Units) -> str:
    # The basis is on an affine map of the features, which can take in the table's own.
    in_table_units = eqx.tree_at(
        lambda fit: (fit.basis.middle, fit.basis.stretch),
        fitted,
        (fitted.basis.middle * units.scales + units.offsets, fitted.basis.stretch / units.scales),
    )
    intercept = units.target_offset
    terms = []
    for powers, coef in in_table_units.monomials().items():
        named = zip(units.factors, powers, strict=True)
        if factors := [name if power == 1 else f"{name}^{power}" for name, power in named if power]:
            used = {j: power for j, power in enumerate(powers) if power}
            terms.append(Term(" * ".join(factors), coef * units.target_scale, used))
        else:
            intercept += coef * units.target_scale
    return ranked_equation(units.target, intercept, terms, units)


register(
    "polynomial",
    BasisRegression,
    BasisFit,
    recipe=Recipe(_polynomial, lambda rows: {"model.alpha": decades(-4, 2, 1)}, tuning_rows=10_000),
    sweep=Sweep(
        "model.alpha", _sweep_ridge_on_basis, applies=lambda model: type(model.model) is Ridge
    ),
    display=_show_polynomial,
)
