"""The command that times this machine."""

from pathlib import Path
from typing import Annotated

import typer

import jaxgmm
from jaxgmm.cli import options
from jaxgmm.cli.output import Json, UsageError, emit
from jaxgmm.display import progress_bar

THIS_RUN = "this run"


def bench(
    compare: Annotated[
        list[Path] | None,
        typer.Option(metavar="OTHER.json", help="A saved --json report to set beside this run; repeatable."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="OUT", help="Draw the results to this file.")] = None,
    trainer: Annotated[
        list[str] | None,
        typer.Option(metavar=options.SPEC, help="Time its step, in place of the papers' two; repeatable."),
    ] = None,
    platform: Annotated[str | None, typer.Option(metavar="cpu|gpu|tpu", help="Time only this one.")] = None,
    saved_only: Annotated[
        bool, typer.Option("--saved-only", help="Measure nothing: show or plot only the --compare reports.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Time the core functions, trainers and a fit on each kind of device."""
    from jaxgmm import bench as benchmark  # imported late, since the other commands need none of it
    from jaxgmm.bench.runner import PAPERS_TRAINERS

    if saved_only and not compare:
        raise UsageError("--saved-only needs a report: give --compare FILE")
    if saved_only and (trainer or platform):
        raise UsageError("--saved-only measures nothing, so it takes neither --trainer nor --platform")
    if plot:
        options.check_picture(plot)
    names = trainer or PAPERS_TRAINERS
    trainers = {text: options.plugin(jaxgmm.trainer, text) for text in names}
    reports = {str(path): benchmark.load(path) for path in compare or []}

    if saved_only:
        shown = list(reports.values())
    else:
        with progress_bar() as progress:
            measured = benchmark.run(platform=platform, trainers=trainers, progress=progress)
        shown = [measured]
        reports = {THIS_RUN: measured} | reports

    for report in shown:
        if as_json:
            emit(report.to_dict())
        else:
            benchmark.show(report)
            print()
    if len(reports) > 1 and not as_json:
        benchmark.compare(reports)
    if plot:
        benchmark.plot(reports).savefig(plot)
