"""The ``progress`` argument of a fit."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxgmm.display import progress_bar
from jaxgmm.fitting.results import FitResult

Progress = bool | Callable[[FitResult], None]


@contextmanager
def reporter(progress: Progress, fits: int | None = None) -> Iterator[Callable[[FitResult], None] | None]:
    """What to call with each result: nothing, the caller's function, or a bar on standard error.

    The bar counts finished ``fits`` if there are several, and otherwise the steps of one.
    """
    if callable(progress) or not progress:
        yield progress if callable(progress) else None
        return
    finished = itertools.count(1)
    with progress_bar(transient=False) as show:

        def report(result: FitResult) -> None:
            done = int(result.steps) if fits is None else next(finished)
            show(f"Fitting, log-likelihood {result.log_likelihood:.4f} a row", done, fits)

        yield report
