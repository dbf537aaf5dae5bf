"""The adapted recipe's front end: speech detection, and several views of each frame.

Views that disagree on the frequency scale, the detail and the normalisation make different mistakes, so
their scores together err much less than any one of them. Every number here is saved with a roster.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxgmm.speakers.frontend.spectra import MEL_KNEE, cosines, filterbank, power_spectra, rank_value, slopes

CONTEXT = 4  # frames on each side that slopes of slopes reach
CLIFF_DB = 36  # the window's own leakage fills an empty band to about 45 dB below
LOUD, QUIET = 0.95, 0.05  # the ranks of a block's loud frames and of its noise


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

    def frames(self, bands: np.ndarray, speech: np.ndarray) -> np.ndarray:
        """The features of the rows ``speech`` of one stretch's band energies."""
        basis = cosines(self.bands, max(self.cepstra, self.slopes - 1))
        cepstra = self._compressed(bands, speech, basis[:, 1]) @ basis
        first = slopes(cepstra[:, : self.slopes])
        static = cepstra[speech, 1 : self.cepstra + 1]
        static -= self.centring * static.mean(0)
        return np.concatenate([static, first[speech], slopes(first[:, : self.curves])[speech]], axis=1)

    def _compressed(self, bands: np.ndarray, speech: np.ndarray, tilt: np.ndarray) -> np.ndarray:
        # Gain and tilt go before the floor is added, so that neither changes what it masks.
        spoken = bands[speech]
        average = spoken.mean(0)
        gains = np.exp(-tilt * (np.log(average + 1e-12 * average.max()) @ tilt))
        gains *= self.bands / rank_value(spoken @ gains, LOUD)
        logs = np.log(bands * gains + 10 ** (-self.floor_db / 10))
        return (np.exp(self.root * logs) - 1) / self.root if self.root else logs


@dataclass(frozen=True)
class FrontEnd:
    """Lengths are in samples unless named otherwise.

    Attributes:
        bandwidth_rate: the lowest sample rate that has all the frequencies which the views use.
        gate_db: speech is within this much of the loud frames of its block,
        above_noise_db: and this much above the quiet ones;
        steady_db: a block whose loud and quiet frames are closer than this is steady noise.
        block_seconds: the length of audio that is gated together.
        stretch_frames: about this many frames of speech are normalised together.
    """

    views: tuple[View, ...]
    bandwidth_rate: int
    rate: int = 16_000
    window: int = 352
    hop: int = 160
    size: int = 512
    emphasis: float = 0.97
    lowest_gated_hertz: float = 150.0
    gate_db: float = 35.0
    above_noise_db: float = 3.0
    steady_db: float = 6.0
    block_seconds: int = 20
    stretch_frames: int = 250

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "FrontEnd":
        return cls(**{**settings, "views": tuple(View(**view) for view in settings["views"])})

    @property
    def frame_rate(self) -> float:
        return self.rate / self.hop

    def spectra(self, samples: np.ndarray) -> np.ndarray:
        centred = samples - samples.mean()
        centred /= np.abs(centred).max() or 1
        return power_spectra(centred[1:] - self.emphasis * centred[:-1], self.window, self.hop, self.size)

    def find_speech(self, spectra: np.ndarray) -> np.ndarray:
        """The indices of the frames that hold speech."""
        energy, emphasised = (spectra @ self._gate_weights).T
        # Digital silence says nothing of the noise, and neither do the frames that overlap it.
        silent = (
            np.convolve(energy <= 1e-9 * energy.max(initial=0), np.ones(7))[3:-3] if len(energy) else energy
        )
        live = np.flatnonzero(silent == 0)
        if not len(live) or all(self._is_steady(level[live]) for level in (energy, emphasised)):
            return live[:0]
        gate = rank_value(energy[live], LOUD) * 10 ** (-self.gate_db / 10)
        noise = rank_value(energy[live], QUIET) * 10 ** (self.above_noise_db / 10)
        return live[energy[live] > max(gate, noise)]

    def _is_steady(self, energy: np.ndarray) -> bool:
        smooth = np.convolve(energy, np.ones(min(5, len(energy))), "valid")
        return rank_value(smooth, 0.99) < rank_value(smooth, QUIET) * 10 ** (self.steady_db / 10)

    def stretches(self, spectra: np.ndarray, speech: np.ndarray, fewest: int = 1) -> Iterator[np.ndarray]:
        """(views, frames, width) for each stretch of the speech."""
        bands = np.split(spectra @ self._banks, np.cumsum([view.bands for view in self.views[:-1]]), axis=1)
        count = min(len(speech), max(fewest, round(len(speech) / self.stretch_frames)))
        for rows in np.array_split(speech, count) if count else []:
            span = slice(max(rows[0] - CONTEXT, 0), rows[-1] + CONTEXT + 1)
            pairs = zip(self.views, bands, strict=True)
            yield np.stack([view.frames(own[span], rows - span.start) for view, own in pairs])

    def lacks_treble(self, spectra: np.ndarray) -> bool:
        """Whether the spectrum falls off a cliff at 4 kHz, as after a telephone line, whatever the rate."""
        level, hertz = spectra.mean(0), self._hertz
        below, above = level[(hertz > 2300) & (hertz < 3300)], level[(hertz > 4500) & (hertz < 7000)]
        return bool(above.mean() < 10 ** (-CLIFF_DB / 10) * below.mean())

    @cached_property
    def _hertz(self) -> np.ndarray:
        return np.fft.rfftfreq(self.size, 1 / self.rate)

    @cached_property
    def _banks(self) -> np.ndarray:
        return np.hstack(
            [filterbank(v.bands, v.low, v.high, v.knee, self.size, self.rate) for v in self.views]
        )

    @cached_property
    def _gate_weights(self) -> np.ndarray:
        """Sums a spectrum within the band in use: with the pre-emphasis undone, and as it is."""
        inside = (self._hertz > self.lowest_gated_hertz) & (self._hertz <= self.bandwidth_rate / 2)
        emphasis = np.abs(1 - self.emphasis * np.exp(-2j * np.pi * self._hertz / self.rate)) ** 2
        return np.stack([inside / emphasis, inside], axis=1).astype(np.float32)


WIDE = FrontEnd(
    bandwidth_rate=16_000,
    views=(
        View(40, 20, 7600, MEL_KNEE, cepstra=20, slopes=21, floor_db=36),
        View(40, 120, 7600, 3000, cepstra=24, slopes=17),
        View(40, 20, 7900, MEL_KNEE, cepstra=16, slopes=17, curves=8, floor_db=45, root=0.08),
        View(48, 20, 7900, MEL_KNEE, cepstra=28, slopes=13, centring=0.2),
    ),
)
TELEPHONE = FrontEnd(
    bandwidth_rate=8_000,
    views=(
        View(28, 60, 3700, MEL_KNEE, cepstra=17, slopes=18, floor_db=36),
        View(28, 250, 3500, 3000, cepstra=19, slopes=16),
        View(28, 60, 3800, MEL_KNEE, cepstra=13, slopes=14, curves=8, floor_db=45, root=0.08),
        View(32, 60, 3800, MEL_KNEE, cepstra=22, slopes=13, centring=0.2),
    ),
)
