"""Moving between the data's coordinates and a model's axes. Everything here takes stacks too."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from jax import Array

from jaxgmm.core.factors import log_volume_ratios
from jaxgmm.runtime.arrays import matmul
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import (
    diagonal_matrices,
    diagonals,
    inverse,
    inverse_upper,
    log_determinant,
    positive_definite,
    squared_norms,
    symmetric_product,
)

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM


def times_each(vectors: Array, matrices: Array) -> Array:
    """(K, D) vectors times one (D, D) matrix, or each times its own."""
    if matrices.ndim == vectors.ndim:
        return matmul(vectors, matrices)
    return matmul(vectors[..., None, :], matrices)[..., 0, :]


def for_each_component(model: GMM, matrices: Array) -> Array:
    """Matrices shaped like the model's axes, with an axis for the components even where they are shared."""
    return matrices if model.family.own_axes else matrices[..., None, :, :]


def along_axes(model: GMM, vectors: Array) -> Array:
    """One vector (K, D) for each component, from the data's coordinates to that component's axes."""
    return vectors if model.axes is None else times_each(vectors, model.axes)


def from_axes(model: GMM, vectors: Array) -> Array:
    """The inverse of ``along_axes``."""
    return vectors if model.axes is None else times_each(vectors, inverse_axes(model))


def inverse_axes(model: GMM) -> Array:
    assert model.axes is not None
    return model.axes.mT if model.family.orthogonal else inverse(model.axes)


def covariance_roots(model: GMM) -> Array:
    """(K, M, D) matrices U, with each covariance ``U.T @ U``. K is 1 if the components share one."""
    stds = model.xp.sqrt(model.variances[..., :1, :] if model.family.one_covariance else model.variances)
    if model.loadings is not None:
        return model.xp.concatenate([model.loadings.mT, diagonal_matrices(stds)], axis=-2)
    return stds[..., None] * for_each_component(model, inverse_axes(model))


def axes_of_root(root: Any) -> tuple[Array, Array]:
    """The variances and the axes of covariances ``U.T @ U``, from upper-triangular U."""
    stds = diagonals(root)
    return stds**2, inverse_upper(root / stds[..., None])


def log_weights(model: GMM) -> Array:
    """(K,) minus infinity for a component without weight."""
    if model.log_weights is not None:
        return model.log_weights
    xp, alive = model.xp, model.weights != 0
    # The inner `where` keeps the gradient finite at a weight of zero.
    return xp.where(alive, xp.log(xp.where(alive, model.weights, 1)), -math.inf)


def log_normalisers(model: GMM) -> Array:
    """(K,) the log of each component's weight times its normalising constant."""
    return log_weights(model) - log_volumes(model) - model.num_dimensions * math.log(2 * math.pi) / 2


def log_volumes(model: GMM) -> Array:
    """(K,) the log of the square root of each covariance's determinant."""
    return model.xp.log(model.variances).sum(-1) / 2 - log_determinants(model)


def log_determinants(model: GMM) -> Any:
    """log |det axes|, or what the loadings bring in its place, ready to add to (K,)."""
    if model.loadings is not None:
        return -log_volume_ratios(model)
    if model.axes is None or model.family.orthogonal:
        return 0.0
    if model.known_log_determinants is not None:
        return model.known_log_determinants
    return log_determinant(for_each_component(model, model.axes))


def column_variances(model: GMM) -> Array:
    """The diagonals of the components' covariance matrices, without making the matrices.

    Args:
        model: one model, or a stack.

    Returns:
        (K, D) each component's variance in each column.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0, 0.0]], [[1.0, 1.0]], loadings=[[[2.0], [0.0]]])
        >>> jaxgmm.column_variances(model).tolist()
        [[5.0, 1.0]]
    """
    if model.loadings is not None:
        return model.variances + squared_norms(model.loadings)
    return model.variances if model.axes is None else times_each(model.variances, inverse_axes(model) ** 2)


def weighted_mean(model: GMM, values: Array) -> Array:
    """(1, D) the mean of (K, D) over the components."""
    return matmul(model.weights[..., None, :], values)


def diagonal_along_axes(model: GMM, variances: Array) -> Array:
    """(K, D) the variances along the axes of uncorrelated columns with these (K, D) variances."""
    return variances if model.axes is None else times_each(variances, model.axes**2)


def matrix_along_axes(axes: Array | None, variances: Array) -> Array:
    """(..., D, D) the covariance along ``axes`` of uncorrelated columns with these (..., D) variances."""
    if axes is None:
        return diagonal_matrices(variances)
    axes = axes if axes.ndim > variances.ndim else axes[..., None, :, :]
    return symmetric_product(axes, variances[..., :, None] * axes)


@jitted()
def covariances(model: GMM) -> Array:
    """Each component's covariance matrix, in the data's coordinates.

    Args:
        model: one model, or a stack.

    Returns:
        (K, D, D) matrices, which are positive definite in the model's dtype.

    Example:
        >>> jaxgmm.covariances(jaxgmm.GMM([1.0], [[0.0, 0.0]], [[1.0, 4.0]])).tolist()
        [[[1.0, 0.0], [0.0, 4.0]]]
    """
    if model.loadings is not None:
        return positive_definite(
            matmul(model.loadings, model.loadings.mT) + diagonal_matrices(model.variances)
        )
    if model.axes is None:
        return diagonal_matrices(model.variances)
    roots = model.xp.sqrt(model.variances)[..., None] * for_each_component(model, inverse_axes(model))
    return positive_definite(symmetric_product(roots, roots))
