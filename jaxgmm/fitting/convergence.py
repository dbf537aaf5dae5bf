"""When a fit ends, why, and which of its models it keeps.

There is one rule: a fit has converged once ``patience`` steps have together made less progress than
``patience * tolerance``. Progress is the gain in the best objective. For a trainer that states no objective,
it is how far the model moved, on the same scale.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.factors import factors_and_distances
from jaxgmm.core.floors import Floors
from jaxgmm.core.geometry import along_axes, inverse_axes, times_each
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, safe_counts
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.arrays import any_in_batch, choose, cond, matmul
from jaxgmm.runtime.linalg import product, squared_norms

# Near an optimum, a step gains about half the summed squares of the parameters' standardised moves. So a
# tolerance in proportion to K * D asks that the typical parameter has settled, whatever the model's size.
TOLERANCE_PER_COORDINATE = 2e-8
# Of the tolerance: with a lower predicted gain, a fit has arrived and is not merely slow. Clear clusters then
# take 2 steps, not 11.
AT_OPTIMUM = 1e-3
NO_OPTIMUM = 1e-3  # an initial model with this much more predicted gain than the tolerance is no result


class Termination(IntEnum):
    """Why a fit ended. From ``run`` it is an integer array, which compares equal to these.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> jaxgmm.fit(x, 3, max_steps=2).termination.name
        'MAX_STEPS'
    """

    RUNNING = 0
    """It has not ended: this is a report of progress, or the fit was interrupted."""
    CONVERGED = 1
    """It no longer gained or moved."""
    MAX_STEPS = 2
    """It ran out of steps. Raise ``max_steps`` or ``tolerance``."""
    STALLED = 3
    """The trainer never improved on an initial model that is no optimum. Check its options."""
    NOT_FINITE = 4
    """The trainer gave a model that is not finite. The result is the best before that."""


class Settings(NamedTuple):
    """A fit's limits. They are arrays, so that changing them compiles nothing."""

    floors: Floors
    resolutions: Any  # (D,) what the columns were rounded to
    rows: Any
    max_steps: Any
    tolerance: Any
    patience: Any
    is_default: Any  # whether the tolerance is the default, which follows the size of the model


class Iterate(NamedTuple):
    model: GMM
    log_likelihood: Array
    objective: Array  # the likelihood, where the trainer states none


class StepInfo(NamedTuple):
    """What one pass showed of a model, or of each in a stack."""

    iterate: Iterate
    accepted: Array  # false if the trainer rejected it as a trial, or it is not finite
    not_finite: Array
    # (K,) from moving each weight and mean; -1 unless the objective is the likelihood. Few steps need them.
    predicted_gains: Callable[[], Array]

    def of_best(self) -> "StepInfo":
        """Of the member with the highest objective."""
        models, likelihoods, objectives = self.iterate
        best = objectives.argmax()
        iterate = Iterate(models[best], likelihoods[best], objectives[best])
        return StepInfo(
            iterate, self.accepted[best], self.not_finite[best], lambda: self.predicted_gains()[best]
        )


class Progress(NamedTuple):
    keep: Array  # whether this pass's model replaces the one kept so far
    gain: Array
    change: Array  # in this step alone; infinite where that says nothing
    has_arrived: Any = False  # whether this step alone shows a fixed point


class ConvergenceState(NamedTuple):
    kept: Iterate  # the best; the last, if the trainer states no objective
    highest: Iterate  # the best in any case, to fall back on after a failure
    last_objective: Array
    initial_predicted_gain: Array  # 0 once anything has improved on the initial model
    steps: Array  # from -1, since the first pass only evaluates the initial model
    idle_steps: Array  # since the fit last made enough progress
    idle_gain: Array  # over those steps
    termination: Array

    @classmethod
    def before(cls, model: GMM) -> "ConvergenceState":
        """For one fit; or, from a stack, for one of each member."""
        shape = model.weights.shape[:-1]
        zero, count = model.xp.zeros(shape, model.dtype), model.xp.zeros(shape, np.int32)
        unknown = Iterate(model, zero - np.inf, zero - np.inf)
        return cls(unknown, unknown, unknown.objective, zero, count - 1, count, zero, count)

    @property
    def running(self) -> Array:
        return self.termination == Termination.RUNNING.value

    @property
    def converged(self) -> Array:
        return self.termination == Termination.CONVERGED.value


