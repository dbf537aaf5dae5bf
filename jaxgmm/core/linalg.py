"""Linear algebra on stacks of either kind of array. As in JAX, a failure gives NaN, not an error."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.core.backend import ON_HOST, namespace

SMALL = 32  # columns


def _or_nan(function: Callable[[Any], Any], matrices: Any) -> Any:
    try:
        return function(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.array([_or_nan(function, matrix) for matrix in matrices])


def cholesky(matrices: Any) -> Any:
    return (
        _or_nan(np.linalg.cholesky, matrices)
        if isinstance(matrices, ON_HOST)
        else jnp.linalg.cholesky(matrices)
    )


def inverse(matrices: Any) -> Any:
    if not isinstance(matrices, np.ndarray):
        return jnp.linalg.inv(matrices)
    if matrices.shape[-1] > SMALL and not np.tril(matrices, -1).any():  # as fitted axes are
        return _inverse_lower(matrices.mT).mT
    return _or_nan(np.linalg.inv, matrices)


def _inverse_lower(lower: np.ndarray) -> np.ndarray:
    """NumPy has no triangular solver. By halves, the work is matrix products."""
    if lower.shape[-1] <= SMALL:
        # Reversed, the matrix is upper triangular: elimination then exchanges no rows, and zeros stay exact.
        return _or_nan(np.linalg.inv, lower[..., ::-1, ::-1])[..., ::-1, ::-1].copy()
    half, result = lower.shape[-1] // 2, np.zeros(lower.shape, lower.dtype)
    result[..., :half, :half] = first = _inverse_lower(lower[..., :half, :half])
    result[..., half:, half:] = second = _inverse_lower(lower[..., half:, half:])
    result[..., half:, :half] = -second @ lower[..., half:, :half] @ first
    return result


def eigh(matrices: Any) -> tuple[Any, Any]:
    if isinstance(matrices, ON_HOST) and not np.isfinite(matrices).all():
        sound = np.isfinite(matrices).all((-2, -1))[..., None]
        values, vectors = np.linalg.eigh(np.where(sound[..., None], matrices, 0))
        return np.where(sound, values, np.nan), np.where(sound[..., None], vectors, np.nan)
    return tuple(namespace(matrices).linalg.eigh(matrices))


def solve_lower(lower: Any, right: Any) -> Any:
    """``inverse(lower) @ right``, for lower-triangular matrices."""
    if not isinstance(lower, np.ndarray):
        return lax.linalg.triangular_solve(lower, right, left_side=True, lower=True)
    return _inverse_lower(lower) @ right


@lru_cache(32)
def _identity(dims: int, rank: int, dtype: np.dtype) -> np.ndarray:
    return np.eye(dims, dtype=dtype).reshape((1,) * (rank - 1) + (dims, dims))


def diagonal_matrices(diagonals: Any) -> Any:
    return diagonals[..., None] * _identity(diagonals.shape[-1], diagonals.ndim, diagonals.dtype)


def diagonals(matrices: Any) -> Any:
    return matrices.diagonal(0, -2, -1)


def outer(left: Any, right: Any) -> Any:
    return left[..., :, None] * right[..., None, :]


def positive_definite(products: Any) -> Any:
    """Matrices ``R.T @ R``, with the diagonals raised by what rounding may take from an eigenvalue."""
    margin = 2 * products.shape[-1] * np.finfo(products.dtype).eps
    return (products + products.mT) / 2 + diagonal_matrices(margin * diagonals(products))
