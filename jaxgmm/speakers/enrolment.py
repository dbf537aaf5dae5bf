"""Turning people's recordings into what a roster keeps of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxgmm.display import Progress
from jaxgmm.speakers import mixups
from jaxgmm.speakers.answers import Enrolment
from jaxgmm.speakers.audio import RATE, BadRecording, Source, Stream, name_of
from jaxgmm.speakers.audio.corpus import recordings_of
from jaxgmm.speakers.gallery import Gallery, Person
from jaxgmm.speakers.listening import Listener, shortfall
from jaxgmm.speakers.model.background import Background
from jaxgmm.speakers.model.speech import Speech
from jaxgmm.speakers.takes import Contour
from jaxgmm.speakers.work import attempt_each

LEAST_ENROLMENT_SECONDS = 1.0
ENOUGH_SECONDS = 20

Heard = tuple[Speech, Contour]


@dataclass
class Offer:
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

    def fullest_first(self) -> list[int]:
        """Of several copies of a take the first is kept, and the largest has lost the least."""
        return sorted(range(len(self.sources)), key=lambda index: -_size(self.sources[index]))


def _size(source: Source) -> int:
    with suppress(OSError, ValueError):  # listening reports it
        return source.stat().st_size if isinstance(source, Path) else int(np.size(source.values))
    return 0


class Intake:
    """One person's new speech, as their recordings are heard. Findings are kept by place in the offer."""

    def __init__(
        self, name: str, background: Background, offer: Offer, known: Person | None, force: bool
    ) -> None:
        self.name, self.background, self.offer, self.known, self.force = name, background, offer, known, force
        self.added = Person()
        self.repeats: set[str] = set()  # their hashes
        self._recordings, self._takes = (known or self.added).speech.recordings, (known or self.added).takes
        self._repeated: dict[int, str] = {}
        self._bad: dict[int, BadRecording] = {}
        self._strays: dict[int, BadRecording] = {}
        self._parts: dict[Path, dict[Path, Speech]] = {}
        self._voice = mixups.Voice(background, known.speech) if known and not force else None

    @property
    def added_seconds(self) -> float:
        return self.added.speech.seconds

    @property
    def bad(self) -> list[BadRecording]:
        return [self._bad[index] for index in sorted(self._bad)]

    def report(self, speech_seconds: float) -> Enrolment:
        repeated = [self._repeated[index] for index in sorted(self._repeated)]
        return Enrolment(self.name, speech_seconds, round(self.added_seconds, 2), repeated, self.bad)

    def add(self, index: int, heard: Heard | BadRecording) -> None:
        if isinstance(heard, BadRecording):
            self._bad[index] = heard
            return
        source, (speech, contour) = self.offer.sources[index], heard
        seconds = speech.seconds
        if reason := shortfall(seconds):
            self._bad[index] = BadRecording(name_of(source), reason)
        elif speech.recordings <= self._recordings or contour.repeats(self._takes, seconds):
            self._repeated[index] = name_of(source)
            self.repeats |= speech.recordings
        else:
            take = contour.take(seconds)
            self.added += Person(speech, take)
            self._recordings, self._takes = self._recordings | speech.recordings, self._takes + take
            self._watch(index, speech)

    def finish(self) -> None:
        """Drops a new person who has too little speech in all."""
        if (
            not self.known
            and self.added_seconds
            and (reason := shortfall(self.added_seconds, LEAST_ENROLMENT_SECONDS))
        ):
            self._bad[len(self.offer.sources)] = BadRecording(self.name, reason + " to enrol someone")
            self.added, self.repeats = Person(), set()

    def _watch(self, index: int, speech: Speech) -> None:
        source = self.offer.sources[index]
        if self._voice:
            if self._voice.plainly_differs(speech):
                self._strays[index] = mixups.refusal(name_of(source), f"does not sound like {self.name}")
        elif not self.force and (place := self.offer.place(source)):
            parts, part = self._parts.setdefault(place[0], {}), place[1]
            parts[part] = parts[part] + speech if part in parts else speech

    def mixups(self, gallery: Gallery) -> list[BadRecording]:
        """Signs that the speech is not all this person's."""
        if not self.added_seconds:
            return []
        if self._voice and (error := mixups.wrong_person(gallery, self.name, self._voice, self.added.speech)):
            return [error]
        mixed = [
            mixups.several_people(self.background, folder, parts) for folder, parts in self._parts.items()
        ]
        return [self._strays[index] for index in sorted(self._strays)] + [error for error in mixed if error]


def take_in(
    background: Background,
    offers: Mapping[str, Offer],
    known: Mapping[str, Person],
    force: bool,
    channel: int | None,
    progress: Progress,
) -> list[Intake]:
    """What each person's recordings add to what is ``known`` of them."""
    intakes = [Intake(name, background, offer, known.get(name), force) for name, offer in offers.items()]
    jobs = [(intake, index) for intake in intakes for index in intake.offer.fullest_first()]

    def listen_to(job: tuple[Intake, int]) -> Heard:
        stream, contour = Stream(job[0].offer.sources[job[1]], RATE, channel), Contour()
        return Listener(background).hear(contour.follow(stream, RATE)), contour

    for (intake, index), heard in zip(
        jobs, attempt_each(listen_to, jobs, "Enrolling", progress), strict=True
    ):
        intake.add(index, heard)
    for intake in intakes:
        intake.finish()
    return intakes


def advice(enrolment: Enrolment, recordings: int, resembles: Sequence[str]) -> str | None:
    """What more to record, if anything."""
    if enrolment.speech_seconds < ENOUGH_SECONDS:
        return f"record about {round(ENOUGH_SECONDS - enrolment.speech_seconds) or 1} s more speech"
    if resembles:
        return "record more, or remove one name if both are one person"
    return "add a recording from another day or room" if recordings == 1 else None
