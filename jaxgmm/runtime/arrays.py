"""What lets one source run on JAX arrays, compiled, and on NumPy arrays, eagerly.

Each function follows its arguments: with NumPy arrays it is plain Python, and otherwise its JAX namesake.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

T = TypeVar("T")

ON_HOST: Any = (np.ndarray, np.generic, bool, int, float)


def namespace(array: Any) -> Any:
    """The array library that an array belongs to.

    Args:
        array: an array or a number.

    Returns:
        ``numpy`` for a NumPy array or a Python number; otherwise ``jax.numpy``.

    Example:
        >>> jaxgmm.backend.namespace(np.zeros(3)).__name__
        'numpy'
    """
    return np if isinstance(array, ON_HOST) else jnp


def is_eager(tree: Any) -> bool:
    """Whether a pytree holds no JAX array."""
    return all(isinstance(leaf, ON_HOST) or not isinstance(leaf, Array) for leaf in jax.tree.leaves(tree))


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def matmul(a: Any, b: Any) -> Any:
    """The matrix product, in full precision on every device.

    By default JAX runs a float32 product in TF32 on a GPU, and in bfloat16 on a TPU.

    Args:
        a: (..., M, P) matrices.
        b: (..., P, Q) matrices.

    Returns:
        (..., M, Q) ``a @ b``. It is a NumPy array only if both arguments are.

    Example:
        >>> jaxgmm.backend.matmul(np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]])).tolist()
        [[11.0]]
    """
    return (
        a @ b if isinstance(a, ON_HOST) and isinstance(b, ON_HOST) else jnp.matmul(a, b, precision="highest")
    )


def stop_gradient(array: Any) -> Any:
    return array if isinstance(array, ON_HOST) else lax.stop_gradient(array)


# Control flow


def choose(condition: Any, yes: T, no: T) -> T:
    """One of two pytrees, as ``jnp.where`` would give leaf by leaf.

    Args:
        condition: a boolean, which may be traced; or (S,) of them, to choose each member of two stacks.
        yes: the result if it holds.
        no: the result otherwise, with the same structure and shapes.

    Returns:
        ``yes`` or ``no``. Both are already computed; :func:`cond` computes only one.

    Example:
        >>> jaxgmm.backend.choose(np.float32(2) > 1, {"rate": 0.5}, {"rate": 1.0})
        {'rate': 0.5}
    """
    if isinstance(condition, ON_HOST) and getattr(condition, "size", 1) == 1:
        return yes if condition else no
    xp = namespace(condition)
    return jax.tree.map(lambda a, b: xp.where(leading(condition, np.ndim(a)), a, b), yes, no)


def leading(values: Any, rank: int) -> Any:
    """With trailing axes of length 1, so that each member's value broadcasts over its part of a stack."""
    return values.reshape(values.shape + (1,) * (rank - values.ndim)) if values.ndim else values


def cond(condition: Any, yes: Callable[[], T], no: Callable[[], T]) -> T:
    """Call one of two functions, as ``jax.lax.cond`` does.

    Args:
        condition: a scalar boolean. If it is NumPy's or Python's, nothing is traced.
        yes: a function of no arguments, called if the condition holds.
        no: the function to call otherwise. Its result must have the same structure, shapes and dtypes.

    Returns:
        The chosen function's result.

    Example:
        >>> jaxgmm.backend.cond(np.float32(2) > 1, lambda: 1.0, lambda: 0.0)
        1.0
    """
    return (yes if condition else no)() if isinstance(condition, ON_HOST) else lax.cond(condition, yes, no)


