"""EM for all the sizes of one family at once, as one stack of NumPy models that is padded to the largest.

On a small table a step is nearly all Python, so one for the stack costs little more than one for a single
model. Each member keeps its own momentum, and stops by the usual rule. ``select`` screens its candidates so.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgmm import registry
from jaxgmm.core.e_step import accumulate
from jaxgmm.core.floors import admissible
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, components_of
from jaxgmm.core.population import stack
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting import convergence
from jaxgmm.fitting.convergence import ConvergenceState
from jaxgmm.fitting.execution.eager import rows_in_memory
from jaxgmm.fitting.execution.runner import Run
from jaxgmm.fitting.loop import with_settings
from jaxgmm.fitting.problem import Initialised, Problem
from jaxgmm.fitting.wrappers import Accelerated, Momentum
from jaxgmm.protocols import Trainer


def stack_of(problem: Problem) -> Any:
    """What the problems that can share a stack have in common; None for one that must be fitted alone."""
    options = problem.options
    may_share = options.is_screened and options.restarts == 1 and not options.missing
    if not may_share or options.trainer not in _plain_em() or not problem.workload.is_mostly_python:
        return None
    return problem.data, problem.dtype, options.covariance, problem.rank


@cache
def _plain_em() -> tuple[Trainer, ...]:
    return registry.trainer("auto"), registry.trainer("em")


@dataclass(frozen=True)
class _StackedEM(Trainer):
    """Unlike EM, it reseeds no empty component, since the padding must stay empty."""

    def objective(self, state: GMM, stats: Stats) -> Array:
        return stats.log_likelihood

    def step(self, key: Array, state: GMM, stats: Stats, measured: None) -> GMM:
        return m_step(stats)


class Stacked:
    """Problems that have the same ``stack_of``."""

    def __init__(self, batch: list[Initialised]) -> None:
        self.batch, largest = batch, max(batch, key=lambda fit: fit.problem.options.k)
        self.problem, self.settings = largest.problem, largest.settings

    @np.errstate(all="ignore")
    def advance(self) -> list[Run]:
        """To the end of every fit. Members leave the stack as they stop."""
        settings, trainer = self.settings, Accelerated(_StackedEM(), independent=True)
        key: Any = self.problem.options.key
        x, weights = rows_in_memory(self.problem)
        starts = stack([fit.starts[0, 0] for fit in self.batch])
        state, status = trainer.init(key, starts), ConvergenceState.before(starts)
        members = np.arange(len(self.batch))
        histories: list[list[Any]] = [[] for _ in members]
        runs: dict[int, Run] = {}

        while len(members):
            models = admissible(trainer.models(state), settings.floors)
            stats = with_settings(models, accumulate(models, x, weights, models.family.moments), settings)
            info = convergence.step_info(stats, stats.log_likelihood, trainer.rejects(state, stats))
            state = trainer.step(key, state, stats, None)
            for member, log_likelihood in zip(members, convergence.recorded(status, info), strict=True):
                histories[member].append(log_likelihood)
            progress = convergence.progress_in_objective(status, info, is_population=False)
            status = convergence.updated(status, info, progress, settings, unfinished=False)

            for place in np.flatnonzero(~status.running):
                runs[members[place]] = self._run(
                    members[place], _at(place, state), _at(place, status), histories
                )
            if not status.running.all():
                members, state, status = _at(status.running, (members, state, status))
        return [runs[member] for member in sorted(runs)]

    def _run(self, member: int, state: Momentum, status: ConvergenceState, histories: list[Any]) -> Run:
        unpadded = partial(components_of, chosen=slice(self.batch[member].problem.options.k))
        kept = status.kept._replace(model=unpadded(status.kept.model))
        last = state._replace(trial=unpadded(state.trial)[None], plain=unpadded(state.plain)[None])
        return Run(status._replace(kept=kept, highest=kept), np.array(histories[member]), lambda: last)


def _at(index: Any, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)
