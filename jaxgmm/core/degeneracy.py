"""Comparing candidate models fairly, when some have degenerate components.

A mixture's likelihood is unbounded: a component can narrow on to a few rows, or on to one rounded value. So
restarts, populations and ``select`` all score a candidate as if none of its components were narrower than
the data can resolve. A sound model is that wide already, and keeps its likelihood.
"""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxgmm.core.factors import column_precisions
from jaxgmm.core.families import Family
from jaxgmm.core.geometry import column_variances, diagonal_along_axes, weighted_mean
from jaxgmm.core.m_step import expected_log_likelihood
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.statistics import Stats
from jaxgmm.runtime.arrays import any_in_batch, cond
from jaxgmm.runtime.dispatch import jitted


def rows_needed(family: Family, dims: int, rank: int = 0) -> float:
    """One more than it takes to span a component's covariance, less a half since counts are fractions."""
    return family.rows_to_span(dims) + rank + 0.5


def has_room(model: GMM, rows: Any) -> Any:
    """Whether there are rows enough for every component."""
    return rows >= model.num_components * rows_needed(model.family, model.num_dimensions, model.rank)


def low_occupancy(model: GMM, rows: Any) -> Any:
    """(K,) whether each component holds too few of these rows to span its covariance."""
    occupancy = model.weights * model.xp.asarray(rows, model.dtype)[..., None]
    return occupancy < rows_needed(model.family, model.num_dimensions, model.rank)


def avoidably_low_occupancy(model: GMM, rows: Any) -> Any:
    """The same, among models of one size. Without room for every component, no candidate can do better."""
    return low_occupancy(model, rows) & model.xp.asarray(has_room(model, rows))[..., None]


def unsupported(model: GMM, rows: Any) -> Any:
    """The same, among models of different sizes. There a shared covariance can degenerate too.

    It does if the components average under three rows, since their means then use up most of the rows.
    """
    crowded = model.family.one_covariance and model.num_components > 1 and rows < 3 * model.num_components
    return low_occupancy(model, rows) | crowded


def resolvable_variances(model: GMM, resolutions: Any, too_few_rows: Array) -> Array:
    """(K, D) the least variance in each column that a component is given credit for.

    In a rounded column that is half a step, squared: a narrower Gaussian's densities, times the step, sum
    to more than 1 over the values. A component with too few rows has shown no width of its own, so it counts
    as wide as the whole mixture, and pays only if its rows are remote from all the others.

    Args:
        model: one model, or a stack.
        resolutions: (K, D) what the values near each mean were rounded to; 0 if they were not.
        too_few_rows: (K,) whether each component has low occupancy.
    """
    offsets = model.means - weighted_mean(model, model.means)
    mixture = weighted_mean(model, column_variances(model) + offsets**2)
    return model.xp.maximum((resolutions / 2) ** 2, model.xp.where(too_few_rows[..., None], mixture, 0))


def _unconstrained(model: GMM) -> GMM:
    """The same density, in the widest family that its statistics can evaluate."""
    if model.axes is None:
        return model.replace(covariance="diag")
    if model.family.learnt_axes:
        return model.replace(covariance="semi-tied")
    return model if model.family.one_covariance else in_family(model, "full")


def degeneracy_penalty(model: GMM, resolvable: Array, statistics: Callable[[], Stats]) -> Array:
    """The mean log-likelihood that the model loses when it is widened to ``resolvable`` in every direction.

    The loss is that of EM's auxiliary function. ``statistics`` gives the model's own, and is called only if
    some component may be too narrow.
    """
    if model.loadings is not None:
        return _low_rank_penalty(model, resolvable)
    xp = model.xp
    ratios = diagonal_along_axes(model, resolvable) / model.variances
    # With axes, their sum bounds the ratio in any direction.
    may_be_narrow = (ratios.max(-1) if model.axes is None else ratios.sum(-1)) > 1

    def loss() -> Array:
        stats, free = statistics(), _unconstrained(model)
        wider = free.family.clamp(free, resolvable)
        lost = expected_log_likelihood(stats, model) - expected_log_likelihood(stats, wider)
        return xp.where(may_be_narrow.any(-1), xp.maximum(lost, 0), 0)

    return cond(any_in_batch(may_be_narrow.any()), loss, lambda: xp.zeros_like(model.weights[..., 0]))


def _low_rank_penalty(model: GMM, resolvable: Array) -> Array:
    """Each column is widened by itself, from its variance given all the others."""
    ratios = model.xp.maximum(resolvable * column_precisions(model), 1)
    return (model.weights * (model.xp.log(ratios) + 1 / ratios - 1).sum(-1)).sum(-1) / 2


@jitted()
def fitness(stats: Stats) -> Array:
    """The mean log-likelihood, less what degenerate components gain by being narrower than the data resolves.

    It is what a search should compare its models by. Outside a fit it is simply the likelihood.

    Args:
        stats: the sufficient statistics of a model or a stack, as a trainer receives them.

    Returns:
        A number for each model; higher is better.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> round(float(jaxgmm.fitness(jaxgmm.e_step(model, [[0.0]]))), 3)
        -0.919
    """
    if stats.rows is None or stats.resolutions is None:
        return stats.log_likelihood
    model = stats.model
    too_few_rows = avoidably_low_occupancy(model, stats.rows)
    resolvable = resolvable_variances(model, stats.resolutions[..., None, :], too_few_rows)
    return stats.log_likelihood - degeneracy_penalty(model, resolvable, lambda: stats)
