"""When a fit ends, and which of its models it keeps."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.floors import Floors
from jaxgmm.core.geometry import along_axes, inverse_axes, times_each
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, safe_counts
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.arrays import choose, matmul
from jaxgmm.runtime.linalg import product

# Near the end, a step gains about half the summed squares of the parameters' moves, in deviations. So a
# tolerance in proportion to K * D asks that the typical parameter has settled, whatever the model's size.
TOLERANCE_PER_COORDINATE = 2e-8
STALLED = 1e-3  # a start that is left as it was, with this much more than the tolerance to gain, is no result


STILL = 1e-3  # of the tolerance: with less slack than this, a fit is at its optimum and not merely slow


class Settings(NamedTuple):
    """Arrays, not constants: changing them compiles nothing."""

    floors: Floors
    steps: Any  # what the columns were rounded to
    rows: Any
    max_steps: Any
    tolerance: Any
    patience: Any


class Outcome(NamedTuple):
    """What one pass showed of its leading model."""

    model: GMM
    log_likelihood: Array
    objective: Array  # the likelihood, where the trainer states none
    usable: Array
    failed: Array
    slack: Array  # what moving the weights and means would gain; -1 if the objective is not the likelihood


class Standing(NamedTuple):
    """How a fit stands."""

    best: GMM
    log_likelihood: Array
    objective: Array
    peak: tuple[
        GMM, Array, Array
    ]  # the same three where the objective was highest: all that a failure leaves
    latest: Array  # the last pass's objective
    slack: Array  # the start's, until something improves on it
    steps: Array
    gained: Array  # since the fit last gained enough
    idle: Array  # steps since then
    converged: Array
    stalled: Array
    failed: Array
    running: Array

    @classmethod
    def before(cls, model: GMM) -> "Standing":
        zero, count, no = (model.xp.zeros((), dtype) for dtype in (model.dtype, np.int32, bool))
        peak = model, zero - np.inf, zero - np.inf
        return cls(*peak, peak, peak[2], zero, count - 1, zero, count, no, no, no, ~no)


class Verdict(NamedTuple):
    keep: Array  # this pass's model, in place of the best so far
    gain: Array
    change: Array  # in this step alone; infinite where that says nothing


def default_tolerance(trainer: Trainer, k: int, dims: int) -> float:
    return TOLERANCE_PER_COORDINATE * k * dims if trainer.tolerance is None else trainer.tolerance


def climbing(standing: Standing, outcome: Outcome, searching: bool) -> Verdict:
    """For a trainer with an objective."""
    xp, rounding = outcome.model.xp, 4 * np.finfo(outcome.model.dtype).eps * abs(outcome.objective)
    # A start is too wide on purpose, so the first update replaces it even if rounding hides the gain.
    allowance = 4 * (rounding + np.finfo(outcome.model.dtype).eps * outcome.model.num_dimensions)
    bar = standing.objective - xp.where(standing.steps == 0, allowance, 0)
    keep = outcome.usable & (outcome.objective >= bar)
    change = xp.where(
        outcome.usable & (not searching), abs(outcome.objective - standing.latest) - rounding, np.inf
    )
    return Verdict(keep, xp.where(keep, outcome.objective - standing.objective, 0), change)


def settling(standing: Standing, outcome: Outcome) -> Verdict:
    """For one without: every model is kept, and moving counts as gaining too."""
    xp, moved = outcome.model.xp, _movement(standing.best, outcome.model)
    moved += xp.maximum(outcome.objective - standing.peak[2], 0)  # short steps may still be climbing
    moved = xp.where(standing.steps < 0, np.inf, moved)
    return Verdict(
        outcome.usable, xp.where(outcome.usable, moved, 0), xp.where(outcome.usable, moved, np.inf)
    )


def judge(
    standing: Standing, outcome: Outcome, verdict: Verdict, settings: Settings, unfinished: Any
) -> Standing:
    patience = settings.patience
    enough = settings.tolerance * patience.astype(settings.tolerance.dtype)
    steps, gained = standing.steps + 1, standing.gained + verdict.gain
    rose, zero = gained > enough, 0 * settings.tolerance
    # Patience begins when the trainer has finished: the end of a schedule may move a model that had rested.
    idle = choose(rose | unfinished, 0 * steps, standing.idle + 1)
    slack = choose(steps == 0, outcome.slack, choose(rose, zero, standing.slack))
    # One step decides for a run that has arrived, or that is cut short.
    arrived = (outcome.slack >= 0) & (outcome.slack < STILL * settings.tolerance)
    ended = (idle >= patience) | (
        (arrived | (steps >= settings.max_steps)) & (verdict.change < settings.tolerance)
    )
    ended &= (settings.tolerance > 0) & ~(outcome.failed | unfinished)
    stalled = ended & (slack > STALLED + 10 * enough)
    peak = choose(outcome.usable & (outcome.objective >= standing.peak[2]), outcome[:3], standing.peak)
    return Standing(
        *choose(outcome.failed, peak, choose(verdict.keep, outcome[:3], standing[:3])),
        peak=peak,
        latest=outcome.objective,
        slack=slack,
        steps=steps,
        gained=choose(rose, zero, gained),
        idle=idle,
        converged=ended & ~stalled,
        stalled=stalled,
        failed=outcome.failed,
        running=~ended & ~outcome.failed & (steps < settings.max_steps),
    )


def slack_of(stats: Stats) -> Array:
    """For each of a stack."""
    model, totals = stats.model, stats.total_weight[:, None]
    means = (stats.first / safe_counts(stats) * stats.first / model.variances).sum(-1) / totals
    return (means / 2 + 2 * ((stats.counts / totals) ** 0.5 - model.weights**0.5) ** 2).sum(-1)


def _movement(old: GMM, new: GMM) -> Array:
    """Half the summed squares of the moves in deviations: at an optimum, the likelihood they would cost."""
    squares = along_axes(new, new.means - old.means) ** 2 / new.variances
    squares += new.xp.log(new.variances / old.variances) ** 2 / 2
    if old.axes is not None and new.axes is not None:
        squares += (
            times_each(old.variances, product(inverse_axes(old), new.axes - old.axes) ** 2) / new.variances
        )
    return matmul(new.weights, squares.sum(1)) / 2 + 2 * ((new.weights**0.5 - old.weights**0.5) ** 2).sum()
