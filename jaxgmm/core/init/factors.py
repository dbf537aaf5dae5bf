"""Initial low-rank models, from a partition of the rows."""

import math

import numpy as np
from jax import Array

from jaxgmm.core.components import reseed
from jaxgmm.core.densities import predict
from jaxgmm.core.e_step import e_step
from jaxgmm.core.init.clusters import Clusters, Rows
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM
from jaxgmm.runtime.arrays import namespace, segment_sum, while_loop
from jaxgmm.runtime.random import uniform

FIRST_RANK, MOST_STEPS = 4, 30
SETTLED = 1e-3  # the gain in log-likelihood a step, for each column
NEW_FACTORS = 0.1  # their length, as a fraction of a sketch's; at full length, fits take a fifth more steps


def sketched(rows: Rows, clusters: Clusters, rank: int) -> GMM:
    """The clusters as components, with half of their variance in the factors and half in the noise."""
    diagonal, loadings = rows.mixture(clusters, "diag"), _sketches(rows, clusters, rank) / math.sqrt(2)
    return diagonal.replace(variances=diagonal.variances / 2, loadings=loadings, covariance="low-rank")


def grown(rows: Rows, clusters: Clusters, rank: int) -> GMM:
    """After some steps of EM with only a few factors.

    A component with many factors can explain whatever rows it was given, so EM would move none of them. With
    few, it finds the clusters that differ in their subspaces, which k-means cannot see.
    """
    if rank <= FIRST_RANK or rows.k == 1:
        return sketched(rows, clusters, rank)
    xp, first = namespace(rows.x), sketched(rows, clusters, FIRST_RANK)
    typical = first.variances

    def step(state: tuple[GMM, Array, Array, Array]) -> tuple[GMM, Array, Array, Array]:
        model, likelihood, _, steps = state
        stats = e_step(model, rows.x, rows.weights)
        regularised = stats.with_noise(typical / (stats.counts[:, None] + 1))  # by one row, as at first
        return reseed(m_step(regularised)), stats.log_likelihood, stats.log_likelihood - likelihood, steps + 1

    def goes_on(state: tuple[GMM, Array, Array, Array]) -> Array:
        _, _, gain, steps = state
        return (gain > SETTLED * rows.x.shape[1]) & (steps < MOST_STEPS)

    zero = 0 * rows.weights.sum()
    model = while_loop(goes_on, step, (first, zero - np.inf, zero + np.inf, xp.zeros((), np.int32)))[0]
    further = NEW_FACTORS * _sketches(rows, rows.clusters(predict(model, rows.x)), rank - FIRST_RANK)
    return model.replace(loadings=xp.concatenate([model.loadings, further], axis=-1))


def _sketches(rows: Rows, clusters: Clusters, rank: int) -> Array:
    """(K, D, R) matrices W whose ``W @ W.T`` is on average each cluster's covariance.

    Each residual goes to one of its cluster's factors, with a random sign. EM then refines them as the power
    method would. It cannot revive a factor that is all zeros, so each also gains a row from the whole table.
    """
    xp, (count, dims) = namespace(rows.x), rows.x.shape
    signs = np.where(uniform(np.zeros(2, np.uint32), (count,)) < 0.5, -1, 1).astype(rows.x.dtype)
    places = clusters.labels * rank + xp.arange(count, dtype=clusters.labels.dtype) % rank
    signed = (signs * xp.sqrt(rows.weights))[:, None] * clusters.residuals
    sums = segment_sum(signed, places, rows.k * rank).reshape(rows.k, rank, dims)
    pooled = sums.sum(0, keepdims=True) / xp.sqrt(rows.weights.sum())
    return ((sums + pooled) / xp.sqrt(clusters.counts + 1)[:, None, None]).mT
