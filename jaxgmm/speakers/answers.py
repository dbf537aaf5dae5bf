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
        score: that of ``best``, who is named exactly when it reaches ``threshold``. By default it is on
            the scale of a cosine.
        threshold: what an impostor's score reaches at the false-accept rate, for this clip and this roster.
        speech_seconds: how much speech was found.
        reason: why there is no name.
        scores: everyone's, by the roster's scorer. By default they do not depend on who else is enrolled.
        start, end: the time in seconds, for one segment of a long recording.
        decision_scores: everyone's, on the scale of ``score``. They differ from ``scores`` only if the roster
            has another scorer than its background was calibrated with.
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
    decision_scores: dict[str, float] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Verification:
    """Whether a recording is ``name``: it is accepted exactly when ``identify`` would give that name.

    It is true or false as ``accepted`` is.

    Attributes:
        name: the claimed identity.
        accepted: the decision.
        score, threshold: that person's score, and what the closest person's had to reach.
        speech_seconds: how much speech was found.
        reason: why it was rejected.
    """

    name: str
    accepted: bool
    score: float | None
    threshold: float | None
    speech_seconds: float
    reason: str | None = None

    @classmethod
    def of(cls, name: str, found: Identification) -> "Verification":
        reason = found.reason if found.speaker in (None, name) else "sounds like someone else on the roster"
        score = found.decision_scores.get(name)
        return cls(name, found.speaker == name, score, found.threshold, found.speech_seconds, reason)

    def __bool__(self) -> bool:
        return self.accepted


@dataclass(frozen=True)
class Enrolment:
    """What enrolling did for one person.

    Attributes:
        name: theirs, as the roster has it.
        speech_seconds: all that the roster now has of them; 0 if every recording was skipped.
        added_seconds: the part that is new.
        repeated: recordings that were already enrolled, and so were not counted again.
        skipped: recordings that were left out: those without speech, and with ``skip_bad`` unreadable ones.
    """

    name: str
    speech_seconds: float
    added_seconds: float
    repeated: list[str]
    skipped: list[BadRecording]


class Turn(NamedTuple):
    """One person's speech in a recording.

    Attributes:
        start, end: in seconds.
        speaker: their name, or a label such as "unknown-1".
    """

    start: float
    end: float
    speaker: str