def while_loop(unfinished: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """Repeat a step while a condition holds, as ``jax.lax.while_loop`` does.

    Args:
        unfinished: gives a scalar boolean from the state.
        step: gives the next state, with the same structure, shapes and dtypes.
        state: the initial pytree. If it holds no JAX array, the loop runs in Python.

    Returns:
        The first state for which ``unfinished`` is false.

    Example:
        >>> jaxgmm.backend.while_loop(lambda n: n < 100, lambda n: 2 * n, 1)
        128
    """
    if not is_eager(state):
        return lax.while_loop(unfinished, step, state)
    while unfinished(state):
        state = step(state)
    return state


def fori_loop(begin: Any, end: Any, step: Callable[[Any, T], T], state: T) -> T:
    """Repeat a step for each index in a range, as ``jax.lax.fori_loop`` does.

    Args:
        begin: the first index.
        end: one more than the last index.
        step: gives the next state from the index and the state, with the same structure, shapes and dtypes.
        state: the initial pytree. If neither it nor ``end`` holds a JAX array, the loop runs in Python.

    Returns:
        The last state.

    Example:
        >>> int(jaxgmm.backend.fori_loop(0, 4, lambda index, total: total + index, 0))
        6
    """
    if not is_eager((end, state)):
        return lax.fori_loop(begin, end, step, state)
    for index in np.arange(begin, end, dtype=np.int32):
        state = step(index, state)
    return state


@custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


_any_in_batch.def_vmap(lambda size, batched, flags: (_any_in_batch(jnp.any(flags)), False))


def any_in_batch(flag: Any) -> Any:
    """``flag``; under ``jax.vmap``, whether any member's holds, so that ``cond`` runs one branch only."""
    return flag if isinstance(flag, ON_HOST) else _any_in_batch(flag)


# Mapping


def map(function: Callable[..., T], *stacks: Any) -> T:
    """Apply a function to each entry along the first axis in turn, as ``jax.lax.map`` does.

    Args:
        function: takes one entry of each stack, and returns a pytree.
        *stacks: pytrees whose leaves all have a first axis of length S, at least 1. If they hold no JAX
            array, the loop runs in Python.

    Returns:
        The results as one pytree, whose leaves have a first axis of length S.

    Example:
        >>> jaxgmm.backend.map(np.dot, np.eye(2), np.array([[1.0, 2.0], [3.0, 4.0]])).tolist()
        [1.0, 4.0]
    """
    if not is_eager(stacks):
        return lax.map(lambda entries: function(*entries), stacks)
    leaves, structure = jax.tree.flatten(stacks)
    results = [function(*jax.tree.unflatten(structure, entries)) for entries in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *parts: np.array(parts), *results)


def vmap(function: Callable[..., T], *stacks: Any) -> T:
    """Apply a function to all entries along the first axis, as ``jax.vmap(function)(*stacks)`` does.

    On JAX arrays it is vectorised, so it holds every entry's intermediate arrays at once. On NumPy arrays it
    is :func:`map`.

    Args:
        function: takes one entry of each stack, and returns a pytree.
        *stacks: pytrees whose leaves all have a first axis of length S, at least 1.

    Returns:
        The results as one pytree, whose leaves have a first axis of length S.

    Example:
        >>> jaxgmm.backend.vmap(lambda row: row.max(), np.array([[1, 2], [4, 3]])).tolist()
        [2, 4]
    """
    return map(function, *stacks) if is_eager(stacks) else jax.vmap(function)(*stacks)


def map_where(wanted: Any, function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """``first``, with ``function`` of the stacks' entries where they are ``wanted``: for one that is dear."""
    if isinstance(wanted, ON_HOST):
        return (
            set_at(first, wanted, function(*(a[wanted] for a in (first, *rest)))) if wanted.any() else first
        )

    def one_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, done = carry
        chosen = jnp.nonzero(left, size=-(-len(left) // 8), fill_value=len(left))[0]
        values = function(*(array.at[chosen].get(mode="clip") for array in (first, *rest)))
        return left.at[chosen].set(False, mode="drop"), done.at[chosen].set(values, mode="drop")

    return lax.while_loop(lambda carry: carry[0].any(), one_group, (wanted, first))[1]


# Indexed updates


def set_at(array: Any, index: Any, values: Any) -> Any:
    """A copy of an array with some entries replaced, as ``array.at[index].set(values)`` gives in JAX.

    Args:
        array: the array, which is left as it is.
        index: an index, a slice, an array of indices, or a tuple of these.
        values: the new entries, which broadcast to the shape of ``array[index]``.

    Returns:
        An array of the same shape, dtype and library.

    Example:
        >>> jaxgmm.backend.set_at(np.zeros(3), 1, 5.0).tolist()
        [0.0, 5.0, 0.0]
    """
    if not isinstance(array, ON_HOST):
        return array.at[index].set(values)
    changed = np.array(array)
    changed[index] = values
    return changed


def segment_sum(values: Any, labels: Any, count: int) -> Any:
    """Sum the rows that have each label, as ``jax.ops.segment_sum`` does.

    The order of the additions is fixed, so the result repeats on a GPU too.

    Args:
        values: (N, ...) rows.
        labels: (N,) integers from 0 to ``count - 1``, in any order.
        count: the number of segments, which is static.

    Returns:
        (count, ...) sums, with zeros for a label that no row has.

    Example:
        >>> jaxgmm.backend.segment_sum(np.array([1.0, 2.0, 4.0]), np.array([2, 0, 2]), 3).tolist()
        [2.0, 0.0, 5.0]
    """
    if not isinstance(values, ON_HOST):
        scattered = partial(jax.ops.segment_sum, num_segments=count)
        ordered = partial(_ordered_segment_sum, count=count)
        return lax.platform_dependent(values, labels, cpu=scattered, default=ordered)
    order = np.argsort(np.asarray(labels, np.min_scalar_type(count)), kind="stable")  # a radix sort
    sizes = np.bincount(labels, minlength=count)
    sums = np.zeros((count, *np.shape(values)[1:]), np.result_type(values))
    sums[sizes > 0] = np.add.reduceat(np.take(values, order, 0), (np.cumsum(sizes) - sizes)[sizes > 0])
    return sums


def _ordered_segment_sum(values: Array, labels: Array, count: int) -> Array:
    """A GPU scatters in no fixed order, so a start would not repeat. This sorts, and adds in pairs."""
    if not len(labels):
        return jnp.zeros((count, *values.shape[1:]), values.dtype)
    order, places = jnp.argsort(labels, stable=True), jnp.arange(len(labels))
    labels, for_rows = labels[order], (slice(None), *[None] * (values.ndim - 1))

    def double_reach(level: Array, sums: Array) -> Array:
        same = (places >= 1 << level) & (labels == jnp.roll(labels, 1 << level))
        return sums + jnp.where(same[for_rows], jnp.roll(sums, 1 << level, 0), 0)

    running = lax.fori_loop(0, (len(labels) - 1).bit_length(), double_reach, values[order])
    wanted = jnp.arange(count, dtype=labels.dtype)
    last = jnp.searchsorted(labels, wanted, side="right") - 1
    return jnp.where((labels[last] == wanted)[for_rows], running[last], 0)


def segment_max(values: Any, labels: Any, count: int) -> Any:
    """The highest of the values that have each label, and at least zero."""
    if not isinstance(values, np.ndarray):
        return jnp.zeros(count, values.dtype).at[labels].max(values)
    highest = np.zeros(count, values.dtype)
    np.maximum.at(highest, labels, values)
    return highest


def grouped_matmul(rows: Any, matrices: Any, labels: Any) -> Any:
    """Each row times the matrix that its label picks, without a matrix for each row."""
    if not isinstance(rows, np.ndarray):
        size = max(1, 2**21 // matrices[0].size)
        return lax.map(lambda row: matmul(row[0], matrices[row[1]]), (rows, labels), batch_size=size)
    products = np.empty((len(rows), matrices.shape[-1]), rows.dtype)
    for label, matrix in enumerate(matrices):
        (own,) = np.nonzero(labels == label)
        products[own] = rows.take(own, 0) @ matrix
    return products


def top_k(values: Any, k: int) -> Any:
    """The positions of the highest values along the last axis. Unlike ``jax.lax.top_k``, it gives no values.

    Args:
        values: (..., N) numbers.
        k: how many to take, at most N. It is static.

    Returns:
        (..., k) indices, highest value first. Of equal values, the earlier comes first.

    Example:
        >>> jaxgmm.backend.top_k(np.array([1.0, 7.0, 3.0, 7.0]), 3).tolist()
        [1, 3, 2]
    """
    if not isinstance(values, ON_HOST):
        return lax.top_k(values, k)[1]
    return (
        np.argmax(values, -1)[..., None] if k == 1 else np.argsort(np.negative(values), -1, "stable")[..., :k]
    )
