"""A Gaussian process's kernel and noise, chosen by maximum marginal likelihood (the evidence).

The objective is the log evidence of `gaussian_process.condition`. Its gradient is equation 5.9 of
Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, as scikit-learn's
`GaussianProcessRegressor` cites it. Their θ is `theta`: all hyperparameters as one vector, each
mapped onto the whole real line.

The evidence has local maxima. So ten starts are scored, and L-BFGS runs from the likeliest. A
derivative of the result comes from the condition that the gradient in θ is 0, but for the
entries that end on a bound, which stay there.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxreg.core.hyper import NON_NEGATIVE, Domain, hyperparameters, replace
from jaxreg.core.info import FitInfo
from jaxreg.core.limits import Interval, Limits
from jaxreg.design.products import weighted_mean, weighted_variance
from jaxreg.kernels import Kernel, OnColumns, Periodic, Scaled
from jaxreg.kernels.distance import per_feature
from jaxreg.runtime import program
from jaxreg.runtime.cholesky import cholesky
from jaxreg.runtime.linalg import eps_of, matmul
from jaxreg.runtime.tracing import select
from jaxreg.solvers import lbfgs
from jaxreg.solvers.derivatives import held
from jaxreg.solvers.driver import step_limit
from jaxreg.solvers.implicit import Implicit
from jaxreg.solvers.kernel import absent_rows, gaussian_process

_WIDTHS = (1.0, 0.3, 0.1, 0.02)
"""The starts' lengthscales, as shares of the spread of X."""
_NOISE_SHARES = (0.3, 0.01)
"""The starts' noises, as shares of the mean square of y."""
N_STARTS = 2 + len(_WIDTHS) * len(_NOISE_SHARES)
"""Each pair of those, the given values, and the given kernel scaled to y."""
_REACH = 16.0
"""How far a log hyperparameter may move from its start before it is held back."""
_LEAST_NOISE = 200
"""The search sees a noise of at least this many roundings of the prior variance."""
_AMPLITUDES = ("variance", "value")
"""The hyperparameters that scale a kernel, or a term of one."""


class _Inputs(eqx.Module):
    kernel: Scaled
    noise: Float[Array, "*n"]
    X: Float[Array, "n d"]
    y: Float[Array, "n *targets"]
    w: Float[Array, " n"]
    limits: Limits = eqx.field(static=True)
    """By the full names of `_named`."""


def _named(kernel: Kernel, noise: Array) -> dict[str, tuple[Array, Domain]]:
    """The hyperparameters, as a model names them."""
    own = {f"kernel.{name}": found for name, found in hyperparameters(kernel).items()}
    return own | {"noise": (noise, NON_NEGATIVE)}


def _with_variance(kernel: Kernel, noise: Array, limits: Limits) -> tuple[Scaled, Limits]:
    """The kernel as a `Scaled` one, and the limits by their full names in that."""
    known = _named(kernel, noise)
    if noise.ndim:
        limits = dataclasses.replace(limits, fixed=(*limits.fixed, "noise"))
    if isinstance(kernel, Scaled):
        return kernel, limits.in_full(known)
    scaled = Scaled(kernel, jnp.ones((), noise.dtype))
    inner = {name: name.replace("kernel.", "kernel.kernel.", 1) for name in known}
    limits = limits.in_full([*known, "kernel.variance"]).renamed(inner)
    # A free factor in front would undo a limit on the amplitude of a term.
    if any(name.endswith(_AMPLITUDES) for name in limits.names() & set(inner.values())):
        limits = Limits(
            fixed=(*limits.fixed, "kernel.variance"),
            bounds=tuple(bound for bound in limits.bounds if bound[0] != "kernel.variance"),
        )
    return scaled, limits


def _lengthscales(kernel: Kernel, X: Array) -> dict[str, tuple[Array, Array]]:
    """By dotted name, each lengthscale that is in the units of X, and the columns that it sees."""
    found = {}
    for name, (value, _) in hyperparameters(kernel).items():
        *path, last = name.split(".")
        owner, seen = kernel, X
        for part in path:
            seen = owner.chosen(seen) if isinstance(owner, OnColumns) else seen
            owner = getattr(owner, part)
        if last == "lengthscale" and not isinstance(owner, Periodic):
            found[name] = value, seen
    return found


def _free(kernel: Kernel, noise: Array) -> tuple[Array, Callable[[Array], list[Array]]]:
    """θ, which ends with the log noise, and the function that splits it into its parts."""
    return ravel_pytree([domain.unconstrain(v) for v, domain in _named(kernel, noise).values()])


