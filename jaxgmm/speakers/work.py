"""Running one job for each recording on every core, and reporting progress."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from jaxgmm.display import Progress
from jaxgmm.speakers.audio import BadRecording

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 4  # more only queue for the interpreter
ROUND_LENGTH = 32  # jobs for each thread, enough that waiting for a round's last one costs little

_thread_pools, _blas_owner = cache(ThreadpoolController), Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Speech's matrices are small: BLAS's own threads would only spin, on cores that other work needs.

    The limit is the whole process's. So one thread at a time sets and restores it, while the others go on
    without waiting, and no generator may yield inside it.
    """
    if not _blas_owner.acquire(blocking=False):
        yield
        return
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        _blas_owner.release()


class BadRecordings(ValueError):
    """Every recording that stood in the way, in ``errors``; the message has a line for each."""

    def __init__(self, errors: Sequence[BadRecording]) -> None:
        super().__init__(list(errors))
        self.errors = list(errors)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def attempt_each(
    job: Callable[[Item], Result],
    items: Sequence[Item],
    task: str,
    progress: Progress,
    round_length: int = ROUND_LENGTH,
) -> Iterator[Result | BadRecording]:
    """Each item's result, or why it has none, in order.

    The work goes in rounds: few results are held at a time, and nothing runs while the caller has one.
    """

    def attempt(item: Item) -> Result | BadRecording:
        try:
            return job(item)
        except BadRecording as error:
            return error.with_traceback(None)

    threads = min(MOST_THREADS, os.cpu_count() or 1)
    size = round_length * threads
    progress(task, 0, len(items))
    for begin in range(0, len(items), size):
        outcomes = []
        with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
            for outcome in pool.map(attempt, items[begin : begin + size]):
                outcomes.append(outcome)
                progress(task, begin + len(outcomes), len(items))
        yield from outcomes


def require_each(
    job: Callable[[Item], Result], items: Sequence[Item], task: str, progress: Progress
) -> list[Result]:
    """Every item's result, or an error that names all the bad recordings."""
    outcomes = list(attempt_each(job, items, task, progress))
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BadRecording)]:
        raise BadRecordings(errors)
    return [outcome for outcome in outcomes if not isinstance(outcome, BadRecording)]
