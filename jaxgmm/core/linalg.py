"""Linear algebra on stacks of either kind of array. As in JAX, a failure gives NaN, not an error."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.core.backend import ON_HOST, namespace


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
    return _or_nan(np.linalg.inv, matrices) if isinstance(matrices, ON_HOST) else jnp.linalg.inv(matrices)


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
    try:  # reversed, the matrix is upper triangular: elimination then exchanges no rows, and zeros stay exact
        return np.linalg.solve(lower[..., ::-1, ::-1], right[..., ::-1, :])[..., ::-1, :]
    except np.linalg.LinAlgError:
        return np.full_like(right, np.nan)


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
