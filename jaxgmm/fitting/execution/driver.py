"""The host's side of a fit: run the loop in bursts, report, try again where need be, and pick the result."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from threading import Event
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgmm.core import degeneracy
from jaxgmm.core.floors import Floors, floored_directions
from jaxgmm.core.model import GMM
from jaxgmm.core.spacing import steps_near
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting import finishing
from jaxgmm.fitting.convergence import Standing
from jaxgmm.fitting.execution.bursts import Runner
from jaxgmm.fitting.execution.compiled import Resident, Streamed
from jaxgmm.fitting.execution.eager import Eager
from jaxgmm.fitting.execution.routes import routed
from jaxgmm.fitting.precision import in_enough_precision
from jaxgmm.fitting.problem import Problem
from jaxgmm.fitting.results import FitInterrupted, FitResult
from jaxgmm.protocols import last_update, name_of, runs_eagerly
from jaxgmm.runtime.dispatch import to_device, to_host
from jaxgmm.runtime.random import as_key

Report = Callable[[FitResult], None]
Pause = Callable[[Callable[[], FitResult]], None]  # after each burst, with the way to the result so far

MOST_ATTEMPTS = 4
TIE = 1e-5


class Run(NamedTuple):
    """One restart so far. Its likelihoods begin with the start's."""

    standing: Standing
    likelihoods: np.ndarray
    state: Callable[[], Any]


def drive(
    problems: list[Problem], report: Report | None = None, abandoned: Event | None = None
) -> list[FitResult]:
    """Fit problems of one shape and dtype side by side. ``report`` hears of the first after each burst."""

    def pause(so_far: Callable[[], FitResult]) -> None:
        if abandoned is not None and abandoned.is_set():
            raise KeyboardInterrupt
        if report is not None:
            report(so_far())

    return _drive(problems, pause)


def _drive(problems: list[Problem], pause: Pause) -> list[FitResult]:
    with jax.set_mesh(None):  # a caller's ambient mesh would clash with the fit's own placement
        if len(problems) == 1:
            problems = [in_enough_precision(problems[0], problems[0].starts[0])]
        return [_finished(*pair, pause) for pair in zip(problems, _run(problems, pause), strict=True)]


def _finished(problem: Problem, runs: list[Run], pause: Pause) -> FitResult:
    best = _best(problem, runs)
    if (wider := in_enough_precision(problem, best.standing.best)) is not problem:
        return _drive([_again(wider, "float32")], pause)[0]
    while (
        len(problem.reruns) + 1 < MOST_ATTEMPTS
        and best.standing.converged
        and _may_avoid_collapse(problem, best.standing.best)
    ):
        problem = _again(problem, "collapse")
        best = _best(problem, [best, *_run([problem], pause)[0]])
    _check(problem, best.standing)
    estimate = _last_update(problem, best)
    result = _result(problem, best, estimate)
    if problem.options.compared:
        return replace(result, penalty=_penalty(problem, estimate.model, degeneracy.unsupported))
    return result


@np.errstate(all="ignore")
def _last_update(problem: Problem, run: Run) -> finishing.Estimate:
    trainer, standing = problem.trainer_as_run, run.standing
    regularises = trainer.undetermined(standing.best, problem.summary.rows) is not None
    rows = problem.dtype.type(problem.independent_rows() if regularises else problem.summary.rows)

    def on_its_route(stats: Stats) -> GMM | None:
        with problem.devices.computing(problem.dtype):
            key, state = problem.options.key, run.state()
            if not runs_eagerly(problem.options.trainer):
                key, state, stats = jax.device_put((key, state, stats))
            return to_host(last_update(trainer, as_key(key), state, stats))

    return finishing.finished(trainer, standing, problem.settings, rows, problem.statistics, on_its_route)


def _again(problem: Problem, reason: str) -> Problem:
    """It runs alone, whatever it first ran with. After a collapse, it has other starts."""
    return routed([replace(problem, reruns=(*problem.reruns, reason))], problem.devices.mesh is not None)[0]


def _may_avoid_collapse(problem: Problem, model: GMM) -> bool:
    """Whether another start might do without a component on too few rows, or on one point.

    Among many rows such a component is no accident: it holds outliers, or a repeated row.
    """
    rows = problem.summary.rows
    if (
        problem.options.given
        or problem.options.labels is not None
        or problem.options.trainer.regularised
        or not problem.is_small
        or model.num_components == 1
        or not degeneracy.has_room(model, rows)
    ):
        return False
    on_one_point = floored_directions(model, problem.settings.floors) == problem.dims
    return bool((degeneracy.low_occupancy(model, rows) | on_one_point).any())


