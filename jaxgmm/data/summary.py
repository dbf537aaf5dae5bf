"""What a fit needs to know of all the rows before it begins."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from jaxgmm.core.spacing import column_moments, dead_columns, observed_moments
from jaxgmm.data.levels import LevelCounter, Levels
from jaxgmm.data.samples import Sampler, fewest_sample_rows
from jaxgmm.data.sources import Part, Source, pieces
from jaxgmm.runtime.devices import Devices

CONSTANT_ULPS = 8
LEAST_VARIANCE = 1e-280  # a floor of 1e-9 of this is the least that float64 can divide by


@dataclass(frozen=True)
class Summary:
    """Of every process's rows together, except for ``rows_by_process``. Arrays have an entry a column."""

    rows_by_process: tuple[int, ...]
    counted: int  # rows with weight
    weight: float
    means: np.ndarray
    variances: np.ndarray
    observed: np.ndarray  # the fraction of the weight that is not missing
    constant: np.ndarray  # whether it has one value, to within rounding, or is numerically dead
    levels: Levels | None  # left uncounted where the sample is all the rows
    wide: bool  # whether the source's dtype holds more than float32 does
    epsilon: float  # the relative rounding of the source's dtype

    @property
    def rows(self) -> float:
        """Weights above 1 are repeats. Smaller ones do not make the rows fewer."""
        return max(self.weight, self.counted)

    @property
    def length(self) -> int:
        return sum(self.rows_by_process)

    @property
    def varying(self) -> int:
        """How many columns are not constant."""
        return int(np.count_nonzero(~self.constant))

    def of_columns(self, kept: np.ndarray) -> "Summary":
        names = "means", "variances", "observed", "constant"
        levels = self.levels and self.levels.of_columns(kept)
        return replace(self, levels=levels, **{name: getattr(self, name)[kept] for name in names})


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
    """Two results of ``_moments`` as one, by the pairwise update of Chan, Golub and LeVeque."""
    weights_a, means_a, variances_a = a[3:].reshape(3, -1)
    weights_b, means_b, variances_b = b[3:].reshape(3, -1)
    weights = weights_a + weights_b
    fraction = weights_b / np.where(weights > 0, weights, 1)
    difference = means_b - means_a
    within = (1 - fraction) * variances_a + fraction * variances_b
    between = fraction * (1 - fraction) * difference * difference
    return np.concatenate([a[:3] + b[:3], weights, means_a + fraction * difference, within + between])


def _read(
    source: Source, sampler: Sampler | None, missing: bool
) -> tuple[np.ndarray, LevelCounter | None, set[np.dtype]]:
    """This process's ``_moments``, the counter of its levels, and the dtypes that its rows came in."""
    dtypes: set[np.dtype] = set()
    own, counter = np.zeros(3), None

    def parts() -> Iterator[Part]:
        for part in source.parts():
            dtypes.add(part[0].dtype)
            yield part

    for x, weights in pieces(parts()):
        if sampler is not None:
            sampler.add(x, weights)
        counter = counter or LevelCounter(x.shape[1])
        counter.add(x if weights.all() else x[weights > 0], np.result_type(np.float32, *dtypes))
        moments = _moments(x, weights, missing)
        own = _merge(own, moments) if len(own) > 3 else moments
    return own, counter, dtypes


def summarise(source: Source, devices: Devices, sampler: Sampler | None, missing: bool) -> Summary:
    with devices.failing_together(), np.errstate(over="ignore", invalid="ignore"):
        own, counter, dtypes = source.summarised() or _read(source, sampler, missing)
    lengths = devices.gather(np.array([len(own)]))[:, 0]
    if len(set(lengths) - {3}) > 1:
        raise ValueError(f"the processes' rows have different numbers of columns: {(lengths - 3) // 3}")
    if len(set(devices.gather(np.array([zlib.crc32(repr(source.columns).encode())]))[lengths > 3, 0])) > 1:
        raise ValueError("the processes' tables have other columns, or have them in other orders")
    wide = any(not np.can_cast(dtype, np.float32) for dtype in dtypes)
    epsilon = max((np.finfo(dtype).eps for dtype in dtypes if dtype.kind == "f"), default=0)
    everyone = devices.gather(np.concatenate([[wide, epsilon], own, np.zeros(lengths.max() - len(own))]))
    total = reduce(_merge, everyone[:, 2:])
    if not np.isfinite(total).all():
        raise ValueError(
            f"{source.name} holds values or weights too large to square even in float64; rescale them"
        )
    rows = tuple(int(count) for count in everyone[:, 2])
    held, means, variances = total[3:].reshape(3, -1)
    if total[1] and not held.all():
        column = _column_name(source, held.argmin())
        raise ValueError(f"{source.name} has no observed value in column {column}; drop that column")
    # Half precision is too coarse to excuse a difference as rounding.
    epsilon = float(np.clip(everyone[:, 1].max(), np.finfo(np.float64).eps, np.finfo(np.float32).eps))
    constant = variances <= np.maximum(LEAST_VARIANCE, (CONSTANT_ULPS * epsilon * means) ** 2)
    levels = None
    if total[1] > fewest_sample_rows(len(means)) or constant.any():
        levels = (counter or LevelCounter(len(means))).levels(devices)
        constant = _has_one_value(levels, epsilon)
    constant |= dead_columns(means, np.where(constant, 0, variances))
    if (underflows := ~constant & (variances <= LEAST_VARIANCE)).any():
        column = _column_name(source, underflows.argmax())
        raise ValueError(
            f"column {column} of {source.name} is too small to square even in float64; rescale it"
        )
    observed, wide = held / (total[2] or 1), bool(everyone[:, 0].any())
    return Summary(rows, int(total[1]), total[2], means, variances, observed, constant, levels, wide, epsilon)


def _has_one_value(levels: Levels, epsilon: float) -> np.ndarray:
    """(D,) exactly; or, if another column varies more, to within rounding, as a total of shares has."""
    lowest = np.where(levels.discrete, levels.values[:, 0], 0)
    highest = np.where(levels.counts > 0, levels.values, lowest[:, None]).max(1)
    nearly = levels.discrete & (highest - lowest <= CONSTANT_ULPS * epsilon * np.abs(highest))
    return highest == lowest if nearly.all() else nearly


def _column_name(source: Source, column: Any) -> str:
    return repr(source.columns[column]) if source.columns else str(column)
