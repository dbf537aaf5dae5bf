"""From a file to frames of sound, going past damage as a player does."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import av

from jaxgmm.speakers.audio.parts import Part, parts_of

_FORMATS = """aa aac ac3 act aiff amr amrnb amrwb ape asf au avi caf dhav dsf dss dts dtshd dv eac3 flac flv
g722 g723_1 g729 gsm iff ilbc ircam loas matroska mlp mov mp3 mpc mpc8 mpeg mpegts mxf nistsphere nsp nut ogg
oma qcp qoa rm shn sox swf tak truehd tta voc w64 wav wtv wv xwma"""
# These state no length: FFmpeg takes it from the last packet that it finds, however early that is.
UNMEASURED_FORMATS = ("ogg", "mpeg", "mpegts")
# With no protocol and no playlist format, FFmpeg reads only the open file that it is given.
CONTAINER_OPTIONS = {"protocol_whitelist": "none", "format_whitelist": ",".join(_FORMATS.split())}
# PyAV 18 fails on tags that are not UTF-8 without this argument, and PyAV 19 no longer has it.
TAG_OPTIONS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}

LEAST_SHARE = 0.4  # of a damaged file's sound; one bad byte halfway can cost all that follows
MOST_FAILED_READS = 1000  # in a row; each moves on by some kilobytes, unless the demuxer is stuck
CONVINCING_FRAMES = 8  # other bytes pass for a frame or two by chance, but not for so many
GSM_MARK = 0xD

Readable = Part | io.BufferedReader


class Undecodable(ValueError):
    """Bytes that give no sound, where FFmpeg has no error of its own to say why."""


FAILURES = (av.FFmpegError, Undecodable)


@dataclass
class Tally:
    """How much of a part was decoded, and the last error if any."""

    seconds: float = 0.0
    claimed_seconds: float = math.inf
    good_bytes: int = 0
    bad_bytes: int = 0
    bytes_reached: int = 0
    error: Exception | None = None


def file_frames(path: Path, most_hours: float) -> Iterator[av.AudioFrame]:
    """All that can be decoded of the first audio track; then an error, if most of it was lost."""
    tallies = []
    with path.open("rb") as file:
        if not file.peek(1):
            raise ValueError("is an empty file")
        parts: list[Readable] = [*parts_of(file)] if file.seekable() else [file]
        for part in parts:
            tallies.append(tally := Tally())
            try:
                yield from _without_strays(_part_frames(part, tally, most_hours))
            except FAILURES as error:
                tally.error = error
            if isinstance(part, Part):  # most demuxers step over damage without a word
                tally.bad_bytes = part.unpadded_size() - tally.good_bytes
    _check_losses(tallies)


def _check_losses(tallies: list[Tally]) -> None:
    """Sound is lost where a header and the bytes both say so.

    The header alone says so of a file that was only cut short, and the bytes alone of one with a long tag.
    """
    if not (seconds := sum(tally.seconds for tally in tallies)):
        if errors := [tally.error for tally in tallies if tally.error]:
            raise errors[0]
        return
    seconds_a_byte = seconds / sum(tally.good_bytes for tally in tallies)
    whole = seconds + sum(
        max(0, min(tally.claimed_seconds - tally.seconds, tally.bad_bytes * seconds_a_byte))
        for tally in tallies
    )
    if seconds < LEAST_SHARE * whole:
        raise ValueError(f"is damaged: only {seconds:.1f} s of about {whole:.0f} s can be decoded")


def holds_audio(path: Path) -> bool:
    """Whether the file begins as a recording does, whatever its name."""
    try:
        with path.open("rb") as file, _opened(Part(file, 0, path.stat().st_size)) as track:
            return bool(list(islice(track.container.decode(track), CONVINCING_FRAMES)))
    except (*FAILURES, OSError):
        return False


def check_length(seconds: float, most_hours: float) -> None:
    if seconds > most_hours * 3600:
        raise ValueError(f"is longer than the limit of {most_hours} hours; cut it into parts")


def format_of(frame: av.AudioFrame) -> tuple[int, int, str, str]:
    layout = frame.layout
    return frame.sample_rate, layout.nb_channels, layout.name, frame.format.name


@contextmanager
def _opened(part: Readable) -> Iterator[Any]:
    """The first audio track that there is a decoder for."""
    with av.open(part, "r", container_options=CONTAINER_OPTIONS, **TAG_OPTIONS) as container:
        if not container.streams.audio:
            raise Undecodable("has no audio track")
        if not (tracks := [track for track in container.streams.audio if track.codec_context]):
            raise Undecodable("has its audio in a codec that FFmpeg cannot decode")
        yield tracks[0]


def _part_frames(part: Readable, tally: Tally, most_hours: float) -> Iterator[av.AudioFrame]:
    big_endian = part.peek(4).startswith(b"RIFX")
    try:
        with _opened(part) as track:
            if track.container.duration:
                tally.claimed_seconds = track.container.duration / av.time_base
                if tally.claimed_seconds > most_hours * 3600 and isinstance(part, Part):
                    _check_packets(part.again(), most_hours)
            decoder = _big_endian(track.codec_context) if big_endian else track.codec_context
            yield from _track_frames(track, decoder, tally)
            if track.container.format.name in UNMEASURED_FORMATS and isinstance(part, Part):
                tally.claimed_seconds *= max(1, part.unpadded_size() / max(tally.bytes_reached, 1))
    except av.error.PatchWelcomeError:
        if big_endian:
            raise Undecodable("is a big-endian WAV (RIFX) that is not plain PCM; convert it") from None
        raise


def _track_frames(track: Any, decoder: Any, tally: Tally) -> Iterator[av.AudioFrame]:
    decode = partial(_decode_gsm, decoder) if decoder.name == "gsm" else decoder.decode
    # FLAC's packets take in the damage that follows them, which shows as more bytes than the raw sound has.
    is_flac = decoder.name == "flac"
    for packet in _packets(track.container):
        size = packet.size
        tally.bytes_reached = max(tally.bytes_reached, packet.pos or 0) + size
        try:
            frames = decode(packet) if packet.stream is track else []
        except FAILURES as error:
            tally.error = error.with_traceback(None)
            tally.bad_bytes += size
            continue
        tally.good_bytes += min(size, _raw_bytes(frames[0])) if is_flac and frames else size
        for frame in frames:
            tally.seconds += frame.samples / frame.sample_rate
            yield frame
    if not tally.seconds and not decoder.sample_rate:
        raise Undecodable("is not audio in a supported format")


def _packets(container: Any) -> Iterator[av.Packet]:
    """Every track's packets. A demuxer that has failed takes up again where it can."""
    failures = 0
    while failures < MOST_FAILED_READS:
        try:
            for packet in container.demux():
                failures = 0
                yield packet
            return
        except av.FFmpegError:
            failures += 1
        except IndexError:  # PyAV's, after the last packet, for a track that first appeared midway
            return


