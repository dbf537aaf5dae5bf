"""Imputing missing cells, only to make a start. A mean would make a cluster where there is none."""

from typing import Any

import numpy as np

from jaxgmm.core import densities
from jaxgmm.core.e_step import e_step
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM
from jaxgmm.runtime import random

MOST_DONORS = 256
ROWS_AT_ONCE = 4096


def hot_deck(x: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Each NaN takes the value of the nearest of some rows that have one, by the columns that it has."""
    missing = np.isnan(x)
    z = np.where(missing, 0, (x - means) / np.sqrt(np.where(variances > 0, variances, np.inf)))
    result = np.where(missing, means, x)
    for column in np.flatnonzero(missing.any(0) & ~missing.all(0)):
        donors, recipients = np.flatnonzero(~missing[:, column]), np.flatnonzero(missing[:, column])
        donors = donors[:: -(-len(donors) // MOST_DONORS)]
        squares = z[donors] ** 2 + missing[donors]  # a donor's missing value is expected to be 1 away
        for rows in np.split(recipients, range(ROWS_AT_ONCE, len(recipients), ROWS_AT_ONCE)):
            distances = ~missing[rows] @ squares.T - 2 * z[rows] @ z[donors].T
            result[rows, column] = x[donors[distances.argmin(1)], column]
    return result


def after_steps(model: GMM, x: Any, weights: Any, floor: Any, steps: int) -> GMM:
    """The model after so many steps of EM on the observed cells."""
    for _ in range(steps):
        model = m_step(e_step(model, x, weights, missing=True), floor)
    return model


def drawn_from(key: np.ndarray, model: GMM, x: Any) -> np.ndarray:
    """Each NaN takes a draw from its row's likeliest component, of a diagonal model."""
    labels = densities.predict(model, x, missing=True)
    noise = random.normal(key, x.shape, x.dtype)
    return np.where(np.isnan(x), model.means[labels] + np.sqrt(model.variances)[labels] * noise, x)
