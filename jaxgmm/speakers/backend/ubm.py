"""The universal background model (UBM) of one band, and the sufficient statistics of speech under it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxgmm import GMM, Stats, backend
from jaxgmm.speakers.features.streams import FrontEnd

PACKAGED = Path(__file__).parents[1] / "data" / "background.safetensors"


@dataclass(frozen=True, eq=False)
class UBM:
    """A diagonal mixture of K components for each of V feature streams in D dimensions.

    Attributes:
        front_end: the streams.
        transforms: (V, D, D) which decorrelate each stream's features: its mixture's common axes.
        mixtures: a stack of V models of the transformed features, in NumPy arrays.
    """

    front_end: FrontEnd
    transforms: np.ndarray
    mixtures: GMM

    def __post_init__(self) -> None:
        streams, _, width = self.mixtures.means.shape
        widths = [stream.width for stream in self.front_end.streams]
        if widths != [width] * streams or self.transforms.shape != (streams, width, width):
            raise ValueError("the shapes of its UBM do not fit its front end")

    @cached_property
    def by_stream(self) -> list[GMM]:
        return [self.mixtures[stream] for stream in range(len(self.transforms))]

    def frames(self, spectra: np.ndarray, speech: np.ndarray, wanted: np.ndarray | None = None) -> np.ndarray:
        """(V, N, D) the front end's features of one segment, transformed."""
        return self.front_end.frames(spectra, speech, wanted) @ self.transforms

    def e_step(self, frames: np.ndarray) -> Stats:
        """The Baum-Welch statistics of (V, N, D) frames."""
        stats = backend.paired_e_step(self.mixtures, frames)
        return self.stats(np.array(stats.counts), np.array(stats.first))

    def stats(self, counts: np.ndarray, first: np.ndarray) -> Stats:
        """From (V, K) and (V, K, D) statistics. Only means are adapted, so no others are kept."""
        if counts.shape != self.mixtures.weights.shape or first.shape != self.mixtures.means.shape:
            raise ValueError("the shapes of its statistics do not fit its UBM")
        return Stats.of_first_order(self.mixtures, counts, first)
