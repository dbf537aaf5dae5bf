"""The within-class scatter matrix, its eigendecomposition, and rotating a model to its eigenvectors."""

from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.geometry import inverse_axes, times_each
from jaxgmm.core.model import GMM, check_orthogonal
from jaxgmm.core.statistics import Stats, safe_counts, within_scatter
from jaxgmm.runtime.arrays import is_traced, matmul
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import eigh, outer


@jitted()
def principal_axes(stats: Stats) -> Array:
    r"""Eigenvectors of the within-class scatter matrix.

    With responsibilities :math:`r_{nk}` and the updated means :math:`\mu_k`, that matrix is

    .. math:: S_w = \frac{1}{N} \sum_{n, k} r_{nk} (x_n - \mu_k)(x_n - \mu_k)^T.

    Args:
        stats: the sufficient statistics of a model or a stack, from ``e_step(..., moments="scatter")``.

    Returns:
        An orthogonal (D, D) matrix in the data's coordinates. Its columns are the eigenvectors, by falling
        eigenvalue, each with its largest entry positive.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0, 0.0]], [[1.0, 1.0]])
        >>> stats = jaxgmm.e_step(model, [[3.0, 4.0], [-3.0, -4.0]], moments="scatter")
        >>> print(jaxgmm.principal_axes(stats)[:, 0])
        [0.6 0.8]

    References:
        Yuo and Wang, "Gaussian mixture models with common principal axes", equations 15 and 21.
    """
    _, ascending = eigh(_scatter_in_data_coordinates(stats))
    axes = ascending[..., ::-1]
    largest_is_positive = axes.max(-2, keepdims=True) >= -axes.min(-2, keepdims=True)
    return stats.model.xp.where(largest_is_positive, axes, -axes)


def _scatter_in_data_coordinates(stats: Stats) -> Array:
    """(D, D) up to a factor. The statistics lie along the model's axes."""
    model = stats.model
    if model.axes is None:
        return within_scatter(stats)
    inverse = inverse_axes(model)
    if not model.family.own_axes or stats.full is None:
        return matmul(inverse.mT, matmul(within_scatter(stats), inverse))
    about_new_means = stats.full - outer(stats.first, stats.first / safe_counts(stats))
    return matmul(inverse.mT, matmul(about_new_means, inverse)).sum(-3)


def rotate(model: GMM, axes: Any) -> GMM:
    r"""The ``common-axes`` model along these axes.

    The means stay where they are. Each component's variances become the diagonal of its rotated covariance,
    :math:`A^T \Sigma_k A`.

    Args:
        model: one model, or a stack.
        axes: an orthogonal (D, D) matrix A, whose columns are the axes; for a stack, one or (S, D, D).

    Returns:
        A model of the family ``common-axes``.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0, 0.0]], [[1.0, 4.0]])
        >>> jaxgmm.rotate(model, [[0.0, 1.0], [1.0, 0.0]]).variances.tolist()
        [[4.0, 1.0]]

    References:
        Yuo and Wang, "Gaussian mixture models with common principal axes", equation 18.
    """
    rotated = _rotated(model, axes)
    if not is_traced(axes):
        check_orthogonal(np.asarray(axes), "axes")
    return rotated


@jitted()
def _rotated(model: GMM, axes: Any) -> GMM:
    axes = model.xp.asarray(axes, model.dtype)
    square = (model.num_dimensions,) * 2
    stacked = model.weights.shape[:-1] + square
    if axes.shape not in (square, stacked):
        raise ValueError(f"axes must have shape {square}; got {axes.shape}")
    rotation = axes = model.xp.broadcast_to(axes, stacked)
    if model.axes is not None:
        rotation = matmul(inverse_axes(model), axes[..., None, :, :] if model.family.own_axes else axes)
    variances = times_each(model.variances, rotation**2)
    if model.loadings is not None:
        variances += (matmul(model.loadings.mT, axes[..., None, :, :]) ** 2).sum(-2)
    return model.replace(variances=variances, axes=axes, loadings=None, covariance="common-axes")
