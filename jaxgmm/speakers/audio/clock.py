"""The container's clock: where a player is silent because a track starts late, or its timestamps jump."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import av

# In seconds.
JITTER = 0.05  # containers round their timestamps, and recorders' clocks waver
RESTART = 1.0  # a longer step back begins a new timeline, as in files that were joined


def with_silences(
    frames: Iterable[av.AudioFrame], start: float, longest_gap: float
) -> Iterator[tuple[av.AudioFrame, float]]:
    """Each frame, with the seconds of silence that a player has inserted before it in all.

    Args:
        frames: in the order of decoding.
        start: the timestamp at which the container's earliest track begins.
        longest_gap: a longer step forward begins a new timeline too.
    """
    expected, silence = start, 0.0
    for frame, following in pairwise(chain(frames, [None])):
        assert frame is not None
        duration = frame.samples / (frame.sample_rate or 1)
        if frame.time is not None and following is not None and following.time is not None:
            # One damaged timestamp is no jump, so the following frame must agree.
            gap = frame.time - expected
            is_confirmed = abs(following.time - duration - frame.time) < abs(gap) / 2
            if is_confirmed and JITTER < gap <= longest_gap:
                silence += gap
            if is_confirmed and not -RESTART <= gap <= JITTER:
                expected = frame.time
        expected += duration
        yield frame, silence
