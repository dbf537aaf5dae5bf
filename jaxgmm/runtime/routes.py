"""Every choice between compiled code on a device and the same source on NumPy arrays.

A job's size and where its arrays lie decide, never the state of a cache. A forked process cannot use JAX, so
it always gets NumPy.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxgmm.runtime import native, platforms
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.platforms import is_forked, is_on_accelerator, on_cpu

# Rough seconds on two cores. Only their ratios matter.
COMPILING_A_PASS, COMPILING_A_FIT = 1.0, 2.5
PYTHON_PER_START, PYTHON_PER_STEP, PYTHON_PER_SCORE = 8e-3, 4e-4, 3e-5
KERNEL_PER_NUMBER, NUMPY_PER_NUMBER, NORMAL_TAIL = 5e-11, 5e-10, 1e-7
# Compiling makes a pass little faster, so passes must last some times as long before it goes unnoticed.
PASS_SHARE = 0.25
MOST_EAGER_NUMBERS, MOST_EAGER_ROWS = 2**22, 2**16  # in JAX arrays that are copied to the host

_slow_fits = itertools.count()


def pass_seconds(rows: int, k: int, dims: int, products: int = 0, fused: bool = True) -> float:
    """Of an eager E-step. ``products`` is the width of any matrix that each component has."""
    each = KERNEL_PER_NUMBER if fused and native.is_built() else NUMPY_PER_NUMBER
    return rows * k * (dims + 8) * (products / 4 + 1) * each


def _is_worth_compiling(seconds: float) -> bool:
    return seconds > COMPILING_A_PASS and not is_forked()


def _prefers_numpy_for_missing() -> bool:
    """NumPy can size each matrix by its row's missing values. Only an accelerator makes up for that."""
    return is_forked() or on_cpu()


# Fits


class Workload(NamedTuple):
    """What decides the route of one fit.

    Attributes:
        products: the width of any matrix that each component has.
        models: how many each pass evaluates.
        new_starts: how many initial models must be made.
        steps: about how many passes there will be.
        updates: how many updates each pass makes, over all restarts and minibatches.
        seeding_rows: the distances from each seed that k-means++ computes.
        may_move: whether the rows are in this process's memory, to be put on a device whole.
        on_device: whether they lie there already.
    """

    rows: int
    k: int
    dims: int
    products: int
    missing: bool
    models: int
    new_starts: int
    steps: int
    updates: int
    seeding_rows: int
    may_move: bool
    on_device: bool

    def pass_seconds(self, fused: bool = True) -> float:
        return pass_seconds(self.rows, self.models * self.k, self.dims, self.products, fused)

    @property
    def is_mostly_python(self) -> bool:
        """Whether a pass takes less time than the Python around it."""
        return self.pass_seconds() < PYTHON_PER_STEP / 4

    @property
    def eager_overhead(self) -> float:
        """Roughly the seconds that compiled code would save."""
        each_step = PYTHON_PER_STEP * self.updates + PASS_SHARE * self.pass_seconds()
        return PYTHON_PER_START * self.new_starts + self.steps * each_step


class Route(NamedTuple):
    """Which stages of a fit are compiled.

    Attributes:
        loop: the E- and M-steps.
        start: the whole initialisation.
        sampling: the pass that draws the initialisation's sample.
        seeding: k-means++ alone. With many components it is most of the host's work, and quick to compile.
    """

    loop: bool = False
    start: bool = False
    sampling: bool = False
    seeding: bool = False


def routes_of_fits(
    fits: Sequence[Workload], devices: Devices, asked: bool | None, must_compile: bool
) -> list[Route]:
    """For fits that would share their programs. ``asked`` is the caller's ``compiled``."""
    if asked is None:
        is_large = sum(fit.eager_overhead for fit in fits) > COMPILING_A_FIT
        pays = is_large and not is_forked() and not (fits[0].missing and _prefers_numpy_for_missing())
        loop, start = must_compile or pays, pays and len(fits) > 1
    else:
        loop = start = asked

    def suits_accelerator(rows: int, fit: Workload) -> bool:
        return _is_worth_compiling(pass_seconds(rows, fit.k, fit.dims)) and devices.platform != "cpu"

    def route(fit: Workload) -> Route:
        sampling = fit.on_device or (loop and fit.may_move and suits_accelerator(fit.rows, fit))
        return Route(loop, start, sampling, seeding=sampling and suits_accelerator(fit.seeding_rows, fit))

    return list(map(route, fits))


