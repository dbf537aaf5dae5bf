"""Yuo and Wang's front end, which the classic recipe uses."""

from typing import Any

import numpy as np

from jaxgmm.speakers import audio
from jaxgmm.speakers.features.spectra import MEL_KNEE, dct_basis, filterbank, power_spectra

RATE = 10_000
WINDOW, HOP = 256, 128
FRAME_RATE = RATE / HOP
BANDS, CEPSTRA = 20, 12
# A band counts as no weaker than this share of its frame's strongest, which keeps the logarithm finite.
BAND_FLOOR = 1e-10


def features(recording: Any, rate: float | None = None) -> np.ndarray:
    """The classic recipe's mel-frequency cepstral coefficients (MFCCs), from 25.6 ms windows at 10 kHz.

    Args:
        recording: a path, a pair ``(samples, rate)``, or samples with ``rate``.
        rate: the sample rate of any arrays, in hertz.

    Returns:
        (frames, 12) every 12.8 ms, without the zeroth. Frames of digital silence are left out.

    Raises:
        BadRecording: if it cannot be read, or is shorter than a window.

    Example:
        >>> jaxgmm.speakers.features(np.random.default_rng(0).normal(size=10_000), 10_000).shape
        (77, 12)
    """
    source = audio.as_source(recording, rate)
    if not len(frames := frames_of(source)):
        reason = f"has 0 s of sound, and at least {WINDOW / RATE} s is needed"
        raise audio.BadRecording(audio.name_of(source), reason)
    return frames


def frames_of(source: audio.Source) -> np.ndarray:
    """The features, of which there may be none."""
    parts, rest = [np.zeros((0, CEPSTRA), np.float32)], np.zeros(0, np.float32)
    for chunk in audio.Stream(source, RATE):
        samples = np.concatenate([rest, chunk])
        spectra = power_spectra(samples, WINDOW, HOP, WINDOW)
        parts.append(_cepstra(spectra))
        rest = samples[len(spectra) * HOP :]
    return np.concatenate(parts)


def seconds_in(frames: int) -> float:
    """The sound that gives so many frames, to within half a hop."""
    return ((frames - 0.5) * HOP + WINDOW) / RATE if frames else 0.0


def _cepstra(spectra: np.ndarray) -> np.ndarray:
    bands = spectra @ filterbank(BANDS, 0.0, RATE / 2, MEL_KNEE, WINDOW, RATE)
    peaks = bands.max(1)
    relative = bands[peaks > 0] / peaks[peaks > 0, None]
    return np.log(np.maximum(relative, BAND_FLOOR)) @ dct_basis(BANDS, CEPSTRA)[:, 1:]
