"""What a roster reports."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxgmm.speakers.audio import BadRecording


@dataclass(frozen=True)
class Identification:
    """Who is speaking.

    Attributes:
        speaker: the name, or None for unknown.
        best: the closest enrolled name; None, like the score and the threshold, with too little speech.
        score: that of ``best``, who is named if it reaches ``threshold``.
        reason: why there is no name.
        scores: everyone's score, which by default does not depend on who else is enrolled.
        start, end: the time in seconds, for one stretch of a long recording.
    """

    speaker: str | None
    best: str | None
    score: float | None
    threshold: float | None
    speech_seconds: float
    reason: str | None = None
    scores: dict[str, float] = field(default_factory=dict, repr=False)
    start: float | None = None
    end: float | None = None


@dataclass(frozen=True)
class Verification:
    """Whether a recording is ``name``: it is accepted exactly when ``identify`` would give that name."""

    name: str
    accepted: bool
    score: float | None
    threshold: float | None
    speech_seconds: float
    reason: str | None = None

    @classmethod
    def of(cls, name: str, found: Identification) -> "Verification":
        reason = found.reason if found.best in (None, name) else "sounds more like someone else on the roster"
        score = found.scores.get(name)
        return cls(name, found.speaker == name, score, found.threshold, found.speech_seconds, reason)

    def __bool__(self) -> bool:
        return self.accepted


@dataclass(frozen=True)
class Enrolment:
    """What enrolling did for one person.

    Attributes:
        speech_seconds: all that the roster now has of them; 0 if every recording was skipped.
        added_seconds: the part that is new.
        repeated: recordings that were already enrolled, and so were not counted again.
        skipped: bad recordings that were left out.
    """

    name: str
    speech_seconds: float
    added_seconds: float
    repeated: list[str]
    skipped: list[BadRecording]


class Turn(NamedTuple):
    """One person's speech from ``start`` to ``end``, in seconds."""

    start: float
    end: float
    speaker: str
