"""Moving a model into another covariance family."""

import math
from typing import Any

from jaxgmm.core.factors import regressions
from jaxgmm.core.families import family_named
from jaxgmm.core.geometry import column_variances, covariance_roots, covariances, for_each_component
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, as_full, in_family, with_rank
from jaxgmm.core.statistics import expected_statistics
from jaxgmm.runtime.arrays import matmul
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import diagonals, eigh

PROJECTION_STEPS = 10  # the M-steps of some families iterate


@jitted("covariance", "rank")
def project(model: GMM, *, covariance: str, rank: int | None = None) -> GMM:
    r"""The nearest model in another covariance family, such as to start a fit in that family.

    The weights and means stay. M-steps on the statistics that the model expects lower

    .. math:: \sum_k \pi_k \operatorname{KL}(N(\mu_k, \Sigma_k) \,\|\, N(\mu_k, \Sigma'_k)).

    Args:
        model: one model.
        covariance: one of the fourteen codes, or its name, or "low-rank". It is static.
        rank: the number of factors, for "low-rank". It is static too.

    Returns:
        A model of that family.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0, 0.0]], [[1.0, 3.0]])
        >>> jaxgmm.project(model, covariance="spherical").variances.tolist()
        [[2.0, 2.0]]
    """
    family = family_named(covariance)
    if model.family == family and rank in (None, model.rank):
        return model
    if rank is None and family.has_loadings:
        raise ValueError('covariance="low-rank" needs a rank here, such as rank=5')
    if rank is not None and not family.has_loadings:
        raise ValueError(f'rank goes with covariance="low-rank", not {covariance!r}')
    if rank is not None:
        return _low_rank(model, rank)
    if family.learnt_axes:
        raise ValueError(f"only a trainer learns {covariance!r} axes; start that trainer from a 'diag' model")
    if model.loadings is not None and family.name == "full":
        return as_full(model)
    diagonal = model.replace(variances=column_variances(model), axes=None, loadings=None)
    nearest = in_family(diagonal, family.name)
    scatters = None if nearest.axes is None else model.weights[..., None, None] * covariances(model)
    for _ in range(PROJECTION_STEPS):
        stats = expected_statistics(nearest, "diagonal").replace(floor=None)
        if nearest.axes is None:
            stats = stats.replace(second=model.weights[..., None] * diagonal.variances)
        else:
            axes = for_each_component(nearest, nearest.axes)
            full = matmul(axes.mT, matmul(scatters, axes))
            stats = stats.replace(second=diagonals(full), full=full)
        nearest = m_step(stats)
    return nearest


def _low_rank(model: GMM, rank: int) -> GMM:
    """From the principal components of each correlation matrix. Only a model with axes needs that whole."""
    xp, variances, weights = model.xp, column_variances(model), model.weights[..., None]
    own: Any
    if model.axes is None:
        noise, own = model.variances, with_rank(model, max(model.rank, 1)).loadings
        some_columns = xp.eye(model.num_dimensions, rank, dtype=model.dtype)[None] * xp.sqrt(noise)[..., None]
        spanning = xp.concatenate([own, some_columns], axis=-1)
    else:
        noise, own = 0 * variances, covariance_roots(model).mT
        spanning = xp.broadcast_to(own, (*variances.shape, own.shape[-1]))
    directions = eigh(matmul(spanning.mT, spanning / variances[..., None]))[1][..., -rank:]
    loadings = matmul(spanning, directions) / math.sqrt(2)

    nearest = model.replace(variances=variances / 2, axes=None, loadings=loadings, covariance="low-rank")
    for _ in range(PROJECTION_STEPS):
        slopes = regressions(nearest)
        cross = noise[..., None] * slopes + matmul(own, matmul(own.mT, slopes))
        stats = expected_statistics(nearest, "diagonal")
        nearest = m_step(
            stats.replace(second=weights * variances, cross=weights[..., None] * cross, floor=None)
        )
    return with_rank(nearest, rank)
