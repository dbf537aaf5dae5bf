"""Rows with unobserved (NaN) cells: their exact densities, expectations and statistics.

Only the precision matrix of a row's missing columns is inverted, for all rows at once. So the cost follows
the number of gaps in a row, and never the number of patterns. Rows lie on the last axis.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgmm.core.backend import fori_loop, matmul, namespace, segment_sum
from jaxgmm.core.blocks import block_rows, map_blocks, sum_all, sum_blocks
from jaxgmm.core.forms import exponentiate
from jaxgmm.core.geometry import for_each_component, log_peaks
from jaxgmm.core.linalg import diagonal_matrices, diagonals
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Sums

LOG_TWO_PI = math.log(2 * math.pi)
CACHE_FACTOR = 16  # blocks this much smaller than a plain pass's stay in cache through the elimination


class Completed(NamedTuple):
    """A block under each component. M is the most gaps that any of its rows may have."""

    log_joint: Array  # (K, B) of the observed cells
    offsets: Array  # (K, D, B) from the means, with their expectations in the gaps
    doubts: Any = None  # (K, M, M, B) the covariances of the gaps; None without axes
    places: Any = None  # (M, B) the gaps' columns


def _complete(model: GMM, rows: Array, most: int) -> Completed:
    xp, peaks = model.xp, log_peaks(model)[:, None]
    gaps = xp.isnan(rows.T)
    offsets = xp.where(gaps[None], 0, xp.where(gaps, 0, rows.T)[None] - model.means[:, :, None])
    if model.axes is None:
        absent = matmul(xp.log(model.variances) + LOG_TWO_PI, gaps.astype(model.dtype))
        return Completed(peaks + (absent - (offsets**2 / model.variances[:, :, None]).sum(1)) / 2, offsets)
    roots = for_each_component(model, model.axes) / xp.sqrt(model.variances)[:, None, :]
    scales = (roots**2).sum(2) ** -0.5  # give the precisions a unit diagonal, free of units
    unit = roots * scales[:, :, None]
    places = xp.argsort(~gaps, axis=0, stable=True)[:most]
    real = xp.take_along_axis(gaps, places, 0)
    pairs, identity = (real[:, None] & real[None])[None], np.eye(most, dtype=model.dtype)[None, :, :, None]
    precisions = matmul(unit, unit.mT).reshape(len(unit), -1).take(_cells(places, len(gaps)), 1)
    doubts, log_determinants = _inverted(xp.where(pairs, precisions, identity))
    doubts, own = xp.where(pairs, doubts, 0), xp.where(real[None], scales.take(places, 1), 1)
    pulls = xp.take_along_axis(matmul(unit, matmul(roots.mT, offsets)), places[None], 1)
    expected = -own * (doubts * pulls[:, None]).sum(2)
    ranks = xp.maximum(xp.cumsum(gaps, 0) - 1, 0)
    offsets = xp.where(gaps[None], xp.take_along_axis(expected, ranks[None], 1), offsets)
    # The expectations are where the distance is least, so their rounding hardly shows in it.
    absent = 2 * xp.log(own).sum(1) - log_determinants + LOG_TWO_PI * real.sum(0, dtype=model.dtype)[None]
    log_joint = peaks + (absent - (matmul(roots.mT, offsets) ** 2).sum(1)) / 2
    return Completed(log_joint, offsets, doubts * (own[:, :, None] * own[:, None]), places)


def _cells(places: Array, dims: int) -> Array:
    """(M, M, B) where each pair of a row's gaps lies in a flattened matrix."""
    return places[:, None] * dims + places[None]


