"""Starting models. Neither method depends on the columns' units or origins."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgmm.core import partitions, views
from jaxgmm.core.components import reseed
from jaxgmm.core.expectation import measure, weights_for
from jaxgmm.core.maximisation import m_step
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.precision import einsum, matmul
from jaxgmm.core.statistics import Stats, resolve_moments

METHODS = ("k-means++", "lbg")
TRIAL_STEPS = 4
# A column that shows no spread within any cell, and no step, starts with this share of its variance.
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
    (z, spread), ordered = views.standardised(x, weights), views.quantiles(x, weights)
    rounding = views.rounding_variances(ordered)

    def refined(labels: Array, steps: int) -> Stats:
        stats, widening = _cell_statistics(x, weights, labels, k, covariance, spread, rounding)

        def em(_: Array, stats: Stats) -> Stats:
            model = m_step(stats.widened(widening(stats.counts)))
            return Stats(model, *measure(model, x, weights, resolve_moments(model, None)))

        return lax.fori_loop(0, steps, em, stats)

    if method == "lbg":
        return reseed(refined(partitions.lbg(key, z, weights, k), 1).model)

    # No one scaling shows every kind of cluster, so the likelihood chooses.
    white, sharp = views.whitened(z, weights), views.sharpened(x, ordered)
    scalings = jnp.concatenate([jnp.stack([z, white, white]), sharp])
    draws = partitions.seeding_draws(key, len(scalings), k)
    labels = jax.vmap(partitions.greedy_kmeans_pp, (0, 0, None))(draws, scalings, weights)
    tried = lax.map(partial(refined, steps=TRIAL_STEPS), labels)
    return reseed(tried.model[jnp.argmax(jnp.nan_to_num(tried.log_likelihood, nan=-jnp.inf))])


def _typical_variances(counts: Array, first: Array, second: Array) -> Array:
    """(D,) the geometric mean over cells that have any spread: one wide cell would rule the plain mean."""
    sizes = jnp.where(counts > 0, counts, 1)[:, None]
    variances = second / sizes - (first / sizes) ** 2
    shares = jnp.where(variances > 0, sizes, 0)
    totals = shares.sum(0)
    logs = (shares * jnp.log(jnp.where(variances > 0, variances, 1))).sum(0)
    return jnp.where(totals > 0, jnp.exp(logs / totals), 0)


def _cell_statistics(
    x: Array, weights: Array, labels: Array, k: int, covariance: str, spread: Array, rounding: Array
) -> tuple[Stats, Callable[[Array], Array]]:
    """The statistics of a hard partition, and what to widen a component by for a given count.

    Widening by a row's worth of the pooled variance keeps a cell of one or two rows from collapsing. A full
    covariance needs a row for each column. Widening by ``rounding`` keeps a candidate from winning only
    because it splits on a discrete column.
    """
    per_cell = partial(jax.ops.segment_sum, segment_ids=labels, num_segments=k)
    # Measuring from a row of the cell leaves exact zeros where the cell has no spread.
    rows = jax.ops.segment_max(jnp.where(weights != 0, jnp.arange(len(x)), 0), labels, k)
    anchors = x[jnp.maximum(rows, 0)]
    gaps = x - anchors[labels]
    weighted = weights[:, None] * gaps
    sums = per_cell(jnp.concatenate([weighted, weighted * gaps, weights[:, None]], axis=1))
    first, second, counts = sums[:, : x.shape[1]], sums[:, x.shape[1] : -1], sums[:, -1]
    pooled = _typical_variances(counts, first, second)
    fallback = jnp.where(spread > 0, POINT_MASS_SHARE * spread, 1)
    least = jnp.where(pooled + rounding > 0, rounding, fallback)
    variances = jnp.broadcast_to(pooled + least, anchors.shape)
    model = in_family(GMM(counts / counts.sum(), anchors, variances), covariance)
    stats = Stats(model, jnp.zeros((), x.dtype), counts.sum(), counts, first, second)
    if covariance == "tied":
        stats = stats.replace(scatter=einsum("nd,ne->de", weighted, gaps))
    if covariance == "full":
        full = lax.map(lambda cell: matmul(weighted.T * (labels == cell)[None], gaps), jnp.arange(k))
        stats = stats.replace(full=full)
    rows_added = x.shape[1] if covariance == "full" else 1

    def widening(counts: Array) -> Array:
        return (rows_added / (counts + rows_added))[:, None] * pooled[None] + least[None]

    return stats, widening
