"""Passes over the rows, a block at a time, so that no rows x components array is ever held."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.dtypes import float0

from jaxgmm.runtime.arrays import any_in_batch, namespace

T = TypeVar("T")

FEWEST_ROWS = 64


@dataclass(frozen=True)
class Blocks:
    """How a platform cuts up the rows.

    Attributes:
        most_rows: in a block.
        most_numbers: in a block's widest intermediate array.
        skips_padding: whether to test each block for weight. A GPU would wait on its host for each answer.
    """

    most_rows: int
    most_numbers: int
    skips_padding: bool

    def shared_by(self, copies: int) -> "Blocks":
        """For each of so many members of a ``vmap``."""
        return replace(self, most_numbers=self.most_numbers // copies)

    def rows(self, width: int) -> int:
        """A power of two of rows for intermediates that hold ``width`` numbers a row."""
        return 1 << (max(FEWEST_ROWS, min(self.most_rows, self.most_numbers // width)).bit_length() - 1)

    def sum(self, measure: Callable[[Array, Array], T], x: Array, weights: Array, width: int) -> T:
        """The compensated sum of ``measure(rows, weights)`` over the blocks."""
        return _sum_blocks(measure, x, weights, self.rows(width), self.skips_padding)

    def map(self, transform: Callable[[Array], Array], x: Array, width: int) -> Array:
        """``transform(x)``, for a function that treats each row by itself."""
        return _map_blocks(transform, x, self.rows(width))


ON_CPU = Blocks(most_rows=8192, most_numbers=2**21, skips_padding=True)
# On an H100, blocks an eighth of this size are 10% slower, and four times the size only 3% faster.
ON_ACCELERATOR = Blocks(most_rows=2**17, most_numbers=2**26, skips_padding=False)


def for_platform(function: Callable[[Blocks], T], x: Array) -> T:
    """``function`` of the blocks of whichever platform the program is lowered for."""
    if isinstance(x, np.ndarray) or len(x) <= ON_CPU.most_rows:  # so few rows would not repay tracing twice
        return function(ON_CPU)
    return lax.platform_dependent(cpu=partial(function, ON_CPU), default=partial(function, ON_ACCELERATOR))


def compensated_add(running: tuple[T, T], addend: T) -> tuple[T, T]:
    """One step of Kahan's summation on a (total, excess) pair of pytrees."""
    total, excess = running
    corrected = jax.tree.map(operator.sub, addend, excess)
    new_total = jax.tree.map(operator.add, total, corrected)

    def new_excess(new: Array, old: Array, added: Array) -> Array:
        xp = namespace(new)
        return xp.where(xp.isfinite(new), (new - old) - added, 0)

    return new_total, jax.tree.map(new_excess, new_total, total, corrected)


def sum_all(parts: Iterable[T]) -> T:
    """The compensated sum of pytrees on the host."""
    remaining = iter(parts)
    total, excess = next(remaining), None
    for part in remaining:
        excess = jax.tree.map(np.zeros_like, total) if excess is None else excess
        total, excess = compensated_add((total, excess), part)
    return total


@jax.custom_jvp
def may_count(weights: Array) -> Array:
    """Whether each weight is not zero. A derivative by the weights needs every row, so under one all are."""
    return weights != 0


@may_count.defjvp
def _every_row_may_count(primals: Any, tangents: Any) -> tuple[Array, Any]:
    (weights,) = primals
    return jnp.ones_like(weights, bool), np.zeros(weights.shape, float0)


def counted_rows(rows: Array, weights: Array, missing: bool = False) -> Array:
    """(N,) which rows a sum must look at. One without weight may hold anything, and is otherwise skipped."""
    if isinstance(weights, np.ndarray):
        return weights != 0
    usable = abs(rows) < np.finfo(rows.dtype).max ** 0.4  # so that squares stay finite
    usable |= jnp.isnan(rows) & missing
    return (weights != 0) | (may_count(weights) & usable.all(1))


def _layout(count: int, most: int) -> tuple[int, int]:
    """The number of blocks and their common length. The last may overlap the one before."""
    blocks = -(-count // most)
    return blocks, min(count, -(-count // (blocks * FEWEST_ROWS)) * FEWEST_ROWS)


def _sum_blocks(
    measure: Callable[[Array, Array], T], x: Array, weights: Array, most_rows: int, skips_padding: bool
) -> T:
    if len(x) <= most_rows:
        return measure(x, weights)
    if isinstance(x, np.ndarray):
        ends = range(most_rows, len(x), most_rows)
        return sum_all(map(measure, np.split(x, ends), np.split(weights, ends)))
    blocks, size = _layout(len(x), most_rows)

    def add_block(running: tuple[T, T], begin: Array) -> tuple[tuple[T, T], None]:
        actual = jnp.minimum(begin, len(x) - size)
        unseen = jnp.arange(size) >= begin - actual
        own = jnp.where(unseen, lax.dynamic_slice_in_dim(weights, actual, size), 0)

        def add() -> tuple[T, T]:
            return compensated_add(running, measure(lax.dynamic_slice_in_dim(x, actual, size), own))

        if not skips_padding:
            return add(), None
        return lax.cond(any_in_batch(jnp.any(may_count(own))), add, lambda: running), None

    shapes = jax.eval_shape(measure, x[:size], weights[:size])
    # zeros_like keeps x's sharding type, which a carry needs under a caller's shard_map.
    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(x, leaf.dtype, leaf.shape), shapes)
    return lax.scan(jax.checkpoint(add_block), (zeros, zeros), jnp.arange(blocks) * size)[0][0]


def _map_blocks(transform: Callable[[Array], Array], x: Array, most_rows: int) -> Array:
    if len(x) <= most_rows:
        return transform(x)
    if isinstance(x, np.ndarray):
        return np.concatenate([transform(rows) for rows in np.split(x, range(most_rows, len(x), most_rows))])
    blocks, size = _layout(len(x), most_rows)

    def write_block(out: Array, begin: Array) -> tuple[Array, None]:
        values = transform(lax.dynamic_slice_in_dim(x, begin, size))
        return lax.dynamic_update_slice_in_dim(out, values, begin, axis=0), None

    block = jax.eval_shape(transform, x[:size])
    out = jnp.zeros_like(x, block.dtype, (len(x), *block.shape[1:]))
    return lax.scan(jax.checkpoint(write_block), out, jnp.arange(blocks) * size)[0]
