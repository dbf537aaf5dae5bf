"""Each channel's own speech, in segments short enough to hold one voice."""

from collections.abc import Iterator

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.features.spectra import MEL_KNEE, SIZE, filterbank, moving_average, spectra_of
from jaxgmm.speakers.features.vad import ENERGY_WEIGHTS, speech_frames

# Lengths are in frames.
LONG_PAUSE = 25  # no segment spans one
SHORTEST_CUT, LONGEST_SEGMENT = 30, 120
REACH = 25  # on each side of a frame, over which channels are compared
SAME_SOUND = 0.5  # the least correlation of two channels' spectrograms
FIRST_CHANNEL_DB = 3  # it keeps a voice that is about as loud in others, so that the voice does not flit
BANDS, FLOOR = 16, 1e-4


def tracks_of(samples: np.ndarray, highest: np.ndarray) -> Iterator[tuple[int, np.ndarray, list[np.ndarray]]]:
    """For each channel of (samples, channels) that has any: its index, its spectra, and its segments.

    ``highest`` holds each channel's highest level so far, and is updated.
    """
    peaks = np.array([np.abs(own - own.mean()).max() for own in samples.T], np.float64)
    spectra = [spectra_of(own) for own in samples.T]
    if not len(spectra[0]):
        return
    own_frames = (
        _without_crosstalk(spectra, peaks, highest)
        if len(spectra) > 1
        else np.ones((1, len(spectra[0])), bool)
    )
    for channel in np.flatnonzero(own_frames.any(1)):
        speech, energy = speech_frames(spectra[channel]), spectra[channel] @ ENERGY_WEIGHTS
        speech = speech[own_frames[channel, speech]]
        runs = np.split(speech, np.flatnonzero(np.diff(speech) > LONG_PAUSE) + 1)
        yield (
            int(channel),
            spectra[channel],
            [segment for run in runs if len(run) for segment in _segments(run, energy)],
        )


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


def _segments(rows: np.ndarray, energy: np.ndarray) -> list[np.ndarray]:
    """Cut at the longest pause, or else at the quietest frame, until every segment is short."""
    if len(rows) <= LONGEST_SEGMENT:
        return [rows]
    cuts = np.arange(SHORTEST_CUT, len(rows) - SHORTEST_CUT)
    cut = cuts[np.lexsort((energy[rows[cuts]], rows[cuts - 1] - rows[cuts]))[0]]
    return _segments(rows[:cut], energy) + _segments(rows[cut:], energy)
