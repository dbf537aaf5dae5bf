"""Where rows live: one device, or a mesh of devices that may span several processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgmm.runtime import platforms

AXIS = "rows"
# Rows arrive as (members, rows, ...): a batch of data sets, each shared out among the devices.
ROWS = PartitionSpec(None, AXIS)


def _unchanged(array: jax.Array) -> jax.Array:
    return array


@dataclass(frozen=True)
class Devices:
    """With no mesh: the default device, and this process alone."""

    mesh: Mesh | None = None

    @classmethod
    def of(cls, mesh: Any) -> "Devices":
        """Rows are shared among all the mesh's devices, whatever its axes."""
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh; got {mesh!r}")
        if len({device.process_index for device in mesh.devices.flat}) not in (1, jax.process_count()):
            raise ValueError("mesh must hold devices of this process alone, or of every process")
        return cls(Mesh(mesh.devices.reshape(-1), (AXIS,)))

    @property
    def local(self) -> list[Any]:
        return [jax.default_device.value] if self.mesh is None else self.mesh.local_devices

    @property
    def platform(self) -> str:
        return platforms.platform() if self.mesh is None else self.mesh.local_devices[0].platform

    @property
    def can_use_float64(self) -> bool:
        """A TPU has none. One device's work can move to the host's CPU, but a mesh's cannot."""
        return self.mesh is None or self.platform != "tpu"

    @contextmanager
    def computing(self, dtype: np.dtype) -> Iterator[None]:
        """JAX's settings for work in this dtype. The default device also sets the size of blocks."""
        device = self.local[0]
        if dtype == np.float64 and not platforms.is_forked() and self.platform == "tpu":
            device = jax.local_devices(backend="cpu")[0]
        with jax.enable_x64(jax.enable_x64.value or dtype == np.float64), jax.default_device(device):
            yield

    @property
    def is_shared(self) -> bool:
        """Whether other processes hold rows too."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def rank(self) -> int:
        return jax.process_index() if self.is_shared else 0

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Every process's array, all of one shape, stacked. They go as bytes, to keep their dtype."""
        if self.mesh is None or not self.is_shared:
            return values[None]
        # JAX's own process_allgather assumes that every process has as many devices.
        _, firsts = np.unique([device.process_index for device in self.mesh.devices], return_index=True)
        senders = Mesh(self.mesh.devices[firsts], (AXIS,))
        shared = Devices(senders).place([np.ascontiguousarray(values).reshape(1, 1, -1).view(np.uint8)])
        with jax.set_mesh(None):
            gathered = jax.jit(_unchanged, out_shardings=NamedSharding(senders, PartitionSpec()))(shared)
        return np.array(gathered.addressable_data(0)).view(values.dtype).reshape(-1, *values.shape)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Bad rows in one process must stop the others, which would otherwise wait for it for ever."""
        try:
            yield
        except Exception:
            self.gather(np.array([True]))
            raise
        if len(failed := np.flatnonzero(self.gather(np.array([False])))):
            raise ValueError(f"process {failed[0]} could not use its rows; see the error that it raised")

    def share(self, array: Any) -> jax.Array:
        """An array of rows, shared evenly among the mesh's devices. Without a mesh it stays where it is."""
        if self.mesh is None:
            return array if isinstance(array, jax.Array) else jax.device_put(array)
        return jax.device_put(array, NamedSharding(self.mesh, PartitionSpec(AXIS)))

    def place(self, shards: list[np.ndarray]) -> jax.Array:
        """One array from a (members, rows, ...) shard for each local device."""
        if self.mesh is None:
            return jax.device_put(shards[0])
        members, rows, *rest = shards[0].shape
        return jax.make_array_from_single_device_arrays(
            (members, rows * self.mesh.size, *rest),
            NamedSharding(self.mesh, ROWS),
            jax.device_put(shards, self.local),
        )
