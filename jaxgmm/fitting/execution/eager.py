"""The loop on NumPy arrays, called from Python."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgmm.data.rows import Rows
from jaxgmm.data.sources import even_blocks, stream_block_rows
from jaxgmm.fitting.execution.bursts import BURST_SECONDS, MOST_PASSES, Burst
from jaxgmm.fitting.loop import Loop
from jaxgmm.fitting.problem import Problem
from jaxgmm.runtime.blocks import compensated_add


class Eager:
    """One problem's restarts, which share each pass over its rows."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.loop = problem, Loop(problem.trainer_as_run, missing=problem.options.missing)
        keys, starts = problem.restarts
        with np.errstate(all="ignore"):
            self.fits = [self.loop.begin(key, starts[at], problem.settings) for at, key in enumerate(keys)]
        self.held = None
        if not problem.source.streamed:
            (part,) = problem.source.parts()
            x, weights = Rows(*part).for_numpy(problem.dtype)
            self.held = np.ascontiguousarray(x), weights

    @property
    def _block_rows(self) -> int:
        return stream_block_rows(self.problem.summary.length, self.problem.dims)

    def _blocks(self) -> Iterable[tuple[Any, Any]]:
        if self.held is not None:
            return [self.held]
        problem, rows = self.problem, self._block_rows
        return (
            (x[:real], weights[:real])
            for x, weights, real in even_blocks(problem.source.parts(), rows, problem.dtype)
        )

    def advance(self) -> list[Burst]:
        """A stream gets one pass, so that no finished step is lost if it fails."""
        likelihoods: list[list[Any]] = [[] for _ in self.fits]
        deadline = time.perf_counter() + BURST_SECONDS
        for _ in range(1 if self.held is None else MOST_PASSES):
            running = [at for at, fit in enumerate(self.fits) if fit.standing.running]
            for at, likelihood in zip(running, self._pass(running), strict=True):
                likelihoods[at].append(likelihood)
            if not running or time.perf_counter() > deadline:
                break
        return [
            Burst(fit.standing, np.array(own, self.problem.dtype), partial(getattr, fit, "state"))
            for fit, own in zip(self.fits, likelihoods, strict=True)
        ]

    @np.errstate(all="ignore")
    def _pass(self, running: list[int]) -> list[Any]:
        loop, fits = self.loop, [self.fits[at] for at in running]
        if not fits:
            return []
        models = [loop.models(fit.state, fit.settings) for fit in fits]
        sample = self.problem.minibatch_sample(int(fits[0].standing.steps), self._block_rows)
        totals: list[Any] = [None] * len(fits)  # of each, the sums and their rounding
        for part, rows in enumerate(self._blocks()):
            for i, fit in enumerate(fits):
                sums = loop.visit(fit, models[i], *rows)
                if part == 1:
                    totals[i] = totals[i][0], jax.tree.map(np.zeros_like, sums)
                totals[i] = compensated_add(totals[i], sums) if part else (sums, None)
            if sample:
                sample.add(*rows)
        minibatch_rows = (sample.x, sample.weights) if sample else rows
        likelihoods = []
        for i, at in enumerate(running):
            state = loop.epoch(fits[i], *minibatch_rows)
            self.fits[at], likelihood = loop.conclude(fits[i], models[i], state, totals[i][0])
            likelihoods.append(likelihood)
        return likelihoods
