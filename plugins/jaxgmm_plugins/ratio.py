"""Likelihood-ratio scoring against a universal background model (UBM)."""

from dataclasses import dataclass

import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._options import at_least


@dataclass(frozen=True)
class Ratio(jaxgmm.Scorer):
    r"""The mean log-likelihood ratio of each model to the background model that it was adapted from.

    With frame weights :math:`w_n` and a universal background model (UBM), model :math:`s` scores

    .. math:: \Lambda_s = \frac{\sum_n w_n (\log p_s(x_n) - \log p_\text{UBM}(x_n))}{\sum_n w_n}.

    Attributes:
        top: both densities sum over only this many components: the UBM's likeliest for each frame. A model's
            cost then does not grow with its size; nor, with 1 and diagonal covariances, with the number of
            frames. Models that were not adapted from the UBM need all their components.

    Example:
        >>> ubm = jaxgmm.GMM([0.5, 0.5], [[-5.0], [5.0]], [[1.0], [1.0]])
        >>> models = [ubm.replace(means=ubm.means + shift) for shift in (-1.0, 1.0)]
        >>> print(jaxgmm.score(models, [[-4.0], [6.0]], "ratio", background=ubm).round(2))
        [-1.5  0.5]

    References:
        Reynolds, Quatieri and Dunn, "Speaker verification using adapted Gaussian mixture models", 2000.
    """

    top: int = 5

    eager = True

    def __post_init__(self) -> None:
        at_least(self, top=1)

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        if background is None:
            raise ValueError(f"the {type(self).__name__.lower()} scorer needs a background model")
        proportions = weights / weights.sum()
        if self.top >= max(background.num_components, models.num_components):
            log_ratios = jaxgmm.log_prob(models, x) - jaxgmm.log_prob(background, x)[None]
            return _mean_over_frames(log_ratios, proportions)
        if models.num_components != background.num_components:
            raise ValueError(
                f"the models have {models.num_components} components and the background has "
                f"{background.num_components}: adapt them from it, or set top to the larger number"
            )
        top_components = _top_components(background, x, self.top)
        if self.top == 1 and models.is_diagonal and background.is_diagonal:
            return _ratios_from_statistics(models, x, proportions, background, top_components[:, 0])
        under_models = backend.vmap(lambda model: _log_prob_among(model, x, top_components), models)
        under_background = _log_prob_among(background, x, top_components)
        return _mean_over_frames(under_models - under_background[None], proportions)


def _mean_over_frames(log_ratios: Array, proportions: Array) -> Array:
    """(S,) the weighted mean of (S, N). Padding is masked, since its values may not be finite."""
    xp = backend.namespace(log_ratios)
    return xp.where(proportions[None] != 0, log_ratios * proportions[None], 0).sum(1)


def _ratios_from_statistics(
    models: GMM, x: Array, proportions: Array, background: GMM, assignments: Array
) -> Array:
    """(S,) the scores of diagonal models when each frame is assigned to one component.

    They then depend on the frames only through sufficient statistics, which all the models share.
    """
    xp = models.xp

    def sum_by_component(values: Array) -> Array:
        weighted = values * proportions[:, None]
        return backend.segment_sum(weighted, assignments, background.num_components)[None]

    residuals = xp.where(proportions[:, None] != 0, x - background.means[assignments], 0)
    counts = sum_by_component(xp.ones_like(x[:, :1]))
    first = sum_by_component(residuals)
    second = sum_by_component(residuals**2)

    offsets = models.means - background.means[None]
    mean_terms = offsets * (first - 0.5 * counts * offsets) / models.variances

    precision_ratios = background.variances[None] / models.variances
    half_distances = 0.5 * second / background.variances[None]
    variance_terms = 0.5 * counts * xp.log(precision_ratios) - half_distances * (precision_ratios - 1)

    weight_ratios = xp.where(counts[..., 0] != 0, models.weights / background.weights[None], 1)
    weight_terms = counts[..., 0] * xp.log(weight_ratios)
    return (mean_terms + variance_terms).sum((1, 2)) + weight_terms.sum(1)


def _top_components(background: GMM, x: Array, top: int) -> Array:
    """(N, top) the indices of each frame's likeliest components."""
    log_joint = jaxgmm.component_log_probs(background, x)
    # Ranking needs no more than float32, the only type for which a CPU's top_k does not sort every row.
    return backend.top_k(log_joint.astype(np.float32), top)


def _log_prob_among(model: GMM, x: Array, components: Array) -> Array:
    """(N,) each frame's log-density, summed over only its own (N, top) ``components``."""
    xp = model.xp
    if model.loadings is not None:  # gathering each frame's loadings would cost more than evaluating them all
        return _log_sum_exp(xp.take_along_axis(jaxgmm.component_log_probs(model, x), components, 1))
    residuals = x[:, None] - model.means[components]
    log_normalisers = xp.log(model.weights) - 0.5 * xp.log(2 * np.pi * model.variances).sum(-1)
    if model.axes is not None:
        log_normalisers += xp.linalg.slogdet(model.axes)[1]
        if model.family.own_axes:
            residuals = backend.matmul(residuals[:, :, None], model.axes[components])[:, :, 0]
        else:
            residuals = backend.matmul(residuals, model.axes[None])
    precisions = 1 / model.variances
    squared_distances = (residuals**2 * precisions[components]).sum(-1)
    return _log_sum_exp(log_normalisers[components] - 0.5 * squared_distances)


def _log_sum_exp(log_joint: Array) -> Array:
    xp = backend.namespace(log_joint)
    largest = log_joint.max(1)
    return largest + xp.log(xp.exp(log_joint - largest[:, None]).sum(1))


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("ratio", Ratio)
