"""Starting models. Neither method depends on the columns' units or origins."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxgmm.core import partitions
from jaxgmm.core.components import reseed
from jaxgmm.core.expectation import measure, weights_for
from jaxgmm.core.maximisation import m_step
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.precision import einsum, matmul
from jaxgmm.core.statistics import Stats, resolve_moments

METHODS = ("k-means++", "lbg")
TRIAL_STEPS = 4
# A column that is constant within every cell starts with this share of its overall variance.
POINT_MASS_SHARE = 0.01


def check_method(method: str) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"the start must be {' or '.join(map(repr, METHODS))}, or a GMM; got {method!r}")


@partial(jax.jit, static_argnames=("k", "method", "covariance"))
def start(key: Array, x: Array, k: int, method: str, covariance: str, weights: Array | None) -> GMM:
    check_method(method)
    x = x.reshape(len(x), -1).astype(jnp.result_type(x.dtype, jnp.float32))
    weights = weights_for(x, weights)
    weights = weights * ((weights != 0).sum() / weights.sum()).astype(x.dtype)  # so that counts are in rows
    x = jnp.where(weights[:, None] != 0, x, x[jnp.argmax(weights)][None])
    z, spread = _standardised(x, weights)

    def refined(labels: Array, steps: int) -> Stats:
        stats, widening = _cell_statistics(x, weights, labels, k, covariance, spread)

        def em(_: Array, stats: Stats) -> Stats:
            model = m_step(stats.widened(widening(stats.counts)))
            return Stats(model, *measure(model, x, weights, resolve_moments(model, None)))

        return lax.fori_loop(0, steps, em, stats)

    if method == "lbg":
        return reseed(refined(partitions.lbg(key, z, weights, k), 1).model)

    # Standardised columns miss thin, slanted clusters, and whitened ones miss round clusters in a line.
    views = jnp.repeat(jnp.stack([z, _whitened(z, weights)]), 2, axis=0)
    draws = partitions.seeding_draws(key, len(views), k)
    labels = jax.vmap(partitions.greedy_kmeans_pp, (0, 0, None))(draws, views, weights)
    tried = lax.map(partial(refined, steps=TRIAL_STEPS), labels)
    return reseed(tried.model[jnp.argmax(jnp.nan_to_num(tried.log_likelihood, nan=-jnp.inf))])


def _standardised(x: Array, weights: Array) -> tuple[Array, Array]:
    """The rows at zero mean and unit variance, and the columns' variances."""
    shares = weights / weights.sum()
    centred = x - x[:1]  # a constant column becomes exactly zero
    centred = centred - matmul(shares, centred)[None]
    variances = matmul(shares, centred**2)
    return centred * lax.rsqrt(jnp.where(variances > 0, variances, 1))[None], variances


def _whitened(z: Array, weights: Array) -> Array:
    identity = jnp.eye(z.shape[1], dtype=z.dtype)
    correlation = matmul(z.T * (weights / weights.sum())[None], z)
    # The ridge keeps dependent columns from turning rounding into a direction of its own.
    root = jnp.linalg.cholesky(correlation + 1e-5 * len(identity) * identity)
    return matmul(z, solve_triangular(root, identity, lower=True).T)


def _cell_statistics(
    x: Array, weights: Array, labels: Array, k: int, covariance: str, spread: Array
) -> tuple[Stats, Callable[[Array], Array]]:
    """The statistics of a hard partition, and what to widen a component by for a given count.

    Widening by a row's worth of the pooled variance keeps a cell of one or two rows from collapsing. A full
    covariance needs a row for each column.
    """
    per_cell = partial(jax.ops.segment_sum, segment_ids=labels, num_segments=k)
    # Measuring from a row of the cell leaves exact zeros where the cell has no spread.
    rows = jax.ops.segment_max(jnp.where(weights != 0, jnp.arange(len(x)), 0), labels, k)
    anchors = x[jnp.maximum(rows, 0)]
    gaps = x - anchors[labels]
    weighted = weights[:, None] * gaps
    sums = per_cell(jnp.concatenate([weighted, weighted * gaps, weights[:, None]], axis=1))
    first, second, counts = sums[:, : x.shape[1]], sums[:, x.shape[1] : -1], sums[:, -1]
    pooled = (
        jnp.maximum(second - first**2 / jnp.where(counts > 0, counts, 1)[:, None], 0).sum(0) / counts.sum()
    )
    point_masses = jnp.where(pooled > 0, 0, jnp.where(spread > 0, POINT_MASS_SHARE * spread, 1))
    variances = jnp.broadcast_to(pooled + point_masses, anchors.shape)
    model = in_family(GMM(counts / counts.sum(), anchors, variances), covariance)
    stats = Stats(model, jnp.zeros((), x.dtype), counts.sum(), counts, first, second)
    if covariance == "tied":
        stats = stats.replace(scatter=einsum("nd,ne->de", weighted, gaps))
    if covariance == "full":
        full = lax.map(lambda cell: matmul(weighted.T * (labels == cell)[None], gaps), jnp.arange(k))
        stats = stats.replace(full=full)
    rows_added = x.shape[1] if covariance == "full" else 1

    def widening(counts: Array) -> Array:
        return (rows_added / (counts + rows_added))[:, None] * pooled[None] + point_masses[None]

    return stats, widening