def _intervals(p: _Inputs) -> dict[str, Interval]:
    """The bounds of each hyperparameter. θ has one entry for the noise, even if the rows differ."""
    return p.limits.intervals(_named(p.kernel, jnp.ones((), p.X.dtype)), p.X.dtype)


def _box(p: _Inputs) -> Interval:
    """The bounds of θ."""
    domains = [domain for _, domain in _named(p.kernel, p.noise).values()]
    free = map(Interval.unconstrained, _intervals(p).values(), domains)
    return Interval(*(ravel_pytree(ends)[0] for ends in zip(*free, strict=True)))


def _prior_variance(kernel: Kernel, p: _Inputs) -> Array:
    variance = weighted_mean(kernel.diag(p.X), p.w)
    return jnp.where(variance > 0, variance, 1)


@program
def _settings(theta: Array, p: _Inputs) -> tuple[Kernel, Array]:
    """The inverse of `_free`. A value on the edge of its domain, such as coef0 = 0, stays there."""
    given, unravel = _free(held(p.kernel), jnp.ones((), theta.dtype))
    *values, log_noise = unravel(jnp.where(jnp.isfinite(given), theta, given))
    intervals = _intervals(p)
    tuned = {
        name: intervals[f"kernel.{name}"].rounded_in(domain.constrain(free))
        for (name, (_, domain)), free in zip(hyperparameters(p.kernel).items(), values, strict=True)
        if f"kernel.{name}" not in p.limits.fixed
    }
    kernel = replace(p.kernel, tuned)
    if "noise" in p.limits.fixed:
        return kernel, p.noise
    # Below this floor, noise-free data would drive the matrix singular.
    floor = max(1e-8, _LEAST_NOISE * eps_of(theta)) * _prior_variance(kernel, p)
    # What the lower bound leaves of it is added, and fades out towards the upper bound.
    bounds, noise = intervals["noise"], jnp.exp(log_noise)
    lift = (bounds.clip(floor) - bounds.low) * (1 - noise / bounds.high)
    return kernel, bounds.rounded_in(noise + lift)


def _loss(
    theta: Array, inputs: tuple[_Inputs, Array], entering: bool = False
) -> tuple[Array, Array]:
    """Minus the log evidence of a row, and its rounding error.

    With `entering`, it has a term that is 0 but gives the derivative in a weight of 0.
    """
    p, start = inputs
    kernel, noise = _settings(theta, p)
    if "noise" in p.limits.fixed and noise.ndim == 0:
        noise = jnp.maximum(noise, _LEAST_NOISE * eps_of(theta) * _prior_variance(kernel, p))
    A = gaussian_process.covariance(kernel, p.X, p.w, noise)
    L = cholesky(lax.stop_gradient(A))
    moving, coef, evidence = gaussian_process.condition(A, L, y=p.y, w=p.w, noise=noise)
    if entering:
        rows = absent_rows.Rows(kernel=kernel, X=p.X, w=p.w, noise=noise, L=moving)
        evidence += absent_rows.on_evidence(jnp.where(p.w > 0, 0, p.w), rows, p.y, coef)
    loss = -evidence / (jnp.sum(p.w) * p.y[0].size)
    # A constant target would send the variances to 0 for ever. An idle feature's lengthscale gets
    # here on a nearly flat loss, where a jump in curvature would defeat the line search.
    wall = jnp.sum(jnp.maximum(jnp.abs(theta - start) - _REACH, 0) ** 4) / 100
    return loss + wall, rounding_of(loss, A, L, p.w)


def rounding_of(loss: Array, A: Array, L: Array, w: Array) -> Array:
    """The rounding error in minus the log evidence of a row, when L is the factor of A."""
    # The logarithm of a pivot errs by the rounding of its diagonal entry, over the pivot.
    sensitivity = jnp.sqrt(jnp.sum((jnp.diagonal(A) / jnp.diagonal(L) ** 2) ** 2)) / jnp.sum(w)
    return 4 * eps_of(loss) * (jnp.abs(loss) + 1 + sensitivity)


class _Starts(NamedTuple):
    inputs: _Inputs
    points: list[Array]
    box: Interval


