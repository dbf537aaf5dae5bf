"""What a fit needs to know of all the rows before it begins."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from jaxgmm.core.spacing import column_moments, observed_moments
from jaxgmm.fitting.data.samples import Sampler
from jaxgmm.fitting.data.sources import Part, Source, pieces
from jaxgmm.fitting.execution.devices import Devices


@dataclass(frozen=True)
class Summary:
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
    def length(self) -> int:
        return sum(self.rows_by_process)


def _moments(x: np.ndarray, weights: np.ndarray, missing: bool) -> np.ndarray:
    """Rows, counted rows and weight; and each column's observed weight, mean and variance, end to end."""
    counted, total = np.count_nonzero(weights), weights.sum()
    moments: Any = np.zeros((3, x.shape[1]))
    if counted:
        moments = (
            observed_moments(x, weights) if missing else (moments[0] + total, *column_moments(x, weights))
        )
    return np.concatenate([[len(x), counted, total], *moments])


def _merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (held_a, means_a, variances_a), (held_b, means_b, variances_b) = (
        a[3:].reshape(3, -1),
        b[3:].reshape(3, -1),
    )
    held = held_a + held_b
    share, gap = held_b / np.where(held > 0, held, 1), means_b - means_a
    variances = (1 - share) * variances_a + share * variances_b + share * (1 - share) * gap * gap
    return np.concatenate([a[:3] + b[:3], held, means_a + share * gap, variances])


def summarise(source: Source, devices: Devices, sampler: Sampler | None, missing: bool) -> Summary:
    dtypes: set[np.dtype] = set()
    own = np.zeros(3)

    def parts() -> Iterator[Part]:
        for part in source.parts():
            dtypes.add(part[0].dtype)
            yield part

    with devices.failing_together(), np.errstate(over="ignore", invalid="ignore"):
        for piece in pieces(parts()):
            if sampler is not None:
                sampler.add(*piece)
            moments = _moments(*piece, missing)
            own = _merge(own, moments) if len(own) > 3 else moments
    lengths = devices.gather(np.array([len(own)]))[:, 0]
    if len(set(lengths) - {3}) > 1:
        raise ValueError(f"the processes' rows have different numbers of columns: {(lengths - 3) // 3}")
    if len(set(devices.gather(np.array([zlib.crc32(repr(source.columns).encode())]))[lengths > 3, 0])) > 1:
        raise ValueError("the processes' tables have other columns, or have them in other orders")
    wide = any(not np.can_cast(dtype, np.float32) for dtype in dtypes)
    everyone = devices.gather(np.concatenate([[wide], own, np.zeros(lengths.max() - len(own))]))
    total = reduce(_merge, everyone[:, 1:])
    if not np.isfinite(total).all():
        raise ValueError(
            f"{source.name} holds values or weights too large to square even in float64; rescale them"
        )
    rows = tuple(int(count) for count in everyone[:, 1])
    held, means, variances = total[3:].reshape(3, -1)
    if total[1] and not held.all():
        column = repr(source.columns[held.argmin()]) if source.columns else held.argmin()
        raise ValueError(f"{source.name} has no observed value in column {column}; drop that column")
    return Summary(rows, int(total[1]), total[2], means, variances, wide=bool(everyone[:, 0].any()))
