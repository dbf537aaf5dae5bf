"""Noticing speech that is not the named person's, before it is added: it cannot be taken out again."""

from collections.abc import Mapping
from pathlib import Path

from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.calibration import FALSE_ACCEPT
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.enrolment_set import EnrolmentSet, Person

OVERRIDE = "force=True"
# Nominal false-accept rates: for all that is added at once, and for one part among many, each of which is a
# chance to refuse wrongly. They are high, since refusing a person's own speech is the commoner fault.
WHOLE_RATE, PART_RATE = 0.1, 0.4
LEAST_SECONDS, LEAST_PART_SECONDS = 1.0, 2.0  # less speech says too little


class EnrolmentCheck:
    """Verification against one person. Nobody else on the roster, nor its scorer, has a say."""

    def __init__(self, background: Background, speech: Speech) -> None:
        self._alone = EnrolmentSet(background, background.scorer, {"": Person(speech)})

    def rejects(self, speech: Speech) -> bool:
        return speech.seconds >= LEAST_SECONDS and not self._alone.accepts([speech], WHOLE_RATE).item()

    def rejects_part(self, part: Speech) -> bool:
        return part.seconds >= LEAST_PART_SECONDS and not self._alone.accepts([part], PART_RATE).item()


def wrong_person(
    enrolled: EnrolmentSet, name: str, check: EnrolmentCheck, added: Speech
) -> BadRecording | None:
    """Why this speech should not be added to an enrolled person, if there is a reason."""
    if added.seconds < LEAST_SECONDS:
        return None
    (found,) = enrolled.identify([added], FALSE_ACCEPT, ranks=False)
    # Two names for one voice score about alike. Someone who only resembles the speaker scores far less.
    least = max(found.threshold or 0, (found.score or 0) / 2)
    if found.speaker not in (None, name) and found.decision_scores.get(name, 0) < least:
        return refusal(name, f"the new speech sounds like {found.speaker}")
    return refusal(name, f"the new speech does not sound like {name}") if check.rejects(added) else None


def different_people(background: Background, parts: Mapping[Path, Speech]) -> tuple[Path, Path] | None:
    """Two of these folders that are plainly not one person's chapters, if there are any."""
    longest = max(parts, key=lambda part: parts[part].frames)
    check = EnrolmentCheck(background, parts[longest])
    return next(
        ((longest, part) for part in parts if part != longest and check.rejects_part(parts[part])), None
    )


def refusal(subject: str, finding: str, remedy: str = "check the name") -> BadRecording:
    return BadRecording(subject, f"{finding}; {remedy}, or enrol it anyway with {OVERRIDE}")
