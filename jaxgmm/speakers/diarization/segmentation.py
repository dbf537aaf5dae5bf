"""Each channel's own speech, in segments short enough to hold one voice."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.backend.speech import LEAST_SECONDS
from jaxgmm.speakers.features.bandwidth import is_wideband
from jaxgmm.speakers.features.spectra import (
    FRAME_RATE,
    HOP,
    MEL_KNEE,
    SIZE,
    WINDOW,
    filterbank,
    moving_average,
    spectra_of,
)
from jaxgmm.speakers.features.vad import ENERGY_WEIGHTS, voice_activity

# Lengths are in frames.
LONG_PAUSE = 25  # no segment spans one
SHORTEST_CUT, LONGEST_SEGMENT = 30, 120
REACH = 25  # on each side of a frame, over which channels are compared
SAME_SOUND = 0.5  # the least correlation of two channels' spectrograms
FIRST_CHANNEL_DB = 3  # it keeps a voice that is about as loud in others, so that the voice does not flit
BANDS, FLOOR = 16, 1e-4


class Track(NamedTuple):
    """One channel of one block.

    Attributes:
        start: the block's time in the recording, in seconds.
        is_own: for each frame, false where it only has crosstalk from another channel.
    """

    channel: int
    start: float
    samples: np.ndarray
    spectra: np.ndarray
    is_own: np.ndarray


class Span(NamedTuple):
    channel: int
    start: float
    end: float


class Segment(NamedTuple):
    """About a second of speech.

    Attributes:
        frames: the indices of its speech frames in their track.
        samples: with the pause that follows, from which a roster estimates the noise.
        log_odds: the VAD's, as a mean over the frames.
        is_wideband: whether its track is.
        coordinates: in each band's PLDA space, once they are known.
    """

    span: Span
    frames: np.ndarray
    samples: np.ndarray
    log_odds: float
    is_wideband: bool
    coordinates: Mapping[str, np.ndarray] = {}

    @property
    def seconds(self) -> float:
        return len(self.frames) / FRAME_RATE


def tracks_of(stream: audio.Stream) -> Iterator[Track]:
    """Those that have any sound of their own, in order of time."""
    done = 0
    for channels, chunks in groupby(stream.by_channel(), lambda chunk: chunk.shape[1]):
        highest = np.zeros(channels)
        for samples in audio.blocks(chunks):
            if len(samples) > WINDOW and samples.any():
                yield from _tracks(samples.T, done / RATE, highest)
            done += len(samples)


def _tracks(channels: np.ndarray, start: float, highest: np.ndarray) -> Iterator[Track]:
    """``highest`` holds each channel's highest level so far, and is updated."""
    spectra = [spectra_of(own) for own in channels]
    is_own = np.ones((1, len(spectra[0])), bool)
    if len(channels) > 1:
        peaks = np.array([np.abs(own - own.mean()).max() for own in channels], np.float64)
        is_own = _without_crosstalk(spectra, peaks, highest)
    for channel in np.flatnonzero(is_own.any(1)).tolist():
        yield Track(channel, start, channels[channel], spectra[channel], is_own[channel])


def segments_in(track: Track) -> list[Segment]:
    speech, log_odds = voice_activity(track.spectra)
    if not len(speech := speech[track.is_own[speech]]):
        return []
    energy, is_wide = track.spectra @ ENERGY_WEIGHTS, is_wideband(track.spectra[speech])
    runs = np.split(speech, np.flatnonzero(np.diff(speech) > LONG_PAUSE) + 1)
    pieces = [piece for run in runs for piece in _cut(run, energy)]

    def segment(frames: np.ndarray, next_frame: int) -> Segment:
        begin, end = frames[0] * HOP, frames[-1] * HOP + WINDOW
        span = Span(track.channel, track.start + begin / RATE, track.start + end / RATE)
        samples = track.samples[begin : min(next_frame, frames[-1] + LONG_PAUSE) * HOP].copy()
        return Segment(span, frames, samples, float(log_odds[frames].mean()), is_wide)

    segments = map(segment, pieces, [*(piece[0] for piece in pieces[1:]), len(energy)])
    return [own for own in segments if own.seconds >= LEAST_SECONDS]


def _without_crosstalk(spectra: list[np.ndarray], peaks: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """(channels, frames) false where a channel has only a fainter copy of the loudest one's sound."""
    bands = np.stack([own @ filterbank(BANDS, 200, 3700, MEL_KNEE, SIZE, RATE) for own in spectra], axis=1)
    levels = moving_average(bands.mean(2), REACH) * np.square(peaks)
    np.maximum(highest, levels.max(0), out=highest)
    # A quiet channel may be a quiet microphone or a far one. Making up half of the difference suits both.
    levels /= np.sqrt(highest) + 1e-30
    levels[:, 0] *= 10 ** (FIRST_CHANNEL_DB / 10)
    logs = np.log(bands + FLOOR * moving_average(bands.mean(2), REACH)[..., None] + 1e-30)
    changes, frames = logs - moving_average(logs, REACH), np.arange(len(bands))
    loudest = changes[frames, levels.argmax(1)][:, None]
    products, own, other = (
        moving_average((a * b).sum(2), REACH) for a, b in ((changes, loudest), (changes,) * 2, (loudest,) * 2)
    )
    distinct = products < SAME_SOUND * np.sqrt(np.abs(own * other))
    distinct[frames, levels.argmax(1)] = True
    return distinct.T


def _cut(rows: np.ndarray, energy: np.ndarray) -> list[np.ndarray]:
    """Cut at the longest pause, or else at the quietest frame, until every segment is short."""
    if len(rows) <= LONGEST_SEGMENT:
        return [rows]
    cuts = np.arange(SHORTEST_CUT, len(rows) - SHORTEST_CUT)
    cut = cuts[np.lexsort((energy[rows[cuts]], rows[cuts - 1] - rows[cuts]))[0]]
    return _cut(rows[:cut], energy) + _cut(rows[cut:], energy)
