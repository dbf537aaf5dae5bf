"""Linear algebra on stacks of either kind of array. As in JAX, a failure gives NaN, not an error."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgmm.runtime import native
from jaxgmm.runtime.arrays import ON_HOST, matmul, namespace

SMALL = 32  # columns
FUSED_COLUMNS = range(8, 2049)  # beyond these, a matrix is worth BLAS's threads by itself


def _is_fused(*stacks: Any) -> bool:
    """Whether the kernel serves these: square NumPy matrices of one size and dtype, with ranks alike."""
    first = stacks[0]
    return (
        first.shape[-1] in FUSED_COLUMNS
        and all(isinstance(stack, np.ndarray) for stack in stacks)
        and first.dtype in (np.float32, np.float64)
        and {(a.dtype, a.ndim, *a.shape[-2:]) for a in stacks}
        == {(first.dtype, first.ndim, *first.shape[-1:] * 2)}
        and native.is_built()
    )


@lru_cache(32)
def _below_diagonal(dims: int) -> np.ndarray:
    return np.tri(dims, k=-1, dtype=bool)


def _is_upper(matrices: Any) -> bool:
    """Whether they are NumPy's and upper triangular, as fitted axes are."""
    return (
        isinstance(matrices, np.ndarray) and not ((matrices != 0) & _below_diagonal(matrices.shape[-1])).any()
    )


def product(left: Any, right: Any) -> Any:
    """``matmul``, for square matrices that may well be triangular."""
    if not _is_fused(left, right):
        return matmul(left, right)
    return native.run(native.Job.PRODUCT, np.broadcast_shapes(left.shape, right.shape), [left, right])


def symmetric_product(left: Any, right: Any) -> Any:
    """``product(left.mT, right)``, where that is known to be symmetric."""
    if not _is_fused(left, right):
        return matmul(left.mT, right)
    return native.run(
        native.Job.SYMMETRIC_PRODUCT, np.broadcast_shapes(left.shape, right.shape), [left, right]
    )


def log_determinant(matrices: Any) -> Any:
    """Of the determinants' magnitudes."""
    if matrices.shape[-1] > SMALL and _is_upper(matrices):
        with np.errstate(divide="ignore"):
            return np.log(np.abs(diagonals(matrices))).sum(-1)
    return namespace(matrices).linalg.slogdet(matrices)[1]


