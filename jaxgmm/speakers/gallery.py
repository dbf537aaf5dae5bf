"""One unchanging set of people, and how speech scores against them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxgmm.speakers.answers import Identification
from jaxgmm.speakers.listening import Speech, shortfall
from jaxgmm.speakers.model.background import Band
from jaxgmm.speakers.model.calibration import Calibration, calibrate
from jaxgmm.speakers.model.scoring import Matcher, ScorerChoice
from jaxgmm.speakers.takes import Takes
from jaxgmm.speakers.work import Progress, quiet


@dataclass(frozen=True, eq=False)
class Person:
    """All that a roster keeps of someone."""

    speech: Speech
    takes: Takes = field(default_factory=Takes)

    def __add__(self, other: "Person") -> "Person":
        return Person(self.speech + other.speech, self.takes + other.takes)


class Gallery:
    """A roster changes by swapping this whole, so its threshold is always that of its people."""

    def __init__(
        self,
        band: Band,
        scorer: ScorerChoice,
        people: Mapping[str, Person],
        calibration: Calibration | None = None,
    ) -> None:
        self.band, self.scorer, self.people, self._calibration = band, scorer, dict(people), calibration

    def holding(self, people: Mapping[str, Person], band: Band | None = None) -> "Gallery":
        return Gallery(band or self.band, self.scorer, dict(sorted(people.items())))

    def calibrate(self, progress: Progress = quiet) -> Calibration:
        if not self.people:
            raise ValueError("nobody is enrolled")
        if self._calibration is None:
            speech = [person.speech for person in self.people.values()]
            self._calibration = calibrate(self.band, self.scorer.create(), speech, progress)
        return self._calibration

    @cached_property
    def _matchers(self) -> list[tuple[list[int], Matcher]]:
        """Each has one name for every voice, so that a second name changes nobody else's score.

        The first has the names that stand for the voices, and the rest take turns in their places.
        """
        voices = self.calibrate().voices
        names = {voice: [voice] for voice in sorted(set(voices))}
        for index, voice in enumerate(voices):
            if index != voice:
                names[voice].append(index)
        turns = [
            [own[turn % len(own)] for own in names.values()] for turn in range(max(map(len, names.values())))
        ]
        means = [self.band.adapted_means(person.speech.sums) for person in self.people.values()]
        return [(turn, Matcher(self.band, self.scorer.create(), [means[i] for i in turn])) for turn in turns]

    def judge(self, speech: Speech, false_accept: float, clips: int = 1) -> Identification:
        """``clips`` is how many the job judges in all."""
        calibration, seconds = self.calibrate(), self.band.seconds(speech.sums)
        if reason := shortfall(seconds):
            return Identification(None, None, None, None, seconds, reason)
        values = np.empty(len(self.people))
        for members, matcher in reversed(self._matchers):
            values[members] = matcher.scores(speech.sums, clips * len(self._matchers))
        scores = dict(zip(self.people, values.tolist(), strict=True))
        best, score = list(scores)[values.argmax()], float(values.max())
        threshold = calibration.threshold(false_accept, seconds)
        reason = None if score >= threshold else "is not close enough to anyone enrolled"
        return Identification(None if reason else best, best, score, threshold, seconds, reason, scores)
