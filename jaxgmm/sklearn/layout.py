"""Between a ``GMM`` and scikit-learn's arrays, whose shapes depend on the family."""

from typing import Any

import jax
import numpy as np

from jaxgmm import GMM, backend, column_variances, project

CLASSIC_CODES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
# For each of the fourteen codes and low-rank, which of scikit-learn's four types has arrays that can hold it.
LAYOUTS = {
    **dict.fromkeys(["EII", "VII"], "spherical"),
    **dict.fromkeys(["EEI", "VEI", "EVI", "VVI"], "diag"),
    "EEE": "tied",
    **dict.fromkeys(["VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV", "low-rank"], "full"),
}


def shape_for(family: str, k: int, dims: int) -> tuple[int, ...]:
    return {"spherical": (k,), "diag": (k, dims), "tied": (dims, dims)}.get(family, (k, dims, dims))


def in_numpy(model: GMM) -> GMM:
    """With read-only arrays, so that jaxgmm checks it only once."""
    return jax.tree.map(lambda array: np.broadcast_to(array, array.shape), model)


def precision_factors(model: GMM) -> np.ndarray:
    """``precisions_cholesky_``, in float64: upper-triangular where there are axes."""
    if model.loadings is not None:
        model = project(in_numpy(model).astype(np.float64), covariance="full")
    variances, layout = np.asarray(model.variances, np.float64), LAYOUTS.get(model.family.code or "", "full")
    if model.axes is None:
        return (variances[:, 0] if layout == "spherical" else variances) ** -0.5
    factor = np.asarray(model.axes, np.float64) / np.sqrt(
        variances[0] if layout == "tied" else variances[:, None, :]
    )
    if np.tril(factor, -1).any():
        factor = np.linalg.qr(factor[..., ::-1, :].mT).R.mT[..., ::-1, ::-1]  # the same precisions
        factor = factor * np.sign(np.diagonal(factor, axis1=-2, axis2=-1))[..., None, :]
    return factor


def to_arrays(model: GMM) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Covariances, precisions, and the precisions' factors."""
    factor, dtype = precision_factors(model), model.dtype
    if model.is_diagonal:
        variances = np.array(model.variances[:, 0] if factor.ndim == 1 else model.variances)
        return variances, 1 / variances, factor.astype(dtype)
    return _gram(backend.inverse(factor), dtype), _gram(factor.mT, dtype), factor.astype(dtype)


def _gram(roots: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``R.T @ R``, with the diagonals raised by what rounding may take from an eigenvalue."""
    dims = roots.shape[-1]
    # One at a time, NumPy sees that the product is symmetric, and computes half of it.
    products = np.array([root.T @ root for root in roots.reshape(-1, dims, dims)], dtype)
    products[:, np.arange(dims), np.arange(dims)] *= 1 + 2 * dims * np.finfo(dtype).eps
    return products.reshape(roots.shape)


def from_arrays(family: str, weights: Any, means: Any, factors: Any, dtype: np.dtype) -> GMM:
    """The precisions' factors, which are what scikit-learn itself scores with, become the axes."""
    weights, means, factors = (np.array(array, dtype) for array in (weights, means, factors))
    if factors.ndim < 3 and family != "tied":
        scales, axes = factors.reshape(len(factors), -1), None
    else:
        scales = factors.diagonal(0, -2, -1)
        axes, family = factors / scales[..., None, :], "tied" if family == "tied" else "full"
    with jax.enable_x64(dtype == np.float64):
        return in_numpy(GMM(weights, means, np.ones_like(means) / scales**2, axes, family))


def from_loadings(weights: Any, means: Any, noise: Any, loadings: Any, dtype: np.dtype) -> GMM:
    weights, means, noise, loadings = (np.array(array, dtype) for array in (weights, means, noise, loadings))
    with jax.enable_x64(dtype == np.float64):
        return in_numpy(GMM(weights, means, noise, loadings=loadings))


def pooled_factors(model: GMM, family: str) -> np.ndarray:
    """Those of components that all have this model's mean variance in each column."""
    factors = np.asarray(model.weights @ column_variances(model), np.float64) ** -0.5
    if family != "diag":
        factors = factors[0] if family == "spherical" else np.diag(factors)
    return np.broadcast_to(factors, shape_for(family, *model.means.shape))


def factors_of(precisions: Any, family: str, k: int, dims: int) -> np.ndarray:
    """Checks ``precisions_init``."""
    precisions, shape = np.asarray(precisions, np.float64), shape_for(family, k, dims)
    if precisions.shape != shape:
        raise ValueError(f"precisions_init must have shape {shape}; got {precisions.shape}")
    if family in ("diag", "spherical"):
        return checked_roots(precisions, False, "precisions_init")
    if not np.allclose(precisions, precisions.mT, atol=1e-5 * np.abs(precisions).max()):
        raise ValueError("precisions_init must be symmetric")
    # Reversing the columns makes the factors upper-triangular.
    return checked_roots(precisions[..., ::-1, ::-1], True, "precisions_init")[..., ::-1, ::-1]


def factors_of_covariances(values: Any, family: str) -> np.ndarray:
    are_matrices = np.ndim(values) == 3 or family == "tied"
    roots = checked_roots(np.asarray(values, np.float64), are_matrices, "covariances_")
    return np.triu(np.linalg.inv(roots).mT) if are_matrices else 1 / roots


def checked_roots(values: np.ndarray, are_matrices: bool, name: str) -> np.ndarray:
    """Cholesky factors of matrices, or else square roots."""
    with np.errstate(invalid="ignore"):
        roots = backend.cholesky(values) if are_matrices else np.sqrt(values)
    if not (np.isfinite(roots).all() and (are_matrices or roots.all())):
        raise ValueError(f"{name} must be positive{' definite' if are_matrices else ''}")
    return roots
