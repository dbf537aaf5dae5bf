"""The sizes that are timed, and synthetic rows of any size."""

from typing import NamedTuple

import numpy as np

CLUSTERS = 1024
CENTRE_RANK = 8  # centres that span few directions overlap, however many columns there are


class Shape(NamedTuple):
    """The size of one problem.

    Attributes:
        rows: N, the number of rows.
        columns: D, the number of columns.
        components: K, the number of components.
        covariance: the model's family.

    Example:
        >>> from jaxgmm import bench
        >>> print(bench.Shape(8192, 12, 32))
        8,192 x 12, 32 diag
    """

    rows: int
    columns: int
    components: int
    covariance: str = "diag"

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.columns}, {self.components:,} {self.covariance}"


SMALL = Shape(8192, 12, 32)
MEDIUM = Shape(131_072, 39, 64)
FULL = Shape(50_000, 39, 32, "full")
LARGE = Shape(1_000_000, 128, 1024)
LARGE_FULL = Shape(1_000_000, 32, 64, "full")


def operations(shape: Shape) -> int:
    """The floating-point operations of a diagonal or full E-step that leaves nothing out.

    It is two products with each row's features: one for the log-densities, and one for the statistics.
    """
    squares = shape.columns * (shape.columns + 1) // 2 if shape.covariance == "full" else shape.columns
    features = 1 + shape.columns + squares
    return 4 * shape.rows * shape.components * features


def synthetic_rows(rows: int, columns: int, seed: int = 0) -> np.ndarray:
    """Float32 rows from overlapping clusters with correlated columns."""
    random = np.random.default_rng(seed)
    mixing = np.eye(columns) + random.normal(size=(columns, columns)) / columns**0.5 / 2
    centres = random.normal(size=(CLUSTERS, CENTRE_RANK)) @ random.normal(size=(CENTRE_RANK, columns)) / 2
    noise = random.standard_normal((rows, columns), np.float32) @ mixing.astype(np.float32)
    return noise + centres.astype(np.float32)[random.integers(CLUSTERS, size=rows)]
