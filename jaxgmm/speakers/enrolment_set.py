"""One unchanging set of enrolled people, and the decision on a clip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from jaxgmm.speakers.answers import Identification
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.choices import ScorerChoice
from jaxgmm.speakers.backend.scoring import SpeakerModels
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.duplicates import Fingerprints
from jaxgmm.speakers.extraction import Extractor, shortfall
from jaxgmm.speakers.work import one_blas_thread

SAME_VOICE_RATE = 1e-4  # the false-accept rate at which two names are taken to share a voice
MOST_COMPARED = 200  # among more people, a second name for one of them changes nothing
NO_BAND = (
    "has nothing above 4000 Hz, and some people here have no model of such speech; enrol more of their speech"
)


@dataclass(frozen=True, eq=False)
class Person:
    """All that a roster keeps of someone."""

    speech: Speech = field(default_factory=Speech)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)

    def __add__(self, other: "Person") -> "Person":
        return Person(self.speech + other.speech, self.fingerprints + other.fingerprints)


class Comparison(NamedTuple):
    """Of one clip with each person. The numbers are NaN where the two share no band.

    Attributes:
        bands: the one that each pair was compared in, or "".
        scores: by the background's scorer and embedder, which decide whether the closest person is named.
        ranking: by the roster's own scorer, which says who is closest.
        impostor_means, impostor_stds: of an impostor's score, by the calibration.
    """

    bands: np.ndarray
    scores: np.ndarray
    ranking: np.ndarray
    impostor_means: np.ndarray
    impostor_stds: np.ndarray

    def of_people(self, chosen: np.ndarray) -> "Comparison":
        return Comparison(*(own[chosen] for own in self))


class EnrolmentSet:
    """A roster changes by swapping this whole, so its models are always those of its people."""

    def __init__(self, background: Background, scorer: ScorerChoice, people: Mapping[str, Person]) -> None:
        self.background, self.scorer, self.people = background, scorer, dict(people)
        self._speech = [person.speech for person in self.people.values()]
        self._members = {
            band: np.array([band in own.stats for own in self._speech]) for band in background.bands
        }
        self._is_wideband = np.array([own.bands[0] == "wide" for own in self._speech], bool)
        self._models: dict[str, SpeakerModels] = {}

    def holding(self, people: Mapping[str, Person]) -> "EnrolmentSet":
        return EnrolmentSet(self.background, self.scorer, dict(sorted(people.items())))

    @cached_property
    def extractor(self) -> Extractor:
        """Gives clips what ``compare`` needs."""
        return replace(
            Extractor.of(self.background),
            every_band=any(own.bands[0] == "telephone" for own in self._speech),
            keeps_frames=self.scorer.takes_frames or self.background.scorer.takes_frames,
        )

    def identify(
        self, clips: Sequence[Speech], false_accept: float, ranks: bool = True
    ) -> list[Identification]:
        """Unless it ``ranks``, the roster's own scorer is left out."""
        comparisons = iter(self.compare([clip for clip in clips if not shortfall(clip.seconds)], ranks))
        return [
            Identification(None, None, None, None, clip.seconds, reason)
            if (reason := shortfall(clip.seconds))
            else self.decide(next(comparisons), clip.seconds, false_accept)
            for clip in clips
        ]

    def compare(self, clips: Sequence[Speech], ranks: bool = True) -> list[Comparison]:
        """Each clip with each person, in the best band that both have."""
        shape = len(clips), len(self._speech)
        bands = np.array([self._shared_bands(clip) for clip in clips], str).reshape(shape)
        numbers = [np.full(shape, np.nan) for _ in Comparison._fields[1:]]
        for band in set(np.unique(bands).tolist()) - {""}:
            is_in_band = bands == band
            has_band = is_in_band.any(1)
            with one_blas_thread():
                found = self._compare_in(band, list(compress(clips, has_band)), ranks)
            is_wanted = is_in_band[np.ix_(has_band, self._members[band])]
            for whole, part in zip(numbers, found, strict=True):
                whole[is_in_band] = part[is_wanted]
        return [Comparison(*row) for row in zip(bands, *numbers, strict=True)]

    def _compare_in(self, band: str, clips: Sequence[Speech], ranks: bool) -> tuple[np.ndarray, ...]:
        """The numbers of a ``Comparison``, for these clips and everyone who has this band."""
        models = self._models_in(band)
        scores, quality = models.trials(clips, self.background.scorer)
        has_own_scorer = ranks and self.scorer != self.background.scorer
        ranking = models.scores(clips, self.scorer) if has_own_scorer else scores
        calibration = models.band.calibration
        return scores, ranking, calibration.means(quality), calibration.stds(quality)

    def decide(self, comparison: Comparison, seconds: float, false_accept: float) -> Identification:
        """The closest person is named if their score reaches the threshold."""
        is_scored = comparison.bands != ""
        if not is_scored.any():
            return Identification(None, None, None, None, seconds, NO_BAND)
        names, best = list(self.people), int(np.nanargmax(comparison.ranking))
        score, threshold = float(comparison.scores[best]), self._threshold(comparison, best, false_accept)
        shortcoming = "is not close enough to anyone enrolled" if is_scored.all() else NO_BAND
        reason = None if score >= threshold else shortcoming

        def by_name(scores: np.ndarray) -> dict[str, float]:
            return dict(compress(zip(names, scores.tolist(), strict=True), is_scored))

        return Identification(
            speaker=None if reason else names[best],
            best=names[best],
            score=score,
            threshold=threshold,
            speech_seconds=seconds,
            reason=reason,
            scores=by_name(comparison.ranking),
            decision_scores=by_name(comparison.scores),
        )

    def _threshold(self, comparison: Comparison, best: int, false_accept: float) -> float:
        """Every other voice on the roster is an impostor to the clip, and counts once."""
        representatives = self._representatives
        stands_for_a_voice = representatives == np.arange(len(representatives))
        is_other = (comparison.bands != "") & stands_for_a_voice & (representatives != representatives[best])
        _, scores, _, means, stds = comparison.of_people(np.append(best, np.flatnonzero(is_other)))
        calibration = self.background.bands[comparison.bands[best]].calibration
        return calibration.roster_threshold(
            means, stds, scores[1:], self._speech[best].noise_level, false_accept
        )

    def accepts(self, speech: Sequence[Speech], false_accept: float) -> np.ndarray:
        """(speech, people) whether a roster of that person alone would name it, or cannot tell."""
        accepted = np.ones((len(speech), len(self._speech)), bool)
        for row, comparison in enumerate(self.compare(speech, ranks=False)):
            for name, band in self.background.bands.items():
                is_in_band = comparison.bands == name
                own = comparison.of_people(is_in_band)
                thresholds = band.calibration.threshold(own.impostor_means, own.impostor_stds, false_accept)
                accepted[row, is_in_band] = own.scores >= thresholds
        return accepted

    def z_scores(self) -> np.ndarray:
        """(people, people) each one's speech as a clip, standardised; 0 where two share no band."""
        comparisons = self.compare(self._speech, ranks=False)
        return np.nan_to_num([(own.scores - own.impostor_means) / own.impostor_stds for own in comparisons])

    def resembles(self, name: str) -> list[str]:
        """The others whom this person's enrolment is plainly accepted as."""
        index = list(self.people).index(name)
        is_same = (
            self._same_voice[index] if len(self.people) <= MOST_COMPARED else self._share_a_voice([index])[0]
        )
        return sorted(set(compress(self.people, is_same)) - {name})

    @cached_property
    def _same_voice(self) -> np.ndarray:
        return self._share_a_voice(range(len(self.people)))

    def _share_a_voice(self, indices: Sequence[int]) -> np.ndarray:
        """(indices, people). A roster keeps no frames, so a scorer that takes them cannot tell."""
        if self.background.scorer.takes_frames:
            return np.zeros((len(indices), len(self.people)), bool)
        speech = [self._speech[index] for index in indices]
        shares_a_band = np.array([self._shared_bands(own) != "" for own in speech])
        return shares_a_band & self.accepts(speech, SAME_VOICE_RATE)

    @cached_property
    def _representatives(self) -> np.ndarray:
        """(people,) who stands for each one's voice, by verifying every enrolment against every other.

        Names that share a voice count once, and so change no threshold.
        """
        voices = np.arange(len(self._speech))
        if 1 < len(voices) <= MOST_COMPARED:
            is_same, leaders = self._same_voice, list[int]()
            for index in sorted(range(len(voices)), key=lambda index: -self._speech[index].frames):
                voices[index] = next((leader for leader in leaders if is_same[index, leader]), index)
                if voices[index] == index:
                    leaders.append(index)
        return voices

    def _shared_bands(self, clip: Speech) -> np.ndarray:
        """(people,) the wide band if that is the best of both, and otherwise any that both have."""
        bands = np.full(len(self._speech), "", "U9")
        for band in ("wide", "telephone"):
            if band in clip.stats:
                bands[self._members[band]] = band
        if clip.bands[0] == "wide":
            bands[self._is_wideband] = "wide"
        return bands

    def _models_in(self, band: str) -> SpeakerModels:
        if band not in self._models:
            people = list(compress(self._speech, self._members[band]))
            self._models[band] = SpeakerModels(self.background.bands[band], people, self.background.fusion)
        return self._models[band]
