"""Whether a sound has a pitch, by its cepstral peak prominence (Hillenbrand and others, 1994)."""

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.features.spectra import moving_average, power_spectra

WINDOW, HOP, SIZE = 640, 320, 1024  # long enough to resolve a low voice's harmonics
LOWEST_BIN, HIGHEST_BIN = 6, 128  # 100 to 2,000 Hz, where they stand out
ENVELOPE_BINS = 12  # on each side
FLOOR = 1e-3
PERIODS = slice(RATE // 400, RATE // 70)
LEAST_PROMINENCE = 0.45  # noise has about 0.35 by chance


def is_voiced(samples: np.ndarray) -> bool:
    """Whether at least a tenth of the frames have the harmonics of a voice."""
    powers = power_spectra(samples, WINDOW, HOP, SIZE)[:, : HIGHEST_BIN + 1]
    logs = np.log(powers + FLOOR * powers[:, LOWEST_BIN:].mean(1, keepdims=True) + 1e-30)
    ripples = logs - moving_average(logs.T, ENVELOPE_BINS).T
    ripples[:, :LOWEST_BIN] = 0
    cepstra = np.fft.irfft(ripples, SIZE) * SIZE / (2 * HIGHEST_BIN)
    return bool(np.quantile(cepstra[:, PERIODS].max(1), 0.9) >= LEAST_PROMINENCE)