def resolved_tolerance(
    tolerance: Any, trainer: Trainer, k: int, dims: int, rank: int
) -> tuple[Any, np.bool_]:
    """The caller's, or else the trainer's, or else the default; and whether it is the default."""
    given = trainer.tolerance if tolerance is None else tolerance
    if given is not None:
        return given, np.False_
    return TOLERANCE_PER_COORDINATE * k * dims * (1 + rank), np.True_


def step_info(stats: Stats, objectives: Array | None, rejected: Any) -> StepInfo:
    """Of every model in a stack. Without stated ``objectives``, the likelihoods stand for them."""
    models, likelihoods, xp = stats.model, stats.log_likelihood, stats.model.xp
    stated = likelihoods if objectives is None else objectives
    # A parameter that is not finite spoils the likelihood, unless its component has no weight.
    nan_if_spoilt = (0 * models.means + 0 * models.variances).sum((1, 2))
    finite = xp.isfinite(likelihoods + stated + nan_if_spoilt)

    def gains_if_likelihood_is_raised() -> Array:
        raises_likelihood = finite & (stated == likelihoods) & (objectives is not None)
        return xp.where(raises_likelihood[:, None], predicted_gains(stats), -1)

    iterate = Iterate(models, xp.where(finite, likelihoods, -np.inf), xp.where(finite, stated, -np.inf))
    return StepInfo(iterate, finite & ~rejected, ~finite & ~rejected, gains_if_likelihood_is_raised)


def recorded(state: ConvergenceState, info: StepInfo) -> Array:
    """This step's entry in the history. After a rejected trial it is the last likelihood again."""
    return choose(info.accepted | info.not_finite, info.iterate.log_likelihood, state.kept.log_likelihood)


def progress_in_objective(state: ConvergenceState, info: StepInfo, is_population: bool) -> Progress:
    """For a trainer that states an objective."""
    model, _, objective = info.iterate
    xp, epsilon = model.xp, np.finfo(model.dtype).eps
    rounding = 4 * epsilon * abs(objective)
    # An initial model is too wide on purpose, so the first update replaces it even if rounding hides that.
    allowance = xp.where(state.steps == 0, 4 * (rounding + epsilon * model.num_dimensions), 0)
    keep = info.accepted & (objective >= state.kept.objective - allowance)
    gain = xp.where(keep, objective - state.kept.objective, 0)
    # A population's best may rest while the others search.
    is_telling = info.accepted & (not is_population)
    return Progress(
        keep, gain, xp.where(is_telling, abs(objective - state.last_objective) - rounding, np.inf)
    )


def progress_in_parameters(
    state: ConvergenceState, info: StepInfo, settings: Settings, is_smooth: bool
) -> Progress:
    """For a trainer that states none: every model is kept, and moving counts as gaining.

    A smooth, deterministic update that has hardly moved its model will not move it again.
    """
    model, log_likelihood, _ = info.iterate
    xp = model.xp

    def measured() -> Array:
        climb = xp.maximum(log_likelihood - state.highest.objective, 0)  # short steps may still be climbing
        return xp.where(state.steps < 0, np.inf, _movement(state.kept.model, model) + climb)

    moved = cond(any_in_batch(settings.tolerance > 0), measured, lambda: xp.zeros_like(log_likelihood))
    change = xp.where(info.accepted, moved, np.inf)
    has_arrived = is_smooth & (change < AT_OPTIMUM * settings.tolerance)
    return Progress(info.accepted, xp.where(info.accepted, moved, 0), change, has_arrived)


