"""Detecting a duplicate of a recording: in another encoding, at another gain, or trimmed.

Counted twice, its speech would seem more novel than it is: after a short enrolment, half as many of that
person's clips would be named. Its samples differ, and its statistics are much like those of their other
speech. What stays is its timing: how the loudness of a few bands rises and falls.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxgmm.speakers import audio
from jaxgmm.speakers.backend.supervectors import unit

# Rosters save excerpts, so these five are part of their format.
FRAME_RATE = 200
BAND_EDGES = (1, 3, 6, 11, 18)  # in bins of FRAME_RATE hertz; a telephone keeps them all
STEP, STEPS = 12, 24  # an excerpt holds a slope of each band every STEP frames
COMPRESSION = 0.3

BANDS, SPAN = len(BAND_EDGES) - 1, STEP * STEPS
MOST_FRAMES = 600 * FRAME_RATE  # only the first ten minutes are compared, which bounds the memory
BATCH = 2000
SAME_TIMING = 0.96  # a correlation: copies mostly pass 0.99, and the same words said again seldom 0.9
MOSTLY = 0.75


class Fingerprinter:
    """Takes one recording's hash, and its loudness over time."""

    def __init__(self) -> None:
        self.frames, self._powers, self._digest = 0, [np.zeros((0, BANDS))], hashlib.sha256()

    @property
    def hash(self) -> str:
        return self._digest.hexdigest()[:16]

    def follow(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The same samples, measured as they pass."""
        size = audio.RATE // FRAME_RATE
        for samples in audio.regroup(chunks, BATCH * size):
            self._digest.update(samples.tobytes())
            # Differences, since in frames this short a strong bass would leak into every band.
            frames = np.diff(samples, prepend=samples[0])[: len(samples) // size * size].reshape(-1, size)
            if self.frames < MOST_FRAMES:
                spectra = np.square(np.abs(np.fft.rfft(frames)[:, : BAND_EDGES[-1]]), dtype=np.float64)
                self._powers.append(np.add.reduceat(spectra, BAND_EDGES[:-1], axis=1))
            self.frames += len(frames)
            yield samples

    @cached_property
    def _windows(self) -> np.ndarray:
        """(frames, BANDS, STEPS + 1) the levels around each frame."""
        powers = np.pad(np.concatenate(self._powers), [((SPAN + STEP) // 2,) * 2, (0, 0)])
        levels = (sliding_window_view(powers, STEP, axis=0) @ np.hanning(STEP + 2)[1:-1]) ** COMPRESSION
        return sliding_window_view(levels.astype(np.float32), SPAN + 1, axis=0)[..., ::STEP]

    def _excerpts(self, frames: slice) -> np.ndarray:
        windows = self._windows[frames]
        return (np.diff(windows) / (windows.mean(-1, keepdims=True) + 1e-30)).reshape(len(windows), -1)

    def fingerprint(self, speech_seconds: float) -> "Fingerprints":
        """The liveliest moment near the middle, which a trimmed copy still has."""
        middle = len(self._windows) // 2
        reach = min(middle // 4, BATCH)
        excerpts = self._excerpts(slice(middle - reach, middle + reach + 1))
        liveliest = int(np.abs(excerpts).sum(1).argmax())
        excerpt = excerpts[liveliest] * 127 / (np.abs(excerpts[liveliest]).max() or 1)
        extent = [middle - reach + liveliest, self.frames, speech_seconds]
        return Fingerprints(
            frozenset([self.hash]), excerpt.round().astype(np.int8)[None], np.array([extent], np.float32)
        )

    def repeats(self, fingerprints: "Fingerprints", speech_seconds: float) -> bool:
        """Whether most of this recording's speech is in one of these recordings."""
        if self.hash in fingerprints.hashes:
            return True
        if not len(fingerprints.excerpts):
            return False
        known = unit(fingerprints.excerpts.astype(np.float32))
        # Any two syllables rise and fall alike, so an excerpt with little speech must match more closely.
        speech_fractions = np.minimum(fingerprints.extents[:, 2] * FRAME_RATE / SPAN, 1)
        least_correlations = 1 - (1 - SAME_TIMING) * speech_fractions**2
        for begin in range(0, len(self._windows), BATCH):
            correlations = unit(self._excerpts(slice(begin, begin + BATCH))) @ known.T
            frames, which = np.nonzero(correlations >= least_correlations)
            moments, lengths, seconds = fingerprints.extents[which].T
            starts = begin + frames - moments
            overlaps = np.minimum(starts + lengths, self.frames) - np.maximum(starts, 0)
            # Either may have silence that the other lacks.
            shared = overlaps * np.maximum(seconds / lengths, speech_seconds / self.frames)
            if (shared >= MOSTLY * speech_seconds).any():
                return True
        return False


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """What duplicates of R recordings are known by.

    Attributes:
        hashes: of each one's samples.
        excerpts: (R, BANDS * STEPS) the slopes around one moment of each.
        extents: (R, 3) that moment's frame, and the recording's frames and seconds of speech.
    """

    hashes: frozenset[str] = frozenset()
    excerpts: np.ndarray = field(default_factory=lambda: np.zeros((0, BANDS * STEPS), np.int8))
    extents: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.float32))

    def __post_init__(self) -> None:
        if self.excerpts.shape[1:] != (BANDS * STEPS,) or self.extents.shape != (len(self.excerpts), 3):
            raise ValueError("the shapes of its recordings' excerpts are wrong")

    def __add__(self, other: "Fingerprints") -> "Fingerprints":
        return Fingerprints(
            self.hashes | other.hashes,
            np.vstack([self.excerpts, other.excerpts]),
            np.vstack([self.extents, other.extents]),
        )
