"""Between a ``GMM`` and scikit-learn's arrays, whose shapes depend on the family."""

from typing import Any

import numpy as np

from jaxgmm.core.geometry import positive_definite
from jaxgmm.core.model import GMM


def shape_for(family: str, k: int, dims: int) -> tuple[int, ...]:
    return {"spherical": (k,), "diag": (k, dims), "tied": (dims, dims)}.get(family, (k, dims, dims))


def to_arrays(model: GMM) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Covariances, precisions, and the precisions' upper-triangular factors."""
    variances, dtype = np.asarray(model.variances, np.float64), model.dtype
    if model.axes is None:
        variances = variances[:, 0] if model.covariance == "spherical" else variances
        return variances.astype(dtype), (1 / variances).astype(dtype), (variances**-0.5).astype(dtype)
    scales = variances[0] if model.covariance == "tied" else variances[:, None, :]
    factor = np.asarray(model.axes, np.float64) / np.sqrt(scales)
    if np.tril(factor, -1).any():
        factor = np.linalg.qr(factor[..., ::-1, :].mT).R.mT[..., ::-1, ::-1]  # the same precisions
        factor = factor * np.sign(np.diagonal(factor, axis1=-2, axis2=-1))[..., None, :]
    root = np.linalg.inv(factor)
    covariances, precisions = (
        positive_definite(m.astype(dtype)) for m in (root.mT @ root, factor @ factor.mT)
    )
    return covariances, precisions, factor.astype(dtype)


def upper_factor(precisions: np.ndarray) -> np.ndarray:
    """The upper-triangular U with U @ U.T equal to each matrix."""
    return np.linalg.cholesky(precisions[..., ::-1, ::-1])[..., ::-1, ::-1]


def from_arrays(family: str, weights: Any, means: Any, factors: Any, dtype: np.dtype) -> GMM:
    """From the precisions' factors, which are what scikit-learn itself scores with."""
    means, factors = np.asarray(means, dtype), np.asarray(factors, np.float64)
    if factors.ndim < 3 and family != "tied":
        variances = np.broadcast_to(factors.reshape(len(factors), -1) ** -2.0, means.shape)
        return GMM(weights, means, variances, covariance=family)
    scales = np.diagonal(factors, axis1=-2, axis2=-1)
    variances = np.broadcast_to(scales**-2.0, means.shape)
    return GMM(
        weights, means, variances, factors / scales[..., None, :], "tied" if family == "tied" else "full"
    )


def factors_of(precisions: Any, family: str, k: int, dims: int) -> np.ndarray:
    """Checks ``precisions_init``."""
    precisions = np.asarray(precisions, np.float64)
    if precisions.shape != shape_for(family, k, dims):
        raise ValueError(
            f"precisions_init must have shape {shape_for(family, k, dims)}; got {precisions.shape}"
        )
    if family in ("diag", "spherical"):
        if not (precisions > 0).all():
            raise ValueError("precisions_init must be positive")
        return np.sqrt(precisions)
    if not np.allclose(precisions, precisions.mT, atol=1e-5 * np.abs(precisions).max()):
        raise ValueError("precisions_init must be symmetric")
    try:
        return upper_factor(precisions)
    except np.linalg.LinAlgError:
        raise ValueError("precisions_init must be positive definite") from None


def factors_of_covariances(covariances: Any, family: str) -> np.ndarray:
    covariances = np.asarray(covariances, np.float64)
    if covariances.ndim < 3 and family != "tied":
        if not (covariances > 0).all():
            raise ValueError("covariances_ must be positive")
        return covariances**-0.5
    try:
        return np.triu(np.linalg.inv(np.linalg.cholesky(covariances)).mT)
    except np.linalg.LinAlgError:
        raise ValueError("covariances_ must be positive definite") from None
