"""Scoring against a background model (Reynolds, Quatieri and Dunn, 2000)."""

from dataclasses import dataclass

import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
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

    eager = True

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
        own = backend.vmap(lambda model: _log_prob_among(model, x, best), models)
        return _mean(own - _log_prob_among(background, x, best)[None], shares)


def _mean(ratios: Array, shares: Array) -> Array:
    return backend.namespace(ratios).where(shares[None] != 0, ratios * shares[None], 0).sum(1)


def _pooled_ratios(models: GMM, x: Array, shares: Array, background: GMM, best: Array) -> Array:
    """With one component a frame, the ratio depends only on sums, which all the models share."""
    xp = models.xp
    offsets = xp.where(shares[:, None] != 0, x - background.means[best], 0)
    counts, first, second = (
        backend.segment_sum(values * shares[:, None], best, background.num_components)[None]
        for values in (xp.ones_like(x[:, :1]), offsets, offsets**2)
    )
    shifts, narrowing = models.means - background.means[None], background.variances[None] / models.variances
    moved = shifts * (first - 0.5 * counts * shifts) / models.variances
    narrowed = 0.5 * counts * xp.log(narrowing) - (0.5 * second / background.variances[None]) * (
        narrowing - 1
    )
    odds = xp.where(counts[..., 0] != 0, models.weights / background.weights[None], 1)
    return (moved + narrowed).sum((1, 2)) + (counts[..., 0] * xp.log(odds)).sum(1)


def _best(log_probs: Array, top: int) -> Array:
    # Ranking needs no more than float32, the only type for which a CPU's top_k does not sort every row.
    return backend.top_k(log_probs.astype(np.float32), top)


def _log_prob_among(model: GMM, x: Array, chosen: Array) -> Array:
    """(N,) each row's log-density under its own ``chosen`` (N, top) components."""
    xp, offsets = model.xp, x[:, None] - model.means[chosen]
    constants = xp.log(model.weights) - 0.5 * xp.log(2 * np.pi * model.variances).sum(-1)
    if model.axes is not None:
        constants += xp.linalg.slogdet(model.axes)[1]
        if model.family.own_axes:
            offsets = backend.matmul(offsets[:, :, None], model.axes[chosen])[:, :, 0]
        else:
            offsets = backend.matmul(offsets, model.axes[None])
    terms = constants[chosen] - 0.5 * (offsets**2 * (1 / model.variances)[chosen]).sum(-1)
    top = terms.max(1)
    return top + xp.log(xp.exp(terms - top[:, None]).sum(1))


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("ratio", Ratio)
