"""A roster's front end: several streams of MFCCs and their deltas.

Streams that differ in frequency scale, detail and normalisation make different mistakes. With three in place
of seven, errors rise by a quarter. A background's file holds its own streams.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.features.spectra import LOUD, MEL_KNEE, SIZE, dct_basis, deltas, filterbank, quantile

CONTEXT = 4  # frames on each side that delta-deltas reach
SEGMENT_FRAMES = 250  # about this many frames of speech are normalised together


@dataclass(frozen=True)
class FeatureStream:
    """One kind of MFCC vector.

    Attributes:
        bands, low, high, knee: the filterbank, in hertz. A higher knee than the mel scale's is more linear.
        cepstra: how many, from the first.
        deltas, delta_deltas: how many of each, from the zeroth.
        floor_db: a level this far below the loud frames is added to every band, to mask faint noise.
        root: the exponent that compresses the bands; 0 is the logarithm.
        mean_subtraction: the share of a segment's cepstral mean to subtract. It holds both channel and voice.
    """

    bands: int
    low: float
    high: float
    knee: float
    cepstra: int
    deltas: int
    delta_deltas: int = 0
    floor_db: float = 40.0
    root: float = 0.0
    mean_subtraction: float = 0.6

    @property
    def width(self) -> int:
        return self.cepstra + self.deltas + self.delta_deltas

    def frames(self, energies: np.ndarray, speech: np.ndarray) -> np.ndarray:
        """(len(speech), width) from one segment's filterbank energies, and the indices of its speech."""
        basis = dct_basis(self.bands, max(self.cepstra, self.deltas - 1))
        cepstra = self._compressed(energies, speech, basis[:, 1]) @ basis
        first, static = deltas(cepstra[:, : self.deltas]), cepstra[:, 1 : self.cepstra + 1]
        static = static - self.mean_subtraction * _mean_row(static[speech])
        second = [deltas(first[:, : self.delta_deltas])] if self.delta_deltas else []
        return np.concatenate([static, first, *second], axis=1)[speech]

    def _compressed(self, energies: np.ndarray, speech: np.ndarray, tilt: np.ndarray) -> np.ndarray:
        # Gain and tilt go before the floor is added, so that neither changes what it masks.
        spoken = energies[speech]
        average = _mean_row(spoken)
        gains = np.exp(-tilt * (np.log(average + 1e-12 * average.max()) @ tilt))
        gains *= self.bands / quantile(spoken @ gains, LOUD)
        logs = np.log(energies * gains + 10 ** (-self.floor_db / 10))
        return (np.exp(self.root * logs) - 1) / self.root if self.root else logs


@dataclass(frozen=True)
class FrontEnd:
    """Streams of one width, and the lowest sample rate that has all the frequencies which they use."""

    streams: tuple[FeatureStream, ...]
    bandwidth_rate: int

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "FrontEnd":
        return cls(tuple(FeatureStream(**own) for own in settings["streams"]), settings["bandwidth_rate"])

    def frames(self, spectra: np.ndarray, speech: np.ndarray) -> np.ndarray:
        """(streams, len(speech), width) for the speech frames of one segment."""
        first = max(speech[0] - CONTEXT, 0)
        energies = spectra[first : speech[-1] + CONTEXT + 1, : len(self._banks)] @ self._banks
        by_stream = np.split(energies, np.cumsum([stream.bands for stream in self.streams[:-1]]), axis=1)
        pairs = zip(self.streams, by_stream, strict=True)
        return np.stack([stream.frames(own, speech - first) for stream, own in pairs])

    @cached_property
    def _banks(self) -> np.ndarray:
        banks = [filterbank(s.bands, s.low, s.high, s.knee, SIZE, RATE) for s in self.streams]
        return np.hstack(banks)[: 1 + SIZE * self.bandwidth_rate // (2 * RATE)]


def _mean_row(values: np.ndarray) -> np.ndarray:
    """As a product, which is several times quicker than a mean down the columns."""
    return np.full(len(values), 1 / len(values), np.float32) @ values


def segments_of(speech: np.ndarray) -> list[np.ndarray]:
    """The indices of speech frames, in the runs that are normalised together."""
    return np.array_split(speech, max(1, round(len(speech) / SEGMENT_FRAMES))) if len(speech) else []


WIDE = FrontEnd(
    bandwidth_rate=16_000,
    streams=(
        FeatureStream(40, 20, 7600, MEL_KNEE, cepstra=20, deltas=21, floor_db=36),
        FeatureStream(40, 120, 7600, 3000, cepstra=24, deltas=17),
        FeatureStream(40, 20, 7900, MEL_KNEE, cepstra=16, deltas=17, delta_deltas=8, floor_db=45, root=0.08),
        FeatureStream(48, 20, 7900, MEL_KNEE, cepstra=28, deltas=13, mean_subtraction=0.2),
        FeatureStream(48, 100, 7600, 30_000, cepstra=26, deltas=15, floor_db=36),
        FeatureStream(36, 40, 7600, 250, cepstra=22, deltas=14, delta_deltas=5, root=0.1),
        FeatureStream(72, 60, 7700, 1500, cepstra=40, deltas=1, mean_subtraction=0.4),
    ),
)
TELEPHONE = FrontEnd(
    bandwidth_rate=8_000,
    streams=(
        FeatureStream(28, 60, 3700, MEL_KNEE, cepstra=17, deltas=18, floor_db=36),
        FeatureStream(28, 250, 3500, 3000, cepstra=19, deltas=16),
        FeatureStream(28, 60, 3800, MEL_KNEE, cepstra=13, deltas=14, delta_deltas=8, floor_db=45, root=0.08),
        FeatureStream(32, 60, 3800, MEL_KNEE, cepstra=22, deltas=13, mean_subtraction=0.2),
        FeatureStream(
            32,
            260,
            3550,
            1200,
            cepstra=18,
            deltas=13,
            delta_deltas=4,
            floor_db=42,
            root=0.1,
            mean_subtraction=0.5,
        ),
    ),
)
FRONT_ENDS = {"telephone": TELEPHONE, "wide": WIDE}
