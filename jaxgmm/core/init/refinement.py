"""Choosing among partitions of the rows, and improving the choice by merging and splitting clusters.

On real tables a slightly likelier partition is no nearer the true classes, and has often split off outliers
or one repeated value. So a candidate must gain under a tied covariance, where a degenerate cluster cannot
win, and then also under the family's own covariances, regularised. Without that second test, the adjusted
Rand index on the thyroid table falls from 0.86 to 0.41.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.degeneracy import rows_needed
from jaxgmm.core.families import Family
from jaxgmm.core.init.clusters import Clusters, Rows, TiedFit
from jaxgmm.runtime.arrays import any_in_batch, choose, cond, fori_loop, matmul, namespace, top_k, while_loop
from jaxgmm.runtime.linalg import squared_norms

# A gain in tied log-likelihood a row that needs no second test. On small tables that test would refuse even
# clusters ten standard deviations apart, since a full component has so many parameters.
DECISIVE_GAIN = 0.5
# The same for each row that moves, where they lie five standard deviations from the rest. Without it, a dozen
# remote rows among 2,000 get their component for only two keys of five.
REMOTE_GAIN = 10
MOST_EXCHANGES = 8
SEED_CANDIDATES = 32


class Candidate(NamedTuple):
    clusters: Clusters
    tied: TiedFit

    @classmethod
    def of(cls, rows: Rows, labels: Array) -> "Candidate":
        clusters = rows.clusters(labels)
        return cls(clusters, rows.tied_fit(clusters))


def best_clusters(rows: Rows, partitions: Array, family: Family) -> Clusters:
    """The first of the (P, N) partitions, unless another is clearly better; and then its exchanges."""

    def compare(index: Array, best: Candidate) -> Candidate:
        rival = Candidate.of(rows, partitions[index])
        gain = rival.tied.log_likelihood - best.tied.log_likelihood
        promising = _beyond_chance(rows, gain)
        decisive = promising & (gain > DECISIVE_GAIN)
        confirmed = _confirmed(rows, family, best, rival, promising & ~decisive, _is_remote(rows, gain))
        return choose(decisive | confirmed, rival, best)

    def exchange(carry: tuple[Candidate, Array, Array]) -> tuple[Candidate, Array, Array]:
        best, count, _ = carry
        rival, accepted = _exchange(rows, family, best)
        return choose(accepted, rival, best), count + 1, accepted

    def goes_on(carry: tuple[Candidate, Array, Array]) -> Array:
        _, count, accepted = carry
        return accepted & (count < MOST_EXCHANGES)

    best = fori_loop(1, len(partitions), compare, Candidate.of(rows, partitions[0]))
    first = best, namespace(rows.x).zeros((), np.int32), rows.weights.sum() > 0
    return while_loop(goes_on, exchange, first)[0].clusters


def _exchange(rows: Rows, family: Family, best: Candidate) -> tuple[Candidate, Array]:
    """Merge the two closest clusters, and give the spare one to outlying rows; and whether that is better.

    k-means would rather halve a large cluster than give a centre to a rare one. Of ten clusters of 12 rows
    in 4,000, six standard deviations from the rest, nine are found with this step and two without.
    """
    xp, labels = namespace(rows.x), best.clusters.labels
    origin = best.clusters.means[best.clusters.counts.argmax()]
    means = best.tied.whitened(best.clusters.means - origin[None])
    kept, spare = _closest_pair(best.clusters.counts, means)
    merged = xp.where(labels == spare, kept, labels)
    moved = _outlying_group(best.tied.whitened(best.clusters.residuals), means.take(labels, 0), rows.weights)
    rival = Candidate.of(rows, xp.where(moved, spare, merged))

    gain = rival.tied.log_likelihood - best.tied.log_likelihood
    has_enough_rows = moved.sum() >= math.ceil(rows_needed(family, rows.x.shape[1]))
    remote = _is_remote(rows, gain, moved)
    confirmed = _confirmed(rows, family, best, rival, has_enough_rows & _beyond_chance(rows, gain), remote)

    def merge_is_free() -> Array:
        loss = best.tied.log_likelihood - Candidate.of(rows, merged).tied.log_likelihood
        return loss < _cost_of_a_component(rows, family)

    # Two halves of one cluster merge at no loss. Two real clusters give way only to remote rows.
    is_spare = cond(any_in_batch(confirmed & ~remote), merge_is_free, lambda: confirmed)
    return rival, confirmed & (remote | is_spare)


def _beyond_chance(rows: Rows, gain: Array) -> Array:
    return gain > rows.x.shape[1] / rows.weights.sum()


def _is_remote(rows: Rows, gain: Array, moved: Array | None = None) -> Array:
    weights = rows.weights if moved is None else namespace(moved).where(moved, rows.weights, 0)
    return gain * rows.weights.sum() > REMOTE_GAIN * weights.sum()


def _cost_of_a_component(rows: Rows, family: Family) -> Array:
    """The mean log-likelihood that one component's parameters gain by chance, as in AIC."""
    return family.component_parameters(rows.x.shape[1]) / rows.weights.sum()


def _confirmed(
    rows: Rows, family: Family, best: Candidate, rival: Candidate, promising: Array, remote: Array
) -> Array:
    """Whether a ``promising`` rival also gains under the family. For remote rows, a small loss will do."""

    def gains() -> Array:
        before = rows.regularised_log_likelihood(best.clusters, family)
        after = rows.regularised_log_likelihood(rival.clusters, family)
        cost = _cost_of_a_component(rows, family)
        return promising & (after - before > namespace(cost).where(remote, -cost, cost))

    return cond(any_in_batch(promising), gains, lambda: promising)


def _closest_pair(counts: Array, means: Array) -> tuple[Array, Array]:
    """The two clusters that are cheapest to merge, by Ward's criterion on (K, D) whitened means."""
    xp, k = namespace(means), len(means)
    sizes = counts[:, None] * counts[None] / xp.maximum(counts[:, None] + counts[None], 1e-9)
    norms = squared_norms(means)
    costs = sizes * xp.maximum(norms[:, None] + norms[None] - 2 * matmul(means, means.T), 0)
    index = xp.arange(k, dtype=np.int32)
    pair = xp.argmin(xp.where(index[:, None] < index[None], costs, np.inf)).astype(np.int32)
    return pair // k, pair % k


def _outlying_group(residuals: Array, centres: Array, weights: Array) -> Array:
    """(N,) the rows that one more centre would take, where it removes the most distortion.

    Each whitened row is its cluster's centre plus its residual.
    """
    xp, z = namespace(residuals), centres + residuals
    distortions = xp.where(weights != 0, squared_norms(residuals), 0)

    def taken_by(centre: Array) -> Array:
        return distortions > squared_norms(z - centre[None])

    def lloyd_step(_: Array, centre: Array) -> Array:
        taken = xp.where(taken_by(centre), weights, 0)
        return matmul(taken, z) / xp.maximum(taken.sum(), 1e-9)

    seeds = z[top_k(distortions, min(SEED_CANDIDATES, len(z)))]
    margins = (distortions - squared_norms(z))[None] - squared_norms(seeds)[:, None]
    savings = matmul(xp.maximum(margins + matmul(2 * seeds, z.T), 0), weights)
    return taken_by(fori_loop(0, 2, lloyd_step, seeds[savings.argmax()]))
