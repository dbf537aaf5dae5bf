"""One unchanging set of people, and how speech scores against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import cast

import numpy as np

import jaxgmm
from jaxgmm.speakers.answers import Identification
from jaxgmm.speakers.listening import Listener, shortfall
from jaxgmm.speakers.model.background import Background
from jaxgmm.speakers.model.calibration import Evidence, clip_clarity, threshold, traits
from jaxgmm.speakers.model.likeness import distances, voices_of
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER, LinearPanel, ScorerChoice, panel
from jaxgmm.speakers.model.speech import Speech, shared_band
from jaxgmm.speakers.model.statistics import seconds_in
from jaxgmm.speakers.takes import Takes
from jaxgmm.speakers.work import one_blas_thread

# A clip lies nearer to a voice close to the average than to a distant one in the same direction. That tells
# who is closest, but not whether they are close enough, since noise shortens distances too.
DISTANCE_POWER = 0.75
NOT_CLOSE = "is not close enough to anyone enrolled"
NO_BAND = (
    "has nothing above 4000 Hz, and some people here have no model of such speech, having been enrolled by "
    "jaxgmm 0.1.0; enrol more of their speech"
)


@dataclass(frozen=True, eq=False)
class Person:
    """All that a roster keeps of someone."""

    speech: Speech = field(default_factory=Speech)
    takes: Takes = field(default_factory=Takes)

    def __add__(self, other: "Person") -> "Person":
        return Person(self.speech + other.speech, self.takes + other.takes)


class Bench:
    """The people who can be compared in one band."""

    def __init__(
        self, name: str, background: Background, scorer: ScorerChoice, speech: Sequence[Speech]
    ) -> None:
        self.name, self.members = name, [index for index, own in enumerate(speech) if name in own.sums]
        band, sums = background.bands[name], [speech[index].sums[name] for index in self.members]
        self._standard = LinearPanel(name, band, cast(jaxgmm.LinearScorer, DEFAULT_SCORER.create()), sums)
        self._chosen = None if scorer == DEFAULT_SCORER else panel(name, band, scorer.create(), sums)
        self._gains = distances(band, sums) ** -DISTANCE_POWER
        self._traits = traits(band, name, [speech[index] for index in self.members])

    def measure(self, clips: Sequence[Speech]) -> np.ndarray:
        """(clips, members, 6) the chosen scorer's score, and then the ``Evidence``."""
        sums = [clip.sums[self.name] for clip in clips]
        pauses = [clip.pauses.get(self.name, 0 * own) for clip, own in zip(clips, sums, strict=True)]
        scores, pause_scores = np.split(self._standard.scores_of_sums(sums + pauses), 2)
        chosen = self._chosen.scores(clips) if self._chosen else scores * self._gains
        clarity = np.outer(clip_clarity(np.array([*map(seconds_in, sums)])), self._traits[0])
        return np.stack(np.broadcast_arrays(chosen, scores, pause_scores, clarity, *self._traits[1:]), -1)


class Gallery:
    """A roster changes by swapping this whole, so its threshold is always that of its people."""

    def __init__(self, background: Background, scorer: ScorerChoice, people: Mapping[str, Person]) -> None:
        self.background, self.scorer, self.people = background, scorer, dict(people)
        self._speech = [person.speech for person in self.people.values()]
        self._benches: dict[str, Bench] = {}

    def holding(self, people: Mapping[str, Person]) -> "Gallery":
        return Gallery(self.background, self.scorer, dict(sorted(people.items())))

    @cached_property
    def listener(self) -> Listener:
        # Someone who has only one band is compared in it, whatever the clip has.
        always = frozenset(speech.bands[0] for speech in self._speech if len(speech.bands) == 1)
        takes_frames = not isinstance(self.scorer.create(), jaxgmm.LinearScorer)
        return Listener(self.background, always, keeps_pauses=True, keeps_frames=takes_frames)

    @cached_property
    def by_default(self) -> "Gallery":
        """The same people with the default scorer."""
        return (
            self if self.scorer == DEFAULT_SCORER else Gallery(self.background, DEFAULT_SCORER, self.people)
        )

    @cached_property
    def voices(self) -> np.ndarray:
        """Names that share a voice count once, so that a second name changes nobody's threshold."""
        return voices_of(self.background, self._speech)

    def measure(self, clips: Sequence[Speech]) -> np.ndarray:
        """(clips, people, 6) as ``Bench.measure``, each pair in its own band; NaN if it shares none."""
        bands = np.array([[shared_band(clip, own) for own in self._speech] for clip in clips], object)
        measured = np.full((len(clips), len(self._speech), 6), np.nan)
        for name in self.background.bands:
            if not (pairs := bands == name).any():
                continue
            if name not in self._benches:
                self._benches[name] = Bench(name, self.background, self.scorer, self._speech)
            bench, rows = self._benches[name], np.flatnonzero(pairs.any(1)).tolist()
            cells, found = np.ix_(rows, bench.members), bench.measure([clips[row] for row in rows])
            measured[cells] = np.where(pairs[cells][..., None], found, measured[cells])
        return measured

    def judge(self, clips: Sequence[Speech], false_accept: float) -> list[Identification]:
        with one_blas_thread():
            measured = iter(self.measure([clip for clip in clips if not shortfall(clip.seconds)]))
        return [
            Identification(None, None, None, None, clip.seconds, reason)
            if (reason := shortfall(clip.seconds))
            else self.answer(clip, next(measured), false_accept)
            for clip in clips
        ]

    def answer(self, clip: Speech, measured: np.ndarray, false_accept: float) -> Identification:
        """The roster's scorer says who is closest. Whether that is close enough is the cosine's to say."""
        if not (scored := ~np.isnan(measured[:, 0])).any():
            return Identification(None, None, None, None, clip.seconds, NO_BAND)
        names, closest = list(self.people), int(np.nanargmax(measured[:, 0]))
        others = scored & (self.voices == np.arange(len(names))) & (self.voices != self.voices[closest])
        evidence = Evidence(*measured[[closest, *np.flatnonzero(others)], 1:].T)
        score, standard = measured[closest, :2].tolist()
        needed = float(threshold(evidence, false_accept)) + (score - standard)
        unfit = any(not set(clip.bands) & set(own.bands) for own in self._speech)
        reason = None if score >= needed else NO_BAND if unfit else NOT_CLOSE
        scores = dict(compress(zip(names, measured[:, 0].tolist(), strict=True), scored))
        return Identification(
            None if reason else names[closest], names[closest], score, needed, clip.seconds, reason, scores
        )
