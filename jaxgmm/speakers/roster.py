"""Enrolled people, and who among them is speaking."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import jaxgmm
from jaxgmm.display import Progress, quiet
from jaxgmm.speakers import audio, roster_file
from jaxgmm.speakers.answers import Enrolment, Identification, Verification
from jaxgmm.speakers.audio import RATE, BadRecording
from jaxgmm.speakers.audio.corpus import canonical, recordings_of
from jaxgmm.speakers.enrolment import Intake, Offer, take_in
from jaxgmm.speakers.gallery import Gallery
from jaxgmm.speakers.listening import Listener
from jaxgmm.speakers.model.background import Background, packaged_background
from jaxgmm.speakers.model.calibration import FALSE_ACCEPT, check_rate
from jaxgmm.speakers.model.likeness import ONE_VOICE, likeness
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER, ScorerChoice
from jaxgmm.speakers.model.speech import Speech
from jaxgmm.speakers.names import check_names, known_name
from jaxgmm.speakers.provenance import Provenance, inventory
from jaxgmm.speakers.work import BadRecordings, attempt_each
from jaxgmm.storage import PathLike

SHORTEST_STRETCH = 0.5
CLIPS_A_BATCH = 32  # reading the models costs far more than using them on one more clip
# Held only while a change is applied. It is shared, since a roster with its own could not be copied.
_CHANGING = threading.Lock()


class Roster:
    """People adapted from one background model.

    A recording is a path, a pair ``(samples, rate)``, or samples with ``rate=``. Samples have the shape
    (samples,) or (samples, channels). Channels are averaged, unless ``channel`` picks one, counting from 1.

    Args:
        background: a ``Background`` or its file; by default the packaged one.
        scorer: a name or an instance of a registered scorer; by default ``cosine``.
        telephone: use only the band below 4 kHz. By default each recording is used in the band that it has.
    """

    def __init__(
        self,
        background: Background | PathLike | None = None,
        scorer: str | jaxgmm.Scorer | None = None,
        telephone: bool | None = None,
    ) -> None:
        if not isinstance(background, Background):
            background = packaged_background() if background is None else Background.load(background)
        background = Background(background.telephone) if telephone else background
        self._gallery = Gallery(background, ScorerChoice.of(scorer or DEFAULT_SCORER), {})
        self._provenance = Provenance()

    @classmethod
    def _of(cls, gallery: Gallery, provenance: Provenance) -> "Roster":
        roster = cls.__new__(cls)
        roster._gallery, roster._provenance = gallery, provenance
        return roster

    @classmethod
    def load(cls, path: PathLike) -> "Roster":
        gallery = roster_file.read(path)
        return cls._of(gallery, Provenance(loaded=inventory(gallery.people)))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the roster. Where others write too, use ``editing``.

        Unless ``overwrite``, it replaces only a roster, and only if no speech would be lost that was not
        removed from this one, and none would return that has been removed from the file.
        """
        with roster_file.locked(path):
            gallery = self._gallery
            held = inventory(gallery.people)
            if not overwrite and (on_disk := roster_file.inventory_to_replace(path)) is not None:
                self._provenance.check(path, held, on_disk)
            roster_file.write(path, gallery)
            with _CHANGING:
                self._provenance = self._provenance.after_saving(path, held)

    @classmethod
    @contextmanager
    def editing(cls, path: PathLike, new: "Roster | None" = None) -> Iterator["Roster"]:
        """Load a roster, or begin with ``new`` if there is none, and save it unless the block raises.

        Other editors of the file wait meanwhile, so that no change is lost.
        """
        target = Path(path).resolve()  # the block may change the working directory
        with roster_file.locked(path):
            roster = new if new is not None and not target.exists() else cls.load(path)
            yield roster
            roster.save(target)

    @property
    def background(self) -> Background:
        return self._gallery.background

    @property
    def listener(self) -> Listener:
        """Reduces recordings to what ``judge`` takes."""
        return self._gallery.listener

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
            self._gallery = Gallery(self.background, choice, self._gallery.people)

    def __len__(self) -> int:
        return len(self._gallery.people)

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self._gallery.people

    def _known(self, name: str) -> str:
        return known_name(name, self._gallery.people)

    def _speech(self, name: str) -> Speech:
        return self._gallery.people[self._known(name)].speech

    def speech_seconds(self, name: str) -> float:
        return self._speech(name).seconds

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
        channel: int | None = None,
        progress: Progress = quiet,
    ) -> list[Enrolment]:
        """Enrol each name's recordings; with ``replace``, in place of what the roster has of that person.

        Unless ``skip_bad``, any bad recording raises ``BadRecordings``, naming them all, and nothing changes.
        Unless ``force``, so does speech that sounds like someone other than the person it is added to, and a
        folder whose sub-folders are plainly different people.
        """
        gallery = self._gallery
        check_names(people, gallery.people)
        offers: dict[str, Offer] = {}
        for name, given in people.items():
            offers.setdefault(canonical(name), Offer()).extend(given, rate, name)
        known = {} if replace else gallery.people
        intakes = take_in(gallery.background, offers, known, force, channel, progress)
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
            if people.get(intake.name) is not checked_against.people.get(intake.name):
                raise ValueError(
                    f"another thread changed the roster while {intake.name!r} was being enrolled"
                )
        replaced = {i.name: people[i.name] for i in news if i.name in people and not i.known}
        repeats = frozenset((intake.name, key) for intake in intakes for key in intake.repeats)
        self._provenance = self._provenance.after_erasing(inventory(replaced)).after_repeats(repeats)
        if news:
            grown = {i.name: i.known + i.added if i.known else i.added for i in news}
            self._gallery = self._gallery.holding(people | grown)

    def remove(self, name: str) -> None:
        with _CHANGING:
            people, gone = dict(self._gallery.people), self._known(name)
            self._provenance = self._provenance.after_erasing(inventory({gone: people.pop(gone)}))
            self._gallery = self._gallery.holding(people)

    def select(self, names: Sequence[str]) -> "Roster":
        """The roster that enrolling only these people would have given. It erases nobody from a file."""
        people = {name: self._gallery.people[name] for name in map(self._known, names)}
        return self._of(self._gallery.holding(people), self._provenance)

    def resembles(self, name: str) -> list[str]:
        """The others whose voice is hard to tell from this person's."""
        own, name = self._speech(name), self._known(name)
        scores = self._gallery.by_default.judge([own], FALSE_ACCEPT)[0].scores
        closest = sorted(scores.keys() - {name}, key=lambda other: -scores[other])
        alike = takewhile(
            lambda other: likeness(self.background, own, self._speech(other)) >= ONE_VOICE, closest
        )
        return sorted(alike)

    def judge(self, speech: Sequence[Speech], false_accept: float = FALSE_ACCEPT) -> list[Identification]:
        """Identify clips that ``listener`` has already reduced to their sums."""
        return self._ready(false_accept).judge(speech, false_accept)

    def _ready(self, false_accept: float) -> Gallery:
        check_rate(false_accept)
        if not (gallery := self._gallery).people:
            raise ValueError("nobody is enrolled")
        return gallery

    def identify(
        self,
        recording: Any,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        *,
        channel: int | None = None,
    ) -> Identification:
        """Who is speaking, if anyone enrolled. About ``false_accept`` of strangers' clips get a name."""
        gallery, source = self._ready(false_accept), audio.as_source(recording, rate)
        return gallery.judge([gallery.listener.listen(source, channel)], false_accept)[0]

    def identify_many(
        self,
        recordings: Sequence[Any] | PathLike,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        progress: Progress = quiet,
        *,
        channel: int | None = None,
    ) -> Iterator[Identification | BadRecording]:
        """For each recording in a list or a folder, its answer or why it has none."""
        gallery = self._ready(false_accept)
        if isinstance(recordings, str | os.PathLike):
            recordings = recordings_of(recordings)
        sources = [audio.as_source(item, rate, f"array[{index}]") for index, item in enumerate(recordings)]
        heard = attempt_each(
            lambda one: gallery.listener.listen(one, channel), sources, "Identifying", progress
        )
        while batch := list(islice(heard, CLIPS_A_BATCH)):
            answers = iter(gallery.judge([own for own in batch if isinstance(own, Speech)], false_accept))
            yield from (own if isinstance(own, BadRecording) else next(answers) for own in batch)

    def identify_every(
        self,
        recording: Any,
        seconds: float,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        *,
        channel: int | None = None,
    ) -> Iterator[Identification]:
        """An answer, with its ``start`` and ``end``, for each stretch of a long recording, as it is read."""
        gallery = self._ready(false_accept)
        if not SHORTEST_STRETCH <= seconds <= audio.MOST_HOURS * 3600:
            raise ValueError(
                f"a stretch must last from {SHORTEST_STRETCH} s to {audio.MOST_HOURS} hours; got {seconds}"
            )
        stream, size, done = (
            audio.Stream(audio.as_source(recording, rate), RATE, channel),
            round(seconds * RATE),
            0,
        )
        for samples in audio.regroup(stream, size, size // 4):
            (found,) = gallery.judge([gallery.listener.hear([samples])], false_accept)
            yield changed(found, start=done / RATE, end=(done + len(samples)) / RATE)
            done += len(samples)
        if not done:
            yield changed(gallery.judge([Speech()], false_accept)[0], start=0.0, end=0.0)

    def verify(
        self,
        name: str,
        recording: Any,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        *,
        channel: int | None = None,
    ) -> Verification:
        """Whether this is ``name`` speaking. The result is true or false, and says why."""
        return Verification.of(
            self._known(name), self.identify(recording, rate, false_accept, channel=channel)
        )
