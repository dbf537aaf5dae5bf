"""A roster's front end: several streams of MFCCs and their deltas.

Streams that differ in sub-band, frequency scale and detail make different mistakes: together they err half as
often as the best one alone. A background's file holds its own streams.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.features.spectra import LOUD, MEL_KNEE, SIZE, dct_basis, deltas, filterbank, quantile

LINEAR_KNEE = 30_000  # so far above any band that the scale is linear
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
    mean_subtraction: float = 0.2

    @property
    def width(self) -> int:
        return self.cepstra + self.deltas + self.delta_deltas

    @cached_property
    def basis(self) -> np.ndarray:
        """(bands, C) the DCT, as far as the cepstra or the deltas need it."""
        return dct_basis(self.bands, max(self.cepstra, self.deltas - 1))


@dataclass(frozen=True)
class FrontEnd:
    """Streams of one width, and the lowest sample rate that has all the frequencies which they use."""

    streams: tuple[FeatureStream, ...]
    bandwidth_rate: int

    @property
    def band(self) -> str:
        return "wide" if self.bandwidth_rate == RATE else "telephone"

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "FrontEnd":
        return cls(tuple(FeatureStream(**own) for own in settings["streams"]), settings["bandwidth_rate"])

    def frames(self, spectra: np.ndarray, speech: np.ndarray, wanted: np.ndarray | None = None) -> np.ndarray:
        """(streams, len(wanted), width) for a segment. By default the frames wanted are its speech.

        The streams lie side by side throughout, since a few large NumPy calls are quicker than many small.
        """
        wanted = speech if wanted is None else wanted
        first, last = max(wanted.min() - CONTEXT, 0), wanted.max() + CONTEXT
        speech, wanted, layout = speech - first, wanted - first, self._layout
        energies = spectra[first : last + 1, : len(layout.banks)] @ layout.banks

        cepstra = self._cepstra(np.log(energies * self._gains(energies[speech]) + layout.floors))
        static = cepstra - layout.mean_subtraction * _mean_row(cepstra[speech])
        first_deltas = deltas(cepstra)
        features = np.hstack([static, first_deltas, deltas(first_deltas)])
        return features[wanted].take(layout.columns, axis=1).swapaxes(0, 1)

    def _gains(self, energies: np.ndarray) -> np.ndarray:
        """For each band, what takes out the speech's level and tilt, so that the floor masks it alike."""
        layout, average = self._layout, _mean_row(energies)
        gains = np.exp(-(np.log(average + 1e-12 * average.max()) @ layout.tilts) @ layout.tilts.T)
        loud_levels = quantile(energies @ (gains[:, None] * layout.means), LOUD)
        return gains / loud_levels[layout.stream_of_band]

    def _cepstra(self, logs: np.ndarray) -> np.ndarray:
        cepstra, begin = [], 0
        for stream in self.streams:
            own = logs[:, begin : begin + stream.bands]
            compressed = np.expm1(stream.root * own) / stream.root if stream.root else own
            cepstra.append(compressed @ stream.basis)
            begin += stream.bands
        return np.hstack(cepstra)

    @cached_property
    def _layout(self) -> "_Layout":
        return _Layout.of(self)


class _Layout(NamedTuple):
    """V streams side by side, with B bands and C cepstra in all.

    Attributes:
        banks: (bins, B) the filterbanks.
        stream_of_band, floors: (B,) for each band.
        means, tilts: (B, V) each stream's mean over its bands, and its first cepstrum.
        mean_subtraction: (C,) for each cepstrum.
        columns: (V, width) each stream's features, among the C cepstra, their deltas and their delta-deltas.
    """

    banks: np.ndarray
    stream_of_band: np.ndarray
    floors: np.ndarray
    means: np.ndarray
    tilts: np.ndarray
    mean_subtraction: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, front_end: FrontEnd) -> "_Layout":
        streams = front_end.streams
        bands, cepstra = np.array([own.basis.shape for own in streams]).T
        stream_of_band = np.repeat(range(len(streams)), bands)
        members = np.eye(len(streams), dtype=np.float32)[stream_of_band]
        banks = [filterbank(own.bands, own.low, own.high, own.knee, SIZE, RATE) for own in streams]
        count, starts = cepstra.sum(), cepstra.cumsum() - cepstra
        columns = [
            np.r_[1 : own.cepstra + 1, count : count + own.deltas, 2 * count : 2 * count + own.delta_deltas]
            for own in streams
        ]
        return cls(
            banks=np.hstack(banks)[: 1 + SIZE * front_end.bandwidth_rate // (2 * RATE)],
            stream_of_band=stream_of_band,
            floors=np.repeat([10 ** (-own.floor_db / 10) for own in streams], bands).astype(np.float32),
            means=members / members.sum(0),
            tilts=members * np.concatenate([own.basis[:, 1] for own in streams])[:, None],
            mean_subtraction=np.repeat([own.mean_subtraction for own in streams], cepstra).astype(np.float32),
            columns=starts[:, None] + columns,
        )


def _mean_row(values: np.ndarray) -> np.ndarray:
    """As a product, which is several times quicker than a mean down the columns."""
    return np.full(len(values), 1 / len(values), np.float32) @ values


def segments_of(speech: np.ndarray, frames: int = SEGMENT_FRAMES) -> list[np.ndarray]:
    """The indices of speech frames, in the runs that are normalised together."""
    return np.array_split(speech, max(1, round(len(speech) / frames))) if len(speech) else []


_WIDE_STREAMS = (
    # The whole band: its fine detail, its envelope, and how that moves.
    FeatureStream(64, 30, 7900, 250, cepstra=40, deltas=1),
    FeatureStream(40, 20, 7900, 1200, cepstra=32, deltas=9, root=0.1),
    FeatureStream(
        40,
        20,
        7900,
        MEL_KNEE,
        cepstra=16,
        deltas=17,
        delta_deltas=8,
        floor_db=45,
        root=0.08,
        mean_subtraction=0.6,
    ),
    # The first harmonics, which hold the pitch; the formants, on a linear scale; the upper formants alone.
    FeatureStream(28, 30, 1000, LINEAR_KNEE, cepstra=26, deltas=15, root=0.15, mean_subtraction=0),
    FeatureStream(40, 20, 5500, LINEAR_KNEE, cepstra=28, deltas=13, root=0.12, mean_subtraction=0.3),
    FeatureStream(40, 1500, 7900, 1500, cepstra=28, deltas=13, root=0.1),
)
_TELEPHONE_STREAMS = (
    # Three start at 200 Hz or above, since a telephone channel may remove the bass.
    FeatureStream(52, 250, 3500, MEL_KNEE, cepstra=32, deltas=3, root=0.12, mean_subtraction=0.1),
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
    FeatureStream(
        28,
        60,
        3800,
        MEL_KNEE,
        cepstra=13,
        deltas=14,
        delta_deltas=8,
        floor_db=45,
        root=0.08,
        mean_subtraction=0.6,
    ),
    FeatureStream(26, 30, 1000, LINEAR_KNEE, cepstra=22, deltas=13, root=0.15, mean_subtraction=0),
    FeatureStream(32, 200, 3700, LINEAR_KNEE, cepstra=22, deltas=13, root=0.12),
)
FRONT_ENDS = {"telephone": FrontEnd(_TELEPHONE_STREAMS, 8_000), "wide": FrontEnd(_WIDE_STREAMS, 16_000)}
