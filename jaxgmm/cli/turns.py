"""The command that says who spoke when."""

from pathlib import Path
from typing import Annotated

import typer

import jaxgmm.speakers
from jaxgmm.cli import options
from jaxgmm.cli.output import FAILED, Json, UsageError, clock, emit, report_bad, table, warn
from jaxgmm.cli.people import Paths, files_of
from jaxgmm.display import progress_bar
from jaxgmm.speakers import BadRecording, Roster, Turn, to_rttm
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT


def diarize(
    paths: Paths,
    roster: Annotated[Path | None, typer.Option(help="Give the people on this roster their names.")] = None,
    speakers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many speak in each file.")
    ] = None,
    rttm: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write the turns to this file too.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="OUT", help="Draw a timeline to this file.")] = None,
    embedder: options.Embedder = None,
    background: Annotated[
        Path | None, typer.Option(help="A background model to use, if there is no roster.")
    ] = None,
    false_accept: options.FalseAccept = FALSE_ACCEPT,
    channel: options.Channel = None,
    as_json: Json = False,
) -> None:
    """Say who spoke when, a line for each turn."""
    if rttm:
        options.check_output(rttm, "--rttm", "SPEAKER ")
    if plot:
        options.check_picture(plot)
    if roster and background:
        raise UsageError("a roster has its own background; give --roster or --background")
    fused = options.embedder(embedder)
    people = Roster.load(roster) if roster else Roster(background, embedder=fused)
    (files, errors), found = files_of(paths), dict[str, list[Turn]]()
    for error in errors:
        report_bad(error, as_json)
    with progress_bar() as progress:
        for done, file in enumerate(dict.fromkeys(files)):
            try:
                turns = found[str(file)] = jaxgmm.speakers.diarize(
                    file,
                    people,
                    speakers,
                    channel=channel,
                    embedder=fused,
                    false_accept=false_accept,
                    progress=lambda task, *_, done=done: progress(task, done, len(files)),
                )
            except BadRecording as error:
                errors.append(error)
                report_bad(error, as_json)
                continue
            if not turns:
                warn(f"{file}: no speech was found", "note")
            for turn in turns if as_json else []:
                emit({"file": str(file)} | turn._asdict())
    if not as_json:
        _print_turns(found)
    if rttm and found:
        with options.output_file(rttm) as output:
            output.write(to_rttm(found))
    if plot and found:
        from jaxgmm.speakers.timeline import plot_turns

        plot_turns(found).savefig(plot)
    raise typer.Exit(FAILED if errors else 0)


def _print_turns(found: dict[str, list[Turn]]) -> None:
    rows = [
        (file, clock(start), clock(end), name) for file, turns in found.items() for start, end, name in turns
    ]
    if rows:
        table(
            dict(zip(("File", "Start", "End", "Speaker"), zip(*rows, strict=True), strict=True)),
            ["File", "Speaker"],
        )
