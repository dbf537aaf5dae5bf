"""Noticing speech that is not the named person's, before it is added: it cannot be taken out again.

Both checks are given each new recording by ``add``, and then report by ``refusals``.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxgmm.speakers.audio import BadRecording, Source, name_of
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.speech import Speech, shared_band
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT
from jaxgmm.speakers.enrolment_set import EnrolmentSet

OVERRIDE = "force=True"
# Nominal false-accept rates: for all that is added at once, and for one part among many, each of which is a
# chance to refuse wrongly. They are high, since refusing a person's own speech is the commoner fault.
WHOLE_RATE, PART_RATE = 0.15, 0.4
LEAST_SECONDS = 1.0  # less speech says too little
NO_SHARED_BAND = "the new speech is narrowband, and there is no model of theirs in that band to check it by"


class AdditionCheck:
    """Verifies someone's new recordings against the speech that is ``known`` of them."""

    def __init__(self, name: str, background: Background, known: Speech) -> None:
        self._name, self._alone, self._strays = name, EnrolmentSet(background, {name: known}), list[str]()

    def add(self, source: Source, speech: Speech) -> None:
        if _rejects_part(self._alone, speech):
            self._strays.append(name_of(source))

    def refusals(self, enrolled: EnrolmentSet, added: Speech) -> list[BadRecording]:
        """Why all that was ``added`` should not be enrolled."""
        if not shared_band(added, self._alone.people[self._name]):
            return [_refusal(self._name, NO_SHARED_BAND, "enrol some wideband speech first")]
        if added.seconds >= LEAST_SECONDS:
            if other := self._other_speaker(enrolled, added):
                return [_refusal(self._name, f"the new speech sounds like {other}")]
            if self._alone.rejects(added, WHOLE_RATE):
                return [_refusal(self._name, f"the new speech does not sound like {self._name}")]
        return [_refusal(name, f"does not sound like {self._name}") for name in sorted(self._strays)]

    def _other_speaker(self, enrolled: EnrolmentSet, added: Speech) -> str | None:
        """Someone else on the roster whose speech it is, unless theirs is a second name for this voice."""
        found = enrolled.decide(enrolled.compare([added])[0], added.seconds, FALSE_ACCEPT)
        # Two names for one voice score about alike. Someone who only resembles the speaker scores far less.
        least = max(found.threshold or 0, (found.score or 0) / 2)
        is_other = found.speaker != self._name and found.decision_scores.get(self._name, 0) < least
        return found.speaker if is_other else None


class FolderCheck:
    """Verifies the sub-folders of each of a new person's ``folders`` against each other."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._sub_folders = {folder: defaultdict[Path, Speech](Speech) for folder in folders}

    def add(self, source: Source, speech: Speech) -> None:
        for folder, parts in self._sub_folders.items():
            if isinstance(source, Path) and source.is_relative_to(folder):
                parts[folder.joinpath(*source.parent.relative_to(folder).parts[:1])] += speech
                return

    def refusals(self, enrolled: EnrolmentSet, added: Speech) -> list[BadRecording]:
        finding, remedy = "{} and {} sound like different people", "enrol each under their own name"
        return [
            _refusal(str(folder), finding.format(*pair), remedy)
            for folder, parts in self._sub_folders.items()
            if (pair := different_people(enrolled.background, parts))
        ]


def different_people(background: Background, parts: Mapping[Path, Speech]) -> tuple[Path, Path] | None:
    """Two of these folders that are plainly not one person's chapters, if there are any."""
    if len(parts) < 2:
        return None
    longest = max(parts, key=lambda part: parts[part].seconds)
    alone = EnrolmentSet(background, {"": parts[longest]})
    others = (part for part in parts if part != longest and _rejects_part(alone, parts[part]))
    return next(((longest, other) for other in others), None)


def _rejects_part(alone: EnrolmentSet, part: Speech) -> bool:
    return part.seconds >= LEAST_SECONDS and alone.rejects(part, PART_RATE)


def _refusal(subject: str, finding: str, remedy: str = "check the name") -> BadRecording:
    return BadRecording(subject, f"{finding}; {remedy}, or enrol it anyway with {OVERRIDE}")
