"""Rows on the host, from an array or from chunks, checked and cut into even blocks."""

import mmap
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgmm.core.columns import Names
from jaxgmm.data.frames import Frame
from jaxgmm.data.levels import LevelCounter
from jaxgmm.data.padding import aligned_zeros, padded_length
from jaxgmm.data.tables import Table, read_table
from jaxgmm.data.validation import as_weights
from jaxgmm.runtime.devices import Devices

Part = tuple[np.ndarray, np.ndarray | None]  # rows, and their weights unless all are 1

MAPPED_CHUNK_BYTES = 2**23
STREAM_BLOCK_NUMBERS = 2**21
PIECE_NUMBERS = 2**16  # in float64, small enough to stay in cache
CHECKSUM_LANES = 1021  # a prime, so that every lane mixes the columns


class Source:
    """Where a fit's rows come from. A subclass brings ``parts``; ``device.py``'s keeps its rows off the host.

    Attributes:
        name: for messages.
        columns: their names, known once a pass has begun.
        streamed: whether the rows are read again for each pass.
        on_device: whether they lie on an accelerator or a mesh.
    """

    name: str
    columns: Names
    streamed: bool
    on_device = False

    def parts(self) -> Iterator[Part]:
        """One pass over the rows, on the host. The first pass checks them."""
        raise NotImplementedError

    def whole(self) -> tuple[Any, np.ndarray | None]:
        """Unless it is streamed: all the rows, wherever they lie, and their weights."""
        return next(self.parts())

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Unless it is streamed: these rows, on the host."""
        return self.whole()[0][positions]

    def of_columns(self, kept: np.ndarray) -> "Source":
        return ColumnSubset(self, kept, self.name, self.streamed)

    def resident(self, dtype: np.dtype, devices: Devices) -> tuple[Any, Any] | None:
        """The rows and their weights for a compiled pass, if they need no copying from the host."""
        return None

    def summarised(self) -> tuple[np.ndarray, LevelCounter, set[np.dtype]] | None:
        """What ``summary.py`` would learn from a pass on the host, if the source has a quicker way."""
        return None


@dataclass
class ArraySource(Source):
    table: Table
    weights: np.ndarray | None
    checked: bool = False
    streamed: bool = False

    @classmethod
    def of(
        cls,
        x: Any,
        weights: Any,
        name: str = "x",
        weights_name: str = "weights",
        expected: Names = None,
        missing: bool = False,
    ) -> "ArraySource":
        table = read_table(x, name, expected=expected, missing=missing)
        return cls(table, as_weights(weights, len(table.rows), weights_name))

    def __post_init__(self) -> None:
        self.name, self.columns = self.table.name, self.table.columns

    def check(self) -> None:
        if not self.checked:
            self.table.check_finite()
            self.checked = True

    def parts(self) -> Iterator[Part]:
        self.check()
        yield self.table.rows, self.weights


@dataclass
class MappedSource(Source):
    """A memory-mapped array, read a slice at a time."""

    array: ArraySource
    mapping: mmap.mmap | None
    name: str = "x"
    streamed: bool = True
    columns: Names = None
    checked: bool = False

    @classmethod
    def of(cls, x: np.memmap, weights: Any, missing: bool) -> "MappedSource":
        base: Any = x
        while isinstance(base, np.ndarray):
            base = base.base
        # Pages of a read-only map can be handed back; a copy-on-write map's would lose its edits.
        return cls(
            ArraySource.of(x, weights, missing=missing),
            base if x.mode == "r" and hasattr(mmap, "MADV_DONTNEED") else None,
        )

    def parts(self) -> Iterator[Part]:
        x, weights = self.array.table.rows, self.array.weights
        step = max(1, MAPPED_CHUNK_BYTES // x[:1].nbytes)
        for begin in range(0, len(x), step):
            if not self.checked:
                self.array.table.check_finite(begin, begin + step)
            yield x[begin : begin + step], None if weights is None else weights[begin : begin + step]
            if self.mapping is not None and begin // step % 8 == 7:
                self.mapping.madvise(mmap.MADV_DONTNEED)
        self.checked = True


@dataclass
class ChunkSource(Source):
    """Chunks from a function. Every pass must bring the same ones, which a checksum for each confirms."""

    chunks: Callable[[], Iterable[Any]]
    weighted: bool
    missing: bool = False
    name: str = "the stream"
    columns: Names = None
    streamed: bool = True
    width: int | None = None
    checksums: list[int] = field(default_factory=list)

    def parts(self) -> Iterator[Part]:
        first_pass, count = not self.checksums, 0
        for count, chunk in enumerate(self.chunks(), 1):
            table, weights = self._unpack(chunk, f"chunk {count - 1}")
            checksum = hash((table.rows.shape, _checksum(table.rows), _checksum(weights)))
            if first_pass:
                table.check_finite()
                self.checksums.append(checksum)
            elif count > len(self.checksums) or checksum != self.checksums[count - 1]:
                table.check_finite()
                raise ValueError(
                    f"{table.name} is not what it was on the first pass; every pass must yield the same"
                )
            yield table.rows, weights
        if count == 0 and first_pass:
            raise ValueError("the stream is empty: chunk 0 never came")
        if count < len(self.checksums):
            raise ValueError(
                f"chunk {count} did not come on a later pass, though the first had {len(self.checksums)}; "
                "the function must return a fresh iterable each time"
            )

    def _unpack(self, chunk: Any, name: str) -> tuple[Table, np.ndarray | None]:
        is_pair = isinstance(chunk, tuple | list) and len(chunk) == 2
        is_pair = is_pair and (
            hasattr(chunk[0], "shape") or np.ndim(chunk[0]) == 2
        )  # else two rows, as lists
        if is_pair and not self.weighted:
            raise ValueError(
                f"{name} is a pair. If it is (rows, weights), pass weighted=True; "
                "if it is (rows, labels), yield the rows alone"
            )
        rows, weights = chunk if is_pair else (chunk, None)
        frame = Frame.of(rows)
        table = read_table(frame or rows, name, self.width, self.columns, self.missing)
        if self.width is None and (frame.is_series if frame else np.ndim(rows) == 1):
            raise ValueError(
                f"{name} is 1-D, and might be a row or a column; yield arrays of (rows, columns)"
            )
        self.width, self.columns = table.rows.shape[1], self.columns or table.columns
        return table, as_weights(weights, len(table.rows), f"the weights of {name}")


@dataclass
class ColumnSubset(Source):
    """Some of another source's columns. Rows that are in memory are copied once."""

    source: Source
    kept: np.ndarray
    name: str
    streamed: bool
    columns: Names = None
    held: list[Part] | None = None

    def parts(self) -> Iterator[Part]:
        # A process without rows may not know their width.
        narrowed = (
            (x.take(self.kept, axis=1) if len(x) else np.empty((0, len(self.kept)), x.dtype), weights)
            for x, weights in self.source.parts()
        )
        if self.streamed:
            return narrowed
        self.held = self.held or list(narrowed)
        return iter(self.held)


