"""Shrinking a covariance matrix that has too few rows towards its diagonal."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.geometry import column_variances, for_each_component, inverse_axes, weighted_mean
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, component_covariances, safe_counts, within_scatter
from jaxgmm.runtime.arrays import any_in_batch, cond, matmul, namespace
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import diagonal_matrices, diagonals, eigenvalues, outer, product, symmetric_product

# With this many rows a column, a sample covariance's eigenvalues are within about a factor of 3 of the
# truth (the Marchenko-Pastur law). With fewer the smallest fall towards 0, and new rows score far too low.
ROWS_PER_COLUMN = 5
# Rows of the typical variances that each target gains. Without them, a sparse column that a component has
# seldom seen costs new rows thousands of nats.
TYPICAL_ROWS = 10
SINGULAR = 1e-5  # an eigenvalue of a correlation matrix
INTENSITIES = np.logspace(0, -6, 61)


def _rows_per_matrix(model: GMM, weights: Array, rows: Any) -> Array:
    """(K,) how many rows each component's matrix is estimated from."""
    has_own = model.family.own_axes or model.family.has_loadings
    fractions = weights if has_own else model.xp.ones_like(weights)
    return fractions * model.xp.asarray(rows, model.dtype)[..., None]


def undetermined(model: GMM, rows: Any) -> Array | None:
    """Which components have too few rows for their covariance matrices: those that ``shrink`` changes.

    Args:
        model: one model, or a stack.
        rows: the number of rows that it is fitted to.

    Returns:
        (K,) flags; or None for a family that estimates no correlations.

    Example:
        >>> model = jaxgmm.GMM.from_covariances([0.95, 0.05], np.zeros((2, 2)), [np.eye(2)] * 2)
        >>> jaxgmm.undetermined(model, 100).tolist()
        [False, True]
    """
    if not (model.family.fits_axes or model.family.has_loadings) or model.num_dimensions == 1:
        return None
    regressors = model.rank + 1 if model.family.has_loadings else model.num_dimensions
    return _rows_per_matrix(model, model.weights, rows) < ROWS_PER_COLUMN * regressors


def weighted_median(weights: Array, values: Array) -> Array:
    """The lower median over the components: a scale that one wide or far component cannot move.

    Args:
        weights: (K,) the mixing weights.
        values: (K, D) a value for each component and column.

    Returns:
        (1, D) medians.

    Example:
        >>> jaxgmm.weighted_median(np.array([0.4, 0.4, 0.2]), np.array([[1.0], [2.0], [900.0]])).tolist()
        [[2.0]]
    """
    xp = namespace(values)
    order = xp.argsort(values, axis=-2, stable=True)
    held = xp.cumsum(xp.take_along_axis(weights[..., None], order, -2), -2)
    middle = (held >= 0.499 * held[..., -1:, :]).argmax(-2, keepdims=True)
    return xp.take_along_axis(values, xp.take_along_axis(order, middle, -2), -2)


def _sample_covariances(stats: Stats) -> Array:
    """(K, D, D) in the data's coordinates. K is 1 if the statistics are pooled."""
    model, counts = stats.model, safe_counts(stats)
    if model.family.own_axes:
        matrices = component_covariances(stats, stats.first / counts, model.variances)
    else:
        matrices = within_scatter(stats)[..., None, :, :]
    inverse = for_each_component(model, inverse_axes(model))
    return symmetric_product(inverse, product(matrices, inverse))


def _targets(model: GMM, variances: Array, rows: Array) -> Array:
    """(K, D) each component's variances, steadied by some rows of the typical ones at its own scale."""
    xp = model.xp
    typical = weighted_median(model.weights, variances)
    typical = xp.where(typical > 0, typical, weighted_mean(model, variances))
    scales = xp.median(variances / xp.where(typical > 0, typical, 1), axis=-1, keepdims=True)
    typical = typical * xp.where(scales > 0, scales, 1)  # a component of one row shows no scale
    return (rows[..., None] * variances + TYPICAL_ROWS * typical) / (rows[..., None] + TYPICAL_ROWS)


def _intensities(values: Array, rows: Array) -> Array:
    """(K,) the shrinkage with the best leave-one-out likelihood (Hoffbeck and Landgrebe, 1996).

    As in generalised cross-validation, every row is taken to have the mean leverage. The likelihood then
    needs only the eigenvalues of the covariances, in units where the target is the identity.
    """
    xp = namespace(values)
    values = xp.maximum(values, 0)
    candidates = xp.asarray(INTENSITIES, values.dtype)
    each = candidates.reshape((1,) * rows.ndim + (-1,))
    # With rows enough to span the matrix, a direction without spread would ask for no shrinkage at all.
    values = xp.where((rows > values.shape[-1] + 1)[..., None] & (values < SINGULAR), 1, values)
    n = xp.maximum(rows, 2)[..., None]
    inflation = n / (n - 1)  # of a row's offset, once it is left out of the mean
    shrunk = ((1 - each) * inflation)[..., None] * values[..., None, :] + each[..., None]
    distances = (values[..., None, :] / shrunk).sum(-1)
    leverages = (1 - each) * inflation * distances / (n - 1)
    losses = xp.log(shrunk).sum(-1) + xp.log(1 - leverages) + inflation**2 * distances / (1 - leverages)
    best = candidates[xp.where(leverages < 1, losses, np.inf).argmin(-1)]
    # Real leverages vary, and held-out rows favour about twice the odds at usual intensities: by 20 nats
    # on features of digits. Raising a tiny one would hand a small component's rows to a larger one.
    raised = best * (1 + (4 * best) ** 2)
    return raised / (raised + 1 - best)


