"""This machine's devices: what they are, and how fast they multiply matrices."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from platform import machine
from typing import Any

import jax
import numpy as np

from jaxgmm.bench.timing import measure
from jaxgmm.runtime.threads import cores

# The side of a square product that is large enough to reach full speed.
CPU_SIDE, ACCELERATOR_SIDE = 1536, 8192


def devices(platform: str | None = None) -> list[Any]:
    """One device of each kind, with the CPU first; or of each kind on one platform."""
    present = list(jax.local_devices())
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        present = [*jax.local_devices(backend="cpu"), *present]
    if platform is not None:
        platforms = list(dict.fromkeys(device.platform for device in present))
        if platform not in platforms:
            raise ValueError(
                f"platform must be one that JAX has here ({', '.join(platforms)}); got {platform!r}"
            )
        present = [device for device in present if device.platform == platform]
    firsts: dict[str, Any] = {}
    for device in present:
        firsts.setdefault(device.device_kind, device)
    return list(firsts.values())


def processor() -> str:
    """The CPU's name, and how many of its cores this process may use."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else machine()}, cores: {cores()}"


def device_name(device: Any) -> str:
    return processor() if device.platform == "cpu" else device.device_kind


@cache
def product_speed(device: Any, dtype: str = "float32") -> float:
    """Floating-point operations a second in a large matrix product at full precision, at best."""
    side = CPU_SIDE if device.platform == "cpu" else ACCELERATOR_SIDE
    square = np.random.default_rng(0).random((side, side), np.dtype(dtype))
    with jax.enable_x64(dtype == "float64"):
        placed = jax.device_put(square, device)
        products = [partial(jax.numpy.matmul, placed, placed, precision="highest")]
        if device.platform == "cpu":  # BLAS is faster than XLA on some processors
            products.append(partial(np.matmul, square, square))
        fastest = min(min(measure(product).samples) for product in products)
    return 2 * side**3 / fastest
