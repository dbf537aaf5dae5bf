"""One data set made ready for the loop: its dtype, its starts and its floor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import numpy as np
from jax import Array

from jaxgmm.core import starts
from jaxgmm.core.floors import default_floor
from jaxgmm.core.model import GMM, in_family
from jaxgmm.fitting.compiler import top_level
from jaxgmm.fitting.hosts import Cluster
from jaxgmm.fitting.inputs import wrap_key
from jaxgmm.fitting.loop import Settings, default_tolerance
from jaxgmm.fitting.padding import pad, padded_length
from jaxgmm.fitting.plans import LEARNT_AXES, Plan
from jaxgmm.fitting.sources import Source
from jaxgmm.fitting.surveys import Survey, draw_sample, survey

T = TypeVar("T")

SAMPLE_ROWS = 4096
SAMPLE_ROWS_PER_COMPONENT = 16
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
    floor_scale: float = 1.0

    @classmethod
    def of(cls, plan: Plan, source: Source, cluster: Cluster) -> "Job":
        overview = survey(source, cluster)
        plan.check_data(source.name, overview.counted, len(overview.means))
        spreads = overview.variances[overview.variances > 0]
        # Beyond these, squares and floors leave float32's range.
        extreme = np.any((spreads < 1e-20) | (spreads > 1e24)) or np.abs(overview.means).max() > 1e14
        asked = (overview.wide and jax.enable_x64.value) or any(m.dtype == FLOAT64 for m in plan.given)
        dtype = FLOAT64 if extreme or asked else FLOAT32
        return cls(plan, source, cluster, overview, dtype, padded_length(sum(overview.rows_by_process)))

    @once
    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        each = max(SAMPLE_ROWS_PER_COMPONENT, 3 * len(self.overview.means) * (self.plan.covariance == "full"))
        size = min(self.length, padded_length(max(SAMPLE_ROWS, each * self.plan.k), 2))
        x, weights = draw_sample(self.source, self.overview, size, self.plan.key, self.cluster)
        return pad(x, weights, size, self.dtype, weights.mean())

    @once
    def starts(self) -> GMM:
        """A stack, on the host, of every start that the plan needs."""
        plan = self.plan
        with jax.enable_x64(self.dtype == FLOAT64):
            made = [
                _start(plan.key, np.uint32(index), *self.sample, plan.k, plan.method, plan.covariance)
                for index in range(len(plan.given), plan.num_starts)
            ]
        return jax.tree.map(lambda *leaves: np.stack(leaves).astype(self.dtype), *plan.given, *made)

    @once
    def settings(self) -> Settings:
        plan, spread = self.plan, self.overview.variances
        floor = plan.floor
        if floor is None:
            floor = self.floor_scale * default_floor(jax.tree.map(np.float64, self.starts[0]), spread, np)
        tolerance = plan.tolerance
        if tolerance is None:
            tolerance = default_tolerance(plan.trainer, plan.k, len(spread))
        floor = np.broadcast_to(floor, spread.shape).astype(self.dtype)
        return Settings(floor, np.int32(plan.max_steps), self.dtype.type(tolerance))


@top_level("k", "method", "covariance", quick=True)
def _start(key: Array, index: Array, x: Array, weights: Array, k: int, method: str, covariance: str) -> GMM:
    # The first start uses the key as it is, so that `start(key, x, k)` gives the same one.
    key = wrap_key(key + index * np.array([0x9E3779B9, 0x7F4A7C15], np.uint32))
    model = starts.start(key, x, k, method, "diag" if covariance in LEARNT_AXES else covariance, weights)
    return in_family(model, covariance)
