"""Moving between the data's coordinates and a model's axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core.model import GMM
from jaxgmm.core.precision import einsum, jitted, matmul


def along_axes(model: GMM, vectors: Array) -> Array:
    """One vector (K, D) for each component, from the data's coordinates to that component's axes."""
    return vectors if model.axes is None else matmul(vectors[:, None, :], model.axes)[:, 0]


def from_axes(model: GMM, vectors: Array) -> Array:
    """The inverse of ``along_axes``."""
    return vectors if model.axes is None else matmul(vectors[:, None, :], inverse_axes(model))[:, 0]


def inverse_axes(model: GMM) -> Array:
    if model.axes is None:
        return jnp.eye(model.num_dimensions, dtype=model.dtype)
    return model.axes.mT if model.covariance == "common-axes" else jnp.linalg.inv(model.axes)


def log_peaks(model: GMM) -> Array:
    """(K,) the log of each component's weight times its density at its mean."""
    alive = model.weights != 0
    # The inner `where` keeps the gradient finite at a weight of zero.
    log_weights = jnp.where(alive, jnp.log(jnp.where(alive, model.weights, 1)), -jnp.inf)
    return log_weights + log_volume(model) - jnp.log(2 * jnp.pi * model.variances).sum(-1) / 2


def log_volume(model: GMM) -> Array | float:
    """log |det axes|."""
    if model.axes is None or model.covariance == "common-axes":
        return 0.0
    return jnp.linalg.slogdet(model.axes)[1]


def column_variances(model: GMM) -> Array:
    """(K, D) the diagonals of the covariances."""
    if model.axes is None:
        return model.variances
    return matmul(model.variances[:, None, :], inverse_axes(model) ** 2)[:, 0]


def host_column_variances(model: GMM) -> np.ndarray:
    """The same in NumPy, for a concrete model, which spares a compilation."""
    variances = np.asarray(model.variances, np.float64)
    if model.axes is None:
        return variances
    return (variances[:, None, :] @ np.linalg.inv(np.asarray(model.axes, np.float64)) ** 2)[:, 0]


def diagonal_along_axes(model: GMM, variances: Array) -> Array:
    """(K, D) the variances along the axes of uncorrelated columns with these (K, D) variances."""
    return variances if model.axes is None else matmul(variances[:, None, :], model.axes**2)[:, 0]


def matrix_along_axes(axes: Array | None, variances: Array) -> Array:
    """(..., D, D) the covariance along ``axes`` of uncorrelated columns with these (..., D) variances."""
    if axes is None:
        return diagonal_matrices(variances)
    return matmul(axes.mT, variances[..., :, None] * axes)


def diagonal_matrices(diagonals: Array) -> Array:
    return diagonals[..., None] * jnp.eye(diagonals.shape[-1], dtype=diagonals.dtype)


def diagonals(matrices: Array) -> Array:
    return jnp.diagonal(matrices, axis1=-2, axis2=-1)


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


@jitted()
def covariances(model: GMM) -> Array:
    """(K, D, D) each component's covariance matrix in the data's coordinates."""
    if model.is_stack:
        return jax.vmap(covariances)(model)
    if model.axes is None:
        return diagonal_matrices(model.variances)
    roots = jnp.sqrt(model.variances)[:, :, None] * inverse_axes(model)
    return positive_definite(einsum("kji,kjl->kil", roots, roots))


def positive_definite(products: Any) -> Any:
    """Matrices ``R.T @ R``, with the diagonals raised by what rounding may take from an eigenvalue."""
    dims = products.shape[-1]
    scales = 1 + (2 * dims * np.finfo(products.dtype).eps) * np.eye(dims, dtype=products.dtype)
    return (products + products.mT) / 2 * scales.reshape((1,) * (products.ndim - 2) + scales.shape)
