"""EM with common principal axes: one rotation shared by diagonal components."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class CommonAxes(jaxgmm.Trainer):
    r"""EM along shared orthogonal axes: the eigenvectors of the within-class scatter matrix.

    Each step makes an M-step, and then rotates the model to the eigenvectors :math:`A` of

    .. math:: S_w = \frac{1}{N} \sum_{n, k} r_{nk} (x_n - \mu_k)(x_n - \mu_k)^T,

    where :math:`r_{nk}` are the responsibilities and :math:`\mu_k` the updated means (the paper's equation
    15, not 20). Of each rotated covariance :math:`A^T \Sigma_k A` (equation 18), only the diagonal is kept.

    The rotation is not an ascent step, so the likelihood may fall; the fit returns the best model seen. The
    result depends on the columns' units: for mixed units, use ``semi-tied``. There are no options.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(200, 1)) * [3.0, 4.0] + rng.normal(0, 0.1, (200, 2))
        >>> model = jaxgmm.fit(x, 1, trainer="common-axes").model
        >>> print(model.axes[:, 0].round(1))
        [0.6 0.8]

    References:
        Yuo and Wang, "Gaussian mixture models with common principal axes".
    """

    eager = True
    any_columns = True
    moments = "scatter"
    families = ("diag", "common-axes")

    def update(self, key: Array, stats: jaxgmm.Stats) -> jaxgmm.GMM:
        return jaxgmm.rotate(jaxgmm.m_step(stats), jaxgmm.principal_axes(stats))

    def objective(self, state: jaxgmm.GMM, stats: jaxgmm.Stats) -> Array:
        return stats.log_likelihood

    def finish(self, key: Array, state: jaxgmm.GMM, stats: jaxgmm.Stats) -> jaxgmm.GMM:
        return self.update(key, stats)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("common-axes", CommonAxes)
