"""Scoring by the direction in which the background's means move (after Dehak and others, 2011)."""

from dataclasses import dataclass

from jax import Array

import jaxgmm
from jaxgmm import GMM, Stats, backend

DAMPING = 0.75  # a component's sum is divided by this power of its count, so that no one long sound decides
FEW_FRAMES = 2  # added to each count, since the mean of fewer is mostly noise


@dataclass(frozen=True)
class Cosine(jaxgmm.LinearScorer):
    """The cosine between a model's offsets from the background's means and those of the frames.

    Noise and echo shorten the frames' offsets more than they turn them, so it suffers less than a ratio.
    """

    eager = True

    def model_vectors(self, models: GMM, background: GMM) -> Array:
        offsets = models.means - background.means[None]
        if background.axes is not None:  # shared by the components, or one each
            axes = background.axes.reshape(1, -1, *background.axes.shape[-2:])
            offsets = backend.matmul(offsets[:, :, None], axes)[:, :, 0]
        weighted = offsets * background.variances[None] ** -0.5 * models.weights[..., None] ** (1 - DAMPING)
        return _unit(weighted.reshape(len(weighted), -1))

    def stats_vector(self, stats: Stats) -> Array:
        scales = (stats.counts[:, None] + FEW_FRAMES) ** -DAMPING * stats.model.variances**-0.5
        return _unit((stats.first * scales).reshape(-1))


def _unit(vectors: Array) -> Array:
    return vectors * ((vectors**2).sum(-1, keepdims=True) + 1e-20) ** -0.5


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("cosine", Cosine)
