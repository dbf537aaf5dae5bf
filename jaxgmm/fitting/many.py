"""Fitting many mixtures at once."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jax
from jax.sharding import Mesh

from jaxgmm.core import kernel
from jaxgmm.core.compilation import on_cpu
from jaxgmm.fitting.data.sources import ArraySource
from jaxgmm.fitting.execution.devices import Devices
from jaxgmm.fitting.execution.driver import drive
from jaxgmm.fitting.execution.routes import fit_pass_seconds, routed, warn_once_if_slow
from jaxgmm.fitting.options import checked_options
from jaxgmm.fitting.problem import Problem
from jaxgmm.fitting.progress import Progress, reporter
from jaxgmm.fitting.results import FitInterrupted, FitResult
from jaxgmm.fitting.validation import as_members

# Padding that costs less than compiling for one more length.
SPARE_ROWS = 2**19
# An accelerator runs members side by side, up to this many numbers of data and models.
BATCH_NUMBERS = 2**26
WIDEST_BATCH = 64
TINY_PASS_SECONDS = 1e-5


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
    checked = checked_options(k, **options)
    sources: list[ArraySource] = []
    columns = None
    for member in as_members(arrays, weights):
        sources.append(source := ArraySource.of(*member, expected=columns))
        columns, widths = columns or source.columns, [s.table.rows.shape[1] for s in (source, sources[0])]
        if len(source.table.rows) and widths[0] != widths[1]:
            raise ValueError(f"{source.name} has {widths[0]} columns, but member 0 has {widths[1]}")
    return fit_all([Problem.of(checked, source, Devices()) for source in sources], Devices.of(mesh), progress)


def fit_all(problems: list[Problem], devices: Devices, progress: Progress) -> list[FitResult]:
    """Compiled batches go to threads, which keep every core and device busy."""
    problems = _with_shared_lengths(problems)
    for members in _grouped(problems, lambda problem: problem.options.k):
        for member, problem in zip(
            members, routed([problems[m] for m in members], devices.mesh is not None), strict=True
        ):
            problems[member] = problem
    warn_once_if_slow(problems, devices)
    results: dict[int, FitResult] = {}
    with reporter(progress, len(problems)) as report, closing(_as_fitted(problems, devices)) as fitted:
        try:
            for member, result in fitted:
                results[member] = result
                if report is not None:
                    report(result)
        except KeyboardInterrupt:
            raise FitInterrupted([results.get(member) for member in range(len(problems))]) from None
    return [results[member] for member in range(len(problems))]


def _as_fitted(problems: list[Problem], devices: Devices) -> Generator[tuple[int, FitResult], None, None]:
    abandoned, x64, places = threading.Event(), jax.enable_x64.value, devices.local

    def run_batch(members: list[int], device: Any) -> list[FitResult]:
        with jax.enable_x64(x64), jax.default_device(device):  # both settings are per thread
            return drive([replace(problems[member]) for member in members], abandoned=abandoned)

    # Two a core, so that it has work while one waits for the interpreter; many only queue for that.
    pool = ThreadPoolExecutor(max(min(8, 2 * kernel.cores()), len(places)))
    try:
        pending = {
            pool.submit(run_batch, members, places[turn % len(places)]): members
            for turn, members in enumerate(_batches(problems, len(places)))
        }
        for member, problem in enumerate(problems):
            if not problem.compiled_loop:
                yield member, drive([replace(problem)])[0]
        for future in as_completed(pending):
            yield from dict(zip(pending[future], future.result(), strict=True)).items()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def _grouped(problems: list[Problem], key: Callable[[Problem], Any]) -> list[list[int]]:
    """The positions of the problems with each key, highest key first."""
    groups = defaultdict(list)
    for member, problem in enumerate(problems):
        groups[key(problem)].append(member)
    return [members for _, members in sorted(groups.items(), reverse=True)]


def _with_shared_lengths(problems: list[Problem]) -> list[Problem]:
    """Where only a few problems have some padded length, pad them on to the next one in use."""
    counts = Counter(problem.length for problem in problems)
    promoted: dict[int, int] = {}
    for longer, shorter in pairwise(sorted(counts, reverse=True)):
        target = promoted.get(longer, longer)
        if counts[shorter] * (target - shorter) <= SPARE_ROWS:
            promoted[shorter] = target
    return [replace(problem, length=promoted.get(problem.length, problem.length)) for problem in problems]


def batch_width(problem: Problem) -> int:
    if on_cpu():  # side by side, all wait for the slowest; that pays only where a call costs more than a fit
        return WIDEST_BATCH // 2 if fit_pass_seconds(problem) < TINY_PASS_SECONDS else 1
    numbers = problem.dims * (problem.length + problem.options.num_starts * problem.options.k * problem.dims)
    return max(1, min(WIDEST_BATCH, BATCH_NUMBERS // numbers))


def _batches(problems: list[Problem], devices: int) -> list[list[int]]:
    """Compiled problems in batches of one shape and width, largest first. A short one repeats a member."""
    batches = []
    for members in _grouped(
        problems, lambda problem: (problem.length, problem.options.k, problem.dtype.itemsize)
    ):
        if not problems[members[0]].compiled_loop:
            continue
        count = -(-len(members) // min(batch_width(problems[member]) for member in members))
        width = min(-(-len(members) // count), max(1, len(members) // devices))  # so that no device is idle
        count = -(-len(members) // width)
        members += members[-1:] * (count * width - len(members))
        batches += [members[begin : begin + width] for begin in range(0, len(members), width)]
    return batches
