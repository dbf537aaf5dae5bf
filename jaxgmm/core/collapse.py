"""Components that have collapsed, on too few rows or on one value, and what they gain by it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core.model import GMM
from jaxgmm.core.precision import jitted
from jaxgmm.core.statistics import Stats

AT_THE_FLOOR = 1.02  # times it


def rows_needed(covariance: str, dims: int) -> float:
    """One more than it takes to span a component's covariance, less a half since counts are fractions."""
    return {"tied": 0.0, "full": dims + 1.5}.get(covariance, 2.5)


def has_room(model: GMM, rows: Any) -> Any:
    """Whether there are rows enough for every component. If not, it is no fault of a fit's to starve some."""
    return rows >= model.num_components * rows_needed(model.covariance, model.num_dimensions)


def starved(model: GMM, rows: Any) -> Any:
    """(K,) whether each component holds too few of these rows."""
    return model.weights * rows < rows_needed(model.covariance, model.num_dimensions)


def starved_gain(model: GMM, rows: Any, xp: Any = jnp) -> Any:
    """The mean log-likelihood that starved components gain over being as wide as the whole mixture.

    Without it, such a component pays only if its rows are remote from all the others.
    """
    columns, log_volumes = model.variances, xp.log(model.variances).sum(1) / 2
    if model.axes is not None:
        axes = model.axes.reshape(-1, *model.axes.shape[-2:])
        columns = (model.variances[:, :, None] * xp.linalg.inv(axes) ** 2).sum(1)
        log_volumes = log_volumes - xp.linalg.slogdet(axes)[1]
    weights = model.weights[:, None]
    overall = (weights * (columns + (model.means - (weights * model.means).sum(0)[None]) ** 2)).sum(0)
    gains = xp.maximum(xp.log(overall).sum() / 2 - log_volumes, 0)
    return xp.where(starved(model, rows), model.weights * gains, 0).sum()


def floored_directions(model: GMM, floor: Any, xp: Any = jnp) -> Any:
    """(K,) in how many directions each component lies at the floor, or at the limit of its dtype."""
    resolution = (np.finfo(model.dtype).eps * model.means) ** 2
    lowest = xp.maximum(floor[None], resolution)
    if model.covariance == "spherical":
        lowest = lowest.max(1, keepdims=True)
    if model.axes is None:
        return (model.variances <= AT_THE_FLOOR * lowest).sum(1)
    axes = model.axes.reshape(-1, *model.axes.shape[-2:])
    roots = xp.sqrt(lowest)[:, :, None] * axes / xp.sqrt(model.variances)[:, None, :]
    exact = model.covariance in ("tied", "full")  # the others are held above the floor only along their axes
    shares = xp.linalg.svdvals(roots) ** 2 if exact else (roots**2).sum(1)
    return (AT_THE_FLOOR * shares >= 1).sum(1)


def floored_gain(model: GMM, floor: np.ndarray) -> float:
    """The mean log-likelihood that rows gain by lying on one value, not over what was rounded to it."""
    return float(model.weights @ floored_directions(model, floor, np)) / 2


@jitted()
def fitness(stats: Stats) -> Array:
    """The mean log-likelihood, less what any component gains by collapsing on too few rows.

    It is what a search should compare its models by. Outside a fit it is simply the likelihood.
    """
    if stats.model.is_stack:
        return jax.vmap(fitness)(stats)
    if stats.rows is None:
        return stats.log_likelihood
    gain = starved_gain(stats.model, stats.rows)
    return stats.log_likelihood - jnp.where(has_room(stats.model, stats.rows), gain, 0)
