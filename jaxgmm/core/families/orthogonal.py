r"""Families whose M-step rotates orthogonal axes, and then pools the variances along them.

With axes of its own (EEV, VEV), a component takes the eigenvectors of its sample covariance :math:`S_k`.
Shared axes A (EVE, VVE) have no closed form. A step lowers

.. math:: \sum_k \pi_k \sum_d \left( \log v_{kd} + (A^T S_k A)_{dd} / v_{kd} \right)

by the best of a few rotations, and the next step goes on from there.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxgmm.core.families.base import Family
from jaxgmm.core.families.pooling import pooled
from jaxgmm.core.geometry import diagonal_along_axes, for_each_component, matrix_along_axes
from jaxgmm.core.statistics import Stats, component_covariances
from jaxgmm.runtime.arrays import matmul, namespace, stop_gradient
from jaxgmm.runtime.linalg import diagonal_matrices, diagonals, eigh, inverse

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM

# Fractions of the Jacobi angle of each pair of axes. With whole steps alone, fits stall 0.02 a row lower.
STEP_SIZES = (0, 1, 0.4, 0.1)


class OrthogonalFamily(Family):
    """The covariances are taken along the present axes, where they are nearly diagonal and so accurate."""

    fits_axes = True

    @property
    def moments(self) -> str:
        return "full"

    def maximise(self, model: GMM, stats: Stats, shift: Array, mean_squares: Array, floor: Array) -> GMM:
        assert model.axes is not None
        xp = model.xp
        covariances = component_covariances(stats, shift, mean_squares)
        if self.own_axes:
            # Directions at the floor must be ranked by it, or each would raise another's shared variance.
            bound = matrix_along_axes(model.axes, stop_gradient(floor))
            binds = (diagonals(covariances) < diagonals(bound)).any(-1)[..., None, None]
            rotation = _eigenvectors(xp.where(binds, covariances + bound, covariances))
            previous = xp.sort(model.variances, axis=-1)[..., ::-1]
        else:
            rotation = self._shared_rotation(model, covariances, diagonal_along_axes(model, floor))
            previous = model.variances

        axes = matmul(model.axes, rotation)
        # A Newton-Schulz step restores orthogonality, or rounding errors would add up.
        axes = 1.5 * axes - 0.5 * matmul(axes, matmul(axes.mT, axes))
        rotations = for_each_component(model, rotation)
        rounding = 4 * np.finfo(model.dtype).eps * stop_gradient(mean_squares)
        rotated_rounding = matmul(rounding[..., None, :], rotations**2)[..., 0, :]
        sample_variances = _variances_along(covariances, rotations) + rotated_rounding
        return self.pool(model.replace(axes=axes, variances=previous), sample_variances, floor)

    def _shared_rotation(self, model: GMM, covariances: Array, floor: Array) -> Array:
        """The best of Jacobi's rotations, at some step sizes."""
        xp, weights = model.xp, model.weights
        rotations = self._jacobi_rotations(weights, covariances, floor)

        sample_variances = _variances_along(covariances[None], rotations[..., None, :, :])
        floors = matmul(floor[None], rotations**2)
        variances = pooled(self.volume, self.shape, sample_variances, floors, weights[None], sample_variances)
        costs = (weights[None] * (xp.log(variances) + sample_variances / variances).sum(-1)).sum(-1)
        best = xp.where(xp.isnan(costs), np.inf, costs).argmin(0)
        return rotations[best] if best.ndim == 0 else rotations[best, xp.arange(len(best))]

    def _jacobi_rotations(self, weights: Array, covariances: Array, floor: Array) -> Array:
        """For each step size, all pairs of axes at once, each by the angle that is best for it alone."""
        xp, sample_variances = namespace(covariances), diagonals(covariances)
        variances = pooled(self.volume, self.shape, sample_variances, floor, weights, sample_variances)
        precisions = weights[..., None] / variances
        contrasts = precisions[..., None, :] - precisions[..., :, None]
        cosines = (contrasts * (sample_variances[..., :, None] - sample_variances[..., None, :])).sum(-3)
        sines = 2 * (contrasts * covariances).sum(-3)
        # At (0, 0), as on the diagonal, the angle has no derivative.
        cosines = xp.where((sines == 0) & (cosines == 0), 1, cosines)
        angles = xp.triu(xp.arctan2(sines, cosines), 1) / 2

        # The Cayley transform of a skew-symmetric matrix is orthogonal.
        skew = xp.tan(xp.stack([size / 2 * (angles.mT - angles) for size in STEP_SIZES]))
        identity = diagonal_matrices(xp.ones_like(skew[..., 0]))
        return 2 * inverse(identity - skew) - identity


def _variances_along(covariances: Array, axes: Array) -> Array:
    return namespace(covariances).maximum((matmul(covariances, axes) * axes).sum(-2), 0)


def _eigenvectors(covariances: Array) -> Array:
    """By falling eigenvalue, each pointing as nearly as it can the way of the axis that it replaces."""
    vectors = eigh(covariances)[1][..., ::-1]
    return namespace(vectors).where(diagonals(vectors)[..., None, :] < 0, -vectors, vectors)
