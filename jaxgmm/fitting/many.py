"""Fitting many mixtures at once."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jax
from jax.sharding import Mesh

from jaxgmm.fitting.driver import drive
from jaxgmm.fitting.feeds import Resident
from jaxgmm.fitting.hosts import Cluster
from jaxgmm.fitting.inputs import as_members
from jaxgmm.fitting.jobs import Job
from jaxgmm.fitting.plans import make_plan
from jaxgmm.fitting.reporting import Progress, reporter
from jaxgmm.fitting.results import FitInterrupted, FitResult
from jaxgmm.fitting.sources import ArraySource

# Padding that costs less than compiling for one more length.
SPARE_ROWS = 2**19
# An accelerator runs members side by side, up to this many numbers of data and models.
BATCH_NUMBERS = 2**26
WIDEST_BATCH = 64


def fit_many(
    arrays: Iterable[Any],
    k: int,
    *,
    weights: Sequence[Any] | None = None,
    progress: Progress = False,
    mesh: Mesh | None = None,
    **options: Any,
) -> list[FitResult]:
    """A result for each array, as ``fit`` with the same options would give, with few compilations.

    The arrays may have any lengths; all are checked before any is fitted. ``weights`` has one for each.
    A ``progress`` function receives each result as it finishes. ``mesh`` shares the fits among its devices.
    """
    plan = make_plan(k, **options)
    sources: list[ArraySource] = []
    columns = None
    for member in as_members(arrays, weights):
        sources.append(source := ArraySource.of(*member, expected=columns))
        columns, widths = columns or source.columns, [s.table.rows.shape[1] for s in (source, sources[0])]
        if len(source.table.rows) and widths[0] != widths[1]:
            raise ValueError(f"{source.name} has {widths[0]} columns, but member 0 has {widths[1]}")
    return run_jobs([Job.of(plan, source, Cluster()) for source in sources], Cluster.of(mesh), progress)


def run_jobs(jobs: list[Job], cluster: Cluster, progress: Progress) -> list[FitResult]:
    """Batches go to threads, which keep every core and device busy, and spend nothing on finished fits."""
    jobs, devices, x64 = _with_shared_lengths(jobs), cluster.local_devices, jax.enable_x64.value
    abandoned = threading.Event()

    def stop_if_abandoned(_: FitResult) -> None:
        if abandoned.is_set():
            raise KeyboardInterrupt

    def run_batch(members: list[int], device: Any) -> list[FitResult]:
        with jax.enable_x64(x64), jax.default_device(device):  # both settings are per thread
            return drive([replace(jobs[member]) for member in members], Resident, stop_if_abandoned)

    results: dict[int, FitResult] = {}
    with reporter(progress, len(jobs)) as report, ThreadPoolExecutor(max(_threads(), len(devices))) as pool:
        try:
            pending: dict[Future[list[FitResult]], list[int]] = {
                pool.submit(run_batch, members, devices[turn % len(devices)]): members
                for turn, members in enumerate(_batches(jobs))
            }
            for future in as_completed(pending):
                for member, result in dict(zip(pending[future], future.result(), strict=True)).items():
                    results[member] = result
                    if report is not None:
                        report(result)
        except KeyboardInterrupt:
            raise FitInterrupted([results.get(member) for member in range(len(jobs))]) from None
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)
    return [results[member] for member in range(len(jobs))]


def _threads() -> int:
    """Two a core, so that it has work while one waits for the interpreter; many only queue for that."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(8, 2 * cores)


def _with_shared_lengths(jobs: list[Job]) -> list[Job]:
    """Where only a few jobs have some padded length, pad them on to the next one in use."""
    counts = Counter(job.length for job in jobs)
    promoted: dict[int, int] = {}
    for longer, shorter in pairwise(sorted(counts, reverse=True)):
        target = promoted.get(longer, longer)
        if counts[shorter] * (target - shorter) <= SPARE_ROWS:
            promoted[shorter] = target
    return [replace(job, length=promoted.get(job.length, job.length)) for job in jobs]


def batch_width(job: Job) -> int:
    if jax.default_backend() == "cpu":
        return 1
    columns, plan = len(job.overview.means), job.plan
    numbers = columns * (job.length + plan.num_starts * plan.k * columns)
    return max(1, min(WIDEST_BATCH, BATCH_NUMBERS // numbers))


def _batches(jobs: list[Job]) -> list[list[int]]:
    """Jobs of one shape in batches of one width, largest first. A short last batch repeats a member."""
    groups = defaultdict(list)
    for member, job in enumerate(jobs):
        groups[job.length, job.plan.k, job.dtype.itemsize].append(member)
    batches = []
    for _, members in sorted(groups.items(), reverse=True):
        count = -(-len(members) // batch_width(jobs[members[0]]))
        width = -(-len(members) // count)
        members += members[-1:] * (count * width - len(members))
        batches += [members[begin : begin + width] for begin in range(0, len(members), width)]
    return batches
