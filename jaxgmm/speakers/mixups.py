"""Noticing speech that is not the named person's, before it is added: it cannot be taken out again."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.gallery import Gallery
from jaxgmm.speakers.listening import Speech
from jaxgmm.speakers.model.background import Band
from jaxgmm.speakers.model.calibration import FALSE_ACCEPT, calibrate
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER, Matcher
from jaxgmm.speakers.work import quiet

OVERRIDE = "force=True"
# Shares of the span from an average voice's score to the person's own.
OWN_VOICE = 0.55  # for all that is added at once
PLAINLY_ANOTHER = 0.2  # for one part among many, each of which is a chance to refuse wrongly
HALF_KNOWN_SECONDS = 3.5  # a person enrolled on little speech is poorly known, so less is asked of a match
LEAST_SECONDS, LEAST_PART_SECONDS = 1.0, 2.0  # less speech says too little


class Voice:
    """One person, as a test of other speech. Nobody else on the roster, nor its scorer, has a say."""

    def __init__(self, band: Band, speech: Speech) -> None:
        self._band, scorer = band, DEFAULT_SCORER.create()
        self._calibration = calibrate(band, scorer, [speech], quiet)
        self._matcher = Matcher(band, scorer, [band.adapted_means(speech.sums)])
        self._known = 1 / (1 + HALF_KNOWN_SECONDS / band.seconds(speech.sums))

    def _share(self, sums: np.ndarray) -> float:
        return self._calibration.share(float(self._matcher.scores(sums)[0])) / self._known

    def differs(self, sums: np.ndarray) -> bool:
        return self._share(sums) < OWN_VOICE

    def plainly_differs(self, sums: np.ndarray) -> bool:
        return self._band.seconds(sums) >= LEAST_PART_SECONDS and self._share(sums) < PLAINLY_ANOTHER


def wrong_person(gallery: Gallery, name: str, voice: Voice, added: Speech) -> BadRecording | None:
    """Why this speech should not be added to an enrolled person, if there is a reason."""
    if gallery.band.seconds(added.sums) < LEAST_SECONDS:
        return None
    found = gallery.judge(added, FALSE_ACCEPT)
    if found.speaker not in (None, name) and found.scores[name] < (found.threshold or 0):
        return refusal(name, f"the new speech sounds like {found.speaker}")
    if voice.differs(added.sums):
        return refusal(name, f"the new speech does not sound like {name}")
    return None


def several_people(band: Band, folder: Path, parts: Mapping[Path, Speech]) -> BadRecording | None:
    """Sub-folders may be one person's chapters, or a person each."""
    longest = max(parts, key=lambda part: band.seconds(parts[part].sums))
    others = [part for part in parts if part != longest and _can_judge(band, parts[part])]
    if not others or not _can_judge(band, parts[longest]):
        return None
    voice = Voice(band, parts[longest])
    for part in others:
        if voice.plainly_differs(parts[part].sums):
            finding = f"{longest} and {part} sound like different people"
            return refusal(str(folder), finding, "enrol each under their own name")
    return None


def _can_judge(band: Band, speech: Speech) -> bool:
    return band.seconds(speech.sums) >= LEAST_PART_SECONDS


def refusal(subject: str, finding: str, remedy: str = "check the name") -> BadRecording:
    return BadRecording(subject, f"{finding}; {remedy}, or enrol it anyway with {OVERRIDE}")