def shrinkage(
    diagonal: GMM, rows: Array, free_rows: Array, floor: Array, eigenvalues_of: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """How far to shrink each covariance, (K,), and the (K, D) variances to shrink it towards.

    Args:
        diagonal: the components' weights and sample variances.
        rows: (K,) how many each matrix is estimated from.
        free_rows: the same, less any for the other means that a shared matrix is measured about.
        floor: (K, D) that of the columns.
        eigenvalues_of: from (K, D) scales, those of the scaled covariances; 1 for a column whose scale is 0.
    """
    xp, targets = diagonal.xp, _targets(diagonal, diagonal.variances, rows)
    # A column in which a component's variance is at the floor says nothing of rho.
    varies = diagonal.variances > floor
    scales = xp.where(varies, xp.where(varies, targets, 1) ** -0.5, 0)
    return _intensities(eigenvalues_of(scales), free_rows), targets


@jitted()
def shrink(stats: Stats) -> Stats:
    """Statistics from which ``m_step`` estimates only covariances that the rows can determine.

    A matrix S with fewer than five rows a column becomes ``(1 - rho) * S + rho * diag(S)``, with rho chosen
    by cross-validation. A ``low-rank`` component with fewer than five rows a factor gets the noise that
    cross-validation expects of new rows. The other components' statistics are unchanged.

    Args:
        stats: the sufficient statistics of a model or a stack, with the moments that its family needs.

    Returns:
        Statistics with the same counts and means.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(5, 10))
        >>> stats = jaxgmm.e_step(jaxgmm.start(0, x, 1, covariance="full"), x)
        >>> int(np.linalg.matrix_rank(jaxgmm.covariances(jaxgmm.m_step(jaxgmm.shrink(stats)))[0]))
        10

    References:
        Hoffbeck and Landgrebe, "Covariance matrix estimation and classification with limited training data",
        1996.
    """
    model, xp = stats.model, stats.model.xp
    total_rows = stats.total_weight if stats.rows is None else stats.rows
    weights = stats.counts / stats.counts.sum(-1, keepdims=True)
    flags = undetermined(model.replace(weights=weights), total_rows)
    if flags is None:
        return stats

    def shrunk() -> Stats:
        rows, covariances = _rows_per_matrix(model, weights, total_rows), _sample_covariances(stats)
        variances = xp.broadcast_to(xp.maximum(diagonals(covariances), 0), model.means.shape)
        diagonal = model.replace(weights=weights, variances=variances)
        floor = 0 * variances if stats.column_floor is None else stats.column_floor
        free_rows = rows if model.family.own_axes else rows - (model.num_components - 1)

        def eigenvalues_of(scales: Array) -> Array:
            left_out = diagonal_matrices((scales == 0).astype(model.dtype))
            return eigenvalues(covariances * outer(scales, scales) + left_out)

        intensities, targets = shrinkage(diagonal, rows, free_rows, floor, eigenvalues_of)
        intensities = xp.where(flags, intensities, 0)
        return _narrowed(stats, intensities).with_noise(intensities[..., None] * targets)

    def with_more_noise() -> Stats:
        fitted = m_step(stats)
        widened = _noise_of_new_rows(fitted, _rows_per_matrix(model, weights, total_rows))
        added = xp.where(flags[..., None], widened - fitted.variances, 0)
        # Unlike `with_noise`, this leaves the cross moments, and so the factors, as they are.
        return stats.replace(second=stats.second + stats.counts[..., None] * added)

    return cond(
        any_in_batch(flags.any()), shrunk if model.loadings is None else with_more_noise, lambda: stats
    )


def _noise_of_new_rows(model: GMM, rows: Array) -> Array:
    """(K, D) what a low-rank model would leave of rows that it has not seen, by generalised cross-validation.

    Each column was regressed on the factors and a constant. Where that leaves the rows no freedom, the
    factors are not trusted to explain anything.
    """
    xp, free_rows = model.xp, rows - (model.rank + 1)
    unexplained = _targets(model, column_variances(model), rows)
    inflation = (rows / xp.maximum(free_rows, 1))[..., None] ** 2
    noise = inflation * _targets(model, model.variances, xp.maximum(free_rows, 0))
    return xp.where((free_rows > 1.5)[..., None], xp.minimum(noise, unexplained), unexplained)


def _narrowed(stats: Stats, fractions: Array) -> Stats:
    """As if the scatter about each component's new mean were less by these (K,) fractions."""
    shift, fractions = stats.first / safe_counts(stats), fractions[..., None]

    def blend(moments: Array, of_means: Array, fraction: Array) -> Array:
        return (1 - fraction) * moments + fraction * of_means

    stats = stats.replace(second=blend(stats.second, stats.first * shift, fractions))
    if stats.full is not None:
        return stats.replace(full=blend(stats.full, outer(stats.first, shift), fractions[..., None]))
    assert stats.scatter is not None
    return stats.replace(scatter=blend(stats.scatter, matmul(stats.first.mT, shift), fractions[..., :1, :]))
