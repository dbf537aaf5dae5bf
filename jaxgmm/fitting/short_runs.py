"""Short runs of plain EM, on all the sizes of a family at once, for the candidates of a selection.

On a small table a step is nearly all Python, so one for a stack of models costs little more than one for a
single model. Each candidate then goes through the ordinary loop, from where its short run ended.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgmm.core.e_step import accumulate
from jaxgmm.core.floors import admissible
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, components_of
from jaxgmm.core.population import stack
from jaxgmm.data.rows import Rows
from jaxgmm.fitting.convergence import Settings
from jaxgmm.fitting.initialisation import initialise
from jaxgmm.fitting.loop import with_settings
from jaxgmm.fitting.problem import Problem


def after_short_runs(problems: list[Problem]) -> list[Problem]:
    """The same problems. Those that it pays for have a ``warm_start``, and need little patience."""
    groups = defaultdict(list)
    for position, problem in enumerate(problems):
        if _suits_a_stack(problem):
            groups[problem.options.covariance, problem.data, problem.dtype].append(position)

    problems = list(problems)
    for positions in groups.values():
        group = [problems[position] for position in positions]
        for position, problem, model in zip(positions, group, _short_runs(group), strict=True):
            problems[position] = replace(
                problem, options=replace(problem.options, patience=1), warm_start=model
            )
    return problems


def _suits_a_stack(problem: Problem) -> bool:
    options, trainer = problem.options, problem.options.trainer
    is_like_em = trainer.accelerate and not trainer.regularised and options.num_starts == 1
    is_left_to_us = options.max_steps == trainer.max_steps and not options.compiled
    return is_like_em and is_left_to_us and not options.missing and problem.workload.is_mostly_python


def _short_runs(problems: list[Problem]) -> list[GMM]:
    fits = [initialise(problem) for problem in problems]
    largest = max(fits, key=lambda fit: fit.problem.options.k)
    problem = largest.problem
    x, weights = Rows(*problem.data.source.whole()).for_numpy(problem.dtype)
    with problem.data.devices.computing(problem.dtype):
        padded = stack([fit.starts[0, 0] for fit in fits])
        models = _plain_em(padded, np.ascontiguousarray(x), weights, largest.settings)
    return [
        components_of(model, slice(fit.problem.options.k)) for model, fit in zip(models, fits, strict=True)
    ]


@np.errstate(all="ignore")
def _plain_em(models: GMM, x: Any, weights: Any, settings: Settings) -> list[GMM]:
    """Each member of the stack, as it was before the first step that gained less than the tolerance."""
    models = admissible(models, settings.floors)
    previous, running = models, np.arange(len(models.weights))
    likelihoods: Any = -np.inf
    ended: dict[int, GMM] = {}
    while len(running):
        stats = with_settings(models, accumulate(models, x, weights, models.family.moments), settings)
        has_gained = stats.log_likelihood > likelihoods + settings.tolerance
        if not has_gained.all():
            ended |= {running[member]: previous[member] for member in np.flatnonzero(~has_gained)}
            stats, running = jax.tree.map(lambda leaf, kept=has_gained: leaf[kept], (stats, running))
        previous, likelihoods, models = stats.model, stats.log_likelihood, m_step(stats)
    return [ended[member] for member in sorted(ended)]
