"""Rows that already lie on an accelerator or a mesh. Only their summary and a sample come to the host."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgmm.core.columns import Names
from jaxgmm.core.spacing import column_moments, observed_moments
from jaxgmm.data.levels import FIRST_ROWS, MOST_LEVELS, LevelCounter
from jaxgmm.data.sources import ArraySource, Part
from jaxgmm.data.validation import as_weights
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import MOST_EAGER_NUMBERS
from jaxgmm.runtime.platforms import is_forked, is_on_accelerator
from jaxgmm.runtime.routes import outlasts_compiling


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
        belongs_there = outlasts_compiling(len(x), k, x.shape[1]) and devices.platform != "cpu"
    else:
        is_spread = x.sharding.num_devices > 1 or devices.mesh is not None
        belongs_there = x.is_fully_addressable and (is_spread or is_on_accelerator(x))
        devices = Devices.of(devices.mesh or getattr(x.sharding, "mesh", None))
    divides_evenly = devices.mesh is None or len(x) % devices.mesh.size == 0
    return devices if belongs_there and divides_evenly else None


@dataclass
class DeviceSource:
    """A JAX array of (N, D) rows, and their weights on the host."""

    x: Array
    weights: np.ndarray
    missing: bool
    name: str = "x"
    columns: Names = None
    streamed: bool = False

    @classmethod
    def of(cls, x: Array, weights: Any, missing: bool, devices: Devices) -> "DeviceSource":
        weights = as_weights(weights, len(x), "weights")
        return cls(devices.share(x), np.ones(len(x), x.dtype) if weights is None else weights, missing)

    @cached_property
    def _on_host(self) -> ArraySource:
        return ArraySource.of(self.x, self.weights, missing=self.missing)

    def parts(self) -> Iterator[Part]:
        """A copy on the host, for what is rare: naming a bad value, or checking a relation in every row."""
        return self._on_host.parts()

    def rows(self, dtype: np.dtype, devices: Devices) -> tuple[Array, Array]:
        """The rows and their weights on the devices, for a pass in this dtype."""
        x = self.x if dtype == self.x.dtype else np.asarray(self.x, dtype)  # float64 may leave a TPU
        return devices.share(x), devices.share(self.weights.astype(dtype))

    def take(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(_take(self.x, positions.astype(np.int32), axis=0))

    def of_columns(self, kept: np.ndarray) -> "DeviceSource":
        return replace(self, x=_take(self.x, kept.astype(np.int32), axis=1))

    @np.errstate(all="ignore")
    def moments(self) -> np.ndarray | None:
        """(3, D) each column's observed weight, mean and variance; None if this dtype cannot give them."""
        mean_weight = self.weights.mean(dtype=np.float64)
        relative = (self.weights / mean_weight).astype(self.x.dtype)
        totals, means, variances, spans = np.array(
            _moments(self.x, relative, missing=self.missing), np.float64
        )
        may_underflow = (spans > 0) & (spans < np.finfo(self.x.dtype).tiny ** 0.25)
        if not np.isfinite(means + variances + spans).all() or may_underflow.any():
            return None
        return np.array([totals * mean_weight, means, variances])

    def levels(self) -> LevelCounter:
        """The first rows show which columns may be discrete. Only those are counted in the others."""
        counter, counted = LevelCounter(self.x.shape[1]), self.weights > 0
        first = np.flatnonzero(counted)[:FIRST_ROWS]
        counter.add(self.take(first), self.x.dtype)
        counted[first] = False
        if len(columns := counter.discrete_columns()):
            values, counts = map(np.asarray, _distinct(self.x, columns.astype(np.int32), counted))
            for column, own_values, own_counts in zip(columns, values, counts, strict=True):
                is_real = np.isfinite(own_values)
                counter.merge(column, own_values[is_real], own_counts[is_real])
        return counter


@compiled("axis")
def _take(x: Array, positions: Any, axis: int) -> Array:
    return jnp.take(x, positions, axis, mode="clip")


@compiled("missing")
def _moments(x: Array, weights: Array, missing: bool) -> Array:
    """(4, D) the moments, and each column's range, which any infinite value shows in."""
    spans = jnp.nanmax(x, 0) - jnp.nanmin(x, 0)
    if missing:
        return jnp.stack([*observed_moments(x, weights), spans])
    return jnp.stack([jnp.full_like(spans, weights.sum()), *column_moments(x, weights), spans])


@compiled()
def _distinct(x: Array, columns: Any, counted: Any) -> tuple[Array, Array]:
    """Each of these columns' lowest distinct values, padded with infinities, and how many rows have each."""

    def of_column(column: Array) -> tuple[Array, Array]:
        values = jnp.where(counted & ~jnp.isnan(x[:, column]), x[:, column], np.inf)
        return jnp.unique(values, return_counts=True, size=MOST_LEVELS + 1, fill_value=np.inf)

    return lax.map(of_column, columns)
