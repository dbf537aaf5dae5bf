"""Score fusion: an embedder's cosine, times a weight, is added to the mixtures' score."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxgmm import storage
from jaxgmm.speakers.backend.choices import EmbedderChoice
from jaxgmm.speakers.backend.plda import PLDA
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.backend.supervectors import unit

SEGMENT_SECONDS = 3  # about what a roster's embeddings are of


@dataclass(frozen=True, eq=False)
class Fusion:
    """What a background knows of its embedder.

    Attributes:
        embedder: which one.
        means: for each band, the (E,) mean embedding, which is subtracted before the cosine.
        weights: for each band, that of the cosine.
        plda: of the embeddings of short segments in any band.
        clusters: whether that was fitted on enough speakers for diarization to cluster by it.
    """

    embedder: EmbedderChoice
    means: Mapping[str, np.ndarray]
    weights: Mapping[str, float]
    plda: PLDA
    clusters: bool

    def __post_init__(self) -> None:
        if any(mean.shape != self.plda.mean.shape for mean in self.means.values()):
            raise ValueError("the shapes of its embedder's means do not fit each other")

    def embeddings(self, band: str, speech: Sequence[Speech]) -> np.ndarray:
        """(N, E) centred, and of length 1."""
        return unit(unit(np.stack([own.embeddings[band] for own in speech])) - self.means[band])

    def compare(self, band: str, clips: np.ndarray, people: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(clips, people) the embedder's part of the scores, and its sign of a shared session."""
        sessions = (clips @ self._session_filter) @ (people @ self._session_filter).T
        return self.weights[band] * clips @ people.T, np.maximum(sessions, 0)

    @cached_property
    def _session_filter(self) -> np.ndarray:
        """(E, E) from an embedding to the posterior mean of its session term."""
        plda = self.plda
        total = np.diag(plda.speaker + 1 / SEGMENT_SECONDS) + plda.session
        return plda.transform @ np.linalg.solve(total, plda.session) @ np.linalg.pinv(plda.transform)

    def arrays(self) -> dict[str, np.ndarray]:
        means = {f"fusion.means.{band}": mean for band, mean in self.means.items()}
        return means | self.plda.arrays("fusion.plda.")

    def settings(self) -> dict[str, Any]:
        return {"embedder": asdict(self.embedder), "weights": dict(self.weights), "clusters": self.clusters}

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> "Fusion":
        return cls(
            EmbedderChoice(**settings["embedder"]),
            {band: arrays[f"fusion.means.{band}"] for band in settings["weights"]},
            settings["weights"],
            PLDA(**storage.with_prefix(arrays, "fusion.plda.")),
            settings["clusters"],
        )
