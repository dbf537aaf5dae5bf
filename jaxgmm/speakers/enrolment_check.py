"""Noticing speech that is not the named person's, before it is added: it cannot be taken out again."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxgmm.speakers.audio import BadRecording, Source, name_of
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT
from jaxgmm.speakers.enrolment_set import EnrolmentSet

OVERRIDE = "force=True"
# Nominal false-accept rates: for all that is added at once, and for one part among many, each of which is a
# chance to refuse wrongly. They are high, since refusing a person's own speech is the commoner fault.
WHOLE_RATE, PART_RATE = 0.1, 0.4
LEAST_SECONDS, LEAST_PART_SECONDS = 1.0, 2.0  # less speech says too little


class EnrolmentCheck:
    """Follows one person's new recordings, for signs that they are not all that person's.

    Someone who is ``known`` has each recording verified against that speech. For someone new, the sub-folders
    of each of their ``folders`` are verified against each other.
    """

    def __init__(
        self, name: str, background: Background, known: Speech | None, folders: Sequence[Path]
    ) -> None:
        self._name, self._background = name, background
        self._alone = EnrolmentSet(background, {name: known}) if known else None
        self._sub_folders: dict[Path, dict[Path, Speech]] = {folder: {} for folder in folders}
        self._strays: list[str] = []

    def add(self, source: Source, speech: Speech) -> None:
        if self._alone:
            self._strays += [name_of(source)] if _rejects_part(self._alone, speech) else []
            return
        for folder, parts in self._sub_folders.items():
            if isinstance(source, Path) and source.is_relative_to(folder):
                part = folder.joinpath(*source.parent.relative_to(folder).parts[:1])
                parts[part] = parts.get(part, Speech()) + speech
                return

    def refusals(self, enrolled: EnrolmentSet, added: Speech) -> list[BadRecording]:
        """Why all that was ``added`` should not be enrolled."""
        if self._alone and added.seconds >= LEAST_SECONDS:
            if other := self._other_speaker(enrolled, added):
                return [_refusal(self._name, f"the new speech sounds like {other}")]
            if not self._alone.accepts([added], WHOLE_RATE, default=True).item():
                return [_refusal(self._name, f"the new speech does not sound like {self._name}")]
        refusals = [_refusal(name, f"does not sound like {self._name}") for name in sorted(self._strays)]
        for folder, parts in self._sub_folders.items():
            if pair := different_people(self._background, parts):
                finding = "{} and {} sound like different people".format(*pair)
                refusals.append(_refusal(str(folder), finding, "enrol each under their own name"))
        return refusals

    def _other_speaker(self, enrolled: EnrolmentSet, added: Speech) -> str | None:
        """Someone else on the roster whose speech it is, unless theirs is a second name for this voice."""
        (found,) = enrolled.identify([added], FALSE_ACCEPT, ranks=False)
        # Two names for one voice score about alike. Someone who only resembles the speaker scores far less.
        least = max(found.threshold or 0, (found.score or 0) / 2)
        is_other = found.speaker != self._name and found.decision_scores.get(self._name, 0) < least
        return found.speaker if is_other else None


def different_people(background: Background, parts: Mapping[Path, Speech]) -> tuple[Path, Path] | None:
    """Two of these folders that are plainly not one person's chapters, if there are any."""
    if len(parts) < 2:
        return None
    longest = max(parts, key=lambda part: parts[part].seconds)
    alone = EnrolmentSet(background, {"": parts[longest]})
    others = (part for part in parts if part != longest and _rejects_part(alone, parts[part]))
    return next(((longest, other) for other in others), None)


def _rejects_part(alone: EnrolmentSet, part: Speech) -> bool:
    return part.seconds >= LEAST_PART_SECONDS and not alone.accepts([part], PART_RATE, default=True).item()


def _refusal(subject: str, finding: str, remedy: str = "check the name") -> BadRecording:
    return BadRecording(subject, f"{finding}; {remedy}, or enrol it anyway with {OVERRIDE}")
