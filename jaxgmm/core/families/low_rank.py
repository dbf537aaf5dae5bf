r"""Mixtures of factor analysers (Ghahramani and Hinton, 1996): covariances :math:`W W^T + \Psi`.

The M-step regresses the rows on their expected factors z. With the covariances :math:`C_{yz}` and
:math:`C_{zz} = L L^T` under a component's responsibilities, it is

.. math:: W = C_{yz} L^{-T}, \quad \Psi = \operatorname{diag}(C_{yy} - W W^T).

Plain EM has :math:`C_{zz}^{-1}` in place of :math:`L^{-T}`, and then finds the loadings' length only slowly.
This is its parameter-expanded form (Liu, Rubin and Wu, 1998), which also never lowers the likelihood.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from jaxgmm.core.families.base import Family
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.statistics import Stats, factor_moments
from jaxgmm.runtime.arrays import matmul, stop_gradient
from jaxgmm.runtime.linalg import cholesky, inverse_upper, outer, squared_norms

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM

# The noise is a difference, which the dtype resolves only to some roundings of the column's variance.
NOISE_ROUNDINGS = 32
MOST_DEFAULT_RANK = 64


def default_rank(rows: float, k: int, dims: int) -> int:
    """The square root of a component's rows, so that each factor has more of them as the model grows.

    It is at most a third of the columns, which leaves far fewer parameters than a full matrix has.
    """
    return max(1, min(math.isqrt(int(rows / k)), dims // 3, MOST_DEFAULT_RANK))


class LowRank(Family):
    """``variances`` are those of the noise, which factor analysis calls the uniquenesses."""

    has_loadings = True

    @property
    def code(self) -> None:
        return None

    def covariance_parameters(self, k: Any, dims: int, rank: Any = 0) -> Any:
        """A rotation of the factors changes nothing, so its parameters do not count."""
        return k * (dims + dims * rank - rank * (rank - 1) // 2)

    def maximise(self, model: GMM, stats: Stats, shift: Array, mean_squares: Array, floor: Array) -> GMM:
        xp, moments = model.xp, factor_moments(stats)
        cross = moments.cross - outer(shift, moments.means)
        loadings = matmul(cross, inverse_upper(cholesky(moments.covariances).mT))
        noise = mean_squares - shift**2 - squared_norms(loadings)
        noise = xp.maximum(noise, _resolution(stop_gradient(mean_squares)))

        # A component keeps its shape if no row chose it, or if it moved so far that only rounding is left.
        is_estimated = ((stats.counts > 0) & xp.isfinite(noise).all(-1))[..., None]
        return model.replace(
            variances=xp.maximum(xp.where(is_estimated, noise, model.variances), floor),
            loadings=xp.where(is_estimated[..., None], loadings, model.loadings),
        )

    def floor_ratios(self, model: GMM, floor: Array) -> Array:
        return model.xp.maximum(floor, _resolution(column_variances(model))) / model.variances


def _resolution(variances: Array) -> Array:
    return NOISE_ROUNDINGS * float(np.finfo(variances.dtype).eps) * variances
