"""Common principal axes (Yuo and Wang): the within-class scatter's eigenvectors."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgmm.core.geometry import inverse_axes, outer
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import jitted, matmul
from jaxgmm.core.statistics import Stats, safe_counts, within_scatter


@jitted()
def principal_axes(stats: Stats) -> Array:
    """(D, D) the eigenvectors, as columns, of the scatter about the components' new means.

    They are in the data's coordinates, widest first, each with its largest entry positive.
    ``stats`` must come from ``e_step(..., moments="scatter")``.
    """
    model = stats.model
    if model.is_stack:
        return jax.vmap(principal_axes)(stats)
    if model.covariance == "full" and stats.full is not None:
        scatter = stats.full - outer(stats.first, stats.first / safe_counts(stats))
    else:
        scatter = within_scatter(stats)
    if model.axes is not None:
        inverse = inverse_axes(model)
        scatter = matmul(inverse.mT, matmul(scatter, inverse))
    axes = jnp.linalg.eigh(scatter.reshape(-1, *scatter.shape[-2:]).sum(0))[1][:, ::-1]
    return jnp.where((axes.max(0) >= -axes.min(0))[None], axes, -axes)


@jitted()
def rotate(model: GMM, axes: Array) -> GMM:
    """The ``common-axes`` model along these orthogonal (D, D) axes.

    Means stay where they are. Each component's variances become the diagonal of its covariance
    along the new axes.
    """
    axes = jnp.asarray(axes, model.dtype)
    if model.is_stack:
        return jax.vmap(rotate, (0, 0 if axes.ndim > 2 else None))(model, axes)
    if axes.shape != (model.num_dimensions,) * 2:
        raise ValueError(f"axes must have shape {(model.num_dimensions,) * 2}; got {axes.shape}")
    turn = axes if model.axes is None else matmul(inverse_axes(model), axes)
    variances = matmul(model.variances[:, None, :], turn**2)[:, 0]
    return model.replace(variances=variances, axes=axes, covariance="common-axes")
