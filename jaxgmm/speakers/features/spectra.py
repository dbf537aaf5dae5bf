"""The steps from samples to cepstra that all front ends share."""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxgmm.speakers.audio import RATE

MEL_KNEE = 700.0
LOUD = 0.95  # the quantile that stands for the loud frames
# How rosters cut sound into frames, in samples. Saved models depend on these.
WINDOW, HOP, SIZE, EMPHASIS = 352, 160, 512, 0.97
FRAME_RATE = RATE / HOP
HERTZ = np.fft.rfftfreq(SIZE, 1 / RATE)
EMPHASIS_GAIN = (np.abs(1 - EMPHASIS * np.exp(-2j * np.pi * HERTZ / RATE)) ** 2).astype(np.float32)


def spectra_of(samples: np.ndarray) -> np.ndarray:
    """(frames, len(HERTZ)) pre-emphasised powers, at no particular scale."""
    centred = samples - samples.mean()
    centred /= np.abs(centred).max() or 1
    return power_spectra(centred[1:] - EMPHASIS * centred[:-1], WINDOW, HOP, SIZE)


def power_spectra(samples: np.ndarray, window: int, hop: int, size: int) -> np.ndarray:
    """(frames, size // 2 + 1) for each whole Hamming window."""
    if len(samples) < window:
        return np.zeros((0, size // 2 + 1), np.float32)
    frames = sliding_window_view(samples, window)[::hop]
    padded = np.zeros((len(frames), size), np.float32)
    np.multiply(frames, _hamming(window), out=padded[:, :window])
    # Without a float `norm` factor NumPy widens a float32 transform to float64, at twice the time.
    magnitudes = np.abs(np.fft.rfft(padded, norm="ortho"))
    return np.square(magnitudes, out=magnitudes)


@cache
def _hamming(length: int) -> np.ndarray:
    return np.hamming(length).astype(np.float32)


@cache
def filterbank(bands: int, low: float, high: float, knee: float, size: int, rate: int) -> np.ndarray:
    """(size // 2 + 1, bands) triangles, evenly spaced in ``log(1 + hertz / knee)``."""
    edges = knee * np.expm1(np.linspace(np.log1p(low / knee), np.log1p(high / knee), bands + 2))
    hertz = np.fft.rfftfreq(size, 1 / rate)[:, None]
    rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    return np.maximum(0, np.minimum(rising, falling)).astype(np.float32)


@cache
def dct_basis(bands: int, highest: int) -> np.ndarray:
    """(bands, highest + 1) the first columns of the orthonormal DCT-II."""
    basis = np.cos(np.pi * np.outer(np.arange(bands) + 0.5, np.arange(highest + 1)) / bands)
    return (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)


def deltas(values: np.ndarray) -> np.ndarray:
    """Each column's least-squares slope over five frames, repeating the first and last."""
    padded = np.concatenate([values[:1], values[:1], values, values[-1:], values[-1:]])
    return (padded[3:-1] - padded[1:-3]) * 0.1 + (padded[4:] - padded[:-4]) * 0.2


def moving_average(values: np.ndarray, reach: int) -> np.ndarray:
    """The mean of the rows within ``reach`` of each row."""
    totals = np.concatenate([np.zeros_like(values[:1]), np.cumsum(values, axis=0, dtype=np.float64)])
    rows = np.arange(len(values))
    first, last = np.maximum(rows - reach, 0), np.minimum(rows + reach + 1, len(values))
    return ((totals[last] - totals[first]).T / (last - first)).T.astype(np.float32)


def quantile(values: np.ndarray, share: float) -> Any:
    """The nearest value along the first axis. ``np.quantile`` interpolates, at ten times the cost."""
    rank = round(share * (len(values) - 1))
    return np.partition(values, rank, axis=0)[rank]
