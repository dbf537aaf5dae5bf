"""How rows reach the loop: held on the devices, or streamed from the host on every pass."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgmm.fitting import compiled
from jaxgmm.fitting.compiled import MOST_PASSES, Batch
from jaxgmm.fitting.jobs import Job
from jaxgmm.fitting.loop import Fit
from jaxgmm.fitting.padding import pad, padded_length
from jaxgmm.fitting.sources import even_blocks

# Compiled code cannot be interrupted, so it returns to Python about this often.
BURST_SECONDS = 0.5
FIRST_BURST_WORK = 2e9  # rows x parameters x passes
STREAM_BLOCK_NUMBERS = 2**21


def _rows_per_device(job: Job) -> int:
    """The most that any device must hold of its process's rows."""
    devices = job.cluster.gather(np.array([len(job.cluster.local_devices)]))[:, 0]
    return int(np.max(-(-np.array(job.overview.rows_by_process) // devices)))


class Resident:
    """Each job's rows, copied to the devices once."""

    def __init__(self, jobs: list[Job], batch: Batch) -> None:
        self.batch, cluster = batch, batch.cluster
        length = jobs[0].length if cluster.mesh is None else padded_length(_rows_per_device(jobs[0]))
        count = len(cluster.local_devices)
        shards = [[self._shard(job, index, count, length) for job in jobs] for index in range(count)]
        self.x, self.weights = (
            cluster.place([_stacked([member[part] for member in shard]) for shard in shards])
            for part in (0, 1)
        )
        plan = jobs[0].plan
        columns = self.x.shape[-1] ** (2 if "full" in (plan.covariance, plan.trainer.moments) else 1)
        self.passes = FIRST_BURST_WORK / (len(jobs) * length * columns * plan.k * plan.num_starts)

    @staticmethod
    def _shard(job: Job, index: int, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        ((x, weights),) = job.source.parts()
        x = x.reshape(len(x), len(job.overview.means))  # a process without rows may not know their width
        own = slice(index * len(x) // count, (index + 1) * len(x) // count)
        weights = np.ones(own.stop - own.start) if weights is None else weights[own]
        return pad(x[own], weights, length, job.dtype)

    def advance(self, fits: Fit) -> tuple[Fit, Any]:
        passes, began = min(max(1, int(self.passes)), MOST_PASSES), time.perf_counter()
        outcome = jax.block_until_ready(
            compiled.advance(self.batch, fits, self.x, self.weights, np.int32(passes))
        )
        if not self.batch.cluster.is_shared:  # processes must agree on the number, and their clocks do not
            self.passes = passes * min(4, BURST_SECONDS / (time.perf_counter() - began))
        return outcome


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


class Streamed:
    """One job's rows, read again for each pass while the devices work on the block before."""

    def __init__(self, jobs: list[Job], batch: Batch) -> None:
        (self.job,), self.batch = jobs, batch
        most = _rows_per_device(self.job)
        self.columns, self.devices = len(self.job.overview.means), len(batch.cluster.local_devices)
        self.rows = min(
            padded_length(most), 1 << max(8, (STREAM_BLOCK_NUMBERS // self.columns).bit_length() - 1)
        )
        self.blocks = -(-most // self.rows)

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        job, rows, made = self.job, self.rows * self.devices, 0
        for x, weights, _ in even_blocks(job.source.parts(), rows, job.dtype, buffers=2):
            made += 1
            yield x, weights
        for _ in range(made, self.blocks):  # every process joins in every sum
            yield pad(np.empty((0, self.columns)), None, rows, job.dtype)

    def _place(self, array: np.ndarray) -> jax.Array:
        return self.batch.cluster.place([shard[None] for shard in np.split(array, self.devices)])

    def advance(self, fits: Fit) -> tuple[Fit, Any]:
        tally = compiled.open_pass(self.batch, fits)
        for index, (x, weights) in enumerate(self._blocks()):
            # The block before was computed while this one was read; its buffer is the next to be filled.
            jax.block_until_ready(tally)
            tally = compiled.add_block(
                self.batch, fits, tally, np.int32(index), self._place(x), self._place(weights)
            )
        return compiled.close_pass(self.batch, fits, tally)