@program
def _starts(
    kernel: Kernel,
    noise: Array,
    *,
    X: Array,
    y: Array,
    w: Array,
    limits: Limits,
    each_feature: bool,
    count: int,
) -> _Starts:
    """The problem, and the `count` likeliest of the given values and of some from the data."""
    if each_feature:
        found = _lengthscales(kernel, X)
        kernel = replace(kernel, {name: per_feature(*found[name], name) for name in found})
    kernel, limits = _with_variance(kernel, noise, limits)
    problem = _Inputs(kernel=kernel, noise=noise, X=X, y=y, w=w, limits=limits)
    intervals = _intervals(problem)
    tuned = {
        name: intervals[f"kernel.{name}"].clip(value)
        for name, (value, _) in hyperparameters(kernel).items()
        if f"kernel.{name}" not in limits.fixed
    }
    problem = dataclasses.replace(problem, kernel=replace(kernel, tuned))
    p, tuned = held((problem, tuned))
    kernel = p.kernel
    power = jnp.mean(weighted_mean(p.y * p.y, p.w))
    power = jnp.where(power > 0, power, 1)
    amplitudes = (
        ["variance"] if "variance" in tuned else [n for n in tuned if n.endswith(_AMPLITUDES)]
    )

    def start(kernel: Scaled, share: Array | float) -> Array:
        prior = _prior_variance(kernel, p)
        scaled = {name: tuned[name] * power / prior for name in amplitudes}
        return _free(replace(kernel, scaled), share * power)[0]

    def from_data(width: Array, share: Array) -> Array:
        lengths = {}
        for name, (value, seen) in _lengthscales(kernel, p.X).items():
            spread = weighted_variance(seen, p.w)
            total = spread * len(spread) if value.size > 1 else jnp.sum(spread)
            lengths[name] = jnp.where(total > 0, width * jnp.sqrt(total), value)
        return start(replace(kernel, lengths), share)

    given = _free(kernel, jnp.maximum(jnp.mean(p.noise), 1e-6 * power))[0]
    grid = jnp.array(list(itertools.product(_WIDTHS, _NOISE_SHARES)), X.dtype)
    starts = jnp.concatenate([jnp.stack([given, start(kernel, 0.1)]), jax.vmap(from_data)(*grid.T)])
    box = _box(p)
    starts = jax.vmap(box.clip)(jnp.where(jnp.isfinite(starts), starts, 0))
    losses = lax.map(lambda theta: _loss(theta, (p, theta))[0], starts)
    return _Starts(problem, list(starts[jnp.argsort(losses)[:count]]), box)


class _Search(eqx.Module):
    inputs: _Inputs
    starts: list[Array]
    box: Interval
    tol: Float[Array, ""]
    max_iter: Int[Array, ""]


class _Run(NamedTuple):
    """One descent."""

    end: lbfgs.State
    start: Array


@program
def _better(one: _Run, other: _Run) -> _Run:
    return select(~other.end.info.failed & (other.end.value < one.end.value), other, one)


def _descend(s: _Search) -> tuple[Array, _Run]:
    def run(start: Array) -> _Run:
        problem = lbfgs.Problem(_loss, (s.inputs, start), s.tol, s.max_iter, s.box)
        return _Run(lbfgs.minimise(problem, start), start)

    best = functools.reduce(_better, map(run, s.starts))
    return best.end.x, best


def _slope(theta: Array, run: _Run, s: _Search, entering: bool = True) -> Array:
    """The loss's gradient, or for an entry that a bound holds, its distance from that bound."""
    active, end = run.end.active, run.end.x
    inputs = s.inputs, run.start
    gradient, _ = jax.grad(_loss, has_aux=True)(jnp.where(active, end, theta), inputs, entering)
    return jnp.where(active, theta - end, gradient)


def _inverse(rhs: Array, run: _Run, s: _Search) -> Array:
    def column(direction: Array) -> Array:
        return jax.jvp(lambda theta: _slope(theta, run, s, False), (run.end.x,), (direction,))[1]

    # A column at a time, as each takes n² memory. Idle hyperparameters make the Hessian singular.
    hessian = lax.map(column, jnp.eye(len(rhs), dtype=rhs.dtype))
    return matmul(jnp.linalg.pinv(hessian, hermitian=True), rhs)


def tune(
    kernel: Kernel,
    noise: Array,
    *,
    X: Array,
    y: Array,
    w: Array,
    limits: Limits,
    each_feature: bool,
    n_starts: int,
    tol: Array,
    max_iter: int,
) -> tuple[Kernel, Array, FitInfo]:
    """The kernel, as a `Scaled` one, and the noise of greatest evidence.

    A noise for each row is taken as known.
    """
    p, starts, box = _starts(
        kernel, noise, X=X, y=y, w=w, limits=limits, each_feature=each_feature, count=n_starts
    )
    search = _Search(p, starts, box, tol, step_limit(max_iter))
    theta, best = Implicit(_descend, _slope, _inverse)(search)
    return *_settings(theta, p), best.end.info
