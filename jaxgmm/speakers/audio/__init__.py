"""Recordings as a stream of mono samples at one rate, from a file or an array.

PyAV, and ``decoding`` with it, is imported only to read a recording, so that all else works without it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import av

RATE = 16_000  # that of rosters' features
MOST_HOURS = 12
LOWEST_RATE, HIGHEST_RATE = 8_000, 384_000
MOST_CHANNELS = 32
CHUNK_SAMPLES = 2**16
BLOCK_SECONDS = 20


class BadRecording(ValueError):
    """A recording that cannot be used. The message is its ``name`` and the ``reason``."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class Unreadable(BadRecording):
    """A recording that gives no samples to work on, as against one with too little in them."""


@dataclass(frozen=True, eq=False)
class Samples:
    """Audio in memory: (samples,) or (samples, channels), at any scale."""

    values: Any
    rate: float
    name: str = "array"


Source = Path | Samples


def as_source(recording: Any, rate: float | None = None, name: str = "array") -> Source:
    """A path, a pair of samples and their rate, or samples with ``rate``."""
    if isinstance(recording, Samples):
        return recording
    if isinstance(recording, str | os.PathLike):
        return Path(recording)
    if is_pair(recording):
        return Samples(recording[0], recording[1], name)
    if rate is None:
        raise ValueError(f"{name} needs its sample rate: pass rate=, or the pair (samples, rate)")
    return Samples(recording, rate, name)


def is_pair(recording: Any) -> bool:
    return (
        isinstance(recording, tuple)
        and len(recording) == 2
        and isinstance(recording[1], float | int | np.number)
    )


def name_of(source: Source) -> str:
    return source.name if isinstance(source, Samples) else str(source)


class Stream:
    """Iterates over float32 chunks at ``rate``: of one ``channel``, counted from 1, or else of their mean.

    One that is ``timed`` has silence wherever a player would, so that counting its samples gives the time.
    """

    def __init__(self, source: Source, rate: int, channel: int | None = None, timed: bool = False) -> None:
        if channel is not None and not (isinstance(channel, int | np.integer) and channel >= 1):
            raise ValueError(f"channels are counted from 1, which is the left; got {channel!r}")
        self.source, self.name = source, name_of(source)
        self.rate, self.channel, self.timed = rate, channel, timed
        self.seconds_read = 0.0

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(_mono, self.by_channel())

    def by_channel(self) -> Iterator[np.ndarray]:
        """Chunks of shape (samples, channels). The number of channels may change."""
        from jaxgmm.speakers.audio.decoding import check_length, file_frames

        source, count = self.source, 0
        with self._naming_errors():
            frames: Iterable[tuple[av.AudioFrame, float]]
            if isinstance(source, Samples):
                frames = zip(_array_frames(source), repeat(0.0))
            else:
                frames = file_frames(source, MOST_HOURS, self.timed)
            for chunk in self._resampled(frames):
                count += len(chunk)
                self.seconds_read = count / self.rate
                check_length(self.seconds_read, MOST_HOURS)
                if not np.isfinite(chunk).all():
                    raise ValueError("has samples that are NaN or infinite")
                yield chunk

    def _resampled(self, frames: Iterable[tuple[av.AudioFrame, float]]) -> Iterator[np.ndarray]:
        import av

        inserted, skipped = 0, 0.0  # samples of silence, and seconds that lack the channel
        # Joined files and broadcasts change their format midway, and a resampler serves only one.
        runs = groupby(frames, lambda pair: (pair[1], _format_of(pair[0])))
        for index, ((silence, (rate, channels, *_)), run) in enumerate(runs):
            try:
                _check_format(rate, channels, self.channel)
            except ValueError:
                if index == 0:
                    raise
                if self.timed and rate >= LOWEST_RATE:
                    skipped += sum(frame.samples for frame, _ in run) / rate
                continue  # damage may decode to a frame of any format
            kept = slice(self.channel - 1, self.channel) if self.channel else slice(None)
            while length := min(round((silence + skipped) * self.rate) - inserted, CHUNK_SAMPLES):
                inserted += length
                yield np.zeros((length, channels), np.float32)[:, kept]

            # One channel is the same either way, and planar is what most decoders give.
            resampler = av.AudioResampler("fltp" if channels == 1 else "flt", rate=self.rate)
            for frame in chain(_gathered(frame for frame, _ in run), [None]):
                for converted in resampler.resample(frame):
                    yield converted.to_ndarray().reshape(-1, channels)[:, kept]

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            reason = f"is not audio in a supported format, or is damaged ({error.strerror})"
            raise Unreadable(self.name, reason) from None
        except OSError as error:
            raise Unreadable(self.name, f"cannot be read ({error.strerror})") from None
        except ValueError as error:
            raise Unreadable(self.name, str(error)) from None


