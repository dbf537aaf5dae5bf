"""One data set made ready for the loop: its dtype, its starts and its floor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import Array

from jaxgmm.core import starts
from jaxgmm.core.columns import Names, first_names, in_order, unnamed
from jaxgmm.core.floors import default_floor
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.spacing import Spacing, spacing_of
from jaxgmm.fitting.compiler import top_level
from jaxgmm.fitting.hosts import Cluster
from jaxgmm.fitting.inputs import wrap_key
from jaxgmm.fitting.padding import pad, padded_length
from jaxgmm.fitting.plans import LEARNT_AXES, Plan
from jaxgmm.fitting.samples import Interest, Sample, Sampler, interest_beyond
from jaxgmm.fitting.sources import ArraySource, Source
from jaxgmm.fitting.stopping import Settings, default_tolerance
from jaxgmm.fitting.surveys import Survey, pieces, survey

T = TypeVar("T")

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def once(method: Callable[["Job"], T]) -> T:
    """A cached property. Python 3.11's own holds one lock for all instances, so threads would queue."""

    def get(job: "Job") -> T:
        if method.__name__ not in vars(job):
            vars(job)[method.__name__] = method(job)
        return vars(job)[method.__name__]

    return cast(T, property(get, doc=method.__doc__))


@dataclass(frozen=True)
class Job:
    plan: Plan
    source: Source
    cluster: Cluster
    overview: Survey
    dtype: np.dtype
    length: int  # the padded number of rows, over all processes
    drawn: Sample | None = None  # during the survey, which spares a stream a pass
    attempt: int = 0  # each has starts of its own

    @classmethod
    def of(cls, plan: Plan, source: Source, cluster: Cluster) -> "Job":
        # A process learns its rows' positions, and so their luck, only from the survey.
        sampler = (
            None
            if isinstance(source, ArraySource) or cluster.is_shared
            else Sampler(plan.key, plan.sample_rows)
        )
        overview = survey(source, cluster, sampler)
        plan.check_data(source.name, overview.counted, len(overview.means), source.columns)
        asked = (overview.wide and jax.enable_x64.value) or any(m.dtype == FLOAT64 for m in plan.given)
        dtype = FLOAT64 if asked or overview.beyond_float32 else FLOAT32
        drawn = None if sampler is None else sampler.sample(len(overview.means), cluster)
        return cls(
            plan, source, cluster, overview, dtype, padded_length(sum(overview.rows_by_process)), drawn
        )

    def again(self, attempt: int) -> "Job":
        """The job from other starts, with the same floor, so that the results compare."""
        return replace(self, plan=replace(self.plan, floor=self.settings.floor), attempt=attempt)

    @property
    def columns(self) -> Names:
        return self.source.columns or first_names(self.plan.given)

    @property
    def is_small(self) -> bool:
        """Whether the sample is all the rows."""
        return self.overview.counted <= self.plan.sample_rows(len(self.overview.means))

    def _draw(self, interest: Interest | None = None) -> Sample:
        if self.is_small and not self.cluster.is_shared:
            kept = [(x[weights > 0], weights[weights > 0]) for x, weights in pieces(self.source.parts())]
            return np.concatenate([x for x, _ in kept]), np.concatenate([weights for _, weights in kept])
        first_row = sum(self.overview.rows_by_process[: self.cluster.rank])
        sampler = Sampler(self.plan.key, self.plan.sample_rows, first_row, interest)
        for piece in pieces(self.source.parts()):
            sampler.add(*piece)
        return sampler.sample(len(self.overview.means), self.cluster)

    @once
    def plain_sample(self) -> Sample:
        return self.drawn or self._draw()

    @once
    def spacing(self) -> Spacing:
        return spacing_of(self.plain_sample[0], np)

    def _start(self, sample: Sample, index: int, runs: int) -> GMM:
        plan, (x, weights) = self.plan, sample
        length = min(self.length, plan.sample_rows(x.shape[1]))
        finest = np.where(np.isfinite(self.spacing.windows), self.spacing.windows, self.spacing.steps)
        coarse = FLOAT32 if (1e-6 * np.ptp(x, axis=0) <= finest).all() else self.dtype
        rows = *pad(x, weights / weights.mean(), length, self.dtype), self.spacing.steps.astype(self.dtype)
        with jax.enable_x64(self.dtype == FLOAT64):
            return _start(
                plan.key, np.uint32(index), rows, np.int32(runs), plan.k, plan.method, plan.covariance, coarse
            )

    @once
    def starts(self) -> GMM:
        """A stack, on the host, of every start that the plan needs. The first is the most careful."""
        plan = self.plan
        made = [unnamed(in_order(model, self.columns, "start")) for model in plan.given]
        if len(made) < plan.num_starts:
            sample = self.plain_sample
            if not self.is_small:
                pilot = jax.device_get(self._start(sample, 0, starts.QUICK))
                sample = self._draw(interest_beyond(pilot, sample))
            first = self.attempt * plan.num_starts
            for index in range(first + len(made), first + plan.num_starts):
                made.append(self._start(sample, index, starts.QUICK if index else starts.THOROUGH))
        return jax.tree.map(lambda *leaves: np.stack(leaves).astype(self.dtype), *made)

    @once
    def settings(self) -> Settings:
        plan, spread = self.plan, self.overview.variances
        floor = plan.floor
        if floor is None:
            floor = default_floor(jax.tree.map(np.float64, self.starts[0]), spread, self.spacing, np)
        tolerance = plan.tolerance
        if tolerance is None:
            tolerance = default_tolerance(plan.trainer, plan.k, len(spread))
        floor, number = np.broadcast_to(floor, spread.shape).astype(self.dtype), self.dtype.type
        return Settings(floor, number(self.overview.rows), np.int32(plan.max_steps), number(tolerance))


@top_level("k", "method", "covariance", "coarse", quick=True)
def _start(
    key: Array, index: Array, rows: Any, runs: Array, k: int, method: str, covariance: str, coarse: np.dtype
) -> GMM:
    # The first start uses the key as it is, so that `start(key, x, k)` gives the same one.
    key = wrap_key(key + index * np.array([0x9E3779B9, 0x7F4A7C15], np.uint32))
    family = "diag" if covariance in LEARNT_AXES else covariance
    return in_family(starts.start(key, *rows, k, method, family, runs, coarse), covariance)
