"""Hyperparameters by gradient descent through the fit."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxreg.core.base import Fitted, Model
from jaxreg.core.capabilities import HasEvidence
from jaxreg.core.checks import Input
from jaxreg.core.columns import named, names_of
from jaxreg.core.errors import ConvergenceWarning, FitError, quietly, warn
from jaxreg.core.hyper import Hyper, replace
from jaxreg.core.info import Status
from jaxreg.core.limits import GivenBounds
from jaxreg.design.placement import where_the_data_lie
from jaxreg.runtime import program
from jaxreg.selection import comparability, held_out
from jaxreg.selection.folds import CV
from jaxreg.selection.metrics import Metric, name_of, sign_of
from jaxreg.selection.space import Free, Space, space_of
from jaxreg.selection.study import Preprocess, Study
from jaxreg.selection.validation import run_folds

_ADAM = optax.adam(0.15, b1=0.8, b2=0.95)
_MOST_REJECTIONS = 8
"""A descent gives up after halving one step this many times."""
_LEAST_GAIN = 1e-4
"""A step counts as a gain if it lowers the least loss by this share."""
_SECANT_REACH = 0.25
"""How far a secant reaches to each side, in the logarithm of a positive hyperparameter."""

Stopped = Literal["converged", "steps", "rejections", "time limit", "interrupted"]


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` found.

    Attributes:
        settings: The value of each tuned hyperparameter at the best step.
        model: The model with those settings.
        fitted: Its fit to all rows.
        loss: The loss at the best step: the metric, negated if higher is better.
        stopped: Why the best descent ended: "converged", "steps", "rejections", "time limit" or
            "interrupted".
        history: The loss of every step of every descent, with NaN for a rejected step.
    """

    settings: dict[str, Hyper]
    model: Model
    fitted: Fitted
    loss: float
    stopped: Stopped
    history: np.ndarray = dataclasses.field(repr=False)


class _Objective(NamedTuple):
    """A model's loss on a study, as a function of some of its hyperparameters."""

    model: Model
    study: Study
    metric: Metric
    space: Space


def _loss(free: Free, objective: _Objective) -> tuple[Array, Array]:
    """The loss at `free`, and the worst status of the fits behind it."""
    model, study, metric, space = objective
    model = replace(model, space.settings(model, free))
    if metric == "evidence":
        _, side = study.prepared()
        fitted = study.fit(model, side)
        if not isinstance(fitted, HasEvidence):
            raise ValueError(f"{type(model).__name__} has no evidence. Tune it on another metric.")
        return -fitted.log_evidence / side.data.w.sum(), fitted.info.status
    results = run_folds(study, model, (metric,))
    return sign_of(metric) * results.scores[0].mean(), results.info.status.max()


class _Memory(NamedTuple):
    """What a descent carries from one accepted step to the next."""

    optimizer_state: optax.OptState
    unit: Array
    """The size of the first loss, or 0 before it is known."""


class _Step(NamedTuple):
    """The loss and the status at a point, and the move to make from there."""

    loss: Array
    status: Array
    move: optax.Updates
    memory: _Memory


class _Slope(NamedTuple):
    value: tuple[Array, Array]
    """What `_loss` returns."""
    gradient: Free


@program
def _step(
    free: Free, memory: _Memory, optimizer: optax.GradientTransformation, objective: _Objective
) -> _Step:
    slope = _Slope(*jax.value_and_grad(_loss, has_aux=True)(free, objective))
    return _move(free, memory, optimizer, objective, slope)


def _step_by_secants(
    free: Free, memory: _Memory, optimizer: optax.GradientTransformation, objective: _Objective
) -> _Step:
    """`_step` for a loss with many small jumps, whose slope between them misses its trend."""
    loss, status = _loss(free, objective)

    def secant(name: str, entry: tuple[int, ...]) -> float:
        """One-sided if a fit at one end fails."""
        ends = [(0.0, float(loss))]
        for reach in (-_SECANT_REACH, _SECANT_REACH):
            moved = np.array(free[name])
            moved[entry] += reach
            there, ended = _loss(free | {name: moved}, objective)
            if ended < Status.RUNNING and np.isfinite(there):
                ends.append((reach, float(there)))
        (left, at_left), (right, at_right) = min(ends), max(ends)
        return (at_right - at_left) / (right - left) if right > left else 0.0

    gradient = {name: np.zeros_like(value) for name, value in free.items()}
    for name, slopes in gradient.items() if status < Status.RUNNING else ():
        for entry in np.ndindex(slopes.shape):
            slopes[entry] = secant(name, entry)
    return _move(free, memory, optimizer, objective, _Slope((loss, status), gradient))


