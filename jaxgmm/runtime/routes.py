"""Whether work is compiled, or runs eagerly on NumPy arrays. Its size decides, never the state of a cache."""

from typing import Any

import numpy as np

from jaxgmm.runtime import native, platforms
from jaxgmm.runtime.platforms import is_forked, on_cpu

# Rough seconds on two cores. Only their ratios matter.
COMPILING_A_PASS, PYTHON_A_SCORE = 1.0, 3e-5
KERNEL_A_NUMBER, NUMPY_A_NUMBER = 5e-11, 5e-10
# Compiling makes a pass little faster, so passes must last some times as long before it goes unnoticed.
PASS_SHARE = 0.25


def pass_seconds(rows: int, k: int, dims: int, products: bool, fused: bool = True) -> float:
    """Eagerly. ``products`` is whether each component has a matrix."""
    each = KERNEL_A_NUMBER if fused and native.is_built() else NUMPY_A_NUMBER
    return rows * k * (dims + 8) * (dims / 4 + 1 if products else 1) * each


def outlasts_compiling(rows: int, k: int, dims: int) -> bool:
    """Whether one diagonal pass on the host would take longer than compiling it."""
    return pass_seconds(rows, k, dims, products=False) > COMPILING_A_PASS


def compiles_scoring(
    models: Any, rows: int, calls: int = 1, fused: bool = True, missing: bool = False
) -> bool:
    """For ``calls`` calls with so many rows in all."""
    if models.dtype == np.float64 and not is_forked() and platforms.platform() == "tpu":  # which has none
        return False
    seconds = pass_seconds(rows, models.weights.size, models.num_dimensions, models.family.own_axes, fused)
    python = PYTHON_A_SCORE * calls * (models.weights.size // models.num_components)
    if missing and models.axes is not None and prefers_numpy_for_missing():
        return False
    return compiles(python + PASS_SHARE * seconds > COMPILING_A_PASS)


def prefers_numpy_for_missing() -> bool:
    """NumPy can size each matrix by its row's missing values. Only an accelerator makes up for that."""
    return is_forked() or on_cpu()


def compiles(large: bool) -> bool:
    return large and not is_forked()
