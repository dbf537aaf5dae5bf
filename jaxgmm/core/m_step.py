"""From statistics to a model: maximum likelihood, and maximum a posteriori."""

from collections.abc import Sequence

from jax import Array

from jaxgmm.core.floors import AT_THE_FLOOR, resolved_floor
from jaxgmm.core.geometry import (
    along_axes,
    column_variances,
    for_each_component,
    from_axes,
    inverse_axes,
    log_normalisers,
)
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, safe_counts
from jaxgmm.runtime.arrays import any_in_batch, cond, is_traced, matmul, vmap
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import diagonal_matrices

PARAMETERS = ("means", "variances", "weights")


@jitted()
def m_step(stats: Stats, floor: Array | float | None = None) -> GMM:
    """The likeliest model for these statistics, in the same family and with any shared axes kept.

    ``floor`` is the least variance: a number, or one for each column. It defaults to the floors of the fit
    that measured the statistics, if any. A component that no row chose keeps its shape, with no weight.
    """
    if floor is not None or stats.floor is None or stats.column_floor is None:
        return _maximised(stats, stats.floor if floor is None else floor)
    return _maximised_above_floors(stats, stats.floor, stats.column_floor)


def _maximised_above_floors(stats: Stats, floor: Array, column_floor: Array) -> GMM:
    """With ``floor`` in every direction, and ``column_floor`` on the marginal variances alone."""
    old = stats.model
    both = old.xp.maximum(floor[..., None, :], column_floor)
    if old.axes is None:
        return _maximised(stats, both)
    if old.covariance in ("full", "tied") or old.family.learnt_axes:
        return _maximised(stats.above_floor(), floor)
    # Components that pool a volume or a shape may be wide enough together, so that only the fit can tell.
    plain = _maximised(stats, floor)
    variances = column_variances(plain)
    deficits = old.xp.where(variances < AT_THE_FLOOR * column_floor, column_floor - variances, 0)

    def held_up() -> GMM:
        if old.family.own_axes:
            return _maximised(stats.widened(deficits), floor)
        # Shared axes would turn to follow widened statistics, and lose likelihood by it.
        return _maximised(stats, old.xp.where(deficits > 0, both, floor[..., None, :]))

    return cond(any_in_batch((deficits > 0).any()), held_up, lambda: plain)


def _maximised(stats: Stats, floor: Array | float | None) -> GMM:
    old, counts = stats.model, safe_counts(stats)
    shift = stats.first / counts
    squares = old.xp.where((stats.counts > 0)[..., None], stats.second / counts, old.variances)
    weights = stats.counts / stats.counts.sum(-1, keepdims=True)
    model = old.replace(weights=weights, means=old.means + from_axes(old, shift))
    return old.family.maximise(model, stats, shift, squares, resolved_floor(model, floor))


def map_step(stats: Stats, relevance: float = 12.0, update: Sequence[str] = PARAMETERS) -> GMM:
    """Maximum a posteriori adaptation of ``stats.model`` (Reynolds, Quatieri and Dunn, 2000).

    Each component moves towards the data by ``count / (count + relevance)``. ``update`` names the
    parameters that may move: any of "means", "variances" and "weights".
    """
    chosen = (update,) if isinstance(update, str) else tuple(update)
    if unknown := set(chosen) - set(PARAMETERS):
        raise ValueError(f"update may name {', '.join(PARAMETERS)}; got {min(unknown)!r}")
    return _map_step(stats, relevance, update=chosen)


@jitted("update")
def _map_step(stats: Stats, relevance: float, update: tuple[str, ...]) -> GMM:
    prior = stats.model
    relevance = prior.xp.asarray(relevance, prior.dtype)
    # The prior counts as `relevance` rows a component, spread exactly as that component is.
    spread = relevance * prior.variances
    pooled = stats.replace(
        counts=stats.counts + relevance,
        first=stats.first if "means" in update else 0 * stats.first,
        second=stats.second + spread,
        scatter=None if stats.scatter is None else stats.scatter + diagonal_matrices(spread.sum(-2)),
        full=None if stats.full is None else stats.full + diagonal_matrices(spread),
    )
    if "variances" in update:
        model = m_step(pooled)
    else:
        model = prior.replace(means=prior.means + from_axes(prior, pooled.first / safe_counts(pooled)))
    trust = stats.counts / safe_counts(pooled)[..., 0]
    weights = trust * stats.counts / stats.total_weight[..., None] + (1 - trust) * prior.weights
    return model.replace(
        weights=weights / weights.sum(-1, keepdims=True) if "weights" in update else prior.weights
    )


@jitted()
def expected_log_likelihood(stats: Stats, model: GMM) -> Array:
    """EM's auxiliary function: the mean of log(weight * density) under the measured responsibilities.

    At ``model = stats.model`` its gradient is the log-likelihood's, so a gradient costs one E-step.
    Axes other than those measured need ``moments="full"``, or ``"scatter"`` for a ``tied`` model. Without
    them it raises ``ValueError``; under tracing, where axes cannot be compared beforehand, it gives NaN.
    """
    if stats.model.is_stack and model.is_stack:
        return vmap(expected_log_likelihood, stats, model)
    if stats.model.is_stack:
        return vmap(lambda own: expected_log_likelihood(own, model), stats)
    if model.is_stack:
        return vmap(lambda own: expected_log_likelihood(stats, own), model)
    move = along_axes(model, model.means - stats.model.means)
    first, second = _moments_along(stats, model)
    distances = (second - 2 * move * first + stats.counts[:, None] * move**2) / model.variances
    peaks = stats.counts * model.xp.where(stats.counts > 0, log_normalisers(model), 0)
    return (peaks.sum() - distances.sum() / 2) / stats.total_weight


def _moments_along(stats: Stats, model: GMM) -> tuple[Array, Array]:
    """(K, D) the first and second moments, turned from the axes that measured them to the model's."""
    xp, old = model.xp, stats.model
    if old.axes is None and model.axes is None:
        return stats.first, stats.second
    identity = xp.eye(model.num_dimensions, dtype=model.dtype)[None]
    axes = identity if model.axes is None else for_each_component(model, model.axes)
    products = stats.full
    if products is None and stats.scatter is not None and model.family.one_covariance:
        products = stats.scatter[None] / model.num_components  # one covariance weighs all components alike
    if products is not None:
        turn = axes if old.axes is None else matmul(for_each_component(old, inverse_axes(old)), axes)
        return matmul(stats.first[:, None], turn)[:, 0], (matmul(products, turn) * turn).sum(-2)
    same = xp.all(axes == (identity if old.axes is None else for_each_component(old, old.axes)))
    if not is_traced(same) and not same:
        raise ValueError(
            f"these statistics lack the products of columns that a {model.covariance} model with other axes "
            'needs: measure them with e_step(..., moments="full")'
        )
    return stats.first, xp.where(same, stats.second, xp.nan)
