"""A hard partition of the rows: its clusters' moments, and the mixtures that they give."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.components import reseed
from jaxgmm.core.families import Family, family_named
from jaxgmm.core.init.scalings import has_few_columns, whitener
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, assemble, in_family
from jaxgmm.core.population import evaluate_population
from jaxgmm.core.spacing import column_moments, rounding_variances, weighted_rows
from jaxgmm.core.statistics import Stats
from jaxgmm.runtime import arrays
from jaxgmm.runtime.arrays import matmul, namespace, segment_max, segment_sum
from jaxgmm.runtime.linalg import outer, squared_norms

MANY_CLUSTERS = 20


class Clusters(NamedTuple):
    labels: Array  # (N,)
    counts: Array  # (K,)
    means: Array  # (K, D)
    variances: Array  # (K, D)
    residuals: Array  # (N, D) from each row's own mean


class TiedFit(NamedTuple):
    """Clusters under one shared covariance.

    Attributes:
        log_likelihood: the mean over the rows.
        whitening: (D, D) to coordinates where that covariance is the identity; (D,) if it is diagonal.
    """

    log_likelihood: Array
    whitening: Array

    def whitened(self, vectors: Array) -> Array:
        is_matrix = self.whitening.ndim == 2
        return matmul(vectors, self.whitening) if is_matrix else vectors * self.whitening[None]


@dataclass(frozen=True)
class Rows:
    """The rows to be partitioned into ``k`` clusters.

    Attributes:
        x: (N, D). Rows without weight are copies of others.
        weights: (N,) about 1 each, so that counts are in rows.
        means: (D,) of the columns.
        variances: (D,) of the columns.
        rounding: (D,) the variances of their rounding errors.
    """

    x: Array
    weights: Array
    k: int
    means: Array
    variances: Array
    rounding: Array

    @classmethod
    def of(cls, x: Array, weights: Array, resolutions: Array, k: int) -> "Rows":
        weights = weights * ((weights != 0).sum().astype(x.dtype) / weights.sum())
        x = weighted_rows(x, weights)
        means, variances = column_moments(x, weights)
        return cls(x, weights, k, means, variances, rounding_variances(resolutions, variances))

    def clusters(self, labels: Array) -> Clusters:
        xp, weighted_sums = namespace(self.x), self._sums_by(labels)
        counts = weighted_sums(xp.ones_like(self.x[:, :1]))
        divisors = xp.where(counts > 0, counts, 1)
        # Measuring from one of a cluster's own rows leaves exact zeros in a column where it is constant.
        positions = xp.where(self.weights != 0, xp.arange(len(labels)), 0)
        anchors = self.x[segment_max(positions, labels, self.k)]
        offsets = self.x - anchors.take(labels, 0)
        shifts = weighted_sums(offsets) / divisors
        residuals = offsets - shifts.take(labels, 0)
        variances = weighted_sums(residuals * residuals) / divisors
        return Clusters(labels, counts[:, 0], anchors + shifts, variances, residuals)

    def means_by(self, labels: Array, values: Array) -> Array:
        """(K, D) each cluster's mean of the (N, D) values."""
        xp, weighted_sums = namespace(self.x), self._sums_by(labels)
        counts = weighted_sums(xp.ones_like(values[:, :1]))
        return weighted_sums(values) / xp.where(counts > 0, counts, 1)

    def _sums_by(self, labels: Array) -> Callable[[Array], Array]:
        """From (N, D) values to each cluster's weighted sum. For a few clusters, a product is quickest."""
        if self.k > MANY_CLUSTERS:
            return lambda values: segment_sum(self.weights[:, None] * values, labels, self.k)
        xp = namespace(self.x)
        is_member = labels[None] == xp.arange(self.k, dtype=labels.dtype)[:, None]
        return partial(matmul, is_member.astype(self.x.dtype) * self.weights[None])

    def mixture(self, clusters: Clusters, covariance: str) -> GMM:
        """The clusters as components. Each gains a row of typical variance, so that none is degenerate."""
        family = family_named(covariance)
        stats = self._statistics(clusters, family_named("diag") if family.learnt_axes else family)
        prior = stats.model.variances / (stats.counts[:, None] + 1)
        return in_family(reseed(m_step(stats.with_noise(prior), self.rounding)), covariance)

    def regularised_log_likelihood(self, clusters: Clusters, family: Family) -> Array:
        """That of the clusters' mixture, too wide to gain by a few rows or by one rounded value."""
        stats = self._statistics(clusters, family)
        prior_rows = self.x.shape[1] if family.own_axes else 1
        prior = (prior_rows / (stats.counts + prior_rows))[:, None] * stats.model.variances
        model = m_step(stats.with_noise(prior + self.rounding[None]))
        return evaluate_population(model, self.x, self.weights)

    def tied_fit(self, clusters: Clusters) -> TiedFit:
        """Each row counts as spread over the interval that it was rounded from."""
        xp, dims, total = namespace(self.x), self.x.shape[1], clusters.counts.sum()
        mixing_weights = clusters.counts / total
        variances = self._positive(matmul(mixing_weights, clusters.variances) + self.rounding)
        scales = variances**-0.5
        if has_few_columns(self.x):
            scatter = matmul(self.weights[None] * clusters.residuals.T, clusters.residuals)
            correlation = (scatter / total + xp.diag(self.rounding)) * outer(scales, scales)
            whitening = scales[:, None] * whitener(correlation, ridge=(dims / total) ** 2)
            model = assemble(mixing_weights, clusters.means, xp.ones_like(clusters.means), whitening, "tied")
            rounding_loss = matmul(self.rounding, whitening**2).sum() / 2
        else:
            whitening, rounding_loss = scales, matmul(self.rounding, scales**2) / 2
            model = assemble(mixing_weights, clusters.means, xp.broadcast_to(variances, clusters.means.shape))
        return TiedFit(evaluate_population(model, self.x, self.weights) - rounding_loss, whitening)

    def overfitted_share(self, clusters: Clusters) -> Array:
        """The share of the weight that is nearest its cluster only because it helped to place the centre."""
        xp, labels = namespace(self.x), clusters.labels
        scales = self._positive(matmul(clusters.counts / clusters.counts.sum(), clusters.variances)) ** -0.5
        means = (clusters.means - self.means[None]) * scales[None]
        residuals = clusters.residuals * scales[None]
        own, z = squared_norms(residuals), residuals + means.take(labels, 0)
        distances = squared_norms(z)[:, None] + squared_norms(means)[None] - 2 * matmul(z, means.T)
        is_other = (labels[:, None] != xp.arange(self.k)[None]) & (clusters.counts > 0)[None]
        nearest_other = xp.where(is_other, distances, np.inf).min(1)
        # Without the row, its centre would lie farther from it by one over this.
        others_share = 1 - self.weights / clusters.counts[labels]
        would_leave = (own <= nearest_other) & (own >= others_share**2 * nearest_other)
        return matmul(would_leave.astype(self.x.dtype), self.weights) / self.weights.sum()

    def _statistics(self, clusters: Clusters, family: Family) -> Stats:
        """The sufficient statistics of the hard assignments. Their model has the typical variances."""
        xp, counts = namespace(self.x), clusters.counts
        typical = self._positive(_typical_variances(clusters) + self.rounding)
        model = assemble(
            counts / counts.sum(), clusters.means, xp.broadcast_to(typical, clusters.means.shape)
        )
        second = counts[:, None] * clusters.variances
        stats = Stats(
            model=in_family(model, family.name),
            total_log_likelihood=xp.zeros_like(second, shape=()),
            total_weight=counts.sum(),
            counts=counts,
            first=xp.zeros_like(second),
            second=second,
        )
        if family.moments == "diagonal":
            return stats
        weighted = (self.weights[:, None] * clusters.residuals).T
        if family.moments == "scatter":
            return stats.replace(scatter=matmul(weighted, clusters.residuals))

        def scatter_of(label: Array) -> Array:
            return matmul(xp.where((clusters.labels == label)[None], weighted, 0), clusters.residuals)

        return stats.replace(full=arrays.map(scatter_of, xp.arange(self.k, dtype=np.int32)))

    def _positive(self, variances: Array) -> Array:
        """In place of a variance of zero, the whole column's; or 1, if the column is constant."""
        xp = namespace(self.x)
        fallback = xp.where(self.variances > 0, self.variances, 1)
        return xp.where(variances > 0, variances, fallback)


def _typical_variances(clusters: Clusters) -> Array:
    """(D,) the geometric mean over the clusters that vary: one wide cluster would rule the plain mean."""
    xp, varies = namespace(clusters.counts), clusters.variances > 0
    counts = xp.where(varies, clusters.counts[:, None], 0)
    totals = counts.sum(0)
    log_sums = (counts * xp.log(xp.where(varies, clusters.variances, 1))).sum(0)
    return xp.where(totals > 0, xp.exp(log_sums / xp.where(totals > 0, totals, 1)), 0)
