"""The speech that a background is trained on: a bounded amount, read afresh and augmented on demand."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxgmm.display import Progress
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, augmentation
from jaxgmm.speakers.audio.corpus import recordings_of, speakers_of
from jaxgmm.speakers.features.bandwidth import is_wideband
from jaxgmm.speakers.features.spectra import FRAME_RATE, spectra_of
from jaxgmm.speakers.features.vad import speech_frames
from jaxgmm.speakers.work import require_each

T = TypeVar("T")

# Bounds on the audio used, and so on the time. More speakers help more than more of each.
MOST_SPEAKERS, MOST_HOURS, MOST_SECONDS_EACH = 6000, 16, 300
MOST_NOISES, NOISE_SECONDS = 500, 10
COPIES = 2  # of each recording, in simulated sessions
LEAST_FRAMES = 25  # of speech in a recording


class Recording(NamedTuple):
    samples: np.ndarray
    spectra: np.ndarray
    speech: np.ndarray  # the indices of its frames

    @classmethod
    def of(cls, samples: np.ndarray) -> "Recording":
        spectra = spectra_of(samples)
        speech = speech_frames(spectra)
        return cls(samples, spectra, speech if len(speech) >= LEAST_FRAMES else speech[:0])


@dataclass(frozen=True)
class TrainingCorpus:
    speakers: Sequence[Sequence[Any]]
    noises: Sequence[np.ndarray]
    seed: int
    progress: Progress

    @classmethod
    def of(
        cls, speech: Any, noise: Any, rate: float | None, seed: int, progress: Progress
    ) -> "TrainingCorpus":
        """From the arguments of ``train_background``."""
        groups = speech if isinstance(speech, list | tuple) else [speech]
        speakers = [own for group in groups for own in speakers_of(group, rate, loose_files=True).values()]
        if not speakers:
            raise ValueError("speech must name at least one folder of speakers")
        sounds = [] if noise is None else _at_most(recordings_of(noise, rate, "noise"), MOST_NOISES)
        noises = require_each(
            lambda own: audio.read(own, RATE, NOISE_SECONDS * RATE), sounds, "Reading", progress
        )
        return cls(_at_most(speakers, MOST_SPEAKERS), [own for own in noises if len(own)], seed, progress)

    def recordings(self, speaker: int) -> list[np.ndarray]:
        """The beginning of their speech, in blocks."""
        left = round(min(MOST_HOURS * 3600 / len(self.speakers), MOST_SECONDS_EACH) * RATE)
        blocks: list[np.ndarray] = []
        for source in self.speakers[speaker]:
            if left > 0:
                samples = audio.read(source, RATE, left)
                blocks += audio.blocks([samples])
                left -= len(samples)
        return blocks

    def samples(self, speaker: int, seconds: int) -> np.ndarray:
        """The beginning of their recordings, joined."""
        return np.concatenate(self.recordings(speaker))[: seconds * RATE]

    def speech_seconds(self) -> dict[str, np.ndarray]:
        """How much each speaker has in the telephone band, and in the wide one if most speech has that."""

        def count(speaker: int) -> list[int]:
            originals = self.by_band(speaker, copies=0)
            return [sum(len(own.speech) for own in originals.get(band, [])) for band in ("telephone", "wide")]

        counts = require_each(count, range(len(self.speakers)), "Finding speech", self.progress)
        telephone, wide = np.transpose(counts) / FRAME_RATE
        return {"telephone": telephone} | ({"wide": wide} if 2 * wide.sum() > telephone.sum() else {})

    def by_band(self, speaker: int, copies: int) -> dict[str, list[Recording]]:
        """Their recordings with speech, and copies in simulated sessions, in each band that they have."""
        random = np.random.default_rng([self.seed, copies, speaker])
        found: dict[str, list[Recording]] = defaultdict(list)
        for original in map(Recording.of, self.recordings(speaker)):
            if not len(original.speech):
                continue
            wide, telephone = [original], [original]
            for _ in range(copies):
                wide.append(copy := Recording.of(augmentation.augment(original.samples, random, self.noises)))
                is_call = random.random() < 0.5
                telephone.append(
                    Recording.of(augmentation.telephone(copy.samples, random)) if is_call else copy
                )
            found["telephone"] += [own for own in telephone if len(own.speech)]
            if is_wideband(original.spectra[original.speech]):
                found["wide"] += [own for own in wide if len(own.speech)]
        return {band: own for band, own in found.items() if own}


def _at_most(items: list[T], most: int) -> list[T]:
    return items[:: -(-len(items) // most)]
