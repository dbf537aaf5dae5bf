"""Enrolled people, and who among them is speaking. ``docs/architecture.md`` follows a clip to its answer."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from itertools import islice
from pathlib import Path
from typing import Any

import jaxgmm
from jaxgmm.display import Progress, quiet
from jaxgmm.speakers import audio, roster_file
from jaxgmm.speakers.answers import Enrolment, Identification, Verification
from jaxgmm.speakers.audio import RATE, BadRecording
from jaxgmm.speakers.audio.corpus import canonical, recordings_of
from jaxgmm.speakers.backend.background import Background, background_for, telephone_only
from jaxgmm.speakers.backend.choices import ScorerChoice
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT, check_rate
from jaxgmm.speakers.embedders import Embedder
from jaxgmm.speakers.enrolment import PendingEnrolment, extract_all, pending_enrolments
from jaxgmm.speakers.enrolment_set import EnrolmentSet
from jaxgmm.speakers.names import check_names, known_name
from jaxgmm.speakers.provenance import Provenance, inventory
from jaxgmm.speakers.work import BadRecordings, attempt_each, require_each
from jaxgmm.storage import PathLike

SHORTEST_SEGMENT = 0.5
CLIPS_A_BATCH = 32  # reading the models costs far more than using them on one more clip
# Held only while a change is applied. It is shared, since a roster with its own could not be copied.
_CHANGING = threading.Lock()


class Roster:
    """Enrolled people, each adapted from one universal background model (UBM).

    A recording is a path, a pair ``(samples, rate)``, or samples with ``rate=``. Samples have the shape
    (samples,) or (samples, channels), at any scale. ``len(roster)`` and ``name in roster`` work too.

    Args:
        background: a ``Background`` or its file; by default the embedder's, or else the packaged one.
        scorer: the name or an instance of a registered scorer, which says who is closest. By default it is
            the one that the background was calibrated with, ``cosine``, which always decides whether to name
            them.
        telephone: use only the band below 4 kHz. By default each recording is used in the band that it has.
        embedder: the name or an instance of a registered embedder, whose cosine is fused with the score. The
            background must have been fitted with it. By default it is the background's, if that has one.

    Example:
        >>> roster = jaxgmm.speakers.Roster()
        >>> _ = roster.enroll_many({"ann": "people/ann", "bob": "people/bob"})
        >>> roster.identify("call.wav").speaker
        'bob'
    """

    def __init__(
        self,
        background: Background | PathLike | None = None,
        scorer: str | jaxgmm.Scorer | None = None,
        telephone: bool | None = None,
        embedder: str | Embedder | None = None,
    ) -> None:
        background = background_for(background, embedder)
        background = telephone_only(background) if telephone else background
        self._enrolled = EnrolmentSet(background, {}, ScorerChoice.of(scorer) if scorer else None)
        self._provenance = Provenance()

    @classmethod
    def _of(cls, enrolled: EnrolmentSet, provenance: Provenance) -> "Roster":
        roster = cls.__new__(cls)
        roster._enrolled, roster._provenance = enrolled, provenance
        return roster

    @classmethod
    def load(cls, path: PathLike) -> "Roster":
        """Read a roster that any release saved.

        Args:
            path: the file to read.

        Returns:
            The roster.

        Raises:
            ValueError: if the file is damaged, of another kind, or of a newer format.

        Example:
            >>> jaxgmm.speakers.Roster.load("team.roster").names
            ['ann', 'bob']
        """
        enrolled = roster_file.read(path)
        return cls._of(enrolled, Provenance(loaded=inventory(enrolled.people)))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the roster atomically, for its owner's eyes only. Where others write too, use ``editing``.

        Args:
            path: the file to write.
            overwrite: whether to replace whatever is there.

        Raises:
            ValueError: if the file is no roster, has speech that this one lacks and did not remove, or lacks
                speech that this one once loaded or saved. ``overwrite`` allows all three.

        Example:
            >>> roster.save("copy.roster")
        """
        with roster_file.locked(path):
            enrolled = self._enrolled
            held = inventory(enrolled.people)
            if not overwrite and (on_disk := roster_file.inventory_to_replace(path)) is not None:
                self._provenance.check(path, held, on_disk)
            roster_file.write(path, enrolled)
            with _CHANGING:
                self._provenance = self._provenance.after_saving(path, held)

    @classmethod
    @contextmanager
    def editing(cls, path: PathLike, new: "Roster | None" = None) -> Iterator["Roster"]:
        """Load a roster, and save it at the end of the block unless that raises.

        Other editors of the file wait meanwhile, so that no change is lost.

        Args:
            path: the roster's file.
            new: the roster to begin with, if there is no such file.

        Yields:
            The roster.

        Example:
            >>> with jaxgmm.speakers.Roster.editing("team.roster") as team:
            ...     team.remove("ann")
        """
        target = Path(path).resolve()  # the block may change the working directory
        with roster_file.locked(path):
            roster = new if new is not None and not target.exists() else cls.load(path)
            yield roster
            roster.save(target)

    @property
    def background(self) -> Background:
        """The background that people are adapted from."""
        return self._enrolled.background

    @property
    def embedder(self) -> str | None:
        """The name of its embedder, installed or not, if it has one."""
        return self.background.fusion.embedder.name if self.background.fusion else None

    @property
    def names(self) -> list[str]:
        """Those of the people enrolled, in order."""
        return list(self._enrolled.people)

    @property
    def scorer(self) -> jaxgmm.Scorer:
        """The scorer that says who is closest. Set it to a name or an instance."""
        return self._enrolled.scorer.create()

    @scorer.setter
    def scorer(self, scorer: str | jaxgmm.Scorer) -> None:
        choice = ScorerChoice.of(scorer)
        with _CHANGING:
            self._enrolled = EnrolmentSet(self.background, self._enrolled.people, choice)

    def __len__(self) -> int:
        return len(self._enrolled.people)

    def __contains__(self, name: str) -> bool:
        return canonical(name) in self._enrolled.people

    def _known(self, name: str) -> str:
        return known_name(name, self._enrolled.people)

    def _speech(self, name: str) -> Speech:
        return self._enrolled.people[self._known(name)]

    def speech_seconds(self, name: str) -> float:
        """How much speech the roster has of someone.

        Args:
            name: an enrolled person's.

        Returns:
            Seconds, without the pauses.

        Example:
            >>> roster.speech_seconds("ann") > 5
            True
        """
        return self._speech(name).seconds

    def recordings(self, name: str) -> int:
        """How many recordings someone was enrolled from.

        Args:
            name: an enrolled person's.

        Returns:
            Their number, without duplicates.

        Example:
            >>> roster.recordings("ann")
            1
        """
        return len(self._speech(name).recordings.hashes)

    def enroll(self, name: str, recordings: Any, rate: float | None = None, **options: Any) -> Enrolment:
        """Add a person, or more of their speech.

        Args:
            name: theirs.
            recordings: a recording, a folder, or a list of either.
            rate: the sample rate of any arrays, in hertz.
            **options: those of ``enroll_many``.

        Returns:
            What was added.

        Example:
            >>> roster.enroll("bob", "call.wav").added_seconds > 0
            True
        """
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
        """Enrol several people: all of them, or none.

        A recording without speech is left out and reported, provided that the person has another with some.

        Args:
            people: for each name a recording, a folder, or a list of either.
            rate: the sample rate of any arrays, in hertz.
            replace: whether to forget what the roster has of these people.
            skip_bad: whether to leave out unreadable recordings too, and people without speech.
            force: whether to enrol speech that fails the enrolment check.
            channel: the only one to use, counting from 1. By default they are averaged.
            progress: called with the task, how much of it is done, and how much there is.

        Returns:
            An ``Enrolment`` for each person.

        Raises:
            BadRecordings: naming each recording that is bad, each that does not sound like the person it is
                added to, and each folder whose sub-folders are plainly different people.

        Example:
            >>> [each.repeated for each in roster.enroll_many({"ann": "people/ann"})]
            [['people/ann/a.wav']]
        """
        enrolled = self._enrolled
        check_names(people, enrolled.people)
        pending = pending_enrolments(self.background, people, rate, {} if replace else enrolled.people, force)
        extract_all(self.background, pending, channel, progress)
        if (errors := [error for each in pending for error in each.errors()]) and not skip_bad:
            raise BadRecordings(errors)
        if refusals := [error for each in pending for error in each.refusals(enrolled)]:
            raise BadRecordings(refusals)
        with _CHANGING:
            self._admit(pending, enrolled)
        return [i.report(self.speech_seconds(i.name) if i.name in self else 0.0) for i in pending]

    def _admit(self, pending: Sequence[PendingEnrolment], checked_against: EnrolmentSet) -> None:
        people, news = self._enrolled.people, [each for each in pending if each.added.seconds]
        check_names([each.name for each in news], people)
        for each in news:
            if people.get(each.name) is not checked_against.people.get(each.name):
                raise ValueError(f"another thread changed the roster while {each.name!r} was being enrolled")
        replaced = {i.name: people[i.name] for i in news if i.name in people and not i.known.seconds}
        repeats = frozenset((each.name, key) for each in pending for key in each.repeats)
        self._provenance = self._provenance.after_change(inventory(replaced), repeats)
        if news:
            grown = {i.name: i.known + i.added for i in news}
            self._enrolled = self._enrolled.holding(people | grown)

    def remove(self, name: str) -> None:
        """Erase all that the roster holds of someone.

        Args:
            name: an enrolled person's.

        Example:
            >>> roster.remove("ann")
            >>> roster.names
            ['bob']
        """
        with _CHANGING:
            people, gone = dict(self._enrolled.people), self._known(name)
            self._provenance = self._provenance.after_change(inventory({gone: people.pop(gone)}))
            self._enrolled = self._enrolled.holding(people)

    def select(self, names: Sequence[str]) -> "Roster":
        """A smaller roster. Saving it erases nobody from a file.

        Args:
            names: of enrolled people.

        Returns:
            The roster that enrolling only these people would have given.

        Example:
            >>> roster.select(["ann"]).identify("call.wav").speaker is None
            True
        """
        people = {name: self._enrolled.people[name] for name in map(self._known, names)}
        return self._of(self._enrolled.holding(people), self._provenance)

    def resembles(self, name: str) -> list[str]:
        """Who may be the same person as someone.

        Args:
            name: an enrolled person's.

        Returns:
            The other names that this person's enrolment would be verified as, at a false-accept rate of
            0.01%.

        Example:
            >>> roster.resembles("ann")
            []
        """
        return self._enrolled.resembles(self._known(name))

    def _ready(self, false_accept: float) -> EnrolmentSet:
        check_rate(false_accept)
        if not (enrolled := self._enrolled).people:
            raise ValueError("nobody is enrolled")
        return enrolled

    def identify(
        self,
        recording: Any,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        *,
        channel: int | None = None,
    ) -> Identification:
        """Who is speaking, if it is anyone enrolled.

        Args:
            recording: a path, a pair ``(samples, rate)``, or samples with ``rate``.
            rate: the sample rate of any arrays, in hertz.
            false_accept: about the share of impostors' clips that may get a name.
            channel: the only one to use, counting from 1. By default they are averaged.

        Returns:
            The name or None, with the score and the threshold.

        Raises:
            BadRecording: if it cannot be read. One without speech gets an answer, with a ``reason``.

        Example:
            >>> found = roster.identify("call.wav")
            >>> found.speaker, found.score >= found.threshold
            ('bob', True)
        """
        enrolled, source = self._ready(false_accept), audio.as_source(recording, rate)
        return enrolled.identify([enrolled.extractor.of_source(source, channel)], false_accept)[0]

    def identify_many(
        self,
        recordings: Sequence[Any] | PathLike,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        progress: Progress = quiet,
        *,
        channel: int | None = None,
    ) -> Iterator[Identification | BadRecording]:
        """Identify many recordings, on several cores.

        Args:
            recordings: a list of them, or a folder.
            rate: the sample rate of any arrays, in hertz.
            false_accept: about the share of impostors' clips that may get a name.
            progress: called with the task, how much of it is done, and how much there is.
            channel: the only one to use, counting from 1. By default they are averaged.

        Yields:
            For each in order, its ``Identification`` or the ``BadRecording`` that says why it has none.

        Example:
            >>> [found.speaker for found in roster.identify_many("people")]
            ['ann', 'bob']
        """
        enrolled = self._ready(false_accept)
        if isinstance(recordings, str | os.PathLike):
            recordings = recordings_of(recordings)
        sources = [audio.as_source(item, rate, f"array[{index}]") for index, item in enumerate(recordings)]
        extracted = attempt_each(
            lambda one: enrolled.extractor.of_source(one, channel), sources, "Identifying", progress
        )

        def answer(batch: list[Speech | BadRecording]) -> list[Identification | BadRecording]:
            found = iter(enrolled.identify([own for own in batch if isinstance(own, Speech)], false_accept))
            return [own if isinstance(own, BadRecording) else next(found) for own in batch]

        while held := list(islice(extracted, 2 * CLIPS_A_BATCH)):  # two batches are scored at once
            batches = [held[begin : begin + CLIPS_A_BATCH] for begin in range(0, len(held), CLIPS_A_BATCH)]
            for answers in require_each(answer, batches, "Scoring", quiet):
                yield from answers

    def identify_every(
        self,
        recording: Any,
        seconds: float,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        *,
        channel: int | None = None,
    ) -> Iterator[Identification]:
        """Identify each segment of a long recording, as it is read.

        Args:
            recording: a path, a pair ``(samples, rate)``, or samples with ``rate``.
            seconds: the length of a segment, at least 0.5.
            rate: the sample rate of any arrays, in hertz.
            false_accept: about the share of impostors' clips that may get a name.
            channel: the only one to use, counting from 1. By default they are averaged.

        Yields:
            An ``Identification`` for each, with its ``start`` and ``end`` as a player shows them.

        Example:
            >>> [(found.start, found.speaker) for found in roster.identify_every("call.wav", 2)]
            [(0.0, 'bob'), (2.0, 'bob')]
        """
        enrolled = self._ready(false_accept)
        if not SHORTEST_SEGMENT <= seconds <= audio.MOST_HOURS * 3600:
            raise ValueError(
                f"a segment must last from {SHORTEST_SEGMENT} s to {audio.MOST_HOURS} hours; got {seconds}"
            )
        stream = audio.Stream(audio.as_source(recording, rate), RATE, channel, timed=True)
        size, done = round(seconds * RATE), 0
        for samples in audio.regroup(stream, size, size // 4):
            (found,) = enrolled.identify([enrolled.extractor.of_chunks([samples])], false_accept)
            yield changed(found, start=done / RATE, end=(done + len(samples)) / RATE)
            done += len(samples)
        if not done:
            yield changed(enrolled.identify([Speech()], false_accept)[0], start=0.0, end=0.0)

    def verify(
        self,
        name: str,
        recording: Any,
        rate: float | None = None,
        false_accept: float = FALSE_ACCEPT,
        *,
        channel: int | None = None,
    ) -> Verification:
        """Whether a recording is of the person claimed. A replayed or cloned voice may pass.

        Args:
            name: an enrolled person's.
            recording: a path, a pair ``(samples, rate)``, or samples with ``rate``.
            rate: the sample rate of any arrays, in hertz.
            false_accept: about the share of impostors' clips that may get a name.
            channel: the only one to use, counting from 1. By default they are averaged.

        Returns:
            A ``Verification``, which is true exactly when ``identify`` would give that name.

        Example:
            >>> bool(roster.verify("ann", "call.wav"))
            False
        """
        return Verification.of(
            self._known(name), self.identify(recording, rate, false_accept, channel=channel)
        )


def enrolment_set(roster: Roster) -> EnrolmentSet:
    """For the parts of this package that score speech which they have extracted themselves."""
    return roster._enrolled
