"""A weighted sample of the rows, to make starts from and to measure the columns' spacing on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgmm.core.densities import log_prob
from jaxgmm.core.geometry import column_variances, log_normalisers, weighted_mean
from jaxgmm.core.model import GMM, assemble
from jaxgmm.data.padding import pad
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.runtime.random import host_generator

Sample = tuple[np.ndarray, np.ndarray]  # rows in float64, and weights that make them stand for all
Interest = Callable[[np.ndarray], np.ndarray]  # of rows: how much likelier each is to be drawn

LIGHT = 0.1  # of an even weight


class Sampler:
    """Priority sampling. A row's priority depends only on its position, not on chunks or on its process.

    ``size_for`` gives the most rows to keep, from the number of columns.
    """

    def __init__(
        self,
        key: np.ndarray,
        size_for: Callable[[int], int],
        first_row: int = 0,
        interest: Interest | None = None,
    ) -> None:
        self.random = host_generator(key)
        self.random.bit_generator.advance(first_row)  # type: ignore[attr-defined]
        self.size_for, self.position, self.interest = size_for, first_row, interest
        # A row of a table: priority, position, weight, importance, and then the data.
        self.tables: list[np.ndarray] = []
        self.threshold = 0.0

    def add(self, x: np.ndarray, weights: np.ndarray) -> None:
        importance = weights if self.interest is None else weights * self.interest(x)
        priority = importance / (1 - self.random.random(len(x)))
        (high,) = np.nonzero(priority > self.threshold)
        columns = [priority[high], self.position + high, weights[high], importance[high], x[high]]
        self.tables.append(np.column_stack(columns))
        self.position, size = self.position + len(x), self.size_for(x.shape[1])
        if sum(map(len, self.tables)) > 2 * size:
            self.tables = [_highest(self.tables, size + 1)]
            self.threshold = self.tables[0][0, 0]

    def sample(self, columns: int, devices: Devices) -> Sample:
        size = self.size_for(columns)
        table = _highest([np.zeros((size + 1, 4 + columns)), *self.tables], size + 1)
        if devices.is_shared:
            table = _highest(list(devices.gather(table)), size + 1)
        threshold, order = table[0, 0], np.argsort(table[:, 1])
        table = table[order[table[order, 0] > threshold]]
        return table[:, 4:], table[:, 2] * np.maximum(1, threshold / table[:, 3])


def _highest(tables: list[np.ndarray], count: int) -> np.ndarray:
    """The rows of highest priority, with the lowest of them first."""
    table = np.concatenate(tables)
    return table[np.argpartition(table[:, 0], len(table) - count)[-count:]]


def interest_beyond(pilot: GMM, sample: Sample) -> Interest:
    """Favours rows that lie far from all of the pilot's heavy components, so that rare clusters are seen.

    That counts as much as chance does, on average over ``sample``.
    """
    pilot = to_host(pilot).astype(np.float64)
    origin, scales = weighted_mean(pilot, pilot.means), weighted_mean(pilot, column_variances(pilot)) ** -0.5
    centres = ((pilot.means - origin) * scales)[pilot.weights > LIGHT / pilot.num_components].astype(
        np.float32
    )
    heavy = assemble(np.ones(len(centres), np.float32), centres, np.ones_like(centres))
    log_normaliser = log_normalisers(heavy)[0]

    @np.errstate(all="ignore")
    def surprise(x: np.ndarray) -> np.ndarray:
        z: Any = ((x - origin) * scales).astype(np.float32)
        z[np.isnan(z)] = 0  # a missing cell
        return (
            np.clip(np.nan_to_num(log_normaliser - log_prob(heavy, z), nan=np.inf), 0, 1e30).astype(
                np.float64
            )
            ** 2
        )

    usual = np.average(surprise(sample[0]), weights=sample[1]) + 1
    return lambda x: 1 + surprise(x) / usual


class StratifiedSample:
    """At most ``size`` of a stream's ``length`` rows, one at random from each of so many runs of them.

    Minibatches that are drawn from it mix the whole stream, even one that is sorted by cluster.
    """

    def __init__(self, key: np.ndarray, length: int, size: int, dims: int, dtype: np.dtype) -> None:
        count = min(size, length)
        edges = np.arange(count + 1) * length // max(count, 1)
        self._positions = host_generator(key).integers(edges[:-1], edges[1:])
        self._seen = 0
        self.x, self.weights = pad(np.empty((0, dims)), None, size, dtype)

    def add(self, x: np.ndarray, weights: np.ndarray) -> None:
        """Takes the stream's next rows."""
        places = slice(*np.searchsorted(self._positions, [self._seen, self._seen + len(x)]))
        chosen = self._positions[places] - self._seen
        self.x[places], self.weights[places] = x[chosen], weights[chosen]
        self._seen += len(x)
