"""Filling gaps from similar rows, only to make a start. A mean would make a cluster where there is none."""

import numpy as np

MOST_DONORS = 256
ROWS_AT_ONCE = 4096
JITTER = 0.05  # in squared deviations, so that rows that say little do not all take one donor's value


def filled(x: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Each NaN takes the value of the nearest of some rows that have one, by the columns that it has."""
    gaps = np.isnan(x)
    z = np.where(gaps, 0, (x - means) / np.sqrt(np.where(variances > 0, variances, np.inf)))
    result = np.where(gaps, means, x)
    for column in np.flatnonzero(gaps.any(0) & ~gaps.all(0)):
        donors, takers = np.flatnonzero(~gaps[:, column]), np.flatnonzero(gaps[:, column])
        donors = donors[:: -(-len(donors) // MOST_DONORS)]
        squares = z[donors] ** 2 + gaps[donors]  # a donor's own gap is expected to be one deviation off
        random = np.random.default_rng(0)
        for rows in np.split(takers, range(ROWS_AT_ONCE, len(takers), ROWS_AT_ONCE)):
            distances = ~gaps[rows] @ squares.T - 2 * z[rows] @ z[donors].T
            distances += JITTER * random.random(distances.shape)
            result[rows, column] = x[donors[distances.argmin(1)], column]
    return result
