"""Two ways to divide standardised rows among k cells: greedy k-means++, and LBG splitting."""

import math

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

LLOYD_STEPS = 10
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
    """Each row's nearest seed.

    Each seed is the best of a few rows drawn in proportion to their squared distance from the seeds so far.
    """
    if native.serves(z.dtype):
        return native.on_cpu(native.nearest_seeds, _portable_kmeans_pp, draws, z, weights)
    return _portable_kmeans_pp(draws, z, weights)


def _portable_kmeans_pp(draws: Array, z: Array, weights: Array) -> Array:
    columns, lengths = z.T, (z * z).sum(1)
    too_close = EXPANDED_LIMIT * (weights * lengths).sum()

    def add_seed(carry: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (nearest, labels), (index, own) = carry, step
        masses = weights * jnp.where(index == 0, 1, nearest)
        trials = _draw(jnp.where(masses.sum() > 0, masses, weights), own)
        distances = lax.cond(
            any_in_batch(masses.sum() < too_close),
            lambda: ((columns[None] - z[trials][:, :, None]) ** 2).sum(1),
            lambda: lengths[None] + lengths[trials][:, None] - 2 * matmul(z[trials], columns),
        )
        distances = jnp.clip(distances, 0, nearest[None])
        # The first seed is left to chance, or every start would begin in the middle.
        best = jnp.where(index == 0, 0, jnp.argmin(matmul(distances, weights)))
        return (distances[best], jnp.where(distances[best] < nearest, index, labels)), None

    first = (jnp.full_like(weights, jnp.inf), jnp.zeros(len(z), jnp.int32))
    return lax.scan(add_seed, first, (jnp.arange(len(draws), dtype=jnp.int32), draws))[0][1]


def lbg(key: Array, z: Array, weights: Array, k: int) -> Array:
    """Each row's cell, by Linde, Buzo and Gray: split the cells, refine them by Lloyd's steps, and repeat.

    Where ``k`` is no power of two, the last round splits the cells with the most distortion.
    """
    slots = jnp.arange(k)
    nudges = 0.02 * (uniforms(key, (k, z.shape[1])).astype(z.dtype) - 0.5)

    def quantiser(centres: Array, used: Array | int) -> GMM:
        """Components this narrow make the E-step's assignments hard."""
        return GMM(jnp.where(slots < used, 1 / k, 0).astype(z.dtype), centres, jnp.full_like(centres, 1e-12))

    def grow(round_: Array, cells: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centres, spreads, distortions = cells
        used = 2**round_
        order = jnp.argsort(-jnp.where(slots < used, distortions, -1))
        parent = jnp.where(slots < used, slots, order[jnp.maximum(slots - used, 0)])
        centres = centres[parent] + nudges * jnp.sqrt(spreads[parent])

        def lloyd(_: Array, cells: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            sums = measure(quantiser(cells[0], 2 * used), z, weights, "diagonal")
            counts = jnp.maximum(sums.counts, jnp.finfo(z.dtype).tiny)[:, None]
            return cells[0] + sums.first / counts, sums.second / counts, sums.second.sum(1)

        return lax.fori_loop(0, LLOYD_STEPS, lloyd, (centres, spreads, distortions))

    one_cell = (jnp.zeros_like(nudges), jnp.ones_like(nudges), jnp.ones(k, z.dtype))
    return predict(quantiser(lax.fori_loop(0, (k - 1).bit_length(), grow, one_cell)[0], k), z)
