"""One run of the benchmark: each case, at each shape, on each kind of device."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jax

import jaxgmm
from jaxgmm import Trainer
from jaxgmm.bench import machine
from jaxgmm.bench.cases import Workload
from jaxgmm.bench.reports import Device, Report, Result
from jaxgmm.bench.shapes import FULL, LARGE, LARGE_FULL, MEDIUM, SMALL, Shape
from jaxgmm.bench.timing import without_persistent_cache
from jaxgmm.display import Progress, quiet

PAPERS_TRAINERS = ("common-axes", "genetic")
# Each shape, with the cases to time there; None is all of them.
Plan = Mapping[Shape, tuple[str, ...] | None]
CPU_PLAN: Plan = {SMALL: None, MEDIUM: None, FULL: None}
# An accelerator takes seconds to compile each program, so only two shapes have every case.
ACCELERATOR_PLAN: Plan = {
    SMALL: ("e_step",),
    MEDIUM: None,
    FULL: ("e_step",),
    LARGE_FULL: ("e_step",),
    LARGE: None,
}


def run(
    *,
    platform: str | None = None,
    trainers: Sequence[str] | Mapping[str, Trainer] = PAPERS_TRAINERS,
    shapes: Sequence[Shape] | None = None,
    progress: Progress = quiet,
) -> Report:
    """Time jaxgmm on one device of each kind that this machine has.

    The cases are ``jax.jit`` of ``e_step``, ``m_step``, ``principal_axes`` and ``evaluate_population`` (of 8
    models), a compiled step of each trainer, and a whole default ``fit``. The rows are synthetic, in float32.
    They are already on the device, except for the fit, which takes a NumPy array and picks its own route.

    JAX's persistent compilation cache is off meanwhile. A fit's compile time leaves out any program that this
    process has already compiled. A shape that exhausts a device's memory is skipped, with a warning.

    Args:
        platform: "cpu", "gpu" or "tpu", to time only that one.
        trainers: the trainers whose step to time: their names, or instances by the names to report.
        shapes: the sizes at which to time every case. By default three, and two larger on an accelerator.
        progress: called with what is being timed, how many shapes are finished, and how many there are.

    Returns:
        The report.

    Raises:
        ValueError: for an unknown trainer, an impossible shape or an absent platform, before any timing.

    Example:
        >>> from jaxgmm import bench
        >>> report = bench.run(platform="cpu", trainers=[], shapes=[bench.Shape(200, 2, 2)])
        >>> [result.case for result in report.devices[0].results]
        ['e_step', 'm_step', 'principal_axes', 'evaluate_population', 'fit']
    """
    named = _named(trainers)
    given = None if shapes is None else dict.fromkeys(_checked(shapes))
    devices = []
    with without_persistent_cache():
        for device in machine.devices(platform):
            plan = given or (CPU_PLAN if device.platform == "cpu" else ACCELERATOR_PLAN)
            with jax.default_device(device):
                speed = machine.product_speed(device)
                results = tuple(_results(device, plan, named, progress))
            devices.append(Device(machine.device_name(device), device.platform, speed, results))
    return Report(version("jaxgmm"), jax.__version__, jaxgmm.has_cpu_kernel(), tuple(devices))


def _named(trainers: Sequence[str] | Mapping[str, Trainer]) -> dict[str, Trainer]:
    if isinstance(trainers, Mapping):
        return {name: jaxgmm.trainer(trainer) for name, trainer in trainers.items()}
    if isinstance(trainers, str) or not all(isinstance(name, str) for name in trainers):
        raise ValueError(f"trainers must be a list of names, or a dict of trainers by name; got {trainers!r}")
    return {name: jaxgmm.trainer(name) for name in trainers}


def _checked(shapes: Sequence[Shape]) -> list[Shape]:
    if not all(
        isinstance(shape, tuple) and all(isinstance(size, int) for size in shape[:3]) for shape in shapes
    ):
        raise ValueError(f"shapes must be a list of Shape, with whole numbers for sizes; got {shapes!r}")
    checked = [Shape(*shape) for shape in shapes]
    if not checked:
        raise ValueError("shapes must hold at least one shape, or be None")
    for shape in checked:
        if not (shape.rows >= shape.components >= 1 and shape.columns >= 1):
            raise ValueError(f"shapes need a column, a component, and a row for each component; got {shape}")
        if shape.covariance not in ("diag", "full"):
            raise ValueError(f"shapes must have 'diag' or 'full' covariances; got {shape}")
    return checked


def _results(
    device: Any, plan: Plan, trainers: Mapping[str, Trainer], progress: Progress
) -> Iterator[Result]:
    for done, (shape, wanted) in enumerate(plan.items()):
        try:
            for case, timed in Workload(shape, device).cases(trainers).items():
                if wanted is None or case in wanted:
                    progress(f"{device.platform}, {shape}: {case}", done, len(plan))
                    yield timed(case)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            message = f"{device.device_kind} has too little memory for {shape}; its other cases are skipped"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
