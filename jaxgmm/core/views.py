"""Scalings of the columns in which to look for clusters. None depends on units or origins."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxgmm.core.precision import matmul

QUANTILES = 240
WINDOW = QUANTILES // 20
# For a unit Gaussian: the typical distance between quantiles a window apart, and the central 90%'s extent.
GAUSSIAN_GAP, GAUSSIAN_EXTENT = 0.18, 3.3
MOST_EMPHASIS = 100
MOST_WHITENED_COLUMNS = 512


def standardised(x: Array, weights: Array) -> tuple[Array, Array]:
    """The rows at zero mean and unit variance, and the columns' variances."""
    shares = weights / weights.sum()
    centred = x - x[:1]  # a constant column becomes exactly zero
    centred = centred - matmul(shares, centred)[None]
    variances = matmul(shares, centred**2)
    return centred * lax.rsqrt(jnp.where(variances > 0, variances, 1))[None], variances


def whitened(z: Array, weights: Array) -> Array:
    """Uncorrelated columns, which show thin, slanted clusters. Very wide rows are left as they are."""
    if z.shape[1] > min(len(z), MOST_WHITENED_COLUMNS):
        return z
    identity = jnp.eye(z.shape[1], dtype=z.dtype)
    correlation = matmul(z.T * (weights / weights.sum())[None], z)
    # The ridge keeps dependent columns from turning rounding into a direction of its own.
    root = jnp.linalg.cholesky(correlation + 1e-5 * len(identity) * identity)
    return matmul(z, solve_triangular(root, identity, lower=True).T)


def quantiles(x: Array, weights: Array) -> Array:
    """(D, QUANTILES) each column's sorted values, in rows that are spread evenly over the weight."""
    ends = jnp.cumsum(weights)
    # The offset keeps whole-number weights from landing exactly between two rows.
    targets = (jnp.arange(QUANTILES, dtype=x.dtype) + 0.4142) * (ends[-1] / QUANTILES)
    return jnp.sort(x[jnp.searchsorted(ends, targets)].T, axis=1)


def sharpened(x: Array, ordered: Array) -> Array:
    """(2, N, D) columns in their local spreads, stressed mildly and strongly where they form clumps.

    Standardising shrinks just the columns that clusters or outliers stretch, until noise drowns them.
    """
    gaps = ordered[:, WINDOW:] - ordered[:, :-WINDOW]
    log_gap = jnp.log(jnp.where(gaps > 0, gaps, 1)).sum(1) / jnp.maximum((gaps > 0).sum(1), 1)
    width = jnp.exp(log_gap) / GAUSSIAN_GAP
    extent = (ordered[:, -1 - WINDOW] - ordered[:, WINDOW]) / GAUSSIAN_EXTENT
    clumping = (extent / width)[None] ** jnp.array([[1], [3]], x.dtype)
    # A column that is nearly always one value is left out: its rare rows would draw every seed.
    scales = jnp.where(extent[None] > 0, jnp.minimum(clumping, MOST_EMPHASIS) / width[None], 0)
    return (x - ordered[None, :, QUANTILES // 2])[None] * scales[:, None, :]


def rounding_variances(ordered: Array) -> Array:
    """(D,) the variance of rounding to the finest step in each column: negligible unless it is discrete."""
    steps = ordered[:, 1:] - ordered[:, :-1]
    finest = jnp.where(steps > 0, steps, jnp.inf).min(1)
    return jnp.where(jnp.isfinite(finest), finest, 0) ** 2 / 12
