"""Turning people's recordings into what a roster keeps of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxgmm.display import Progress
from jaxgmm.speakers.answers import Enrolment
from jaxgmm.speakers.audio import RATE, BadRecording, Source, Stream, Unreadable, name_of
from jaxgmm.speakers.audio.corpus import canonical, recordings_of
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.speech import Speech, why_too_little
from jaxgmm.speakers.duplicates import Fingerprinter
from jaxgmm.speakers.enrolment_check import AdditionCheck, FolderCheck
from jaxgmm.speakers.enrolment_set import EnrolmentSet
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.work import attempt_each

LEAST_ENROLMENT_SECONDS = 1.0

Extracted = tuple[Speech, Fingerprinter]


class PendingEnrolment:
    """One person's new speech, as it is extracted.

    Attributes:
        known: what the roster is to keep of them, which may be nothing.
        added: the speech that is new.
        repeats: the hashes of the recordings that were not.
        check: None if it is to be enrolled whoever's it seems.
    """

    def __init__(
        self, name: str, sources: Sequence[Source], known: Speech, check: AdditionCheck | FolderCheck | None
    ) -> None:
        self.name, self.sources, self.known, self.check = name, sources, known, check
        self.added, self.repeats = Speech(), set[str]()
        # By the recording's index, since they are extracted in another order than they are reported in.
        self._repeated: dict[int, str] = {}
        self._bad: dict[int, BadRecording] = {}

    def add(self, index: int, extracted: Extracted | BadRecording) -> None:
        if isinstance(extracted, BadRecording):
            self._bad[index] = extracted
            return
        source, (speech, fingerprinter) = self.sources[index], extracted
        if reason := why_too_little(speech.seconds):
            self._bad[index] = BadRecording(name_of(source), reason)
        elif fingerprinter.repeats(self.known.recordings + self.added.recordings, speech.seconds):
            self._repeated[index] = name_of(source)
            self.repeats.add(fingerprinter.hash)
        else:
            self.added += replace(speech, recordings=fingerprinter.fingerprint(speech.seconds))
            if self.check:
                self.check.add(source, speech)

    def finish(self) -> None:
        """Drops a new person who has too little speech in all."""
        reason = why_too_little(self.added.seconds, LEAST_ENROLMENT_SECONDS)
        if reason and self.added.seconds and not self.known.seconds:
            self._bad[len(self.sources)] = BadRecording(self.name, reason + " to enrol someone")
            self.added, self.repeats = Speech(), set()

    def errors(self) -> list[BadRecording]:
        """All the bad recordings, unless they merely lack speech and the person has other speech."""
        bad, has_speech = _in_order(self._bad), self.added.seconds or self._repeated
        return [] if has_speech and not any(isinstance(error, Unreadable) for error in bad) else bad

    def refusals(self, enrolled: EnrolmentSet) -> list[BadRecording]:
        """Signs that the speech is not all this person's."""
        return self.check.refusals(enrolled, self.added) if self.check and self.added.seconds else []

    def report(self, speech_seconds: float) -> Enrolment:
        added_seconds = round(self.added.seconds, 2)
        return Enrolment(
            self.name, speech_seconds, added_seconds, _in_order(self._repeated), _in_order(self._bad)
        )


def _in_order(by_index: Mapping[int, Any]) -> list[Any]:
    return [by_index[index] for index in sorted(by_index)]


def pending_enrolments(
    background: Background,
    people: Mapping[str, Any],
    rate: float | None,
    known: Mapping[str, Speech],
    force: bool,
) -> list[PendingEnrolment]:
    """One for each person, from the arguments of ``Roster.enroll_many``."""
    sources, folders = defaultdict[str, list[Source]](list), defaultdict[str, list[Path]](list)
    for name, given in people.items():
        sources[canonical(name)] += recordings_of(given, rate, name)
        items = given if isinstance(given, list | tuple) else [given]
        folders[canonical(name)] += [Path(i) for i in items if isinstance(i, str | Path) and Path(i).is_dir()]

    def pending(name: str) -> PendingEnrolment:
        check = AdditionCheck(name, background, known[name]) if name in known else FolderCheck(folders[name])
        return PendingEnrolment(name, sources[name], known.get(name, Speech()), None if force else check)

    return [pending(name) for name in sources]


def extract_all(
    background: Background, pending: Sequence[PendingEnrolment], channel: int | None, progress: Progress
) -> None:
    """Gives each of them their recordings' speech."""
    extractor = replace(Extractor.of(background), keeps_pauses=False)

    def extract(source: Source) -> Extracted:
        fingerprinter = Fingerprinter()
        return extractor.of_chunks(fingerprinter.follow(Stream(source, RATE, channel))), fingerprinter

    jobs = [(person, index) for person in pending for index in _largest_first(person.sources)]
    outcomes = attempt_each(extract, [person.sources[index] for person, index in jobs], "Enrolling", progress)
    for (person, index), extracted in zip(jobs, outcomes, strict=True):
        person.add(index, extracted)
    for person in pending:
        person.finish()


def _largest_first(sources: Sequence[Source]) -> list[int]:
    """Of several copies of a recording the first is kept, and the largest has lost the least."""

    def size(source: Source) -> int:
        with suppress(OSError, ValueError):  # decoding reports it
            return source.stat().st_size if isinstance(source, Path) else int(np.size(source.values))
        return 0

    return sorted(range(len(sources)), key=lambda index: -size(sources[index]))
