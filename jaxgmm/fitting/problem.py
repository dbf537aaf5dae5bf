"""One data set with a fit's options, made ready for the loop: its dtype, its starts and its floor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxgmm.core import starts
from jaxgmm.core.columns import Names, first_names, in_order, unnamed
from jaxgmm.core.compilation import compiled
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.floors import default_floor
from jaxgmm.core.model import GMM
from jaxgmm.core.random import fold_in, split
from jaxgmm.core.spacing import Spacing, spacing_of
from jaxgmm.fitting.data.donors import filled
from jaxgmm.fitting.data.padding import pad, padded_length
from jaxgmm.fitting.data.samples import Interest, Sample, Sampler, interest_beyond
from jaxgmm.fitting.data.sources import Source, pieces
from jaxgmm.fitting.data.summary import Summary, summarise
from jaxgmm.fitting.execution.devices import Devices
from jaxgmm.fitting.options import Options
from jaxgmm.fitting.precision import FLOAT64, dtype_for
from jaxgmm.fitting.stopping import Settings, default_tolerance

T = TypeVar("T")
TRAINER_STREAM = 2**31  # folded into the key for the trainers; start number i folds in i
Memo = dict[Any, Any] | None

_compiled_start = compiled("k", "method", "covariance", effort="least")(starts.start)
_eager_start = np.errstate(all="ignore")(starts.start)


def once(method: Callable[["Problem"], T]) -> T:
    """A cached property. Python 3.11's own holds one lock for all instances, so threads would queue."""

    def get(problem: "Problem") -> T:
        if method.__name__ not in vars(problem):
            vars(problem)[method.__name__] = method(problem)
        return vars(problem)[method.__name__]

    return cast(T, property(get, doc=method.__doc__))


def _remembered(memo: Memo, name: Any, make: Callable[[], T]) -> T:
    if memo is None:
        return make()
    if name not in memo:
        memo[name] = make()
    return memo[name]


def _check_labels(labels: np.ndarray, source: Source, devices: Devices) -> None:
    if source.streamed or devices.is_shared:
        raise ValueError(
            "a start from labels needs all rows in memory; fit some of them, and start from that model"
        )
    ((x, weights),) = source.parts()
    if len(labels) != len(x):
        raise ValueError(
            f"start must have a label for each of the {len(x)} rows of {source.name}; got {len(labels)}"
        )
    if not (held := np.bincount(labels, weights)).all():
        raise ValueError(
            f"the label in start's row {np.argmax(labels == held.argmin())} has no rows with weight"
        )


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
    memo: Memo = None  # shared with the other sizes and families that are tried on these rows

    @classmethod
    def of(cls, options: Options, source: Source, devices: Devices, memo: Memo = None) -> "Problem":
        # A process learns its rows' positions, and so their luck, only from the summary.
        sampler = (
            Sampler(options.key, options.sample_rows) if source.streamed and not devices.is_shared else None
        )
        summary = _remembered(memo, "summary", lambda: summarise(source, devices, sampler, options.missing))
        options.check_data(source.name, summary.counted, len(summary.means), source.columns)
        if options.labels is not None:
            _check_labels(options.labels, source, devices)
        drawn = None if sampler is None else sampler.sample(len(summary.means), devices)
        return cls(
            options,
            source,
            devices,
            summary,
            dtype_for(summary, options, devices),
            padded_length(summary.length),
            drawn,
            memo=memo,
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

    def _whole(self, sample: Sample) -> Sample:
        x, weights = sample
        return filled(x, self.summary.means, self.summary.variances) if self.options.missing else x, weights

    def _shared(self, name: Any, make: Callable[[], T]) -> T:
        """For what depends on the rows and on the size of their sample alone."""
        return _remembered(self.memo, (name, self.is_small or self.options.sample_rows(self.dims)), make)

    @once
    def plain_sample(self) -> Sample:
        return self._shared("sample", lambda: self._whole(self.drawn or self._draw()))

    @once
    def spacing(self) -> Spacing:
        return self._shared("spacing", lambda: spacing_of(self.plain_sample[0]))

    def _start(self, sample: Sample, index: int, care: starts.Care, covariance: str, drawn_for: Any) -> GMM:
        """``drawn_for`` tells this sample and use from the others of this size."""
        options, (x, weights) = self.options, sample
        length = min(self.length, options.sample_rows(self.dims)) if self.compiled_start else len(x)
        rows = *pad(x, weights / weights.mean(), length, self.dtype), self.spacing.steps.astype(self.dtype)

        def remember(name: Any, make: Callable[[], Any]) -> Any:
            return self._shared((name, options.k, self.dtype, index, drawn_for), make)

        start: Any = _compiled_start if self.compiled_start else partial(_eager_start, remember=remember)
        with self.devices.computing(self.dtype), jax.enable_x64(self.dtype == FLOAT64):
            key = fold_in(options.key, index)
            return start(key, *rows, care, k=options.k, method=options.method, covariance=covariance)

    def _focused_sample(self, judge: str) -> Sample:
        """One in which remote rows are likelier to be."""
        pilot = self._start(self.plain_sample, 0, starts.PILOT, judge, "pilot")
        return self._whole(self._draw(interest_beyond(pilot, self.plain_sample)))

    @np.errstate(all="ignore")
    def _labelled_start(self, labels: np.ndarray) -> GMM:
        x, weights = map(np.concatenate, zip(*pieces(self.source.parts()), strict=True))
        rows: Any = labels, *self._whole((x, weights)), self.spacing.steps
        return starts.from_labels(*rows, k=self.options.k, covariance=self.options.covariance)

    @once
    def starts(self) -> GMM:
        """A stack, on the host, of every start that the options need. The first is the most careful."""
        options, count = self.options, self.options.num_starts
        made = [unnamed(in_order(model, self.columns, "start")) for model in options.given]
        if options.labels is not None:
            made.append(self._labelled_start(options.labels))
        if len(made) < count:
            sample, judge, first = self.plain_sample, None, self.reruns.count("collapse") * count
            if not self.is_small:
                judge = starts.judge_for(options.covariance).name
                sample = self._shared((judge, options.k, self.dtype), partial(self._focused_sample, judge))
            for index in range(first + len(made), first + count):
                made.append(
                    self._start(sample, index, starts.care_for(options.k, index), options.covariance, judge)
                )
        return jax.tree.map(
            lambda *leaves: np.array([np.asarray(leaf) for leaf in leaves], self.dtype), *made
        )

    @property
    def restarts(self) -> tuple[np.ndarray, GMM]:
        """Each one's key, and its stack of starts."""
        count = self.options.restarts
        return split(fold_in(self.options.key, TRAINER_STREAM), count), self.starts[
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
        steps, patience = np.int32(options.max_steps), np.int32(options.patience or options.trainer.patience)
        return Settings(floor, number(self.summary.rows), steps, number(tolerance), patience)
