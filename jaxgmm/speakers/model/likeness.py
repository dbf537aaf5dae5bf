"""How alike two voices are, for any amount of speech: about 0 for two people, and 1 for one sitting."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgmm.speakers.frontend.spectra import FRAME_RATE
from jaxgmm.speakers.model import channels
from jaxgmm.speakers.model.background import Background, Band
from jaxgmm.speakers.model.scoring import PEOPLE_A_BATCH
from jaxgmm.speakers.model.speech import Speech, shared_band

NOISE_SECONDS = 18.0  # in this much speech, the voice and the accidents of what was said weigh the same
CHANCE_SECONDS = 2.8  # and in this much, half of the difference in the use of components is chance
STRANGEST_VOICE = 0.8
COHORT_STEP = 8  # a few of its people give their mean distance closely enough
ONE_VOICE = 0.6
MOST_COMPARED = 200  # among more people, a second name for one of them changes nothing


def clarity(seconds: Any) -> Any:
    """The cosine of so much speech with the voice itself. That of two pieces is the product of theirs."""
    return np.sqrt(seconds / (seconds + NOISE_SECONDS))


def strangeness(band: Band, counts: np.ndarray) -> np.ndarray:
    """How unlike the background's is each use (N, V, K) of the components. It is 0 for the cohort."""

    def hellinger(counts: np.ndarray) -> np.ndarray:
        shares, weights = counts / counts.sum(-1, keepdims=True), np.asarray(band.mixtures.stack.weights)
        chance = 1 + CHANCE_SECONDS * FRAME_RATE / counts[:, 0].sum(1)
        return np.square(np.sqrt(shares) - np.sqrt(weights)).sum(-1).mean(-1) / chance

    return hellinger(counts) / hellinger(band.cohort_counts[..., 0].astype(np.float32)).mean() - 1


def monotony(strangeness: Any) -> Any:
    """The strangeness beyond any ordinary voice's, as of a synthesiser. All such speech is alike."""
    return np.maximum(strangeness - STRANGEST_VOICE, 0)


def distances(band: Band, people: Sequence[np.ndarray]) -> np.ndarray:
    """How far the voice in each of these sums lies from the average voice. It is 1 for the cohort."""

    def measured(batch: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        sums = np.array(batch)
        frames, offsets = sums[:, 0, :, 0].sum(1), channels.voice_offsets(sums, band.nuisances.unpacked)
        lengths = np.linalg.norm(offsets, axis=2).mean(1) / frames ** (1 - channels.DAMPING)
        return lengths * clarity(frames / FRAME_RATE)

    own = [
        measured(people[start : start + PEOPLE_A_BATCH]) for start in range(0, len(people), PEOPLE_A_BATCH)
    ]
    return np.concatenate(own) / measured(band.cohort[::COHORT_STEP]).mean()


def likenesses(background: Background, speech: Sequence[Speech]) -> np.ndarray:
    """For each pair, in the best band that they share; NaN if there is none."""
    bands = np.array([[shared_band(one, other) for other in speech] for one in speech], object)
    found = np.full((len(speech), len(speech)), np.nan)
    for name, band in background.bands.items():
        if not (pairs := bands == name).any():
            continue
        members = np.flatnonzero(pairs.any(1)).tolist()
        sums, cells = np.stack([speech[index].sums[name] for index in members]), np.ix_(members, members)
        scales = clarity(sums[:, 0, :, 0].sum(1) / FRAME_RATE) * np.sqrt(
            1 + monotony(strangeness(band, sums[..., 0]))
        )
        prints = band.voiceprints(sums) / scales[:, None].astype(np.float32)
        found[cells] = np.where(pairs[cells], prints @ prints.T, found[cells])
    return found


def likeness(background: Background, one: Speech, other: Speech) -> float:
    return float(likenesses(background, [one, other])[0, 1])


def voices_of(background: Background, speech: Sequence[Speech]) -> np.ndarray:
    """For each, who stands for their voice: of those plainly one person, the one with most speech."""
    voices = np.arange(len(speech))
    if 1 < len(speech) <= MOST_COMPARED:
        alike, leaders = likenesses(background, speech), list[int]()
        for index in sorted(range(len(speech)), key=lambda index: -speech[index].frames):
            voices[index] = next((leader for leader in leaders if alike[index, leader] >= ONE_VOICE), index)
            leaders += [index] * int(voices[index] == index)
    return voices
