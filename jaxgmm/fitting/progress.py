"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
    from rich import console
    from rich import progress as bars

    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=fits)

        def report(result: FitResult) -> None:
            bar.advance(task)
            done = f"step {result.steps}" if fits is None else f"fit {bar.tasks[0].completed:.0f} of {fits}"
            bar.update(task, description=f"{done}, log-likelihood {result.log_likelihood:.4f}")

        yield report
