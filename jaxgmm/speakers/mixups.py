"""Noticing speech that is not the named person's, before it is added: it cannot be taken out again."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.gallery import NOT_CLOSE, Gallery, Person
from jaxgmm.speakers.model.background import Background
from jaxgmm.speakers.model.calibration import FALSE_ACCEPT
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER
from jaxgmm.speakers.model.speech import Speech

OVERRIDE = "force=True"
# The shares of strangers who would pass: with all that is added at once, and with one part among many, each
# of which is a chance to refuse wrongly.
WHOLE_RATE, PART_RATE = 0.025, 0.2
LEAST_SECONDS, LEAST_PART_SECONDS = 1.0, 2.0  # less speech says too little


class Voice:
    """One person, as a test of other speech. Nobody else on the roster, nor its scorer, has a say."""

    def __init__(self, background: Background, speech: Speech) -> None:
        self._alone = Gallery(background, DEFAULT_SCORER, {"them": Person(speech)})

    def differs(self, speech: Speech, rate: float = WHOLE_RATE) -> bool:
        return self._alone.judge([speech], rate)[0].reason == NOT_CLOSE

    def plainly_differs(self, part: Speech) -> bool:
        return part.seconds >= LEAST_PART_SECONDS and self.differs(part, PART_RATE)


def wrong_person(gallery: Gallery, name: str, voice: Voice, added: Speech) -> BadRecording | None:
    """Why this speech should not be added to an enrolled person, if there is a reason."""
    if added.seconds < LEAST_SECONDS:
        return None
    (found,) = gallery.by_default.judge([added], FALSE_ACCEPT)
    if found.speaker not in (None, name) and found.scores.get(name, np.inf) < (found.threshold or 0):
        return refusal(name, f"the new speech sounds like {found.speaker}")
    return refusal(name, f"the new speech does not sound like {name}") if voice.differs(added) else None


def several_people(background: Background, folder: Path, parts: Mapping[Path, Speech]) -> BadRecording | None:
    """Sub-folders may be one person's chapters, or a person each."""
    longest = max(parts, key=lambda part: parts[part].frames)
    voice = Voice(background, parts[longest])
    for part in parts:
        if part != longest and voice.plainly_differs(parts[part]):
            finding = f"{longest} and {part} sound like different people"
            return refusal(str(folder), finding, "enrol each under their own name")
    return None


def refusal(subject: str, finding: str, remedy: str = "check the name") -> BadRecording:
    return BadRecording(subject, f"{finding}; {remedy}, or enrol it anyway with {OVERRIDE}")
