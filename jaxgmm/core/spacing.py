"""How widely each column's values are spread, and how finely they are spaced.

Each special case here keeps ``select`` from putting components on single values of some rounded column: one
of float32 differences, one with stray values or a filled-in mean, or one of logarithms of counts.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.runtime.arrays import matmul, namespace

WINDOW = 8  # spacings between sorted values
# Arithmetic on rounded numbers leaves differences as small as this fraction of the column's wide spacings.
SAME_VALUE, SAME_FLOAT32 = 1e-10, 2.0**-7
COMMON_FRACTION = 0.8  # of the rows: if the common values hold this many, the others are strays
PILE_UP_ROWS = 5  # beside a value that has fewer, a wide spacing may be chance
# In float32, continuous values may repeat by chance once in so many rows; but a window must keep its width.
CHANCE_REPEATS = 128
TRACED_ROWS = 4096
# A column is dead if its standard deviation is this fraction of those of at least so many like columns.
DEAD_RATIO, LIKE_COLUMNS = 1e-6, 16


class Spacing(NamedTuple):
    """How the values of each column are spaced.

    Attributes:
        resolutions: (D,) what they were rounded to; 0 if no value repeats.
        windows: (D,) the least range of nine different values; infinite if there are fewer.
        values: (D, M) in order.
        counts: (D, M) how many rows have each value, at its first place.
    """

    resolutions: Any
    windows: Any
    values: Any
    counts: Any


def rounding_variances(resolutions: Any, variances: Any) -> Any:
    """The variance of rounding, or the column's own where nearly all its rows pile up on one value."""
    return namespace(resolutions).minimum(resolutions**2 / 12, variances)


def column_moments(x: Any, weights: Any) -> tuple[Any, Any]:
    """(D,) the means and the variances. A constant column's variance is exactly zero."""
    proportions, anchor = weights / weights.sum(), x[weights.argmax()]
    centred = x - anchor[None]
    shift = matmul(proportions, centred)
    centred -= shift[None]
    return anchor + shift, matmul(proportions, centred * centred)


def observed_moments(x: Any, weights: Any) -> tuple[Any, Any, Any]:
    """(D,) each column's weight, mean and variance, over its cells that are not NaN."""
    xp = namespace(x)
    each = xp.where(xp.isnan(x), 0, weights[:, None])
    totals, anchors = each.sum(0), xp.nan_to_num(xp.take_along_axis(x, each.argmax(0)[None], 0))
    proportions, centred = each / xp.where(totals > 0, totals, 1)[None], xp.where(each != 0, x - anchors, 0)
    shift = (proportions * centred).sum(0)
    return totals, anchors[0] + shift, (proportions * (centred - shift[None]) ** 2).sum(0)


