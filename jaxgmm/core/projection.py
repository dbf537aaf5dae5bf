"""Moving a model into another covariance family."""

from jaxgmm.core.factors import regressions
from jaxgmm.core.families import family_named
from jaxgmm.core.geometry import column_variances, covariances, for_each_component
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.statistics import expected_statistics
from jaxgmm.runtime.arrays import matmul
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import diagonals, eigh, outer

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
    if family.has_loadings != (rank is not None):
        raise ValueError(
            f'rank goes with covariance="low-rank", which needs one here; got {covariance!r} and {rank}'
        )
    if rank is not None:
        return _low_rank(model, rank)
    if family.learnt_axes:
        raise ValueError(f"only a trainer learns {covariance!r} axes; start that trainer from a 'diag' model")
    scatters = model.weights[..., None, None] * covariances(model)
    nearest = in_family(
        model.replace(variances=column_variances(model), axes=None, loadings=None), family.name
    )
    for _ in range(PROJECTION_STEPS):
        full = scatters
        if nearest.axes is not None:
            axes = for_each_component(nearest, nearest.axes)
            full = matmul(axes.mT, matmul(scatters, axes))
        stats = expected_statistics(nearest, "diagonal")
        nearest = m_step(stats.replace(second=diagonals(full), full=full, floor=None))
    return nearest


def _low_rank(model: GMM, rank: int) -> GMM:
    """From the principal components of each correlation matrix."""
    xp, matrices, variances = model.xp, covariances(model), column_variances(model)
    stds = xp.sqrt(variances)
    values, vectors = eigh(matrices / outer(stds, stds))
    loadings = stds[..., None] * vectors[..., -rank:] * xp.sqrt(values[..., None, -rank:] / 2)
    nearest = model.replace(variances=variances / 2, axes=None, loadings=loadings, covariance="low-rank")
    weights = model.weights[..., None]
    for _ in range(PROJECTION_STEPS):
        cross = weights[..., None] * matmul(matrices, regressions(nearest))
        stats = expected_statistics(nearest, "diagonal")
        nearest = m_step(stats.replace(second=weights * variances, cross=cross, floor=None))
    return nearest
