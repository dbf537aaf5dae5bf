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
# That saves a quarter of the time of a fit with more columns than rows.
NEARLY = 1 - 2.0**-10
FAR_BELOW = 0.9  # a floor below this ratio to the variance holds nothing up, so a bound on it will do


class MatrixFamily(Family):
    """The axes are inverse Cholesky factors: an eigendecomposition gives negative variances on real data."""

    fits_axes = True

    @property
    def moments(self) -> str:
        return "full" if self.own_axes else "scatter"

    def maximise(self, model: GMM, stats: Stats, shift: Array, mean_squares: Array, floor: Array) -> GMM:
        if not self.own_axes:
            return self._with_covariance(
                model, within_scatter(stats), weighted_mean(model, mean_squares)[..., 0, :], floor
            )
        return self._with_covariance(
            model, component_covariances(stats, shift, mean_squares), mean_squares, floor
        )

    def clamp(self, model: GMM, floor: Array) -> GMM:
        variances = model.variances if self.own_axes else model.variances[..., 0, :]
        clear = model.xp.all(self._axis_ratios(model, floor).sum(-1) < 1)
        return cond(
            any_in_batch(~clear),
            lambda: self._with_covariance(model, diagonal_matrices(variances), variances, floor),
            lambda: model,
        )

    def floor_ratios(self, model: GMM, floor: Array) -> Array:
        assert model.axes is not None
        axes = for_each_component(model, model.axes) / model.xp.sqrt(model.variances)[..., None, :]
        ratios = self._axis_ratios(model, floor)
        return cond(
            any_in_batch(~model.xp.all(ratios.sum(-1) < FAR_BELOW)),
            lambda: eigenvalues(matrix_along_axes(axes, self._bounds(floor))),
            lambda: ratios,
        )

    def _axis_ratios(self, model: GMM, floor: Array) -> Array:
        """Their sum bounds the floor's ratio in any direction, and usually spares a factorisation."""
        return diagonal_along_axes(model, self._bounds(floor)) / model.variances

    def _bounds(self, floor: Array) -> Array:
        """Components that share a matrix share the highest of their floors."""
        return floor if self.own_axes else 0 * floor + floor.max(-2, keepdims=True)

    def _with_covariance(self, model: GMM, matrix: Array, rounding: Array, floor: Array) -> GMM:
        """The model given this covariance along its present axes, held above the floor.

        The new axes are the old ones times the inverse of a unit Cholesky factor. The matrix is close to
        diagonal in the old axes, so this stays accurate however strongly the columns are correlated.
        ``rounding`` is the size of the numbers that the matrix's diagonal was computed from.
        """
        assert model.axes is not None
        xp = model.xp
        bound = matrix_along_axes(model.axes, floor if self.own_axes else floor.max(-2))
        jitter = 4 * model.num_dimensions * np.finfo(model.dtype).eps
        noise = jitter * stop_gradient(rounding)

        # Scaled to a unit diagonal, so that the columns' units do not matter.
        scales = stop_gradient(xp.sqrt(xp.maximum(diagonals(matrix), 0) + diagonals(bound) + noise))
        scaling = outer(scales, scales)
        bound = bound / scaling + diagonal_matrices(xp.maximum(noise / scales**2, jitter))
        floored = _above(matrix / scaling, stop_gradient(bound))

        # With the covariance as L diag(stds**2) L', for a unit lower-triangular L, the new axes are A L'^-1.
        factor = cholesky(floored) * scales[..., :, None]
        stds = diagonals(factor)
        axes = solve_lower(factor / stds[..., None, :], model.axes.mT).mT
        variances = stds**2 if self.own_axes else stds[..., None, :] ** 2 + xp.zeros_like(floor)
        return model.replace(axes=axes, variances=variances)


class Proportional(MatrixFamily):
    """One matrix, times a number for each component. A step fits the numbers, and then the matrix."""

    @property
    def moments(self) -> str:
        return "full"

    def maximise(self, model: GMM, stats: Stats, shift: Array, mean_squares: Array, floor: Array) -> GMM:
        covariances = component_covariances(stats, shift, mean_squares)
        volumes = volumes_for(diagonals(covariances), diagonal_along_axes(model, floor), model.variances)
        weights = model.weights[..., None] / volumes
        matrix = (weights[..., None] * covariances).sum(-3)
        rounding = (weights * mean_squares).sum(-2)
        return _scaled(self._with_covariance(model, matrix, rounding, floor / volumes), volumes)

    def clamp(self, model: GMM, floor: Array) -> GMM:
        volumes = volumes_for(model.variances, diagonal_along_axes(model, floor), model.variances)
        shape = weighted_mean(model, model.variances / volumes) + 0 * volumes
        return _scaled(super().clamp(model.replace(variances=shape), floor / volumes), volumes)

    def _bounds(self, floor: Array) -> Array:
        return floor


class EqualVolumes(MatrixFamily):
    """A matrix for each component, scaled to one determinant."""

    def maximise(self, model: GMM, stats: Stats, shift: Array, mean_squares: Array, floor: Array) -> GMM:
        return self.clamp(super().maximise(model, stats, shift, mean_squares, floor), floor)

    def clamp(self, model: GMM, floor: Array) -> GMM:
        def own(model: GMM) -> Array:
            return 2 / model.num_dimensions * log_volumes(model)[..., None]

        xp, model = model.xp, super().clamp(model, floor)
        volumes = own(model)
        model = _scaled(model, xp.exp(common_log_volume(volumes, model.weights) - volumes))

        def floored_again() -> GMM:
            raised = MatrixFamily.clamp(self, model, floor)
            volumes = own(raised)
            return _scaled(raised, xp.exp(volumes.max(-2, keepdims=True) - volumes))

        clear = xp.all(self._axis_ratios(model, floor).sum(-1) < 1)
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
    larger = _larger_of_complements(symmetric_product(whitening, product(bound, whitening)))
    return symmetric_product(root.mT, product(larger, root.mT))


def _larger_of_complements(ratios: Array) -> Array:
    """The symmetric matrices with each eigenvalue s, which lies between 0 and 1, made max(s, 1 - s)."""
    xp = namespace(ratios)

    def by_eigenvalues(_: Array, ratios: Array) -> Array:
        values, directions = eigh(ratios)
        return matrix_along_axes(directions.mT, xp.maximum(values, 1 - values))

    if ratios.shape[-1] <= SMALL:
        return by_eigenvalues(ratios, ratios)
    # With fewer rows than columns, each direction is usually far above the floor or has no spread at all.
    # Then e = s (1 - s) is tiny, and the larger fraction is 1 - e - e**2 - 2 e**3 ..., with no eigenvalues.
    products = ratios - symmetric_product(ratios, ratios)
    series = (
        diagonal_matrices(xp.ones_like(diagonals(ratios))) - products - symmetric_product(products, products)
    )
    exact = (products**2).sum((-2, -1)) ** 1.5 < ratios.shape[-1] * np.finfo(ratios.dtype).eps
    return map_where(~exact, by_eigenvalues, series, ratios)
