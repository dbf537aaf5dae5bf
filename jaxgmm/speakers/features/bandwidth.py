"""Whether a recording is wideband, or lost its high band to a telephone, a low sample rate or a codec."""

import numpy as np

from jaxgmm.speakers.features.spectra import FRAME_RATE, HERTZ, LOUD, quantile

LOW_BAND, HIGH_BAND = (HERTZ > 200) & (HERTZ < 4000), (HERTZ > 6200) & (HERTZ < 7000)
LEAST_DB = -43  # the window's leakage alone gives an empty band about -48


def is_wideband(spectra: np.ndarray) -> bool:
    """From the spectra of a recording's speech frames.

    Noise that was added after a telephone line fills the high band too. A second of wideband speech has
    fricatives that rise above such noise, but a lone word may have none, so any level there will do for it.
    """
    low, high = spectra[:, LOW_BAND].mean(1), spectra[:, HIGH_BAND].mean(1)
    noise = quantile(high, 1 - LOUD) if len(spectra) >= FRAME_RATE else 0
    return quantile(high, LOUD) - 4 * noise > 10 ** (LEAST_DB / 10) * quantile(low, LOUD)
