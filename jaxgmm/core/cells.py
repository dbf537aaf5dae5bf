"""Rows divided among cells: the mixtures that a division suggests, and a way to mend one."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgmm.core.expectation import measure
from jaxgmm.core.maximisation import m_step
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.precision import matmul
from jaxgmm.core.scalings import has_few_columns, whitener
from jaxgmm.core.statistics import Stats

# A column that shows no spread within any cell, and no step, starts with this share of its variance.
POINT_MASS_SHARE = 0.01
REMOTE_ROWS = 32
GATHERING_STEPS = 2


class Cells(NamedTuple):
    labels: Array  # (N,)
    counts: Array  # (K,)
    means: Array  # (K, D)
    variances: Array  # (K, D)
    gaps: Array  # (N, D) from each row's own mean


@dataclass(frozen=True)
class Rows:
    """What a start is made from. The weights are about 1 a row, and rows without any are copies of others.

    Attributes:
        spread: (D,) the columns' variances.
        rounding: (D,) the variances of their rounding.
        coarse: the dtype in which to compare divisions.
    """

    x: Array
    weights: Array
    k: int
    spread: Array
    rounding: Array
    coarse: jnp.dtype

    def cells(self, labels: Array) -> Cells:
        per_cell = partial(jax.ops.segment_sum, segment_ids=labels, num_segments=self.k)
        weights = self.weights[:, None]
        # Measuring from a row of the cell leaves exact zeros where the cell has no spread.
        rows = jax.ops.segment_max(jnp.where(self.weights != 0, jnp.arange(len(labels)), 0), labels, self.k)
        anchors = self.x[jnp.maximum(rows, 0)]
        counts = per_cell(self.weights)
        sizes = jnp.where(counts > 0, counts, 1)[:, None]
        shifts = per_cell(weights * (self.x - anchors[labels])) / sizes
        gaps = self.x - anchors[labels] - shifts[labels]
        return Cells(labels, counts, anchors + shifts, per_cell(weights * gaps**2) / sizes, gaps)

    def _or_point_mass(self, variances: Array) -> Array:
        fallback = jnp.where(self.spread > 0, POINT_MASS_SHARE * self.spread, 1)
        return jnp.where(variances > 0, variances, fallback)

    def statistics(self, cells: Cells, covariance: str) -> Stats:
        typical = self._or_point_mass(_typical_variances(cells) + self.rounding)
        variances = jnp.broadcast_to(typical, cells.means.shape)
        model = in_family(GMM(cells.counts / cells.counts.sum(), cells.means, variances), covariance)
        second, weighted = cells.counts[:, None] * cells.variances, (self.weights[:, None] * cells.gaps).T
        stats = Stats(
            model, jnp.zeros_like(second, shape=()), cells.counts.sum(), cells.counts, 0 * second, second
        )

        def products(cell: Array) -> Array:
            return matmul(jnp.where((cells.labels == cell)[None], weighted, 0), cells.gaps)

        if covariance == "full":
            return stats.replace(full=lax.map(products, jnp.arange(self.k, dtype=jnp.int32)))
        return stats.replace(scatter=matmul(weighted, cells.gaps)) if covariance == "tied" else stats

    def model(self, stats: Stats) -> GMM:
        """The cells' mixture, widened by a row's worth of their typical variance: none begins collapsed."""
        return m_step(stats.widened(stats.model.variances / (stats.counts[:, None] + 1)), self.rounding)

    def cautious_likelihood(self, stats: Stats) -> Array:
        """That of the cells' mixture, too much widened to gain by few rows or by one rounded value."""
        added = self.x.shape[1] if stats.model.covariance == "full" else 1
        widening = (added / (stats.counts + added))[:, None] * stats.model.variances + self.rounding[None]
        return _mean_likelihood(m_step(stats.widened(widening)), self.x, self.weights)

    def pooled(self, cells: Cells) -> tuple[Array, Array, Array]:
        """The likelihood with one covariance for all cells; and the gaps and means, whitened by it.

        No cell can raise it by collapsing. Each row counts as spread over what it was rounded from.
        """
        shares, dims = self.weights / self.weights.sum(), self.x.shape[1]
        variances = self._or_point_mass(
            matmul(cells.counts / cells.counts.sum(), cells.variances) + self.rounding
        )
        scales, blur = lax.rsqrt(variances), self.rounding / variances
        gaps = (cells.gaps * scales[None]).astype(self.coarse)
        means = ((cells.means - cells.means[jnp.argmax(cells.counts)][None]) * scales[None]).astype(
            self.coarse
        )
        shares, blur, log_volume = (a.astype(self.coarse) for a in (shares, blur, jnp.log(scales).sum()))
        if has_few_columns(gaps):
            scarcity = (dims / self.weights.sum().astype(self.coarse)) ** 2
            turn = whitener(matmul((shares[:, None] * gaps).T, gaps) + jnp.diag(blur), scarcity)
            gaps, means, blur = matmul(gaps, turn), matmul(means, turn), matmul(blur, turn**2)
            log_volume += jnp.log(jnp.diagonal(turn)).sum()
        model = GMM((cells.counts / cells.counts.sum()).astype(self.coarse), means, jnp.ones_like(means))
        likelihood = _mean_likelihood(model, gaps + means[cells.labels], shares)
        return (likelihood + log_volume - blur.sum() / 2).astype(self.x.dtype), gaps, means

    def exchanged(self, cells: Cells, gaps: Array, means: Array) -> tuple[Array, Array]:
        """Labels after the two most alike cells merge and remote rows get the spare one; and how many do.

        k-means would rather halve a large cluster than give a cell to a rare one.
        """
        counts, weights = cells.counts.astype(gaps.dtype), self.weights.astype(gaps.dtype)
        lengths = (means**2).sum(1)
        apart = jnp.maximum(lengths[:, None] + lengths[None] - 2 * matmul(means, means.T), 0)
        ward = apart * counts[:, None] * counts[None] / jnp.maximum(counts[:, None] + counts[None], 1e-9)
        slots = jnp.arange(self.k, dtype=jnp.int32)
        pair = jnp.argmin(jnp.where(slots[:, None] < slots[None], ward, jnp.inf)).astype(jnp.int32)
        kept, spare = pair // self.k, pair % self.k

        rows, own = gaps + means[cells.labels], jnp.where(weights != 0, (gaps**2).sum(1), 0)

        def gains(centre: Array) -> Array:
            return jnp.maximum(own - ((rows - centre[None]) ** 2).sum(1), 0)

        def gather(_: Array, centre: Array) -> Array:
            taken = jnp.where(gains(centre) > 0, weights, 0)
            return matmul(taken, rows) / jnp.maximum(taken.sum(), 1e-9)

        remote = rows[lax.top_k(own, min(REMOTE_ROWS, len(own)))[1]]
        seed = remote[jnp.argmax(lax.map(lambda centre: matmul(weights, gains(centre)), remote))]
        taken = gains(lax.fori_loop(0, GATHERING_STEPS, gather, seed)) > 0
        return jnp.where(taken, spare, jnp.where(cells.labels == spare, kept, cells.labels)), taken.sum()


def _typical_variances(cells: Cells) -> Array:
    """(D,) the geometric mean over cells that have any spread: one wide cell would rule the plain mean."""
    shares = jnp.where(cells.variances > 0, cells.counts[:, None], 0)
    totals = shares.sum(0)
    logs = (shares * jnp.log(jnp.where(cells.variances > 0, cells.variances, 1))).sum(0)
    return jnp.where(totals > 0, jnp.exp(logs / jnp.where(totals > 0, totals, 1)), 0)


def _mean_likelihood(model: GMM, x: Array, weights: Array) -> Array:
    sums = measure(model, x, weights, None)
    return sums.total_log_likelihood / sums.total_weight
