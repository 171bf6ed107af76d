"""The starting point, and what is settled before the first step.

As in iteratively reweighted least squares, each row's eta starts near its own target, where no
coefficients could put it. The difference from the eta of the starting coefficients is the `shift`.
A step of length t removes that share of it, and what is left is the `lag`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design import weighted_mean, weighted_variance
from jaxreg.runtime import program
from jaxreg.runtime.linalg import matmul
from jaxreg.runtime.rehearsal import usually
from jaxreg.runtime.tracing import is_traced
from jaxreg.solvers.glm import reuse
from jaxreg.solvers.glm.hessian import Hessian, NullSpace
from jaxreg.solvers.glm.problem import Point, Problem, Terms, linear_part, terms_at
from jaxreg.solvers.glm.whitening import Whitening, judge_rank


class Context(NamedTuple):
    """What stays fixed during a fit."""

    shift: Float[Array, " n"]
    escape: Int[Array, " n"]
    """±1 for a row whose fit improves without end as eta goes to ±∞, and otherwise 0."""
    norm: Float[Array, " d"]
    """Each column's spread."""
    unit: Float[Array, ""]
    """The change in eta that changes the mean by about its own size."""
    unbounded: Bool[Array, ""]
    """Whether every eta gives a mean in range."""
    null: NullSpace | None = None
    sample: reuse.Sample | None = None
    suspect: Bool[Array, ""] | None = None
    """Whether a Gram matrix is too blunt to judge the rank."""
    whitening: Whitening | None = None

    def slope(self, terms: Terms, lag: Float[Array, ""]) -> Float[Array, " n"]:
        """Each row's slope, linearised to where eta would be without its lag."""
        # Until there are valid coefficients, following the targets could jam a mean on an edge.
        follows = self.unbounded | (lag == 0)
        return jnp.where(follows, terms.slope, 0) - lag * self.shift * terms.expected


class Start(NamedTuple):
    """The fit starts at this `point` about this `centre`."""

    context: Context
    centre: Float[Array, " d"]
    point: Point
    hessian: Hessian | None
    exact: Bool[Array, ""]
    """Whether that Hessian uses every row."""


def _starting_eta(p: Problem) -> tuple[Array, Array, Array, Bool[Array, ""]]:
    """A valid eta for each row, the context's `unit` and `unbounded`, and if it is `p.start`'s."""
    low, high = (jnp.asarray(edge, p.y.dtype) for edge in p.family.mean_range)
    mean = weighted_mean(p.y, p.w)
    usable = (low < mean) & (mean < high) & jnp.isfinite(p.link.predictor(mean))
    mean = jnp.where(usable, mean, p.family.inner_mean)
    flat, rate = jax.jvp(p.link.predictor, (mean,), (jnp.ones_like(mean),))
    unit = jnp.abs(rate) * jnp.minimum(jnp.abs(mean), high - mean)

    # A start near the targets saves steps, but only a flat one is sure to lead to valid means.
    near = p.link.predictor((p.y + mean) / 2)
    unbounded = jnp.isinf(p.link.predictor(low)) & jnp.isinf(p.link.predictor(high))
    eta = jnp.where(unbounded & jnp.isfinite(near) & (p.w > 0), near, flat)
    if p.start is None:
        return eta, unit, unbounded, jnp.bool_(False)
    earlier, is_warm = _earlier_eta(p, p.start)
    return jnp.where(is_warm & (p.w > 0), earlier, eta), unit, unbounded, is_warm


def _earlier_eta(p: Problem, earlier: Point) -> tuple[Array, Bool[Array, ""]]:
    """An earlier fit's eta, and whether it is a better start than a flat one."""
    eta = linear_part(p.X, jnp.zeros_like(p.l1), earlier) + p.offset
    flat = jnp.full_like(eta, p.link.predictor(weighted_mean(p.y, p.w)))
    at_earlier, at_flat = (jnp.sum(p.share * terms_at(p, at).deviance) for at in (eta, flat))
    return eta, at_earlier <= at_flat


def _warmed(p: Problem, is_warm: Bool[Array, ""], cold: Start) -> Start:
    """The start at `p.start`, if there is one and `is_warm`."""
    if p.start is None:
        return cold
    warm = Point(p.start.coef, p.start.level + matmul(cold.centre, p.start.coef))
    context = cold.context._replace(shift=jnp.where(is_warm, 0, cold.context.shift))
    point = jax.tree.map(lambda a, b: jnp.where(is_warm, a, b), warm, cold.point)
    return cold._replace(context=context, point=point)


def prepare(p: Problem) -> Start:
    """The starting point, the first Hessian and the context."""
    eta, unit, unbounded, is_warm = _starting_eta(p)
    sample = reuse.draw_sample(p)
    centre, level = jnp.zeros_like(p.l1), jnp.zeros_like(unit)
    if p.fit_intercept:
        few = p if sample is None else sample.problem
        centre = weighted_mean(few.X, few.w)
        level = weighted_mean(eta - p.offset, p.w)
    shift = jnp.where(p.w > 0, eta - p.offset - level, 0)
    point = Point(jnp.zeros_like(centre), level)
    perfect_eta = p.link.predictor(p.y)
    escapes = jnp.isinf(perfect_eta) & (p.w > 0)
    escape = jnp.where(escapes, jnp.sign(perfect_eta), 0).astype(jnp.int8)
    if p.wide:
        norm = jnp.sqrt(weighted_variance(p.X, p.w, centre))
        context = Context(shift=shift, escape=escape, norm=norm, unit=unit, unbounded=unbounded)
        cold = Start(context, centre, point, hessian=None, exact=jnp.bool_(True))
        return _warmed(p, is_warm, cold)

    H, null, exact = reuse.first_hessian(p, p.share * terms_at(p, eta).expected, centre, sample)
    context = Context(
        shift=shift,
        escape=escape,
        norm=jnp.sqrt(jnp.abs(jnp.diagonal(H.gram)) / H.total),
        unit=unit,
        unbounded=unbounded,
        null=null,
        sample=sample,
        suspect=p.smooth & (null.delicate | jnp.any(null.basis != 0)),
    )
    return _warmed(p, is_warm, Start(context, H.centre, point, hessian=H, exact=exact))


def whitened(p: Problem, context: Context, H: Hessian | None) -> Context:
    """The context with a `whitening`, unless it is known to need none.

    So an ordinary eager fit never compiles it.
    """
    suspect = context.suspect
    if H is None or p.positive or not (is_traced(suspect) or usually(suspect, False)):
        return context
    whitening, null = _judged(p, context, H)
    if not (is_traced(whitening.needed) or whitening.needed):
        return context
    return context._replace(null=null, whitening=whitening)


@program
def _judged(p: Problem, context: Context, H: Hessian) -> tuple[Whitening, NullSpace]:
    assert context.null is not None and context.suspect is not None
    curvature = p.share * terms_at(p, _starting_eta(p)[0]).expected
    return judge_rank(p, H, context.null, curvature=curvature, suspect=context.suspect)
