"""The pass over the data as one fused CPU kernel, for float32.

It is an XLA custom call, so it runs under ``jit`` and ``vmap`` like any other operation. Other devices, and
every derivative, take the portable pass. So does a build without the kernel, or ``JAXGMM_PORTABLE=1``.
"""

import math
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgmm.core import portable
from jaxgmm.core.blocks import any_in_batch
from jaxgmm.core.geometry import along_axes, log_peaks
from jaxgmm.core.model import AXES_RANK, GMM, check_shapes, in_family
from jaxgmm.core.statistics import Sums, products_about_means

T = TypeVar("T")

LN2 = math.log(2)
# A responsibility below this times the component's weight is dropped. All such rows together hold less
# than this share of the count that the weight implies, and in practice about float32's rounding.
NEGLIGIBLE = 2.0**-19


@cache
def available() -> bool:
    """Whether the kernel is in use. The first call starts JAX, and registers the kernel with XLA."""
    if os.environ.get("JAXGMM_PORTABLE", "0") not in ("", "0"):
        return False
    try:
        handlers = import_module("jaxgmm.core.native._kernel").handlers()
        # Until its backend starts JAX only queues a handler, and one refused then stops the backend itself.
        jax.local_devices(backend="cpu")
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
    except (ImportError, RuntimeError):  # not built, built for another XLA interface, or JAX has no CPU
        return False
    return bool(handlers)


def serves(dtype: np.dtype) -> bool:
    return dtype == np.float32 and available()


def on_cpu(kernel: Callable[..., T], elsewhere: Callable[..., T], *arguments: Any) -> T:
    """``kernel`` when lowered for a CPU; its equal ``elsewhere`` for other devices and for derivatives."""

    @jax.custom_jvp
    def either(*arguments: Any) -> T:
        return lax.platform_dependent(*arguments, cpu=kernel, default=elsewhere)

    either.defjvp(lambda primals, tangents: jax.jvp(elsewhere, primals, tangents))
    return either(*arguments)


def _varying_like(result: Array, x: Array) -> Array:
    """Under a caller's ``shard_map``, JAX must know that a custom call's result differs by device."""
    return result + jnp.zeros_like(x, result.dtype, ())


def _call(
    name: str, length: int, model: GMM, x: Array, weights: Array, moments: str | None = None
) -> tuple[Array, Array]:
    """The kernel's result, and the means in the coordinates that it worked in. It counts in powers of 2."""
    check_shapes(model)  # the kernel trusts the sizes of its buffers
    assert x.shape == (*weights.shape, model.num_dimensions) and weights.ndim == model.weights.ndim == 1
    matrices = AXES_RANK[model.covariance] or 0
    centre = portable.model_centre(model) if matrices == 1 else model.means[0]
    means = along_axes(model, model.means - centre[None]) if matrices == 1 else model.means
    result = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((length,), x.dtype), vmap_method="expand_dims")(
        x,
        weights,
        means,
        (0.5 / LN2) / model.variances,
        log_peaks(model) / LN2,
        NEGLIGIBLE * model.weights,
        centre,
        centre if model.axes is None else model.axes,
        axes=np.int32(matrices),
        products=np.int32(1 if moments == "scatter" else 2 if moments == "full" else 0),
    )
    return _varying_like(result, x), means


def seed_rows(draws: Array, z: Array, weights: Array) -> Array:
    rows = jax.ShapeDtypeStruct(draws.shape[:1], jnp.int32)
    call = jax.ffi.ffi_call("jaxgmm_seed", rows, vmap_method="broadcast_all")
    return _varying_like(call(z, weights, draws), z)


def log_densities(model: GMM, x: Array) -> Array:
    return _call("jaxgmm_densities", len(x), model, x, jnp.ones(len(x), x.dtype))[0] * LN2


def sums(model: GMM, x: Array, weights: Array, moments: str | None) -> Sums:
    if moments != "scatter":
        return _kernel_sums(model, x, weights, moments)

    def component_by_component() -> Sums:
        sums = _kernel_sums(model, x, weights, "full")
        return sums._replace(scatter=sums.full.sum(0), full=None)

    # The cheap scatter is a second moment about the centre, which cancels for clusters far apart.
    centred = along_axes(model, model.means - portable.model_centre(model)[None])
    between, within = ((model.weights[:, None] * part).sum(0) for part in (centred**2, model.variances))
    cancels = any_in_batch(jnp.any(between > portable.EXPANDED_REACH[model.dtype] * within))
    # The kernel centres only what it rotates.
    rotated = in_family(model, "common-axes") if model.axes is None else model
    return lax.cond(cancels, component_by_component, lambda: _kernel_sums(rotated, x, weights, moments))


def _kernel_sums(model: GMM, x: Array, weights: Array, moments: str | None) -> Sums:
    k, dims = model.means.shape
    shapes: list[tuple[int, ...]] = [(), (), (k,), (k, dims), (k, dims)] if moments else [(), ()]
    shapes += [(dims, dims)] if moments == "scatter" else [(k, dims, dims)] if moments == "full" else []
    sizes = [math.prod(shape) for shape in shapes]
    packed, means = _call("jaxgmm_statistics", sum(sizes), model, x, weights, moments)
    parts = [part.reshape(shape) for part, shape in zip(lax.split(packed, sizes), shapes, strict=True)]
    sums = Sums(parts[0] * LN2, *parts[1:5])
    if moments == "scatter":
        return sums._replace(scatter=products_about_means(parts[5], sums.counts, sums.first, means))
    return sums._replace(full=parts[5]) if moments == "full" else sums
