"""Scoring clips against the people who are enrolled in one band, with any scorer."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple, cast

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM, LinearScorer, Stats
from jaxgmm.speakers.backend.background import Band
from jaxgmm.speakers.backend.calibration import Quality
from jaxgmm.speakers.backend.choices import DEFAULT_SCORER, ScorerChoice
from jaxgmm.speakers.backend.fusion import Fusion
from jaxgmm.speakers.backend.quality import Side, quality_of
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.backend.supervectors import FEW_FRAMES, unit, with_supervector

RELEVANCE = 8.0  # of MAP adaptation, for a scorer that takes frames

Scoring = Callable[[Sequence[Speech]], np.ndarray]  # from clips to (clips, people) scores


class Trials(NamedTuple):
    """(clips, people) scores, with their quality measures."""

    scores: np.ndarray
    quality: Quality


class SpeakerModels:
    """People's models in one band."""

    def __init__(self, band: Band, people: Sequence[Speech], fusion: Fusion | None = None) -> None:
        self.band, self._people = band, [own.stats[band.name] for own in people]
        self._side = Side.of(band, people)
        self._fusion = fusion
        self._embeddings = fusion.embeddings(band.name, people) if fusion else np.zeros(0)
        self._scorings: list[tuple[ScorerChoice, Scoring]] = []

    def trials(self, clips: Sequence[Speech], scorer: ScorerChoice) -> Trials:
        """By the scorer that the background was calibrated with, fused with its embedder if it has one."""
        side = Side.of(self.band, clips)
        quality = quality_of(self.band, side, self._pause_supervectors(clips), self._side)
        if scorer == DEFAULT_SCORER:
            scores = side.vectors @ self._side.vectors.T
        else:
            scores = self.scores(clips, scorer)
        if self._fusion:
            embeddings = self._fusion.embeddings(self.band.name, clips)
            weighted_cosines, sessions = self._fusion.compare(self.band.name, embeddings, self._embeddings)
            return Trials(scores + weighted_cosines, quality._replace(embedded_session=sessions))
        return Trials(scores, quality)

    def scores(self, clips: Sequence[Speech], choice: ScorerChoice) -> np.ndarray:
        """(clips, people) by any scorer, whose models are made when they are first needed."""
        if choice == DEFAULT_SCORER:
            return Side.of(self.band, clips).vectors @ self._side.vectors.T
        scoring = next((own for known, own in self._scorings if known == choice), None)
        if scoring is None:
            scorer = choice.create()
            is_linear = isinstance(scorer, LinearScorer)
            scoring = (
                self._of_statistics(cast(LinearScorer, scorer)) if is_linear else self._of_frames(scorer)
            )
            self._scorings.append((choice, scoring))
        scores = scoring(clips)
        if scores.shape != (len(clips), len(self._people)) or not np.isfinite(scores).all():
            raise ValueError(f"the {choice.name} scorer must give one finite score a model")
        return scores

    def _pause_supervectors(self, clips: Sequence[Speech]) -> np.ndarray:
        """Zeros where the clip is an enrolment, as in ``resembles``, since a roster keeps no pauses."""
        name = self.band.name
        supervectors = np.zeros((len(clips), len(self.band.nap.mean)), np.float32)
        rows = [row for row, clip in enumerate(clips) if name in clip.pauses]
        supervectors[rows] = self.band.supervectors([clips[row].pauses[name] for row in rows])
        return supervectors

    def _of_statistics(self, scorer: LinearScorer) -> Scoring:
        """The mean over the streams, for statistics that NAP has compensated."""

        def compensated(stats: Sequence[Stats]) -> list[Stats]:
            return list(map(with_supervector, stats, unit(self.band.supervectors(stats))))

        def clip_vector(stats: Stats) -> np.ndarray:
            streams = (jax.tree.map(itemgetter(index), stats) for index in range(len(ubms)))
            return np.hstack([scorer.stats_vector(own) for own in streams])

        ubms = self.band.ubm.by_stream
        models = _adapted(compensated(self._people), FEW_FRAMES, ("means", "weights"))
        people = np.hstack(list(map(scorer.model_vectors, models, ubms))) / len(ubms)

        def scores(clips: Sequence[Speech]) -> np.ndarray:
            stats = compensated([clip.stats[self.band.name] for clip in clips])
            return np.array([clip_vector(own) for own in stats]) @ people.T

        return scores

    def _of_frames(self, scorer: jaxgmm.Scorer) -> Scoring:
        """The mean over the streams, less the UBM's own score."""
        models = _adapted(self._people, RELEVANCE, ("means",))

        def scores(clips: Sequence[Speech]) -> np.ndarray:
            samples, by_stream = [clip.frame_samples[self.band.name] for clip in clips], []
            for stream, (people, ubm) in enumerate(zip(models, self.band.ubm.by_stream, strict=True)):
                frames, weights = [own.frames[stream] for own in samples], [own.weights for own in samples]
                own = np.asarray(jaxgmm.score_many(people, frames, scorer, ubm, weights))
                by_stream.append(own - np.asarray(jaxgmm.score_many(ubm[None], frames, scorer, ubm, weights)))
            return np.mean(by_stream, axis=0)

        return scores


def _adapted(people: Sequence[Stats], relevance: float, update: tuple[str, ...]) -> list[GMM]:
    """For each stream, a stack of the people's models."""
    models = [jaxgmm.map_step(stats, relevance, update) for stats in people]

    def of_stream(index: int) -> GMM:
        return jax.tree.map(lambda *leaves: np.stack([leaf[index] for leaf in leaves]), *models)

    return [of_stream(index) for index in range(len(people[0].counts))]
