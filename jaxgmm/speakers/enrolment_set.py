"""One unchanging set of enrolled people, and the decision on a clip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from jaxgmm.speakers.answers import Identification
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.choices import ScorerChoice
from jaxgmm.speakers.backend.scoring import SpeakerModels
from jaxgmm.speakers.backend.speech import Speech, shared_band, why_too_little
from jaxgmm.speakers.backend.threshold import ImpostorDistribution, roster_threshold
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.work import one_blas_thread

SAME_VOICE_RATE = 1e-4  # the false-accept rate at which two names are taken to share a voice
MOST_COMPARED = 200  # among more people, a second name for one of them changes nothing
NO_BAND = (
    "has nothing above 4000 Hz, and some people here have no model of such speech; "
    "enrol more of their speech, or replace it with the same recordings"
)


@dataclass(frozen=True)
class Comparison:
    """Of clips with people, in (clips, people) arrays. Indexing applies to each, so ``[0]`` is a clip's row.

    Attributes:
        bands: the one that each pair was compared in. Where they share none it is "", and the rest is NaN.
        scores: by the background's scorer and embedder, which decide whether the closest person is named.
        ranking: the scores that say who is closest.
        impostors: what the calibration predicts of an impostor's score.
    """

    bands: np.ndarray
    scores: np.ndarray
    ranking: np.ndarray
    impostors: ImpostorDistribution

    def __getitem__(self, index: Any) -> "Comparison":
        return Comparison(
            self.bands[index], self.scores[index], self.ranking[index], self.impostors.select(index)
        )


class EnrolmentSet:
    """A roster changes by swapping this whole, so its models are always those of its people.

    The ``scorer`` says who is closest. By default it is the background's.
    """

    def __init__(
        self, background: Background, people: Mapping[str, Speech], scorer: ScorerChoice | None = None
    ) -> None:
        self.background, self.people, self.scorer = background, dict(people), scorer or background.scorer
        self._speech = list(self.people.values())
        self._noise_levels = np.array([person.noise_level for person in self._speech])
        self._models: dict[str, SpeakerModels] = {}

    def holding(self, people: Mapping[str, Speech]) -> "EnrolmentSet":
        return EnrolmentSet(self.background, dict(sorted(people.items())), self.scorer)

    @cached_property
    def extractor(self) -> Extractor:
        """Gives clips what ``compare`` needs."""
        return replace(
            Extractor.of(self.background),
            every_band=not all(own.is_wideband for own in self._speech),
            keeps_frames=self.scorer.takes_frames or self.background.scorer.takes_frames,
        )

    def identify(self, clips: Sequence[Speech], false_accept: float) -> list[Identification]:
        comparison = self.compare(clips, self.scorer)
        return [self.decide(comparison[row], clip.seconds, false_accept) for row, clip in enumerate(clips)]

    @one_blas_thread()
    def compare(self, clips: Sequence[Speech], ranker: ScorerChoice | None = None) -> Comparison:
        """Each clip with each person, in the best band that both have.

        ``ranker`` says who is closest. By default it is the background's scorer.
        """
        shape = len(clips), len(self._speech)
        bands = np.reshape([shared_band(clip, person) for clip in clips for person in self._speech], shape)
        scores, ranking = np.full(shape, np.nan), np.full(shape, np.nan)
        impostors = ImpostorDistribution(*(np.full(shape, np.nan) for _ in ImpostorDistribution._fields))
        for band in set(bands.flat) - {""}:
            # A band's models score a rectangle of clips and people. These two masks pick the same pairs in
            # the same order, one from the whole and the other from the rectangle.
            in_whole = bands == band
            rows, columns = in_whole.any(1), [band in person.stats for person in self._speech]
            in_rectangle = in_whole[rows][:, columns]

            models, scored = self._models_in(band), list(compress(clips, rows))
            trials = models.trials(scored, self.background.scorer)
            scores[in_whole] = ranking[in_whole] = trials.scores[in_rectangle]
            if ranker and ranker != self.background.scorer:
                ranking[in_whole] = models.scores(scored, ranker)[in_rectangle]
            for whole, part in zip(impostors, models.band.calibration.predict(trials.quality), strict=True):
                whole[in_whole] = part[in_rectangle]
        return Comparison(bands, scores, ranking, impostors)

    def _models_in(self, band: str) -> SpeakerModels:
        if band not in self._models:
            people = [person for person in self._speech if band in person.stats]
            self._models[band] = SpeakerModels(self.background.bands[band], people, self.background.fusion)
        return self._models[band]

    def decide(self, comparison: Comparison, seconds: float, false_accept: float) -> Identification:
        """From one clip's row. The closest person is named if their score reaches the threshold."""
        is_scored = comparison.bands != ""
        if why_too_little(seconds) or not is_scored.any():
            return Identification(None, None, None, None, seconds, why_too_little(seconds) or NO_BAND)
        names, best = list(self.people), int(np.nanargmax(comparison.ranking))
        score, threshold = float(comparison.scores[best]), self._threshold(comparison, best, false_accept)
        why_not = "is not close enough to anyone enrolled" if is_scored.all() else NO_BAND

        def by_name(scores: np.ndarray) -> dict[str, float]:
            return dict(compress(zip(names, scores.tolist(), strict=True), is_scored))

        return Identification(
            speaker=names[best] if score >= threshold else None,
            best=names[best],
            score=score,
            threshold=threshold,
            speech_seconds=seconds,
            reason=None if score >= threshold else why_not,
            scores=by_name(comparison.ranking),
            decision_scores=by_name(comparison.scores),
        )

    def _threshold(self, comparison: Comparison, best: int, false_accept: float) -> float:
        """Every other voice on the roster is an impostor to the clip, and counts once."""
        voices = np.unique(self._representatives)
        others = voices[(voices != self._representatives[best]) & (comparison.bands[voices] != "")]
        counted = np.append(best, others)
        predicted, noise_levels = comparison.impostors.select(counted), self._noise_levels[counted]
        return roster_threshold(predicted, comparison.scores[others], noise_levels, false_accept)

    def margins(self, speech: Sequence[Speech], false_accept: float) -> np.ndarray:
        """(speech, people) each score less the threshold of that person alone; NaN if they share no band."""
        comparison = self.compare(speech)
        return comparison.scores - comparison.impostors.threshold(false_accept)

    def rejects(self, speech: Speech, false_accept: float) -> bool:
        """Whether it could be compared with everyone, and each of them alone would leave it unknown."""
        return bool((self.margins([speech], false_accept) < 0).all())

    def resembles(self, name: str) -> list[str]:
        """The others whom this person's enrolment is plainly accepted as."""
        index = list(self.people).index(name)
        is_few = len(self.people) <= MOST_COMPARED
        is_same = self._same_voice[index] if is_few else self._share_a_voice([self.people[name]])[0]
        return sorted(set(compress(self.people, is_same)) - {name})

    @cached_property
    def _same_voice(self) -> np.ndarray:
        return self._share_a_voice(self._speech)

    def _share_a_voice(self, enrolments: Sequence[Speech]) -> np.ndarray:
        """(enrolments, people). A roster keeps no frames, so a scorer that takes them cannot tell."""
        if self.background.scorer.takes_frames:
            return np.zeros((len(enrolments), len(self.people)), bool)
        return self.margins(enrolments, SAME_VOICE_RATE) >= 0

    @cached_property
    def _representatives(self) -> np.ndarray:
        """(people,) who stands for each one's voice: of the names that share it, the one with most speech.

        It verifies every enrolment against every other, once.
        """
        voices = np.arange(len(self._speech))
        if 1 < len(voices) <= MOST_COMPARED:
            is_same, leaders = self._same_voice, list[int]()
            for index in sorted(range(len(voices)), key=lambda index: -self._speech[index].seconds):
                voices[index] = next((leader for leader in leaders if is_same[index, leader]), index)
                if voices[index] == index:
                    leaders.append(index)
        return voices
