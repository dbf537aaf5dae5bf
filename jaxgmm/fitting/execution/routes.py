"""Whether a fit is compiled, or runs eagerly on NumPy arrays."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from jaxgmm.core.families import FAMILIES
from jaxgmm.data.device import DeviceSource
from jaxgmm.protocols import name_of, runs_eagerly
from jaxgmm.runtime import native
from jaxgmm.runtime.platforms import is_forked
from jaxgmm.runtime.routes import PASS_SHARE, compiles, pass_seconds, prefers_numpy_for_missing

if TYPE_CHECKING:
    from jaxgmm.fitting.problem import Problem
    from jaxgmm.runtime.devices import Devices

# Rough seconds on two cores, on the scale of `runtime/routes.py`.
COMPILING_A_FIT, PYTHON_A_START, PYTHON_A_STEP = 2.5, 8e-3, 4e-4
LARGE_PASS = 2.5e-3  # in NumPy: from here on, the kernel would make a fit several times as fast

_slow_fits = count()


def fit_pass_seconds(problem: "Problem", fused: bool = True) -> float:
    options = problem.options
    products = "full" in (FAMILIES[options.covariance].moments, options.trainer.moments)
    return pass_seconds(
        problem.data.summary.length, options.num_starts * options.k, problem.data.dims, products, fused
    )


def routed(problems: Sequence["Problem"], needs_devices: bool = False) -> list["Problem"]:
    """Problems that would share their programs, each with the route that suits them all."""
    options = problems[0].options
    needs_devices |= isinstance(problems[0].data.source, DeviceSource)
    must_compile = needs_devices or not runs_eagerly(options.trainer)
    if options.compiled is None:
        is_large = _eager_overhead(problems) > COMPILING_A_FIT
        pays = compiles(is_large) and not (options.missing and prefers_numpy_for_missing())
        compile_loop, compile_start = must_compile or pays, pays and len(problems) > 1
    elif must_compile and not options.compiled:
        cause = (
            "a mesh is given" if needs_devices else f"{name_of(options.trainer)} does not set eager = True"
        )
        raise ValueError(f"compiled=False is not possible here: {cause}")
    else:
        compile_loop = compile_start = options.compiled
    return [
        replace(problem, compiled_loop=compile_loop, compiled_start=compile_start) for problem in problems
    ]


def _eager_overhead(problems: Sequence["Problem"]) -> float:
    """Roughly the seconds that compiled code would save."""
    options, trainer = problems[0].options, problems[0].options.trainer
    steps = options.max_steps if options.tolerance == 0 else min(options.max_steps, 3 * trainer.patience)
    batches = -(-problems[0].data.summary.length // trainer.batch_rows) if trainer.batch_rows else 1
    initialising = PYTHON_A_START * len(problems) * (options.num_starts - len(options.given))
    python_a_step = PYTHON_A_STEP * len(problems) * options.restarts * batches
    return initialising + steps * (python_a_step + PASS_SHARE * sum(map(fit_pass_seconds, problems)))


def warn_once_if_slow(problems: Sequence["Problem"], devices: "Devices") -> None:
    """At the first large fit on a CPU without the kernel: an installer does not say that it left it out."""
    if sum(fit_pass_seconds(problem, fused=False) for problem in problems) < LARGE_PASS:
        return
    is_compiled = any(problem.compiled_loop for problem in problems)
    if is_compiled and not is_forked() and devices.platform != "cpu":
        return
    reason = native.why_missing(is_compiled)
    if reason and not next(_slow_fits):
        message = f"jaxgmm is fitting without its CPU kernel, several times more slowly: {reason}"
        warnings.warn(
            f"{message}. JAXGMM_PORTABLE=1 accepts that, without this warning.", RuntimeWarning, stacklevel=4
        )
