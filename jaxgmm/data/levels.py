"""Counting the distinct values of discrete columns over all the rows: a sample would miss a rare flag."""

from typing import NamedTuple

import numpy as np

from jaxgmm.runtime.devices import Devices

MOST_LEVELS = 256  # a column with more is counted no further, so continuous columns cost almost nothing
FIRST_ROWS, LATER_NUMBERS = 4096, 2**20  # held between counts: each count has a cost for every column


class Levels(NamedTuple):
    """Each column's distinct values, in order and padded with the last, and how many rows have each.

    Attributes:
        values: (D, MOST_LEVELS + 1).
        counts: the same shape; 0 for padding.
    """

    values: np.ndarray
    counts: np.ndarray

    @property
    def complete(self) -> np.ndarray:
        """(D,) whether these are all of the column's values, and not only some."""
        return self.counts[:, -1] == 0


def _first_runs(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest distinct values among sorted cells, and how many cells have each."""
    observed = ordered[: np.searchsorted(ordered, np.inf)]  # NaN sorts last
    ends = np.append(np.flatnonzero(observed[1:] != observed[:-1]) + 1, len(observed))[: MOST_LEVELS + 1]
    return (observed[ends - 1], np.diff(ends, prepend=0)) if len(observed) else (observed, ends[:0])


class LevelCounter:
    """Takes rows a few at a time. NaN cells are no level."""

    def __init__(self, dims: int) -> None:
        self._tallies: list[tuple[np.ndarray, np.ndarray]] = [(np.empty(0), np.empty(0))] * dims
        self._counting = np.arange(dims)
        self._held: list[np.ndarray] = []
        self._held_rows, self._room = 0, FIRST_ROWS

    def add(self, x: np.ndarray, dtype: np.dtype) -> None:
        """``dtype`` holds these values exactly. The narrower it is, the faster they sort."""
        if not len(self._counting):
            return
        cells = x.T if len(self._counting) == x.shape[1] else x.T[self._counting]
        self._held.append(cells.astype(dtype, order="C"))
        self._held_rows += len(x)
        if self._held_rows > self._room:
            self._count()

    def _count(self) -> None:
        if not self._held:
            return
        columns = np.concatenate(self._held, axis=1)
        columns.sort(axis=1)
        for column, cells in zip(self._counting.tolist(), columns, strict=True):
            self.merge(column, *_first_runs(cells))
        still = [len(self._tallies[column][0]) <= MOST_LEVELS for column in self._counting]
        self._counting = self._counting[still]
        self._held, self._held_rows = [], 0
        self._room = max(FIRST_ROWS, LATER_NUMBERS // max(1, len(self._counting)))

    def discrete_columns(self) -> np.ndarray:
        """Those that have had few enough values so far."""
        self._count()
        return self._counting

    def merge(self, column: int, values: np.ndarray, counts: np.ndarray) -> None:
        """Takes a column's distinct values in further rows, in order, and how many rows have each."""
        known_values, known_counts = self._tallies[column]
        kept = slice(MOST_LEVELS + 1)
        if len(known_values):
            values, places = np.unique(np.concatenate([known_values, values[kept]]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([known_counts, counts[kept]]))
        self._tallies[column] = values[kept], counts[kept]

    def _own_levels(self) -> Levels:
        values, counts = np.zeros((2, len(self._tallies), MOST_LEVELS + 1))
        for column, (own_values, own_counts) in enumerate(self._tallies):
            if size := len(own_values):
                values[column, :size], values[column, size:] = own_values, own_values[-1]
                counts[column, :size] = own_counts
        return Levels(values, counts)

    def levels(self, devices: Devices) -> Levels:
        """Of every process's rows together."""
        self._count()
        if not devices.is_shared:
            return self._own_levels()
        together = LevelCounter(len(self._tallies))
        for values, counts in devices.gather(np.array(self._own_levels())):
            for column, seen in enumerate(counts > 0):
                together.merge(column, values[column, seen], counts[column, seen])
        return together._own_levels()