def devices_holding(x: Any, devices: Devices, k: int) -> Devices | None:
    """Those on which a large array is to be checked and fitted whole; None if the host should read it.

    That is a JAX array on an accelerator or a mesh. A float32 NumPy array goes there too if one pass on the
    host would take longer than compiling.
    """
    if not (type(x) is np.ndarray or isinstance(x, Array)) or is_forked() or devices.is_shared:
        return None
    dtypes = (np.float32, np.float64) if isinstance(x, Array) and jax.enable_x64.value else (np.float32,)
    if x.ndim != 2 or x.size <= MOST_EAGER_NUMBERS or x.dtype not in dtypes:
        return None
    if isinstance(x, np.ndarray):
        belongs_there = _is_worth_compiling(pass_seconds(len(x), k, x.shape[1])) and devices.platform != "cpu"
    else:
        belongs_there = x.is_fully_addressable and (devices.mesh is not None or _is_off_the_host(x))
        devices = Devices.of(devices.mesh or getattr(x.sharding, "mesh", None))
    divides_evenly = devices.mesh is None or len(x) % devices.mesh.size == 0
    return devices if belongs_there and divides_evenly else None


def warn_once_if_slow(fits: Sequence[Workload], is_compiled: bool, devices: Devices) -> None:
    """At the first large fit on a CPU without the kernel: an installer does not say that it left it out."""
    if sum(fit.pass_seconds(fused=False) for fit in fits) < 6 * PYTHON_PER_STEP:
        return
    if is_compiled and not is_forked() and devices.platform != "cpu":
        return
    reason = native.why_missing(is_compiled)
    if reason and not next(_slow_fits):
        message = f"jaxgmm is fitting without its CPU kernel, several times more slowly: {reason}"
        warnings.warn(
            f"{message}. JAXGMM_PORTABLE=1 accepts that, without this warning.", RuntimeWarning, stacklevel=4
        )


# Questions to a model


def compiles_scoring(
    models: Any, rows: int, calls: int = 1, fused: bool = True, missing: bool = False
) -> bool:
    """For ``calls`` calls with so many rows in all."""
    if models.dtype == np.float64 and not is_forked() and platforms.platform() == "tpu":  # which has none
        return False
    if missing and models.axes is not None and _prefers_numpy_for_missing():
        return False
    products = models.num_dimensions if models.family.own_axes else models.rank
    seconds = pass_seconds(rows, models.weights.size, models.num_dimensions, products, fused)
    python = PYTHON_PER_SCORE * calls * (models.weights.size // models.num_components)
    return _is_worth_compiling(python + PASS_SHARE * seconds)


def compiles_normal_tails(count: int) -> bool:
    """For so many evaluations of the normal distribution function."""
    return _is_worth_compiling(NORMAL_TAIL * count)


def scores_in_place(x: Any) -> bool:
    """Whether these rows stay on their accelerator or mesh: a trip to the host costs more than a pass."""
    if not (isinstance(x, Array) and x.ndim == 2 and len(x) > MOST_EAGER_ROWS) or is_forked():
        return False
    has_whole_rows = x.sharding.shard_shape(x.shape)[1] == x.shape[1]
    return has_whole_rows and _is_off_the_host(x)


def runs_on_host(tree: Any) -> bool:
    """Whether its JAX arrays are concrete, small and unsharded, so that NumPy is quickest."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]
    if is_traced(arrays):
        return False
    near = all(array.is_fully_addressable and array.sharding.num_devices == 1 for array in arrays)
    return is_forked() or (near and sum(array.size for array in arrays) <= MOST_EAGER_NUMBERS)


def _is_off_the_host(x: Array) -> bool:
    return x.sharding.num_devices > 1 or is_on_accelerator(x)
