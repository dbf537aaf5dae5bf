"""One data set with a fit's options, made ready for the loop: its dtype, its starts and its floor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxgmm.core import init
from jaxgmm.core.columns import Names, first_names, in_order, unnamed
from jaxgmm.core.e_step import e_step
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.floors import Floors, default_floors
from jaxgmm.core.model import GMM
from jaxgmm.core.population import evaluate_population
from jaxgmm.core.spacing import Spacing, continuous_values, has_two_points, spacing_of, spacing_of_counts
from jaxgmm.core.statistics import Stats
from jaxgmm.data import imputation
from jaxgmm.data.padding import pad, padded_length
from jaxgmm.data.redundancy import Redundancy
from jaxgmm.data.samples import Interest, Sample, Sampler, StratifiedSample, interest_beyond
from jaxgmm.data.sources import Source, even_blocks, pieces, stream_block_rows
from jaxgmm.data.summary import Summary, summarise
from jaxgmm.fitting.convergence import Settings, default_tolerance
from jaxgmm.fitting.options import Options
from jaxgmm.fitting.precision import FLOAT64, dtype_for
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.blocks import sum_all
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.runtime.random import fold_in, split

T = TypeVar("T")
DIAGONAL_STEPS, TRIAL_STEPS = 8, 3  # of EM, in choosing a start where cells are missing
Memo = dict[Any, Any] | None

_compiled_start = compiled("k", "method", "covariance", effort="least")(init.start)
_eager_start = np.errstate(all="ignore")(init.start)


def once(method: Callable[["Problem"], T]) -> T:
    """A cached property. Python 3.11's own holds one lock for all instances, so threads would queue."""

    def get(problem: "Problem") -> T:
        if method.__name__ not in vars(problem):
            vars(problem)[method.__name__] = method(problem)
        return vars(problem)[method.__name__]

    return cast(T, property(get, doc=method.__doc__))


