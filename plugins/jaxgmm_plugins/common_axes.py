"""Yuo and Wang, "Gaussian mixture models with common principal axes"."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class CommonAxes(jaxgmm.Trainer):
    """EM along shared axes that turn, at each step, to the eigenvectors of the within-class scatter.

    The scatter is taken about the new means (the paper's equation 15, not 20), and of the turned covariance
    (equation 18) only the diagonal is kept. The turn is not an ascent step, so the likelihood may fall; the
    loop returns the best model seen. The result depends on the columns' units: for mixed units, use
    ``semi-tied``.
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
