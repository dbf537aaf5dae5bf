"""What a fit needs to know of all the rows before it begins."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain

import numpy as np

from jaxgmm.fitting.hosts import Cluster
from jaxgmm.fitting.samples import Sampler
from jaxgmm.fitting.sources import Part, Source, even_blocks

PIECE_NUMBERS = 2**16  # in float64, small enough to stay in cache


@dataclass(frozen=True)
class Survey:
    """Of every process's rows together, except for ``rows_by_process``."""

    rows_by_process: tuple[int, ...]
    counted: int  # rows with weight
    weight: float
    means: np.ndarray
    variances: np.ndarray
    wide: bool  # whether the source's dtype holds more than float32 does

    @property
    def rows(self) -> float:
        """Weights above 1 are repeats. Smaller ones do not make the rows fewer."""
        return max(self.weight, self.counted)

    @property
    def beyond_float32(self) -> bool:
        """Whether squares, their weighted sums or floors would leave its range."""
        spreads, each = self.variances[self.variances > 0], self.weight / self.counted
        if not 1e-8 < each < 1e8:
            return True
        return bool(
            np.any((spreads < 1e-20) | (spreads * max(each, 1) > 1e24)) or np.abs(self.means).max() > 1e14
        )


def pieces(parts: Iterator[Part]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows in float64, in scratch space."""
    for first in parts:
        rows = max(16, PIECE_NUMBERS // first[0].shape[1])
        for x, weights, count in even_blocks(chain([first], parts), rows, np.dtype(np.float64)):
            yield x[:count], weights[:count]


def _moments(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Rows, counted rows, weight, means and variances, end to end."""
    total = weights.sum()
    shares, anchor = weights / (total or 1), x[weights.argmax()].copy()
    x -= anchor  # a constant column gets a variance of exactly zero
    shift = shares @ x
    x -= shift
    return np.concatenate(
        [[len(x), np.count_nonzero(weights), total], anchor + shift, shares @ np.square(x, out=x)]
    )


def _merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (means_a, variances_a), (means_b, variances_b) = a[3:].reshape(2, -1), b[3:].reshape(2, -1)
    if a[2] == 0 or b[2] == 0:
        return np.concatenate([a[:3] + b[:3], (a if a[2] else b)[3:]])
    share, gap = b[2] / (a[2] + b[2]), means_b - means_a
    variances = (1 - share) * variances_a + share * variances_b + share * (1 - share) * gap**2
    return np.concatenate([a[:3] + b[:3], means_a + share * gap, variances])


def survey(source: Source, cluster: Cluster, sampler: Sampler | None) -> Survey:
    dtypes: set[np.dtype] = set()
    own = np.zeros(3)

    def parts() -> Iterator[Part]:
        for part in source.parts():
            dtypes.add(part[0].dtype)
            yield part

    with cluster.failing_together(), np.errstate(over="ignore", invalid="ignore"):
        for piece in pieces(parts()):
            if sampler is not None:
                sampler.add(*piece)
            own = _merge(own, _moments(*piece)) if len(own) > 3 else _moments(*piece)
    lengths = cluster.gather(np.array([len(own)]))[:, 0]
    if len(set(lengths) - {3}) > 1:
        raise ValueError(f"the processes' rows have different numbers of columns: {(lengths - 3) // 2}")
    if len(set(cluster.gather(np.array([zlib.crc32(repr(source.columns).encode())]))[lengths > 3, 0])) > 1:
        raise ValueError("the processes' tables have other columns, or have them in other orders")
    wide = any(not np.can_cast(dtype, np.float32) for dtype in dtypes)
    everyone = cluster.gather(np.concatenate([[wide], own, np.zeros(lengths.max() - len(own))]))
    total = reduce(_merge, everyone[:, 1:])
    if not np.isfinite(total).all():
        raise ValueError(
            f"{source.name} holds values or weights too large to square even in float64; rescale them"
        )
    rows = tuple(int(count) for count in everyone[:, 1])
    means, variances = total[3:].reshape(2, -1)
    return Survey(rows, int(total[1]), total[2], means, variances, wide=bool(everyone[:, 0].any()))


def rounded_columns(source: Source, columns: int, cluster: Cluster) -> np.ndarray:
    """(D,) whether float32 changes any value in each column."""
    rounded = np.zeros(columns, bool)
    for x, weights in pieces(source.parts()):
        rounded |= (x.astype(np.float32) != x)[weights > 0].any(0)
    return cluster.gather(rounded).max(0)
