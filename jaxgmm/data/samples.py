"""A weighted sample of the rows, to make starts from and to measure the columns' spacing on."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.densities import direct_log_prob, log_prob
from jaxgmm.core.geometry import log_normalisers, weighted_mean
from jaxgmm.core.model import GMM, assemble
from jaxgmm.data.padding import pad
from jaxgmm.data.sources import PIECE_NUMBERS
from jaxgmm.runtime.arrays import namespace
from jaxgmm.runtime.blocks import ON_CPU
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.runtime.random import host_generator

Sample = tuple[np.ndarray, np.ndarray]  # rows in float64, and weights that make them stand for all
Interest = Callable[[Any], np.ndarray]  # of rows: how much likelier each is to be drawn

SAMPLE_ROWS, SAMPLE_NUMBERS = 4096, 600_000


def fewest_sample_rows(columns: int) -> int:
    """Wide rows get a smaller sample, or searching it for clusters would cost far more than the fit."""
    return int(np.clip(SAMPLE_NUMBERS // max(columns, 1), SAMPLE_ROWS // 8, SAMPLE_ROWS))


class Sampler:
    """Priority sampling. A row's priority depends only on its position, not on chunks or on its process.

    ``size_for`` gives the most rows to keep, from the number of columns.
    """

    def __init__(self, key: np.ndarray, size_for: Callable[[int], int], first_row: int = 0) -> None:
        self.random = host_generator(key)
        self.random.bit_generator.advance(first_row)  # type: ignore[attr-defined]
        self.size_for, self.position = size_for, first_row
        # A row of a table: priority, position, weight, importance, and then the data.
        self.tables: list[np.ndarray] = []
        self.threshold = 0.0

    def add(self, x: np.ndarray, weights: np.ndarray, interest: Any = 1) -> None:
        importance = weights * interest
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


def draw_positions(key: np.ndarray, size: int, weights: np.ndarray, interest: np.ndarray | None) -> Sample:
    """The positions of the rows that a ``Sampler`` would draw, and their weights."""
    sampler = Sampler(key, lambda _: size)
    for begin in range(0, len(weights), PIECE_NUMBERS):
        part = slice(begin, begin + PIECE_NUMBERS)
        positions = np.arange(*part.indices(len(weights)))[:, None]
        sampler.add(positions, weights[part], 1 if interest is None else interest[part])
    drawn, drawn_weights = sampler.sample(1, Devices())
    return drawn[:, 0].astype(np.intp), drawn_weights


def _highest(tables: list[np.ndarray], count: int) -> np.ndarray:
    """The rows of highest priority, with the lowest of them first."""
    table = np.concatenate(tables)
    return table[np.argpartition(table[:, 0], len(table) - count)[-count:]]


def interest_beyond(pilot: GMM, sample: Sample, on_device: bool, missing: bool) -> Interest:
    """Favours rows that lie far from all of the pilot's components, so that rare clusters are seen.

    A row's interest is 1 plus a term whose mean over ``sample`` is about 1. The function takes NumPy or JAX
    arrays, and with ``on_device`` computes on JAX's default device.
    """
    dtype, pilot = pilot.dtype, to_host(pilot)
    origin, scales = weighted_mean(pilot, pilot.means), weighted_mean(pilot, pilot.variances) ** -0.5
    centres = ((pilot.means - origin) * scales).astype(np.float32)
    spheres = assemble(np.ones(len(centres), np.float32), centres, np.ones_like(centres))

    @np.errstate(all="ignore")
    def on_host(x: Any) -> Any:
        def of_block(rows: Array) -> Array:
            return _surprise(spheres, origin, scales, rows.astype(dtype, copy=False), missing)

        return ON_CPU.shared_by(8).map(of_block, x, x.shape[1]).astype(np.float64) ** 2

    def compiled_surprise(x: Any) -> np.ndarray:
        x = x if isinstance(x, Array) else np.asarray(x, dtype)
        surprises = _compiled_surprise(
            spheres, origin.astype(x.dtype), scales.astype(x.dtype), x, missing=missing
        )
        return np.asarray(surprises, np.float64) ** 2

    surprise = compiled_surprise if on_device else on_host
    usual = np.average(on_host(sample[0]), weights=sample[1]) + 1
    return lambda x: 1 + surprise(x) / usual


def _surprise(spheres: GMM, origin: Array, scales: Array, x: Array, missing: bool) -> Array:
    """(N,) how far each scaled row's log-density lies below that at a centre."""
    xp, z = namespace(x), ((x - origin) * scales).astype(np.float32, copy=False)
    z = xp.where(xp.isnan(z), 0, z) if missing else z
    log_densities = log_prob(spheres, z) if xp is np else direct_log_prob(spheres, z)
    return xp.clip(xp.nan_to_num(log_normalisers(spheres)[0] - log_densities, nan=np.inf), 0, 1e30)


_compiled_surprise = compiled("missing")(_surprise)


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
