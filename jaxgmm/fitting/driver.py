"""The way through a fit, on the host: initialise, loop, try again where need be, and finish."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxgmm.core import degeneracy
from jaxgmm.core.floors import Floors, floored_directions
from jaxgmm.core.model import GMM
from jaxgmm.core.spacing import resolutions_near
from jaxgmm.core.statistics import Stats
from jaxgmm.data.samples import SAMPLE_ROWS
from jaxgmm.fitting import finishing
from jaxgmm.fitting.convergence import Termination
from jaxgmm.fitting.execution.compiled import Resident, Streamed
from jaxgmm.fitting.execution.eager import Eager
from jaxgmm.fitting.execution.runner import Run, Runner
from jaxgmm.fitting.execution.stacked import Stacked
from jaxgmm.fitting.few_rows import Solved, solved_if_singular
from jaxgmm.fitting.initialisation import initialise
from jaxgmm.fitting.precision import FLOAT64, needs_float64
from jaxgmm.fitting.preparation import routed
from jaxgmm.fitting.problem import Initialised, Problem
from jaxgmm.fitting.results import FitInterrupted, FitResult
from jaxgmm.protocols import last_update, name_of, runs_eagerly
from jaxgmm.runtime.dispatch import to_device, to_host
from jaxgmm.runtime.random import as_key

# Called after each chunk of iterations, with a function that gives the first problem's result so far.
Callback = Callable[[Callable[[], FitResult]], None]

MOST_ATTEMPTS = 4  # with one, `select` and small fits keep components that sit on a few rows
TIE = 1e-5  # in mean log-likelihood


def drive(problems: list[Problem], callback: Callback | None = None) -> list[FitResult]:
    """Fit problems side by side: compiled ones of one shape and dtype, or eager ones that share a stack."""
    with jax.set_mesh(None):  # a caller's ambient mesh would clash with the fit's own placement
        # The members of a batch must share their dtype, so only a lone problem may change it now.
        if len(problems) == 1:
            batch = [initialise_precisely(solved_if_singular(problems[0]))]
        else:
            batch = [initialise(problem) for problem in problems]
        runs = _loop(batch, callback)
        return [_concluded(fit, own, callback) for fit, own in zip(batch, runs, strict=True)]


def initialise_precisely(problem: Problem) -> Initialised:
    """In float64, if the initial model already shows that float32 will not do."""
    fit = initialise(problem)
    if needs_float64(problem, fit.starts[0, 0], fit.settings.floors):
        return initialise(replace(problem, dtype=FLOAT64))
    return fit


def _loop(batch: list[Initialised], callback: Callback | None) -> list[list[Run]]:
    """Every restart of every problem, to its end."""
    first = batch[0]
    restarts, devices, dtype = len(first.keys), first.problem.data.devices, first.problem.dtype
    runs: list[Run] = []

    def so_far() -> FitResult:
        best = max(runs[:restarts], key=lambda run: run.status.kept.objective)
        estimate = finishing.without_last_update(first.problem.options.trainer, best.status, first.settings)
        return _result(first.problem, best, estimate)

    with devices.computing(dtype):
        runner = _runner(batch)
    histories = [np.empty(0, dtype)] * (len(batch) * restarts)
    try:
        while not runs or any(run.status.running for run in runs):
            with devices.computing(dtype):
                latest = runner.advance()
            runs = [run.after(history) for run, history in zip(latest, histories, strict=True)]
            histories = [run.log_likelihoods for run in runs]
            if callback is not None:
                callback(so_far)
    except KeyboardInterrupt:
        if runs:
            raise FitInterrupted(so_far()) from None
        raise
    except Exception as error:
        if runs:  # a stream's disk or network may fail after hours
            vars(error).setdefault("result", so_far())
            error.add_note("The best fit so far is in this exception's .result.")
        raise
    return [runs[begin : begin + restarts] for begin in range(0, len(runs), restarts)]


def _runner(batch: list[Initialised]) -> Runner:
    problem = batch[0].problem
    if not problem.route.loop:
        return Eager(*batch) if len(batch) == 1 else Stacked(batch)
    return Streamed(batch) if problem.data.source.streamed else Resident(batch)


def _concluded(fit: Initialised, runs: list[Run], callback: Callback | None) -> FitResult:
    """The result of the best restart, after any reruns and the last update."""
    problem, floors = fit.problem, fit.settings.floors
    best = _best(problem, runs)
    if needs_float64(problem, best.status.kept.model, floors):
        return drive([_for_rerun(replace(problem, dtype=FLOAT64), "float32")], callback)[0]
    while len(problem.reruns) + 1 < MOST_ATTEMPTS and _may_avoid_collapse(problem, best, floors):
        problem = _for_rerun(problem, "collapse")
        (others,) = _loop([initialise(problem)], callback)
        best = _best(problem, [best, *others])
    _report_failure(problem, best, floors)

    estimate = _finished(fit, best)
    result = _result(problem, best, estimate)
    if problem.options.is_candidate:
        return replace(result, penalty=_penalty(problem, estimate.model, degeneracy.unsupported))
    return result


def _best(problem: Problem, runs: list[Run]) -> Run:
    """By the objective, less what degenerate components gained."""
    usable = [run for run in runs if np.isfinite(run.status.kept.objective)] or runs[:1]
    if len(usable) == 1:
        return usable[0]
    objectives = [float(run.status.kept.objective) for run in usable]
    penalties = [
        _penalty(problem, run.status.kept.model, degeneracy.avoidably_low_occupancy) for run in usable
    ]
    merits = np.subtract(objectives, penalties)
    # The first of those that tie, or rounding would choose among copies of one model in different orders.
    return usable[np.argmax(merits >= merits.max() - TIE)]


@np.errstate(all="ignore")
def _penalty(problem: Problem, model: GMM, has_too_few_rows: Callable[[GMM, float], Any]) -> float:
    """What its degenerate components gain. Under a prior, few rows gain nothing."""
    has_prior = problem.options.trainer.regularised
    too_few_rows = has_too_few_rows(model, problem.data.summary.rows) & (not has_prior)
    resolutions = resolutions_near(problem.subsample.spacing, np.asarray(model.means)).astype(model.dtype)
    resolvable = degeneracy.resolvable_variances(model, resolutions, too_few_rows)
    return float(degeneracy.degeneracy_penalty(model, resolvable, lambda: problem.statistics(model)))


def _for_rerun(problem: Problem, reason: str) -> Problem:
    """It runs alone, whatever it first ran with."""
    again = replace(problem, reruns=(*problem.reruns, reason))
    return routed([again])[0]


def _may_avoid_collapse(problem: Problem, run: Run, floors: Floors) -> bool:
    """Whether another initial model might do without a component on too few rows, or on one point.

    Among many rows such a component is no accident: it holds outliers, or a repeated row.
    """
    options, model, rows = problem.options, run.status.kept.model, problem.data.summary.rows
    was_given = bool(options.given) or options.labels is not None
    if was_given or options.trainer.regularised or not run.status.converged:
        return False
    is_small = problem.is_small or problem.data.summary.counted <= SAMPLE_ROWS
    if not is_small or options.k == 1 or not degeneracy.has_room(model, rows):
        return False
    on_one_point = floored_directions(model, floors) == model.num_dimensions
    return bool((degeneracy.low_occupancy(model, rows) | on_one_point).any())


def _report_failure(problem: Problem, run: Run, floors: Floors) -> None:
    trainer, name, status = problem.options.trainer, problem.data.source.name, run.status
    if not np.isfinite(status.kept.log_likelihood):
        raise ValueError(
            f"{name} has no finite likelihood, or objective, under {name_of(trainer)}'s first model; "
            "use a start closer to the data, or a higher floor"
        )
    if status.termination == Termination.NOT_FINITE:
        fault = (
            f"gave a non-finite model for {name} at step {status.steps}; the result is the best before that"
        )
        warnings.warn(f"{name_of(trainer)} {fault}", RuntimeWarning, stacklevel=2)
    # At the floor, the M-step of a constrained family need not gain, and the trainer is not to blame.
    if status.termination == Termination.STALLED and not floored_directions(status.kept.model, floors).any():
        fault = f"did not improve on a start that is no optimum, for {name}; check its options or objective"
        warnings.warn(f"{trainer!r} {fault}", RuntimeWarning, stacklevel=2)


@np.errstate(all="ignore")
def _finished(fit: Initialised, run: Run) -> finishing.Estimate:
    problem, trainer = fit.problem, fit.problem.trainer_as_run
    if isinstance(trainer, Solved):
        return finishing.without_last_update(trainer, run.status, fit.settings)
    rows = problem.data.summary.rows
    if trainer.undetermined(run.status.kept.model, rows) is not None:
        rows = problem.data.independent_rows(problem.sample_size)

    def update(stats: Stats) -> GMM | None:
        with problem.data.devices.computing(problem.dtype):
            key, state = problem.options.key, run.trainer_state()
            if not runs_eagerly(problem.options.trainer):
                key, state, stats = jax.device_put((key, state, stats))
            return to_host(last_update(trainer, as_key(key), state, stats))

    estimate = finishing.finished(
        trainer, run.status, fit.settings, problem.dtype.type(rows), problem.statistics, update
    )
    if problem.truncates:  # the loop's likelihood was a lower bound
        return estimate._replace(log_likelihood=problem.statistics(estimate.model).log_likelihood)
    return estimate


def _result(problem: Problem, run: Run, estimate: finishing.Estimate) -> FitResult:
    """In terms of the caller's table, with the columns that were left out put back."""
    floors, offset, redundant = estimate.floors, 0.0, np.zeros(problem.data.dims, bool)
    for redundancy in problem.restorations:
        offset += redundancy.log_likelihood
        redundant = redundancy.widen(redundant, True)
        directions = redundancy.widen(floors.directions, redundancy.variances)
        floors = Floors(directions, redundancy.widen(floors.columns, 0))
    history = np.where(run.log_likelihoods > -np.inf, run.log_likelihoods, np.nan)
    return FitResult(
        model=to_device(problem.restored(estimate.model)),
        log_likelihood=float(estimate.log_likelihood) + offset,
        history=history[1:] + offset,
        steps=int(run.status.steps),
        converged=bool(run.status.converged),
        termination=Termination(int(run.status.termination)),
        floors=floors,
        redundant=redundant,
        regularised=estimate.regularised,
        start_log_likelihood=float(history[0]) + offset,
        reruns=problem.reruns,
        total_weight=float(problem.data.summary.weight),
    )
