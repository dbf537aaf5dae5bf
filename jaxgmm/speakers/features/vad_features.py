"""The VAD's features: 25 frames a second, in the band that every telephone keeps.

Speech changes its shape about four times a second, and its harmonics glide. Music holds its notes, machines
their spectrum, and animals and babies have another pitch.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.features.spectra import HERTZ, MEL_KNEE, SIZE, dct_basis, filterbank, moving_average

STEP = 4  # frames; every other length here is in steps
BANDS, CEPSTRA, COARSE_CEPSTRA = 22, 12, 7
FLOOR = 1e-4  # of the loudest step nearby
NEAR, FAR = 3, 12
SHIFTS = (-4, -2, -1, 1, 2, 4)
HARMONIC_BINS = np.flatnonzero((HERTZ > 200) & (HERTZ < 2600))
PITCH_RANGES, PITCHES_A_RANGE = 8, 12
PITCHES = np.geomspace(80, 1000, PITCH_RANGES * PITCHES_A_RANGE)
LAGS = (1, 2, 4, 8)


def vad_features(spectra: np.ndarray) -> np.ndarray:
    """(steps, features) from at least one frame's spectrum. The last step is filled with its last frame."""
    frames = np.minimum(np.arange(-(-len(spectra) // STEP) * STEP), len(spectra) - 1)
    bands = (spectra @ filterbank(BANDS, 200, 3700, MEL_KNEE, SIZE, RATE))[frames].reshape(-1, STEP, BANDS)
    levels = bands.mean((1, 2))
    peaks = sliding_window_view(np.pad(levels, FAR), 2 * FAR + 1).max(1) + np.float32(1e-20)
    cepstra = np.log(bands / peaks[:, None, None] + FLOOR) @ dct_basis(BANDS, CEPSTRA)
    pairs = frames.reshape(-1, STEP)[:, 1:3]
    harmonics = _harmonics(spectra[:, HARMONIC_BINS][pairs].sum(1) / peaks[:, None])
    return np.hstack(
        [_envelope(cepstra), harmonics, *_loudness_weighted_means(harmonics, np.sqrt(levels / peaks))]
    )


def _shifted(values: np.ndarray, shift: int) -> np.ndarray:
    return values[np.clip(np.arange(len(values)) + shift, 0, len(values) - 1)]


def _envelope(cepstra: np.ndarray) -> np.ndarray:
    """The spectral envelope, and how it changes: within a step, between steps, and over longer spans."""
    means = cepstra.mean(1)
    coarse = means[:, :COARSE_CEPSTRA]
    flux = np.log(np.abs(np.diff(cepstra, axis=1)).mean(1) + 0.05)
    flux = np.column_stack([flux[:, 0], flux[:, 1:5].mean(1), flux[:, 5:].mean(1)])
    spreads = [
        np.log(np.abs(moving_average(means**2, reach) - moving_average(means, reach) ** 2) + 0.05)
        for reach in (NEAR, FAR)
    ]
    changes = [_shifted(coarse, shift) - coarse for shift in SHIFTS]
    # From the mean nearby, since that is as much the microphone's as the sound's.
    return np.hstack(
        [means - 0.7 * moving_average(means, FAR), flux, moving_average(flux, NEAR), *spreads, *changes]
    )


def _harmonics(powers: np.ndarray) -> np.ndarray:
    """The harmonics' depth, how well each range of pitches fits them, and their correlation over time."""
    harmonics = np.log(powers + FLOOR * powers.max(1, keepdims=True) + FLOOR**2) @ _high_pass_lifter()
    depth = np.sqrt(np.square(harmonics).sum(1, keepdims=True) + 1)
    harmonics /= depth
    fits = (harmonics @ _combs()).reshape(len(harmonics), PITCH_RANGES, -1).max(2)
    correlations = [
        ((_shifted(harmonics, -lag) + _shifted(harmonics, lag)) * harmonics).sum(1) for lag in LAGS
    ]
    return np.column_stack([np.log(depth), fits, *correlations])


def _loudness_weighted_means(values: np.ndarray, loudness: np.ndarray) -> list[np.ndarray]:
    weights = loudness[:, None] + np.float32(1e-3)
    return [moving_average(values * weights, reach) / moving_average(weights, reach) for reach in (NEAR, FAR)]


@cache
def _high_pass_lifter() -> np.ndarray:
    envelope = dct_basis(len(HARMONIC_BINS), 5)
    return np.eye(len(envelope), dtype=np.float32) - envelope @ envelope.T


@cache
def _combs() -> np.ndarray:
    combs = np.cos(2 * np.pi * HERTZ[HARMONIC_BINS, None] / PITCHES)
    return (combs / np.linalg.norm(combs, axis=0)).astype(np.float32)
