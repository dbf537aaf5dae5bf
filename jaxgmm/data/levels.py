"""Counting the distinct values of discrete columns over all the rows: a sample would miss a rare flag."""

from typing import NamedTuple

import numpy as np

from jaxgmm.runtime.devices import Devices

MOST_LEVELS = 256  # a column with more is counted no further, so continuous columns cost almost nothing
FIRST_ROWS, LATER_NUMBERS = 2 * MOST_LEVELS, 2**20  # held between counts


class Levels(NamedTuple):
    """Each discrete column's distinct values.

    Attributes:
        values: (D, MOST_LEVELS) in order, and padded with infinities.
        counts: the same shape: how many rows have each.
        discrete: (D,) whether the column has so few. Otherwise its values and counts mean nothing.
    """

    values: np.ndarray
    counts: np.ndarray
    discrete: np.ndarray

    def of_columns(self, kept: np.ndarray) -> "Levels":
        return Levels(*(field[kept] for field in self))


def _tally(ordered: np.ndarray, counts: np.ndarray | None = None) -> Levels:
    """From (D, M) sorted cells, which occur once each or so many times. NaN and infinity are no level."""
    dims, length = ordered.shape
    begins = np.ones(ordered.shape, bool)
    begins[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    is_real = begins & (ordered < np.inf)
    discrete = np.count_nonzero(is_real, axis=1) <= MOST_LEVELS
    begins[~discrete, 1:] = is_real[~discrete] = False

    starts = np.flatnonzero(begins)
    totals = (
        np.diff(starts, append=begins.size) if counts is None else np.add.reduceat(counts.ravel(), starts)
    )
    columns = starts // length
    places = np.arange(len(starts)) - np.searchsorted(starts, np.arange(dims) * length)[columns]
    kept = is_real.ravel()[starts]
    levels = Levels(np.full((dims, MOST_LEVELS), np.inf), np.zeros((dims, MOST_LEVELS)), discrete)
    levels.values[columns[kept], places[kept]] = ordered.ravel()[starts[kept]]
    levels.counts[columns[kept], places[kept]] = totals[kept]
    return levels


def _together(*parts: Levels) -> Levels:
    """Of the same columns in different rows."""
    values, counts = (np.concatenate([part[field] for part in parts], axis=1) for field in (0, 1))
    order = np.argsort(values, axis=1, stable=True)
    levels = _tally(np.take_along_axis(values, order, 1), np.take_along_axis(counts, order, 1))
    return levels._replace(discrete=np.all([levels.discrete, *(part.discrete for part in parts)], axis=0))


class LevelCounter:
    """Takes rows a few at a time."""

    def __init__(self, dims: int) -> None:
        self._dims, self._counting = dims, np.arange(dims)
        self._levels: Levels | None = None  # of the columns that are still being counted
        self._held: list[np.ndarray] = []
        self._held_rows, self._room = 0, FIRST_ROWS

    def add(self, x: np.ndarray, dtype: np.dtype) -> None:
        """``dtype`` holds these values exactly. The narrower it is, the faster they sort."""
        while len(x) and len(self._counting):
            rows, x = np.split(x, [self._room - self._held_rows])
            cells = rows.T if len(self._counting) == self._dims else rows.T[self._counting]
            self._held.append(cells.astype(dtype, order="C"))
            self._held_rows += len(rows)
            if self._held_rows == self._room:
                self._count()

    def _count(self) -> None:
        if self._held:
            columns = np.concatenate(self._held, axis=1)
            columns.sort(axis=1)
            self.merge(_tally(columns))
        self._held, self._held_rows = [], 0
        self._room = max(FIRST_ROWS, LATER_NUMBERS // max(1, len(self._counting)))

    def discrete_columns(self) -> np.ndarray:
        """Those that have had few enough values so far."""
        self._count()
        return self._counting

    def merge(self, further: Levels) -> None:
        """Takes the levels of the ``discrete_columns`` in further rows."""
        levels = further if self._levels is None else _together(self._levels, further)
        self._counting, self._levels = self._counting[levels.discrete], levels.of_columns(levels.discrete)

    def levels(self, devices: Devices) -> Levels:
        """Of every process's rows together."""
        self._count()
        shape = self._dims, MOST_LEVELS
        own = Levels(np.full(shape, np.inf), np.zeros(shape), np.isin(np.arange(self._dims), self._counting))
        if self._levels is not None:
            own.values[self._counting], own.counts[self._counting] = self._levels[:2]
        return _together(*map(Levels, *map(devices.gather, own))) if devices.is_shared else own
