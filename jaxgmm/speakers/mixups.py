"""Noticing speech that is not the named person's, before it is added: it cannot be taken out again."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.gallery import Gallery
from jaxgmm.speakers.model.background import Background
from jaxgmm.speakers.model.calibration import FALSE_ACCEPT
from jaxgmm.speakers.model.likeness import likeness
from jaxgmm.speakers.model.speech import Speech

OVERRIDE = "force=True"
OWN_VOICE = 0.35  # the least likeness of all that is added at once
PLAINLY_ANOTHER = 0.2  # and of one part among many, each of which is a chance to refuse wrongly
LEAST_SECONDS, LEAST_PART_SECONDS = 1.0, 2.0  # less speech says too little


def plainly_differs(background: Background, voice: Speech, part: Speech) -> bool:
    return part.seconds >= LEAST_PART_SECONDS and likeness(background, voice, part) < PLAINLY_ANOTHER


def wrong_person(gallery: Gallery, name: str, added: Speech) -> BadRecording | None:
    """Why this speech should not be added to an enrolled person, if there is a reason."""
    if added.seconds < LEAST_SECONDS:
        return None
    (found,) = gallery.by_default.judge([added], FALSE_ACCEPT)
    if found.speaker not in (None, name) and found.scores.get(name, np.inf) < (found.threshold or 0):
        return refusal(name, f"the new speech sounds like {found.speaker}")
    if likeness(gallery.background, gallery.people[name].speech, added) < OWN_VOICE:
        return refusal(name, f"the new speech does not sound like {name}")
    return None


def several_people(background: Background, folder: Path, parts: Mapping[Path, Speech]) -> BadRecording | None:
    """Sub-folders may be one person's chapters, or a person each."""
    longest = max(parts, key=lambda part: parts[part].frames)
    for part in parts:
        if part != longest and plainly_differs(background, parts[longest], parts[part]):
            finding = f"{longest} and {part} sound like different people"
            return refusal(str(folder), finding, "enrol each under their own name")
    return None


def refusal(subject: str, finding: str, remedy: str = "check the name") -> BadRecording:
    return BadRecording(subject, f"{finding}; {remedy}, or enrol it anyway with {OVERRIDE}")