@program
def _move(
    free: Free,
    memory: _Memory,
    optimizer: optax.GradientTransformation,
    objective: _Objective,
    slope: _Slope,
) -> _Step:
    (loss, status), gradient = slope
    # Dividing by the first loss makes the path independent of the target's units.
    unit = jnp.where(memory.unit > 0, memory.unit, jnp.where(loss == 0, 1, jnp.abs(loss)))
    gradient = jax.tree.map(lambda g: g / unit, objective.space.projected_gradient(free, gradient))
    move, optimizer_state = optax.with_extra_args_support(optimizer).update(
        gradient,
        memory.optimizer_state,
        free,
        value=loss / unit,
        grad=gradient,
        value_fn=lambda free: _loss(free, objective)[0] / unit,
    )
    finite = jnp.isfinite(loss) & jnp.isfinite(optax.tree.norm(move))
    status = jnp.where(finite | (status >= Status.BAD_INPUT), status, Status.NOT_FINITE)
    return _Step(loss, status, move, _Memory(optimizer_state, unit))


def _near(start: Free, rng: np.random.Generator, spread: float) -> Free:
    """`start` with normal noise of this standard deviation in each entry."""
    return {k: (v + spread * rng.normal(size=v.shape)).astype(v.dtype) for k, v in start.items()}


@dataclasses.dataclass(kw_only=True)
class _Descents:
    """Runs descents on one objective, and keeps all that they see through an interruption."""

    objective: _Objective
    optimizer: optax.GradientTransformation
    max_iter: int
    patience: int
    deadline: float
    progress: Callable[[int, float], None] | None

    history: list[float] = dataclasses.field(default_factory=list)
    best: Free | None = None
    least_loss: float = math.inf
    last_status: int = Status.TIME_LIMIT

    def descend(self, free: Free) -> Stopped:
        """Descend from `free`, and say why the descent ended."""
        dtype = self.objective.study.whole.data.y.dtype
        memory = _Memory(self.optimizer.init(free), jnp.zeros((), dtype))
        model, study, metric, _ = self.objective
        jumps = study.leaves_one_out and metric != "evidence" and not held_out.is_smooth(model)
        take_step = _step_by_secants if jumps else _step
        accepted = None
        to_beat = math.inf
        steps_without_gain = rejections = 0
        for _ in range(self.max_iter):
            free = jax.device_get(self.objective.space.projected(free))
            step = jax.device_get(take_step(free, memory, self.optimizer, self.objective))
            converged = step.status < Status.RUNNING
            self._note(free, float(step.loss) if converged else math.nan, int(step.status))
            if time.monotonic() >= self.deadline:
                return "time limit"
            if not converged:
                rejections += 1
                if accepted is None or rejections > _MOST_REJECTIONS:
                    return "rejections"
                free = jax.tree.map(lambda old, new: (old + new) / 2, accepted, free)
                continue
            accepted = free
            memory = step.memory
            rejections = 0
            steps_without_gain += 1
            if step.loss < to_beat - _LEAST_GAIN * abs(step.loss):
                to_beat = step.loss
                steps_without_gain = 0
            if steps_without_gain >= self.patience:
                return "converged"
            free = jax.tree.map(np.add, free, step.move)
        return "steps"

    def from_starts(self, start: Free, n_starts: int, rng: np.random.Generator) -> Stopped:
        """Descend from `start` and from points near it, and say why the best descent ended."""
        stopped: Stopped = "steps"
        for count in range(n_starts):
            best_before = self.best
            with quietly():
                ended = self.descend(_near(start, rng, spread=1.0 if count else 0.0))
            if ended == "time limit":
                return ended
            if self.best is not best_before:
                stopped = ended
        return stopped

    def _note(self, free: Free, loss: float, status: int) -> None:
        self.history.append(loss)
        self.last_status = status
        if loss < self.least_loss:
            self.best, self.least_loss = free, loss
        if self.progress:
            self.progress(len(self.history), loss)


def _require_count(name: str, count: int, least: int) -> int:
    if count < least:
        raise ValueError(f"{name} must be at least {least}; got {count}.")
    return count


def _either(
    usual: tuple[str, int | None], other: tuple[str, int | None], default: int, uncounted: int = 0
) -> int:
    """A positive count, from whichever of two named arguments was given.

    The other argument counts `uncounted` fewer than the usual one.
    """
    name, count = usual
    other_name, other_count = other
    if other_count is None:
        return default if count is None else _require_count(name, count, least=1)
    if count is not None:
        raise ValueError(f"Give {name} or {other_name}, not both.")
    return _require_count(other_name, other_count, least=1 - uncounted) + uncounted


