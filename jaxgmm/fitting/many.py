"""Fitting many mixtures at once."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jax
from jax.sharding import Mesh

from jaxgmm.data.frames import groups_by_key
from jaxgmm.data.sources import ArraySource
from jaxgmm.data.validation import as_members
from jaxgmm.fitting.driver import Callback, drive
from jaxgmm.fitting.execution.stacked import stack_of
from jaxgmm.fitting.options import checked_options
from jaxgmm.fitting.preparation import prepare, read, routed
from jaxgmm.fitting.problem import Problem
from jaxgmm.fitting.progress import Progress, reporter
from jaxgmm.fitting.results import FitInterrupted, FitResult
from jaxgmm.protocols import name_of
from jaxgmm.runtime import native
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.platforms import on_cpu
from jaxgmm.runtime.routes import warn_once_if_slow
from jaxgmm.runtime.threads import cores

# Padding that costs less than compiling for one more length.
SPARE_ROWS = 2**19
# An accelerator runs members side by side, up to this many numbers of data and models.
BATCH_NUMBERS = 2**26
WIDEST_BATCH = 64
TINY_PASS_SECONDS = 1e-5


def fit_many(
    arrays: Any,
    k: int,
    *,
    weights: Any = None,
    progress: Progress = False,
    mesh: Mesh | None = None,
    **options: Any,
) -> Any:
    """Fit a mixture to each of many arrays, as ``fit`` would, with few compilations.

    All the arrays are checked before any is fitted.

    Args:
        arrays: a list of (rows, D) tables of any lengths, a mapping of them, or the groups of pandas or
            Polars. The columns that were grouped by are left out.
        k: the number of components.
        weights: an entry for each array, in a list or by the same keys.
        progress: True for a bar, or a function that receives each result as it finishes.
        mesh: devices to share the fits among.
        **options: the other options of ``fit``.

    Returns:
        A list of ``FitResult``; for a mapping or groups, a dict with the same keys.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> results = jaxgmm.fit_many({"ann": rng.normal(size=(50, 2)), "bob": rng.normal(size=(80, 2))}, 1)
        >>> results["bob"].total_weight
        80.0
    """
    checked, keys = checked_options(k, **options), None
    if checked.labels is not None:
        raise ValueError("a start from labels serves one array; call fit for each")
    if (groups := groups_by_key(arrays)) is not None:
        keys, arrays = list(groups), list(groups.values())
        weights = None if weights is None else _weights_for(keys, groups_by_key(weights))
    sources: list[ArraySource] = []
    columns = None
    for member in as_members(arrays, weights, keys):
        sources.append(source := ArraySource.of(*member, expected=columns, missing=checked.missing))
        columns, widths = columns or source.columns, [s.table.rows.shape[1] for s in (source, sources[0])]
        if len(source.table.rows) and widths[0] != widths[1]:
            raise ValueError(f"{source.name} has {widths[0]} columns, but {sources[0].name} has {widths[1]}")

    def as_given(results: list[Any]) -> Any:
        return results if keys is None else dict(zip(keys, results, strict=True))

    problems = [prepare(checked, read(checked, source, Devices())) for source in sources]
    try:
        return as_given(fit_all(problems, Devices.of(mesh), progress))
    except FitInterrupted as interruption:
        raise FitInterrupted(as_given(interruption.result)) from None


def _weights_for(keys: list[Any], weights: Mapping[Any, Any] | None) -> list[Any]:
    if weights is None:
        raise ValueError("the arrays have keys, so weights must be a mapping or a groupby with the same keys")
    if lacking := [key for key in keys if key not in weights]:
        raise ValueError(f"weights has no entry for member {lacking[0]!r}")
    return [weights[key] for key in keys]


def fit_all(
    problems: list[Problem], devices: Devices, progress: Progress, tolerant: bool = False
) -> list[Any]:
    """Compiled batches go to threads, which keep every core and device busy.

    If ``tolerant``, a problem that raises ValueError has that error for its result.
    """
    problems = _with_shared_lengths(problems)
    for members in _grouped(problems, _shape):
        for member, problem in zip(
            members, routed([problems[m] for m in members], devices.mesh is not None), strict=True
        ):
            problems[member] = problem
    is_compiled = any(problem.route.loop for problem in problems)
    warn_once_if_slow([problem.workload for problem in problems], is_compiled, devices)
    results: dict[int, Any] = {}
    fitting = _as_fitted(problems, devices, _drive_or_fail if tolerant else drive)
    with reporter(progress, len(problems)) as report, closing(fitting) as fitted:
        try:
            for member, result in fitted:
                results[member] = result
                if not problems[member].options.is_candidate:  # no other fit will need its subsample
                    problems[member].data.cache.clear()
                if report is not None and isinstance(result, FitResult):
                    report(result)
        except KeyboardInterrupt:
            finished = {member: fit for member, fit in results.items() if isinstance(fit, FitResult)}
            raise FitInterrupted([finished.get(member) for member in range(len(problems))]) from None
    return [results[member] for member in range(len(problems))]


def _shape(problem: Problem) -> tuple[int, int, int, str]:
    return (
        problem.options.k,
        problem.data.dims,
        problem.rank,
        problem.options.covariance + name_of(problem.options.trainer),
    )


def _drive_or_fail(problems: list[Problem], callback: Callback | None = None) -> list[Any]:
    try:
        return drive(problems, callback)
    except ValueError as error:
        if len(problems) > 1 and not problems[0].route.loop:  # the others of a stack are not to blame
            return [result for problem in problems for result in _drive_or_fail([problem], callback)]
        return [error] * len(problems)


def _as_fitted(
    problems: list[Problem], devices: Devices, drive: Callable[..., list[Any]]
) -> Generator[tuple[int, FitResult], None, None]:
    abandoned, x64, places = threading.Event(), jax.enable_x64.value, devices.local

    def stop_if_abandoned(_: Any) -> None:
        if abandoned.is_set():
            raise KeyboardInterrupt

    def run_batch(members: list[int], device: Any) -> list[FitResult]:
        with jax.enable_x64(x64), jax.default_device(device):  # both settings are per thread
            return drive([problems[member] for member in members], stop_if_abandoned)

    # Two a core, so that it has work while one waits for the interpreter; many only queue for that.
    limit = native.thread_limit()
    workers = min(8, 2 * limit) if limit == cores() else limit
    pool = ThreadPoolExecutor(max(workers, len(places)))
    try:
        pending = {
            pool.submit(run_batch, members, places[index % len(places)]): members
            for index, members in enumerate(_batches(problems, len(places)))
        }
        for members in _eager_batches(problems):
            yield from zip(members, drive([problems[member] for member in members]), strict=True)
        for future in as_completed(pending):
            yield from dict(zip(pending[future], future.result(), strict=True)).items()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)


def _eager_batches(problems: list[Problem]) -> list[list[int]]:
    """The positions of the eager problems: together if they share a stack, and otherwise alone."""
    batches = defaultdict(list)
    for member, problem in enumerate(problems):
        if not problem.route.loop:
            batches[stack_of(problem) or member].append(member)
    return list(batches.values())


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
        return WIDEST_BATCH // 2 if problem.workload.pass_seconds() < TINY_PASS_SECONDS else 1
    numbers = problem.data.dims * (
        problem.length + problem.options.num_starts * problem.options.k * problem.data.dims
    )
    return max(1, min(WIDEST_BATCH, BATCH_NUMBERS // numbers))


def _batches(problems: list[Problem], devices: int) -> list[list[int]]:
    """Compiled problems in batches of one shape and width, largest first. A short one repeats a member."""
    batches = []
    for members in _grouped(
        problems, lambda problem: (problem.length, _shape(problem), problem.dtype.itemsize)
    ):
        if not problems[members[0]].route.loop:
            continue
        count = -(-len(members) // min(batch_width(problems[member]) for member in members))
        width = min(-(-len(members) // count), max(1, len(members) // devices))  # so that no device is idle
        count = -(-len(members) // width)
        members += members[-1:] * (count * width - len(members))
        batches += [members[begin : begin + width] for begin in range(0, len(members), width)]
    return batches