def _or_nan(function: Callable[[Any], Any], matrices: Any) -> Any:
    try:
        return function(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full_like(matrices, np.nan)
        return np.array([_or_nan(function, matrix) for matrix in matrices])


def cholesky(matrices: Any) -> Any:
    """The Cholesky factors of symmetric positive definite matrices.

    Args:
        matrices: (..., D, D), in NumPy or JAX.

    Returns:
        (..., D, D) lower-triangular L, such that ``L @ L.mT`` is the matrix. The factor of a matrix that is
        not positive definite contains NaN; nothing is raised.

    Example:
        >>> jaxgmm.backend.cholesky(np.array([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    if _is_fused(matrices):
        return native.run(native.Job.CHOLESKY, matrices.shape, [matrices]).mT
    return (
        _or_nan(np.linalg.cholesky, matrices)
        if isinstance(matrices, ON_HOST)
        else jnp.linalg.cholesky(matrices)
    )


def inverse(matrices: Any) -> Any:
    """The inverses of square matrices.

    Args:
        matrices: (..., D, D), in NumPy or JAX.

    Returns:
        (..., D, D) inverses. That of an exactly singular matrix is not finite; nothing is raised.

    Example:
        >>> jaxgmm.backend.inverse(np.diag([2.0, 4.0])).diagonal().tolist()
        [0.5, 0.25]
    """
    if not isinstance(matrices, np.ndarray):
        return jnp.linalg.inv(matrices)
    if matrices.shape[-1] >= FUSED_COLUMNS.start and _is_upper(matrices):
        return inverse_upper(matrices)
    return _or_nan(np.linalg.inv, matrices)


def _inverse_lower(lower: np.ndarray) -> np.ndarray:
    """NumPy has no triangular solver. By halves, the work is matrix products."""
    if _is_fused(lower):
        return native.run(native.Job.INVERSE, lower.shape, [lower.mT]).mT
    if lower.shape[-1] <= SMALL:
        # Reversed, the matrix is upper triangular: elimination then exchanges no rows, and zeros stay exact.
        return _or_nan(np.linalg.inv, lower[..., ::-1, ::-1])[..., ::-1, ::-1].copy()
    half, result = lower.shape[-1] // 2, np.zeros(lower.shape, lower.dtype)
    result[..., :half, :half] = first = _inverse_lower(lower[..., :half, :half])
    result[..., half:, half:] = second = _inverse_lower(lower[..., half:, half:])
    result[..., half:, :half] = -second @ lower[..., half:, :half] @ first
    return result


def orthonormal_columns(matrices: Any) -> Any:
    """Q of the QR decompositions of tall matrices of full rank, up to the signs of its columns."""
    if isinstance(matrices, np.ndarray) and matrices.dtype == np.float32:
        # Cholesky's method is quicker than LAPACK's. It squares the condition number, so it needs float64.
        wide = matrices.astype(np.float64)
        gram = wide.mT @ wide
        inverse_root = inverse_upper(cholesky(gram).mT)
        condition = (diagonals(gram)[..., None] * inverse_root**2).sum((-2, -1))
        if (condition * np.finfo(np.float64).eps < np.finfo(np.float32).eps).all():
            return (wide @ inverse_root).astype(np.float32)
    return namespace(matrices).linalg.qr(matrices)[0]


def eigh(matrices: Any) -> tuple[Any, Any]:
    """The eigendecompositions of symmetric matrices.

    Args:
        matrices: (..., D, D), in NumPy or JAX.

    Returns:
        The (..., D) eigenvalues in ascending order, and (..., D, D) matrices whose columns are the
        eigenvectors. A matrix that is not finite gives NaN; nothing is raised.

    Example:
        >>> values, vectors = jaxgmm.backend.eigh(np.array([[2.0, 1.0], [1.0, 2.0]]))
        >>> values.round(3).tolist()
        [1.0, 3.0]
    """
    if isinstance(matrices, ON_HOST) and not np.isfinite(matrices).all():
        sound = np.isfinite(matrices).all((-2, -1))[..., None]
        values, vectors = np.linalg.eigh(np.where(sound[..., None], matrices, 0))
        return np.where(sound, values, np.nan), np.where(sound[..., None], vectors, np.nan)
    return tuple(namespace(matrices).linalg.eigh(matrices))


def eigenvalues(matrices: Any) -> Any:
    """Of symmetric matrices. NumPy finds them in half the time without the vectors."""
    quick = isinstance(matrices, ON_HOST) and np.isfinite(matrices).all()
    return np.linalg.eigvalsh(matrices) if quick else eigh(matrices)[0]


def solve_lower(lower: Any, right: Any) -> Any:
    """Solve lower-triangular systems of equations.

    Args:
        lower: (..., D, D) lower-triangular matrices, such as :func:`cholesky` gives.
        right: (..., D, M) right-hand sides, with the same leading axes.

    Returns:
        (..., D, M) ``inverse(lower) @ right``. For a singular matrix it is not finite; nothing is raised.

    Example:
        >>> lower = np.array([[2.0, 0.0], [1.0, 4.0]])
        >>> jaxgmm.backend.solve_lower(lower, np.array([[2.0], [9.0]])).round(3).tolist()
        [[1.0], [2.0]]
    """
    if not isinstance(lower, np.ndarray):
        return lax.linalg.triangular_solve(lower, right, left_side=True, lower=True)
    return product(right.mT, inverse_upper(lower.mT)).mT


def inverse_upper(upper: Any) -> Any:
    if isinstance(upper, np.ndarray):
        return _inverse_lower(upper.mT).mT
    return solve_lower(upper.mT, diagonal_matrices(jnp.ones_like(diagonals(upper)))).mT


@lru_cache(32)
def _identity(dims: int, rank: int, dtype: np.dtype) -> np.ndarray:
    return np.eye(dims, dtype=dtype).reshape((1,) * (rank - 1) + (dims, dims))


def diagonal_matrices(diagonals: Any) -> Any:
    return diagonals[..., None] * _identity(diagonals.shape[-1], diagonals.ndim, diagonals.dtype)


def diagonals(matrices: Any) -> Any:
    return matrices.diagonal(0, -2, -1)


def squared_norms(rows: Any) -> Any:
    """Along the last axis. NumPy's ``sum`` over so short an axis takes several times as long."""
    return np.einsum("...d,...d->...", rows, rows) if isinstance(rows, np.ndarray) else (rows * rows).sum(-1)


def outer(left: Any, right: Any) -> Any:
    return left[..., :, None] * right[..., None, :]


def positive_definite(products: Any) -> Any:
    """Matrices ``R.T @ R``, with the diagonals raised by what rounding may take from an eigenvalue."""
    margin = 2 * products.shape[-1] * np.finfo(products.dtype).eps
    return (products + products.mT) / 2 + diagonal_matrices(margin * diagonals(products))
