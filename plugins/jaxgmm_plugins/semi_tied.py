"""Semi-tied covariances: one linear transform shared by diagonal components."""

from dataclasses import dataclass

from jax import Array

import jaxgmm
from jaxgmm import GMM, backend

matmul = backend.matmul


@dataclass(frozen=True)
class SemiTied(jaxgmm.Trainer):
    r"""Maximum likelihood for a linear transform that diagonal components share (also called MLLT).

    Component :math:`k` has the precision matrix :math:`A \operatorname{diag}(v_k)^{-1} A^T`, where the axes
    :math:`A` need not be orthogonal. Each step is an M-step along the current axes, and then one sweep that
    replaces each column :math:`a_j` by the best one given the others:

    .. math:: a_j = \frac{G_j^{-1} c_j}{\sqrt{c_j^T G_j^{-1} c_j}}, \quad
        G_j = \sum_k \frac{\pi_k}{v_{kj}} S_k.

    Here :math:`c_j` is row :math:`j` of :math:`A^{-1}`, and :math:`S_k` is the component's sample covariance.
    A step never lowers the likelihood, and does not depend on the columns' units.

    Attributes:
        accelerate: whether the loop extrapolates along the path of the updates, as for ``em``.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) @ [[1.0, 2.0], [0.0, 1.0]]
        >>> model = jaxgmm.fit(x, 1, trainer="semi-tied").model
        >>> np.allclose(jaxgmm.covariances(model)[0], np.cov(x.T, bias=True), atol=0.01)
        True

    References:
        Gales, "Semi-tied covariance matrices for hidden Markov models", 1999.
    """

    accelerate: bool = True

    eager = True
    any_columns = True
    moments = "full"
    families = ("diag", "common-axes", "semi-tied")

    def update(self, key: Array, stats: jaxgmm.Stats) -> GMM:
        stats = stats.above_floor()
        xp = stats.model.xp
        model = jaxgmm.m_step(stats)
        axes = xp.eye(model.num_dimensions, dtype=model.dtype) if model.axes is None else model.axes
        model = model.replace(axes=axes, covariance="semi-tied")

        covariances = _sample_covariances(stats)
        transform = _sweep(model.weights, covariances, model.variances)
        variances = (matmul(covariances, transform[None]) * transform[None]).sum(1)
        transformed = model.replace(axes=matmul(axes, transform), variances=variances)
        transformed = jaxgmm.clamp(transformed, stats.floor)

        # The sweep ignores the variance floor, so where that binds it may do harm.
        with_sweep = jaxgmm.expected_log_likelihood(stats, transformed)
        without_sweep = jaxgmm.expected_log_likelihood(stats, model)
        return backend.choose(with_sweep >= without_sweep, transformed, model)

    def objective(self, state: GMM, stats: jaxgmm.Stats) -> Array:
        return stats.log_likelihood


def _sample_covariances(stats: jaxgmm.Stats) -> Array:
    """(K, D, D) about the updated means, along the current axes."""
    assert stats.full is not None
    counts = stats.model.xp.where(stats.counts > 0, stats.counts, 1)[:, None]
    mean_shifts = stats.first / counts
    return stats.full / counts[:, :, None] - mean_shifts[:, :, None] * mean_shifts[:, None, :]


def _sweep(weights: Array, covariances: Array, variances: Array) -> Array:
    """The (D, D) transform from the current axes to new ones, by Gales's update of each column in order."""
    xp = backend.namespace(variances)
    k, dims = variances.shape
    identity = xp.eye(dims, dtype=variances.dtype)

    # Floored variances on the diagonal keep the solves defined, and unit pooled variance keeps them accurate.
    pooled_stds = xp.sqrt(matmul(weights, variances))
    floored = covariances * (1 - identity)[None] + variances[:, :, None] * identity[None]
    standardised = floored / (pooled_stds[:, None] * pooled_stds[None, :])[None]
    weighted_precisions = weights[:, None] * pooled_stds[None] ** 2 / variances

    def update_column(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        transform, inverse = carry
        gram = matmul(weighted_precisions[:, j], standardised.reshape(k, -1)).reshape(dims, dims)  # G_j
        cofactors = inverse[j]  # c_j: the cofactors of column j, over the determinant
        direction = _solve_positive_definite(gram, cofactors)
        column = direction / xp.sqrt(matmul(direction, cofactors))
        column = xp.where(xp.isfinite(column).all(), column, transform[:, j])

        # The Sherman-Morrison formula gives the inverse after one column changes.
        coordinates = matmul(inverse, column)
        correction = (coordinates - identity[j])[:, None] * cofactors[None] / coordinates[j]
        return backend.set_at(transform, (slice(None), j), column), inverse - correction

    transform, _ = backend.fori_loop(0, dims, update_column, (identity, identity))
    return transform * pooled_stds[None, :] / pooled_stds[:, None]


def _solve_positive_definite(matrix: Array, vector: Array) -> Array:
    """Solves by Cholesky factorisation, which gives NaN if the matrix is not positive definite."""
    lower = backend.cholesky(matrix)
    forward = backend.solve_lower(lower, vector[:, None])
    # The backend solves only lower-triangular systems. An upper one is lower when both axes are reversed.
    reversed_solution = backend.solve_lower(lower.T[::-1, ::-1], forward[::-1])
    return reversed_solution[::-1, 0]


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("semi-tied", SemiTied)
