"""Scoring speech against enrolled people, with any scorer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np

import jaxgmm
from jaxgmm import LinearScorer
from jaxgmm.speakers.model.background import Band
from jaxgmm.speakers.model.channels import FEW_FRAMES
from jaxgmm.speakers.model.speech import Speech

RELEVANCE = 8.0  # the frames that a component needs to move halfway to a speaker's own mean
PEOPLE_A_BATCH = 64


@dataclass(frozen=True)
class ScorerChoice:
    """A scorer as a file can hold it. Defaults are spelt out, so that a later release scores the same."""

    name: str
    options: dict[str, Any]

    @classmethod
    def of(cls, scorer: "str | jaxgmm.Scorer | ScorerChoice") -> "ScorerChoice":
        if isinstance(scorer, ScorerChoice):
            return scorer
        instance = jaxgmm.scorer(scorer)
        for name, entry in jaxgmm.plugins().scorers.items():
            if entry.factory is type(instance):
                return cls(name, {f.name: getattr(instance, f.name) for f in fields(instance) if f.init})
        if isinstance(scorer, str):
            return cls(scorer, {})
        raise ValueError(f"a roster saves its scorer by name: register {type(scorer).__name__} first")

    def create(self) -> jaxgmm.Scorer:
        # JSON turns tuples into lists, which are not hashable.
        options = {key: tuple(v) if isinstance(v, list) else v for key, v in self.options.items()}
        return jaxgmm.scorer(self.name, **options)


DEFAULT_SCORER = ScorerChoice("cosine", {})


class LinearPanel:
    """People with these sums in one band, for a scorer that needs only statistics."""

    def __init__(self, name: str, band: Band, scorer: LinearScorer, sums: Sequence[np.ndarray]) -> None:
        self.name, self.band, self.scorer = name, band, scorer
        self._people = _model_vectors(band, scorer, sums)

    def scores(self, clips: Sequence[Speech]) -> np.ndarray:
        return self.scores_of_sums([clip.sums[self.name] for clip in clips])

    def scores_of_sums(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """(clips, people) in deviations of the cohort's scores on that clip, from their mean."""
        mixtures, sums = self.band.mixtures, self.band.cleaned(np.stack(clips))
        views = range(len(mixtures.models))
        vectors = np.array(
            [np.hstack([self.scorer.stats_vector(mixtures.stats(v, own)) for v in views]) for own in sums]
        )
        cohort = vectors @ _cohort_vectors(self.band, self.scorer).T
        spreads = cohort.std(1, keepdims=True) + np.finfo(np.float32).tiny
        return _finite(self.scorer, (vectors @ self._people.T - cohort.mean(1, keepdims=True)) / spreads)


class FramePanel:
    """The same for a scorer that takes frames. Each view is scored apart, measured from the background."""

    def __init__(self, name: str, band: Band, scorer: jaxgmm.Scorer, sums: Sequence[np.ndarray]) -> None:
        self.name, self.scorer, self._backgrounds, people = name, scorer, band.mixtures.models, np.stack(sums)
        self._models = [
            band.mixtures.adapted(v, people, RELEVANCE, ("means",)) for v in range(people.shape[1])
        ]

    def scores(self, clips: Sequence[Speech]) -> np.ndarray:
        samples, views = [clip.samples[self.name] for clip in clips], []
        for view, (people, background) in enumerate(zip(self._models, self._backgrounds, strict=True)):
            frames, weights = [own.frames[view] for own in samples], [own.weights for own in samples]
            own, baseline = (
                np.asarray(jaxgmm.score_many(models, frames, self.scorer, background, weights))
                for models in (people, background[None])
            )
            views.append(own - baseline)
        return _finite(self.scorer, np.mean(views, axis=0))


def panel(
    name: str, band: Band, scorer: jaxgmm.Scorer, sums: Sequence[np.ndarray]
) -> LinearPanel | FramePanel:
    if isinstance(scorer, LinearScorer):
        return LinearPanel(name, band, scorer, sums)
    return FramePanel(name, band, scorer, sums)


def _model_vectors(band: Band, scorer: LinearScorer, people: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    def vectors(sums: np.ndarray, view: int) -> Any:
        models = band.mixtures.adapted(view, sums, FEW_FRAMES, ("means", "weights"))
        return scorer.model_vectors(models, band.mixtures.models[view])

    starts = range(0, len(people), PEOPLE_A_BATCH)
    batches = (band.cleaned(np.array(people[start : start + PEOPLE_A_BATCH])) for start in starts)
    return np.vstack([np.hstack([vectors(sums, view) for view in range(sums.shape[1])]) for sums in batches])


@lru_cache(maxsize=4)
def _cohort_vectors(band: Band, scorer: LinearScorer) -> np.ndarray:
    return _model_vectors(band, scorer, band.cohort)


def _finite(scorer: jaxgmm.Scorer, scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ValueError(f"{type(scorer).__name__} must give one finite score a model")
    return scores
