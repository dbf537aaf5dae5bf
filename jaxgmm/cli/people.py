"""The commands that work on a roster."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import jaxgmm
from jaxgmm.cli import options
from jaxgmm.cli.output import FAILED, REJECTED, Json, UsageError, clock, emit, report_bad, say, table, warn
from jaxgmm.display import Progress, progress_bar
from jaxgmm.speakers import (
    Background,
    BadRecording,
    BadRecordings,
    Embedder,
    Enrolment,
    Identification,
    Roster,
    Verification,
)
from jaxgmm.speakers.audio import Source
from jaxgmm.speakers.audio.corpus import canonical, files_in, folder_name, recordings_of
from jaxgmm.speakers.backend.background import is_part_of
from jaxgmm.speakers.backend.choices import not_installed
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT
from jaxgmm.speakers.enrolment_check import OVERRIDE
from jaxgmm.speakers.enrolment_set import NO_BAND
from jaxgmm.speakers.roster import SHORTEST_SEGMENT

ENOUGH_SECONDS = 20  # of a person's speech

RosterFile = Annotated[Path, typer.Argument(metavar="ROSTER", help="The roster's file.")]
Paths = Annotated[list[Path], typer.Argument(metavar="FILE_OR_FOLDER")]
Name = Annotated[str, typer.Argument(metavar="NAME")]
Answers = Iterator[tuple[str, Identification | BadRecording]]


def enroll(
    path: RosterFile,
    paths: Paths,
    name: Annotated[str | None, typer.Option(help="Enrol every file and folder as this one person.")] = None,
    background: Annotated[Path | None, typer.Option(help="A new roster's background model.")] = None,
    scorer: options.Scorer = None,
    embedder: options.Embedder = None,
    telephone: Annotated[
        bool, typer.Option("--telephone", help="Make a new roster use only the band below 4 kHz.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Forget these people's earlier speech.")] = False,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out unreadable files, and go on.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Enrol speech that seems another's.")] = False,
    channel: options.Channel = None,
    as_json: Json = False,
) -> None:
    """Add people, or more of their speech. Each folder is one person, named after it."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder; the roster's file comes first: jaxgmm enroll ROSTER FOLDER...")
    people = {name: paths} if name is not None else _by_folder(path, paths)
    chosen = scorer and options.plugin(jaxgmm.scorer, scorer)
    fused = options.embedder(embedder)
    new = None if path.exists() else Roster(background, telephone=telephone or None, embedder=fused)
    with progress_bar() as progress, Roster.editing(path, new) as roster:
        _check_unchanged(roster, path, background, telephone, fused)
        if chosen:
            roster.scorer = chosen
        if name is None:
            for folder in paths:
                _check_one_person(roster, path, folder)
        with _naming_flags():
            enrolments = roster.enroll_many(
                people, replace=replace, skip_bad=skip_bad, force=force, channel=channel, progress=progress
            )
        skipped = [error for each in enrolments for error in each.skipped]
        if not any(each.added_seconds or each.repeated for each in enrolments):
            raise BadRecordings(skipped)
        resembles = {each.name: roster.resembles(each.name) for each in enrolments if each.name in roster}
    for error in skipped:
        warn(error, "skipped")
    for each in enrolments:
        if each.name not in roster:
            warn(f"{each.name}: not enrolled, for lack of usable speech", "skipped")
    _report_enrolments(roster, [each for each in enrolments if each.name in roster], resembles, as_json)


def _check_unchanged(
    roster: Roster, path: Path, background: Path | None, telephone: bool, embedder: str | Embedder | None
) -> None:
    own = roster.background
    if embedder and jaxgmm.speakers.embedder(embedder) != (own.fusion and own.fusion.embedder.create()):
        raise UsageError(f"{path} was made without that embedder, which cannot change; make a new roster")
    if background and not is_part_of(own, Background.load(background)):
        raise UsageError(f"{path} has another background, which cannot change; make a new roster")
    if telephone and own.wide:
        raise UsageError(f"{path} was made without --telephone, which cannot change; make a new roster")


@contextmanager
def _naming_flags() -> Iterator[None]:
    try:
        yield
    except BadRecordings as raised:
        errors = [BadRecording(e.name, e.reason.replace(OVERRIDE, "--force")) for e in raised.errors]
        raise BadRecordings(errors) from None


def _command(roster: Path) -> str:
    return f"jaxgmm enroll {shlex.quote(str(roster))}"


