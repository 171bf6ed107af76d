"""The dispersion, the likelihood and the covariances of a generalised linear model."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.models.families import Family, Gamma, Normal, normal_log_likelihood
from jaxreg.models.links import Link
from jaxreg.models.overdispersion import Verdict, joint_information
from jaxreg.models.sandwich import Assumptions, InverseHessian, Scores, sandwich
from jaxreg.models.summary import FitStatistics, describe_weights
from jaxreg.runtime.linalg import safe_divide
from jaxreg.runtime.tracing import when
from jaxreg.solvers import glm
from jaxreg.solvers.glm.hessian import Hessian, factor, hessian
from jaxreg.solvers.glm.problem import stand_in, terms_at
from jaxreg.solvers.linear.inference import sandwich_variance


def glm_statistics(
    p: glm.Problem, details: glm.Details, assumed: Assumptions, verdict: Verdict | None
) -> FitStatistics:
    """The statistics at an unpenalised solution whose last Hessian was exact.

    There is a `verdict` if the overdispersion was estimated.
    """
    family, link = cast(Family, p.family), cast(Link, p.link)
    null = details.null
    assert details.hessian is not None and null is not None
    total = jnp.sum(p.w)
    terms = terms_at(p, details.eta)
    y, eta = stand_in(p, details.eta, p.w > 0)
    mu = link.mean(eta)
    copies, precision = assumed.split(p.w)
    n_obs = jnp.sum(copies)
    df = n_obs - null.rank - p.fit_intercept
    dispersion = jnp.ones_like(total)
    if not family.fixed_dispersion:
        pearson = jnp.sum(p.w * safe_divide((y - mu) ** 2, family.variance(mu)))
        dispersion = jnp.where(df > 0, pearson / df, jnp.nan)

    def inverse(H: Hessian, curvature: Array) -> InverseHessian:
        root = factor(p, H, null).root
        if (whitening := details.whitening) is not None:
            root = when(whitening.needed, lambda _: whitening.root(p, H.centre, curvature), root)
        return InverseHessian(
            H.centre, root * lax.rsqrt(total), p.fit_intercept / (H.total * total)
        )

    # Ordinary errors trust the family, and so its expected curvature. Robust ones do not.
    ordinary = observed = inverse(details.hessian, p.share * terms.observed)
    scores = Scores(terms.slope[:, None], terms.observed, nuisance=jnp.zeros_like(y))
    joint = None if verdict is None else joint_information(p, eta, assumed, observed, verdict)
    if joint is not None:
        ordinary = observed = joint.inverse
        scores = scores._replace(nuisance=joint.nuisance, coupling=joint.coupling)
    elif not p.canonical:
        _, _, expected = family.terms(link, y, eta)
        ordinary = inverse(hessian(p, p.share * expected, observed.centre), p.share * expected)

    if assumed.cov_type is None and joint is None:
        chosen = None
        squares = p.w * precision * terms.slope**2
        robust = sandwich_variance(p.X, squares[:, None], **observed._asdict())
    else:
        n_parameters = n_obs - df + (joint is not None)
        chosen = sandwich(p.X, p.w, observed, scores, assumed, n_parameters=n_parameters)
        robust = chosen.of_coefficients()
    return FitStatistics(
        n_obs=n_obs,
        df_resid=df,
        deviance=details.deviance,
        dispersion=dispersion,
        log_likelihood=_log_likelihood(p, eta, assumed, dispersion)
        if joint is None
        else joint.log_likelihood,
        **ordinary._asdict(),
        robust_variance=robust[:, 0],
        aliased=null.aliased,
        fit_intercept=p.fit_intercept,
        weight_type=assumed.weight_type,
        **describe_weights(p.w),
        sandwich=chosen if assumed.cov_type else None,
        overdispersion_std_error=None if joint is None else joint.std_error,
    )


def _log_likelihood(p: glm.Problem, eta: Array, assumed: Assumptions, dispersion: Array) -> Array:
    """A variance weight divides its row's dispersion.

    Where that changes the likelihood by a constant alone, as for counts, the weight multiplies the
    row's term instead, as in statsmodels.
    """
    family, link = cast(Family, p.family), cast(Link, p.link)
    y, eta = stand_in(p, eta, p.w > 0)
    if assumed.weight_type != "variance" or (
        family.fixed_dispersion and not isinstance(family, Gamma)
    ):
        return family.log_likelihood_at(link, y, eta, p.w, dispersion)
    copies, precision = assumed.split(p.w)
    if type(family).log_likelihood is Normal.log_likelihood:
        squared_error = jnp.sum(p.w * (y - link.mean(eta)) ** 2)
        of_weights = jnp.sum(jnp.log(precision)) / 2
        return normal_log_likelihood(squared_error, jnp.sum(copies)) + of_weights

    def of_row(y: Array, eta: Array, copies: Array, dispersion: Array) -> Array:
        return family.log_likelihood_at(link, y[None], eta[None], copies[None], dispersion)

    return jnp.sum(jax.vmap(of_row)(y, eta, copies, dispersion / precision))
