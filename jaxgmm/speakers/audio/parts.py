"""Files that were joined end to end, taken apart again.

FFmpeg ignores what follows the first, or decodes it with the first one's settings.
"""

import io
import os
import re
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise

BLOCK_BYTES = 2**20
LONGEST_OPENING = 32
SHORTEST_PART = 256  # an Ogg file opens each of its tracks in turn, and some WAVs have two headers

_ID3 = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80\xc0](?P<tag_size>[\0-\x7f]{4})")
# How a file of each format begins, at a length that its sound will not match by chance.
_OPENINGS = [
    re.compile(opening, re.DOTALL)
    for opening in (
        rb"RIF[FX]....(?:WAVE|AVI )",
        rb"riff\x2e\x91\xcf\x11",  # W64
        rb"FORM....AIF[FC]",
        rb"caff\0\x01\0\0desc",
        rb"\.snd\0\0\0.....\0\0\0",
        rb"NIST_1A\n",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"OggS\0\x02\0{8}",
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",  # Matroska
        rb"ftyp(?:M4[ABV] |mp4[12]|iso[m2-6]|3g[p2].|qt  )",
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # WMA and WMV
        rb"#!AMR(?:-WB)?\n",
        rb"FLV\x01.\0\0\0\x09",
        rb"wvpk.{12}\0{4}.{5}[\x08-\x0f\x18-\x1f]",  # the first block for time 0
        rb"TTA1\x01\0",
        rb"Creative Voice",
    )
]


class Part(io.RawIOBase):
    """A span of a file's bytes, as a file of its own."""

    def __init__(self, file: io.BufferedReader, begin: int, end: int) -> None:
        self.name, self.size = file.name, end - begin
        self._file, self._begin, self._position = file, begin, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1  # FFmpeg's way of refusing; PyAV would raise an exception at some later call
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        if (left := self.size - self._position) <= 0:
            return b""
        self._file.seek(self._begin + self._position)
        content = self._file.read(left if size < 0 else min(size, left))
        self._position += len(content)
        return content

    def peek(self, size: int) -> bytes:
        content = self.read(size)
        self._position -= len(content)
        return content

    def again(self) -> "Part":
        """The same bytes, with a position of their own."""
        return Part(self._file, self._begin, self._begin + self.size)

    def unpadded_size(self) -> int:
        """The size without the blank bytes that follow an unfinished recording or download."""
        for begin in reversed(range(0, self.size, io.DEFAULT_BUFFER_SIZE)):
            self.seek(begin)
            if content := self.read(io.DEFAULT_BUFFER_SIZE).rstrip(b"\0\xff"):
                return begin + len(content)
        return 0


def parts_of(file: io.BufferedReader) -> list[Part]:
    """The file, cut wherever its own format opens again. Usually that is nowhere."""
    head, size = file.read(LONGEST_OPENING), file.seek(0, os.SEEK_END)
    cuts, earliest = [0], SHORTEST_PART
    for position, tag_size in _openings(file, head, size):
        if position >= earliest:
            cuts.append(position)
        earliest = max(earliest, position + tag_size + SHORTEST_PART)
    return [Part(file, begin, end) for begin, end in pairwise([*cuts, size])]


def _openings(file: io.BufferedReader, head: bytes, size: int) -> Iterator[tuple[int, int]]:
    """Where each file like the first begins, and the size of the tag that it begins with."""
    if head.startswith((b"ID3", b"\xff")):  # MP3 and AAC have no opening but a tag, which the first may lack
        pattern, offset = _ID3, 0
    elif first := next((match for opening in _OPENINGS if (match := opening.search(head))), None):
        pattern, offset = first.re, first.start()
    else:
        return
    for begin in range(0, size, BLOCK_BYTES):
        file.seek(begin)
        for match in pattern.finditer(file.read(BLOCK_BYTES + LONGEST_OPENING)):
            digits = match.groupdict().get("tag_size", b"")  # in base 128
            yield begin + match.start() - offset, reduce(lambda high, low: 128 * high + low, digits, 0)
