"""The log-gamma and digamma functions of positive NumPy or JAX arrays, without SciPy.

Each evaluates an asymptotic series at ``x + SHIFT``, and returns to x by the recurrence
``gamma(x + 1) = x * gamma(x)``.
"""

import math
from typing import Any

import numpy as np

from jaxgmm import backend

SHIFT = 10  # from here on, the asymptotic series below are exact to about 1e-13


def _recurrence_terms(x: Any) -> Any:
    """x, x + 1, ..., x + SHIFT - 1, along a new last axis."""
    increments = np.arange(SHIFT, dtype=x.dtype).reshape(*[1] * x.ndim, -1)
    return x[..., None] + increments


def digamma(x: Any) -> Any:
    xp = backend.namespace(x)
    shifted = x + SHIFT
    s = (1 / shifted) ** 2
    series = s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s / 132))))
    at_shifted = xp.log(shifted) - 0.5 / shifted - series
    return at_shifted - (1 / _recurrence_terms(x)).sum(-1)


def log_gamma(x: Any) -> Any:
    xp = backend.namespace(x)
    shifted = x + SHIFT
    stirling = (shifted - 0.5) * xp.log(shifted) - shifted + math.log(2 * math.pi) / 2
    s = (1 / shifted) ** 2
    series = (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s / 1188)))) / shifted
    return stirling + series - xp.log(_recurrence_terms(x)).sum(-1)
