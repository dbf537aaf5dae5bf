"""Compile jaxgmm's programs for an H100 with XLA's own GPU compiler, on a machine that has no GPU.

`make check-gpu` installs the compiler and runs this. Nothing is run on a GPU, and nothing is autotuned, so
compiling on a real card takes longer. It fails if a default large fit passes one of the limits below.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxgmm
from jaxgmm.core.families import FAMILIES
from jaxgmm.runtime import compilation, platforms

# From NVIDIA's specification of the H100 SXM, as the text of an XLA GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  clock_rate_ghz: 1.98 core_count: 132 fpus_per_core: 128
  device_memory_size: 84942979072 l2_cache_size: 52428800 memory_bandwidth: 3352320000000
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  threads_per_block_limit: 1024 threads_per_core_limit: 2048 threads_per_warp: 32
}
"""
LARGE_ROWS, LARGE_COLUMNS, LARGE_K = 1_000_000, 128, 1024
MOST_SECONDS, MOST_MEGABYTES = 12, 2048

Program = tuple[str, Callable[..., Any], tuple[Any, ...]]  # its name, the function, and example arguments


class Compiled(NamedTuple):
    seconds: float
    megabytes: float
    blocks: list[int]  # the length of each loop that has a fixed one
    waits: bool  # whether any of those holds a conditional, which waits on the host


def cpu_seconds() -> float:
    """With those of finished children, since XLA runs ptxas."""
    return sum(os.times()[:4])


def compile_for(device: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Compiled:
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments)
    lowered, began = jax.jit(function).lower(*shapes), cpu_seconds()
    program = lowered.compile()
    seconds, text = cpu_seconds() - began, program.as_text()
    bodies = dict(re.findall(r"^%?([\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    loops = re.findall(r'body=%?([\w.-]+).*"known_trip_count":\{"n":"(\d+)"', text)
    waits = any(" conditional(" in bodies[body] for body, _ in loops)
    megabytes = program.memory_analysis().temp_size_in_bytes / 2**20
    return Compiled(seconds, megabytes, [int(length) for _, length in loops], waits)


def of_a_default_large_fit() -> Iterator[Program]:
    """Those that one step of it compiles, with the CPU standing in for the GPU."""
    x = np.random.default_rng(0).standard_normal((LARGE_ROWS, LARGE_COLUMNS), np.float32)
    with mock.patch.object(platforms, "platform", lambda: "gpu"):
        jaxgmm.fit(x, LARGE_K, max_steps=1)
    for function, static, structure, shapes, _ in list(compilation._programs):
        arguments, keywords = structure.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)
        yield function.__name__.lstrip("_"), partial(function, **keywords, **dict(static)), arguments


def of_the_library() -> Iterator[Program]:
    """The core functions, an EM step in each family, and each trainer's loop, with 32 components."""
    rows = np.random.default_rng(0).standard_normal((2000, 16), np.float32)
    x, model = jax.ShapeDtypeStruct((LARGE_ROWS, 16), np.float32), jaxgmm.start(0, rows, 32)
    stats = jaxgmm.e_step(model, rows, moments="scatter")
    for function in (jaxgmm.e_step, jaxgmm.log_prob, jaxgmm.responsibilities, jaxgmm.predict):
        yield function.__name__, function, (model, x)
    yield "evaluate_population", jaxgmm.evaluate_population, (jaxgmm.stack([model] * 8), x)
    yield "m_step", jaxgmm.m_step, (stats,)
    yield "principal_axes", jaxgmm.principal_axes, (stats,)
    yield "sample", lambda model: jaxgmm.sample(0, model, LARGE_ROWS), (model,)

    def em_step(model: jaxgmm.GMM, x: jax.Array) -> jaxgmm.GMM:
        return jaxgmm.m_step(jaxgmm.e_step(model, x))

    for name, family in FAMILIES.items():
        trainer = name if family.learnt_axes else "em"
        yield f"{name} step", em_step, (jaxgmm.fit(rows, 32, trainer, name, max_steps=1).model, x)
    for name in sorted(jaxgmm.plugins().trainers):
        trainer = jaxgmm.trainer(name)
        yield (
            f"{name} trainer",
            partial(jaxgmm.run, 0, trainer),
            (jaxgmm.stack([model] * trainer.num_starts), x),
        )


def report(title: str, device: Any, programs: Iterator[Program]) -> list[tuple[str, Compiled]]:
    print(f"\n{title:<34}{'CPU seconds':>12}{'temporary MB':>14}  fixed loops")
    results = []
    for name, function, arguments in programs:
        own = compile_for(device, function, arguments)
        results.append((name, own))
        loops = ", ".join(map(str, own.blocks)) + " (with a conditional)" * own.waits
        print(f"{name:<34}{own.seconds:>12.1f}{own.megabytes:>14,.0f}  {loops}", flush=True)
    return results


def main() -> None:
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    fit = report(
        f"A fit of {LARGE_ROWS:,} x {LARGE_COLUMNS}, K = {LARGE_K}", device, of_a_default_large_fit()
    )
    seconds = sum(program.seconds for _, program in fit)
    loop = dict(fit)["advance"]
    print(f"{'All':<34}{seconds:>12.1f}")
    if "--fit-only" not in sys.argv:
        report(f"On {LARGE_ROWS:,} x 16", device, of_the_library())
    if seconds > MOST_SECONDS or loop.megabytes > MOST_MEGABYTES or loop.waits:
        sys.exit(
            f"the fit must compile in {MOST_SECONDS} s, and pass in {MOST_MEGABYTES} MB with no conditional"
        )


if __name__ == "__main__":
    main()
