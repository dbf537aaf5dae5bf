"""Rows divided among cells: the mixtures that a division suggests, and a way to mend one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.families import Family
from jaxgmm.core.init.scalings import has_few_columns, whitener
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, assemble, in_family
from jaxgmm.core.population import evaluate_population
from jaxgmm.core.statistics import Stats
from jaxgmm.runtime import arrays
from jaxgmm.runtime.arrays import fori_loop, matmul, namespace, segment_sum, top_k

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
        means: (D,) the columns' means.
        spread: (D,) their variances.
        rounding: (D,) the variances of their rounding.
    """

    x: Array
    weights: Array
    k: int
    means: Array
    spread: Array
    rounding: Array

    def cells(self, labels: Array) -> Cells:
        xp = namespace(self.x)
        weights, last = self.weights[:, None], xp.where(self.weights != 0, xp.arange(len(labels)), 0)
        # Measuring from a row of the cell leaves exact zeros where the cell has no spread.
        anchors = self.x[arrays.segment_max(last, labels, self.k)]
        counts, gaps = segment_sum(self.weights, labels, self.k), self.x - anchors[labels]
        sizes = xp.where(counts > 0, counts, 1)[:, None]
        shifts = segment_sum(weights * gaps, labels, self.k) / sizes
        gaps = gaps - shifts[labels]
        return Cells(
            labels, counts, anchors + shifts, segment_sum(weights * gaps**2, labels, self.k) / sizes, gaps
        )

    def _or_point_mass(self, variances: Array) -> Array:
        xp = namespace(self.x)
        fallback = xp.where(self.spread > 0, POINT_MASS_SHARE * self.spread, 1)
        return xp.where(variances > 0, variances, fallback)

    def statistics(self, cells: Cells, family: Family) -> Stats:
        xp = namespace(self.x)
        typical = self._or_point_mass(_typical_variances(cells) + self.rounding)
        variances = xp.broadcast_to(typical, cells.means.shape)
        model = in_family(assemble(cells.counts / cells.counts.sum(), cells.means, variances), family.name)
        second, weighted = cells.counts[:, None] * cells.variances, (self.weights[:, None] * cells.gaps).T
        stats = Stats(
            model, xp.zeros_like(second, shape=()), cells.counts.sum(), cells.counts, 0 * second, second
        )

        def products(cell: Array) -> Array:
            return matmul(xp.where((cells.labels == cell)[None], weighted, 0), cells.gaps)

        if family.moments == "full":
            return stats.replace(full=arrays.map(products, xp.arange(self.k, dtype=np.int32)))
        return stats.replace(scatter=matmul(weighted, cells.gaps)) if family.moments == "scatter" else stats

    def model(self, stats: Stats) -> GMM:
        """The cells' mixture, widened by a row's worth of their typical variance: none begins collapsed."""
        return m_step(stats.widened(stats.model.variances / (stats.counts[:, None] + 1)), self.rounding)

    def cautious_likelihood(self, stats: Stats) -> Array:
        """That of the cells' mixture, too much widened to gain by few rows or by one rounded value."""
        added = self.x.shape[1] if stats.model.family.own_axes else 1
        widening = (added / (stats.counts + added))[:, None] * stats.model.variances + self.rounding[None]
        return evaluate_population(m_step(stats.widened(widening)), self.x, self.weights)

    def pooled(self, cells: Cells) -> tuple[Array, Array, Array]:
        """The likelihood with one covariance for all cells; and the gaps and means, whitened by it.

        No cell can raise it by collapsing. Each row counts as spread over what it was rounded from.
        """
        xp = namespace(self.x)
        shares, dims = self.weights / self.weights.sum(), self.x.shape[1]
        variances = self._or_point_mass(
            matmul(cells.counts / cells.counts.sum(), cells.variances) + self.rounding
        )
        scales, blur = variances[None] ** -0.5, self.rounding / variances
        gaps, means = cells.gaps * scales, (cells.means - cells.means[cells.counts.argmax()][None]) * scales
        log_volume = xp.log(scales).sum()
        if has_few_columns(gaps):
            scarcity = (dims / self.weights.sum()) ** 2
            turn = whitener(matmul((shares[:, None] * gaps).T, gaps) + xp.diag(blur), scarcity)
            gaps, means, blur = matmul(gaps, turn), matmul(means, turn), matmul(blur, turn**2)
            log_volume += xp.log(turn.diagonal()).sum()
        model = assemble(cells.counts / cells.counts.sum(), means, xp.ones_like(means))
        likelihood = evaluate_population(model, gaps + means[cells.labels], shares)
        return likelihood + log_volume - blur.sum() / 2, gaps, means

    def exchanged(self, cells: Cells, gaps: Array, means: Array) -> tuple[Array, Array, Array]:
        """Merge the two most alike cells, and give the spare one to remote rows.

        k-means would rather halve a large cluster than give a cell to a rare one.

        Returns:
            The new labels, which rows took the spare cell, and the labels after the merge alone.
        """
        xp = namespace(self.x)
        counts, weights = cells.counts, self.weights
        lengths = (means**2).sum(1)
        apart = xp.maximum(lengths[:, None] + lengths[None] - 2 * matmul(means, means.T), 0)
        ward = apart * counts[:, None] * counts[None] / xp.maximum(counts[:, None] + counts[None], 1e-9)
        slots = xp.arange(self.k, dtype=np.int32)
        pair = xp.argmin(xp.where(slots[:, None] < slots[None], ward, np.inf)).astype(np.int32)
        kept, spare = pair // self.k, pair % self.k

        rows, own = gaps + means[cells.labels], xp.where(weights != 0, (gaps**2).sum(1), 0)

        def gains(centre: Array) -> Array:
            return xp.maximum(own - ((rows - centre[None]) ** 2).sum(1), 0)

        def gather(_: Array, centre: Array) -> Array:
            taken = xp.where(gains(centre) > 0, weights, 0)
            return matmul(taken, rows) / xp.maximum(taken.sum(), 1e-9)

        remote = rows[top_k(own, min(REMOTE_ROWS, len(own)))]
        between = (rows**2).sum(1)[None] + (remote**2).sum(1)[:, None] - 2 * matmul(remote, rows.T)
        seed = remote[matmul(xp.maximum(own[None] - between, 0), weights).argmax()]
        taken = gains(fori_loop(0, GATHERING_STEPS, gather, seed)) > 0
        merged = xp.where(cells.labels == spare, kept, cells.labels)
        return xp.where(taken, spare, merged), taken, merged


def _typical_variances(cells: Cells) -> Array:
    """(D,) the geometric mean over cells that have any spread: one wide cell would rule the plain mean."""
    xp = namespace(cells.counts)
    shares = xp.where(cells.variances > 0, cells.counts[:, None], 0)
    totals = shares.sum(0)
    logs = (shares * xp.log(xp.where(cells.variances > 0, cells.variances, 1))).sum(0)
    return xp.where(totals > 0, xp.exp(logs / xp.where(totals > 0, totals, 1)), 0)
