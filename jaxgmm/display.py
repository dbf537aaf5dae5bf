"""What every layer shows to people in the same way: users' text, tables and progress."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# Controls, line separators, bidirectional overrides, surrogates and what XML forbids. `str.isprintable`
# would also refuse the joiners and spaces that Persian and Japanese names are written with.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

# Called with what is being done, how much of it is finished, and how much there is, if that is known.
Progress = Callable[[str, int, int | None], None]


def printable(text: object) -> str:
    """The text on one line, with a backslash escape for each character that could disturb its display."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_columns(columns: Iterable[tuple[str, Sequence[Any]]], left: Sequence[str] = ()) -> None:
    """A table, from each column's title and cells. No cell is ever cut short to fit the terminal.

    Columns that hold nothing but None are left out.
    """
    from rich import box  # imported late, since most answers from `identify` need none of rich
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    filled = [(title, cells) for title, cells in columns if any(cell is not None for cell in cells)]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, _ in filled:
        grid.add_column(Text(printable(title)), justify="left" if title in left else "right")
    for row in zip(*(cells for _, cells in filled), strict=True):
        grid.add_row(*(Text("" if cell is None else printable(cell)) for cell in row))
    Console(width=10_000).print(grid)


def quiet(task: str, done: int, total: int | None) -> None:
    """Reports nothing."""


@contextmanager
def progress_bar(transient: bool = True) -> Iterator[Progress]:
    """One bar on standard error. A transient bar needs a terminal, and is erased at the end."""
    if transient and not sys.stderr.isatty():
        yield quiet
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    console = Console(stderr=True, soft_wrap=True)
    # Redirecting sends output to the bar's terminal, which is right only if it was going there anyway.
    redirect = transient and sys.stdout.isatty()
    with bars.Progress(*columns, console=console, transient=transient, redirect_stdout=redirect) as bar:
        task = bar.add_task("Starting", total=None)

        def report(name: str, done: int, total: int | None) -> None:
            bar.update(task, description=printable(name), completed=done, total=total)
            bar.tasks[0].finished_time = None  # the next stage uses the same bar

        yield report
