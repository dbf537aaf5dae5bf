"""Sufficient statistics: what the E-step gives, and the M-step takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgmm.core.factors import factor_basis, regressions, with_basis
from jaxgmm.core.geometry import (
    along_axes,
    column_variances,
    covariances,
    diagonal_along_axes,
    for_each_component,
    inverse_axes,
    matrix_along_axes,
    times_each,
)
from jaxgmm.runtime.arrays import any_in_batch, cond, is_traced, matmul
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import diagonal_matrices, diagonals, outer, product

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM

MOMENTS = ("diagonal", "scatter", "full")


class Accumulator(NamedTuple):
    """The sufficient statistics without their model: the part of ``Stats`` that adds over rows."""

    total_log_likelihood: Array
    total_weight: Array
    counts: Any = None
    first: Any = None
    second: Any = None
    scatter: Any = None
    full: Any = None
    cross: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Stats:
    """Sufficient statistics, with the model that gave them. ``a + b`` adds those of one model.

    With ``r`` a row's weight times a component's responsibility, and ``y = (x - means[k]) @ axes``:

    Attributes:
        model: the model of the E-step.
        total_log_likelihood: the weighted sum over the rows.
        total_weight: the sum of the rows' weights.
        counts: (K,) the sums of ``r``: the occupancies.
        first: (K, D) the sums of ``r * y``.
        second: (K, D) the sums of ``r * y * y``.
        scatter: (D, D) the sum of ``r * outer(y, y)`` over components too, for ``moments="scatter"``.
        full: (K, D, D) the sums of ``r * outer(y, y)``, for ``moments="full"``.
        cross: (K, D, R) for a ``low-rank`` model, the sums of ``r * outer(y, z)``, with z the expected
            factors.
        floor: (D,) the floor in every direction of the fit that made them. ``m_step`` applies it by default.
        rows: that fit's total weight, or its number of rows with weight if that is more.
        tolerance: that fit's tolerance.
        column_floor: (K, D) that fit's floor on each marginal variance, which ``m_step`` applies too.
        resolutions: (D,) what that fit's columns were rounded to.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> stats = jaxgmm.e_step(model, [[1.0]]) + jaxgmm.e_step(model, [[3.0]])
        >>> stats.counts.tolist(), stats.first.tolist(), stats.second.tolist()
        ([2.0], [[4.0]], [[10.0]])
    """

    model: GMM
    total_log_likelihood: Array
    total_weight: Array
    counts: Array
    first: Array
    second: Array
    scatter: Array | None = None
    full: Array | None = None
    cross: Array | None = None
    floor: Array | None = None
    rows: Array | None = None
    tolerance: Array | None = None
    column_floor: Array | None = None
    resolutions: Array | None = None

    @classmethod
    def of_first_order(cls, model: GMM, counts: Any, first: Any) -> Stats:
        """Statistics with no second moments or likelihood, which serve to adapt means and weights.

        Args:
            model: the model of the E-step, or a stack.
            counts: (K,) the occupancies.
            first: (K, D) the first moments about its means.

        Returns:
            Statistics that add, and that ``map_step`` takes unless it is to update the variances.

        Example:
            >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
            >>> stats = jaxgmm.Stats.of_first_order(model, np.ones(1), np.ones((1, 1)))
            >>> jaxgmm.map_step(stats, relevance=1, update=["means"]).means.tolist()
            [[0.5]]
        """
        total, second = counts.sum(-1), cast(Array, None)
        return cls(model, np.nan * total, total, counts, first, second)

    @property
    def log_likelihood(self) -> Array:
        """The mean per row."""
        total, weight = self.total_log_likelihood, self.total_weight
        # Each step of an eager fit asks several times, and choosing a route takes longer than dividing.
        return (
            total / weight
            if type(weight) is type(total) is np.ndarray and weight.all()
            else _ratio(total, weight)
        )

    @property
    def accumulator(self) -> Accumulator:
        """The fields that add over rows."""
        return Accumulator(*(getattr(self, name) for name in Accumulator._fields))

    def replace(self, **changes: Any) -> Stats:
        """A copy with some fields changed.

        Args:
            **changes: the fields' new values.

        Returns:
            The new statistics.

        Example:
            >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
            >>> stats = jaxgmm.e_step(model, [[1.0], [3.0]])
            >>> jaxgmm.m_step(stats.replace(floor=np.float32([4]))).variances.tolist()
            [[4.0]]
        """
        return Stats(**(vars(self) | changes))

    def __add__(self, other: Stats) -> Stats:
        if not isinstance(other, Stats):
            return NotImplemented
        if not same_model(self.model, other.model):
            raise ValueError("only statistics measured with one model can be added")
        if (self.scatter is None, self.full is None) != (other.scatter is None, other.full is None):
            raise ValueError("only statistics measured with the same `moments` can be added")
        return self.replace(**jax.tree.map(lambda a, b: a + b, self.accumulator, other.accumulator)._asdict())

    def __radd__(self, other: int) -> Stats:
        """Lets ``sum`` start from 0."""
        return self if other == 0 else NotImplemented

    def with_noise(self, variances: ArrayLike) -> Stats:
        """The statistics that the rows would have with independent noise in each column.

        Args:
            variances: (D,) or (K, D), of the noise.

        Returns:
            Statistics from which ``m_step`` gives the same means, and covariances with these added to the
            diagonal.

        Example:
            >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
            >>> stats = jaxgmm.e_step(model, [[1.0], [3.0]])
            >>> jaxgmm.m_step(stats.with_noise(np.float32([0.5]))).variances.tolist()
            [[1.5]]
        """
        if np.shape(variances) != self.first.shape:
            variances = self.model.xp.broadcast_to(variances, self.first.shape)
        added = self.counts[..., None] * variances
        axes = self.model.axes
        return self.replace(
            second=self.second + diagonal_along_axes(self.model, added),
            scatter=None if self.scatter is None else self.scatter + matrix_along_axes(axes, added.sum(-2)),
            full=None if self.full is None else self.full + matrix_along_axes(axes, added),
            cross=None if self.cross is None else self.cross + added[..., None] * regressions(self.model),
        )

    def above_floor(self) -> Stats:
        """These statistics, with noise in just those columns whose variances would be below ``column_floor``.

        ``m_step`` does this itself. It is for an update that reads the moments directly.

        Returns:
            Statistics with the same counts and means.

        Example:
            >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
            >>> stats = jaxgmm.e_step(model, [[1.0], [3.0]])
            >>> stats.replace(column_floor=np.float32([[2]])).above_floor().second.tolist()
            [[12.0]]
        """
        floor, xp = self.column_floor, self.model.xp
        if floor is None:
            return self

        def raised() -> Stats:
            return self.with_noise(xp.maximum(floor - marginal_variances(self), 0))

        return cond(any_in_batch(xp.any(floor > 0)), raised, lambda: self)

    def with_prior(
        self, rows: Any, scatter: Any, mean_rows: Any = 0.0, mean: Any = None, scales: Any = 1.0
    ) -> Stats:
        """These statistics and a normal-Wishart prior's, so that ``m_step`` gives the posterior's model.

        It is for one model, not a stack.

        Args:
            rows: the prior's degrees of freedom, as rows that each covariance gains.
            scatter: its scale matrix, the sum of those rows' outer products: (D, D), or the (D,) diagonal.
            mean_rows: its mean precision, as rows that each mean gains: a number, or (K,).
            mean: (D,) where those rows lie.
            scales: what ``scatter`` is multiplied by: a number, or (K,).

        Returns:
            Statistics whose counts include ``rows``, so take the mixing weights from the old ones.

        Example:
            >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
            >>> stats = jaxgmm.e_step(model, [[1.0], [3.0]])
            >>> jaxgmm.m_step(stats.with_prior(rows=2, scatter=[6.0])).variances.tolist()
            [[2.0]]
        """
        model, xp = self.model, self.model.xp
        scatter = xp.asarray(scatter, model.dtype)
        offsets = (
            0 * self.first
            if mean is None
            else along_axes(model, xp.asarray(mean, model.dtype)[None] - model.means)
        )
        mean_rows = xp.asarray(mean_rows, model.dtype).reshape(-1, 1)
        scales = xp.asarray(scales, model.dtype).reshape(-1, 1)
        mean_counts, counts = self.counts[:, None] + mean_rows, self.counts + rows
        shift = (self.first + mean_rows * offsets) / xp.where(mean_counts > 0, mean_counts, 1)
        sums = {"counts": counts, "first": counts[:, None] * shift}
        if self.cross is not None:  # each matrix that is added to the scatter adds its product with these
            slopes = regressions(model)
            cross = scatter[None, :, None] * slopes if scatter.ndim == 1 else matmul(scatter[None], slopes)
            cross = scales[:, :, None] * cross + outer(mean_rows * offsets, times_each(offsets, slopes))
            sums["cross"] = self.cross + cross + outer((rows - mean_rows) * shift, times_each(shift, slopes))
        if scatter.ndim == 1 and self.full is None and self.scatter is None:
            prior_second = diagonal_along_axes(model, xp.broadcast_to(scales * scatter[None], offsets.shape))
            return self.replace(
                **sums,
                second=self.second + prior_second + mean_rows * offsets**2 + (rows - mean_rows) * shift**2,
            )
        added = (diagonal_matrices(scatter) if scatter.ndim == 1 else scatter)[None]
        if model.axes is not None:
            axes = for_each_component(model, model.axes)
            added = matmul(axes.mT, matmul(added, axes))
        added = scales[:, :, None] * added
        added = added + outer(mean_rows * offsets, offsets) + outer((rows - mean_rows) * shift, shift)
        return self.replace(
            **sums,
            second=self.second + diagonals(added),
            scatter=None if self.scatter is None else self.scatter + added.sum(0),
            full=None if self.full is None else self.full + added,
        )


@jitted()
def _ratio(total: Array, weight: Array) -> Array:
    return total / weight


def same_model(a: GMM, b: GMM) -> bool:
    if a.covariance != b.covariance or a.means.shape != b.means.shape:
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return is_traced((a, b)) or all(p is q or np.array_equal(p, q) for p, q in pairs)


def resolve_moments(model: GMM, moments: str | None) -> str:
    """The moments asked for; by default, those that the family's M-step needs."""
    if moments is not None and moments not in MOMENTS:
        raise ValueError(f"moments must be one of {', '.join(MOMENTS)}; got {moments!r}")
    if moments is None:
        return model.family.moments
    # Components with axes of their own have no common coordinates to pool in, and some M-steps need more.
    return "full" if moments == "scatter" and model.family.moments == "full" else moments


