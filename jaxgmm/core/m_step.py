"""The M-step: from sufficient statistics to a model, by maximum likelihood or maximum a posteriori."""

import operator
from collections.abc import Sequence

import jax
from jax import Array

from jaxgmm.core.factors import log_volume_ratios
from jaxgmm.core.floors import AT_THE_FLOOR, resolved_floor
from jaxgmm.core.geometry import (
    along_axes,
    column_variances,
    for_each_component,
    from_axes,
    inverse_axes,
    log_normalisers,
    times_each,
)
from jaxgmm.core.model import GMM, as_full
from jaxgmm.core.statistics import Stats, expected_statistics, factor_moments, safe_counts, same_model
from jaxgmm.runtime.arrays import any_in_batch, cond, is_traced, matmul, vmap
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import diagonals, outer

PARAMETERS = ("means", "variances", "weights")


@jitted()
def m_step(stats: Stats, floor: Array | float | None = None) -> GMM:
    r"""The likeliest model for these statistics, in the same family.

    With the statistics :math:`N_k, F_k, S_k` of ``e_step``, which lie along the axes :math:`A_k` about the
    old means, and the shift :math:`d_k = F_k / N_k`, it is

    .. math:: \pi_k = \frac{N_k}{\sum_j N_j}, \quad \mu_k \leftarrow \mu_k + d_k A_k^{-1}, \quad
        A_k^T \Sigma_k A_k = \frac{S_k}{N_k} - d_k d_k^T.

    The family then constrains the covariances (``families/``). Axes that a trainer has learnt are kept. A
    component with no occupancy keeps its shape, and gets no weight.

    Args:
        stats: the sufficient statistics of a model or a stack.
        floor: the least variance: a number, or (D,). By default, the floors of the fit that gave the
            statistics.

    Returns:
        The updated model or stack.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> stats = jaxgmm.e_step(model, [[1.0], [3.0]])
        >>> updated = jaxgmm.m_step(stats)
        >>> updated.means.tolist(), updated.variances.tolist()
        ([[2.0]], [[1.0]])

    References:
        Celeux and Govaert, "Gaussian parsimonious clustering models", 1995.
    """
    if floor is not None or stats.floor is None or stats.column_floor is None:
        return _maximised(stats, stats.floor if floor is None else floor)
    return _maximised_above_floors(stats, stats.floor, stats.column_floor)


def _maximised(stats: Stats, floor: Array | float | None) -> GMM:
    old, counts = stats.model, safe_counts(stats)
    weights = stats.counts / stats.counts.sum(-1, keepdims=True)
    shift = stats.first / counts
    means = old.means + from_axes(old, shift)
    is_occupied = (stats.counts > 0)[..., None]
    mean_squares = old.xp.where(is_occupied, stats.second / counts, old.variances)

    model = old.replace(weights=weights, means=means)
    return old.family.maximise(model, stats, shift, mean_squares, resolved_floor(model, floor))


def _maximised_above_floors(stats: Stats, floor: Array, column_floor: Array) -> GMM:
    """With ``floor`` in every direction, and ``column_floor`` on the marginal variances alone."""
    old = stats.model
    both = old.xp.maximum(floor[..., None, :], column_floor)
    if old.is_diagonal:
        return _maximised(stats, both)
    if old.covariance in ("full", "tied", "low-rank") or old.family.learnt_axes:
        return _maximised(stats.above_floor(), floor)
    # Components that pool a volume or a shape may be wide enough together, so that only the fit can tell.
    plain = _maximised(stats, floor)
    variances = column_variances(plain)
    deficits = old.xp.where(variances < AT_THE_FLOOR * column_floor, column_floor - variances, 0)

    def held_up() -> GMM:
        if old.family.own_axes:
            return _maximised(stats.with_noise(deficits), floor)
        # Shared axes would rotate to follow regularised statistics, and lose likelihood by it.
        return _maximised(stats, old.xp.where(deficits > 0, both, floor[..., None, :]))

    return cond(any_in_batch((deficits > 0).any()), held_up, lambda: plain)


def map_step(stats: Stats, relevance: float = 12.0, update: Sequence[str] = PARAMETERS) -> GMM:
    r"""Maximum a posteriori (MAP) adaptation of ``stats.model`` to the rows of its statistics.

    Each component's mean, second moment and weight move towards the rows' own by the fraction
    :math:`\alpha_k = N_k / (N_k + r)`, for an occupancy :math:`N_k` and a relevance factor r.

    Args:
        stats: the sufficient statistics under the prior model, such as a universal background model (UBM).
        relevance: r, the occupancy at which a component moves half-way.
        update: the parameters that may move: any of "means", "variances" and "weights".

    Returns:
        The adapted model or stack.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> stats = jaxgmm.e_step(model, [[1.0], [3.0]])
        >>> jaxgmm.map_step(stats, relevance=2).means.tolist()
        [[1.0]]

    References:
        Reynolds, Quatieri and Dunn, "Speaker verification using adapted Gaussian mixture models", 2000.
    """
    chosen = (update,) if isinstance(update, str) else tuple(update)
    if unknown := set(chosen) - set(PARAMETERS):
        raise ValueError(f"update may name {', '.join(PARAMETERS)}; got {min(unknown)!r}")
    if "variances" in chosen and stats.second is None:
        raise ValueError("these statistics have no second moments, so update cannot name the variances")
    return _map_step(stats, relevance, update=chosen)


