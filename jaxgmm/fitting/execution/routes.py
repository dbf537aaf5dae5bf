"""Whether work is compiled, or runs eagerly on NumPy arrays. Its size decides, never the state of a cache."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from jaxgmm.core import compilation, kernel
from jaxgmm.core.compilation import is_forked, on_cpu
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.model import GMM
from jaxgmm.protocols import name_of, runs_eagerly

if TYPE_CHECKING:
    from jaxgmm.fitting.execution.devices import Devices
    from jaxgmm.fitting.problem import Problem

# Rough seconds on two cores. Only their ratios matter.
COMPILING_A_FIT, COMPILING_A_PASS = 2.5, 1.0
PYTHON_A_START, PYTHON_A_STEP, PYTHON_A_SCORE = 8e-3, 4e-4, 3e-5
KERNEL_A_NUMBER, NUMPY_A_NUMBER = 5e-11, 5e-10
# Compiling makes a pass little faster, so passes must last some times as long before it goes unnoticed.
PASS_SHARE = 0.25
LARGE_PASS = 2.5e-3  # in NumPy: from here on, the kernel would make a fit several times as fast

_slow_fits = count()


def pass_seconds(rows: int, k: int, dims: int, products: bool, fused: bool = True) -> float:
    """Eagerly. ``products`` is whether each component has a matrix."""
    each = KERNEL_A_NUMBER if fused and kernel.is_built() else NUMPY_A_NUMBER
    return rows * k * (dims + 8) * (dims / 4 + 1 if products else 1) * each


def fit_pass_seconds(problem: "Problem", fused: bool = True) -> float:
    options = problem.options
    products = "full" in (FAMILIES[options.covariance].moments, options.trainer.moments)
    return pass_seconds(problem.summary.length, options.num_starts * options.k, problem.dims, products, fused)


def compiles_scoring(
    models: GMM, rows: int, calls: int = 1, fused: bool = True, missing: bool = False
) -> bool:
    """For ``calls`` calls with so many rows in all."""
    if models.dtype == np.float64 and not is_forked() and compilation.platform() == "tpu":  # which has none
        return False
    seconds = pass_seconds(rows, models.weights.size, models.num_dimensions, models.family.own_axes, fused)
    python = PYTHON_A_SCORE * calls * (models.weights.size // models.num_components)
    if missing and models.axes is not None:  # NumPy can size each matrix by its row's gaps
        return _compiles(False)
    return _compiles(python + PASS_SHARE * seconds > COMPILING_A_PASS)


def routed(problems: Sequence["Problem"], needs_devices: bool = False) -> list["Problem"]:
    """Problems that would share their programs, each with the route that suits them all."""
    options = problems[0].options
    trainer, fits = options.trainer, len(problems) * options.restarts
    steps = options.max_steps if options.tolerance == 0 else min(options.max_steps, 3 * trainer.patience)
    batches = -(-problems[0].summary.length // trainer.batch_rows) if trainer.batch_rows else 1
    starting = PYTHON_A_START * len(problems) * (options.num_starts - len(options.given))
    looping = steps * (PYTHON_A_STEP * fits * batches + PASS_SHARE * sum(map(fit_pass_seconds, problems)))
    # With missing cells, NumPy can size each matrix by its row's gaps, which compiled code cannot.
    large = starting + looping > COMPILING_A_FIT and not options.missing
    # Each of `select`'s candidates needs programs of its own, so small ones stay off an accelerator too.
    worth_compiling = _compiles(large) and (large or not options.compared)
    loop = needs_devices or not runs_eagerly(trainer) or worth_compiling
    start = loop and _compiles(len(problems) > 1 and large)
    if options.compiled is not None:
        if loop and not options.compiled and (needs_devices or not runs_eagerly(trainer)):
            cause = "a mesh is given" if needs_devices else f"{name_of(trainer)} does not set eager = True"
            raise ValueError(f"compiled=False is not possible here: {cause}")
        loop = start = options.compiled
    return [replace(problem, compiled_loop=loop, compiled_start=start) for problem in problems]


def warn_once_if_slow(problems: Sequence["Problem"], devices: "Devices") -> None:
    """At the first large fit on a CPU without the kernel: an installer does not say that it left it out."""
    if sum(fit_pass_seconds(problem, fused=False) for problem in problems) < LARGE_PASS:
        return
    if not is_forked() and devices.platform != "cpu":
        return
    reason = kernel.why_missing(compiled=any(problem.compiled_loop for problem in problems))
    if reason and not next(_slow_fits):
        message = f"jaxgmm is fitting without its CPU kernel, several times more slowly: {reason}"
        warnings.warn(
            f"{message}. JAXGMM_PORTABLE=1 accepts that, without this warning.", RuntimeWarning, stacklevel=4
        )


def _compiles(large: bool) -> bool:
    return not is_forked() and (large or not on_cpu())
