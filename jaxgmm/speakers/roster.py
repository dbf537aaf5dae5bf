"""Enrolled people, and who among them is speaking."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from pathlib import Path
from typing import Any

import numpy as np

import jaxgmm
from jaxgmm.speakers import audio, roster_file
from jaxgmm.speakers.answers import Enrolment, Identification, Verification
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.background import Background, Band, packaged_background
from jaxgmm.speakers.calibration import FALSE_ACCEPT, Calibration, calibrate, check_rate
from jaxgmm.speakers.corpus import canonical, recordings_of
from jaxgmm.speakers.enrolment import LEAST_ENROLMENT_SECONDS, Intake, check_name, mostly_narrowband, take_in
from jaxgmm.speakers.listening import Narrowband, Speech, hear, listen, shortfall, silence
from jaxgmm.speakers.matching import DEFAULT_SCORER, Matcher, ScorerChoice
from jaxgmm.speakers.work import BadRecordings, Progress, attempt_each, quiet
from jaxgmm.storage import PathLike

SHORTEST_STRETCH = 0.5


class Roster:
    """People adapted from one background model.

    A recording is a path, a pair ``(samples, rate)``, or samples with ``rate=``. Samples have the shape
    (samples,) or (samples, channels).

    Args:
        background: a ``Background`` or its file; by default the packaged one.
        scorer: a name or an instance of a registered scorer; by default ``cohort``.
        telephone: use only the band below 4 kHz. By default, so if most of the first recordings need it.
    """

    _fallback: Band | None  # the telephone band, until the first enrolment settles which to use

    def __init__(
        self,
        background: Background | PathLike | None = None,
        scorer: str | jaxgmm.Scorer | None = None,
        telephone: bool | None = None,
    ) -> None:
        if not isinstance(background, Background):
            background = packaged_background() if background is None else Background.load(background)
        band = background.telephone if telephone else background.wide or background.telephone
        self._adopt(roster_file.Contents(band, ScorerChoice.of(scorer or DEFAULT_SCORER), {}, None))
        self._fallback = background.telephone if telephone is None else None

    def _adopt(self, contents: roster_file.Contents) -> None:
        self.band, self._scorer, self._people, self._calibration = contents
        self._matcher: Matcher | None = None
        self._fallback = None

    def _update(self, band: Band, people: Mapping[str, Speech]) -> None:
        self._adopt(roster_file.Contents(band, self._scorer, dict(sorted(people.items())), None))

    @classmethod
    def load(cls, path: PathLike) -> "Roster":
        roster = cls.__new__(cls)
        roster._adopt(roster_file.read(path))
        return roster

    def save(self, path: PathLike, progress: Progress = quiet) -> None:
        """Write the roster, over nothing but another roster. Where others write too, use ``editing``."""
        with roster_file.locked(path):
            if Path(path).exists():
                roster_file.read(path)
            self._write(path, progress)

    def _write(self, path: PathLike, progress: Progress) -> None:
        calibration = self.calibrate(progress) if self._people else None
        roster_file.write(path, roster_file.Contents(self.band, self._scorer, self._people, calibration))

    @classmethod
    @contextmanager
    def editing(
        cls, path: PathLike, new: "Roster | None" = None, progress: Progress = quiet
    ) -> Iterator["Roster"]:
        """Load a roster, or begin with ``new`` if there is none, and save it unless the block raises.

        Other editors of the file wait meanwhile, so that no change is lost.
        """
        with roster_file.locked(path):
            roster = new if new is not None and not Path(path).exists() else cls.load(path)
            yield roster
            roster._write(path, progress)

    @property
    def names(self) -> list[str]:
        return list(self._people)

    @property
    def scorer(self) -> jaxgmm.Scorer:
        return self._scorer.create()

    @scorer.setter
    def scorer(self, scorer: str | jaxgmm.Scorer) -> None:
        self._scorer, self._matcher, self._calibration = ScorerChoice.of(scorer), None, None

    def __len__(self) -> int:
        return len(self._people)

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self._people

    def _known(self, name: str) -> str:
        if name not in self:
            raise ValueError(f"nobody named {name!r} is enrolled")
        return canonical(name)

    def speech_seconds(self, name: str) -> float:
        return self.band.seconds(self._people[self._known(name)].sums)

    def recordings(self, name: str) -> int:
        return len(self._people[self._known(name)].recordings)

    def enroll(self, name: str, recordings: Any, rate: float | None = None, **options: Any) -> Enrolment:
        """``enroll_many`` for one person, from a recording, a folder or a list."""
        return self.enroll_many({name: recordings}, rate, **options)[0]

    def enroll_many(
        self,
        people: Mapping[str, Any],
        rate: float | None = None,
        *,
        replace: bool = False,
        skip_bad: bool = False,
        force: bool = False,
        progress: Progress = quiet,
    ) -> list[Enrolment]:
        """Enrol each name's recordings; with ``replace``, in place of what the roster has of that person.

        Unless ``skip_bad``, any bad recording raises ``BadRecordings``, naming them all, and nothing changes.
        Unless ``force``, so does more speech for one person that is plainly another's on the roster.
        """
        sources: dict[str, list[audio.Source]] = {}
        for name, given in people.items():
            check_name(name)
            sources.setdefault(canonical(name), []).extend(recordings_of(given, rate, name))
        band, known = self.band, {} if replace else self._people
        intakes = take_in(band, sources, known, progress)
        if self._fallback is not None and mostly_narrowband(intakes):
            band = self._fallback
            intakes = take_in(band, sources, known, progress)
        if (errors := [error for intake in intakes for error in intake.bad]) and not skip_bad:
            raise BadRecordings(errors)
        if not force and (errors := [error for i in intakes if (error := self._mistaken(i, known))]):
            raise BadRecordings(errors)
        if additions := {intake.name: intake.speech for intake in intakes if intake.added_seconds}:
            self._update(band, self._people | additions)
        totals = [self.speech_seconds(i.name) if i.name in self else 0.0 for i in intakes]
        return [
            Enrolment(i.name, total, round(i.added_seconds, 2), i.repeated, i.bad)
            for i, total in zip(intakes, totals, strict=True)
        ]

    def _mistaken(self, intake: Intake, known: Mapping[str, Speech]) -> BadRecording | None:
        """Speech cannot be taken out of a person again, and a mixed-up person raises everyone's threshold."""
        if intake.name not in known or len(known) < 2 or intake.added_seconds < LEAST_ENROLMENT_SECONDS:
            return None
        found = self.judge(Speech(intake.speech.sums - known[intake.name].sums))
        if found.speaker is None or found.scores[intake.name] >= (found.threshold or 0):
            return None
        if found.scores[found.speaker] < self.calibrate().resemblance:
            return None
        advice = "check the name, or enrol it anyway with --force"
        return BadRecording(intake.name, f"the new speech sounds like {found.speaker}; {advice}")

    def remove(self, name: str) -> None:
        gone = self._known(name)
        self._update(self.band, {other: speech for other, speech in self._people.items() if other != gone})

    def select(self, names: Sequence[str]) -> "Roster":
        """The roster that enrolling only these people would have given."""
        roster = Roster.__new__(Roster)
        roster._scorer = self._scorer
        roster._update(self.band, {name: self._people[name] for name in map(self._known, names)})
        return roster

    def calibrate(self, progress: Progress = quiet) -> Calibration:
        """Measure the threshold now, and not when it is first needed."""
        if not self._people:
            raise ValueError("nobody is enrolled")
        if self._calibration is None:
            self._calibration = calibrate(self.band, self.scorer, list(self._people.values()), progress)
        return self._calibration

    def resembles(self, name: str) -> list[str]:
        """The others who score nearly as well on this person's enrolment speech as on their own."""
        name = self._known(name)
        found = self.judge(sum((Speech(p) for p in self._people[name].probes.values()), silence(self.band)))
        return [
            other for other, s in found.scores.items() if other != name and s >= self.calibrate().resemblance
        ]

    def judge(self, speech: Speech, false_accept: float = FALSE_ACCEPT) -> Identification:
        """Identify speech that ``listening.listen`` has already reduced to its sums."""
        calibration, seconds = self._ready(false_accept), self.band.seconds(speech.sums)
        if reason := shortfall(seconds):
            return Identification(None, None, None, None, seconds, reason)
        if self._matcher is None:
            means = [self.band.adapted_means(person.sums) for person in self._people.values()]
            self._matcher = Matcher(self.band, self.scorer, means)
        values = self._matcher.scores(speech.sums)
        best, score = self.names[int(np.argmax(values))], float(values.max())
        threshold, scores = (
            calibration.threshold(false_accept, seconds),
            dict(zip(self._people, values.tolist(), strict=True)),
        )
        reason = None if score >= threshold else "is not close enough to anyone enrolled"
        return Identification(None if reason else best, best, score, threshold, seconds, reason, scores)

    def _ready(self, false_accept: float) -> Calibration:
        check_rate(false_accept)
        return self.calibrate()

    def identify(
        self, recording: Any, rate: float | None = None, false_accept: float = FALSE_ACCEPT
    ) -> Identification:
        """Who is speaking, if anyone enrolled. About ``false_accept`` of strangers' clips get a name."""
        self._ready(false_accept)
        return self.judge(listen(self.band, audio.as_source(recording, rate)), false_accept)

    def identify_many(
        self,
        recordings: Sequence[Any] | PathLike,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        progress: Progress = quiet,
    ) -> Iterator[Identification | BadRecording]:
        """For each recording in a list or a folder, its answer or why it has none."""
        self._ready(false_accept)
        if isinstance(recordings, str | os.PathLike):
            recordings = recordings_of(recordings)
        sources = [audio.as_source(item, rate, f"array[{index}]") for index, item in enumerate(recordings)]
        for heard in attempt_each(lambda source: listen(self.band, source), sources, "Identifying", progress):
            yield heard if isinstance(heard, BadRecording) else self.judge(heard, false_accept)

    def identify_every(
        self, recording: Any, seconds: float, rate: float | None = None, false_accept: float = FALSE_ACCEPT
    ) -> Iterator[Identification]:
        """An answer, with its ``start`` and ``end``, for each stretch of a long recording, as it is read."""
        self._ready(false_accept)
        if not SHORTEST_STRETCH <= seconds <= audio.MOST_HOURS * 3600:
            raise ValueError(
                f"a stretch must last from {SHORTEST_STRETCH} s to {audio.MOST_HOURS} hours; got {seconds}"
            )
        stream, done = audio.Stream(audio.as_source(recording, rate), self.band.front_end.rate), 0
        size = round(seconds * stream.rate)
        for samples in audio.regroup(stream, size, size // 4):
            try:
                found = self.judge(hear(self.band, stream, [samples]), false_accept)
            except Narrowband as error:
                if stream.source_rate < self.band.front_end.bandwidth_rate:
                    raise
                found = Identification(None, None, None, None, 0.0, error.reason)  # a caller in a broadcast
            yield changed(found, start=done / stream.rate, end=(done + len(samples)) / stream.rate)
            done += len(samples)
        if not done:
            yield changed(self.judge(silence(self.band)), start=0.0, end=0.0)

    def verify(
        self, name: str, recording: Any, rate: float | None = None, false_accept: float = FALSE_ACCEPT
    ) -> Verification:
        """Whether this is ``name`` speaking. The result is true or false, and says why."""
        return Verification.of(self._known(name), self.identify(recording, rate, false_accept))
