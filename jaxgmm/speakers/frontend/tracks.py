"""Each channel's own speech, in pieces short enough to hold one voice."""

from collections.abc import Iterator

import numpy as np

from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.frontend.detector import ENERGY_WEIGHTS, find_speech
from jaxgmm.speakers.frontend.spectra import MEL_KNEE, SIZE, around, filterbank, spectra_of

# Lengths are in frames.
LONG_PAUSE = 25  # no piece spans one
SHORTEST_CUT, LONGEST_PIECE = 30, 120
REACH = 25  # on each side of a frame, over which channels are compared
SAME_SOUND = 0.5  # the least correlation of two channels' spectrograms
FIRST_CHANNEL_DB = 3  # it keeps a voice that is about as loud in others, so that the voice does not flit
BANDS, FLOOR = 16, 1e-4


def tracks_of(samples: np.ndarray, highest: np.ndarray) -> Iterator[tuple[int, np.ndarray, list[np.ndarray]]]:
    """For each channel of (samples, channels) that has any: its index, its spectra, and its pieces.

    ``highest`` holds each channel's highest level so far, and is updated.
    """
    peaks = np.array([np.abs(own - own.mean()).max() for own in samples.T], np.float64)
    spectra = [spectra_of(own) for own in samples.T]
    if not len(spectra[0]):
        return
    own_frames = (
        _without_bleed(spectra, peaks, highest) if len(spectra) > 1 else np.ones((1, len(spectra[0])), bool)
    )
    for channel in np.flatnonzero(own_frames.any(1)):
        speech, energy = find_speech(spectra[channel]), spectra[channel] @ ENERGY_WEIGHTS
        speech = speech[own_frames[channel, speech]]
        runs = np.split(speech, np.flatnonzero(np.diff(speech) > LONG_PAUSE) + 1)
        yield (
            int(channel),
            spectra[channel],
            [piece for run in runs if len(run) for piece in _pieces(run, energy)],
        )


def _without_bleed(spectra: list[np.ndarray], peaks: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """(channels, frames) false where a channel has only a fainter copy of the loudest one's sound."""
    bands = np.stack([own @ filterbank(BANDS, 200, 3700, MEL_KNEE, SIZE, RATE) for own in spectra], axis=1)
    levels = around(bands.mean(2), REACH) * np.square(peaks)
    np.maximum(highest, levels.max(0), out=highest)
    # A quiet channel may be a quiet microphone or a far one. Making up half of the difference suits both.
    levels /= np.sqrt(highest) + 1e-30
    levels[:, 0] *= 10 ** (FIRST_CHANNEL_DB / 10)
    logs = np.log(bands + FLOOR * around(bands.mean(2), REACH)[..., None] + 1e-30)
    changes, frames = logs - around(logs, REACH), np.arange(len(bands))
    loudest = changes[frames, levels.argmax(1)][:, None]
    products, own, other = (
        around((a * b).sum(2), REACH) for a, b in ((changes, loudest), (changes,) * 2, (loudest,) * 2)
    )
    distinct = products < SAME_SOUND * np.sqrt(np.abs(own * other))
    distinct[frames, levels.argmax(1)] = True
    return distinct.T


def _pieces(rows: np.ndarray, energy: np.ndarray) -> list[np.ndarray]:
    """Cut at the longest pause, or else at the quietest frame, until every piece is short."""
    if len(rows) <= LONGEST_PIECE:
        return [rows]
    cuts = np.arange(SHORTEST_CUT, len(rows) - SHORTEST_CUT)
    cut = cuts[np.lexsort((energy[rows[cuts]], rows[cuts - 1] - rows[cuts]))[0]]
    return _pieces(rows[:cut], energy) + _pieces(rows[cut:], energy)
