"""Random numbers on both routes: ``jax.random`` for JAX keys, and the same numbers for NumPy's.

A NumPy key is the two words of a Threefry key (Salmon and others, 2011), as ``jax.random.key_data`` gives.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxgmm.runtime import native
from jaxgmm.runtime.arrays import ON_HOST, namespace

ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA
HOST_STREAM = 2**31  # far from the numbers that starts fold into a fit's key


def portable_threefry(key: np.ndarray, first: int, count: int) -> np.ndarray:
    """(count, 2) Threefry-2x32, of 20 rounds, on the counters from ``first`` on."""
    schedule = np.array([key[0], key[1], key[0] ^ key[1] ^ KEY_PARITY], np.uint32)
    counters = np.arange(first, first + count, dtype=np.uint64)
    left = (counters >> 32).astype(np.uint32) + schedule[0]
    right = counters.astype(np.uint32) + schedule[1]
    for group in range(1, 6):
        for bits in ROTATIONS[(group - 1) % 2]:
            left += right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left += schedule[group % 3]
        right += schedule[(group + 1) % 3]
        right += group
    return np.stack([left, right], axis=1)


def _threefry(key: np.ndarray, first: int, count: int) -> np.ndarray:
    return (native.threefry if native.is_built() else portable_threefry)(key[-2:], first, count)


def as_key(key: Any) -> Any:
    """The key that a trainer receives: a typed JAX key, or a NumPy key as it is."""
    if isinstance(key, ON_HOST) or key.dtype != np.uint32:
        return key
    return jax.random.wrap_key_data(key[..., -2:], impl="threefry2x32")


def fold_in(key: Any, number: Any) -> Any:
    """Another key for each whole number, as ``jax.random.fold_in`` gives."""
    if isinstance(key, ON_HOST):
        return _threefry(key, int(number) % 2**32, 1)[0]
    return jax.random.fold_in(as_key(key), number)


def split(key: Any, count: int = 2) -> Any:
    """Independent random keys from one, as ``jax.random.split`` gives.

    Args:
        key: a JAX key, or a NumPy key: the (2,) uint32 words that ``jax.random.key_data`` gives. A trainer's
            methods receive whichever suits the route.
        count: how many keys to make.

    Returns:
        (count,) JAX keys, or (count, 2) words for a NumPy key.

    Example:
        >>> jaxgmm.backend.split(np.array([0, 7], np.uint32), 3).shape
        (3, 2)

    References:
        Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011.
    """
    if isinstance(key, ON_HOST):
        return _threefry(key, 0, count)
    with jax.threefry_partitionable(True):  # JAX's default, and the order of counters that NumPy keys follow
        return jax.random.split(as_key(key), count)


def uniform(key: Any, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    """Uniform random numbers between 0 and 1, the same for a JAX key and its NumPy words.

    They are those of ``jax.random.uniform``, except that none is 0, so that their logarithms are finite.

    Args:
        key: a JAX key, or a NumPy key: the (2,) uint32 words that ``jax.random.key_data`` gives.
        shape: the result's shape.
        dtype: float32 or float64.

    Returns:
        An array of the key's library.

    Example:
        >>> draws = jaxgmm.backend.uniform(np.array([0, 7], np.uint32), (3,))
        >>> np.allclose(draws, jax.random.uniform(jax.random.key(7), (3,)))
        True
    """
    limits = np.finfo(dtype)
    if not isinstance(key, ON_HOST):
        with jax.threefry_partitionable(True):
            return jax.random.uniform(as_key(key), shape, dtype, minval=limits.tiny)
    words = _threefry(key, 0, math.prod(shape))
    if dtype == np.float32:
        bits = words[:, 0] ^ words[:, 1]
    else:
        bits = words[:, 0].astype(np.uint64) << 32 | words[:, 1]
    mantissas = (bits >> (limits.bits - limits.nmant)).view(f"i{limits.dtype.itemsize}")
    return np.maximum(mantissas.astype(dtype) * limits.eps, limits.tiny).reshape(shape)


def normal(key: Any, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    """Standard normal random numbers, the same to rounding for a JAX key and its NumPy words.

    They come from the Box-Muller transform, since NumPy lacks the ``erf_inv`` that JAX uses. So they are not
    those of ``jax.random.normal``.

    Args:
        key: a JAX key, or a NumPy key: the (2,) uint32 words that ``jax.random.key_data`` gives.
        shape: the result's shape.
        dtype: float32 or float64.

    Returns:
        An array of the key's library.

    Example:
        >>> jaxgmm.backend.normal(np.array([0, 7], np.uint32), (2, 3)).shape
        (2, 3)

    References:
        Box and Muller, "A note on the generation of random normal deviates", 1958.
    """
    count = math.prod(shape)
    draws = uniform(key, (2, -(-count // 2)), dtype)
    xp = namespace(draws)
    radii = xp.sqrt(-2 * xp.log(1 - draws[0]))
    angles = (2 * math.pi * draws[1]).astype(np.float32)  # NumPy's float64 sine is several times slower
    pairs = radii[None] * xp.stack([xp.cos(angles), xp.sin(angles)]).astype(dtype)
    return pairs.reshape(-1)[:count].reshape(shape)


def host_generator(key: np.ndarray) -> np.random.Generator:
    """For choosing rows on the host, on either route.

    The key is hashed first: key 0 would otherwise repeat ``default_rng(0)``, which may have made the data.
    """
    return np.random.Generator(np.random.PCG64(fold_in(key, HOST_STREAM).tolist()))
