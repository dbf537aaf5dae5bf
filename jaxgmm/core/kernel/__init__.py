"""The pass over the data as one fused CPU kernel, in C++.

On NumPy arrays it is a plain call. On JAX's it is an XLA custom call, which runs under ``jit`` and ``vmap``
like any other operation. Other devices, and every derivative, take the portable pass. So does a build without
the kernel, or ``JAXGMM_PORTABLE=1``.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgmm.core import portable
from jaxgmm.core.backend import any_in_batch, cond
from jaxgmm.core.geometry import along_axes, log_peaks, weighted_mean
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.statistics import Sums, products_about_means

T = TypeVar("T")

LN2 = math.log(2)
TARGET = "jaxgmm_pass"
INSTRUCTION_SETS = ("avx512", "avx2", "neon")  # as in CMakeLists.txt
# A responsibility below this times the component's weight is dropped. All such rows together hold less
# than this share of the count that the weight implies, and in practice about the dtype's rounding.
NEGLIGIBLE = {np.dtype(np.float32): 2.0**-19, np.dtype(np.float64): 2.0**-48}
MATRICES = {None: 0, "diagonal": 0, "shared": 1, "scatter": 1, "own": 2, "full": 2}  # as in request.h


class Job(IntEnum):  # as in request.h
    SUMS, DENSITIES, LABELS, SHARES, LOG_JOINT, SEEDS = range(6)


def modules() -> dict[str, Any]:
    """By instruction set, the builds of the kernel that this processor can run; the widest comes first."""
    found = {}
    for name in INSTRUCTION_SETS:
        with suppress(ImportError):
            found[name] = import_module(f"{__name__}._{name}")
    return {name: module for name, module in found.items() if module.supported()}


def _is_turned_off() -> bool:
    return os.environ.get("JAXGMM_PORTABLE", "0") not in ("", "0")


@cache
def instructions() -> str | None:
    """The set in use. None if the kernel is not built, is turned off, or needs what this processor lacks."""
    if _is_turned_off():
        return None
    usable, wanted = modules(), os.environ.get("JAXGMM_INSTRUCTIONS")
    if wanted and wanted not in usable:
        choice = f"must be {' or '.join(usable)} here" if usable else "must be unset where there is no kernel"
        raise ValueError(f"JAXGMM_INSTRUCTIONS {choice}; got {wanted!r}")
    return wanted or next(iter(usable), None)


@cache
def _module() -> Any:
    name = instructions()
    return name and modules()[name]


def is_built() -> bool:
    return _module() is not None


@cache
def available() -> bool:
    """Whether the kernel is in use. The first call starts JAX, and registers the kernel with XLA."""
    if not is_built():
        return False
    try:
        # Until its backend starts JAX only queues a handler, and one refused then stops the backend itself.
        jax.local_devices(backend="cpu")
        jax.ffi.register_ffi_target(TARGET, _module().handler(), platform="cpu")
    except RuntimeError:  # built for another XLA interface, or JAX has no CPU
        return False
    return True


@cache
def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def or_else(kernel: Callable[..., T], elsewhere: Callable[..., T], *arguments: Any) -> T:
    """``kernel`` on a CPU; its equal ``elsewhere`` for other devices and for derivatives."""
    if isinstance(arguments[-1], np.ndarray):
        return (kernel if is_built() else elsewhere)(*arguments)
    if not available():
        return elsewhere(*arguments)

    @jax.custom_jvp
    def either(*arguments: Any) -> T:
        return lax.platform_dependent(*arguments, cpu=kernel, default=elsewhere)

    either.defjvp(lambda primals, tangents: jax.jvp(elsewhere, primals, tangents))
    return either(*arguments)


def _run(job: Job, shape: tuple[int, ...], arrays: list[Any], axes: int = 0, products: int = 0) -> Any:
    x, dtype = arrays[0], np.int32 if job == Job.SEEDS else arrays[0].dtype
    if isinstance(x, np.ndarray):
        out: Any = np.empty(shape, dtype)
        _module().run(job, axes, products, cores(), out, [np.ascontiguousarray(a, x.dtype) for a in arrays])
        return out
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(shape, dtype), vmap_method="expand_dims")
    out = call(
        *(a.astype(x.dtype) for a in arrays),
        job=np.int32(job),
        axes=np.int32(axes),
        products=np.int32(products),
    )
    # Under a caller's shard_map, JAX must know that a custom call's result differs by device.
    return out + jnp.zeros_like(x, dtype, ())


def _on_model(
    job: Job, shape: tuple[int, ...], model: GMM, x: Array, weights: Array | None = None, moments: str | None = None
) -> tuple[Array, Array]:
    """The kernel's result, and the means in the coordinates that it worked in. It counts in powers of 2."""
    assert x.shape == (len(x), model.num_dimensions) and (weights is None or weights.shape == x.shape[:1])
    members, centre, means = model.weights.shape[:-1], model.means[..., 0, :], model.means
    if model.family.axes == "shared":
        centre = portable.model_centre(model)
        means = along_axes(model, means - centre[..., None, :])
    shared = (None,) * len(members)
    arrays = [x[shared], centre if weights is None else weights[shared], means, (0.5 / LN2) / model.variances, log_peaks(model) / LN2]
    arrays += [NEGLIGIBLE[x.dtype] * model.weights, centre, centre if model.axes is None else model.axes]
    return _run(job, members + shape, arrays, MATRICES[model.family.axes], MATRICES[moments]), means


def seed_rows(draws: Array, z: Array, weights: Array) -> Array:
    return _run(Job.SEEDS, draws.shape[:1], [z, weights, draws])


def for_each_row(job: Job, model: GMM, x: Array) -> Array:
    shape = (len(x), model.num_components) if job in (Job.SHARES, Job.LOG_JOINT) else (len(x),)
    return _on_model(job, shape, model, x)[0]


def sums(model: GMM, x: Array, weights: Array, moments: str | None) -> Sums:
    if moments != "scatter":
        return _sums(model, x, weights, moments)

    def component_by_component() -> Sums:
        sums = _sums(model, x, weights, "full")
        return sums._replace(scatter=sums.full.sum(-3), full=None)

    # The cheap scatter is a second moment about the centre, which cancels for clusters far apart.
    centred = along_axes(model, model.means - weighted_mean(model, model.means))
    between, within = weighted_mean(model, centred**2), weighted_mean(model, model.variances)
    cancels = any_in_batch((between > portable.EXPANDED_REACH[x.dtype] * within).any())
    # The kernel centres only what it rotates.
    rotated = in_family(model, "common-axes") if model.axes is None else model
    return cond(cancels, component_by_component, lambda: _sums(rotated, x, weights, moments))


def _sums(model: GMM, x: Array, weights: Array, moments: str | None) -> Sums:
    *members, k, dims = model.means.shape
    shapes: list[tuple[int, ...]] = [(), (), (k,), (k, dims), (k, dims)] if moments else [(), ()]
    shapes += [(dims, dims)] if moments == "scatter" else [(k, dims, dims)] if moments == "full" else []
    ends = list(accumulate(map(math.prod, shapes), initial=0))
    packed, means = _on_model(Job.SUMS, (ends[-1],), model, x, weights, moments)
    parts = [packed[..., ends[i] : ends[i + 1]].reshape((*members, *shape)) for i, shape in enumerate(shapes)]
    sums = Sums(parts[0] * LN2, *parts[1:5])
    if moments == "scatter":
        return sums._replace(scatter=products_about_means(parts[5], sums.counts, sums.first, means))
    return sums._replace(full=parts[5]) if moments == "full" else sums
