"""Families whose M-step turns orthogonal axes, and then pools the variances along them."""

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

STRIDES = (0, 1, 0.4, 0.1)  # shares of the turn that each pair of axes asks for


class OrthogonalFamily(Family):
    """The matrices are measured along the present axes, where they are nearly diagonal and so accurate."""

    fits_axes = True

    @property
    def moments(self) -> str:
        return "full"

    def maximise(self, model: GMM, stats: Stats, shift: Array, squares: Array, lowest: Array) -> GMM:
        assert model.axes is not None
        xp, matrices = model.xp, component_covariances(stats, shift, squares)
        before = model.variances
        if self.own_axes:
            # Directions at the floor must be ranked by it, or each would raise another's shared variance.
            bound = matrix_along_axes(model.axes, stop_gradient(lowest))
            binds = (diagonals(matrices) < diagonals(bound)).any(-1)[..., None, None]
            turn = _principal(xp.where(binds, matrices + bound, matrices))
            before = xp.sort(before, axis=-1)[..., ::-1]
        else:
            turn = self._common_turn(model, matrices, diagonal_along_axes(model, lowest))
        each, axes = for_each_component(model, turn), matmul(model.axes, turn)
        axes = 1.5 * axes - 0.5 * matmul(axes, matmul(axes.mT, axes))  # or rounding would add up over steps
        rounding = 4 * np.finfo(model.dtype).eps * stop_gradient(squares)
        found = _along(matrices, each) + matmul(rounding[..., None, :], each**2)[..., 0, :]
        return self._pooled(model.replace(axes=axes, variances=before), found, lowest)

    def _common_turn(self, model: GMM, matrices: Array, lowest: Array) -> Array:
        """The best of a few: Jacobi's rotations of all pairs, at some strides, and the pooled axes."""
        xp, weights, spreads = model.xp, model.weights, diagonals(matrices)
        precisions = weights[..., None] / pooled(self.volume, self.shape, spreads, lowest, weights, spreads)
        contrasts = precisions[..., None, :] - precisions[..., :, None]
        cosines = (contrasts * (spreads[..., :, None] - spreads[..., None, :])).sum(-3)
        sines = 2 * (contrasts * matrices).sum(-3)
        # At (0, 0), as on the diagonal, the angle has no derivative.
        angles = xp.triu(xp.arctan2(sines, xp.where((sines == 0) & (cosines == 0), 1, cosines)), 1) / 2
        halves = xp.tan(xp.stack([stride / 2 * (angles.mT - angles) for stride in STRIDES]))
        identity = diagonal_matrices(xp.ones_like(halves[..., 0]))
        principal = _principal((weights[..., None, None] * matrices).sum(-3))
        turns = xp.concatenate([2 * inverse(identity - halves) - identity, principal[None]])  # by Cayley
        each = turns[..., None, :, :]
        found = _along(matrices[None], each)
        floors = matmul(lowest[None], turns**2)
        fitted = pooled(self.volume, self.shape, found, floors, weights[None], found)
        costs = (weights[None] * (xp.log(fitted) + found / fitted).sum(-1)).sum(-1)
        best = xp.where(xp.isnan(costs), np.inf, costs).argmin(0)
        return turns[best] if best.ndim == 0 else turns[best, xp.arange(len(best))]


def _along(matrices: Array, axes: Array) -> Array:
    return namespace(matrices).maximum((matmul(matrices, axes) * axes).sum(-2), 0)


def _principal(matrices: Array) -> Array:
    """Eigenvectors, widest first, each pointing as nearly as it can the way of the axis that it replaces."""
    vectors = eigh(matrices)[1][..., ::-1]
    return namespace(vectors).where(diagonals(vectors)[..., None, :] < 0, -vectors, vectors)
