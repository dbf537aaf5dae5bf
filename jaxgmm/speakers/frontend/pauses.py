"""What is heard between the words: the room, and whatever is running in it."""

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.frontend.detector import ENERGY_WEIGHTS, SILENCE
from jaxgmm.speakers.frontend.spectra import MEL_KNEE, SIZE, filterbank

SHARE, REACH = 0.25, 25  # how many pauses are taken, and from how many frames beside the speech
BANDS = 16
QUIETEST_DB = -40.0  # less noise than this changes no feature
# A word cut close has no true pause, and its quietest frames are about 9 dB above the room's.
SHORT_FRAMES, SHORT_DB = 120, 17


def pauses_in(spectra: np.ndarray, speech: np.ndarray) -> np.ndarray:
    """The indices of the quietest frames in and beside a stretch of speech."""
    first = max(speech[0] - REACH, 0)
    energy = spectra[first : speech[-1] + REACH] @ ENERGY_WEIGHTS
    order = np.argsort(np.where(energy > SILENCE * energy.max(), energy, np.inf))
    return first + order[: 1 + int(SHARE * len(speech))]


def noise_db(spectra: np.ndarray, speech: np.ndarray, pauses: np.ndarray) -> float:
    """The pauses' level against the speech's, as a mean over the bands that a telephone keeps."""
    bank = filterbank(BANDS, 200, 3700, MEL_KNEE, SIZE, RATE)
    quiet, loud = (spectra[rows].mean(0) @ bank + 1e-30 for rows in (pauses, speech))
    levels = 10 * np.log10(quiet / loud) - SHORT_DB * max(1 - len(speech) / SHORT_FRAMES, 0)
    return float(np.maximum(levels, QUIETEST_DB).mean())