@np.errstate(all="ignore")
def _penalty(problem: Problem, model: GMM, has_too_few_rows: Callable[[GMM, float], Any]) -> float:
    """What its degenerate components gain. Under a prior, few rows gain nothing."""
    too_few_rows = has_too_few_rows(model, problem.summary.rows) & (not problem.options.trainer.regularised)
    steps = steps_near(problem.spacing, np.asarray(model.means)).astype(model.dtype)
    resolvable = degeneracy.resolvable_variances(model, steps, too_few_rows)
    return float(degeneracy.degeneracy_penalty(model, resolvable, lambda: problem.statistics(model)))


def _best(problem: Problem, runs: list[Run]) -> Run:
    """By the objective, less what degenerate components gained."""
    usable = [run for run in runs if np.isfinite(run.standing.objective)] or runs[:1]
    if len(usable) == 1:
        return usable[0]

    def merit(standing: Standing) -> float:
        penalty = _penalty(problem, standing.best, degeneracy.avoidably_low_occupancy)
        return float(standing.objective) - penalty

    merits = np.array([merit(run.standing) for run in usable])
    # The first of those that tie, or rounding would choose among copies of one model in different orders.
    return usable[np.argmax(merits >= merits.max() - TIE)]


def _runner(problems: list[Problem]) -> Runner:
    if not problems[0].compiled_loop:
        return Eager(*problems)
    return Streamed(problems) if problems[0].source.streamed else Resident(problems)


def _run(problems: list[Problem], pause: Pause) -> list[list[Run]]:
    """Every restart of every problem."""
    restarts, devices, dtype = problems[0].options.restarts, problems[0].devices, problems[0].dtype
    trainer, settings = problems[0].options.trainer, problems[0].settings
    runs: list[Run] = []

    def so_far() -> FitResult:
        best = max(runs[:restarts], key=lambda run: run.standing.objective)
        return _result(problems[0], best, finishing.as_it_stands(trainer, best.standing, settings))

    with devices.computing(dtype):
        runner = _runner(problems)
    try:
        while not runs or any(run.standing.running for run in runs):
            with devices.computing(dtype):
                bursts = runner.advance()
            earlier = [run.likelihoods for run in runs] or [burst.likelihoods[:0] for burst in bursts]
            runs = [
                Run(
                    burst.standing,
                    np.concatenate([before, burst.likelihoods])[: burst.standing.steps + 1],
                    burst.state,
                )
                for before, burst in zip(earlier, bursts, strict=True)
            ]
            pause(so_far)
    except (KeyboardInterrupt, Exception) as error:
        if not runs:
            raise
        if isinstance(error, KeyboardInterrupt):
            raise FitInterrupted(so_far()) from None
        vars(error).setdefault("result", so_far())  # a stream's disk or network may fail after hours
        error.add_note("The best fit so far is in this exception's .result.")
        raise
    return [runs[begin : begin + restarts] for begin in range(0, len(runs), restarts)]


def _result(problem: Problem, run: Run, estimate: finishing.Estimate) -> FitResult:
    """In terms of the caller's table, with the columns that were left out put back."""
    standing, likelihoods = run.standing, np.where(run.likelihoods > -np.inf, run.likelihoods, np.nan)
    floors, offset, redundant = estimate.floors, 0.0, np.zeros(problem.dims, bool)
    for redundancy in problem.restorations:
        offset += redundancy.log_likelihood
        redundant = redundancy.widen(redundant, True)
        floors = Floors(
            redundancy.widen(floors.directions, redundancy.variances), redundancy.widen(floors.columns, 0)
        )
    return FitResult(
        to_device(problem.restored(estimate.model)),
        float(estimate.log_likelihood) + offset,
        likelihoods[1:] + offset,
        int(standing.steps),
        bool(standing.converged),
        floors=floors,
        redundant=redundant,
        regularised=estimate.regularised,
        start_log_likelihood=float(likelihoods[0]) + offset,
        reruns=problem.reruns,
        total_weight=float(problem.summary.weight),
    )


def _check(problem: Problem, standing: Standing) -> None:
    trainer, name = problem.options.trainer, problem.source.name
    if not np.isfinite(standing.log_likelihood):
        raise ValueError(
            f"{name} has no finite likelihood, or objective, under {name_of(trainer)}'s first model; "
            "use a start closer to the data, or a higher floor"
        )
    if standing.failed:
        message = (
            f"gave a non-finite model for {name} at step {standing.steps}; the result is the best before that"
        )
        warnings.warn(f"{name_of(trainer)} {message}", RuntimeWarning, stacklevel=2)
    # At the floor, the M-step of a constrained family need not gain, and the trainer is not to blame.
    if standing.stalled and not floored_directions(standing.best, problem.settings.floors).any():
        message = (
            f"did not improve on its start for {name}, which is no optimum; check its options or objective"
        )
        warnings.warn(f"{trainer!r} {message}", RuntimeWarning, stacklevel=2)
