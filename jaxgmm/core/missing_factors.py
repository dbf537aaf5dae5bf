"""A row's factors, given only some of its cells, under a ``low-rank`` model.

In ``factors.py``'s basis, the coordinates t have precision matrix H: the Gram matrix of the basis's observed
rows and its bottom. Given t the columns are independent, so each missing one is its row of the basis times t,
plus its own noise.
"""

from typing import NamedTuple

from jax import Array

from jaxgmm.core.factors import FactorBasis
from jaxgmm.runtime import arrays
from jaxgmm.runtime.arrays import matmul, namespace
from jaxgmm.runtime.linalg import cholesky, diagonals, inverse_upper, outer


class FactorPosterior(NamedTuple):
    """For B rows under each component, in units of the noise's standard deviations.

    Attributes:
        penalties: (K, B) the observed cells' squared distance, plus the log-determinant of H.
        completed: (K, D, B) the residuals, with the expectations of those that are missing.
        factors: (K, R, B) their expectations.
        covariances: (K, B, R, R) the inverses of H.
    """

    penalties: Array
    completed: Array
    factors: Array
    covariances: Array


def factor_posterior(basis: FactorBasis, residuals: Array, missing: Array) -> FactorPosterior:
    """For (K, D, B) standardised residuals, which are zero where the (D, B) ``missing`` is 1."""
    xp, top, bottom = namespace(residuals), basis.top, basis.bottom
    _, dims, rank = top.shape

    def gram_of_observed(top: Array) -> Array:  # a component at a time, since it takes (D, R, R) numbers
        return matmul(1 - missing.T, outer(top, top).reshape(dims, -1)).reshape(-1, rank, rank)

    root = cholesky(arrays.map(gram_of_observed, top) + matmul(bottom.mT, bottom)[:, None])
    inverse_root = inverse_upper(root.mT)
    covariances = matmul(inverse_root, inverse_root.mT)

    projections = matmul(residuals.mT, top)[..., None]
    coordinates = matmul(inverse_root, matmul(inverse_root.mT, projections))[..., 0].mT
    factors, explained = matmul(bottom, coordinates), matmul(top, coordinates)
    noise = (1 - missing)[None] * (residuals - explained)
    penalties = (noise * noise).sum(1) + (factors * factors).sum(1) + 2 * xp.log(diagonals(root)).sum(-1)
    return FactorPosterior(penalties, residuals + missing[None] * explained, factors, covariances)


def uncertainty_sums(
    basis: FactorBasis, posterior: FactorPosterior, missing: Array, weights: Array
) -> tuple[Array, Array]:
    """What the factors' uncertainty adds to the missing cells' moments, summed with (K, B) weights.

    Returns:
        Their (K, D) variances, and their (K, D, R) covariances with the factors.
    """
    k, dims, rank = basis.top.shape
    weighted = weights[:, :, None] * posterior.covariances.reshape(k, -1, rank * rank)

    def of_component(top: Array, weighted: Array) -> Array:
        return matmul(matmul(missing, weighted).reshape(dims, rank, rank), top[..., None])[..., 0]

    with_coordinates = arrays.map(of_component, basis.top, weighted)
    return (with_coordinates * basis.top).sum(-1), matmul(with_coordinates, basis.bottom.mT)
