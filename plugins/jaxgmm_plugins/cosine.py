"""Cosine scoring of mean supervectors."""

from dataclasses import dataclass

from jax import Array

import jaxgmm
from jaxgmm import GMM, Stats, backend
from jaxgmm_plugins._axes import as_stack

DAMPING = 0.75  # first-order statistics are divided by this power of the count, so no one long sound decides
FEW_FRAMES = 2  # added to each count, since the mean of fewer is mostly noise


@dataclass(frozen=True)
class Cosine(jaxgmm.LinearScorer):
    r"""The cosine similarity between each model's mean supervector and that of the frames.

    Both supervectors are offsets from the universal background model (UBM), which has means :math:`m_k` and
    standard deviations :math:`\sigma_k`. For a model with weights :math:`\pi_k` and means :math:`\mu_k`, and
    frames with counts :math:`N_k` and centred first-order statistics :math:`F_k` under the UBM, they stack

    .. math:: \pi_k^{1/4} \frac{\mu_k - m_k}{\sigma_k} \quad \text{and} \quad
        \frac{F_k}{(N_k + 2)^{3/4} \sigma_k}

    over the components, along the UBM's axes. Noise and reverberation shorten the frames' supervector more
    than they rotate it, so the cosine suffers less than a likelihood ratio. Dehak and others take the cosine
    of i-vectors; here there is no such projection. There are no options.

    Example:
        >>> ubm = jaxgmm.GMM([0.5, 0.5], [[-5.0], [5.0]], [[1.0], [1.0]])
        >>> models = [ubm.replace(means=ubm.means + shift) for shift in (-1.0, 1.0)]
        >>> print(jaxgmm.score(models, [[-4.0], [6.0]], "cosine", background=ubm).round(2))
        [-1.  1.]

    References:
        Dehak, Kenny, Dehak, Dumouchel and Ouellet, "Front-end factor analysis for speaker verification",
        2011.
    """

    eager = True

    def model_vectors(self, models: GMM, background: GMM) -> Array:
        if background.loadings is not None:
            raise ValueError("the cosine scorer cannot take a low-rank background; use ratio")
        offsets = models.means - background.means[None]
        if background.axes is not None:
            axes = as_stack(background.axes)[None]
            offsets = backend.matmul(offsets[:, :, None], axes)[:, :, 0]
        whitened = offsets * background.variances[None] ** -0.5
        weighted = whitened * models.weights[..., None] ** (1 - DAMPING)
        supervectors = weighted.reshape(len(weighted), -1)
        return _unit_length(supervectors)

    def stats_vector(self, stats: Stats) -> Array:
        count_factors = (stats.counts[:, None] + FEW_FRAMES) ** -DAMPING
        scales = count_factors * stats.model.variances**-0.5
        supervector = (stats.first * scales).reshape(-1)
        return _unit_length(supervector)


def _unit_length(vectors: Array) -> Array:
    squared_norms = (vectors**2).sum(-1, keepdims=True)
    return vectors * (squared_norms + 1e-20) ** -0.5  # a zero vector stays zero


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("cosine", Cosine)