def _decode_gsm(decoder: Any, packet: av.Packet) -> list[av.AudioFrame]:
    if packet.size and bytes(packet)[0] >> 4 != GSM_MARK:  # FFmpeg would make noise of anything
        raise Undecodable("is not audio in the GSM format")
    return decoder.decode(packet)


def _raw_bytes(frame: av.AudioFrame) -> int:
    return frame.samples * frame.layout.nb_channels * frame.format.bytes


def _big_endian(decoder: Any) -> Any:
    """FFmpeg reads the header of a RIFX file correctly, but takes its samples for little-endian ones."""
    if not decoder.name.endswith("le"):
        return decoder
    twin: Any = av.CodecContext.create(decoder.name.removesuffix("le") + "be", "r")
    twin.sample_rate, twin.layout = decoder.sample_rate, decoder.layout
    return twin


def _without_strays(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Drops the few frames of some other format that damage decodes to. A real change of format lasts."""
    current = None
    for kind, run in groupby(frames, format_of):
        first = list(islice(run, CONVINCING_FRAMES))
        if current in (None, kind) or len(first) == CONVINCING_FRAMES:
            current = kind
            yield from first
            yield from run  # noqa: B031


def _check_packets(part: Part, most_hours: float) -> None:
    """A header's length may be false. Adding up the packets' is much faster than decoding them."""
    with _opened(part) as track:
        ticks, tick = 0, float(track.time_base)
        for packet in _packets(track.container):
            if packet.stream is track:
                ticks += packet.duration or 0
                check_length(ticks * tick, most_hours)
