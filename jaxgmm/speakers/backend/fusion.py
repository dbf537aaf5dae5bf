"""Score fusion: an embedder's cosine, times a weight, is added to the mixtures' score."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxgmm import storage
from jaxgmm.speakers.backend.choices import EmbedderChoice
from jaxgmm.speakers.backend.plda import PLDA
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.backend.supervectors import unit

MOST_WEIGHT = 4.0  # of the embedder against the mixtures, when their impostors' scores have equal spread


@dataclass(frozen=True, eq=False)
class Fusion:
    """What a background knows of its embedder.

    Attributes:
        embedder: which one.
        means: for each band, the (E,) mean embedding, which is subtracted before the cosine.
        weights: for each band, that of the cosine.
        plda: of the embeddings of short segments in any band, for diarization.
    """

    embedder: EmbedderChoice
    means: Mapping[str, np.ndarray]
    weights: Mapping[str, float]
    plda: PLDA

    def __post_init__(self) -> None:
        if any(mean.shape != self.plda.mean.shape for mean in self.means.values()):
            raise ValueError("the shapes of its embedder's means do not fit each other")

    def vectors(self, band: str, speech: Sequence[Speech]) -> np.ndarray:
        """(N, E) whose products are the embedder's part of the scores."""
        embeddings = unit(np.stack([own.embeddings[band] for own in speech]))
        return self.weights[band] ** 0.5 * unit(embeddings - self.means[band])

    def arrays(self) -> dict[str, np.ndarray]:
        means = {f"fusion.means.{band}": mean for band, mean in self.means.items()}
        return means | self.plda.arrays("fusion.plda.")

    def settings(self) -> dict[str, Any]:
        return {"embedder": asdict(self.embedder), "weights": dict(self.weights)}

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> "Fusion":
        return cls(
            EmbedderChoice(**settings["embedder"]),
            {band: arrays[f"fusion.means.{band}"] for band in settings["weights"]},
            settings["weights"],
            PLDA(**storage.with_prefix(arrays, "fusion.plda.")),
        )


def fusion_weight(scores: np.ndarray, cosines: np.ndarray, is_target: np.ndarray) -> float:
    """By Fisher's linear discriminant between target and impostor trials. A useless embedder gets about 0."""
    trials = np.stack([scores, cosines], axis=-1)
    spreads = trials[~is_target].std(0) + 1e-12
    targets, impostors = trials[is_target] / spreads, trials[~is_target] / spreads
    covariance = np.cov(targets.T) + np.cov(impostors.T)
    of_scores, of_cosines = np.linalg.lstsq(covariance, targets.mean(0) - impostors.mean(0))[0]
    if of_cosines <= 0:
        return 0.0
    return float(of_cosines / max(of_scores, of_cosines / MOST_WEIGHT) * spreads[0] / spreads[1])
