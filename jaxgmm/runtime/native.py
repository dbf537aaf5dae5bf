"""The CPU kernel, in C++: choosing its build for this processor, and calling it.

On NumPy arrays it is a plain call. On JAX's it is an XLA custom call, which runs under ``jit`` and ``vmap``
like any other operation. Other devices, and every derivative, take the portable pass. So does a build without
the kernel, or ``JAXGMM_PORTABLE=1``.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxgmm.runtime import threads
from jaxgmm.runtime.blocks import ON_ACCELERATOR, for_platform

T = TypeVar("T")

TARGET = "jaxgmm_pass"
INSTRUCTION_SETS = ("avx512", "avx2", "neon")  # as in CMakeLists.txt


class Job(IntEnum):  # as in request.h
    STATS, DENSITIES, LABELS, RESPONSIBILITIES, LOG_JOINT, SEEDS = range(6)
    CHOLESKY, INVERSE, PRODUCT, SYMMETRIC_PRODUCT = range(6, 10)


@cache
def _installed() -> dict[str, Any]:
    found = {}
    for name in INSTRUCTION_SETS:
        with suppress(ImportError):
            found[name] = import_module(f"{__package__}._{name}")
    return found


def modules() -> dict[str, Any]:
    """By instruction set, the builds of the kernel that this processor can run; the widest comes first."""
    return {name: module for name, module in _installed().items() if module.supported()}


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
    """Whether the C++ kernel is in use for compiled work on a CPU.

    Without it, the same results come more slowly from portable code. The first call starts JAX, and registers
    the kernel with XLA.

    Returns:
        False if the kernel was not built, needs instructions that this processor lacks, is refused by the
        installed jaxlib, or is turned off by ``JAXGMM_PORTABLE=1``.

    Example:
        >>> jaxgmm.has_cpu_kernel()  # doctest: +SKIP
        True
    """
    if not is_built():
        return False
    try:
        # Until its backend starts JAX only queues a handler, and one refused then stops the backend itself.
        jax.local_devices(backend="cpu")
        jax.ffi.register_ffi_target(TARGET, _module().handler(), platform="cpu")
    except RuntimeError:  # built for another XLA interface, or JAX has no CPU
        return False
    return True


def why_missing(compiled: bool) -> str | None:
    """With the remedy. None if the kernel serves that route, or is turned off on purpose."""
    if _is_turned_off() or (available() if compiled else is_built()):
        return None
    if is_built():
        return (
            "this jaxlib does not accept it; to rebuild it, install scikit-build-core and cmake, "
            "and then reinstall jaxgmm from source with pip's --no-build-isolation"
        )
    if _installed():
        return "this processor has no AVX2"
    return "it is not built; on Linux or macOS, install a C++17 compiler and then reinstall jaxgmm"


# Loaded on import, or a `threadpool_limits` around the first fit would not find them.
_LIBRARIES = [ctypes.CDLL(module.__file__) for module in _installed().values()]
for _library in _LIBRARIES:
    _library.jaxgmm_set_thread_limit(threads.initial_limit())
threadpoolctl.register(threads.KernelController)


def thread_limit() -> int:
    """The most threads that a call may use now. Every build of the kernel is given the same limit."""
    return _LIBRARIES[0].jaxgmm_thread_limit() if _LIBRARIES else threads.initial_limit()


def or_else(kernel: Callable[..., T] | None, portable: Callable[..., T], model: Any, *rows: Any) -> T:
    """``kernel(model, *rows)`` on a CPU; for other devices and for derivatives, its ``portable`` equal.

    ``portable`` takes the platform's ``blocks`` too.
    """

    def anywhere(model: Any, *rows: Any) -> T:
        return for_platform(lambda blocks: portable(model, *rows, blocks=blocks), rows[-1])

    if kernel is None or not (is_built() if isinstance(rows[-1], np.ndarray) else available()):
        return anywhere(model, *rows)
    if isinstance(rows[-1], np.ndarray):
        return kernel(model, *rows)

    @jax.custom_jvp
    def either(*arguments: Any) -> T:
        return lax.platform_dependent(
            *arguments, cpu=kernel, default=partial(portable, blocks=ON_ACCELERATOR)
        )

    either.defjvp(partial(_jvp_of, anywhere), symbolic_zeros=True)
    return either(model, *rows)


def _jvp_of(function: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    """``jax.jvp``, by just those leaves whose tangents are not known to be zero."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {
        at: tangent
        for at, tangent in enumerate(jax.tree.leaves(tangents))
        if type(tangent) is not SymbolicZero
    }

    def of_moving(moved: dict[int, Array]) -> T:
        return function(
            *jax.tree.unflatten(structure, [moved.get(at, leaf) for at, leaf in enumerate(leaves)])
        )

    return jax.jvp(of_moving, ({at: leaves[at] for at in moving},), (moving,))


def run(job: Job, shape: tuple[int, ...], arrays: list[Any], axes: int = 0, products: int = 0) -> Any:
    """The job's result, of this shape. The kernel trusts that, and the shapes of the arrays."""
    x, dtype = arrays[0], np.int32 if job == Job.SEEDS else arrays[0].dtype
    if isinstance(x, np.ndarray):
        out: Any = np.empty(shape, dtype)
        contiguous = [np.ascontiguousarray(array, x.dtype) for array in arrays]
        _module().run(job, axes, products, thread_limit(), out, contiguous)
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


def seed_rows(draws: Array, z: Array, weights: Array) -> Array:
    return run(Job.SEEDS, draws.shape[:-1], [z, weights, draws])


def threefry(key: np.ndarray, first: int, count: int) -> np.ndarray:
    """(count, 2) the random words of the key's counters from ``first`` on."""
    words = np.empty((count, 2), np.uint32)
    _module().threefry(int(key[0]), int(key[1]), first, words)
    return words
