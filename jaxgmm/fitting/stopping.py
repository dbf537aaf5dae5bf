"""When a fit ends, and which of its models it keeps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgmm.core.blocks import choose
from jaxgmm.core.geometry import along_axes, inverse_axes
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import matmul
from jaxgmm.core.statistics import Stats, safe_counts
from jaxgmm.protocols import Trainer

# Near the end, a step gains about half the summed squares of the parameters' moves, in deviations. So a
# tolerance in proportion to K * D asks that the typical parameter has settled, whatever the model's size.
TOLERANCE_PER_COORDINATE = 2e-8
STALLED = 1e-3  # a start that is left as it was, with this much more than the tolerance to gain, is no result


class Settings(NamedTuple):
    """Arrays, not constants: changing them compiles nothing."""

    floor: Any
    rows: Any
    max_steps: Any
    tolerance: Any


class Outcome(NamedTuple):
    """What one pass showed of its leading model."""

    model: GMM
    log_likelihood: Array
    objective: Array  # the likelihood, where the trainer states none
    usable: Array
    failed: Array
    slack: Array  # the likelihood that moving the means would gain, if that is the objective


class Record(NamedTuple):
    """How a fit stands."""

    best: GMM
    log_likelihood: Array
    objective: Array
    peak: tuple[
        GMM, Array, Array
    ]  # the same three where the objective was highest: all that a failure leaves
    latest: Array  # the last pass's objective
    start_log_likelihood: Array
    slack: Array  # the start's, until something improves on it
    steps: Array
    gained: Array  # since the fit last gained enough
    idle: Array  # steps since then
    converged: Array
    stalled: Array
    failed: Array
    running: Array

    @classmethod
    def before(cls, model: GMM) -> "Record":
        lowest, zero, no = jnp.array(-jnp.inf, model.dtype), jnp.zeros((), model.dtype), jnp.array(False)
        peak = model, lowest, lowest
        return cls(*peak, peak, lowest, lowest, zero, jnp.int32(-1), zero, jnp.int32(0), no, no, no, ~no)


def default_tolerance(trainer: Trainer, k: int, dims: int) -> float:
    return TOLERANCE_PER_COORDINATE * k * dims if trainer.tolerance is None else trainer.tolerance


def climbing(record: Record, outcome: Outcome) -> tuple[Array, Array, Array]:
    """For a trainer with an objective: whether to keep this model, the gain, and the change in one step."""
    keep = outcome.usable & (outcome.objective >= record.objective)
    objective = jnp.where(outcome.usable, outcome.objective, jnp.finfo(outcome.objective.dtype).max)
    return keep, jnp.where(keep, objective - record.objective, 0), jnp.abs(objective - record.latest)


def settling(record: Record, outcome: Outcome, states: tuple[Any, Any]) -> tuple[Array, Array, Array]:
    """The same for one without: every model is kept, and moving counts as gaining."""
    moved = _movement(record.best, outcome.model) + _drift(*states).astype(outcome.model.dtype)
    moved = jnp.where(record.steps < 0, jnp.inf, moved)
    return outcome.usable, jnp.where(outcome.usable, moved, 0), jnp.where(outcome.usable, moved, jnp.inf)


def judge(
    record: Record,
    outcome: Outcome,
    keep: Array,
    gain: Array,
    change: Array,
    settings: Settings,
    patience: int,
) -> Record:
    first, steps, enough = record.steps < 0, record.steps + 1, settings.tolerance * patience
    gained = record.gained + gain
    rose = gained > enough
    idle = jnp.where(rose, 0, record.idle + 1)
    slack = jnp.where(first, outcome.slack, jnp.where(rose, 0, record.slack))
    # A run that is cut short, perhaps to one step, is judged by its last.
    ended = (idle >= patience) | ((steps >= settings.max_steps) & (change < settings.tolerance))
    ended &= (settings.tolerance > 0) & ~outcome.failed
    stalled = ended & (slack > STALLED + 10 * enough)
    peak = choose(outcome.usable & (outcome.objective >= record.peak[2]), outcome[:3], record.peak)
    return Record(
        *choose(outcome.failed, peak, choose(keep, outcome[:3], record[:3])),
        peak=peak,
        latest=outcome.objective,
        start_log_likelihood=jnp.where(first, outcome.log_likelihood, record.start_log_likelihood),
        slack=slack,
        steps=steps,
        gained=jnp.where(rose, 0, gained),
        idle=idle,
        converged=ended & ~stalled,
        stalled=stalled,
        failed=outcome.failed,
        running=~ended & ~outcome.failed & (steps < settings.max_steps),
    )


def slack_of(stats: Stats) -> Array:
    return (stats.first / safe_counts(stats) * stats.first / stats.model.variances).sum() / (
        2 * stats.total_weight
    )


def _movement(old: GMM, new: GMM) -> Array:
    """Half the summed squares of the moves in deviations: at an optimum, the likelihood they would cost."""
    squares = along_axes(new, new.means - old.means) ** 2 / new.variances
    squares += jnp.log(new.variances / old.variances) ** 2 / 2
    if old.axes is not None and new.axes is not None:
        turn = matmul(inverse_axes(old), new.axes - old.axes)
        squares += matmul(old.variances[:, None, :], turn**2)[:, 0] / new.variances
    return matmul(new.weights, squares.sum(1)) / 2 + 2 * ((new.weights**0.5 - old.weights**0.5) ** 2).sum()


def _drift(old: Any, new: Any) -> Array:
    """The change in a state's other numbers: while a temperature falls, the model may rest for many steps."""

    def change(old: Any, new: Any) -> Array | None:
        if isinstance(old, GMM) or not jnp.issubdtype(old.dtype, jnp.floating) or not old.size:
            return None
        step = jnp.where((new == old) | (new == old + 1), 0, jnp.abs(new - old))  # counting is not changing
        return (10 * step.max() / (1 + jnp.abs(jnp.nan_to_num(old, posinf=0, neginf=0)).max())).astype(
            jnp.float32
        )

    changes = jax.tree.leaves(jax.tree.map(change, old, new, is_leaf=lambda node: isinstance(node, GMM)))
    return jnp.minimum(jnp.nan_to_num(jnp.array([0.0, *changes], jnp.float32)), 1).max() ** 2
