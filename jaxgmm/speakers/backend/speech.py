"""What is kept of some speech."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgmm import Stats
from jaxgmm.speakers.duplicates import Fingerprints
from jaxgmm.speakers.features.noise import HIGHEST_SNR_DB
from jaxgmm.speakers.features.spectra import FRAME_RATE

LEAST_SECONDS = 0.1
MOST_FRAMES = 3000
LEAST_WIDE_SHARE = 0.3  # a little wideband speech tells less than much more of the telephone band


class FrameSample(NamedTuple):
    """Frames (V, N, D) with their weights, for a scorer that needs them. A long recording's are thinned."""

    frames: np.ndarray
    weights: np.ndarray

    def joined(self, other: "FrameSample") -> "FrameSample":
        frames, weights = np.hstack([self.frames, other.frames]), np.hstack([self.weights, other.weights])
        if len(weights) <= MOST_FRAMES:
            return FrameSample(frames, weights)
        share = weights.sum() / MOST_FRAMES
        chosen = np.searchsorted(weights.cumsum(dtype=np.float64), (np.arange(MOST_FRAMES) + 0.5) * share)
        return FrameSample(frames[:, chosen], np.full(MOST_FRAMES, share))


@dataclass(frozen=True, eq=False)
class Speech:
    """Its size does not grow with the speech's length. Adding two gives that of both.

    Attributes:
        frame_count: how much there was.
        stats: the sufficient statistics, for each band that some of it has.
        pauses: those of the quietest frames around it, if it is to be scored.
        frame_samples: frames in those bands, if a scorer needs them.
        embeddings: in those bands, the sum of an embedder's vectors, each times its number of frames.
        snr_db: its signal-to-noise ratio, as a mean over its frames.
        recordings: the fingerprints of those that it came from, if it is an enrolment.
    """

    frame_count: int = 0
    stats: Mapping[str, Stats] = field(default_factory=dict)
    pauses: Mapping[str, Stats] = field(default_factory=dict)
    frame_samples: Mapping[str, FrameSample] = field(default_factory=dict)
    embeddings: Mapping[str, np.ndarray] = field(default_factory=dict)
    snr_db: float = HIGHEST_SNR_DB
    recordings: Fingerprints = field(default_factory=Fingerprints)

    @property
    def seconds(self) -> float:
        return self.frame_count / FRAME_RATE

    @property
    def noise_level(self) -> float:
        """From 0 in quiet, to 1 at a signal-to-noise ratio of 0 dB."""
        return min(max(1 - self.snr_db / HIGHEST_SNR_DB, 0), 1)

    @cached_property
    def is_wideband(self) -> bool:
        """Whether the wide band is its best."""
        return "wide" in self.stats and seconds_in(self.stats["wide"]) >= LEAST_WIDE_SHARE * self.seconds

    def __add__(self, other: "Speech") -> "Speech":
        frame_count = self.frame_count + other.frame_count
        return Speech(
            frame_count=frame_count,
            stats=_merged(self.stats, other.stats, operator.add),
            pauses=_merged(self.pauses, other.pauses, operator.add),
            frame_samples=_merged(self.frame_samples, other.frame_samples, FrameSample.joined),
            embeddings=_merged(self.embeddings, other.embeddings, operator.add),
            snr_db=self.snr_db + (other.snr_db - self.snr_db) * other.frame_count / max(frame_count, 1),
            recordings=self.recordings + other.recordings,
        )


def shared_band(one: Speech, other: Speech) -> str:
    """The band to compare them in: the wide one if it is the best of both, else any that both have, or ""."""
    if min(one.seconds, other.seconds) < LEAST_SECONDS:
        return ""
    if one.is_wideband and other.is_wideband:
        return "wide"
    return next((band for band in ("telephone", "wide") if band in one.stats and band in other.stats), "")


def why_too_little(seconds: float, least: float = LEAST_SECONDS) -> str | None:
    """Why so much speech cannot be used, if it cannot."""
    return f"has {seconds:.2f} s of speech, and at least {least:g} s is needed" if seconds < least else None


def seconds_in(stats: Stats) -> float:
    return round(float(stats.total_weight[0])) / FRAME_RATE


def _merged(
    one: Mapping[str, Any], other: Mapping[str, Any], join: Callable[[Any, Any], Any]
) -> dict[str, Any]:
    return {**one, **other, **{band: join(one[band], other[band]) for band in one if band in other}}
