"""Where rows live: one device, or a mesh of devices that may span several processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "rows"
# Rows arrive as (members, rows, ...): a batch of data sets, each shared out among the devices.
ROWS = PartitionSpec(None, AXIS)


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
    def is_shared(self) -> bool:
        """Whether other processes hold rows too."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def rank(self) -> int:
        return jax.process_index() if self.is_shared else 0

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Every process's array, all of one shape, stacked. They go as bytes, to keep their dtype."""
        if not self.is_shared:
            return values[None]
        from jax.experimental.multihost_utils import process_allgather

        gathered = process_allgather(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        return np.asarray(gathered).view(values.dtype).reshape(-1, *values.shape)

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
