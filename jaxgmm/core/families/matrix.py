"""Families whose M-step fits whole covariance matrices, held above the floor in every direction."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxgmm.core.families.base import Family
from jaxgmm.core.families.pooling import common_log_volume, volumes_for
from jaxgmm.core.geometry import (
    diagonal_along_axes,
    for_each_component,
    log_volumes,
    matrix_along_axes,
    weighted_mean,
)
from jaxgmm.core.statistics import Stats, component_covariances, within_scatter
from jaxgmm.runtime.arrays import any_in_batch, cond, map_where, namespace, stop_gradient
from jaxgmm.runtime.linalg import (
    SMALL,
    cholesky,
    diagonal_matrices,
    diagonals,
    eigenvalues,
    eigh,
    inverse_upper,
    outer,
    product,
    solve_lower,
    symmetric_product,
)

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM

# A matrix that was raised to the floor lies within rounding of it, and need not be raised again.
NEARLY = 1 - 2.0**-10
FAR_BELOW = 0.9  # a floor with less than this share holds nothing up, so its exact share does not matter


class MatrixFamily(Family):
    """The axes are inverse Cholesky factors: an eigendecomposition gives negative variances on real data."""

    fits_axes = True

    @property
    def moments(self) -> str:
        return "full" if self.own_axes else "scatter"

    def maximise(self, model: GMM, stats: Stats, shift: Array, squares: Array, lowest: Array) -> GMM:
        if not self.own_axes:
            return self._with(model, within_scatter(stats), weighted_mean(model, squares)[..., 0, :], lowest)
        return self._with(model, component_covariances(stats, shift, squares), squares, lowest)

    def clamp(self, model: GMM, lowest: Array) -> GMM:
        variances = model.variances if self.own_axes else model.variances[..., 0, :]
        clear = model.xp.all(self._axis_shares(model, lowest).sum(-1) < 1)
        return cond(
            any_in_batch(~clear),
            lambda: self._with(model, diagonal_matrices(variances), variances, lowest),
            lambda: model,
        )

    def floor_shares(self, model: GMM, lowest: Array) -> Array:
        assert model.axes is not None
        axes = for_each_component(model, model.axes) / model.xp.sqrt(model.variances)[..., None, :]
        shares = self._axis_shares(model, lowest)
        return cond(
            any_in_batch(~model.xp.all(shares.sum(-1) < FAR_BELOW)),
            lambda: eigenvalues(matrix_along_axes(axes, self._bounds(lowest))),
            lambda: shares,
        )

    def _axis_shares(self, model: GMM, lowest: Array) -> Array:
        """Their sum bounds the floor's share in any direction, and usually spares a factorisation."""
        return diagonal_along_axes(model, self._bounds(lowest)) / model.variances

    def _bounds(self, lowest: Array) -> Array:
        """Components that share a matrix share the highest of their floors."""
        return lowest if self.own_axes else 0 * lowest + lowest.max(-2, keepdims=True)

    def _with(self, model: GMM, matrix: Array, rounding: Array, lowest: Array) -> GMM:
        """The model given this covariance along its present axes, held above the floor.

        The new axes are the old ones times the inverse of a unit Cholesky factor. The matrix is close to
        diagonal in the old axes, so this stays accurate however strongly the columns are correlated.
        ``rounding`` is the size of the numbers that the matrix's diagonal was computed from.
        """
        assert model.axes is not None
        xp, jitter = model.xp, 4 * model.num_dimensions * np.finfo(model.dtype).eps
        bound = matrix_along_axes(model.axes, lowest if self.own_axes else lowest.max(-2))
        noise = jitter * stop_gradient(rounding)
        scale = stop_gradient(xp.sqrt(xp.maximum(diagonals(matrix), 0) + diagonals(bound) + noise))
        area = outer(scale, scale)
        bound = bound / area + diagonal_matrices(xp.maximum(noise / scale**2, jitter))
        factor = cholesky(_above(matrix / area, stop_gradient(bound))) * scale[..., :, None]
        deviations = diagonals(factor)
        axes = solve_lower(factor / deviations[..., None, :], model.axes.mT).mT
        variances = deviations**2 if self.own_axes else deviations[..., None, :] ** 2 + xp.zeros_like(lowest)
        return model.replace(axes=axes, variances=variances)


