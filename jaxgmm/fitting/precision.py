"""The one place that decides a fit's dtype: from the data, from the start, and at last from the result."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxgmm.core.floors import Floors
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import GMM, float32_resolves
from jaxgmm.data.sources import pieces

if TYPE_CHECKING:
    from jaxgmm.data.summary import Summary
    from jaxgmm.fitting.options import Options
    from jaxgmm.fitting.problem import Problem
    from jaxgmm.runtime.devices import Devices

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
REMEDY = "a mesh of TPUs has no float64; centre and scale the columns, and bring the weights near 1"


def dtype_for(summary: Summary, options: Options, devices: Devices) -> np.dtype:
    """float64 if it is asked for, or if squares, their weighted sums or floors would not fit float32."""
    asked = (summary.wide and jax.enable_x64.value) or any(model.dtype == FLOAT64 for model in options.given)
    variances, each = summary.variances[~summary.constant], summary.weight / summary.counted
    needed = not 1e-8 < each < 1e8 or np.abs(summary.means).max() > 1e14
    needed = needed or np.any((variances < 1e-20) | (variances > 1e24 / max(each, 1)))
    if needed and not devices.can_use_float64:
        raise ValueError(f"the rows or their weights are beyond float32's range, and {REMEDY}")
    return FLOAT64 if (asked or needed) and devices.can_use_float64 else FLOAT32


def needs_float64(problem: Problem, model: GMM, floors: Floors) -> bool:
    """Whether float32 has blurred this model of the problem. If nothing can be done, it warns instead."""
    if problem.dtype == FLOAT64 or not _float32_shows(problem, model, floors.least_variances):
        return False
    if not problem.data.devices.can_use_float64:
        message = f"float32 blurs the model of {problem.data.source.name}, and {REMEDY}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return problem.data.devices.can_use_float64


def _float32_shows(problem: Problem, model: GMM, floor: np.ndarray) -> bool:
    model, varies = model.astype(FLOAT64), ~problem.data.summary.constant
    variances, shared_over = column_variances(model), model.family.equal_axis
    magnitudes = np.abs(model.means) * (varies | (model.family.equal_over == "column"))
    # Components that share a variance share the coarsest resolution among them.
    resolution = (np.finfo(np.float32).eps * magnitudes.max(shared_over or (), keepdims=True)) ** 2
    at_resolution = (variances <= 4 * resolution) & (resolution > floor)
    if not problem.data.summary.wide:  # float32 rows get float64 only if most of the model is lost without it
        return bool((model.weights @ at_resolution >= 0.49).any())
    floored = variances <= 1.01 * floor
    blurred = ~floored & ~float32_resolves(magnitudes, variances)
    if (at_resolution | blurred)[model.weights > 0].any():
        return True
    # Rounding may be what made every component a point.
    points = floored.all(0) & varies
    return bool(points.any() and (points & _rounded_columns(problem)).any())


def _rounded_columns(problem: Problem) -> np.ndarray:
    """(D,) whether float32 changes any value in each column."""
    rounded = np.zeros(problem.data.dims, bool)
    for x, weights in pieces(problem.data.source.parts()):
        rounded |= (np.abs(x.astype(np.float32) - x) > 0)[weights > 0].any(0)
    return problem.data.devices.gather(rounded).max(0)