@jitted("update")
def _map_step(stats: Stats, relevance: float, update: tuple[str, ...]) -> GMM:
    prior = stats.model
    relevance = prior.xp.asarray(relevance, prior.dtype)
    pooled_counts = stats.counts + relevance
    pooled_counts = prior.xp.where(pooled_counts > 0, pooled_counts, 1)
    first = stats.first if "means" in update else 0 * stats.first
    if "variances" in update:
        model = m_step(_with_prior_rows(stats, relevance).replace(first=first))
    else:
        model = prior.replace(means=prior.means + from_axes(prior, first / pooled_counts[..., None]))
    alpha = stats.counts / pooled_counts
    weights = alpha * stats.counts / stats.total_weight[..., None] + (1 - alpha) * prior.weights
    return model.replace(
        weights=weights / weights.sum(-1, keepdims=True) if "weights" in update else prior.weights
    )


def _with_prior_rows(stats: Stats, rows: float) -> Stats:
    """With so many more rows for each component, spread exactly as that component is."""
    prior = stats.model
    moments = "full" if stats.full is not None else "diagonal" if stats.scatter is None else "scatter"
    each = expected_statistics(prior.replace(weights=prior.xp.full_like(prior.weights, rows)), moments)
    return stats.replace(**jax.tree.map(operator.add, stats.accumulator, each.accumulator)._asdict())


@jitted()
def expected_log_likelihood(stats: Stats, model: GMM) -> Array:
    r"""EM's auxiliary function, as a mean over the rows.

    .. math:: Q(\theta) = \frac{1}{N} \sum_{n, k} r_{nk} \log \pi_k N(x_n; \mu_k, \Sigma_k)

    At ``model = stats.model`` its gradient is the log-likelihood's, so a gradient costs one E-step.

    A ``low-rank`` model other than ``stats.model`` needs ``moments="full"`` too. While tracing it gets
    instead the auxiliary function with the factors latent: a lower bound, with the same value and gradient at
    ``stats.model``.

    Args:
        stats: the sufficient statistics that the responsibilities :math:`r_{nk}` gave.
        model: the parameters :math:`\theta`. For other axes than the E-step's, the statistics must have
            ``moments="full"``, or ``"scatter"`` for a ``tied`` model.

    Returns:
        A number; or (S,), if either argument is a stack.

    Raises:
        ValueError: if the statistics lack those moments. Under ``jit`` the result is NaN instead.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> stats = jaxgmm.e_step(model, [[1.0], [3.0]])
        >>> round(float(jaxgmm.expected_log_likelihood(stats, jaxgmm.m_step(stats))), 3)
        -1.419
    """
    if stats.model.is_stack and model.is_stack:
        return vmap(expected_log_likelihood, stats, model)
    if stats.model.is_stack:
        return vmap(lambda own: expected_log_likelihood(own, model), stats)
    if model.is_stack:
        return vmap(lambda own: expected_log_likelihood(stats, own), model)
    if model.loadings is not None and stats.full is None:
        return _with_latent_factors(stats, model)
    model = model if model.loadings is None else as_full(model)
    move = along_axes(model, model.means - stats.model.means)
    first, second = _moments_along(stats, model)
    distances = (second - 2 * move * first + stats.counts[:, None] * move**2) / model.variances
    normalisers = stats.counts * model.xp.where(stats.counts > 0, log_normalisers(model), 0)
    return (normalisers.sum() - distances.sum() / 2) / stats.total_weight


def _with_latent_factors(stats: Stats, model: GMM) -> Array:
    """The noise's expected log-density, less the divergence of the factors' posteriors from their prior."""
    if stats.model.rank != model.rank or not same_model(stats.model, model):
        raise ValueError(
            "these statistics lack the products of columns that another low-rank model needs: "
            'compute them with e_step(..., moments="full")'
        )
    xp, moments, counts = model.xp, factor_moments(stats), safe_counts(stats)
    shift = stats.first / counts
    cross = moments.cross - outer(shift, moments.means)
    assert model.loadings is not None
    explained = (model.loadings * (2 * cross - matmul(model.loadings, moments.covariances))).sum(-1)
    bias = stats.model.means - model.means + shift - times_each(moments.means, model.loadings.mT)
    distances = ((stats.second / counts - shift**2 - explained + bias**2) / model.variances).sum(-1)

    squares = diagonals(moments.covariances) + moments.means**2
    divergences = (squares - 1).sum(-1) / 2 + log_volume_ratios(stats.model)
    each = log_normalisers(model.replace(loadings=None)) - distances / 2 - divergences
    return (stats.counts * xp.where(stats.counts > 0, each, 0)).sum() / stats.total_weight


def _moments_along(stats: Stats, model: GMM) -> tuple[Array, Array]:
    """(K, D) the first and second moments, rotated from the E-step's axes to the model's."""
    xp, old = model.xp, stats.model
    if old.axes is None and model.axes is None:
        return stats.first, stats.second
    identity = xp.eye(model.num_dimensions, dtype=model.dtype)[None]
    axes = identity if model.axes is None else for_each_component(model, model.axes)
    products = stats.full
    if products is None and stats.scatter is not None and model.family.one_covariance:
        products = stats.scatter[None] / model.num_components  # one covariance weighs all components alike
    if products is not None:
        rotation = axes if old.axes is None else matmul(for_each_component(old, inverse_axes(old)), axes)
        return matmul(stats.first[:, None], rotation)[:, 0], (matmul(products, rotation) * rotation).sum(-2)
    same = xp.all(axes == (identity if old.axes is None else for_each_component(old, old.axes)))
    if not is_traced(same) and not same:
        raise ValueError(
            f"these statistics lack the products of columns that a {model.covariance} model with other axes "
            'needs: compute them with e_step(..., moments="full")'
        )
    return stats.first, xp.where(same, stats.second, xp.nan)
