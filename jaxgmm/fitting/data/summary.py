"""What a fit needs to know of all the rows before it begins."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from jaxgmm.core.spacing import column_moments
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


def _moments(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Rows, counted rows, weight, means and variances, end to end."""
    counted = np.count_nonzero(weights)
    moments = column_moments(x, weights) if counted else np.zeros((2, x.shape[1]))
    return np.concatenate([[len(x), counted, weights.sum()], *moments])


def _merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (means_a, variances_a), (means_b, variances_b) = a[3:].reshape(2, -1), b[3:].reshape(2, -1)
    if a[2] == 0 or b[2] == 0:
        return np.concatenate([a[:3] + b[:3], (a if a[2] else b)[3:]])
    share, gap = b[2] / (a[2] + b[2]), means_b - means_a
    variances = (1 - share) * variances_a + share * variances_b + share * (1 - share) * gap**2
    return np.concatenate([a[:3] + b[:3], means_a + share * gap, variances])


def summarise(source: Source, devices: Devices, sampler: Sampler | None) -> Summary:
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
            own = _merge(own, _moments(*piece)) if len(own) > 3 else _moments(*piece)
    lengths = devices.gather(np.array([len(own)]))[:, 0]
    if len(set(lengths) - {3}) > 1:
        raise ValueError(f"the processes' rows have different numbers of columns: {(lengths - 3) // 2}")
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
    means, variances = total[3:].reshape(2, -1)
    return Summary(rows, int(total[1]), total[2], means, variances, wide=bool(everyone[:, 0].any()))
