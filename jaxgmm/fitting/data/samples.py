"""A weighted sample of the rows, to make starts from and to measure the columns' spacing on."""

from collections.abc import Callable

import numpy as np

from jaxgmm.core.compilation import to_host
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import GMM
from jaxgmm.fitting.execution.devices import Devices

Sample = tuple[np.ndarray, np.ndarray]  # rows in float64, and weights that make them stand for all
Interest = Callable[[np.ndarray], np.ndarray]  # of rows: how much likelier each is to be drawn


class Sampler:
    """Priority sampling. A row's luck depends only on its position, not on chunks or on its process.

    ``size_for`` gives the most rows to keep, from the number of columns.
    """

    def __init__(
        self,
        key: np.ndarray,
        size_for: Callable[[int], int],
        first_row: int = 0,
        interest: Interest | None = None,
    ) -> None:
        self.random = np.random.Generator(np.random.PCG64(key.tolist()).advance(first_row))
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
    """Favours rows that lie far from every mean of the pilot, or in a light component, so rare ones are seen.

    Each of the two counts as much as chance does, on average over ``sample``.
    """
    pilot = to_host(pilot).astype(np.float64)
    shares = np.asarray(pilot.weights)
    origin, scales = shares @ pilot.means, (shares @ column_variances(pilot)) ** -0.5
    centres = (pilot.means - origin) * scales
    slopes, lengths, rarity = (
        -2 * centres.T,
        np.square(centres).sum(1),
        1 / np.maximum(len(shares) * shares, 1e-9),
    )

    def measured(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = (x - origin) * scales
        distances = z @ slopes
        distances += lengths
        nearest = distances.argmin(1)
        least = distances[np.arange(len(z)), nearest] + np.einsum("nd,nd->n", z, z)
        return np.clip(least, 0, 1e50) ** 2, rarity[nearest]

    usual = np.average(measured(sample[0])[0], weights=sample[1]) + 1

    def interest(x: np.ndarray) -> np.ndarray:
        surprise, rare = measured(x)
        return 1 + surprise / usual + rare

    return interest
