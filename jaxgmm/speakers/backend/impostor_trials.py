"""Calibrating a background, on simulated households whose members are each other's impostors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from jaxgmm.speakers.audio import RATE, augmentation
from jaxgmm.speakers.audio.augmentation import Session
from jaxgmm.speakers.backend.background import Background, Band
from jaxgmm.speakers.backend.calibration import Calibration
from jaxgmm.speakers.backend.choices import DEFAULT_SCORER
from jaxgmm.speakers.backend.scoring import SpeakerModels, Trials
from jaxgmm.speakers.backend.speech import Speech, why_too_little
from jaxgmm.speakers.backend.training_corpus import TrainingCorpus
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.work import require_each

HOUSEHOLD_SIZE = 8
FEWEST_HOUSEHOLDS = 24  # and otherwise there are two for each speaker
ENROLMENT_SECONDS, CLIP_SECONDS = 25, (0.7, 8)
# Scores vary more among real sessions than among simulated ones, and an embedder's most.
WIDENING, FUSED_WIDENING = 1.08, 1.35
DISATTENUATION = 1.5  # the measure of transients is noisy, so least squares understates its slope


class Shared(Enum):
    """What a simulated household's recordings have in common.

    NAP was not trained on early reflections, nor on the noises at other speeds, so those stand for the
    channels and sounds that it has not heard.
    """

    NOTHING = auto()  # each clip has a session of its own, and enrolments are left as they are
    NOTHING_AUGMENTED = auto()  # each enrolment has one too
    NOISE = auto()
    REFLECTIONS = auto()
    SESSION = auto()  # a microphone, and mostly a room and a noise


# Households take these in turn. The first gives the baseline.
HOUSEHOLDS = (
    *[Shared.NOTHING, Shared.NOISE] * 2,
    Shared.NOTHING_AUGMENTED,
    Shared.SESSION,
    Shared.REFLECTIONS,
)


def calibrated(background: Background, corpus: TrainingCorpus, speakers: Sequence[int]) -> Background:
    """The background with each band's calibration fitted, on these speakers of the corpus."""
    extractor = Extractor.of(background)

    def household(index: int) -> dict[str, Trials]:
        random = np.random.default_rng([corpus.seed, index])
        identities = np.resize(random.permutation(len(speakers)), HOUSEHOLD_SIZE)
        voices = [corpus.samples(speakers[member], ENROLMENT_SECONDS) for member in identities.tolist()]
        if len(speakers) < HOUSEHOLD_SIZE:  # other speeds make more voices out of a few
            voices = [augmentation.at_speed(own, random, (0.9, 1.1)) for own in voices]
        if len(speakers) == 1:
            identities = np.arange(HOUSEHOLD_SIZE)
        recordings = _recorded(voices, HOUSEHOLDS[index % len(HOUSEHOLDS)], corpus.noises, random)
        people, clips = ([extractor.of_chunks([own]) for own in part] for part in recordings)
        by_band = {
            name: _impostor_trials(background, band, people, clips, identities)
            for name, band in background.bands.items()
        }
        return {name: trials for name, trials in by_band.items() if trials is not None}

    count = max(2 * len(speakers), FEWEST_HOUSEHOLDS)
    households = require_each(household, range(count), "Calibrating", corpus.progress)
    widening = FUSED_WIDENING if background.fusion else WIDENING
    fitted = {name: _fitted(name, households).widened(widening) for name in background.bands}
    if background.wide and background.scorer == DEFAULT_SCORER and not background.fusion:
        # A cosine has one scale in both bands. The narrow one hides much of a simulated channel, but not of a
        # shared vocabulary, so its own fit lets in more impostors who share one.
        fitted["telephone"] = fitted["wide"]
    bands: dict[str, Any] = {
        name: replace(band, calibration=fitted[name]) for name, band in background.bands.items()
    }
    return replace(background, **bands)


def _fitted(band: str, households: list[dict[str, Trials]]) -> Calibration:
    every = [own[band] for own in households if band in own]
    of_first_kind = households[:: len(HOUSEHOLDS)]
    sharing_nothing = [own[band].scores for own in of_first_kind if band in own]
    if not sharing_nothing:
        raise ValueError(
            "too little speech was found to calibrate on; give more speakers, or longer recordings"
        )
    scores, quality = jax.tree.map(lambda *parts: np.concatenate(parts), *every)
    fitted = Calibration.fit(scores, quality, baseline=float(np.concatenate(sharing_nothing).mean()))
    return replace(fitted, transients=DISATTENUATION * fitted.transients)


def _recorded(
    voices: list[np.ndarray], shared: Shared, noises: Sequence[np.ndarray], random: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each member's enrolment, and a clip of theirs."""
    clips, record = [excerpt(samples, random) for samples in voices], _recorder(shared, noises, random)
    enrolments = voices if shared is Shared.NOTHING else list(map(record, voices))
    return enrolments, list(map(record, clips))


def _recorder(
    shared: Shared, noises: Sequence[np.ndarray], random: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """What a household's recordings go through."""
    if shared in (Shared.NOTHING, Shared.NOTHING_AUGMENTED):
        return partial(augmentation.augment, random=random, noises=noises)
    if shared is Shared.REFLECTIONS:
        return partial(np.convolve, augmentation.early_reflections(random))
    if len(noises):
        noise = augmentation.at_speed(noises[int(random.integers(len(noises)))], random, (0.7, 1.4))
    else:
        noise = augmentation.coloured_noise(RATE, random)
    if shared is Shared.SESSION:
        return partial(Session.drawn(random, [noise]).record, random=random)
    return partial(augmentation.add_noise, noise=noise, below_db=random.uniform(5, 20), random=random)


def excerpt(samples: np.ndarray, random: np.random.Generator) -> np.ndarray:
    seconds = np.exp(random.uniform(*np.log(CLIP_SECONDS)))
    length = min(len(samples), round(RATE * seconds))
    begin = random.integers(len(samples) - length + 1)
    return samples[begin : begin + length]


def usable_in(band: Band, speech: Sequence[Speech]) -> list[int]:
    """The indices of those that can be scored in this band."""
    return [n for n, own in enumerate(speech) if band.name in own.stats and not why_too_little(own.seconds)]


def _impostor_trials(
    background: Background, band: Band, people: list[Speech], clips: list[Speech], identities: np.ndarray
) -> Trials | None:
    rows, columns = usable_in(band, clips), usable_in(band, people)
    is_impostor = identities[rows][:, None] != identities[columns][None]
    if is_impostor.sum() < 2:
        return None
    models = SpeakerModels(band, [people[index] for index in columns], background.fusion)
    trials = models.trials([clips[index] for index in rows], background.scorer)
    return cast(Trials, jax.tree.map(lambda leaf: leaf[is_impostor], trials))
