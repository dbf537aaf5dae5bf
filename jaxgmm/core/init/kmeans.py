"""Two ways to partition scaled rows into k clusters: k-means from greedy seeds, and LBG splitting."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxgmm.core import kernel
from jaxgmm.core.densities import predict
from jaxgmm.core.e_step import accumulate_in_blocks
from jaxgmm.core.model import GMM, assemble
from jaxgmm.core.statistics import Accumulator
from jaxgmm.runtime import arrays, native, random
from jaxgmm.runtime.arrays import any_in_batch, cond, fori_loop, matmul, namespace, set_at, while_loop
from jaxgmm.runtime.blocks import Blocks

T = TypeVar("T")
Seeding = Callable[[Array, Array, Array], Array]  # `greedy_kmeans_pp`, wherever it is to run

LBG_STEPS = 10
# k-means ends when a step removes less than this fraction of the distortion. With 0.01, the adjusted Rand
# index on digits falls by 0.03.
SETTLED = 1e-3
# A run is dropped if so many more steps like its last would leave it behind the best. On twelve real tables
# that changes no clustering, and saves a fifth of the fits' time.
CATCH_UP_STEPS = 10
# Rounded rows often lie exactly between two centres. A quantiser this much narrower than its clusters splits
# them evenly, where rounding, and so the columns' units, would otherwise decide: in 3 of 40 fits.
SOFTNESS = 1e-3
HARD = 1e-12
TIE = 1e-5  # as in the kernel, so that both choose the same seeds
DRAW_GROUP = 64  # rows
# Below this fraction of the rows' squared length, expanded squared distances are mostly rounding, and
# seeds miss clusters that lie close together and far from the origin.
EXPANDED_LIMIT = 1e-4


def seeding_trials(k: int) -> int:
    """How many rows are tried for each seed."""
    return 2 + int(math.log(k))


def seeding_draws(key: Array, runs: tuple[int, ...], k: int) -> Array:
    """The numbers that ``greedy_kmeans_pp`` consumes, with leading axes for several runs."""
    return random.uniform(key, (*runs, k, seeding_trials(k)))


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
    """(..., K) the rows chosen as seeds. The arguments may have leading axes for several runs.

    Each seed is the best of a few rows drawn in proportion to their squared distance from the seeds so far.
    """

    def portable(draws: Array, z: Array, weights: Array, blocks: Blocks) -> Array:
        return for_each_run(_portable_kmeans_pp, draws, z, weights)

    return native.or_else(native.seed_rows, portable, draws, z, weights)


def for_each_run(function: Callable[[Any, Array, Array], T], runs: Any, z: Array, weights: Array) -> T:
    """``function(run, z, weights)`` over any leading axes, which broadcast as they do in the kernel."""
    if z.ndim == 2:
        return function(runs, z, weights)

    def one(run: Any, index: Array) -> T:
        return for_each_run(function, run, *(array[index if len(array) > 1 else 0] for array in (z, weights)))

    return arrays.map(one, runs, namespace(z).arange(len(jax.tree.leaves(runs)[0])))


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

    # Made like z, so that they vary as it does under a caller's shard_map.
    no_seeds = xp.full_like(lengths, np.inf), xp.zeros_like(z, np.int32, shape=len(draws))
    return fori_loop(0, len(draws), add_seed, no_seeds)[1]


def quantiser(centres: Array, variance: Array | float = HARD, used: Any = True) -> GMM:
    """A mixture so narrow that the E-step gives each row to the nearest of the centres that are ``used``."""
    xp, k = namespace(centres), centres.shape[-2]
    weights = xp.where(used, xp.full(centres.shape[:-1], 1 / k, centres.dtype), 0)
    return assemble(weights, centres, xp.zeros(centres.shape, centres.dtype) + variance)


def _lloyd_step(model: GMM, z: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The clusters' means, their (K, D) mean squares about the old centres, and their weights."""

    def portable(model: GMM, z: Array, weights: Array, blocks: Blocks) -> Accumulator:
        return for_each_run(
            partial(accumulate_in_blocks, moments="diagonal", blocks=blocks), model, z, weights
        )

    sums = native.or_else(partial(kernel.accumulate, moments="diagonal"), portable, model, z, weights)
    counts = model.xp.maximum(sums.counts, np.finfo(z.dtype).tiny)
    return model.means + sums.first / counts[..., None], sums.second / counts[..., None], counts


