r"""The algebra of a factor analyser's covariance, :math:`W W^T + \Psi`, without any (D, D) matrix.

A row is :math:`\mu + W z + \Psi^{1/2} e`, with the R factors z and the noise e standard normal. For the
standardised residual :math:`u = \Psi^{-1/2} (x - \mu)`, the squared Mahalanobis distance is that of a
least-squares problem,

.. math:: \min_z \| u - \Psi^{-1/2} W z \|^2 + \| z \|^2,

whose solution is :math:`E[z \mid x]`. One QR decomposition solves it for every row. Woodbury's identity gives
the same distance as a difference, which cancels in float32 where the factors explain nearly everything.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from jax import Array

from jaxgmm.runtime.arrays import matmul
from jaxgmm.runtime.linalg import diagonal_matrices, diagonals, orthonormal_columns, squared_norms

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM


class FactorBasis(NamedTuple):
    """For each component, an orthonormal basis of the standardised loadings stacked on the identity.

    A row's coordinates in it are ``t = u @ top``. Its expected factors are then ``bottom @ t``, their
    covariance is ``bottom @ bottom.T``, and the noise that they leave is ``u - top @ t``.

    Attributes:
        columns: (K, D + R, R) ``top`` above ``bottom``.
    """

    columns: Array

    @property
    def top(self) -> Array:
        return self.columns[..., : -self.columns.shape[-1], :]

    @property
    def bottom(self) -> Array:
        return self.columns[..., -self.columns.shape[-1] :, :]

    @property
    def factor_covariances(self) -> Array:
        """(K, R, R) given a row."""
        return matmul(self.bottom, self.bottom.mT)


def factor_basis(model: GMM) -> FactorBasis:
    if model.known_basis is not None:
        return model.known_basis
    assert model.loadings is not None
    xp, standardised = model.xp, model.loadings * model.variances[..., None] ** -0.5
    identity = diagonal_matrices(xp.ones_like(standardised[..., 0, :]))
    return FactorBasis(orthonormal_columns(xp.concatenate([standardised, identity], axis=-2)))


def with_basis(model: GMM) -> GMM:
    """A copy that holds its basis, for several uses in a row. ``replace`` drops it."""
    if model.loadings is None or model.known_basis is not None:
        return model
    copy = model.replace()
    vars(copy)["known_basis"] = factor_basis(model)
    return copy


def log_volume_ratios(model: GMM) -> Array:
    """(K,) half the log-determinant of each covariance, less that of its noise. ``bottom`` is triangular."""
    return -model.xp.log(abs(diagonals(factor_basis(model).bottom))).sum(-1)


def regressions(model: GMM) -> Array:
    """(K, D, R) the expected factors of a row are ``(x - means[k]) @ regressions[k]``."""
    basis = factor_basis(model)
    return matmul(basis.top, basis.bottom.mT) * model.variances[..., None] ** -0.5


def factors_and_distances(model: GMM, residuals: Array) -> tuple[Array, Array]:
    """The (K, R, B) expected factors and (K, B) squared Mahalanobis distances of (K, D, B) residuals."""
    basis, standardised = factor_basis(model), residuals * model.variances[..., None] ** -0.5
    coordinates = matmul(basis.top.mT, standardised)
    factors, noise = matmul(basis.bottom, coordinates), standardised - matmul(basis.top, coordinates)
    return factors, (noise * noise).sum(-2) + (factors * factors).sum(-2)


def column_precisions(model: GMM) -> Array:
    """(K, D) the diagonals of the precision matrices."""
    return (1 - squared_norms(factor_basis(model).top)) / model.variances
