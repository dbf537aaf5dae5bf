"""One data set with a fit's options, made ready for the loop: its dtype, its starts and its floor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxgmm.core import starts
from jaxgmm.core.backend import fold_in, split
from jaxgmm.core.columns import Names, first_names, in_order, unnamed
from jaxgmm.core.compilation import compiled
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.floors import default_floor
from jaxgmm.core.model import GMM
from jaxgmm.core.spacing import Spacing, spacing_of
from jaxgmm.fitting.data.padding import pad, padded_length
from jaxgmm.fitting.data.samples import Interest, Sample, Sampler, interest_beyond
from jaxgmm.fitting.data.sources import Source, pieces
from jaxgmm.fitting.data.summary import Summary, summarise
from jaxgmm.fitting.execution.devices import Devices
from jaxgmm.fitting.options import Options
from jaxgmm.fitting.precision import FLOAT64, dtype_for
from jaxgmm.fitting.stopping import Settings, default_tolerance

T = TypeVar("T")

_compiled_start = compiled("k", "method", "covariance", effort="least")(starts.start)
_eager_start = np.errstate(all="ignore")(starts.start)


def once(method: Callable[["Problem"], T]) -> T:
    """A cached property. Python 3.11's own holds one lock for all instances, so threads would queue."""

    def get(problem: "Problem") -> T:
        if method.__name__ not in vars(problem):
            vars(problem)[method.__name__] = method(problem)
        return vars(problem)[method.__name__]

    return cast(T, property(get, doc=method.__doc__))


@dataclass(frozen=True)
class Problem:
    options: Options
    source: Source
    devices: Devices
    summary: Summary
    dtype: np.dtype
    length: int  # the rows that compiled code pads to, over all processes
    drawn: Sample | None = None  # while summarising, which spares a stream a pass
    compiled_loop: bool = True
    compiled_start: bool = True
    reruns: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: Options, source: Source, devices: Devices) -> "Problem":
        # A process learns its rows' positions, and so their luck, only from the summary.
        sampler = (
            Sampler(options.key, options.sample_rows) if source.streamed and not devices.is_shared else None
        )
        summary = summarise(source, devices, sampler)
        options.check_data(source.name, summary.counted, len(summary.means), source.columns)
        drawn = None if sampler is None else sampler.sample(len(summary.means), devices)
        return cls(
            options,
            source,
            devices,
            summary,
            dtype_for(summary, options, devices),
            padded_length(summary.length),
            drawn,
        )

    @property
    def dims(self) -> int:
        return len(self.summary.means)

    @property
    def columns(self) -> Names:
        return self.source.columns or first_names(self.options.given)

    @property
    def is_small(self) -> bool:
        """Whether the sample is all the rows."""
        return self.summary.counted <= self.options.sample_rows(self.dims)

    def _draw(self, interest: Interest | None = None) -> Sample:
        if self.is_small and not self.devices.is_shared:
            kept = [(x[weights > 0], weights[weights > 0]) for x, weights in pieces(self.source.parts())]
            return np.concatenate([x for x, _ in kept]), np.concatenate([weights for _, weights in kept])
        first_row = sum(self.summary.rows_by_process[: self.devices.rank])
        sampler = Sampler(self.options.key, self.options.sample_rows, first_row, interest)
        for piece in pieces(self.source.parts()):
            sampler.add(*piece)
        return sampler.sample(self.dims, self.devices)

    @once
    def plain_sample(self) -> Sample:
        return self.drawn or self._draw()

    @once
    def spacing(self) -> Spacing:
        return spacing_of(self.plain_sample[0])

    def _start(self, sample: Sample, index: int, care: starts.Care) -> GMM:
        options, (x, weights) = self.options, sample
        length = min(self.length, options.sample_rows(self.dims)) if self.compiled_start else len(x)
        rows = *pad(x, weights / weights.mean(), length, self.dtype), self.spacing.steps.astype(self.dtype)
        start: Any = _compiled_start if self.compiled_start else _eager_start
        with self.devices.computing(self.dtype), jax.enable_x64(self.dtype == FLOAT64):
            # The first start uses the key as it is, so that `start(key, x, k)` gives the same one.
            key, family = fold_in(options.key, index), options.covariance
            return start(key, *rows, care, k=options.k, method=options.method, covariance=family)

    @once
    def starts(self) -> GMM:
        """A stack, on the host, of every start that the options need. The first is the most careful."""
        count = self.options.num_starts
        made = [unnamed(in_order(model, self.columns, "start")) for model in self.options.given]
        if len(made) < count:
            sample, first = self.plain_sample, self.reruns.count("collapse") * count
            if not self.is_small:
                sample = self._draw(interest_beyond(self._start(sample, 0, starts.PILOT), sample))
            for index in range(first + len(made), first + count):
                made.append(self._start(sample, index, starts.care_for(self.options.k, index)))
        return jax.tree.map(
            lambda *leaves: np.array([np.asarray(leaf) for leaf in leaves], self.dtype), *made
        )

    @property
    def restarts(self) -> tuple[np.ndarray, GMM]:
        """Each one's key, and its stack of starts."""
        count = self.options.restarts
        return split(~self.options.key, count), self.starts[
            np.arange(self.options.num_starts).reshape(count, -1)
        ]

    @once
    def settings(self) -> Settings:
        options, floor, tolerance = self.options, self.options.floor, self.options.tolerance
        if floor is None:
            floor = default_floor(FAMILIES[options.covariance], self.summary.variances, self.spacing)
        if tolerance is None:
            tolerance = default_tolerance(options.trainer, options.k, self.dims)
        floor, number = np.full(self.dims, floor, self.dtype), self.dtype.type
        return Settings(floor, number(self.summary.rows), np.int32(options.max_steps), number(tolerance))