def read(source: Source, rate: int, most_samples: int | None = None) -> np.ndarray:
    """A whole recording, or its beginning."""
    chunks, count = [np.zeros(0, np.float32)], 0
    for chunk in Stream(source, rate):
        chunks.append(chunk)
        count += len(chunk)
        if most_samples is not None and count >= most_samples:
            break
    return np.concatenate(chunks)[:most_samples]


def regroup(chunks: Iterable[np.ndarray], size: int, shortest: int = 0) -> Iterator[np.ndarray]:
    """The same samples in pieces of ``size``. A remainder below ``shortest`` stays with the last piece."""
    held, count = [], 0
    for chunk in chunks:
        held.append(chunk)
        count += len(chunk)
        while count >= size + shortest:
            joined = np.concatenate(held) if len(held) > 1 else held[0]
            yield joined[:size]
            held, count = [joined[size:]], count - size
    if count:
        yield np.concatenate(held)


def blocks(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The lengths that are analysed together."""
    return regroup(chunks, BLOCK_SECONDS * RATE, BLOCK_SECONDS * RATE // 2)


def _gathered(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Long frames from a codec's short ones, since each call to the resampler costs as much as decoding."""
    import av

    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # the queue refuses gaps in time
        queue.write(frame)
        if queue.samples >= CHUNK_SAMPLES and (gathered := queue.read()):
            yield gathered
    if rest := queue.read():
        yield rest


def _mono(samples: np.ndarray) -> np.ndarray:
    if samples.shape[1] == 2 and _opposed(*samples.T):
        return (samples[:, 0] - samples[:, 1]) / 2
    # Adding columns is several times faster than a mean along the short axis.
    return sum(samples.T[1:], samples[:, 0]) / np.float32(samples.shape[1])


def _opposed(left: np.ndarray, right: np.ndarray) -> bool:
    """A balanced microphone in a stereo socket records one channel upside down, and their mean is silence."""
    return bool(np.square(left + right).sum() < 0.1 * np.square(left - right).sum())


def _array_frames(source: Samples) -> Iterator[av.AudioFrame]:
    import av

    from jaxgmm.speakers.audio.decoding import check_length

    values = np.asarray(source.values)
    if values.dtype.kind not in "fiu" or values.ndim not in (1, 2):
        raise ValueError(
            f"must be numbers of shape (samples,) or (samples, channels); got {values.dtype} {values.shape}"
        )
    columns = values[:, None] if values.ndim == 1 else values
    if columns.shape[1] > max(MOST_CHANNELS, len(columns)):
        raise ValueError(f"has shape {values.shape}, but must be (samples, channels): transpose it")
    _check_format(source.rate, columns.shape[1])
    check_length(len(columns) / source.rate, MOST_HOURS)
    for begin in range(0, len(columns), CHUNK_SAMPLES):
        interleaved = columns[begin : begin + CHUNK_SAMPLES].astype(np.float32).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=f"{columns.shape[1]} channels")
        frame.sample_rate = round(source.rate)
        yield frame


def _format_of(frame: av.AudioFrame) -> tuple[int, int, str, str]:
    layout = frame.layout
    return frame.sample_rate, layout.nb_channels, layout.name, frame.format.name


def _check_format(rate: float, channels: int, channel: int | None = None) -> None:
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise ValueError(f"is sampled at {rate} Hz; the limits are {LOWEST_RATE} and {HIGHEST_RATE} Hz")
    if not 1 <= channels <= MOST_CHANNELS:
        raise ValueError(f"has {channels} channels; the limits are 1 and {MOST_CHANNELS}")
    if channel and channel > channels:
        raise ValueError(f"has no channel {channel}: it has {channels}, counted from 1")