def _by_folder(roster: Path, folders: list[Path]) -> dict[str, list[Path]]:
    people: dict[str, list[Path]] = {}
    for folder in folders:
        folder.stat()  # for the system's own error on a missing one
        quoted, name = shlex.quote(str(folder)), folder_name(folder)
        if not folder.is_dir():
            raise UsageError(
                f"{folder} is a file, so say whose it is: {_command(roster)} --name NAME {quoted}"
            )
        if people.setdefault(name, [folder])[0].resolve() != folder.resolve():
            raise UsageError(f"{people[name][0]} and {folder} have one name; enrol them with --name")
    return people


def _check_one_person(roster: Roster, path: Path, folder: Path) -> None:
    """Sub-folders may be one person's chapters or a person each, so it takes one clear voice to go on."""
    inside = [file.relative_to(folder).parts for file in files_in(folder)]
    sub_folders = sorted({folder / parts[0] for parts in inside if len(parts) > 1})
    if sub_folders and all(len(parts) > 1 for parts in inside):
        finding = "only sub-folders"
    elif len(sub_folders) > 1 and not _one_voice(roster, sub_folders):
        finding = "loose recordings, and sub-folders that may be different people"
    else:
        return
    command, quoted = _command(path), shlex.quote(str(folder))
    raise UsageError(
        f"{folder} holds {finding}. If each is a person, run: {command} {quoted}/*/ ; "
        f"if all are one person's, run: {command} --name {shlex.quote(folder_name(folder))} {quoted}"
    )


def _one_voice(roster: Roster, folders: list[Path]) -> bool:
    trial = roster.select([])
    trial.enroll_many({str(n): folder for n, folder in enumerate(folders)}, skip_bad=True, force=True)
    return len(trial) == len(folders) and len(trial.resembles("0")) == len(folders) - 1


def _report_enrolments(
    roster: Roster, enrolments: list[Enrolment], resembles: dict[str, list[str]], as_json: bool
) -> None:
    tips = [_advice(each, roster.recordings(each.name), resembles[each.name]) for each in enrolments]
    if as_json:
        for each, tip in zip(enrolments, tips, strict=True):
            skipped = [{"file": error.name, "error": error.reason} for error in each.skipped]
            emit(vars(each) | {"skipped": skipped, "resembles": resembles[each.name], "advice": tip})
        return
    columns: dict[str, list[object]] = {
        "Speaker": [each.name for each in enrolments],
        "Speech (s)": [f"{each.speech_seconds:.1f}" for each in enrolments],
        "New (s)": [f"{each.added_seconds:.1f}" for each in enrolments],
        "Files already enrolled": [len(each.repeated) or None for each in enrolments],
        "Advice": list(tips),
    }
    table(columns, left=["Speaker", "Advice"])
    for pair in sorted({tuple(sorted([name, other])) for name in resembles for other in resembles[name]}):
        say(f"Hard to tell apart: {' and '.join(pair)}")
    say(f"{len(roster)} enrolled.")


def identify(
    path: RosterFile,
    paths: Paths,
    false_accept: options.FalseAccept = FALSE_ACCEPT,
    every: Annotated[
        float | None,
        typer.Option(min=SHORTEST_SEGMENT, metavar="SECONDS", help="Label segments of this length."),
    ] = None,
    channel: options.Channel = None,
    as_json: Json = False,
) -> None:
    """Say who is speaking in each recording, or that it is nobody enrolled."""
    roster, failed = Roster.load(path), False
    with progress_bar() as progress:
        for file, found in _answers(roster, paths, false_accept, every, channel, progress):
            if isinstance(found, BadRecording):
                failed = True
                report_bad(found, as_json)
            elif as_json:
                keys = ["speaker", "best", "score", "threshold", "speech_seconds"]
                keys += [key for key in ("reason", "start", "end") if getattr(found, key) is not None]
                emit({"file": file} | {key: getattr(found, key) for key in keys})
            else:
                say(f"{file}{_times(found)}: {_verdict(found)}")
    raise typer.Exit(FAILED if failed else 0)


def files_of(paths: list[Path]) -> tuple[list[Source], list[BadRecording]]:
    """The recordings, and the folders that gave none."""
    files, errors = [], []
    for path in paths:
        try:
            files += recordings_of(path)
        except (ValueError, OSError) as error:
            reason = f"cannot be read ({error})" if isinstance(error, OSError) else "holds no recordings"
            errors.append(BadRecording(str(path), reason))
    return files, errors


