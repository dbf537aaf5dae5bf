"""The gamma function's logarithm and its slope, for positive NumPy and JAX arrays alike, without SciPy."""

import math
from typing import Any

import numpy as np

from jaxgmm import backend

SHIFT = 10  # from here on, the asymptotic series below are exact to about 1e-13


def _shifted(x: Any) -> tuple[Any, Any]:
    """``x + SHIFT``, and the numbers x, x + 1, ... on the way."""
    return x + SHIFT, x[..., None] + np.arange(SHIFT, dtype=x.dtype).reshape(*[1] * x.ndim, -1)


def digamma(x: Any) -> Any:
    far, passed = _shifted(x)
    s = (1 / far) ** 2
    series = s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s / 132))))
    return backend.namespace(x).log(far) - 0.5 / far - series - (1 / passed).sum(-1)


def log_gamma(x: Any) -> Any:
    xp, (far, passed) = backend.namespace(x), _shifted(x)
    s = (1 / far) ** 2
    series = (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s / 1188)))) / far
    return (far - 0.5) * xp.log(far) - far + math.log(2 * math.pi) / 2 + series - xp.log(passed).sum(-1)
