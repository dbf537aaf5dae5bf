"""One table or stream, with what a fit learns of it before it begins."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxgmm.core.spacing import (
    Spacing,
    continuous_values,
    has_two_points,
    interleaved,
    spacing_of,
    spacing_of_sorted,
)
from jaxgmm.data.imputation import hot_deck
from jaxgmm.data.samples import Interest, Sample, Sampler, draw_positions
from jaxgmm.data.sources import Source, pieces
from jaxgmm.data.summary import Summary, summarise
from jaxgmm.runtime.devices import Devices

T = TypeVar("T")


class Subsample(NamedTuple):
    """A weighted sample of the rows, in float64.

    Attributes:
        observed: the rows as they are, and their weights.
        complete: the same, with missing values imputed.
        spacing: how the columns' values are spaced.
    """

    observed: Sample
    complete: Sample
    spacing: Spacing


@dataclass(eq=False)
class Dataset:
    """Rows and their summary. The candidates of a selection share one, and so all that it caches.

    Attributes:
        key: decides which rows a subsample has.
        missing: whether NaN cells are unobserved.
        drawn: a stream's subsample, drawn while summarising to spare a pass.
    """

    source: Source
    devices: Devices
    summary: Summary
    key: np.ndarray
    missing: bool
    drawn: Sample | None = None
    cache: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def read(
        cls, source: Source, devices: Devices, key: np.ndarray, missing: bool, size_for: Callable[[int], int]
    ) -> "Dataset":
        """From one pass. ``size_for`` gives the rows in a stream's subsample, from its number of columns."""
        # A process learns its rows' positions, and so their random priorities, only from the summary.
        sampler = Sampler(key, size_for) if source.streamed and not devices.is_shared else None
        summary = summarise(source, devices, sampler, missing)
        drawn = sampler.sample(len(summary.means), devices) if sampler and summary.counted else None
        return cls(source, devices, summary, key, missing, drawn)

    @property
    def dims(self) -> int:
        return len(self.summary.means)

    def cached(self, name: Any, compute: Callable[[], T]) -> T:
        if name not in self.cache:
            self.cache[name] = compute()
        return self.cache[name]

    def of_columns(self, kept: np.ndarray) -> "Dataset":
        """The same rows, with only the columns at these positions."""

        def narrowed() -> Dataset:
            source = self.source.of_columns(kept)
            drawn = self.drawn and (self.drawn[0][:, kept], self.drawn[1])
            return Dataset(source, self.devices, self.summary.of_columns(kept), self.key, self.missing, drawn)

        return self.cached(("columns", kept.tobytes()), narrowed)

    def subsample(self, size: int) -> Subsample:
        """Of about ``size`` rows, or all that have weight if they are no more."""

        def drawn() -> Subsample:
            observed = self.drawn if self.drawn and len(self.drawn[1]) <= size else self.draw(size)
            complete = self.completed(observed)
            return Subsample(observed, complete, self._spacing(complete[0], size))

        return self.cached(("subsample", min(size, self.summary.counted)), drawn)

    def draw(self, size: int, interest: Interest | None = None) -> Sample:
        """A sample from one pass. ``interest`` makes some rows likelier, and their weights less."""
        if not self.source.streamed and not self.devices.is_shared:
            return self._draw_by_position(size, interest)
        rows = pieces(self.source.parts())
        if self.summary.counted <= size and not self.devices.is_shared:
            kept = [(x[weights > 0], weights[weights > 0]) for x, weights in rows]
            return np.concatenate([x for x, _ in kept]), np.concatenate([weights for _, weights in kept])
        first_row = sum(self.summary.rows_by_process[: self.devices.rank])
        sampler = Sampler(self.key, lambda _: size, first_row)
        for x, weights in rows:
            sampler.add(x, weights, 1 if interest is None else interest(x))
        return sampler.sample(self.dims, self.devices)

    def _draw_by_position(self, size: int, interest: Interest | None) -> Sample:
        """The same sample from rows in memory, of which only the chosen are read."""
        x, weights = self.source.whole()
        weights = np.ones(len(x)) if weights is None else weights.astype(np.float64)
        if self.summary.counted <= size:
            positions = np.flatnonzero(weights)
            weights = weights[positions]
        else:
            positions, weights = draw_positions(
                self.key, size, weights, None if interest is None else interest(x)
            )
        return np.asarray(self.source.take(positions), np.float64), weights

    def completed(self, sample: Sample) -> Sample:
        """With missing values imputed, and without dead columns' noise, which scaling would magnify."""
        (x, weights), summary = sample, self.summary
        if summary.constant.any():
            x = np.where(summary.constant, summary.means, x)
        if self.missing:
            x = hot_deck(x, summary.means, summary.variances)
        return x, weights

    def independent_rows(self, size: int) -> float:
        """How many rows a correlation is estimated from, judged by the subsample of this size.

        Equal rows of a discrete table are separate observations. But continuous rows repeat only as copies,
        from weights or resampling, and a copy says nothing new. A pair of columns needs both cells observed.
        """

        def counted() -> float:
            (x, _), _, spacing = self.subsample(size)
            most_values = continuous_values(spacing).max()
            different = len(x) if most_values >= len(x) else len({row.tobytes() for row in x})
            is_continuous = most_values >= 0.9 * different  # one column tells the rows apart
            rows = self.summary.counted * different / len(x) if is_continuous else self.summary.rows
            return rows * self.summary.observed.mean() ** 2

        return self.cached(("independent rows", min(size, self.summary.counted)), counted)

    def _spacing(self, sample: np.ndarray, size: int) -> Spacing:
        """Discrete columns' values were counted in all the rows. The others' come from the sample."""
        levels, two_points = self.summary.levels, has_two_points(sample)
        if self.summary.counted <= size or levels is None or not levels.discrete.any():
            return spacing_of(sample, two_points)
        values, counts, _ = levels.of_columns(levels.discrete)
        two_points &= levels.discrete.all() and not counts[:, 2:].any()
        padded = np.maximum.accumulate(np.where(counts > 0, values, -np.inf), axis=1)
        of_discrete = spacing_of_sorted(padded, counts.astype(np.int64), two_points)
        if levels.discrete.all():
            return of_discrete
        return interleaved(levels.discrete, of_discrete, spacing_of(sample[:, ~levels.discrete], two_points))
