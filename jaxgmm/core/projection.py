"""Moving a model into another covariance family."""

from jaxgmm.core.families import family_named
from jaxgmm.core.geometry import column_variances, covariances, for_each_component
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.statistics import expected_statistics
from jaxgmm.runtime.arrays import matmul
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import diagonals

PROJECTION_STEPS = 10  # the M-steps of some families iterate


@jitted("covariance")
def project(model: GMM, *, covariance: str) -> GMM:
    r"""The nearest model in another covariance family, such as to start a fit in that family.

    The weights and means stay. M-steps on the statistics that the model expects lower

    .. math:: \sum_k \pi_k \operatorname{KL}(N(\mu_k, \Sigma_k) \,\|\, N(\mu_k, \Sigma'_k)).

    Args:
        model: one model.
        covariance: one of the fourteen codes, or its name. It is static.

    Returns:
        A model of that family.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0, 0.0]], [[1.0, 3.0]])
        >>> jaxgmm.project(model, covariance="spherical").variances.tolist()
        [[2.0, 2.0]]
    """
    family = family_named(covariance)
    if model.family == family:
        return model
    if family.learnt_axes:
        raise ValueError(f"only a trainer learns {covariance!r} axes; start that trainer from a 'diag' model")
    scatters = model.weights[..., None, None] * covariances(model)
    nearest = in_family(model.replace(variances=column_variances(model), axes=None), family.name)
    for _ in range(PROJECTION_STEPS):
        full = scatters
        if nearest.axes is not None:
            axes = for_each_component(nearest, nearest.axes)
            full = matmul(axes.mT, matmul(scatters, axes))
        stats = expected_statistics(nearest, "diagonal")
        nearest = m_step(stats.replace(second=diagonals(full), full=full, floor=None))
    return nearest
