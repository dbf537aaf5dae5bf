"""Speech as the mixtures of one band see it.

Speech is reduced to *sums*, (V, K, 1 + D): for each of V views and K components, the count of frames, and
then the sum of their offsets from the component's mean, in its own deviations. Sums add.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM, Stats
from jaxgmm.speakers.frontend.spectra import FRAME_RATE
from jaxgmm.speakers.frontend.views import FrontEnd


@dataclass(frozen=True, eq=False)
class Mixtures:
    """Attributes:
    axes: (V, D, D), which turn each view's frames into the coordinates in which its mixture is diagonal.
    stack: the V diagonal models.
    """

    front_end: FrontEnd
    axes: np.ndarray
    stack: GMM

    def __post_init__(self) -> None:
        views, _, width = self.stack.means.shape
        widths = [view.width for view in self.front_end.views]
        if widths != [width] * views or self.axes.shape != (views, width, width):
            raise ValueError("the shapes of its background model do not fit its front end")

    @property
    def sums_shape(self) -> tuple[int, int, int]:
        views, components, width = self.stack.means.shape
        return views, components, 1 + width

    @cached_property
    def models(self) -> list[GMM]:
        """Each view's mixture, in NumPy arrays."""
        return [jax.device_get(self.stack)[view] for view in range(len(self.axes))]

    @cached_property
    def deviations(self) -> np.ndarray:
        return np.sqrt(np.asarray(self.stack.variances))

    def sums(self, frames: np.ndarray) -> np.ndarray:
        """The sums of frames (V, N, D) that have been multiplied by the axes."""
        stats = [jaxgmm.e_step(*view) for view in zip(self.models, frames, strict=True)]
        counts, first = np.array([own.counts for own in stats]), np.array([own.first for own in stats])
        return np.concatenate([counts[..., None], first / self.deviations], axis=-1)

    def stats(self, view: int, sums: np.ndarray) -> Stats:
        """One view of sums (..., V, K, 1 + D) as the library's statistics, with the mixture's spread."""
        model, counts, offsets = self.models[view], sums[..., view, :, 0], sums[..., view, :, 1:]
        if sums.ndim > 3:
            model = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(sums), *leaf.shape)), model)
        total = counts.sum(-1)
        moments: list[Any] = [counts, offsets * self.deviations[view], counts[..., None] * model.variances]
        return Stats(model, 0 * total, total, *moments)

    def adapted(self, view: int, sums: np.ndarray, relevance: float, update: tuple[str, ...]) -> GMM:
        """A stack of one view's models for the people with these sums."""
        return jaxgmm.map_step(self.stats(view, sums), relevance, update)


def seconds_in(sums: np.ndarray) -> float:
    return round(float(sums[0, :, 0].sum(dtype=np.float64))) / FRAME_RATE
