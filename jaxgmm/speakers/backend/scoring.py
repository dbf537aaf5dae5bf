"""Scoring clips against the people who are enrolled in one band, with any scorer."""

from collections.abc import Callable, Sequence
from functools import cached_property

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM, LinearScorer, Stats
from jaxgmm.speakers.backend import calibration
from jaxgmm.speakers.backend.background import Band
from jaxgmm.speakers.backend.calibration import Trials
from jaxgmm.speakers.backend.scorers import DEFAULT_SCORER, ScorerChoice
from jaxgmm.speakers.backend.sessions import occupancy_vector
from jaxgmm.speakers.backend.speech import Speech, seconds_in
from jaxgmm.speakers.backend.supervectors import FEW_FRAMES, with_supervector

RELEVANCE = 8.0  # of MAP adaptation, for a scorer that takes frames

Scoring = Callable[[Sequence[Speech]], np.ndarray]  # from clips to (clips, people) scores


class SpeakerModels:
    """People's models in the band of this ``name``. Each is made when it is first needed."""

    def __init__(self, name: str, band: Band, people: Sequence[Speech]) -> None:
        self.name, self.band, self._people = name, band, self._stats_of(name, people)
        self._scorings: list[tuple[ScorerChoice, Scoring]] = []

    @staticmethod
    def _stats_of(name: str, speech: Sequence[Speech]) -> list[Stats]:
        return [own.stats[name] for own in speech]

    def trials(self, clips: Sequence[Speech], scorer: ScorerChoice) -> Trials:
        """(clips, people) scores, with their quality measures."""
        occupancies, seconds = _quality(self._stats_of(self.name, clips))
        reliability, session_vectors, novelties = self._quality
        reliabilities = np.outer(calibration.reliability(seconds), reliability)
        products = self.band.sessions.session_vectors(occupancies) @ session_vectors.T
        shared = calibration.shared_session(reliabilities, products, novelties[None])
        return Trials(self.scores(clips, scorer), shared)

    def scores(self, clips: Sequence[Speech], scorer: ScorerChoice) -> np.ndarray:
        """(clips, people)."""
        scoring = next((own for choice, own in self._scorings if choice == scorer), None)
        if scoring is None:
            self._scorings.append((scorer, scoring := self._scoring(scorer)))
        scores = scoring(clips)
        if scores.shape != (len(clips), len(self._people)) or not np.isfinite(scores).all():
            raise ValueError(f"the {scorer.name} scorer must give one finite score a model")
        return scores

    @cached_property
    def _quality(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (occupancies, seconds), sessions = _quality(self._people), self.band.sessions
        novelties = sessions.novelties(occupancies, seconds)
        return calibration.reliability(seconds), sessions.session_vectors(occupancies), novelties

    def _scoring(self, choice: ScorerChoice) -> Scoring:
        if choice == DEFAULT_SCORER:
            people = self.band.embeddings(self._people)
            return lambda clips: self.band.embeddings(self._stats_of(self.name, clips)) @ people.T
        scorer = choice.create()
        return self._of_statistics(scorer) if isinstance(scorer, LinearScorer) else self._of_frames(scorer)

    def _of_statistics(self, scorer: LinearScorer) -> Scoring:
        """The mean over the streams, for statistics that NAP has compensated."""

        def compensated(stats: Sequence[Stats]) -> list[Stats]:
            return list(map(with_supervector, stats, self.band.embeddings(stats)))

        def clip_vector(stats: Stats) -> np.ndarray:
            return np.hstack([scorer.stats_vector(_stream(stats, index)) for index in range(len(ubms))])

        ubms = self.band.ubm.by_stream
        models = _adapted(compensated(self._people), FEW_FRAMES, ("means", "weights"))
        people = np.hstack(list(map(scorer.model_vectors, models, ubms))) / len(ubms)
        return lambda clips: (
            np.array([*map(clip_vector, compensated(self._stats_of(self.name, clips)))]) @ people.T
        )

    def _of_frames(self, scorer: jaxgmm.Scorer) -> Scoring:
        """The mean over the streams, less the UBM's own score."""
        models = _adapted(self._people, RELEVANCE, ("means",))

        def scores(clips: Sequence[Speech]) -> np.ndarray:
            samples, by_stream = [clip.samples[self.name] for clip in clips], []
            for stream, (people, ubm) in enumerate(zip(models, self.band.ubm.by_stream, strict=True)):
                frames, weights = [own.frames[stream] for own in samples], [own.weights for own in samples]
                own = np.asarray(jaxgmm.score_many(people, frames, scorer, ubm, weights))
                by_stream.append(own - np.asarray(jaxgmm.score_many(ubm[None], frames, scorer, ubm, weights)))
            return np.mean(by_stream, axis=0)

        return scores


def _quality(stats: Sequence[Stats]) -> tuple[np.ndarray, np.ndarray]:
    """(N, O) occupancy vectors, and (N,) seconds."""
    return np.stack([occupancy_vector(own) for own in stats]), np.array([seconds_in(own) for own in stats])


def _stream(stats: Stats, index: int) -> Stats:
    return jax.tree.map(lambda leaf: leaf[index], stats)


def _adapted(people: Sequence[Stats], relevance: float, update: tuple[str, ...]) -> list[GMM]:
    """For each stream, a stack of the people's models."""
    models = [jaxgmm.map_step(stats, relevance, update) for stats in people]

    def of_stream(index: int) -> GMM:
        return jax.tree.map(lambda *leaves: np.stack([leaf[index] for leaf in leaves]), *models)

    return [of_stream(index) for index in range(len(people[0].counts))]
