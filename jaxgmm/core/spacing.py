"""How widely each column's values are spread, and how finely they are spaced."""

from typing import Any, NamedTuple

from jax import Array

from jaxgmm.core.backend import matmul, namespace

WINDOW = 8  # gaps
SAME_VALUE = 1e-13  # of its size: arithmetic on rounded numbers leaves differences as small as this
STRAY_SHARE = 0.05
TRACED_ROWS = 4096


class Spacing(NamedTuple):
    """(D,) each.

    Attributes:
        steps: what the values were rounded to. Negligible if they were not.
        windows: the least range of nine different values; infinite if there are fewer.
    """

    steps: Any
    windows: Any


def rounding_variances(steps: Any, variances: Any) -> Any:
    """The variance of rounding, or the column's own where nearly all its rows pile up on one value."""
    return namespace(steps).minimum(steps**2 / 12, variances)


def traced_spacing(x: Array, weights: Array) -> Spacing:
    """From a few thousand evenly spaced rows."""
    return spacing_of(weighted_rows(x, weights)[:: -(-len(x) // TRACED_ROWS)])


def column_moments(x: Any, weights: Any) -> tuple[Any, Any]:
    """(D,) the means and the variances. A constant column's variance is exactly zero."""
    shares, anchor = weights / weights.sum(), x[weights.argmax()]
    centred = x - anchor[None]
    shift = matmul(shares, centred)
    centred -= shift[None]
    return anchor + shift, matmul(shares, centred * centred)


def weighted_rows(x: Array, weights: Array) -> Array:
    """A row without weight may hold anything, so each becomes a copy of one that has."""
    return namespace(x).where(weights[:, None] != 0, x, x[weights.argmax()][None])


def spacing_of(x: Any) -> Spacing:
    xp = namespace(x)
    values = xp.sort(xp.concatenate([x, *[x[:1]] * WINDOW]).T.copy(), axis=1)
    gaps = values[:, 1:] - values[:, :-1]
    gaps = xp.where(gaps > SAME_VALUE * xp.abs(values[:, 1:]), gaps, 0)
    different = xp.sort(xp.concatenate([values[:, :1], xp.where(gaps > 0, values[:, 1:], xp.inf)], axis=1), 1)
    windows = different[:, WINDOW:] - xp.minimum(different[:, :-WINDOW], values[:, -1:])
    other = x[xp.argmax((x != x[:1]).any(1))][None]
    two_points = ((x == x[:1]).all(1) | (x == other).all(1)).all()  # they show a distance, and no step
    return Spacing(xp.where(two_points, 0, _steps(gaps)), windows.min(1))


def _steps(gaps: Any) -> Any:
    """The finest gap, except for those that stray values make: a filled-in mean, or a few more digits."""
    xp, real, length = namespace(gaps), gaps > 0, gaps.shape[1]
    places, columns = xp.arange(length)[None], xp.arange(len(gaps))
    before = xp.maximum.accumulate(xp.where(real, places, -1), axis=1)
    after = xp.minimum.accumulate(xp.where(real, places, length)[:, ::-1], axis=1)[:, ::-1]
    left = places - xp.concatenate([xp.full_like(before[:, :1], -1), before[:, :-1]], axis=1)
    right = xp.concatenate([after[:, 1:], xp.full_like(after[:, :1], length)], axis=1) - places
    support = xp.where(real, xp.minimum(left, right), 0)  # the rows on a gap's emptier side
    usual = gaps[columns, support.argmax(1)]
    finer = xp.where(gaps < 0.9 * usual[:, None], support, 0).sum(1)
    few_are_finer = finer <= support.sum(1) // round(1 / STRAY_SHARE)
    # One stray value makes two fine gaps, however many rows it has.
    count = real.sum(1)
    skipped = xp.where(count >= WINDOW, 2, 0)
    third_finest = xp.sort(gaps, axis=1)[columns, length - xp.maximum(count, 1) + skipped]
    return xp.where(few_are_finer, xp.maximum(usual, third_finest), third_finest)
