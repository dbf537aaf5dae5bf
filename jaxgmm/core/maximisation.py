"""From statistics to a model: maximum likelihood, and maximum a posteriori."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgmm.core.floors import clamp, with_covariance
from jaxgmm.core.geometry import (
    along_axes,
    diagonal_matrices,
    from_axes,
    inverse_axes,
    log_peaks,
    outer,
)
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import jitted, keeps_float64, matmul
from jaxgmm.core.statistics import Stats, safe_counts, within_scatter

PARAMETERS = ("means", "variances", "weights")


@jitted()
def m_step(stats: Stats, floor: Array | float | None = None) -> GMM:
    """The likeliest model for these statistics, in the same family and with any shared axes kept.

    ``floor`` is the least variance: a number, or one for each column. It defaults to the floor of the fit
    that measured the statistics, if any. A component that no row chose keeps its shape, with no weight.
    """
    if stats.model.is_stack:
        return jax.vmap(lambda member: m_step(member, floor))(stats)
    floor = stats.floor if floor is None else floor
    old, counts, empty = stats.model, safe_counts(stats), (stats.counts <= 0)[:, None]
    shift = stats.first / counts
    squares = jnp.where(empty, old.variances, stats.second / counts)
    model = old.replace(weights=stats.counts / stats.counts.sum(), means=old.means + from_axes(old, shift))
    if old.covariance == "tied":
        return with_covariance(model, within_scatter(stats), matmul(model.weights, squares), floor)
    if old.covariance == "full":
        if stats.full is None:
            raise ValueError('a full model needs statistics from e_step(..., moments="full")')
        matrix = stats.full / counts[:, :, None] - outer(shift, shift)
        matrix = jnp.where(empty[:, :, None], diagonal_matrices(old.variances), matrix)
        return with_covariance(model, matrix, squares, floor)
    # After a long move the difference is only rounding; the next step measures it from close by.
    variances = jnp.maximum(squares - shift**2, 4 * jnp.finfo(old.dtype).eps * lax.stop_gradient(squares))
    return clamp(model.replace(variances=variances), floor)


@keeps_float64
def map_step(stats: Stats, relevance: float = 12.0, update: Sequence[str] = PARAMETERS) -> GMM:
    """Maximum a posteriori adaptation of ``stats.model`` (Reynolds, Quatieri and Dunn, 2000).

    Each component moves towards the data by ``count / (count + relevance)``. ``update`` names the
    parameters that may move: any of "means", "variances" and "weights".
    """
    chosen = (update,) if isinstance(update, str) else tuple(update)
    if unknown := set(chosen) - set(PARAMETERS):
        raise ValueError(f"update may name {', '.join(PARAMETERS)}; got {min(unknown)!r}")
    return _map_step(stats, relevance, chosen)


@jitted("update")
def _map_step(stats: Stats, relevance: float, update: tuple[str, ...]) -> GMM:
    if stats.model.is_stack:
        return jax.vmap(lambda member: _map_step(member, relevance, update))(stats)
    prior = stats.model
    # The prior counts as `relevance` rows a component, spread exactly as that component is.
    spread = relevance * prior.variances
    pooled = stats.replace(
        counts=stats.counts + relevance,
        first=stats.first if "means" in update else jnp.zeros_like(stats.first),
        second=stats.second + spread,
        scatter=None if stats.scatter is None else stats.scatter + jnp.diag(spread.sum(0)),
        full=None if stats.full is None else stats.full + diagonal_matrices(spread),
    )
    if "variances" in update:
        model = m_step(pooled)
    else:
        model = prior.replace(means=prior.means + from_axes(prior, pooled.first / safe_counts(pooled)))
    trust = stats.counts / safe_counts(pooled)[:, 0]
    weights = trust * stats.counts / stats.total_weight + (1 - trust) * prior.weights
    return model.replace(weights=weights / weights.sum() if "weights" in update else prior.weights)


@jitted()
def expected_log_likelihood(stats: Stats, model: GMM) -> Array:
    """EM's auxiliary function: the mean of log(weight * density) under the measured responsibilities.

    At ``model = stats.model`` its gradient is the log-likelihood's, so a gradient costs one E-step.
    Axes other than those measured need ``moments="full"``, or ``"scatter"`` for a ``tied`` model.
    """
    if stats.model.is_stack or model.is_stack:
        axes = tuple(0 if part.is_stack else None for part in (stats.model, model))
        return jax.vmap(expected_log_likelihood, axes)(stats, model)
    old, counts = stats.model, stats.counts[:, None]
    move, first, second = along_axes(model, model.means - old.means), stats.first, stats.second
    products = stats.full
    if old.covariance == "tied" and stats.scatter is not None:
        products = stats.scatter[None] / len(counts)  # tied variances weigh every component's sums alike
    if model.axes is not None and products is not None:
        turn = matmul(inverse_axes(old), model.axes)
        first, second = matmul(first[:, None, :], turn)[:, 0], (matmul(products, turn) * turn).sum(-2)
    distances = (second - 2 * move * first + counts * move**2) / model.variances
    peaks = stats.counts * jnp.where(stats.counts > 0, log_peaks(model), 0)
    return (peaks.sum() - distances.sum() / 2) / stats.total_weight
