"""Turning people's recordings into what a roster keeps of them."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jaxgmm.speakers.answers import Enrolment
from jaxgmm.speakers.audio import BadRecording, Source, name_of
from jaxgmm.speakers.background import Band
from jaxgmm.speakers.listening import Narrowband, Speech, listen, shortfall, silence
from jaxgmm.speakers.work import Progress, attempt_each

LEAST_ENROLMENT_SECONDS = 1.0
ENOUGH_SECONDS = 20
LONGEST_NAME = 200


@dataclass
class Intake:
    """One person's speech, as their recordings are added to it."""

    name: str
    band: Band
    speech: Speech
    added_seconds: float = 0.0
    repeated: list[str] = field(default_factory=list)
    bad: list[BadRecording] = field(default_factory=list)

    def add(self, source: Source, heard: Speech | BadRecording) -> None:
        if isinstance(heard, BadRecording):
            self.bad.append(heard)
        elif reason := shortfall(self.band.seconds(heard.sums)):
            self.bad.append(BadRecording(name_of(source), reason))
        elif heard.recordings <= self.speech.recordings:
            self.repeated.append(name_of(source))
        else:
            self.speech += heard
            self.added_seconds += self.band.seconds(heard.sums)

    def finish(self) -> None:
        """Drops a person who has too little speech in all."""
        reason = shortfall(self.band.seconds(self.speech.sums), LEAST_ENROLMENT_SECONDS)
        if reason and self.added_seconds:
            self.bad.append(BadRecording(self.name, reason + " to enrol someone"))
            self.added_seconds = 0.0


def take_in(
    band: Band, recordings: Mapping[str, Sequence[Source]], known: Mapping[str, Speech], progress: Progress
) -> list[Intake]:
    """Each person's new recordings, added to what is ``known`` of them."""
    intakes = {name: Intake(name, band, known.get(name) or silence(band)) for name in recordings}
    jobs = [(name, source) for name, sources in recordings.items() for source in sources]

    def listen_to(job: tuple[str, Source]) -> Speech:
        # Calibration holds one stretch out, so it needs two even from a person's only recording.
        alone = job[0] not in known and len(recordings[job[0]]) == 1
        return listen(band, job[1], fewest=2 if alone else 1)

    for (name, source), heard in zip(jobs, attempt_each(listen_to, jobs, "Enrolling", progress), strict=True):
        intakes[name].add(source, heard)
    for intake in intakes.values():
        intake.finish()
    return list(intakes.values())


def mostly_narrowband(intakes: Sequence[Intake]) -> bool:
    narrow = sum(isinstance(error, Narrowband) for intake in intakes for error in intake.bad)
    return narrow > sum(len(intake.speech.recordings) for intake in intakes)


def check_name(name: str) -> None:
    unprintable = any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name)
    if unprintable or not name.strip() or len(name) > LONGEST_NAME:
        raise ValueError(f"a name must be 1 to {LONGEST_NAME} printable characters; got {name!r}")


def advice(enrolment: Enrolment, recordings: int, resembles: Sequence[str]) -> str | None:
    """What more to record, if anything."""
    if enrolment.speech_seconds < ENOUGH_SECONDS:
        return f"record about {round(ENOUGH_SECONDS - enrolment.speech_seconds) or 1} s more speech"
    if resembles:
        return "record more, or remove one name if both are one person"
    return "add a recording from another day or room" if recordings == 1 else None