def updated(
    state: ConvergenceState, info: StepInfo, progress: Progress, settings: Settings, unfinished: Any
) -> ConvergenceState:
    """The state after one more pass. While the trainer is ``unfinished``, only ``max_steps`` ends the fit."""
    tolerance, steps = settings.tolerance, state.steps + 1
    zero, no_steps = info.iterate.model.xp.zeros_like(state.idle_gain), 0 * steps
    gain, enough = state.idle_gain + progress.gain, tolerance * settings.patience.astype(tolerance.dtype)

    def closer_look() -> tuple[Array, Array]:
        gains = info.predicted_gains()
        moving = _moving_share(info.iterate.model.weights, gains)
        return gains.sum(-1), choose(settings.is_default, enough * moving, enough)

    is_slow = (gain <= enough) | (progress.change < tolerance)
    predicted_gain, enough = cond(
        any_in_batch((is_slow | (steps == 0)).any()), closer_look, lambda: (zero - 1, enough)
    )
    advanced = gain > enough
    # Patience begins when the trainer has finished: the end of a schedule may move a model that had rested.
    idle_steps = choose(advanced | unfinished, no_steps, state.idle_steps + 1)

    # A single step decides for a fit that has plainly arrived, or that is about to be cut short.
    out_of_steps = steps >= settings.max_steps
    at_optimum = progress.has_arrived | (predicted_gain >= 0) & (predicted_gain < AT_OPTIMUM * tolerance)
    settled = (idle_steps >= settings.patience) | (
        (at_optimum | out_of_steps) & (progress.change < tolerance)
    )
    settled &= (tolerance > 0) & ~(info.not_finite | unfinished)

    initial_gain = choose(advanced, zero, state.initial_predicted_gain)
    initial_gain = choose(steps == 0, predicted_gain, initial_gain)
    termination = no_steps + Termination.RUNNING.value
    for reason, holds in (  # a later reason overrides an earlier one
        (Termination.MAX_STEPS, out_of_steps),
        (Termination.CONVERGED, settled),
        (Termination.STALLED, settled & (initial_gain > NO_OPTIMUM + 10 * enough)),
        (Termination.NOT_FINITE, info.not_finite),
    ):
        termination = choose(holds, no_steps + reason.value, termination)

    is_highest = info.accepted & (info.iterate.objective >= state.highest.objective)
    highest = choose(is_highest, info.iterate, state.highest)
    return ConvergenceState(
        kept=choose(info.not_finite, highest, choose(progress.keep, info.iterate, state.kept)),
        highest=highest,
        last_objective=info.iterate.objective,
        initial_predicted_gain=initial_gain,
        steps=steps,
        idle_steps=idle_steps,
        idle_gain=choose(advanced, zero, gain),
        termination=termination,
    )


def _moving_share(weights: Array, gains: Array) -> Array:
    """The share of the default tolerance that is left once the components that have arrived are set aside.

    Otherwise a slow pair among many clear clusters would go unnoticed. Fitted alone, the others would have a
    tolerance in proportion to their number, on only their own rows.
    """
    has_arrived = (gains >= 0) & (gains < AT_OPTIMUM * gains.sum(-1, keepdims=True) * weights)
    moving = 1 - has_arrived.astype(weights.dtype)
    return moving.sum(-1) / moving.shape[-1] * (moving * weights).sum(-1)


def predicted_gains(stats: Stats) -> Array:
    """(S, K) the mean log-likelihood that an M-step of each component's weight and mean would gain."""
    model, totals = stats.model, stats.total_weight[:, None]
    shifts = stats.first / safe_counts(stats)
    if model.loadings is None:
        distances = (shifts**2 / model.variances).sum(-1)
    else:
        distances = factors_and_distances(model, shifts[..., None])[1][..., 0]
    from_means = stats.counts * distances / (2 * totals)
    from_weights = 2 * ((stats.counts / totals) ** 0.5 - model.weights**0.5) ** 2
    return from_means + from_weights


def _movement(old: GMM, new: GMM) -> Array:
    """The divergence between the two models' parameters, to second order."""
    squares = along_axes(new, new.means - old.means) ** 2 / new.variances
    squares += new.xp.log(new.variances / old.variances) ** 2 / 2
    if old.axes is not None and new.axes is not None:
        shear = product(inverse_axes(old), new.axes - old.axes)
        squares += times_each(old.variances, shear**2) / new.variances
    if old.loadings is not None and new.loadings is not None:
        squares += squared_norms(new.loadings - old.loadings) / new.variances
    from_weights = 2 * ((new.weights**0.5 - old.weights**0.5) ** 2).sum()
    return matmul(new.weights, squares.sum(1)) / 2 + from_weights
