"""A last M-step after the loop, where the estimate that served to find the clusters is not the one to keep.

While EM runs, the floor of a rounded column keeps a flag from drawing components to its two values. But a
cluster in which the flag is merely rare has a sound variance below that floor, which is lifted here. And a
trainer may regularise covariances that have too few rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxgmm.core.floors import Floors, admissible, at_column_floor
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting.convergence import ConvergenceState, Settings
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.arrays import any_in_batch, choose, cond

EStep = Callable[[GMM, str | None], Stats]  # over all the rows, for a model and the moments wanted


class Estimate(NamedTuple):
    """A model, and what held it up."""

    model: GMM
    log_likelihood: Any
    floors: Floors
    regularised: Any  # (K,)


def without_last_update(trainer: Trainer, status: ConvergenceState, settings: Settings) -> Estimate:
    """The loop's best model as it is."""
    model = status.kept.model
    regularised = model.xp.full(model.num_components, trainer.regularised)
    return Estimate(model, status.kept.log_likelihood, settings.floors, regularised)


def finished(
    trainer: Trainer,
    status: ConvergenceState,
    settings: Settings,
    independent_rows: Any,
    e_step: EStep,
    last_update: Callable[[Stats], GMM | None],
) -> Estimate:
    """The loop's best model, after ``last_update`` if it needs one. That is the trainer's ``finish``."""
    estimate = without_last_update(trainer, status, settings)
    model, floors, xp = estimate.model, estimate.floors, estimate.model.xp
    undetermined = trainer.undetermined(model, independent_rows)
    if undetermined is None:
        undetermined = xp.zeros(model.num_components, bool)
    undetermined = undetermined & (status.steps > 0)

    floored = _floored_columns(model, floors) & status.converged

    def after_a_pass() -> Estimate:
        stats = e_step(model, trainer.moments).replace(floor=floors.directions, rows=independent_rows)
        lifted = _with_sound_variances(floored, stats, settings, e_step)
        return cond(any_in_batch(undetermined.any() | lifted.any()), lambda: replaced(stats, lifted), kept)

    def replaced(stats: Stats, lifted: Array) -> Estimate:
        lower = floors._replace(columns=xp.where(lifted, 0, floors.columns))
        last = last_update(stats.replace(column_floor=lower.columns, tolerance=settings.tolerance))
        if last is None:
            return estimate
        last = admissible(last, lower)
        log_likelihood = e_step(last, "diagonal").log_likelihood
        result = Estimate(last, log_likelihood, lower, estimate.regularised | undetermined)
        needed = undetermined.any() | lifted.any()  # under vmap, perhaps only by another member
        return choose(needed & xp.isfinite(log_likelihood), result, estimate)

    def kept() -> Estimate:
        return estimate

    return cond(any_in_batch(undetermined.any() | floored.any()), after_a_pass, kept)


def _floored_columns(model: GMM, floors: Floors) -> Array:
    """(K, D) where the floor might be lifted. Along shared axes it can add as much again to a column."""
    doubled = floors._replace(columns=2 * floors.columns)
    return at_column_floor(model, doubled)


def _with_sound_variances(floored: Array, stats: Stats, settings: Settings, e_step: EStep) -> Array:
    """(K, D) those of the ``floored`` in which the component's own rows really differ."""

    def confirmed() -> Array:
        plain = m_step(stats)
        sound = floored & at_column_floor(plain, settings.floors) & rows_differ(plain, settings)

        def without_floor() -> Array:
            # The floor itself lets a component take a little of its neighbours' values.
            again = m_step(e_step(plain, None), settings.floors.directions)
            return sound & rows_differ(again, settings)

        return cond(any_in_batch(sound.any()), without_floor, lambda: sound)

    return cond(any_in_batch(floored.any()), confirmed, lambda: floored)


def rows_differ(model: GMM, settings: Settings) -> Array:
    """(K, D) whether at least half a row of each component lies a step away from the others."""
    fractions = model.xp.ones_like(model.weights) if model.family.one_covariance else model.weights
    squares = settings.rows * fractions[:, None] * column_variances(model)
    return squares >= settings.resolutions[None] ** 2 / 2
