"""Two ways to divide scaled rows among k cells: k-means from greedy seeds, and LBG splitting."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgmm.core import native
from jaxgmm.core.blocks import any_in_batch
from jaxgmm.core.densities import predict
from jaxgmm.core.expectation import measure
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import matmul

LBG_STEPS = 10
MOST_LLOYD_STEPS = 30
SETTLED = 1e-3  # k-means ends when a step removes less than this share of the distortion
# Rounded rows often lie exactly between two centres. A quantiser this much narrower than its cells shares
# them out, where rounding, and so the columns' units, would otherwise decide.
SOFTNESS = 1e-3
HARD = 1e-12
TIE = 1e-5
DRAW_GROUP = 64
# Below this share of the rows' squared length, expanded squared distances are mostly rounding.
EXPANDED_LIMIT = 1e-4


def uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """Numbers in [0, 1) from MurmurHash3's finaliser. ``jax.random`` is slow to compile."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) * np.uint32(0x9E3779B9)
    for word in (key if key.dtype == jnp.uint32 else jax.random.key_data(key))[-2:]:
        bits = bits + word
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (bits >> 8).astype(jnp.float32) / 2**24


def seeding_draws(key: Array, candidates: int, k: int) -> Array:
    """The numbers that ``greedy_kmeans_pp`` consumes, for several candidates."""
    return uniforms(key, (candidates, k, 2 + int(math.log(k))))


def _draw(masses: Array, draws: Array) -> Array:
    """Rows in proportion to ``masses``: a group, then a row in it, to spare a long cumulative sum."""
    groups = jnp.pad(masses, (0, -len(masses) % DRAW_GROUP)).reshape(-1, DRAW_GROUP)

    def locate(masses: Array, target: Array) -> tuple[Array, Array]:
        before = jnp.cumsum(masses) - masses
        # The last entry with mass that begins at or before the target: rounding cannot pick an empty one.
        index = jnp.where((masses > 0) & (before <= target), jnp.arange(len(masses)), 0).max()
        return index, target - before[index]

    totals = groups.sum(1)
    group, remainder = jax.vmap(locate, (None, 0))(totals, draws.astype(masses.dtype) * totals.sum())
    return group * DRAW_GROUP + jax.vmap(locate)(groups[group], remainder)[0]


def greedy_kmeans_pp(draws: Array, z: Array, weights: Array) -> Array:
    """(K,) the rows chosen as seeds.

    Each seed is the best of a few rows drawn in proportion to their squared distance from the seeds so far.
    """
    if native.serves(z.dtype):
        return native.on_cpu(native.seed_rows, _portable_kmeans_pp, draws, z, weights)
    return _portable_kmeans_pp(draws, z, weights)


def _portable_kmeans_pp(draws: Array, z: Array, weights: Array) -> Array:
    columns, lengths = z.T, (z * z).sum(1)
    too_close = EXPANDED_LIMIT * (weights * lengths).sum()

    def add_seed(nearest: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        index, own = step
        masses = weights * jnp.where(index == 0, 1, nearest)
        trials = _draw(jnp.where(masses.sum() > 0, masses, weights), own)
        distances = lax.cond(
            any_in_batch(masses.sum() < too_close),
            lambda: ((columns[None] - z[trials][:, :, None]) ** 2).sum(1),
            lambda: lengths[None] + lengths[trials][:, None] - 2 * matmul(z[trials], columns),
        )
        distances = jnp.clip(distances, 0, nearest[None])
        potentials = matmul(distances, weights)
        # The first seed is left to chance, or every start would begin in the middle.
        best = jnp.where(index == 0, 0, jnp.argmax(potentials <= (1 + TIE) * potentials.min()))
        return distances[best], trials[best].astype(jnp.int32)

    return lax.scan(add_seed, jnp.full_like(weights, jnp.inf), (jnp.arange(len(draws)), draws))[1]


def quantiser(centres: Array, variance: Array | float = HARD, used: Array | None = None) -> GMM:
    """A mixture so narrow that the E-step gives each row to its nearest centre, of the first ``used``."""
    k = len(centres)
    weights = jnp.where(jnp.arange(k) < (k if used is None else used), 1 / k, 0).astype(centres.dtype)
    return GMM(weights, centres, jnp.full_like(centres, variance))


def _lloyd_step(model: GMM, z: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The cells' means, their (K, D) mean squares about the old centres, and their weights."""
    sums = measure(model, z, weights, "diagonal")
    counts = jnp.maximum(sums.counts, jnp.finfo(z.dtype).tiny)
    return model.means + sums.first / counts[:, None], sums.second / counts[:, None], counts


def kmeans(draws: Array, z: Array, weights: Array) -> tuple[Array, Array]:
    """The centres, and their distortion."""

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        centres, variance, _, distortion, steps = carry
        moved, squares, counts = _lloyd_step(quantiser(centres, variance), z, weights)
        spreads = squares.mean(1)
        variance = jnp.maximum(SOFTNESS * jnp.where(spreads > 0, spreads, spreads.max()).min(), HARD)
        # The first step only measures how soft the others may be.
        return jnp.where(steps > 0, moved, centres), variance, distortion, matmul(counts, spreads), steps + 1

    def unsettled(carry: tuple[Array, ...]) -> Array:
        *_, before, after, steps = carry
        return (steps < 3) | ((after < (1 - SETTLED) * before) & (steps <= MOST_LLOYD_STEPS))

    zero = jnp.zeros_like(z, shape=())
    first: Any = z[greedy_kmeans_pp(draws, z, weights)], zero + HARD, zero, zero, jnp.zeros_like(z, jnp.int32, ())
    centres, _, _, distortion, _ = lax.while_loop(unsettled, step, first)
    return centres, distortion


def nearest(centres: Array, z: Array) -> Array:
    return predict(quantiser(centres), z).astype(jnp.int32)


def lbg(key: Array, z: Array, weights: Array, k: int) -> Array:
    """The centres, by Linde, Buzo and Gray: split the cells, refine them by Lloyd's steps, and repeat.

    Where ``k`` is no power of two, the last round splits the cells with the most distortion.
    """
    slots = jnp.arange(k)
    nudges = 0.02 * (uniforms(key, (k, z.shape[1])).astype(z.dtype) - 0.5)

    def grow(round_: Array, cells: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centres, spreads, counts = cells
        used = 2**round_
        order = jnp.argsort(-jnp.where(slots < used, counts * spreads.sum(1), -1))
        parent = jnp.where(slots < used, slots, order[jnp.maximum(slots - used, 0)])
        centres = centres[parent] + nudges * jnp.sqrt(spreads[parent])
        return lax.fori_loop(
            0,
            LBG_STEPS,
            lambda _, cells: _lloyd_step(quantiser(cells[0], used=2 * used), z, weights),
            (centres, spreads, counts),
        )

    one_cell = (jnp.zeros_like(nudges), jnp.ones_like(nudges), jnp.ones(k, z.dtype))
    return lax.fori_loop(0, (k - 1).bit_length(), grow, one_cell)[0]
