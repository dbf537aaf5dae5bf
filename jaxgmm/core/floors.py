"""Variance floors. A floor is one variance for each column; it clamps and never adds."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxgmm.core.geometry import (
    diagonal_along_axes,
    diagonal_matrices,
    diagonals,
    matrix_along_axes,
    outer,
)
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import jitted, matmul
from jaxgmm.core.spacing import Spacing, rounding_variances

FLOOR_SHARE = 1e-6


def default_floor(start: GMM, data_variances: Any, spacing: Spacing, xp: Any = jnp) -> Any:
    """(D,) the variance of each column's rounding, and at least a share of the start's pooled variance.

    A share of the overall spread would swamp tight clusters. It is precisions that are pooled, so the
    tightest components and directions decide. ``xp`` may be NumPy, which spares a compilation.
    """
    precisions = 1 / start.variances
    if start.axes is not None:
        precisions = (start.axes**2 * precisions[:, None, :]).sum(2)
    pooled = 1 / (start.weights[:, None] * precisions).sum(0)
    varies = data_variances > 0
    # A start that is wider than the data says nothing about the clusters in it, and may miss a tight one.
    share = xp.minimum(FLOOR_SHARE * xp.minimum(pooled, data_variances), spacing.windows**2 / 48)
    floor = xp.maximum(
        rounding_variances(spacing.steps, data_variances, xp), xp.where(varies, share, FLOOR_SHARE)
    )
    if start.covariance == "spherical":  # it can collapse only in every column at once
        return xp.minimum(floor, xp.where(varies, floor, xp.inf).min())
    return floor


def resolved_floor(model: GMM, floor: Array | float | None) -> Array:
    """(K, D) ``floor``, raised to what the dtype resolves at each mean."""
    limits = jnp.finfo(model.dtype)
    resolution = jnp.maximum(lax.stop_gradient(limits.eps * model.means) ** 2, limits.tiny / limits.eps)
    if floor is None:
        return resolution
    return jnp.maximum(resolution, jnp.broadcast_to(jnp.asarray(floor, model.dtype), resolution.shape))


@jitted()
def clamp(model: GMM, floor: Array | float | None = None) -> GMM:
    """The model with no variance below ``floor``: a number, or one for each column.

    ``tied`` and ``full`` covariances are held above the floor in every direction; the other families along
    their axes. No variance is left below what the dtype resolves at its mean.
    """
    if model.is_stack:
        return jax.vmap(lambda member: clamp(member, floor))(model)
    if model.covariance in ("tied", "full"):
        variances = model.variances if model.covariance == "full" else model.variances[0]
        return with_covariance(model, diagonal_matrices(variances), variances, floor)
    lowest = diagonal_along_axes(model, resolved_floor(model, floor))
    if model.covariance == "spherical":
        variance = jnp.maximum(model.variances.mean(1), lowest.max(1))
        return model.replace(variances=jnp.broadcast_to(variance[:, None], lowest.shape))
    return model.replace(variances=jnp.maximum(model.variances, lowest))


def with_covariance(model: GMM, matrix: Array, rounding: Array, floor: Array | float | None) -> GMM:
    """A ``tied`` or ``full`` model given this covariance along its present axes, held above the floor.

    The new axes are the old ones times the inverse of a unit Cholesky factor. The matrix is close to
    diagonal in the old axes, so this stays accurate however strongly the columns are correlated.
    ``rounding`` is the size of the numbers that the matrix's diagonal was computed from.
    """
    assert model.axes is not None
    lowest = resolved_floor(model, floor)
    bound = matrix_along_axes(model.axes, lowest if model.covariance == "full" else lowest.max(0))
    noise = 4 * model.num_dimensions * jnp.finfo(model.dtype).eps * lax.stop_gradient(rounding)
    scale = lax.stop_gradient(jnp.sqrt(jnp.maximum(diagonals(matrix), 0) + diagonals(bound) + noise))
    area = outer(scale, scale)
    factor = jnp.linalg.cholesky(_above(matrix / area, bound / area, noise / scale**2)) * scale[..., :, None]
    deviations = diagonals(factor)
    axes = solve_triangular(factor / deviations[..., None, :], model.axes.mT, lower=True, unit_diagonal=True)
    return model.replace(axes=axes.mT, variances=jnp.broadcast_to(deviations**2, model.means.shape))


def _above(matrix: Array, bound: Array, noise: Array) -> Array:
    """The likeliest covariance, for data with covariance ``matrix``, that is at least ``bound``."""
    jitter = 4 * matrix.shape[-1] * jnp.finfo(matrix.dtype).eps
    fixed, bound = lax.stop_gradient((matrix, bound + diagonal_matrices(jnp.maximum(noise, jitter))))
    too_thin = jnp.isnan(jnp.linalg.cholesky(fixed - bound)).any((-2, -1))
    square = (-1, *matrix.shape[-2:])
    raised = _raise_where(too_thin.reshape(-1), fixed.reshape(square), bound.reshape(square))
    return jnp.where(too_thin[..., None, None], raised.reshape(matrix.shape), matrix)


def _raise_where(wanted: Array, matrices: Array, bounds: Array) -> Array:
    """Eigendecompositions are dear and few components need one, so they are taken a group at a time."""
    group = -(-len(wanted) // 8)

    def raise_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, raised = carry
        chosen = jnp.nonzero(left, size=group, fill_value=len(left))[0]
        values = _raise_to(*(array.at[chosen].get(mode="clip") for array in (matrices, bounds)))
        return left.at[chosen].set(False, mode="drop"), raised.at[chosen].set(values, mode="drop")

    return lax.while_loop(lambda carry: carry[0].any(), raise_group, (wanted, matrices))[1]


def _raise_to(matrix: Array, bound: Array) -> Array:
    """In coordinates where the two sum to the identity, both are diagonal: take the larger entries."""
    values, vectors = jnp.linalg.eigh(matrix)
    root = jnp.linalg.cholesky(matrix_along_axes(vectors.mT, jnp.maximum(values, 0)) + bound)
    half = solve_triangular(root, bound, lower=True)
    shares, directions = jnp.linalg.eigh(solve_triangular(root, half.mT, lower=True))
    return matrix_along_axes(matmul(root, directions).mT, jnp.maximum(shares, 1 - shares))
