"""A last M-step after the loop, where the estimate that served to find the clusters is not the one to keep.

While EM runs, the floor of a rounded column keeps a flag from drawing components to its two values. But a
cluster in which the flag is merely rare has a sound variance below that floor, which is lifted here. And a
trainer may regularise covariances that have too few rows.
"""

from typing import NamedTuple

import numpy as np

from jaxgmm.core.compilation import to_host
from jaxgmm.core.floors import Floors, at_column_floor
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.maximisation import m_step
from jaxgmm.core.model import GMM
from jaxgmm.core.random import as_key
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting.problem import Problem
from jaxgmm.fitting.stopping import Standing
from jaxgmm.fitting.wrappers import measures
from jaxgmm.protocols import runs_eagerly


class Estimate(NamedTuple):
    """A model of the problem's columns, and what held it up."""

    model: GMM
    log_likelihood: float
    floors: Floors
    regularised: np.ndarray  # (K,)


def as_it_stands(problem: Problem, standing: Standing) -> Estimate:
    """The loop's best model as it is."""
    regularised = np.full(problem.options.k, problem.options.trainer.regularised)
    return Estimate(standing.best, float(standing.log_likelihood), problem.settings.floors, regularised)


@np.errstate(all="ignore")
def finished(problem: Problem, standing: Standing) -> Estimate:
    """The loop's best model, with one more M-step if it needs one."""
    trainer, estimate = problem.options.trainer, as_it_stands(problem, standing)
    rows = problem.independent_rows() if estimate.model.family.fits_axes else problem.summary.rows
    undetermined = trainer.undetermined(estimate.model, rows)
    regularises = undetermined is not None and undetermined.any() and standing.steps > 0
    lifted = _floored_columns(problem, standing)
    if not (regularises or lifted.any()):
        return estimate
    stats = problem.statistics(estimate.model, trainer.moments)
    lifted = _with_sound_variances(problem, stats, lifted)
    if not (regularises or lifted.any()):
        return estimate
    floors = estimate.floors._replace(columns=np.where(lifted, 0, estimate.floors.columns))
    stats = stats.replace(column_floor=floors.columns, rows=problem.dtype.type(rows))
    key = as_key(problem.options.key)
    model = to_host(trainer.finish(stats) if regularises else trainer.update(key, stats))
    regularised = np.asarray(undetermined) if regularises else estimate.regularised
    return Estimate(model, float(problem.statistics(model, "diagonal").log_likelihood), floors, regularised)


def _floored_columns(problem: Problem, standing: Standing) -> np.ndarray:
    """(K, D) where the floor might be lifted. Only a smooth update can be made again outside the loop."""
    trainer, floors = problem.options.trainer, problem.settings.floors
    can_update = trainer.accelerate and runs_eagerly(trainer) and not measures(trainer)
    if not (can_update and standing.converged and floors.columns.any()):
        return np.zeros(floors.columns.shape, bool)
    # A floor along shared axes can add to a column's variance as much again.
    return np.asarray(at_column_floor(standing.best, floors._replace(columns=2 * floors.columns)))


def _with_sound_variances(problem: Problem, stats: Stats, floored: np.ndarray) -> np.ndarray:
    """(K, D) those of the ``floored`` in which the component's own rows really differ."""
    if not floored.any():
        return floored
    plain = m_step(stats)
    floored = floored & at_column_floor(plain, problem.settings.floors) & _shows_spread(problem, plain)
    if not floored.any():
        return floored
    # The floor itself lets a component take a little of its neighbours' values. That vanishes without it.
    return floored & _shows_spread(problem, m_step(problem.statistics(plain)))


def _shows_spread(problem: Problem, model: GMM) -> np.ndarray:
    """(K, D) whether at least half a row of each component lies a step away from the others."""
    shares = np.ones_like(model.weights) if model.family.one_covariance else model.weights
    squares = problem.summary.rows * shares[:, None] * column_variances(model)
    return np.asarray(squares >= problem.spacing.steps**2 / 2)