def remembered(memo: Memo, name: Any, make: Callable[[], T]) -> T:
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
    columns: Names = None  # of the caller's table
    left_out: tuple[Redundancy, ...] = ()  # in turn; the other fields describe the columns that remain
    relations: Redundancy | None = None  # among the remaining columns, where the family must keep them

    @classmethod
    def of(cls, options: Options, source: Source, devices: Devices, memo: Memo = None) -> "Problem":
        # A process learns its rows' positions, and so their luck, only from the summary.
        sampler = (
            Sampler(options.key, options.sample_rows) if source.streamed and not devices.is_shared else None
        )
        summary = remembered(memo, "summary", lambda: summarise(source, devices, sampler, options.missing))
        options.check_data(source.name, summary.counted, len(summary.means), source.columns)
        if options.labels is not None:
            _check_labels(options.labels, source, devices)
        drawn = None if sampler is None else sampler.sample(len(summary.means), devices)
        columns = source.columns or first_names(options.given)
        given = tuple(unnamed(in_order(model, columns, "start")) for model in options.given)
        return cls(
            replace(options, given=given),
            source,
            devices,
            summary,
            dtype_for(summary, options, devices),
            padded_length(summary.length),
            drawn,
            memo=memo,
            columns=columns,
        )

    @property
    def dims(self) -> int:
        return len(self.summary.means)

    @property
    def trainer_as_run(self) -> Trainer:
        """A tolerance of 0 turns momentum off. An eager loop then does without its bookkeeping too."""
        plain = self.options.tolerance == 0 and not self.compiled_loop
        return self.options.trainer if plain else self.options.run_as

    @property
    def restorations(self) -> list[Redundancy]:
        """What was left out, in the order in which it goes back."""
        return [redundancy.in_dtype(self.dtype) for redundancy in reversed(self.left_out)]

    def restored(self, model: GMM) -> GMM:
        """A model of this problem, as one of the caller's table."""
        for redundancy in self.restorations:
            model = redundancy.restored(model)
        return model.replace(columns=self.columns)

    @np.errstate(all="ignore")
    def statistics(self, model: GMM, moments: str | None = None) -> Stats:
        """Of all the rows under one model, from a pass on the host."""

        def block_sums() -> Iterator[Any]:
            rows = stream_block_rows(self.summary.length, self.dims)
            nothing = np.zeros((1, self.dims), self.dtype), np.zeros(1, self.dtype), 1  # for an idle process
            blocks: Any = chain([nothing], even_blocks(self.source.parts(), rows, self.dtype))
            for x, weights, real in blocks:
                yield e_step(
                    model, x[:real], weights[:real], moments, missing=self.options.missing
                ).accumulator

        sums = jax.tree.map(lambda own: self.devices.gather(np.asarray(own)).sum(0), sum_all(block_sums()))
        settings = self.settings
        return Stats(model, *sums).replace(floor=settings.floors.directions, rows=settings.rows)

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
        """With missing cells filled in, and without dead columns' noise, which scaling would magnify."""
        (x, weights), summary = sample, self.summary
        if summary.constant.any():
            x = np.where(summary.constant, summary.means, x)
        if self.options.missing:
            x = imputation.hot_deck(x, summary.means, summary.variances)
        return x, weights

    def _shared(self, name: Any, make: Callable[[], T]) -> T:
        """For what depends on the rows and on the size of their sample alone."""
        return remembered(self.memo, (name, self.is_small or self.options.sample_rows(self.dims)), make)

    @once
    def observed_sample(self) -> Sample:
        return self._shared("observed sample", lambda: self.drawn or self._draw())

    @once
    def plain_sample(self) -> Sample:
        return self._shared("sample", lambda: self._whole(self.observed_sample))

    @once
    def spacing(self) -> Spacing:
        return self._shared("spacing", self._spacing)

    def _spacing(self) -> Spacing:
        """Discrete columns' values were counted in all the rows. For the others, a sample adds more."""
        sample, levels = self.plain_sample[0], self.summary.levels
        if self.is_small or levels is None:
            return spacing_of(sample)
        two_points = not levels.counts[:, 2:].any() and has_two_points(sample)
        values, counts, complete = levels.values, levels.counts.astype(np.int64), levels.complete[:, None]
        if not complete.all():
            sampled = np.where(complete, values[:, :1], np.sort(sample.T.copy(), axis=1))
            values = np.concatenate([values, sampled], axis=1)
            counts = np.concatenate([counts * complete, np.repeat(~complete, len(sample), axis=1)], axis=1)
        return spacing_of_counts(values, counts, np.bool_(two_points))

    def _start(self, sample: Sample, index: int, care: init.Care, covariance: str, drawn_for: Any) -> GMM:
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
        pilot = self._start(self.plain_sample, 0, init.PILOT, judge, "pilot")
        return self._draw(interest_beyond(pilot, self.plain_sample))

    @np.errstate(all="ignore")
    def _start_with_missing(self, observed: Sample, imputed: Sample, drawn_for: Any) -> GMM:
        """The likelier of two starts: from hot-deck imputations, and from those of a rough diagonal fit.

        Where whole blocks are missing, hot-deck imputation joins the halves of different clusters. That makes
        clusters, and correlations, that no observed cell contradicts until EM has run.
        """
        options, care = self.options, init.care_for(self.options.k)
        x: Any
        weights: Any
        x, weights = observed[0].astype(self.dtype), (observed[1] / observed[1].mean()).astype(self.dtype)
        floor = self.settings.floors.least_variances

        def redrawn() -> Sample:
            first = to_host(self._start(imputed, 0, care, "diag", drawn_for))
            rough = imputation.after_steps(first, x, weights, floor, DIAGONAL_STEPS)
            return imputation.drawn_from(options.key, rough, x), observed[1]

        def trial_log_likelihood(start: GMM) -> float:
            stepped = imputation.after_steps(start, x, weights, floor, TRIAL_STEPS)
            log_likelihood = evaluate_population(stepped, x, weights, missing=True)
            return float(np.nan_to_num(log_likelihood, nan=-np.inf))

        again = self._shared(("redrawn", options.k, self.dtype, drawn_for), redrawn)
        candidates = [
            self._start(imputed, 0, care, options.covariance, drawn_for),
            self._start(again, 0, care, options.covariance, ("redrawn", drawn_for)),
        ]
        return max(map(to_host, candidates), key=trial_log_likelihood)

    @np.errstate(all="ignore")
    def _labelled_start(self, labels: np.ndarray) -> GMM:
        x, weights = map(np.concatenate, zip(*pieces(self.source.parts()), strict=True))
        rows: Any = labels, *self._whole((x, weights)), self.spacing.steps
        return init.from_labels(*rows, k=self.options.k, covariance=self.options.covariance)

    @once
    def starts(self) -> GMM:
        """A stack, on the host, of every start that the options need. The first is the most careful."""
        options, count = self.options, self.options.num_starts
        made = list(options.given)
        if options.labels is not None:
            made.append(self._labelled_start(options.labels))
        if len(made) < count:
            observed, sample, judge = self.observed_sample, self.plain_sample, None
            if not self.is_small:
                judge = init.judge_for(options.covariance).name
                name = judge, options.k, self.dtype
                observed = self._shared(name, partial(self._focused_sample, judge))
                sample = self._shared(("imputed", name), partial(self._whole, observed))
            first = self.reruns.count("collapse") * count
            for index in range(first + len(made), first + count):
                if index == 0 and options.k > 1 and options.missing and np.isnan(observed[0]).any():
                    made.append(self._start_with_missing(observed, sample, judge))
                else:
                    care = init.care_for(options.k, index)
                    made.append(self._start(sample, index, care, options.covariance, judge))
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

    def minibatch_sample(self, step: int, size: int) -> StratifiedSample | None:
        """For a trainer of minibatches on a stream, what this process is to fill during that step's pass."""
        if self.options.trainer.batch_rows is None or not self.source.streamed:
            return None
        length = self.summary.rows_by_process[self.devices.rank]
        return StratifiedSample(fold_in(self.options.key, step + 1), length, size, self.dims, self.dtype)

    def independent_rows(self) -> float:
        """How many rows a correlation is estimated from.

        Equal rows of a discrete table are separate observations. But continuous rows repeat only as copies,
        from weights or resampling, and a copy says nothing new. A pair of columns needs both cells observed.
        """
        summary, x = self.summary, self.observed_sample[0]
        most_values = continuous_values(self.spacing).max()
        different = len(x) if most_values >= len(x) else len({row.tobytes() for row in x})
        copies = most_values >= 0.9 * different  # one column tells the rows apart
        rows = summary.counted * different / len(x) if copies else summary.rows
        return rows * summary.observed.mean() ** 2

    def _floors(self) -> Floors:
        options, summary = self.options, self.summary
        if options.floor is not None:
            return Floors.given(np.full(self.dims, options.floor), options.k)
        family = FAMILIES[options.covariance]
        floors = default_floors(family, options.k, summary.variances, summary.constant, self.spacing)
        if self.relations is not None:  # as wide as in a model that left them out, so that the two compare
            floors.directions[self.relations.columns] = self.relations.in_dtype(self.dtype).variances
        return floors

    @once
    def settings(self) -> Settings:
        options, tolerance, number = self.options, self.options.tolerance, self.dtype.type
        if tolerance is None:
            tolerance = default_tolerance(options.trainer, options.k, self.dims)
        return Settings(
            Floors(*(floor.astype(self.dtype) for floor in self._floors())),
            self.spacing.steps.astype(self.dtype),
            number(self.summary.rows),
            np.int32(options.max_steps),
            number(tolerance),
            np.int32(options.patience or options.trainer.patience),
        )
