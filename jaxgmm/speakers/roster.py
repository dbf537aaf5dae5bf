"""Enrolled people, and who among them is speaking."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from pathlib import Path
from typing import Any

import jaxgmm
from jaxgmm.speakers import audio, roster_file
from jaxgmm.speakers.answers import Enrolment, Identification, Verification
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.audio.corpus import canonical, recordings_of
from jaxgmm.speakers.enrolment import Intake, Offer, mostly_narrowband, take_in
from jaxgmm.speakers.gallery import Gallery
from jaxgmm.speakers.listening import Narrowband, Speech, hear, listen, silence
from jaxgmm.speakers.model.background import Background, Band, packaged_background
from jaxgmm.speakers.model.calibration import FALSE_ACCEPT, Calibration, check_rate
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER, ScorerChoice
from jaxgmm.speakers.names import check_names, known_name
from jaxgmm.speakers.provenance import Provenance, inventory
from jaxgmm.speakers.work import BadRecordings, Progress, attempt_each, quiet
from jaxgmm.storage import PathLike

SHORTEST_STRETCH = 0.5
# Held only while a change is applied. It is shared, since a roster with its own could not be copied.
_CHANGING = threading.Lock()


class Roster:
    """People adapted from one background model.

    A recording is a path, a pair ``(samples, rate)``, or samples with ``rate=``. Samples have the shape
    (samples,) or (samples, channels).

    Args:
        background: a ``Background`` or its file; by default the packaged one.
        scorer: a name or an instance of a registered scorer; by default ``cohort``.
        telephone: use only the band below 4 kHz. By default, so if most of the first recordings need it.
    """

    _fallback: Band | None = None  # the telephone band, until the first enrolment settles which to use

    def __init__(
        self,
        background: Background | PathLike | None = None,
        scorer: str | jaxgmm.Scorer | None = None,
        telephone: bool | None = None,
    ) -> None:
        if not isinstance(background, Background):
            background = packaged_background() if background is None else Background.load(background)
        band = background.telephone if telephone else background.wide or background.telephone
        self._gallery = Gallery(band, ScorerChoice.of(scorer or DEFAULT_SCORER), {})
        self._provenance = Provenance()
        self._fallback = background.telephone if telephone is None else None

    @classmethod
    def _of(cls, gallery: Gallery, provenance: Provenance) -> "Roster":
        roster = cls.__new__(cls)
        roster._gallery, roster._provenance = gallery, provenance
        return roster

    @classmethod
    def load(cls, path: PathLike) -> "Roster":
        gallery = roster_file.read(path)
        return cls._of(gallery, Provenance(loaded=inventory(gallery.people)))

    def save(self, path: PathLike, progress: Progress = quiet, *, overwrite: bool = False) -> None:
        """Write the roster. Where others write too, use ``editing``.

        Unless ``overwrite``, it replaces only a roster, and only if no speech would be lost that was not
        removed from this one, and none would return that has been removed from the file.
        """
        with roster_file.locked(path):
            gallery = self._gallery
            held = inventory(gallery.people)
            if not overwrite and (on_disk := roster_file.inventory_to_replace(path)) is not None:
                self._provenance.check(path, held, on_disk)
            roster_file.write(path, gallery, progress)
            with _CHANGING:
                self._provenance = self._provenance.after_saving(path, held)

    @classmethod
    @contextmanager
    def editing(
        cls, path: PathLike, new: "Roster | None" = None, progress: Progress = quiet
    ) -> Iterator["Roster"]:
        """Load a roster, or begin with ``new`` if there is none, and save it unless the block raises.

        Other editors of the file wait meanwhile, so that no change is lost.
        """
        target = Path(path).resolve()  # the block may change the working directory
        with roster_file.locked(path):
            roster = new if new is not None and not target.exists() else cls.load(path)
            yield roster
            roster.save(target, progress)

    @property
    def band(self) -> Band:
        return self._gallery.band

    @property
    def names(self) -> list[str]:
        return list(self._gallery.people)

    @property
    def scorer(self) -> jaxgmm.Scorer:
        return self._gallery.scorer.create()

    @scorer.setter
    def scorer(self, scorer: str | jaxgmm.Scorer) -> None:
        choice = ScorerChoice.of(scorer)
        with _CHANGING:
            self._gallery = Gallery(self.band, choice, self._gallery.people)

    def __len__(self) -> int:
        return len(self._gallery.people)

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self._gallery.people

    def _known(self, name: str) -> str:
        return known_name(name, self._gallery.people)

    def _speech(self, name: str) -> Speech:
        return self._gallery.people[self._known(name)].speech

    def speech_seconds(self, name: str) -> float:
        return self.band.seconds(self._speech(name).sums)

    def recordings(self, name: str) -> int:
        return len(self._speech(name).recordings)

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
        Unless ``force``, so does speech that sounds like someone other than the person it is added to, and a
        folder whose sub-folders are plainly different people.
        """
        gallery, fallback = self._gallery, self._fallback
        check_names(people, gallery.people)
        offers: dict[str, Offer] = {}
        for name, given in people.items():
            offers.setdefault(canonical(name), Offer()).extend(given, rate, name)
        known = {} if replace else gallery.people
        intakes = take_in(gallery.band, offers, known, force, progress)
        if fallback is not None and mostly_narrowband(intakes):
            intakes = take_in(fallback, offers, known, force, progress)
        if (errors := [error for intake in intakes for error in intake.bad]) and not skip_bad:
            raise BadRecordings(errors)
        if errors := [error for intake in intakes for error in intake.mixups(gallery)]:
            raise BadRecordings(errors)
        with _CHANGING:
            self._admit(intakes, gallery)
        return [i.report(self.speech_seconds(i.name) if i.name in self else 0.0) for i in intakes]

    def _admit(self, intakes: Sequence[Intake], checked_against: Gallery) -> None:
        people, news = self._gallery.people, [intake for intake in intakes if intake.added_seconds]
        check_names([intake.name for intake in news], people)
        for intake in news:
            settled = self._fallback is None and intake.band is not self.band
            if settled or people.get(intake.name) is not checked_against.people.get(intake.name):
                raise ValueError(
                    f"another thread changed the roster while {intake.name!r} was being enrolled"
                )
        replaced = {i.name: people[i.name] for i in news if i.name in people and not i.known}
        repeats = frozenset((intake.name, key) for intake in intakes for key in intake.repeats)
        self._provenance = self._provenance.after_erasing(inventory(replaced)).after_repeats(repeats)
        if news:
            grown = {i.name: i.known + i.added if i.known else i.added for i in news}
            self._gallery, self._fallback = self._gallery.holding(people | grown, news[0].band), None

    def remove(self, name: str) -> None:
        with _CHANGING:
            people, gone = dict(self._gallery.people), self._known(name)
            self._provenance = self._provenance.after_erasing(inventory({gone: people.pop(gone)}))
            self._gallery = self._gallery.holding(people)

    def select(self, names: Sequence[str]) -> "Roster":
        """The roster that enrolling only these people would have given. It erases nobody from a file."""
        people = {name: self._gallery.people[name] for name in map(self._known, names)}
        roster = self._of(self._gallery.holding(people), self._provenance)
        roster._fallback = self._fallback
        return roster

    def calibrate(self, progress: Progress = quiet) -> Calibration:
        """Measure the threshold now, and not when it is first needed."""
        return self._gallery.calibrate(progress)

    def resembles(self, name: str) -> list[str]:
        """The others who score nearly as well on this person's enrolment speech as on their own."""
        name = self._known(name)
        found = self.judge(sum(map(Speech, self._speech(name).probes.values()), silence(self.band)))
        return [
            other for other, s in found.scores.items() if other != name and s >= self.calibrate().resemblance
        ]

    def judge(self, speech: Speech, false_accept: float = FALSE_ACCEPT) -> Identification:
        """Identify speech that ``listening.listen`` has already reduced to its sums."""
        check_rate(false_accept)
        return self._gallery.judge(speech, false_accept)

    def _ready(self, false_accept: float) -> None:
        check_rate(false_accept)
        self.calibrate()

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
            yield (
                heard
                if isinstance(heard, BadRecording)
                else self._gallery.judge(heard, false_accept, len(sources))
            )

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
                found = self._gallery.judge(
                    hear(self.band, stream, [samples]), false_accept, 1 + done // size
                )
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
