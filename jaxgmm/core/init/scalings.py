"""Scalings of the columns in which to look for clusters. None depends on units, origins or order."""

import numpy as np
from jax import Array

from jaxgmm.runtime.arrays import matmul, namespace
from jaxgmm.runtime.linalg import cholesky, eigh, orthonormal_columns, solve_lower, squared_norms
from jaxgmm.runtime.random import normal

# Counted in a column's range, so that a 0/1 flag weighs no more than a column with one cluster.
# Without them, the adjusted Rand index on image segments falls by 0.04.
RANGE_STEPS = 3
QUANTILES = 240
WINDOW = QUANTILES // 20
# For a unit Gaussian: the median distance between quantiles a window apart, and the central 90%'s extent.
GAUSSIAN_SPACING, GAUSSIAN_EXTENT = 0.16, 3.3
MOST_EMPHASIS = 100  # keeps squared distances within float32's range
MOST_CORRELATED_COLUMNS = 128
POWER_STEPS = 4


def all_three(x: Array, weights: Array, means: Array, variances: Array, resolutions: Array) -> Array:
    """(3, N, D) the rows by range, by clumps, and by clumps in invariant coordinates.

    The first shows most clusters. The second finds those in a column that they stretch until other columns'
    noise drowns them, and the third thin, slanted bands. k-means by range alone misses both.
    """
    centred = x - means[None]
    rotated = standardised(centred, variances)
    if has_few_columns(x):
        rotated = by_clumps(invariant_coordinates(rotated, weights), weights)
    return namespace(x).stack([by_range(centred, resolutions), by_clumps(x, weights), rotated])


def standardised(centred: Array, variances: Array) -> Array:
    xp = namespace(centred)
    return centred / xp.sqrt(xp.where(variances > 0, variances, np.inf))[None]


def by_range(x: Array, resolutions: Array) -> Array:
    """Unlike standardising, this leaves small a column in which little happens, such as a border pixel."""
    xp = namespace(x)
    columns = x.T.copy()  # NumPy reduces rows that are contiguous far more quickly
    ranges = columns.max(1) - columns.min(1) + RANGE_STEPS * resolutions
    return x / xp.where(ranges > 0, ranges, np.inf)[None]


def by_clumps(x: Array, weights: Array) -> Array:
    """Columns in their local spreads, stressed where their values form clumps.

    The range shrinks just the columns that clusters or outliers stretch, until noise drowns them.
    """
    xp = namespace(x)
    ordered = _quantiles(x, weights)
    spacings = xp.sort(ordered[:, WINDOW:] - ordered[:, :-WINDOW], axis=1)
    middle = spacings.shape[1] - 1 - (spacings > 0).sum(1) // 2
    width = spacings[xp.arange(len(spacings)), middle] / GAUSSIAN_SPACING
    extent = (ordered[:, -1 - WINDOW] - ordered[:, WINDOW]) / GAUSSIAN_EXTENT
    # A column that is nearly always one value is left out: its rare rows would draw every seed.
    width = xp.where(extent > 0, width, np.inf)
    return (x - ordered[None, :, QUANTILES // 2]) * (xp.minimum(extent / width, MOST_EMPHASIS) / width)[None]


def _quantiles(x: Array, weights: Array) -> Array:
    """(D, QUANTILES) each column's sorted values, in rows that are spread evenly over the weight."""
    xp = namespace(x)
    ends = xp.cumsum(weights)
    # The offset keeps whole-number weights from landing exactly between two rows.
    targets = (xp.arange(QUANTILES, dtype=x.dtype) + 0.4142) * (ends[-1] / QUANTILES)
    return xp.sort(x[xp.searchsorted(ends, targets)].T, axis=1)


def has_few_columns(x: Array) -> bool:
    """Whether the correlations between them are worth their cost."""
    return x.shape[1] <= MOST_CORRELATED_COLUMNS


def whitener(correlation: Array, ridge: Array | float = 0.0) -> Array:
    """The upper-triangular matrix that makes rows with this correlation uncorrelated."""
    xp = namespace(correlation)
    identity = xp.eye(len(correlation), dtype=correlation.dtype)
    # The least ridge keeps dependent columns from turning rounding into a direction of its own.
    root = cholesky(correlation + (ridge + 1e-5 * len(identity)) * identity)
    return solve_lower(root, identity).T


def invariant_coordinates(z: Array, weights: Array) -> Array:
    """Standardised rows, whitened and rotated to the axes of their kurtosis, which cross slanted bands."""
    dtype = z.dtype
    if isinstance(z, np.ndarray):  # float32 would blur the axes enough for the columns' units to tip k-means
        z = z.astype(np.float64)
    proportions = (weights / weights.sum()).astype(z.dtype)[None]
    white = matmul(z, whitener(matmul(proportions * z.T, z)))
    kurtosis = matmul(proportions * squared_norms(white)[None] * white.T, white)
    return matmul(white, eigh(kurtosis)[1]).astype(dtype)


def principal_components(key: Array, z: Array, weights: Array, count: int) -> Array:
    """(N, count) the rows in about their leading principal subspace, by the randomised power method.

    The clusters' means lie in it, and most of the noise does not. Among wide rows, that noise would make all
    distances alike, so that k-means++ seeds would be no better than random ones.
    """
    proportions = weights / weights.sum()
    centred = z - matmul(proportions, z)[None]
    scores = normal(key, (len(z), count)).astype(z.dtype)
    for _ in range(POWER_STEPS):
        directions = matmul(centred.T, proportions[:, None] * scores)
        scores = matmul(centred, orthonormal_columns(directions))
    return scores