def _checksum(array: np.ndarray | None) -> int:
    """The bytes folded into a few sums, and those hashed: a CRC of them all would cost more than the pass."""
    if array is None:
        return 0
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    folded = max(0, len(content) // (8 * CHECKSUM_LANES) - 1) * 8 * CHECKSUM_LANES
    sums = content[:folded].view(np.uint64).reshape(-1, CHECKSUM_LANES).sum(0)
    return zlib.crc32(content[folded:].data, zlib.crc32(sums.data))


def even_blocks(
    parts: Iterable[Part], rows: int, dtype: np.dtype, buffers: int = 1
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Blocks of exactly ``rows`` rows, their weights, and how many are real; so the chunking changes nothing.

    A block's memory is used again ``buffers`` blocks later.
    """
    ring: list[tuple[np.ndarray, np.ndarray]] = []
    made = filled = 0
    for x, weights in parts:
        taken = 0
        while taken < len(x):
            if len(ring) <= made % buffers:
                ring.append((aligned_zeros((rows, x.shape[1]), dtype), aligned_zeros((rows,), dtype)))
            block, block_weights = ring[made % buffers]
            count = min(rows - filled, len(x) - taken)
            source, target = slice(taken, taken + count), slice(filled, filled + count)
            block[target] = x[source]
            block_weights[target] = 1 if weights is None else weights[source]
            taken, filled = taken + count, filled + count
            if filled == rows:
                yield block, block_weights, rows
                made, filled = made + 1, 0
    if filled:
        block_weights[filled:] = 0
        yield block, block_weights, filled


def stream_block_rows(rows: int, columns: int) -> int:
    return min(padded_length(rows), 1 << max(8, (STREAM_BLOCK_NUMBERS // columns).bit_length() - 1))


def pieces(parts: Iterable[Part]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows and their weights in float64, a few at a time."""
    for x, weights in parts:
        step = max(16, PIECE_NUMBERS // x.shape[1])
        for begin in range(0, len(x), step):
            rows = np.asarray(x[begin : begin + step], np.float64)
            yield (
                rows,
                np.ones(len(rows))
                if weights is None
                else np.asarray(weights[begin : begin + step], np.float64),
            )
