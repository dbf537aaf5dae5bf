"""What one fit has to solve: its options, and the columns of its data that carry information."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgmm.core import init
from jaxgmm.core.columns import Names
from jaxgmm.core.e_step import e_step
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.floors import Floors, default_floors
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Accumulator, Stats
from jaxgmm.data.dataset import Dataset, Subsample
from jaxgmm.data.redundancy import Redundancy
from jaxgmm.data.samples import StratifiedSample
from jaxgmm.data.sources import even_blocks, stream_block_rows
from jaxgmm.fitting.convergence import Settings, resolved_tolerance
from jaxgmm.fitting.options import Options
from jaxgmm.fitting.wrappers import as_run
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.blocks import sum_all
from jaxgmm.runtime.dispatch import call, to_host
from jaxgmm.runtime.random import fold_in
from jaxgmm.runtime.routes import Route, Workload

SCREENING_PATIENCE = 3  # with a trainer's usual 10, a search among families takes up to a tenth longer
# With so many components, most pairs of one and a row matter far less than such a tolerance.
FEWEST_TRUNCATED, FINEST_TRUNCATED_TOLERANCE = 128, 1e-5


@dataclass(frozen=True)
class Problem:
    """From ``prepare``. It is cheap to make and to hold, so a batch can be routed before any is fitted.

    Attributes:
        data: the columns that remain.
        dtype: that of the computation.
        length: the rows that compiled code pads to, over all processes.
        columns: the names of all the caller's columns.
        left_out: the redundant columns, in the order in which they were removed.
        relations: among the remaining columns, where the family must keep them.
        route: which stages are compiled.
        may_thin: whether wide rows may get a smaller subsample.
        lifted: (K, D) where a floor on the columns is known to be needless.
        reruns: why the fit has been run again so far.
    """

    options: Options
    data: Dataset
    dtype: np.dtype
    length: int
    columns: Names = None
    left_out: tuple[Redundancy, ...] = ()
    relations: Redundancy | None = None
    route: Route = field(default_factory=Route)
    may_thin: bool = True
    lifted: np.ndarray | None = None
    reruns: tuple[str, ...] = ()

    @property
    def rank(self) -> int:
        return self.options.rank or 0

    @property
    def sample_size(self) -> int:
        return self.options.sample_rows(self.data.dims, self.data.summary.counted if self.may_thin else None)

    @property
    def subsample(self) -> Subsample:
        return self.data.subsample(self.sample_size)

    @property
    def is_small(self) -> bool:
        """Whether the subsample is all the rows."""
        return self.data.summary.counted <= self.sample_size

    @property
    def truncates(self) -> bool:
        """Whether the loop's E-step drops small responsibilities. Only the CPU kernel gains by that."""
        options = self.options
        is_loose = options.tolerance is None or options.tolerance >= FINEST_TRUNCATED_TOLERANCE
        if options.k < FEWEST_TRUNCATED or not is_loose or options.missing:
            return False
        return not self.route.loop or self.data.devices.platform == "cpu"

    @property
    def workload(self) -> Workload:
        options, trainer, source = self.options, self.options.trainer, self.data.source
        rows = self.data.summary.length
        minibatches = -(-rows // trainer.batch_rows) if trainer.batch_rows else 1
        has_matrices = "full" in (FAMILIES[options.covariance].moments, trainer.moments)
        runs_to_the_end = options.tolerance == 0
        return Workload(
            rows,
            options.k,
            self.data.dims,
            products=self.data.dims if has_matrices else self.rank,
            missing=options.missing,
            models=options.num_starts,
            new_starts=options.num_starts - len(options.given),
            steps=options.max_steps if runs_to_the_end else min(options.max_steps, 3 * trainer.patience),
            updates=options.restarts * minibatches,
            seeding_rows=init.trials_per_seed(options.k) * self.sample_size,
            may_move=not source.streamed and not self.data.devices.is_shared,
            on_device=source.on_device,
        )

    @property
    def trainer_as_run(self) -> Trainer:
        """A tolerance of 0 turns momentum off. An eager loop then does without its bookkeeping too."""
        plain = self.options.tolerance == 0 and not self.route.loop
        return self.options.trainer if plain else as_run(self.options.trainer)

    @property
    def restorations(self) -> list[Redundancy]:
        """What was left out, in the order in which it goes back."""
        return [redundancy.in_dtype(self.dtype) for redundancy in reversed(self.left_out)]

    def restored(self, model: GMM) -> GMM:
        """A model of this problem, as one of the caller's table."""
        for redundancy in self.restorations:
            model = redundancy.restored(model)
        return model.replace(columns=self.columns)

    def settings(self) -> Settings:
        """The loop's floors and limits, in this problem's dtype."""
        options = self.options
        tolerance, is_default = resolved_tolerance(
            options.tolerance, options.trainer, options.k, self.data.dims, self.rank
        )
        return Settings(
            floors=Floors(*(floor.astype(self.dtype) for floor in self._floors())),
            resolutions=self.subsample.spacing.resolutions.astype(self.dtype),
            rows=self.dtype.type(self.data.summary.rows),
            max_steps=np.int32(options.max_steps),
            tolerance=self.dtype.type(tolerance),
            patience=np.int32(SCREENING_PATIENCE if options.is_screened else options.trainer.patience),
            is_default=is_default,
        )

    def _floors(self) -> Floors:
        options, summary = self.options, self.data.summary
        if options.floor is not None:
            return Floors.given(np.full(self.data.dims, options.floor), options.k)
        family = FAMILIES[options.covariance]
        floors = default_floors(
            family, options.k, summary.variances, summary.constant, self.subsample.spacing
        )
        if self.relations is not None:  # as wide as in a model that left them out, so that the two compare
            floors.directions[self.relations.columns] = self.relations.in_dtype(self.dtype).variances
        return floors if self.lifted is None else floors._replace(columns=floors.columns * ~self.lifted)

    @np.errstate(all="ignore")
    def statistics(self, model: GMM, moments: str | None = None) -> Stats:
        """The E-step on all the rows, from a pass on the host unless they lie on a device."""
        data, missing = self.data, self.options.missing
        with data.devices.computing(self.dtype):
            if rows := data.source.resident(self.dtype, data.devices):
                return to_host(call(e_step, True, model, *rows, moments=moments, missing=missing))

        def of_blocks() -> Iterator[Accumulator]:
            blocks = even_blocks(
                data.source.parts(), stream_block_rows(data.summary.length, data.dims), self.dtype
            )
            nothing = np.zeros((1, data.dims), self.dtype), np.zeros(1, self.dtype), 1  # for an idle process
            for x, weights, filled in chain([nothing], blocks):
                yield e_step(model, x[:filled], weights[:filled], moments, missing=missing).accumulator

        def over_processes(own: Any) -> Any:
            return data.devices.gather(np.asarray(own)).sum(0)

        return Stats(model, *jax.tree.map(over_processes, sum_all(of_blocks())))

    def minibatch_sample(self, step: int, size: int) -> StratifiedSample | None:
        """For a trainer of minibatches on a stream, what this process is to fill during that step's pass."""
        data = self.data
        if self.options.trainer.batch_rows is None or not data.source.streamed:
            return None
        length = data.summary.rows_by_process[data.devices.rank]
        return StratifiedSample(fold_in(self.options.key, step + 1), length, size, data.dims, self.dtype)


class Initialised(NamedTuple):
    """A problem that is ready for the loop.

    Attributes:
        keys: (R, 2) one for each restart.
        starts: a stack of (R, S) initial models on the host, for a trainer that needs S.
    """

    problem: Problem
    settings: Settings
    keys: np.ndarray
    starts: GMM
