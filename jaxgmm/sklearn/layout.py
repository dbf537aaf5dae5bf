"""Between a ``GMM`` and scikit-learn's arrays, whose shapes depend on the family."""

from typing import Any

import numpy as np

from jaxgmm.core.families import Family, family_named
from jaxgmm.core.geometry import column_variances, covariances
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, assemble, check_shapes, in_family
from jaxgmm.core.statistics import expected_statistics
from jaxgmm.data.validation import vouched_for
from jaxgmm.runtime.linalg import diagonals, inverse_upper, positive_definite, symmetric_product

PROJECTION_STEPS = 10  # the M-steps of some families iterate


def shape_for(family: str, k: int, dims: int) -> tuple[int, ...]:
    return {"spherical": (k,), "diag": (k, dims), "tied": (dims, dims)}.get(family, (k, dims, dims))


def layout_of(family: Family) -> str:
    """Which of scikit-learn's four types has arrays that can hold the family's covariances."""
    if family.axes is None:
        return "spherical" if family.shape == "I" else "diag"
    return "tied" if family.one_covariance else "full"


def precision_factors(model: GMM) -> np.ndarray:
    """``precisions_cholesky_``, in float64: upper-triangular where there are axes."""
    variances, layout = np.asarray(model.variances, np.float64), layout_of(model.family)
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
    if model.axes is None:
        variances = np.array(model.variances[:, 0] if factor.ndim == 1 else model.variances)
        return variances, 1 / variances, factor.astype(dtype)
    root = inverse_upper(factor)
    matrices, precisions = symmetric_product(root, root).astype(dtype), (factor @ factor.mT).astype(dtype)
    return positive_definite(matrices), positive_definite(precisions), factor.astype(dtype)


def upper_factor(precisions: np.ndarray) -> np.ndarray:
    """The upper-triangular U with U @ U.T equal to each matrix."""
    return np.linalg.cholesky(precisions[..., ::-1, ::-1])[..., ::-1, ::-1]


def _along_factors(family: str, weights: Any, means: Any, factors: Any, dtype: np.dtype) -> GMM:
    """The precisions' factors, which are what scikit-learn itself scores with, serve as axes as they are."""
    weights, means, factors = (np.asarray(array, dtype) for array in (weights, means, factors))
    if factors.ndim < 3 and family != "tied":
        model = assemble(
            weights, means, np.ones_like(means) / factors.reshape(len(factors), -1) ** 2, None, family
        )
    else:
        model = assemble(weights, means, np.ones_like(means), factors, "tied" if family == "tied" else "full")
    check_shapes(model)
    return model


def for_scoring(family: str, weights: Any, means: Any, factors: Any, dtype: np.dtype) -> GMM:
    """Unchecked, and with the determinants of triangular factors: either would cost more than a few rows."""
    model = _along_factors(family, weights, means, factors, dtype)
    if model.axes is None:
        return vouched_for(model, 0.0)
    return vouched_for(model, np.log(np.abs(model.axes.diagonal(0, -2, -1))).sum(-1).reshape(-1))


def from_arrays(family: str, weights: Any, means: Any, factors: Any, dtype: np.dtype) -> GMM:
    model = _along_factors(family, np.array(weights), np.array(means), factors, dtype)
    if model.axes is None:
        return model
    scales = model.axes.diagonal(0, -2, -1)
    return model.replace(variances=model.variances / scales**2, axes=model.axes / scales[..., None, :])


def nearest_in_family(model: GMM, covariance: str) -> GMM:
    """The model of that family that rows spread as this one's components would be fitted by."""
    family = family_named(covariance)
    if model.family == family:
        return model
    scatters = model.weights[:, None, None] * covariances(model)
    nearest = in_family(assemble(model.weights, model.means, column_variances(model)), family.name)
    for _ in range(PROJECTION_STEPS):
        axes = np.eye(model.num_dimensions, dtype=model.dtype) if nearest.axes is None else nearest.axes
        full = axes.mT @ scatters @ axes
        nearest = m_step(
            expected_statistics(nearest, "full").replace(second=diagonals(full), full=full, floor=None)
        )
    return nearest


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


def factors_of_covariances(covariances: Any, family: str, name: str = "covariances_") -> np.ndarray:
    covariances = np.asarray(covariances, np.float64)
    if covariances.ndim < 3 and family != "tied":
        if not (covariances > 0).all():
            raise ValueError(f"{name} must be positive")
        return covariances**-0.5
    try:
        return np.triu(np.linalg.inv(np.linalg.cholesky(covariances)).mT)
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} must be positive definite") from None
