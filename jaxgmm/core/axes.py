"""Common principal axes (Yuo and Wang): the within-class scatter's eigenvectors."""

from jax import Array

from jaxgmm.core.backend import matmul
from jaxgmm.core.compilation import jitted
from jaxgmm.core.geometry import inverse_axes, times_each
from jaxgmm.core.linalg import eigh, outer
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, safe_counts, within_scatter


@jitted()
def principal_axes(stats: Stats) -> Array:
    """(D, D) the eigenvectors, as columns, of the scatter about the components' new means.

    They are in the data's coordinates, widest first, each with its largest entry positive.
    ``stats`` must come from ``e_step(..., moments="scatter")``.
    """
    model = stats.model
    if model.family.own_axes and stats.full is not None:
        scatter = stats.full - outer(stats.first, stats.first / safe_counts(stats))
    else:
        scatter = within_scatter(stats)
    if model.axes is not None:
        inverse = inverse_axes(model)
        scatter = matmul(inverse.mT, matmul(scatter, inverse))
    axes = eigh(scatter.sum(-3) if model.family.own_axes else scatter)[1][..., ::-1]
    return model.xp.where(axes.max(-2, keepdims=True) >= -axes.min(-2, keepdims=True), axes, -axes)


@jitted()
def rotate(model: GMM, axes: Array) -> GMM:
    """The ``common-axes`` model along these orthogonal (D, D) axes.

    Means stay where they are. Each component's variances become the diagonal of its covariance
    along the new axes.
    """
    axes, square = model.xp.asarray(axes, model.dtype), (model.num_dimensions,) * 2
    if axes.shape not in (square, model.weights.shape[:-1] + square):
        raise ValueError(f"axes must have shape {square}; got {axes.shape}")
    turn = axes = model.xp.broadcast_to(axes, model.weights.shape[:-1] + square)
    if model.axes is not None:
        turn = matmul(inverse_axes(model), axes[..., None, :, :] if model.family.own_axes else axes)
    return model.replace(variances=times_each(model.variances, turn**2), axes=axes, covariance="common-axes")