def products_about_means(products: Array, counts: Array, first: Array, means: Array) -> Array:
    """Move sums of ``outer(y, y)``, pooled or not, from the origin to the means; ``first`` is about those."""
    halfway = first + counts[..., None] * means / 2
    cross = matmul(means.mT, halfway) if products.ndim == means.ndim else outer(means, halfway)
    return products - (cross + cross.mT)


def safe_counts(stats: Stats) -> Array:
    """(K, 1) counts that can be divided by: an empty component's sums are zero anyway."""
    return stats.model.xp.where(stats.counts > 0, stats.counts, 1)[..., None]


def within_scatter(stats: Stats) -> Array:
    """(D, D) the mean covariance of the components about their new means, along shared axes."""
    pooled = stats.scatter if stats.full is None else stats.full.sum(-3)
    if pooled is None:
        raise ValueError('these statistics hold no scatter: measure them with e_step(..., moments="scatter")')
    between = matmul(stats.first.mT, stats.first / safe_counts(stats))
    return (pooled - between) / stats.counts.sum(-1)[..., None, None]


def component_covariances(stats: Stats, shift: Array, squares: Array) -> Array:
    """(K, D, D) about the new means, along the axes. A component that no row chose has ``squares``."""
    if stats.full is None:
        raise ValueError(
            f'a {stats.model.covariance} model needs statistics from e_step(..., moments="full")'
        )
    matrices = stats.full / safe_counts(stats)[..., None] - outer(shift, shift)
    return stats.model.xp.where((stats.counts > 0)[..., None, None], matrices, diagonal_matrices(squares))


