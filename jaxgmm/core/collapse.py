"""Components that have collapsed, on too few rows or on one value, and what they gain by it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.backend import any_in_batch, cond
from jaxgmm.core.compilation import jitted
from jaxgmm.core.families import Family
from jaxgmm.core.floors import AT_THE_FLOOR, floored_directions
from jaxgmm.core.geometry import column_variances, log_volumes, weighted_mean
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats


def rows_needed(family: Family, dims: int) -> float:
    """One more than it takes to span a component's covariance, less a half since counts are fractions."""
    return family.rows_to_span(dims) + 0.5


def has_room(model: GMM, rows: Any) -> Any:
    """Whether there are rows enough for every component. If not, it is no fault of a fit's to starve some."""
    return rows >= model.num_components * rows_needed(model.family, model.num_dimensions)


def starved(model: GMM, rows: Any) -> Any:
    """(K,) whether each component holds too few of these rows."""
    counts = model.weights * model.xp.asarray(rows, model.dtype)[..., None]
    return counts < rows_needed(model.family, model.num_dimensions)


def collapsed(model: GMM, rows: Any, floor: Any) -> Any:
    """(K,) whether each component is starved, or lies at the floor in every direction."""
    return starved(model, rows) | (floored_directions(model, floor) == model.num_dimensions)


def starved_gain(model: GMM, rows: Any) -> Any:
    """The mean log-likelihood that starved components gain over being as wide as the whole mixture.

    Without it, such a component pays only if its rows are remote from all the others.
    """
    xp, few = model.xp, starved(model, rows)

    def gain() -> Array:
        spreads = column_variances(model) + (model.means - weighted_mean(model, model.means)) ** 2
        gains = xp.maximum(xp.log(weighted_mean(model, spreads)).sum(-1) / 2 - log_volumes(model), 0)
        return xp.where(few, model.weights * gains, 0).sum(-1)

    return cond(any_in_batch(few.any()), gain, lambda: xp.zeros_like(model.weights[..., 0]))


def avoidable_gain(model: GMM, rows: Any) -> Any:
    """``starved_gain``, where there is room for every component."""
    return model.xp.where(has_room(model, rows), starved_gain(model, rows), 0)


def floored_gain(model: GMM, floor: Any) -> float:
    """The mean log-likelihood that rows gain by lying on one value, not over what was rounded to it."""
    return float(model.weights @ floored_directions(model, floor)) / 2


def coarse_cell_gain(model: GMM, floor: Any, values: Callable[[int], Any]) -> float:
    """What components on one value gain where the values are further apart than the column's finest step.

    Logarithms of counts are so. ``values`` gives a column's different values, in order.
    """
    gain = 0.0
    for k, column in np.argwhere(AT_THE_FLOOR * column_variances(model) <= floor):
        mean, step, own = float(model.means[k, column]), math.sqrt(12 * floor[column]), values(column)
        below, above = np.searchsorted(own, [mean - step / 2, mean + step / 2])
        if gaps := [abs(value - mean) for value in (*own[:below][-1:], *own[above:][:1])]:
            gain += float(model.weights[k]) * max(0, math.log(np.mean(gaps) / step))
    return gain


@jitted()
def fitness(stats: Stats) -> Array:
    """The mean log-likelihood, less what any component gains by collapsing on too few rows.

    It is what a search should compare its models by. Outside a fit it is simply the likelihood.
    """
    if stats.rows is None:
        return stats.log_likelihood
    return stats.log_likelihood - avoidable_gain(stats.model, stats.rows)
