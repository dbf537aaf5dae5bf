"""The host's side of a fit: run the compiled loop in bursts, report, and pick the result."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxgmm.fitting import compiled
from jaxgmm.fitting.audits import resolving_its_start, second_attempt
from jaxgmm.fitting.compiled import Batch
from jaxgmm.fitting.feeds import Resident, Streamed
from jaxgmm.fitting.jobs import FLOAT64, Job
from jaxgmm.fitting.loop import Fit, Record
from jaxgmm.fitting.results import FitInterrupted, FitResult

Feed = type[Resident] | type[Streamed]
Report = Callable[[FitResult], None]


def drive(jobs: list[Job], feed: Feed, report: Report | None = None) -> list[FitResult]:
    """Fit jobs of one shape and dtype side by side. ``report`` hears of the first after each burst."""
    x64 = jax.enable_x64.value
    with jax.set_mesh(None):  # a caller's ambient mesh would clash with the fit's own placement
        if len(jobs) == 1:
            jobs = [resolving_its_start(jobs[0])]
        with jax.enable_x64(x64 or jobs[0].dtype == FLOAT64):
            results = _drive(jobs, feed, report, on_host=jobs[0].dtype == FLOAT64 and not x64)
        retries = [second_attempt(job, result.model) for job, result in zip(jobs, results, strict=True)]
    return [
        result if retry is None else drive([retry], feed, report)[0]
        for retry, result in zip(retries, results, strict=True)
    ]


def _drive(jobs: list[Job], feed: Feed, report: Report | None, on_host: bool) -> list[FitResult]:
    plan = jobs[0].plan
    batch = Batch(plan.trainer, len(jobs), plan.restarts, jobs[0].cluster)
    fits, rows = _begin(jobs, batch), feed(jobs, batch)
    bursts: list[tuple[np.ndarray, np.ndarray]] = []  # each one's step counts and likelihoods
    record: Record | None = None
    try:
        while record is None or record.running.any():
            fits, likelihoods = rows.advance(fits)
            latest, likelihoods = jax.device_get((fits.record, likelihoods))
            bursts.append((latest.steps, likelihoods))
            record = latest
            if report is not None:
                report(_result(record, bursts, 0, on_host))
    except (KeyboardInterrupt, Exception) as error:
        if record is None:
            raise
        so_far = _result(record, bursts, 0, on_host)
        if isinstance(error, KeyboardInterrupt):
            raise FitInterrupted(so_far) from None
        vars(error).setdefault("result", so_far)  # a stream's disk or network may fail after hours
        error.add_note("The best fit so far is in this exception's .result.")
        raise
    for member, job in enumerate(jobs):
        _check_finite(job, jax.tree.map(lambda leaf, member=member: leaf[member], record))
    return [_result(record, bursts, member, on_host) for member in range(len(jobs))]


def _begin(jobs: list[Job], batch: Batch) -> Fit:
    def for_restarts(job: Job) -> tuple:
        keys = job.plan.key ^ np.arange(1, batch.restarts + 1, dtype=np.uint32)[:, None] * np.uint32(
            0x85EBCA6B
        )
        starts = jax.tree.map(lambda leaf: leaf.reshape(batch.restarts, -1, *leaf.shape[1:]), job.starts)
        return keys, starts, jax.tree.map(lambda leaf: np.stack([leaf] * batch.restarts), job.settings)

    return compiled.begin(batch, *jax.tree.map(lambda *leaves: np.stack(leaves), *map(for_restarts, jobs)))


def _result(
    record: Record, bursts: list[tuple[np.ndarray, np.ndarray]], member: int, on_host: bool
) -> FitResult:
    """The member's best restart."""
    at = member, int(np.argmax(record.log_likelihood[member]))
    passes = np.diff([-1, *(steps[at] for steps, _ in bursts)])
    history = np.concatenate([burst[1][at][:count] for burst, count in zip(bursts, passes, strict=True)])
    steps = int(record.steps[at])
    result = FitResult(
        record.best[at],
        float(record.log_likelihood[at]),
        history[1 : steps + 1],
        steps,
        bool(record.converged[at]),
    )
    return result if on_host else replace(result, model=jax.device_put(result.model))


def _check_finite(job: Job, record: Record) -> None:
    best, trainer = np.argmax(record.log_likelihood), type(job.plan.trainer).__name__
    if not np.isfinite(record.log_likelihood[best]):
        raise ValueError(
            f"{job.source.name} has no finite likelihood under {trainer}'s first model; "
            "use a start closer to the data, or a higher floor"
        )
    if record.failed[best]:
        warnings.warn(
            f"{trainer} gave a non-finite model for {job.source.name} at step {record.steps[best]}; "
            "the result is the best model before that",
            RuntimeWarning,
            stacklevel=2,
        )