class FactorMoments(NamedTuple):
    """Of a ``low-rank`` model's factors z, over each component's rows.

    Attributes:
        means: (K, R).
        covariances: (K, R, R) about those means, with the uncertainty of each row's factors.
        cross: (K, D, R) the means of ``outer(y, z)``.
    """

    means: Array
    covariances: Array
    cross: Array


def factor_moments(stats: Stats) -> FactorMoments:
    """The expected factors are linear in the row, so all their moments follow from ``cross``."""
    assert stats.cross is not None
    model, counts = with_basis(stats.model), safe_counts(stats)
    slopes, cross = regressions(model), stats.cross / counts[..., None]
    means = times_each(stats.first / counts, slopes)
    products = matmul(slopes.mT, cross)
    of_expectations = (products + products.mT) / 2 - outer(means, means)
    return FactorMoments(means, of_expectations + factor_basis(model).factor_covariances, cross)


def marginal_variances(stats: Stats) -> Array:
    """(K, D) each column's variance about each component's new mean; (1, D) for a tied covariance."""
    model, counts = stats.model, safe_counts(stats)
    shift = stats.first / counts
    if not model.family.fits_axes:
        variances = column_variances(model.replace(variances=stats.second / counts - shift**2, loadings=None))
    else:
        inverse = for_each_component(model, inverse_axes(model))
        if model.family.one_covariance:
            matrices = within_scatter(stats)[..., None, :, :]
        else:
            matrices = component_covariances(stats, shift, model.variances)
        variances = (inverse * product(matrices, inverse)).sum(-2)
    return model.xp.maximum(variances, 0)


def expected_statistics(model: GMM, moments: str | None) -> Stats:
    """Those that one row spread exactly as the model is would give."""
    moments, weights, one = resolve_moments(model, moments), model.weights, model.weights.sum(-1)
    second = weights[..., None] * (model.variances if model.loadings is None else column_variances(model))
    stats = Stats(
        model, 0 * one, one, weights, 0 * second, second, floor=0 * second[..., 0, :], rows=one, tolerance=one
    )
    if model.loadings is not None:
        stats = stats.replace(cross=weights[..., None, None] * model.loadings)
    if moments == "diagonal":
        return stats
    if moments == "scatter" and model.loadings is None:
        return stats.replace(scatter=diagonal_matrices(second.sum(-2)))
    full = (
        diagonal_matrices(second) if model.loadings is None else weights[..., None, None] * covariances(model)
    )
    return stats.replace(full=full) if moments == "full" else stats.replace(scatter=full.sum(-3))
