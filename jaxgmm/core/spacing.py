"""How widely each column's values are spread, and how finely they are spaced."""

from typing import Any, NamedTuple

from jax import Array

from jaxgmm.core.backend import matmul, namespace

WINDOW = 8  # gaps
# Arithmetic on rounded numbers leaves differences as small as this share of the column's wide gaps.
SAME_VALUE = 1e-10
COMMON_SHARE = 0.8  # of the rows: if the common values hold this many, the others are strays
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


def observed_moments(x: Any, weights: Any) -> tuple[Any, Any, Any]:
    """(D,) each column's weight, mean and variance, over its cells that are not NaN."""
    xp = namespace(x)
    each = xp.where(xp.isnan(x), 0, weights[:, None])
    totals, anchors = each.sum(0), xp.nan_to_num(xp.take_along_axis(x, each.argmax(0)[None], 0))
    shares, centred = each / xp.where(totals > 0, totals, 1)[None], xp.where(each != 0, x - anchors, 0)
    shift = (shares * centred).sum(0)
    return totals, anchors[0] + shift, (shares * (centred - shift[None]) ** 2).sum(0)


def weighted_rows(x: Array, weights: Array) -> Array:
    """A row without weight may hold anything, so each becomes a copy of one that has."""
    return namespace(x).where(weights[:, None] != 0, x, x[weights.argmax()][None])


def spacing_of(x: Any) -> Spacing:
    xp = namespace(x)
    values = xp.sort(xp.concatenate([x, *[x[:1]] * WINDOW]).T.copy(), axis=1)
    gaps = values[:, 1:] - values[:, :-1]
    new = gaps > SAME_VALUE * xp.sort(gaps, axis=1)[:, -3:-2]  # the third widest, which no sentinel makes
    new = xp.concatenate([xp.ones_like(new[:, :1]), new], axis=1)
    different, counts = _only(values, new), _run_lengths(new)
    windows = different[:, WINDOW:] - xp.minimum(different[:, :-WINDOW], values[:, -1:])

    # Stray values, such as a few with more digits, lie between the common ones.
    common = new & (counts >= xp.maximum(2, xp.sort(xp.where(new, counts, 0), axis=1)[:, -3:-2] // 10))
    held = xp.where(common, counts, 0).sum(1) >= round(COMMON_SHARE * values.shape[1])
    steps = _finest_gaps(xp.where((held & (common.sum(1) > 3))[:, None], _only(values, common), different))

    other = x[xp.argmax((x != x[:1]).any(1))][None]
    two_points = ((x == x[:1]).all(1) | (x == other).all(1)).all()  # they show a distance, and no step
    return Spacing(xp.where(two_points, 0, steps), windows.min(1))


def _only(values: Any, kept: Any) -> Any:
    """Each row's kept values, and then infinities."""
    xp = namespace(values)
    return xp.sort(xp.where(kept, values, xp.inf), axis=1)


def _run_lengths(begins: Any) -> Any:
    """From each place to where the next run begins."""
    xp, length = namespace(begins), begins.shape[1]
    places = xp.arange(length)[None]
    later = xp.concatenate(
        [xp.where(begins, places, length)[:, 1:], xp.full((len(begins), 1), length)], axis=1
    )
    return xp.minimum.accumulate(later[:, ::-1], axis=1)[:, ::-1] - places


def _finest_gaps(values: Any) -> Any:
    """Among many gaps it is the third finest, since a filled-in mean makes two however many rows it has."""
    xp = namespace(values)
    real = xp.isfinite(values[:, 1:])
    gaps = _only(xp.where(real, values[:, 1:], 0) - xp.where(real, values[:, :-1], 0), real)
    return xp.where(real.sum(1) >= 6, gaps[:, 2], xp.where(real[:, 0], gaps[:, 0], 0))