@where_the_data_lie
def tune(
    model: Model,
    X: Input,
    y: Input,
    sample_weight: Input = None,
    *,
    over: str | Sequence[str] | None = None,
    fixed: str | Sequence[str] | None = None,
    bounds: GivenBounds = None,
    metric: Metric = "mse",
    cv: CV = 5,
    validation: tuple[Input, ...] | None = None,
    optimizer: optax.GradientTransformation = _ADAM,
    max_iter: int | None = None,
    patience: int = 15,
    n_starts: int | None = None,
    time_limit: float | None = None,
    preprocess: Preprocess | None = None,
    offset: Input = None,
    key: PRNGKeyArray | None = None,
    progress: Callable[[int, float], None] | None = None,
    steps: int | None = None,
    restarts: int | None = None,
) -> Tuning:
    """Descend from `model`'s hyperparameters, keep the best step, and refit it on all of X.

    A step whose fit fails or is unfinished is halved. Ctrl-C returns the best so far.

    Args:
        model: An unfitted model, whose hyperparameters are the first start.
        X: The features, with a row for each sample.
        y: The targets.
        sample_weight: The weight of each row, in the fits and in the loss.
        over: Names such as "C" or "kernel.lengthscale". By default, every hyperparameter that is
            not on the edge of its domain, and that the metric can judge. One that starts as a
            vector is tuned entry by entry. An ending such as "lengthscale" means all names that end
            so. `NystromRidge` also has "centers", which the evidence tunes by default.
        fixed: Names of that kind to leave as they are.
        bounds: For names of that kind, the `(low, high)` within which they stay. An end is a
            number, one for each entry of a vector, or None.
        metric: A metric of `cross_validate`, or "evidence" for a model that has one.
        cv: The folds, as for `cross_validate`. With "loo", a model that has an active set takes its
            slopes from secants, at two more fits for each tuned number.
        validation: (X, y) or (X, y, weights) to score on, instead of folds.
        optimizer: It moves the logarithm of a positive value, and the logit of a share.
        max_iter: The most steps of one descent; by default 100.
        patience: A descent ends after this many steps with no gain.
        n_starts: The number of descents; by default 1. Each after the first begins at a random
            point near the model's own values.
        time_limit: Seconds after which no new step starts.
        preprocess: Such as `jaxreg.standardize`. It is learned anew inside each fold.
        offset: A GLM's offset for each row.
        key: Seeds the starts, and a model that draws random numbers.
        progress: Called after each step with the count of steps and the step's loss.
        steps: Another name for `max_iter`.
        restarts: Another way to give `n_starts`: it counts the descents after the first.
    """
    _require_count("patience", patience, least=1)
    max_iter = _either(("max_iter", max_iter), ("steps", steps), default=100)
    n_starts = _either(("n_starts", n_starts), ("restarts", restarts), default=1, uncounted=1)
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    if metric != "evidence":
        name_of(metric)
    study, scoring = Study.scored_on(
        validation, model, X, y, sample_weight, cv=cv, preprocess=preprocess, offset=offset, key=key
    )
    if metric != "evidence":
        held_out.check_selection(scoring, model)
    dtype = study.whole.data.y.dtype
    model = study.with_kernel(model)
    model, space = space_of(model, study, metric, over=over, fixed=fixed, bounds=bounds)
    comparability.refuse_settings(model, list(space.start), metric)
    comparability.refuse_equal_targets(scoring, metric)
    comparability.refuse_likelihoods([model], scoring, metric)

    descents = _Descents(
        objective=_Objective(model, scoring, metric, space),
        optimizer=optimizer,
        max_iter=max_iter,
        patience=patience,
        deadline=deadline,
        progress=progress,
    )
    rng = np.random.default_rng(np.asarray(jax.random.key_data(study.key)))
    try:
        stopped = descents.from_starts(space.start, n_starts, rng)
    except KeyboardInterrupt:
        if descents.best is None:
            raise
        stopped = "interrupted"
    if descents.best is None:
        advice = Status(descents.last_status).advice_in(dtype)
        raise FitError(f"tune found no start at which the fit converges. {advice}")
    if stopped in ("rejections", "time limit", "interrupted"):
        warn(f"tune stopped early ({stopped}), and kept its best step.", ConvergenceWarning)
    settings = space.at_rest(model, descents.best)
    best = replace(model, settings)
    return Tuning(
        settings=settings,
        model=best,
        fitted=named(study.refit(best), names_of(X)),
        loss=descents.least_loss,
        stopped=stopped,
        history=np.array(descents.history),
    )