class Proportional(MatrixFamily):
    """One matrix, times a number for each component. A step fits the numbers, and then the matrix."""

    @property
    def moments(self) -> str:
        return "full"

    def maximise(self, model: GMM, stats: Stats, shift: Array, squares: Array, lowest: Array) -> GMM:
        matrices = component_covariances(stats, shift, squares)
        volumes = volumes_for(diagonals(matrices), diagonal_along_axes(model, lowest), model.variances)
        shares = model.weights[..., None] / volumes
        matrix, rounding = (shares[..., None] * matrices).sum(-3), (shares * squares).sum(-2)
        return _scaled(self._with(model, matrix, rounding, lowest / volumes), volumes)

    def clamp(self, model: GMM, lowest: Array) -> GMM:
        volumes = volumes_for(model.variances, diagonal_along_axes(model, lowest), model.variances)
        shape = weighted_mean(model, model.variances / volumes) + 0 * volumes
        return _scaled(super().clamp(model.replace(variances=shape), lowest / volumes), volumes)

    def _bounds(self, lowest: Array) -> Array:
        return lowest


class EqualVolumes(MatrixFamily):
    """A matrix for each component, scaled to one determinant."""

    def maximise(self, model: GMM, stats: Stats, shift: Array, squares: Array, lowest: Array) -> GMM:
        return self.clamp(super().maximise(model, stats, shift, squares, lowest), lowest)

    def clamp(self, model: GMM, lowest: Array) -> GMM:
        def own(model: GMM) -> Array:
            return 2 / model.num_dimensions * log_volumes(model)[..., None]

        xp, model = model.xp, super().clamp(model, lowest)
        volumes = own(model)
        model = _scaled(model, xp.exp(common_log_volume(volumes, model.weights) - volumes))

        def floored_again() -> GMM:
            raised = MatrixFamily.clamp(self, model, lowest)
            volumes = own(raised)
            return _scaled(raised, xp.exp(volumes.max(-2, keepdims=True) - volumes))

        clear = xp.all(self._axis_shares(model, lowest).sum(-1) < 1)
        return cond(any_in_batch(~clear), floored_again, lambda: model)


def _scaled(model: GMM, factors: Array) -> GMM:
    return model.replace(variances=model.variances * factors)


def _above(matrix: Array, bound: Array) -> Array:
    """The likeliest covariance, for data with covariance ``matrix``, that is at least ``bound``."""
    xp, fixed, square = namespace(matrix), stop_gradient(matrix), (-1, *matrix.shape[-2:])
    too_thin = xp.isnan(cholesky(fixed - NEARLY * bound)).any((-2, -1))
    raised = map_where(too_thin.reshape(-1), _raise_to, fixed.reshape(square), bound.reshape(square))
    return xp.where(too_thin[..., None, None], raised.reshape(matrix.shape), matrix)


def _raise_to(matrix: Array, bound: Array) -> Array:
    """In coordinates where the two sum to the identity, both are diagonal: take the larger entries."""
    xp, root = namespace(matrix), cholesky(matrix + bound)

    def without_negative_part() -> Array:
        values, vectors = eigh(matrix)
        return cholesky(matrix_along_axes(vectors.mT, xp.maximum(values, 0)) + bound)

    root = cond(any_in_batch(xp.isnan(root).any()), without_negative_part, lambda: root)
    whitening = inverse_upper(root.mT)
    larger = _larger_share(symmetric_product(whitening, product(bound, whitening)))
    return symmetric_product(root.mT, product(larger, root.mT))


def _larger_share(shares: Array) -> Array:
    """The symmetric matrices with each eigenvalue s, which lies between 0 and 1, made max(s, 1 - s)."""
    xp = namespace(shares)

    def by_eigenvalues(_: Array, shares: Array) -> Array:
        values, directions = eigh(shares)
        return matrix_along_axes(directions.mT, xp.maximum(values, 1 - values))

    if shares.shape[-1] <= SMALL:
        return by_eigenvalues(shares, shares)
    # With fewer rows than columns, each direction is usually far above the floor or has no spread at all.
    # Then e = s (1 - s) is tiny, and the larger share is 1 - e - e**2 - 2 e**3 ..., with no eigenvalues.
    doubt = shares - symmetric_product(shares, shares)
    series = diagonal_matrices(xp.ones_like(diagonals(shares))) - doubt - symmetric_product(doubt, doubt)
    exact = (doubt**2).sum((-2, -1)) ** 1.5 < shares.shape[-1] * np.finfo(shares.dtype).eps
    return map_where(~exact, by_eigenvalues, series, shares)