class _LloydState(NamedTuple):
    """Of (S, R) runs."""

    centres: Array
    variance: Array  # the quantiser's
    distortion: Array
    running: Array
    steps: Array


def kmeans(draws: Array, z: Array, weights: Array, runs: Any, most_steps: Any, seeding: Seeding) -> Array:
    """Lloyd's algorithm from greedy seeds, for several runs side by side on each of several scalings.

    Args:
        draws: (S, R, K, T) from ``seeding_draws``.
        z: (S, N, D) the rows under each scaling.
        weights: (N,) of the rows.
        runs: (S,) how many of the R runs to make.
        most_steps: for each run.
        seeding: chooses the seeds.

    Returns:
        (S, K, D) for each scaling, the centres of its run with the least distortion.
    """
    xp = namespace(z)
    wanted = xp.arange(draws.shape[1])[None] < runs[:, None]
    chosen = seeding(draws, z[:, None], xp.where(wanted[..., None], weights[None, None], 0))
    return best_of_lloyd(z[xp.arange(len(z))[:, None, None], chosen], z, weights, wanted, most_steps)


def best_of_lloyd(seeds: Array, z: Array, weights: Array, wanted: Array, most_steps: Any) -> Array:
    """``kmeans`` from (S, R, K, D) centres, for the (S, R) runs that are ``wanted``."""
    xp = namespace(z)

    def step(state: _LloydState) -> _LloydState:
        running = state.running[..., None]  # the kernel skips a model without weights
        model = quantiser(state.centres, state.variance[..., None, None], running)
        means, squares, counts = _lloyd_step(model, z[:, None], weights[None, None])
        variances = squares.sum(-1) / z.shape[-1]
        narrowest = xp.where(variances > 0, variances, variances.max(-1, keepdims=True)).min(-1)
        distortion = xp.where(state.running, (counts * variances).sum(-1), state.distortion)

        gain = state.distortion - distortion
        shortfall = distortion - distortion.min(-1, keepdims=True)
        promising = (gain > SETTLED * state.distortion) & (CATCH_UP_STEPS * gain > shortfall)
        moves = running[..., None] & (state.steps > 0)  # the first step only sets the variance
        return _LloydState(
            centres=xp.where(moves, means, state.centres),
            variance=xp.maximum(SOFTNESS * narrowest, HARD),
            distortion=distortion,
            running=state.running & (promising | (state.steps < 2)) & (state.steps < most_steps),
            steps=state.steps + 1,
        )

    zeros = xp.zeros_like(z, shape=seeds.shape[:2])
    running = wanted & (zeros == 0)  # so that under a caller's shard_map it varies as z does
    first = _LloydState(seeds, zeros + HARD, zeros + np.inf, running, steps=xp.zeros((), np.int32))
    last = while_loop(lambda state: state.running.any(), step, first)
    # The first of those that tie, so that rounding does not choose among them.
    best = (last.distortion <= (1 + TIE) * last.distortion.min(-1, keepdims=True)).argmax(-1)
    return last.centres[xp.arange(len(z)), best]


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
            lambda _, clusters: _lloyd_step(quantiser(clusters[0], used=slots < 2 * used), z, weights),
            (centres, variances, counts),
        )

    one_cluster = (xp.zeros_like(nudges), xp.ones_like(nudges), xp.ones(k, z.dtype))
    return fori_loop(0, (k - 1).bit_length(), grow, one_cluster)[0]
