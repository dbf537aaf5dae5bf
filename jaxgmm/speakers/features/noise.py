"""The noise under some speech, as heard in its quietest frames."""

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.features.spectra import MEL_KNEE, SIZE, filterbank
from jaxgmm.speakers.features.vad import ENERGY_WEIGHTS, SILENCE

PAUSE_FRAMES = 25  # how far beside a segment its pauses may lie
HIGHEST_SNR_DB = 40.0  # less noise than this changes no feature
# A word that is cut close has no true pause. So the estimate is raised, by up to so much for no frames.
SHORT_FRAMES, SHORT_DB = 120, 17


def pauses_of(spectra: np.ndarray, speech: np.ndarray) -> np.ndarray:
    """The indices of the quietest frames in and beside a segment: one for every four of speech."""
    first = max(speech[0] - PAUSE_FRAMES, 0)
    energy = spectra[first : speech[-1] + PAUSE_FRAMES] @ ENERGY_WEIGHTS
    is_digital_silence = energy <= SILENCE * energy.max()
    order = np.argsort(np.where(is_digital_silence, np.inf, energy))
    return first + order[: 1 + len(speech) // 4]


def snr_db(spectra: np.ndarray, speech: np.ndarray, pauses: np.ndarray) -> float:
    """The signal-to-noise ratio of a segment, as a mean over mel bands that a telephone keeps."""
    bank = filterbank(16, 200, 3700, MEL_KNEE, SIZE, RATE)
    signal, noise = (spectra[rows].mean(0) @ bank + 1e-30 for rows in (speech, pauses))
    ratios = 10 * np.log10(signal / noise) + SHORT_DB * max(1 - len(speech) / SHORT_FRAMES, 0)
    return float(np.minimum(ratios, HIGHEST_SNR_DB).mean())
