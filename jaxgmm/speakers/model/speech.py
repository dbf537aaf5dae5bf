"""What is kept of some speech."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.speakers.frontend.pauses import QUIETEST_DB
from jaxgmm.speakers.frontend.spectra import FRAME_RATE

MOST_FRAMES = 3000
LEAST_WIDE_SHARE = 0.3  # a little wide speech tells less than much more of the telephone band


class Sample(NamedTuple):
    """Frames (V, N, D) with their weights, for a scorer that needs them. A long recording's are thinned."""

    frames: np.ndarray
    weights: np.ndarray

    def joined(self, other: "Sample") -> "Sample":
        frames, weights = np.hstack([self.frames, other.frames]), np.hstack([self.weights, other.weights])
        if len(weights) <= MOST_FRAMES:
            return Sample(frames, weights)
        share = weights.sum() / MOST_FRAMES
        chosen = np.searchsorted(weights.cumsum(dtype=np.float64), (np.arange(MOST_FRAMES) + 0.5) * share)
        return Sample(frames[:, chosen], np.full(MOST_FRAMES, share))


@dataclass(frozen=True, eq=False)
class Speech:
    """A bounded amount, however long the speech was. Adding two gives that of both.

    Attributes:
        sums: for each band that some of it has.
        pauses: the sums of the quietest frames around it. Only a clip has these, and samples.
        recordings: a short hash of each recording's samples.
        treble_frames: how many of the frames were in stretches that have treble.
        noise_db: the level of the pauses against that of the speech.
    """

    frames: int = 0
    sums: Mapping[str, np.ndarray] = field(default_factory=dict)
    pauses: Mapping[str, np.ndarray] = field(default_factory=dict)
    samples: Mapping[str, Sample] = field(default_factory=dict)
    recordings: frozenset[str] = frozenset()
    noise_db: float = QUIETEST_DB
    treble_frames: int = 0

    @property
    def seconds(self) -> float:
        return self.frames / FRAME_RATE

    @cached_property
    def bands(self) -> list[str]:
        """Those that it is worth comparing in, the best first."""
        wide = "wide" in self.sums and self.treble_frames >= LEAST_WIDE_SHARE * self.frames
        return ["wide"] * wide + ["telephone"] * ("telephone" in self.sums)

    def __add__(self, other: "Speech") -> "Speech":
        return Speech(
            self.frames + other.frames,
            _merged(self.sums, other.sums, np.add),
            _merged(self.pauses, other.pauses, np.add),
            _merged(self.samples, other.samples, Sample.joined),
            self.recordings | other.recordings,
            self.noise_db
            + (other.noise_db - self.noise_db) * other.frames / (self.frames + other.frames or 1),
            self.treble_frames + other.treble_frames,
        )


def shared_band(one: Speech, other: Speech) -> str | None:
    """The best that both have, or failing that any in which both have sums."""
    either = [band for band in one.bands if band in other.bands] + [
        band for band in one.sums if band in other.sums
    ]
    return either[0] if either else None


def _merged(
    one: Mapping[str, Any], other: Mapping[str, Any], join: Callable[[Any, Any], Any]
) -> dict[str, Any]:
    return {**one, **other, **{band: join(one[band], other[band]) for band in one if band in other}}
