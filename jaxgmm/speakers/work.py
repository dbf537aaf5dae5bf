"""Running one job for each recording on every core, and reporting progress."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from jaxgmm.speakers.audio import BadRecording

Item = TypeVar("Item")
Result = TypeVar("Result")

# Called with what is being done, how much of it is finished, and how much there is.
Progress = Callable[[str, int, int], None]
MOST_THREADS = 4  # more only queue for the interpreter


def quiet(task: str, done: int, total: int) -> None:
    """Reports nothing."""


_thread_pools = cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[object]:
    """Speech's matrices are small: BLAS's own threads would only spin, on cores that other work needs."""
    return _thread_pools().limit(limits=1, user_api="blas")


class BadRecordings(ValueError):
    """Every recording that stood in the way, in ``errors``; the message has a line for each."""

    def __init__(self, errors: Sequence[BadRecording]) -> None:
        super().__init__(list(errors))
        self.errors = list(errors)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def attempt_each(
    job: Callable[[Item], Result], items: Sequence[Item], task: str, progress: Progress
) -> Iterator[Result | BadRecording]:
    """Each item's result, or why it has none, in order. Only a few results are held at a time."""

    def attempt(item: Item) -> Result | BadRecording:
        try:
            return job(item)
        except BadRecording as error:
            return error.with_traceback(None)

    threads = min(MOST_THREADS, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result | BadRecording]] = deque()
    progress(task, 0, len(items))
    try:
        with one_blas_thread():
            for done in range(len(items)):
                ahead = items[done + len(pending) : done + 4 * threads]
                pending.extend(pool.submit(attempt, item) for item in ahead)
                yield pending.popleft().result()
                progress(task, done + 1, len(items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def require_each(
    job: Callable[[Item], Result], items: Sequence[Item], task: str, progress: Progress
) -> list[Result]:
    """Every item's result, or an error that names all the bad recordings."""
    outcomes = list(attempt_each(job, items, task, progress))
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BadRecording)]:
        raise BadRecordings(errors)
    return [outcome for outcome in outcomes if not isinstance(outcome, BadRecording)]