def _answers(
    roster: Roster,
    paths: list[Path],
    false_accept: float,
    every: float | None,
    channel: int | None,
    progress: Progress,
) -> Answers:
    files, errors = files_of(paths)
    yield from ((error.name, error) for error in errors)
    if every is None:
        yield from zip(
            map(str, files),
            roster.identify_many(files, None, false_accept, progress, channel=channel),
            strict=True,
        )
        return
    for done, file in enumerate(files):
        try:
            for found in roster.identify_every(file, every, None, false_accept, channel=channel):
                progress(f"Identifying{_times(found)}", done, len(files))
                yield str(file), found
        except BadRecording as error:
            yield str(file), error


def _times(found: Identification) -> str:
    return "" if found.start is None or found.end is None else f" {clock(found.start)}-{clock(found.end)}"


def _verdict(found: Identification) -> str:
    if found.score is None:
        return f"unknown ({found.reason})"
    figures = f"score {found.score:.3f}, threshold {found.threshold:.3f}"
    if found.speaker is None:
        caveat = f"; it {NO_BAND}" if found.reason == NO_BAND else ""
        return f"unknown (closest {found.best}, {figures}{caveat})"
    name = f'"{found.speaker}"' if found.speaker.casefold().startswith("unknown") else found.speaker
    return f"{name} ({figures})"


def verify(
    path: RosterFile,
    name: Name,
    paths: Paths,
    false_accept: options.FalseAccept = FALSE_ACCEPT,
    channel: options.Channel = None,
    as_json: Json = False,
) -> None:
    """Check that each recording is NAME, or exit with 3. A replayed or cloned voice may pass."""
    roster, statuses = Roster.load(path), set()
    if name not in roster:
        raise ValueError(f"nobody named {name!r} is enrolled in {path}; `jaxgmm list` shows the names")
    with progress_bar() as progress:
        for file, found in _answers(roster, paths, false_accept, None, channel, progress):
            if isinstance(found, BadRecording):
                statuses.add(FAILED)
                report_bad(found, as_json)
                continue
            result = Verification.of(canonical(name), found)
            statuses |= set() if result else {REJECTED}
            if as_json:
                emit({"file": file} | asdict(result))
            else:
                figures = (
                    []
                    if result.score is None
                    else [f"score {result.score:.3f}, threshold {result.threshold:.3f}"]
                )
                details = "; ".join(filter(None, [result.reason, *figures]))
                say(f"{file}: {'accepted' if result else 'rejected'} as {name} ({details})")
    raise typer.Exit(min(statuses, default=0))


def list_people(path: RosterFile, as_json: Json = False) -> None:
    """Show who is enrolled."""
    roster = Roster.load(path)
    _note_missing_embedder(roster)
    seconds, counts = [*map(roster.speech_seconds, roster.names)], [*map(roster.recordings, roster.names)]
    if as_json:
        for row in zip(roster.names, seconds, counts, strict=True):
            emit(dict(zip(("name", "speech_seconds", "recordings"), row, strict=True)))
    elif roster.names:
        table(
            {"Speaker": roster.names, "Speech (s)": [f"{s:.1f}" for s in seconds], "Recordings": counts},
            ["Speaker"],
        )
    else:
        say("Nobody is enrolled.")
    if roster.embedder and not as_json:
        say(f"Embedder: {roster.embedder}")


def remove(path: RosterFile, name: Name, as_json: Json = False) -> None:
    """Erase all that the roster holds of one person."""
    with Roster.editing(path) as roster:
        roster.remove(name)
    _note_missing_embedder(roster)
    if as_json:
        emit({"removed": name, "enrolled": len(roster)})
    else:
        say(f"Removed {name}; {len(roster)} enrolled.")


def _note_missing_embedder(roster: Roster) -> None:
    if roster.embedder and (problem := not_installed(roster.embedder)):
        warn(problem, "note")


def _advice(enrolment: Enrolment, recordings: int, resembles: list[str]) -> str | None:
    """What more to record, if anything."""
    if enrolment.speech_seconds < ENOUGH_SECONDS:
        return f"record about {round(ENOUGH_SECONDS - enrolment.speech_seconds) or 1} s more speech"
    if resembles:
        return "record more, or remove one name if both are one person"
    return "add a recording from another day or room" if recordings == 1 else None
