"""The host's side of a fit: run the compiled loop in bursts, report, and pick the result."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxgmm.fitting import compiled
from jaxgmm.fitting.audits import in_enough_precision, may_avoid_collapse, unearned
from jaxgmm.fitting.compiled import Batch
from jaxgmm.fitting.feeds import Resident, Streamed
from jaxgmm.fitting.jobs import FLOAT64, Job
from jaxgmm.fitting.loop import Fit
from jaxgmm.fitting.results import FitInterrupted, FitResult
from jaxgmm.fitting.stopping import Record

Feed = type[Resident] | type[Streamed]
Report = Callable[[FitResult], None]


MOST_ATTEMPTS = 5
TIE = 1e-5


class Run(NamedTuple):
    """One restart of one member, on the host."""

    record: Record
    history: np.ndarray


def drive(jobs: list[Job], feed: Feed, report: Report | None = None) -> list[FitResult]:
    """Fit jobs of one shape and dtype side by side. ``report`` hears of the first after each burst."""
    with jax.set_mesh(None):  # a caller's ambient mesh would clash with the fit's own placement
        if len(jobs) == 1:
            jobs = [in_enough_precision(jobs[0], jobs[0].starts[0])]
        return [_audited(*pair, feed, report) for pair in zip(jobs, _run(jobs, feed, report), strict=True)]


def _audited(job: Job, runs: list[Run], feed: Feed, report: Report | None) -> FitResult:
    best = _best(job, runs)
    if (wider := in_enough_precision(job, best.record.best)) is not job:
        return drive([wider], feed, report)[0]
    for attempt in range(1, MOST_ATTEMPTS):
        if not (best.record.converged and may_avoid_collapse(job, best.record.best)):
            break
        best = _best(job, [best, *_run([job.again(attempt)], feed, report)[0]])
    _check(job, best.record)
    return _result(job, best)


def _best(job: Job, runs: list[Run]) -> Run:
    usable = [run for run in runs if np.isfinite(run.record.objective)] or runs[:1]
    if len(usable) == 1:
        return usable[0]
    merits = np.array([float(run.record.objective) - unearned(job, run.record.best) for run in usable])
    # The first of those that tie, or rounding would choose among copies of one model in different orders.
    return usable[np.argmax(merits >= merits.max() - TIE)]


def _run(jobs: list[Job], feed: Feed, report: Report | None) -> list[list[Run]]:
    """Every restart of every job."""
    plan = jobs[0].plan
    batch = Batch(plan.trainer, len(jobs), plan.restarts, jobs[0].cluster)
    bursts: list[tuple[np.ndarray, np.ndarray]] = []  # each one's step counts and likelihoods
    record: Record | None = None

    def so_far(record: Record) -> FitResult:
        return _result(jobs[0], _run_at(record, bursts, (0, int(np.argmax(record.objective[0])))))

    x64 = jax.enable_x64.value or jobs[0].dtype == FLOAT64
    with jax.enable_x64(x64):
        fits, rows = _begin(jobs, batch), feed(jobs, batch)
    try:
        while record is None or record.running.any():
            with jax.enable_x64(x64):
                fits, likelihoods = rows.advance(fits)
            latest, likelihoods = jax.device_get((fits.record, likelihoods))
            bursts.append((latest.steps, likelihoods))
            record = latest
            if report is not None:
                report(so_far(record))
    except (KeyboardInterrupt, Exception) as error:
        if record is None:
            raise
        if isinstance(error, KeyboardInterrupt):
            raise FitInterrupted(so_far(record)) from None
        vars(error).setdefault("result", so_far(record))  # a stream's disk or network may fail after hours
        error.add_note("The best fit so far is in this exception's .result.")
        raise
    return [[_run_at(record, bursts, (job, at)) for at in range(batch.restarts)] for job in range(len(jobs))]


def _begin(jobs: list[Job], batch: Batch) -> Fit:
    def for_restarts(job: Job) -> tuple:
        keys = job.plan.key ^ np.arange(1, batch.restarts + 1, dtype=np.uint32)[:, None] * np.uint32(
            0x85EBCA6B
        )
        starts = jax.tree.map(lambda leaf: leaf.reshape(batch.restarts, -1, *leaf.shape[1:]), job.starts)
        return keys, starts, jax.tree.map(lambda leaf: np.stack([leaf] * batch.restarts), job.settings)

    return compiled.begin(batch, *jax.tree.map(lambda *leaves: np.stack(leaves), *map(for_restarts, jobs)))


def _run_at(record: Record, bursts: list[tuple[np.ndarray, np.ndarray]], at: tuple[int, int]) -> Run:
    record = jax.tree.map(lambda leaf: leaf[at], record)
    passes = np.diff([-1, *(steps[at] for steps, _ in bursts)])
    history = np.concatenate([burst[1][at][:count] for burst, count in zip(bursts, passes, strict=True)])
    return Run(record, np.where(history > -np.inf, history, np.nan)[1 : record.steps + 1])


def _result(job: Job, run: Run) -> FitResult:
    record, model = run.record, run.record.best.replace(columns=job.columns)
    return FitResult(
        model if job.dtype == FLOAT64 and not jax.enable_x64.value else jax.device_put(model),
        float(record.log_likelihood),
        run.history,
        int(record.steps),
        bool(record.converged),
        floor=job.settings.floor,
        start_log_likelihood=float(record.start_log_likelihood),
    )


def _check(job: Job, record: Record) -> None:
    trainer, name = job.plan.trainer, job.source.name
    if not np.isfinite(record.log_likelihood):
        raise ValueError(
            f"{name} has no finite likelihood, or objective, under {type(trainer).__name__}'s first model; "
            "use a start closer to the data, or a higher floor"
        )
    if record.failed:
        message = (
            f"gave a non-finite model for {name} at step {record.steps}; the result is the best before that"
        )
        warnings.warn(f"{type(trainer).__name__} {message}", RuntimeWarning, stacklevel=2)
    if record.stalled:
        message = f"did not improve on its start for {name}, which is no optimum; check its options"
        warnings.warn(f"{trainer!r} {message}", RuntimeWarning, stacklevel=2)
