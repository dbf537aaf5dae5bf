"""Fitting an embedder's fusion to a background."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxgmm.speakers.audio import augmentation
from jaxgmm.speakers.backend.background import Background, Band
from jaxgmm.speakers.backend.choices import EmbedderChoice, ScorerChoice
from jaxgmm.speakers.backend.fusion import Fusion
from jaxgmm.speakers.backend.impostor_trials import ENROLMENT_SECONDS, excerpt, usable_in
from jaxgmm.speakers.backend.plda import PLDA, SEGMENT_FRAMES, fit_plda
from jaxgmm.speakers.backend.scoring import SpeakerModels
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.backend.supervectors import unit
from jaxgmm.speakers.backend.training_corpus import COPIES, TrainingCorpus
from jaxgmm.speakers.embedders import Embedder, embed_frames
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.features.streams import segments_of
from jaxgmm.speakers.work import require_each

CLIPS_A_SPEAKER = 4
FEWEST_SPEAKERS = 3
FEWEST_TO_CLUSTER_BY = 100  # with fewer speakers, PLDA takes chance differences for those of voices


def fit_fusion(
    background: Background,
    choice: EmbedderChoice,
    corpus: TrainingCorpus,
    training: Sequence[int],
    held_out: Sequence[int],
) -> Fusion:
    """The weights come from the ``held_out`` speakers' trials, and the PLDA from the ``training`` ones.

    If too few were held out, the weights come from everyone's.
    """
    embedder = choice.create()
    extractor = replace(Extractor.of(background), embedder=embedder, keeps_pauses=False)

    def enrolment_and_clips(speaker: int) -> list[Speech]:
        """The clips have other words than the enrolment, and each is in a session of its own."""
        random = np.random.default_rng([corpus.seed, speaker])
        enrolment, rest = np.array_split(corpus.samples(speaker, 2 * ENROLMENT_SECONDS), 2)
        clips = [
            augmentation.augment(excerpt(rest, random), random, corpus.noises) for _ in range(CLIPS_A_SPEAKER)
        ]
        return [extractor.of_chunks([samples]) for samples in (enrolment, *clips)]

    speakers = held_out if len(held_out) >= FEWEST_SPEAKERS else [*training, *held_out]
    speech = require_each(enrolment_and_clips, speakers, "Fitting the fusion", corpus.progress)
    people, clips = [own[0] for own in speech], [clip for own in speech for clip in own[1:]]
    means, weights = {}, {}
    for name, band in background.bands.items():
        means[name], weights[name] = _mean_and_weight(band, background.scorer, people, clips)
    return Fusion(
        choice, means, weights, _plda(embedder, corpus, training), len(training) >= FEWEST_TO_CLUSTER_BY
    )


def _mean_and_weight(
    band: Band, scorer: ScorerChoice, people: list[Speech], clips: list[Speech]
) -> tuple[np.ndarray, float]:
    rows, columns = usable_in(band, clips), usable_in(band, people)
    is_target = np.array(rows)[:, None] // CLIPS_A_SPEAKER == np.array(columns)
    if is_target.any(0).sum() < FEWEST_SPEAKERS:
        raise ValueError(
            f"fitting an embedder needs at least {FEWEST_SPEAKERS} speakers with some seconds of speech each"
        )
    people, clips = [people[column] for column in columns], [clips[row] for row in rows]
    enrolled, tested = (
        unit(np.stack([own.embeddings[band.name] for own in side])) for side in (people, clips)
    )
    mean = (enrolled.mean(0) + tested.mean(0)) / 2
    cosines = unit(tested - mean) @ unit(enrolled - mean).T
    return mean, fusion_weight(SpeakerModels(band, people).scores(clips, scorer), cosines, is_target)


def fusion_weight(scores: np.ndarray, cosines: np.ndarray, is_target: np.ndarray) -> float:
    """By Fisher's linear discriminant between target and impostor trials, so a useless embedder gets about 0.

    It is at most that which gives both scores the same spread. The trials that it is fitted on have short
    enrolments and harsh sessions, which understate what the mixtures do in use.
    """
    trials = np.stack([scores, cosines], axis=-1)
    spreads = trials[~is_target].std(0) + 1e-12
    targets, impostors = trials[is_target] / spreads, trials[~is_target] / spreads
    covariance = np.cov(targets.T) + np.cov(impostors.T)
    of_scores, of_cosines = np.linalg.lstsq(covariance, targets.mean(0) - impostors.mean(0))[0]
    if of_cosines <= 0:
        return 0.0
    return float(of_cosines / max(of_scores, of_cosines) * spreads[0] / spreads[1])


def _plda(embedder: Embedder, corpus: TrainingCorpus, speakers: Sequence[int]) -> PLDA:
    def sessions_of(speaker: int) -> list[np.ndarray]:
        # Every recording has the telephone band, for which about half of the copies went over a line.
        return [
            np.stack([embed_frames(embedder, samples, rows) for rows in segments_of(speech, SEGMENT_FRAMES)])
            for samples, _, speech in corpus.by_band(speaker, COPIES)["telephone"]
        ]

    return fit_plda(require_each(sessions_of, speakers, "Embedding", corpus.progress))
