"""Turning people's recordings into what a roster keeps of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxgmm.display import Progress
from jaxgmm.speakers import enrolment_check
from jaxgmm.speakers.answers import Enrolment
from jaxgmm.speakers.audio import RATE, BadRecording, Source, Stream, Unreadable, name_of
from jaxgmm.speakers.audio.corpus import recordings_of
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.duplicates import Envelope
from jaxgmm.speakers.enrolment_set import EnrolmentSet, Person
from jaxgmm.speakers.extraction import Extractor, shortfall
from jaxgmm.speakers.work import attempt_each

LEAST_ENROLMENT_SECONDS = 1.0
ENOUGH_SECONDS = 20

Extracted = tuple[Speech, Envelope]


@dataclass
class Recordings:
    """The recordings given for one person, and the folders that were searched for them."""

    sources: list[Source] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)

    def extend(self, given: Any, rate: float | None, name: str) -> None:
        self.sources += recordings_of(given, rate, name)
        items = given if isinstance(given, list | tuple) else [given]
        self.folders += [Path(i) for i in items if isinstance(i, str | Path) and Path(i).is_dir()]

    def place(self, source: Source) -> tuple[Path, Path] | None:
        """The folder that a recording was found in, and its part of that: a sub-folder, or the folder."""
        for folder in self.folders:
            if isinstance(source, Path) and source.is_relative_to(folder):
                return folder, folder.joinpath(*source.parent.relative_to(folder).parts[:1])
        return None

    def largest_first(self) -> list[int]:
        """Of several copies of a recording the first is kept, and the largest has lost the least."""
        return sorted(range(len(self.sources)), key=lambda index: -_size(self.sources[index]))


def _size(source: Source) -> int:
    with suppress(OSError, ValueError):  # decoding reports it
        return source.stat().st_size if isinstance(source, Path) else int(np.size(source.values))
    return 0


class PendingEnrolment:
    """One person's new speech, as it is extracted. Findings are kept by the recording's place."""

    def __init__(
        self, name: str, background: Background, recordings: Recordings, known: Person | None, force: bool
    ) -> None:
        self.name, self.background, self.recordings = name, background, recordings
        self.known, self.force = known, force
        self.added = Person()
        self.repeats: set[str] = set()  # their hashes
        earlier = known or self.added
        self._hashes, self._fingerprints = earlier.speech.recordings, earlier.fingerprints
        self._repeated: dict[int, str] = {}
        self._bad: dict[int, BadRecording] = {}
        self._strays: dict[int, BadRecording] = {}
        self._parts: dict[Path, dict[Path, Speech]] = {}
        self._check = (
            enrolment_check.EnrolmentCheck(background, known.speech) if known and not force else None
        )

    @property
    def added_seconds(self) -> float:
        return self.added.speech.seconds

    @property
    def bad(self) -> list[BadRecording]:
        return [self._bad[index] for index in sorted(self._bad)]

    @property
    def errors(self) -> list[BadRecording]:
        """All the bad recordings, unless they merely lack speech and the person has other speech."""
        has_speech = self.added_seconds or self._repeated
        return [] if has_speech and not any(isinstance(error, Unreadable) for error in self.bad) else self.bad

    def report(self, speech_seconds: float) -> Enrolment:
        repeated = [self._repeated[index] for index in sorted(self._repeated)]
        return Enrolment(self.name, speech_seconds, round(self.added_seconds, 2), repeated, self.bad)

    def add(self, index: int, extracted: Extracted | BadRecording) -> None:
        if isinstance(extracted, BadRecording):
            self._bad[index] = extracted
            return
        source, (speech, envelope) = self.recordings.sources[index], extracted
        seconds = speech.seconds
        if reason := shortfall(seconds):
            self._bad[index] = BadRecording(name_of(source), reason)
        elif speech.recordings <= self._hashes or envelope.repeats(self._fingerprints, seconds):
            self._repeated[index] = name_of(source)
            self.repeats |= speech.recordings
        else:
            fingerprint = envelope.fingerprint(seconds)
            self.added += Person(speech, fingerprint)
            self._hashes |= speech.recordings
            self._fingerprints += fingerprint
            self._watch(index, speech)

    def finish(self) -> None:
        """Drops a new person who has too little speech in all."""
        if (
            not self.known
            and self.added_seconds
            and (reason := shortfall(self.added_seconds, LEAST_ENROLMENT_SECONDS))
        ):
            self._bad[len(self.recordings.sources)] = BadRecording(self.name, reason + " to enrol someone")
            self.added, self.repeats = Person(), set()

    def _watch(self, index: int, speech: Speech) -> None:
        source = self.recordings.sources[index]
        if self._check:
            if self._check.rejects_part(speech):
                self._strays[index] = enrolment_check.refusal(
                    name_of(source), f"does not sound like {self.name}"
                )
        elif not self.force and (place := self.recordings.place(source)):
            parts, part = self._parts.setdefault(place[0], {}), place[1]
            parts[part] = parts[part] + speech if part in parts else speech

    def impostors(self, enrolled: EnrolmentSet) -> list[BadRecording]:
        """Signs that the speech is not all this person's."""
        if not self.added_seconds:
            return []
        if self._check and (
            error := enrolment_check.wrong_person(enrolled, self.name, self._check, self.added.speech)
        ):
            return [error]
        errors = [self._strays[index] for index in sorted(self._strays)]
        for folder, parts in self._parts.items():
            if pair := enrolment_check.different_people(self.background, parts):
                finding = "{} and {} sound like different people".format(*pair)
                errors.append(
                    enrolment_check.refusal(str(folder), finding, "enrol each under their own name")
                )
        return errors


def extract_all(
    background: Background,
    given: Mapping[str, Recordings],
    known: Mapping[str, Person],
    force: bool,
    channel: int | None,
    progress: Progress,
) -> list[PendingEnrolment]:
    """What each person's recordings add to what is ``known`` of them."""
    pending = [
        PendingEnrolment(name, background, recordings, known.get(name), force)
        for name, recordings in given.items()
    ]
    jobs = [(person, index) for person in pending for index in person.recordings.largest_first()]

    extractor = replace(Extractor.of(background), keeps_pauses=False)

    def extract(job: tuple[PendingEnrolment, int]) -> Extracted:
        stream, envelope = Stream(job[0].recordings.sources[job[1]], RATE, channel), Envelope()
        return extractor.of_chunks(envelope.follow(stream, RATE)), envelope

    for (person, index), extracted in zip(
        jobs, attempt_each(extract, jobs, "Enrolling", progress), strict=True
    ):
        person.add(index, extracted)
    for person in pending:
        person.finish()
    return pending


def advice(enrolment: Enrolment, recordings: int, resembles: Sequence[str]) -> str | None:
    """What more to record, if anything."""
    if enrolment.speech_seconds < ENOUGH_SECONDS:
        return f"record about {round(ENOUGH_SECONDS - enrolment.speech_seconds) or 1} s more speech"
    if resembles:
        return "record more, or remove one name if both are one person"
    return "add a recording from another day or room" if recordings == 1 else None
