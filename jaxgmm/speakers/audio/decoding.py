"""From a file to frames of sound, by PyAV. Bad packets are skipped, as a player skips them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import av

from jaxgmm.speakers.audio.clock import with_silences

_FORMATS = """aa aac ac3 act aiff amr amrnb amrwb ape asf au avi caf dhav dsf dss dts dtshd dv eac3 flac flv
g722 g723_1 g729 gsm iff ilbc ircam loas matroska mlp mov mp3 mpc mpc8 mpeg mpegts mxf nistsphere nsp nut ogg
oma qcp qoa rm shn sox swf tak truehd tta voc w64 wav wtv wv xwma"""
# With no protocol and no playlist format, FFmpeg reads only the open file that it is given.
CONTAINER_OPTIONS = {"protocol_whitelist": "none", "format_whitelist": ",".join(_FORMATS.split())}
# PyAV 18 fails on tags that are not UTF-8 without this argument, and PyAV 19 no longer has it.
TAG_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
MOST_FAILED_READS = 1000  # in a row; each moves on by some kilobytes, unless the demuxer is stuck


def file_frames(path: Path, most_hours: float, timed: bool) -> Iterator[tuple[av.AudioFrame, float]]:
    """All that can be decoded of the first audio track. If that is nothing, the decoder's error is raised.

    With each frame come the seconds of silence so far by the container's clock, or 0 unless it is ``timed``.
    """
    with _opened(path) as track:
        if (track.container.duration or 0) > most_hours * 3600 * av.time_base and path.is_file():
            _check_packets(path, most_hours)
        if timed:
            start = (track.container.start_time or 0) / av.time_base
            yield from with_silences(_decoded(track), start, longest_gap=most_hours * 3600)
        else:
            yield from zip(_decoded(track), repeat(0.0))


def _decoded(track: Any) -> Iterator[av.AudioFrame]:
    error, has_sound = None, False
    for packet in _packets(track):
        try:
            frames = packet.decode()
        except av.FFmpegError as raised:
            error = raised.with_traceback(None)
            continue
        has_sound |= bool(frames)
        yield from frames
    if not has_sound and (error or not track.codec_context.sample_rate):
        raise error or ValueError("is not audio in a supported format")


def holds_audio(path: Path) -> bool:
    """Whether the file begins as a recording does, whatever its name."""
    try:
        with _opened(path) as track:
            # Other bytes may pass for a frame or two by chance.
            return bool(list(islice(track.container.decode(track), 8)))
    except (av.FFmpegError, OSError, ValueError):
        return False


def check_length(seconds: float, most_hours: float) -> None:
    if seconds > most_hours * 3600:
        raise ValueError(f"is longer than the limit of {most_hours} hours; cut it into parts")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The first audio track that there is a decoder for."""
    with path.open("rb") as file:
        if not (head := file.peek(4)):
            raise ValueError("is an empty file")
        if head.startswith(b"RIFX"):  # FFmpeg would take its samples for little-endian ones
            raise ValueError("is a big-endian WAV (RIFX); convert it")
        with av.open(file, "r", container_options=CONTAINER_OPTIONS, **TAG_OPTIONS) as container:
            if not container.streams.audio:
                raise ValueError("has no audio track")
            if not (tracks := [track for track in container.streams.audio if track.codec_context]):
                raise ValueError("has its audio in a codec that FFmpeg cannot decode")
            yield tracks[0]


def _packets(track: Any) -> Iterator[av.Packet]:
    """A demuxer that has failed takes up again where it can."""
    failures = 0
    while failures < MOST_FAILED_READS:
        try:
            for packet in track.container.demux(track):
                failures = 0
                yield packet
            return
        except av.FFmpegError:
            failures += 1
        except IndexError:  # PyAV's, after the last packet, for a track that first appeared midway
            return


def _check_packets(path: Path, most_hours: float) -> None:
    """A header's length may be false. Adding up the packets' is much faster than decoding them."""
    with _opened(path) as track:
        ticks, tick = 0, float(track.time_base)
        for packet in _packets(track):
            ticks += packet.duration or 0
            check_length(ticks * tick, most_hours)