def _inverted(matrices: Array) -> tuple[Array, Array]:
    """Inverses and log-determinants of (K, M, M, B) with unit diagonals, by the sweep operator."""
    xp, size = namespace(matrices), matrices.shape[1]

    def sweep(index: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, logs = carry
        pivots = xp.maximum(swept[:, index, index], np.finfo(swept.dtype).eps)
        column = swept[:, index] - (xp.arange(size) == index).astype(swept.dtype)[None, :, None]
        return swept - column[:, :, None] * (column / pivots[:, None])[:, None], logs + xp.log(pivots)

    swept, logs = fori_loop(0, size, sweep, (matrices, xp.zeros_like(matrices[:, 0, 0])))
    # Each sweep leaves its pivot's entry too high by 2, which no other sweep reads.
    return 2 * np.eye(size, dtype=swept.dtype)[None, :, :, None] - swept, logs


def _block_sums(model: GMM, rows: Array, weights: Array, moments: str | None, most: int) -> Sums:
    xp, (k, dims) = model.xp, model.means.shape
    rows = xp.where(weights[:, None] != 0, rows, model.means[:1])  # a row without weight may hold anything
    block = _complete(model, rows, most)
    shares, totals, log_densities = exponentiate(block.log_joint)
    sums = Sums(xp.where(weights != 0, weights * log_densities, 0).sum(), weights.sum())
    if moments is None:
        return sums
    shares, y = shares * (weights / totals)[None], block.offsets
    if model.axes is None:
        unseen = matmul(shares, xp.isnan(rows).astype(model.dtype)) * model.variances
    else:
        axes, cells = for_each_component(model, model.axes), _cells(block.places, dims).reshape(-1)
        doubts = (block.doubts * shares[:, None, None]).reshape(k, -1)
        unseen = segment_sum(doubts.T, cells.astype(np.min_scalar_type(-(dims**2))), dims**2)
        y, unseen = matmul(axes.mT, y), matmul(axes.mT, matmul(unseen.T.reshape(k, dims, dims), axes))
    weighted = shares[:, None] * y
    sums = sums._replace(counts=shares.sum(1), first=weighted.sum(2))
    if moments == "diagonal":
        return sums._replace(
            second=(weighted * y).sum(2) + (unseen if model.axes is None else diagonals(unseen))
        )
    full = matmul(weighted, y.mT) + (diagonal_matrices(unseen) if model.axes is None else unseen)
    products = {"full": full} if moments == "full" else {"scatter": full.sum(0)}
    return sums._replace(second=diagonals(full), **products)


def _groups(model: GMM, x: Array, wanted: Any = True) -> Iterator[tuple[np.ndarray, int]]:
    """For NumPy: the wanted rows by their number of gaps, so that no matrix is larger than it need be."""
    gaps = np.ones(len(x), int) if model.axes is None else np.maximum(np.isnan(x).sum(1), 1)
    counts = np.where(wanted, gaps, 0)
    for most in np.flatnonzero(np.bincount(counts)[1:]) + 1 if counts.any() else [1]:
        yield np.flatnonzero(counts == most), int(most)


def _rows_at_once(model: GMM, most: int, copies: int) -> int:
    width = model.num_dimensions if model.axes is None else max(model.num_dimensions, most**2)
    return block_rows(CACHE_FACTOR * copies * model.num_components * width)


def _widened(model: GMM) -> GMM:
    """Precision matrices square the condition number, which NumPy can pay for in float64."""
    return model if model.axes is None else model.astype(np.float64)


def sums(model: GMM, x: Array, weights: Array, moments: str | None, copies: int) -> Sums:
    """The statistics that the whole rows are expected to have, and the likelihood of the observed cells."""

    def of(model: GMM, x: Array, weights: Array, most: int) -> Sums:
        size = _rows_at_once(model, most, copies)
        return sum_blocks(partial(_block_sums, model, moments=moments, most=most), x, weights, size)

    if not isinstance(x, np.ndarray):
        return of(model, x, weights, model.num_dimensions)
    wide = _widened(model)
    total = sum_all(of(wide, x[own], weights[own], most) for own, most in _groups(model, x, weights != 0))
    return jax.tree.map(lambda leaf: leaf.astype(model.dtype), total)


def for_each_row(reduce: Callable[[Completed], Array], model: GMM, x: Array, copies: int = 1) -> Array:
    """``reduce`` takes a block to an array with a row for each of the block's."""

    def of(model: GMM, x: Array, most: int) -> Array:
        size = _rows_at_once(model, most, copies)
        return map_blocks(lambda rows: reduce(_complete(model, rows, most)), x, size)

    if not isinstance(x, np.ndarray):
        return of(model, x, model.num_dimensions)
    wide, groups = _widened(model), list(_groups(model, x))
    values = np.concatenate([of(wide, x[own], most) for own, most in groups]).astype(model.dtype)
    return values[np.argsort(np.concatenate([own for own, _ in groups]))]


def expectations(model: GMM, x: Array) -> Array:
    """(N, D) each row's expectation, given its observed cells."""

    def mix(block: Completed) -> Array:
        shares, totals, _ = exponentiate(block.log_joint)
        return ((shares / totals[None])[:, None] * (model.means[:, :, None] + block.offsets)).sum(0).T

    return for_each_row(mix, model, x)
