"""Scoring against a background model (Reynolds, Quatieri and Dunn, 2000)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxgmm
from jaxgmm import GMM
from jaxgmm_plugins._options import at_least


@dataclass(frozen=True)
class Ratio(jaxgmm.Scorer):
    """The mean log-likelihood ratio of each model to the background that it was adapted from.

    Attributes:
        top: both likelihoods sum only each frame's best few background components, so a model's cost does
            not grow with its size; with 1, nor with the number of frames. Models that were not adapted from
            the background need all components.
    """

    top: int = 5

    def __post_init__(self) -> None:
        at_least(self, top=1)

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        if background is None:
            raise ValueError(f"the {type(self).__name__.lower()} scorer needs a background model")
        shares = weights / weights.sum()
        if self.top >= max(background.num_components, models.num_components):
            return _mean(jaxgmm.log_prob(models, x) - jaxgmm.log_prob(background, x)[None], shares)
        if models.num_components != background.num_components:
            raise ValueError(
                f"the models have {models.num_components} components and the background has "
                f"{background.num_components}: adapt them from it, or set top to the larger number"
            )
        best = _best(jaxgmm.component_log_probs(background, x), self.top)
        if self.top == 1 and models.axes is None and background.axes is None:
            return _pooled_ratios(models, x, shares, background, best[:, 0])
        own = jax.vmap(_log_prob_among, (0, None, None))(models, x, best)
        return _mean(own - _log_prob_among(background, x, best)[None], shares)


def _mean(ratios: Array, shares: Array) -> Array:
    return jnp.where(shares[None] != 0, ratios * shares[None], 0).sum(1)


def _pooled_ratios(models: GMM, x: Array, shares: Array, background: GMM, best: Array) -> Array:
    """With one component a frame, the ratio depends only on sums, which all the models share."""
    offsets = jnp.where(shares[:, None] != 0, x - background.means[best], 0)
    counts, first, second = (
        jax.ops.segment_sum(values * shares[:, None], best, background.num_components)
        for values in (jnp.ones_like(x[:, :1]), offsets, offsets**2)
    )

    def ratio(model: GMM) -> Array:
        shifts, precisions = model.means - background.means, 1 / model.variances
        moved = (shifts * (first - 0.5 * counts * shifts) * precisions).sum()
        narrowed = counts * jnp.log(background.variances * precisions)
        narrowed -= second * (precisions - 1 / background.variances)
        odds = jnp.where(counts[:, 0] != 0, model.weights / background.weights, 1)
        return moved + 0.5 * narrowed.sum() + (counts[:, 0] * jnp.log(odds)).sum()

    return jax.vmap(ratio)(models)


def _best(log_probs: Array, top: int) -> Array:
    # Ranking needs no more than float32, the only type for which a CPU's top_k does not sort every row.
    return lax.top_k(log_probs.astype(jnp.float32), top)[1]


def _log_prob_among(model: GMM, x: Array, chosen: Array) -> Array:
    """(N,) each row's log-density under its own ``chosen`` (N, top) components."""
    offsets = x[:, None] - model.means[chosen]
    constants = jnp.log(model.weights) - 0.5 * jnp.log(2 * jnp.pi * model.variances).sum(-1)
    if model.axes is not None:
        constants += jnp.linalg.slogdet(model.axes)[1]
        if model.covariance == "full":
            offsets = jnp.einsum("ntd,ntde->nte", offsets, model.axes[chosen], precision="highest")
        else:
            offsets = jnp.matmul(offsets, model.axes, precision="highest")
    distances = (offsets**2 * (1 / model.variances)[chosen]).sum(-1)
    return jax.nn.logsumexp(constants[chosen] - 0.5 * distances, axis=-1)


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("ratio", Ratio)
