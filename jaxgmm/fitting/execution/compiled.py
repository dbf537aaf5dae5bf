"""The compiled loop, with its rows held on the devices or streamed from the host on every pass."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgmm.data.padding import pad, padded_length
from jaxgmm.data.sources import even_blocks, stream_block_rows
from jaxgmm.fitting.execution import programs
from jaxgmm.fitting.execution.runner import CHUNK_SECONDS, MOST_PASSES, Run
from jaxgmm.fitting.problem import Initialised, Problem
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.runtime.platforms import refuse_if_forked


class Compiled:
    """Problems of one shape and dtype, side by side."""

    def __init__(self, batch: list[Initialised]) -> None:
        refuse_if_forked()
        self.problem = first = batch[0].problem
        self.devices, options = first.data.devices, first.options
        self.layout = programs.Layout(
            first.trainer_as_run, len(batch), options.restarts, self.devices, options.missing, first.truncates
        )
        each = [(fit.keys, fit.starts, fit.settings) for fit in batch]
        self.fits = programs.begin(*jax.tree.map(lambda *leaves: np.array(leaves), *each), layout=self.layout)
        counts = self.devices.gather(np.array([len(self.devices.local)]))[:, 0]
        # The most that any device must hold of its process's rows.
        self.most_rows = int(np.max(-(-np.array(first.data.summary.rows_by_process) // counts)))

    def _runs(self, log_likelihoods: Any) -> list[Run]:
        statuses, log_likelihoods = to_host((self.fits.status, log_likelihoods))
        states = self.fits.trainer_state

        def state(index: tuple[int, ...]) -> Any:
            return _member(jax.device_get(states), index)

        return [
            Run(_member(statuses, index), log_likelihoods[index], partial(state, index))
            for index in np.ndindex(self.layout.members, self.layout.restarts)
        ]


def _member(tree: Any, index: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


class Resident(Compiled):
    """Each problem's rows are copied to the devices once, unless they lie there already."""

    def __init__(self, batch: list[Initialised]) -> None:
        super().__init__(batch)
        problems = [fit.problem for fit in batch]
        resident = self.problem.data.source.resident(self.problem.dtype, self.devices)
        self.rows = resident or self._copied(problems)
        seconds = sum(problem.workload.pass_seconds() for problem in problems)
        # Processes must agree on the number of passes, so this may not depend on what each has installed.
        self.passes = 4 if self.devices.is_shared else CHUNK_SECONDS / seconds

    def _copied(self, problems: list[Problem]) -> tuple[jax.Array, jax.Array]:
        """The rows and the weights of all the problems, padded to one length on each device."""
        length = self.problem.length if self.devices.mesh is None else padded_length(self.most_rows)
        count = len(self.devices.local)
        shards = [[_shard(problem, index, count, length) for problem in problems] for index in range(count)]
        x, weights = (
            self.devices.place([_stacked([member[part] for member in shard]) for shard in shards])
            for part in (0, 1)
        )
        return x, weights

    def advance(self) -> list[Run]:
        passes, began = min(max(1, int(self.passes)), MOST_PASSES), time.perf_counter()
        x, weights = self.rows
        self.fits, log_likelihoods = programs.advance(
            self.fits, x, weights, np.int32(passes), layout=self.layout
        )
        runs = self._runs(log_likelihoods)
        if not self.devices.is_shared:
            self.passes = passes * min(4, CHUNK_SECONDS / (time.perf_counter() - began))
        return runs


def _shard(problem: Problem, index: int, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    x, weights = problem.data.source.whole()
    x = x.reshape(len(x), problem.data.dims)  # a process without rows may not know their width
    own = slice(index * len(x) // count, (index + 1) * len(x) // count)
    return pad(x[own], None if weights is None else weights[own], length, problem.dtype)


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


class Streamed(Compiled):
    """One problem's rows are read again for each pass, while the devices work on the block before."""

    @property
    def _block_rows(self) -> int:
        return stream_block_rows(self.most_rows, self.problem.data.dims) * len(self.devices.local)

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        problem, rows, made = self.problem, self._block_rows, 0
        for block in even_blocks(problem.data.source.parts(), rows, problem.dtype, buffers=2):
            made += 1
            yield block
        for _ in range(made, -(-self.most_rows * len(self.devices.local) // rows)):  # all join in every sum
            yield *pad(np.empty((0, problem.data.dims)), None, rows, problem.dtype), 0

    def _place(self, array: np.ndarray) -> jax.Array:
        return self.devices.place([shard[None] for shard in np.split(array, len(self.devices.local))])

    def advance(self) -> list[Run]:
        tally = programs.open_pass(self.fits, layout=self.layout)
        sample = self.problem.minibatch_sample(
            int(np.max(np.asarray(self.fits.status.steps))), self._block_rows
        )
        for x, weights, real in self._blocks():
            # The block before was computed while this one was read; its buffer is the next to be filled.
            jax.block_until_ready(tally)
            tally = programs.add_block(
                self.fits, tally, self._place(x), self._place(weights), layout=self.layout
            )
            if sample:
                sample.add(x[:real], weights[:real])
        rows = (self._place(sample.x), self._place(sample.weights)) if sample else ()
        self.fits, log_likelihoods = programs.close_pass(self.fits, tally, rows, layout=self.layout)
        return self._runs(log_likelihoods)
