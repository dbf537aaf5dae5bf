"""The adapted recipe's features: several views of each frame.

Views that disagree on the frequency scale, the detail and the normalisation make different mistakes, so
their scores together err much less than any one of them. A roster saves its views.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.frontend.spectra import MEL_KNEE, SIZE, cosines, filterbank, rank_value, slopes

CONTEXT = 4  # frames on each side that slopes of slopes reach
LOUD = 0.95  # the rank of a stretch's loud frames
STRETCH_FRAMES = 250  # about this many frames of speech are normalised together


@dataclass(frozen=True)
class View:
    """One kind of cepstral frame.

    Attributes:
        bands, low, high, knee: the filterbank, in hertz. A higher knee than the mel scale's is more linear.
        cepstra, slopes, curves: how many cepstra (from the first), and how many of their first and second
            derivatives (from the zeroth).
        floor_db: a level this far below the loud frames is added to every band, to mask faint noise.
        root: the exponent that compresses the bands; 0 is the logarithm.
        centring: the share of a stretch's mean cepstrum to subtract. It holds both microphone and voice.
    """

    bands: int
    low: float
    high: float
    knee: float
    cepstra: int
    slopes: int
    curves: int = 0
    floor_db: float = 40.0
    root: float = 0.0
    centring: float = 0.6

    @property
    def width(self) -> int:
        return self.cepstra + self.slopes + self.curves

    def frames(self, bands: np.ndarray, speech: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The features of ``rows`` of one stretch's band energies, as its rows ``speech`` normalise them."""
        basis = cosines(self.bands, max(self.cepstra, self.slopes - 1))
        cepstra = self._compressed(bands, speech, basis[:, 1]) @ basis
        first, static = slopes(cepstra[:, : self.slopes]), cepstra[:, 1 : self.cepstra + 1]
        static = static - self.centring * _mean_row(static[speech])
        curves = [slopes(first[:, : self.curves])] if self.curves else []
        return np.concatenate([static, first, *curves], axis=1)[rows]

    def _compressed(self, bands: np.ndarray, speech: np.ndarray, tilt: np.ndarray) -> np.ndarray:
        # Gain and tilt go before the floor is added, so that neither changes what it masks.
        spoken = bands[speech]
        average = _mean_row(spoken)
        gains = np.exp(-tilt * (np.log(average + 1e-12 * average.max()) @ tilt))
        gains *= self.bands / rank_value(spoken @ gains, LOUD)
        logs = np.log(bands * gains + 10 ** (-self.floor_db / 10))
        return (np.exp(self.root * logs) - 1) / self.root if self.root else logs


@dataclass(frozen=True)
class FrontEnd:
    """Views of one width, and the lowest sample rate that has all the frequencies which they use."""

    views: tuple[View, ...]
    bandwidth_rate: int

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "FrontEnd":
        return cls(tuple(View(**view) for view in settings["views"]), settings["bandwidth_rate"])

    def frames(self, spectra: np.ndarray, speech: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """(views, rows, width) for one stretch of speech. By default the rows are the speech's own."""
        rows = speech if rows is None else rows
        first = max(rows.min() - CONTEXT, 0)
        bands = spectra[first : rows.max() + CONTEXT + 1, : len(self._banks)] @ self._banks
        own = np.split(bands, np.cumsum([view.bands for view in self.views[:-1]]), axis=1)
        pairs, speech, rows = zip(self.views, own, strict=True), speech - first, rows - first
        return np.stack([view.frames(energies, speech, rows) for view, energies in pairs])

    @cached_property
    def _banks(self) -> np.ndarray:
        banks = [filterbank(v.bands, v.low, v.high, v.knee, SIZE, RATE) for v in self.views]
        return np.hstack(banks)[: 1 + SIZE * self.bandwidth_rate // (2 * RATE)]


def _mean_row(values: np.ndarray) -> np.ndarray:
    """As a product, which is several times quicker than a mean down the columns."""
    return np.full(len(values), 1 / len(values), np.float32) @ values


def stretches_of(speech: np.ndarray) -> list[np.ndarray]:
    return np.array_split(speech, max(1, round(len(speech) / STRETCH_FRAMES))) if len(speech) else []


# The first four of each are those of format 1, whose files borrow the packaged cohort through them.
WIDE = FrontEnd(
    bandwidth_rate=16_000,
    views=(
        View(40, 20, 7600, MEL_KNEE, cepstra=20, slopes=21, floor_db=36),
        View(40, 120, 7600, 3000, cepstra=24, slopes=17),
        View(40, 20, 7900, MEL_KNEE, cepstra=16, slopes=17, curves=8, floor_db=45, root=0.08),
        View(48, 20, 7900, MEL_KNEE, cepstra=28, slopes=13, centring=0.2),
        View(48, 100, 7600, 30_000, cepstra=26, slopes=15, floor_db=36),
        View(36, 40, 7600, 250, cepstra=22, slopes=14, curves=5, root=0.1),
        View(72, 60, 7700, 1500, cepstra=40, slopes=1, centring=0.4),
    ),
)
TELEPHONE = FrontEnd(
    bandwidth_rate=8_000,
    views=(
        View(28, 60, 3700, MEL_KNEE, cepstra=17, slopes=18, floor_db=36),
        View(28, 250, 3500, 3000, cepstra=19, slopes=16),
        View(28, 60, 3800, MEL_KNEE, cepstra=13, slopes=14, curves=8, floor_db=45, root=0.08),
        View(32, 60, 3800, MEL_KNEE, cepstra=22, slopes=13, centring=0.2),
        View(32, 260, 3550, 1200, cepstra=18, slopes=13, curves=4, floor_db=42, root=0.1, centring=0.5),
    ),
)
