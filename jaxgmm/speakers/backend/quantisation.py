"""Large arrays in a byte a number, which is finer than their own sampling noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Quantised:
    """Whole numbers, and a scale for each run along the last axis."""

    integers: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> "Quantised":
        scales = (np.abs(array).max(-1, keepdims=True) / 127).astype(np.float32)
        return cls(np.round(array / np.maximum(scales, 1e-30)).astype(np.int8), scales)

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], name: str) -> "Quantised":
        quantised = cls(arrays[name], arrays[f"{name}_scales"])
        if quantised.scales.shape != (*quantised.integers.shape[:-1], 1):
            raise ValueError(f"the scales of {name} do not fit it")
        return quantised

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        return {name: self.integers, f"{name}_scales": self.scales}

    @cached_property
    def values(self) -> np.ndarray:
        return self.integers * self.scales