def dead_columns(means: Any, variances: Any) -> Any:
    """(D,) whether each is numerically dead among many of like scale, as in a neural embedding.

    Its values must be that tiny themselves, or else vary only in their last digits. Where the other columns
    have mixed units, a tiny one may matter as much as any, so none is dead.
    """
    xp = namespace(variances)
    if len(variances) <= LIKE_COLUMNS:
        return xp.zeros(len(variances), bool)
    reference = xp.sort(variances)[-LIKE_COLUMNS // 2]
    like = (variances > reference / 100) & (variances < reference * 100)
    tiny = DEAD_RATIO**2 * reference
    dead = (variances < tiny) & ((means**2 < tiny) | (variances < (10 * DEAD_RATIO * means) ** 2))
    one_unit = (like.sum() >= LIKE_COLUMNS) & (4 * like.sum() >= 3 * (variances >= tiny).sum())
    return dead & one_unit


def weighted_rows(x: Array, weights: Array) -> Array:
    """A row without weight may hold anything, so each becomes a copy of one that has."""
    return namespace(x).where(weights[:, None] != 0, x, x[weights.argmax()][None])


def traced_spacing(x: Array, weights: Array) -> Spacing:
    """From a few thousand evenly spaced rows, and each column's extremes, which show a rare flag."""
    xp, x = namespace(x), weighted_rows(x, weights)
    stride = -(-len(x) // TRACED_ROWS)
    extremes = xp.stack([x.min(0), x.max(0)], axis=1)
    counts = xp.broadcast_to((weights[::stride] != 0).astype(np.int32)[None], x[::stride].T.shape)
    values = xp.concatenate([x[::stride].T, extremes], axis=1)
    counts = xp.concatenate([counts, xp.zeros(extremes.shape, np.int32)], axis=1)
    order = xp.argsort(values, axis=1, stable=True)
    values, counts = (xp.take_along_axis(array, order, 1) for array in (values, counts))
    return spacing_of_sorted(values, counts, has_two_points(x))


def has_two_points(x: Any) -> Any:
    """Whether there are at most two different rows. They show a distance, and no step."""
    # The first three rows usually settle it, which spares reading the rest.
    if isinstance(x, np.ndarray) and len(x) > 3 and not has_two_points(x[:3]):
        return np.False_
    other = x[(x != x[:1]).any(1).argmax()][None]
    return ((x == x[:1]).all(1) | (x == other).all(1)).all()


def spacing_of(x: np.ndarray, two_points: Any) -> Spacing:
    """Of the columns of these rows. One in which values repeat only by chance has no step to look for."""
    values = x.T.copy()
    values.sort(axis=1)
    counts, ranges = np.ones(values.shape, np.int32), values[:, -1:] - values[:, :1]
    repeats = np.count_nonzero(values[:, 1:] - values[:, :-1] <= SAME_VALUE * ranges, axis=1)
    is_rounded = repeats > min(len(x) // CHANCE_REPEATS, WINDOW // 2)
    if is_rounded.all():
        return spacing_of_sorted(values, counts, two_points)
    windows = (values[:, WINDOW:] - values[:, :-WINDOW]).min(1, initial=np.inf)
    plain = Spacing(np.zeros(len(values)), windows, values, counts)
    if not is_rounded.any():
        return plain
    rounded = spacing_of_sorted(values[is_rounded], counts[is_rounded], two_points)
    return interleaved(is_rounded, rounded, Spacing(*(field[~is_rounded] for field in plain)))


def interleaved(is_first: np.ndarray, first: Spacing, second: Spacing) -> Spacing:
    """Of all the columns, from those at the (D,) flags and from the others."""
    dims, length = len(is_first), max(first.values.shape[1], second.values.shape[1])
    whole = Spacing(
        np.empty(dims), np.empty(dims), np.empty((dims, length)), np.zeros((dims, length), np.int64)
    )
    for own, part in (is_first, first), (~is_first, second):
        used = part.values.shape[1]
        whole.resolutions[own], whole.windows[own] = part.resolutions, part.windows
        whole.values[own, :used], whole.values[own, used:] = part.values, part.values[:, -1:]
        whole.counts[own, :used] = part.counts
    return whole


def spacing_of_sorted(values: Any, counts: Any, two_points: Any) -> Spacing:
    """Of columns that hold these (D, M) values, each so many times."""
    xp = namespace(values)
    values = xp.concatenate([values, *[values[:, -1:]] * WINDOW], axis=1)
    counts = xp.concatenate([counts, xp.zeros((len(counts), WINDOW), counts.dtype)], axis=1)
    new = _separates_values(values[:, 1:] - values[:, :-1], counts.sum(1))
    new = xp.concatenate([xp.ones_like(new[:, :1]), new], axis=1)
    different, counts = _only(values, new), xp.where(new, _run_totals(new, counts), 0)
    windows = different[:, WINDOW:] - xp.minimum(different[:, :-WINDOW], values[:, -1:])

    rounded = (counts.max(1) > 1) & ~two_points
    return Spacing(xp.where(rounded, _steps(values, different, counts), 0), windows.min(1), values, counts)


def _steps(values: Any, different: Any, counts: Any) -> Any:
    """(D,) the finest spacing. Stray values, such as a few with more digits, may lie between common ones."""
    xp = namespace(values)
    common = counts >= xp.maximum(2, xp.sort(counts, axis=1)[:, -3:-2] // 10)
    held = xp.where(common, counts, 0).sum(1).astype(values.dtype)
    has_strays = (held >= COMMON_FRACTION * counts.sum(1).astype(values.dtype)) & (common.sum(1) > 3)
    return _finest_spacings(xp.where(has_strays[:, None], _only(values, common), different))


def _separates_values(spacings: Any, rows: Any) -> Any:
    """Whether each spacing of sorted numbers is real, and not an error of arithmetic on rounded ones."""
    xp = namespace(spacings)
    wide = xp.sort(spacings, axis=1)[:, -3:-2]  # the third widest, which no sentinel makes
    real, real_in_float32 = spacings > SAME_VALUE * wide, spacings > SAME_FLOAT32 * wide
    # Subtracting float32 columns splits each much repeated value into a few, some last places apart.
    mantissas, exponents = xp.frexp(xp.where(real, spacings, 1).min(1))
    last_places = (16 * mantissas % 1 == 0) & (exponents <= -10)
    parts, values = real.sum(1), real_in_float32.sum(1)
    split = last_places & (parts <= 16 * values) & (4 * parts <= rows)
    return xp.where(split[:, None], real_in_float32, real)


def _only(values: Any, kept: Any) -> Any:
    """Each row's kept values, and then infinities."""
    xp = namespace(values)
    return xp.sort(xp.where(kept, values, xp.inf), axis=1)


def _run_totals(begins: Any, counts: Any) -> Any:
    """The sum of the counts from each place to where the next run begins."""
    xp = namespace(begins)
    before, total = xp.cumsum(counts, axis=1) - counts, counts.sum(1, keepdims=True)
    later = xp.concatenate([xp.where(begins, before, total)[:, 1:], total], axis=1)
    return xp.minimum.accumulate(later[:, ::-1], axis=1)[:, ::-1] - before


def _finest_spacings(values: Any) -> Any:
    """Among many spacings it is the third finest, since an imputed mean makes two."""
    xp = namespace(values)
    real = xp.isfinite(values[:, 1:])
    spacings = _only(xp.where(real, values[:, 1:], 0) - xp.where(real, values[:, :-1], 0), real)
    return xp.where(real.sum(1) >= 6, spacings[:, 2], xp.where(real[:, 0], spacings[:, 0], 0))


def resolutions_near(spacing: Spacing, means: np.ndarray) -> np.ndarray:
    """(K, D) the step at the value nearest each mean. It varies along a column of logarithms of counts."""
    resolutions = np.tile(spacing.resolutions, (len(means), 1))
    for column in np.flatnonzero(spacing.resolutions):
        seen = spacing.counts[column] > 0
        values, repeats = spacing.values[column, seen], spacing.counts[column, seen] >= PILE_UP_ROWS
        if len(values) < 2:
            continue
        spacings = np.concatenate([[np.inf], np.diff(values), [np.inf]])
        widths = np.where(repeats, np.minimum(spacings[:-1], spacings[1:]), 0)
        nearest = np.searchsorted((values[1:] + values[:-1]) / 2, means[:, column])
        resolutions[:, column] = np.maximum(resolutions[:, column], widths[nearest])
    return resolutions


def continuous_values(spacing: Spacing) -> np.ndarray:
    """(D,) how many different values each column has; 0 if they fill much of a grid, as counts do."""
    different = np.count_nonzero(spacing.counts, axis=1)
    ranges = spacing.values[:, -1] - spacing.values[:, 0]
    return np.where(ranges > 4 * different * spacing.resolutions, different, 0)
