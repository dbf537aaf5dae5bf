"""The pass over the data as one fused CPU kernel, for float32 models without per-component axes.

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
from jax import Array, lax

from jaxgmm.core import portable
from jaxgmm.core.blocks import any_in_batch
from jaxgmm.core.forms import Direct
from jaxgmm.core.geometry import along_axes, log_peaks
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Sums, products_about_means

T = TypeVar("T")

LN2 = math.log(2)
# A responsibility below this times the component's weight is dropped. All such rows together hold less
# than this share of the count that the weight implies, and in practice about float32's rounding.
NEGLIGIBLE = 2.0**-19


@cache
def available() -> bool:
    """Whether the kernel is in use. The first call registers it with XLA."""
    if os.environ.get("JAXGMM_PORTABLE", "0") not in ("", "0"):
        return False
    try:
        handlers = import_module("jaxgmm.core.native._kernel").handlers()
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
    except (ImportError, jax.errors.JaxRuntimeError):  # not built, or built for another XLA interface
        return False
    return bool(handlers)


def serves(model: GMM, moments: str | None = None) -> bool:
    return model.dtype == jnp.float32 and "full" not in (model.covariance, moments) and available()


def on_cpu(kernel: Callable[..., T], elsewhere: Callable[..., T], *arguments: Any) -> T:
    """``kernel`` when lowered for a CPU; its equal ``elsewhere`` for other devices and for derivatives."""

    @jax.custom_jvp
    def either(*arguments: Any) -> T:
        return lax.platform_dependent(*arguments, cpu=kernel, default=elsewhere)

    either.defjvp(lambda primals, tangents: jax.jvp(elsewhere, primals, tangents))
    return either(*arguments)


def _call(name: str, length: int, model: GMM, x: Array, weights: Array) -> tuple[Array, Array]:
    """The kernel's result, and the means in the coordinates that it worked in. It counts in powers of 2."""
    rotate = model.axes is not None
    centre = portable.model_centre(model) if rotate else model.means[0]
    means = along_axes(model, model.means - centre[None]) if rotate else model.means
    result = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((length,), x.dtype), vmap_method="expand_dims")(
        x,
        weights,
        means,
        (0.5 / LN2) / model.variances,
        log_peaks(model) / LN2,
        NEGLIGIBLE * model.weights,
        centre,
        centre if model.axes is None else model.axes,
        rotate=rotate,
    )
    return result, means


def nearest_seeds(draws: Array, z: Array, weights: Array) -> Array:
    labels = jax.ShapeDtypeStruct(weights.shape, jnp.int32)
    return jax.ffi.ffi_call("jaxgmm_seed", labels, vmap_method="broadcast_all")(z, weights, draws)


def log_densities(model: GMM, x: Array) -> Array:
    return _call("jaxgmm_densities", len(x), model, x, jnp.ones(len(x), x.dtype))[0] * LN2


def sums(model: GMM, x: Array, weights: Array, moments: str | None, copies: int) -> Sums:
    if moments != "scatter":
        return _kernel_sums(model, x, weights, moments)
    # The kernel's scatter is a second moment about the centre, which cancels for clusters far apart.
    centre = portable.model_centre(model)
    between = (model.weights[:, None] * along_axes(model, model.means - centre[None]) ** 2).sum(0)
    within = (model.weights[:, None] * model.variances).sum(0)
    return lax.cond(
        any_in_batch(jnp.any(between > portable.EXPANDED_REACH[model.dtype] * within)),
        lambda: Direct(model, centre, moments).sums(x, weights, copies),
        lambda: _kernel_sums(model, x, weights, moments),
    )


def _kernel_sums(model: GMM, x: Array, weights: Array, moments: str | None) -> Sums:
    k, dims = model.means.shape
    if moments == "scatter" and model.axes is None:  # the kernel centres only what it rotates
        model = model.replace(axes=jnp.eye(dims, dtype=model.dtype), covariance="common-axes")
    sizes = [2] + ([k, k * dims, k * dims] if moments else []) + [dims * dims] * (moments == "scatter")
    packed, means = _call("jaxgmm_statistics", sum(sizes), model, x, weights)
    totals, *parts = lax.split(packed, sizes)
    if moments is None:
        return Sums(totals[0] * LN2, totals[1])
    counts, first, second = parts[0], parts[1].reshape(k, dims), parts[2].reshape(k, dims)
    scatter = products_about_means(parts[3].reshape(dims, dims), counts, first, means) if parts[3:] else None
    return Sums(totals[0] * LN2, totals[1], counts, first, second, scatter)
