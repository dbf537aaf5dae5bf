"""The loop on NumPy arrays, called from Python."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxgmm.data.rows import Rows
from jaxgmm.data.sources import even_blocks, stream_block_rows
from jaxgmm.fitting.execution.runner import CHUNK_SECONDS, MOST_PASSES, Run
from jaxgmm.fitting.loop import Loop, Totals
from jaxgmm.fitting.problem import Initialised, Problem
from jaxgmm.runtime.blocks import sum_all


def rows_in_memory(problem: Problem) -> tuple[Any, Any]:
    """The rows and their weights, as the kernel takes them without a copy."""
    x, weights = Rows(*problem.data.source.whole()).for_numpy(problem.dtype)
    return np.ascontiguousarray(x), weights


class Eager:
    """One problem's restarts, which share each pass over its rows."""

    def __init__(self, fit: Initialised) -> None:
        self.problem = problem = fit.problem
        self.loop = Loop(problem.trainer_as_run, missing=problem.options.missing, truncated=problem.truncates)
        with np.errstate(all="ignore"):
            self.fits = [self.loop.init(key, fit.starts[at], fit.settings) for at, key in enumerate(fit.keys)]
        self.held = None if problem.data.source.streamed else rows_in_memory(problem)

    @property
    def _block_rows(self) -> int:
        return stream_block_rows(self.problem.data.summary.length, self.problem.data.dims)

    def _blocks(self) -> Iterable[tuple[Any, Any]]:
        if self.held is not None:
            return [self.held]
        problem, rows = self.problem, self._block_rows
        return (
            (x[:real], weights[:real])
            for x, weights, real in even_blocks(problem.data.source.parts(), rows, problem.dtype)
        )

    def advance(self) -> list[Run]:
        """A stream gets one pass, so that no finished step is lost if it fails."""
        log_likelihoods: list[list[Any]] = [[] for _ in self.fits]
        deadline = time.perf_counter() + CHUNK_SECONDS
        for _ in range(1 if self.held is None else MOST_PASSES):
            running = [at for at, fit in enumerate(self.fits) if fit.status.running]
            for at, likelihood in zip(running, self._pass(running), strict=True):
                log_likelihoods[at].append(likelihood)
            if not running or time.perf_counter() > deadline:
                break
        return [
            Run(fit.status, np.array(own, self.problem.dtype), partial(getattr, fit, "trainer_state"))
            for fit, own in zip(self.fits, log_likelihoods, strict=True)
        ]

    @np.errstate(all="ignore")
    def _pass(self, running: list[int]) -> list[Any]:
        """One step of each of these restarts. Returns their log-likelihoods."""
        loop, fits = self.loop, [self.fits[at] for at in running]
        if not fits:
            return []
        models = [loop.models(fit.trainer_state, fit.settings) for fit in fits]
        sample = self.problem.minibatch_sample(int(fits[0].status.steps), self._block_rows)

        def totals_of_blocks() -> Iterator[list[Totals]]:
            for x, weights in self._blocks():
                yield [loop.accumulate(fit, own, x, weights) for fit, own in zip(fits, models, strict=True)]
                if sample:
                    sample.add(x, weights)

        totals = sum_all(totals_of_blocks())
        minibatch_rows: Any = (sample.x, sample.weights) if sample else self.held or (None, None)
        log_likelihoods = []
        for at, fit, own_models, own_totals in zip(running, fits, models, totals, strict=True):
            trainer_state = loop.epoch(fit, *minibatch_rows)
            self.fits[at], log_likelihood = loop.update(fit, own_models, trainer_state, own_totals)
            log_likelihoods.append(log_likelihood)
        return log_likelihoods
