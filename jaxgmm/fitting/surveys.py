"""What a fit needs to know of all the rows before it begins, and a sample of them to start from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain

import numpy as np

from jaxgmm.fitting.hosts import Cluster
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
    def weight_unit(self) -> float:
        """Weights are divided by their mean, so that their size cannot overflow a sum."""
        return self.weight / self.counted


def _pieces(parts: Iterator[Part]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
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


def survey(source: Source, cluster: Cluster) -> Survey:
    dtypes: set[np.dtype] = set()
    own = np.zeros(3)

    def parts() -> Iterator[Part]:
        for part in source.parts():
            dtypes.add(part[0].dtype)
            yield part

    with cluster.failing_together(), np.errstate(over="ignore", invalid="ignore"):
        for piece in _pieces(parts()):
            own = _merge(own, _moments(*piece)) if len(own) > 3 else _moments(*piece)
    lengths = cluster.gather(np.array([len(own)]))[:, 0]
    if len(set(lengths) - {3}) > 1:
        raise ValueError(f"the processes' rows have different numbers of columns: {(lengths - 3) // 2}")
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
    for x, weights in _pieces(source.parts()):
        rounded |= (x.astype(np.float32) != x)[weights > 0].any(0)
    return cluster.gather(rounded).max(0)


def draw_sample(
    source: Source, overview: Survey, size: int, key: np.ndarray, cluster: Cluster
) -> tuple[np.ndarray, np.ndarray]:
    """At most ``size`` rows, with weights that make them stand for all (priority sampling).

    Half of the chance goes by weight, and half by squared distance from the mean, so that a small, remote
    cluster is seen. A row's luck depends only on its position, not on chunks or on which process holds it.
    """
    if overview.counted <= size and not cluster.is_shared:
        kept = [(x[weights > 0], weights[weights > 0]) for x, weights in _pieces(source.parts())]
        return np.concatenate([x for x, _ in kept]), np.concatenate([weights for _, weights in kept])
    first_row, columns = sum(overview.rows_by_process[: cluster.rank]), len(overview.means)
    random = np.random.Generator(np.random.PCG64(key.tolist()).advance(first_row))
    scales = np.divide(1 / columns, overview.variances, np.zeros(columns), where=overview.variances > 1e-300)
    # A row of the table: priority, position, weight, importance, and then the data.
    tables, held, threshold = [np.zeros((size + 1, 4 + columns))], 0, 0.0
    for x, weights in _pieces(source.parts()):
        importance = weights * (1 + np.square(x - overview.means) @ scales)
        priority = importance / (1 - random.random(len(x)))
        (high,) = np.nonzero(priority > threshold)
        tables.append(
            np.column_stack([priority[high], first_row + high, weights[high], importance[high], x[high]])
        )
        first_row, held = first_row + len(x), held + len(high)
        if held > size:
            tables, held = [_highest(np.concatenate(tables), size + 1)], 0
            threshold = tables[0][0, 0]
    table = _highest(np.concatenate(tables), size + 1)
    if cluster.is_shared:
        table = _highest(np.concatenate(cluster.gather(table)), size + 1)
    threshold, order = table[0, 0], np.argsort(table[:, 1])
    table = table[order[table[order, 0] > threshold]]
    return table[:, 4:], table[:, 2] * np.maximum(1, threshold / table[:, 3])


def _highest(table: np.ndarray, count: int) -> np.ndarray:
    """The rows of highest priority, with the lowest of them first."""
    return table[np.argpartition(table[:, 0], len(table) - count)[-count:]]
