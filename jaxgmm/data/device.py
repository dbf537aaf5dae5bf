"""Rows that already lie on an accelerator or a mesh. Only their summary and a sample come to the host."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgmm.core.columns import Names
from jaxgmm.core.spacing import column_moments, observed_moments
from jaxgmm.data.levels import FIRST_ROWS, MOST_LEVELS, LevelCounter, Levels
from jaxgmm.data.sources import ArraySource, Part, Source
from jaxgmm.data.validation import as_weights
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.devices import Devices


@dataclass
class DeviceSource(Source):
    """A JAX array of (N, D) rows, and their weights on the host."""

    x: Array
    weights: np.ndarray
    missing: bool
    name: str = "x"
    columns: Names = None
    streamed: bool = False

    on_device = True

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

    def whole(self) -> tuple[Array, np.ndarray]:
        return self.x, self.weights

    def resident(self, dtype: np.dtype, devices: Devices) -> tuple[Array, Array]:
        x = self.x if dtype == self.x.dtype else np.asarray(self.x, dtype)  # float64 may leave a TPU
        return devices.share(x), devices.share(self.weights.astype(dtype))

    def take(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(_take(self.x, positions.astype(np.int32), axis=0))

    def of_columns(self, kept: np.ndarray) -> "DeviceSource":
        return replace(self, x=_take(self.x, kept.astype(np.int32), axis=1))

    @np.errstate(all="ignore")
    def summarised(self) -> tuple[np.ndarray, LevelCounter, set[np.dtype]] | None:
        """None if this dtype cannot give the moments."""
        mean_weight = self.weights.mean(dtype=np.float64)
        relative = (self.weights / mean_weight).astype(self.x.dtype)
        totals, means, variances, spans = np.array(
            _moments(self.x, relative, missing=self.missing), np.float64
        )
        may_underflow = (spans > 0) & (spans < np.finfo(self.x.dtype).tiny ** 0.25)
        if not np.isfinite(means + variances + spans).all() or may_underflow.any():
            return None
        counts = len(self.weights), np.count_nonzero(self.weights), self.weights.sum(dtype=np.float64)
        return (
            np.concatenate([counts, totals * mean_weight, means, variances]),
            self._levels(),
            {self.x.dtype},
        )

    def _levels(self) -> LevelCounter:
        """The first rows show which columns may be discrete. Only those are counted in the others."""
        counter, counted = LevelCounter(self.x.shape[1]), self.weights > 0
        first = np.flatnonzero(counted)[:FIRST_ROWS]
        counter.add(self.take(first), self.x.dtype)
        counted[first] = False
        if len(columns := counter.discrete_columns()):
            values, counts = map(np.asarray, _distinct(self.x, columns.astype(np.int32), counted))
            counter.merge(Levels(values[:, :-1], counts[:, :-1], discrete=np.isinf(values[:, -1])))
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
