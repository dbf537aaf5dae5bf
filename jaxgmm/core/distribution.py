"""Expectations under a whole mixture: its moments, and its divergence from another."""

from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.densities import log_prob
from jaxgmm.core.geometry import inverse_axes, matrix_along_axes, weighted_mean
from jaxgmm.core.model import GMM
from jaxgmm.core.sampling import sample_components
from jaxgmm.runtime import random
from jaxgmm.runtime.arrays import matmul, vmap
from jaxgmm.runtime.dispatch import jitted

KL_ROWS = 10_000


@jitted()
def moments(model: GMM) -> tuple[Array, Array]:
    r"""The mean and the covariance of the whole mixture.

    .. math:: \mu = \sum_k \pi_k \mu_k, \quad
        \Sigma = \sum_k \pi_k \left( \Sigma_k + (\mu_k - \mu)(\mu_k - \mu)^T \right).

    Args:
        model: one model, or a stack or list of S; the results then have a leading axis of S.

    Returns:
        The (D,) mean and the (D, D) covariance.

    Example:
        >>> mean, covariance = jaxgmm.moments(jaxgmm.GMM([0.5, 0.5], [[0.0], [4.0]], [[1.0], [1.0]]))
        >>> print(mean, covariance)
        [2.] [[5.]]
    """
    weights = model.weights[..., None]
    mean = weighted_mean(model, model.means)
    residuals = model.means - mean
    between = matmul(residuals.mT, weights * residuals)

    # Components that share their axes are pooled first, which spares a matrix for each.
    variances = weights * model.variances if model.family.own_axes else weighted_mean(model, model.variances)
    to_columns = None if model.axes is None else inverse_axes(model)
    covariance = between + matrix_along_axes(to_columns, variances).sum(-3)
    if model.loadings is not None:
        factors = (weights[..., None] * model.loadings).mT.reshape(
            *model.means.shape[:-2], -1, model.means.shape[-1]
        )
        covariance += matmul(factors.mT, model.loadings.mT.reshape(factors.shape))
    return mean[..., 0, :], (covariance + covariance.mT) / 2


def kl_divergence(key: Any, model: GMM, other: GMM, n: int = KL_ROWS) -> Array:
    r"""A Monte Carlo estimate of the Kullback-Leibler divergence KL(model || other), in nats.

    The sample is stratified: each component k of the model p gives M reparameterised rows :math:`x_{km}`.

    .. math:: \mathrm{KL}(p \| q) \approx \sum_k \frac{\pi_k}{M} \sum_m \log \frac{p(x_{km})}{q(x_{km})}

    So the estimate is unbiased, as is its gradient by every parameter of both models, the weights too. For
    models that are nearly equal it may be negative.

    Args:
        key: an integer or a JAX key.
        model: p, one model, or a stack or list of S. These draw independently.
        other: q, over the same columns: one model, or a stack or list of S. Two stacks are paired.
        n: the number of rows, which is rounded up to a multiple of K. It is static under ``jit``.

    Returns:
        A scalar, or (S,) if either is a stack.

    Example:
        >>> model, other = (jaxgmm.GMM([1.0], [[mean]], [[1.0]]) for mean in (0.0, 1.0))
        >>> round(float(jaxgmm.kl_divergence(0, model, other)), 1)
        0.5
    """
    if model.is_stack:
        keys = random.split(key, len(model.means))
        if other.is_stack:
            return vmap(lambda key, p, q: kl_divergence(key, p, q, n), keys, model, other)
        return vmap(lambda key, p: kl_divergence(key, p, other, n), keys, model)
    k = model.num_components
    each = -(-n // k)
    components = model.xp.repeat(model.xp.arange(k, dtype=np.int32), each)
    rows = sample_components(key, model, components)

    own, others = log_prob(model, rows), log_prob(other, rows)
    log_ratios = (own[None] if other.is_stack else own) - others
    by_component = log_ratios.reshape(*others.shape[:-1], k, each).mean(-1)
    return matmul(by_component, model.weights)
