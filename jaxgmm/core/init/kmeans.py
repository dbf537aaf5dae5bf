"""Two ways to partition scaled rows into k clusters: k-means from greedy seeds, and LBG splitting."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.densities import predict
from jaxgmm.core.e_step import accumulate
from jaxgmm.core.model import GMM, assemble
from jaxgmm.runtime import native, random
from jaxgmm.runtime.arrays import any_in_batch, cond, fori_loop, matmul, namespace, set_at, while_loop

LBG_STEPS = 10
# k-means ends when a step removes less than this fraction of the distortion. With 0.01, the adjusted Rand
# index on digits falls by 0.03.
SETTLED = 1e-3
# Rounded rows often lie exactly between two centres. A quantiser this much narrower than its clusters splits
# them evenly, where rounding, and so the columns' units, would otherwise decide.
SOFTNESS = 1e-3
HARD = 1e-12
TIE = 1e-5
DRAW_GROUP = 64
# Below this fraction of the rows' squared length, expanded squared distances are mostly rounding.
EXPANDED_LIMIT = 1e-4


def seeding_draws(key: Array, candidates: int, k: int) -> Array:
    """The numbers that ``greedy_kmeans_pp`` consumes, for several candidates."""
    return random.uniform(key, (candidates, k, 2 + int(math.log(k))))


def _draw(masses: Array, draws: Array) -> Array:
    """Rows in proportion to ``masses``: a group, then a row in it, to spare a long cumulative sum."""
    xp = namespace(masses)
    groups = xp.pad(masses, (0, -len(masses) % DRAW_GROUP)).reshape(-1, DRAW_GROUP)

    def locate(masses: Array, targets: Array) -> tuple[Array, Array]:
        before = xp.cumsum(masses, 1) - masses
        # The last entry with mass that begins at or before the target: rounding cannot pick an empty one.
        passed = (masses > 0) & (before <= targets[:, None])
        places = xp.where(passed, xp.arange(masses.shape[1])[None], 0).max(1)
        return places, targets - xp.where(passed, before, 0).max(1)

    totals = groups.sum(1)
    group, remainder = locate(totals[None], draws.astype(masses.dtype) * totals.sum())
    return group * DRAW_GROUP + locate(groups[group], remainder)[0]


def greedy_kmeans_pp(draws: Array, z: Array, weights: Array) -> Array:
    """(K,) the rows chosen as seeds.

    Each seed is the best of a few rows drawn in proportion to their squared distance from the seeds so far.
    """
    return native.or_else(native.seed_rows, _portable_kmeans_pp, draws, z, weights)


def _portable_kmeans_pp(draws: Array, z: Array, weights: Array) -> Array:
    xp = namespace(z)
    columns, lengths = z.T, (z * z).sum(1)
    too_close = EXPANDED_LIMIT * (weights * lengths).sum()

    def add_seed(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (nearest, chosen), own = carry, draws[index]
        masses = weights * xp.where(index == 0, 1, nearest)
        trials = _draw(xp.where(masses.sum() > 0, masses, weights), own)
        distances = cond(
            any_in_batch(masses.sum() < too_close),
            lambda: ((columns[None] - z[trials][:, :, None]) ** 2).sum(1),
            lambda: lengths[None] + lengths[trials][:, None] - 2 * matmul(z[trials], columns),
        )
        distances = xp.clip(distances, 0, nearest[None])
        potentials = matmul(distances, weights)
        # The first seed is left to chance, or every start would begin in the middle.
        best = xp.where(index == 0, 0, xp.argmax(potentials <= (1 + TIE) * potentials.min()))
        return distances[best], set_at(chosen, index, trials[best].astype(np.int32))

    return fori_loop(
        0, len(draws), add_seed, (xp.full_like(weights, np.inf), xp.zeros(len(draws), np.int32))
    )[1]


def quantiser(centres: Array, variance: Array | float = HARD, used: Array | None = None) -> GMM:
    """A mixture so narrow that the E-step gives each row to its nearest centre, of the first ``used``."""
    xp = namespace(centres)
    k = len(centres)
    weights = xp.where(xp.arange(k) < (k if used is None else used), 1 / k, 0).astype(centres.dtype)
    return assemble(weights, centres, xp.full_like(centres, variance))


def _lloyd_step(model: GMM, z: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The clusters' means, their (K, D) mean squares about the old centres, and their weights."""
    xp = namespace(z)
    sums = accumulate(model, z, weights, "diagonal")
    counts = xp.maximum(sums.counts, np.finfo(z.dtype).tiny)
    return model.means + sums.first / counts[:, None], sums.second / counts[:, None], counts


class _LloydState(NamedTuple):
    centres: Array
    variance: Array  # the quantiser's
    previous_distortion: Array
    distortion: Array
    steps: Array


def kmeans(draws: Array, z: Array, weights: Array, most_steps: Any) -> tuple[Array, Array]:
    """The (K, D) centres after Lloyd's algorithm from greedy seeds, and their distortion."""
    xp = namespace(z)

    def step(state: _LloydState) -> _LloydState:
        means, squares, counts = _lloyd_step(quantiser(state.centres, state.variance), z, weights)
        variances = squares.mean(1)
        narrowest = xp.where(variances > 0, variances, variances.max()).min()
        return _LloydState(
            centres=xp.where(state.steps > 0, means, state.centres),  # the first only sets the variance
            variance=xp.maximum(SOFTNESS * narrowest, HARD),
            previous_distortion=state.distortion,
            distortion=matmul(counts, variances),
            steps=state.steps + 1,
        )

    def improving(state: _LloydState) -> Array:
        falling = state.distortion < (1 - SETTLED) * state.previous_distortion
        return ((state.steps < 3) | falling) & (state.steps <= most_steps)

    seeds, zero = z[greedy_kmeans_pp(draws, z, weights)], xp.zeros_like(z, shape=())
    last = while_loop(improving, step, _LloydState(seeds, zero + HARD, zero, zero, xp.zeros((), np.int32)))
    return last.centres, last.distortion


def nearest(centres: Array, z: Array) -> Array:
    return predict(quantiser(centres), z)


def lbg(key: Array, z: Array, weights: Array, k: int) -> Array:
    """The centres, by Linde, Buzo and Gray: split the clusters, refine them by Lloyd's steps, and repeat.

    Where ``k`` is no power of two, the last round splits the clusters with the most distortion.
    """
    xp = namespace(z)
    slots = xp.arange(k)
    nudges = 0.02 * (random.uniform(key, (k, z.shape[1])).astype(z.dtype) - 0.5)

    def grow(round_: Array, clusters: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centres, variances, counts = clusters
        used = 2**round_
        order = xp.argsort(-xp.where(slots < used, counts * variances.sum(1), -1), stable=True)
        parent = xp.where(slots < used, slots, order[xp.maximum(slots - used, 0)])
        centres = centres[parent] + nudges * xp.sqrt(variances[parent])
        return fori_loop(
            0,
            LBG_STEPS,
            lambda _, clusters: _lloyd_step(quantiser(clusters[0], used=2 * used), z, weights),
            (centres, variances, counts),
        )

    one_cluster = (xp.zeros_like(nudges), xp.ones_like(nudges), xp.ones(k, z.dtype))
    return fori_loop(0, (k - 1).bit_length(), grow, one_cluster)[0]
