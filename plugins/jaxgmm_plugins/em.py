"""Expectation-maximisation."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class EM(jaxgmm.Trainer):
    r"""Maximum likelihood by expectation-maximisation (EM), for every covariance family.

    With responsibilities :math:`r_{nk}` and counts :math:`N_k = \sum_n r_{nk}`, a step sets

    .. math:: \pi_k = \frac{N_k}{N}, \quad \mu_k = \frac{1}{N_k} \sum_n r_{nk} x_n, \quad
        \Sigma_k = \frac{1}{N_k} \sum_n r_{nk} (x_n - \mu_k)(x_n - \mu_k)^T,

    with :math:`\Sigma_k` constrained to the covariance family and kept above the variance floor.

    Attributes:
        accelerate: whether the loop extrapolates along EM's path, keeping only what raises the likelihood.
            A fit with ``tolerance=0`` is never accelerated.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> x = np.concatenate([rng.normal(0, 1, (100, 2)), rng.normal(10, 1, (300, 2))])
        >>> model = jaxgmm.fit(x, 2, trainer="em").model
        >>> print(np.sort(model.weights).round(2))
        [0.25 0.75]

    References:
        Dempster, Laird and Rubin, "Maximum likelihood from incomplete data via the EM algorithm", 1977.
    """

    accelerate: bool = True

    eager = True
    any_columns = True

    def update(self, key: Array, stats: jaxgmm.Stats) -> jaxgmm.GMM:
        return jaxgmm.m_step(stats)

    def objective(self, state: jaxgmm.GMM, stats: jaxgmm.Stats) -> Array | None:
        # A subclass with its own update may have a prior, and then does not maximise the likelihood.
        is_plain_em = type(self).update == EM.update and type(self).step == EM.step
        return stats.log_likelihood if is_plain_em else None

    def finish(self, key: Array, state: jaxgmm.GMM, stats: jaxgmm.Stats) -> jaxgmm.GMM:
        return self.update(key, stats)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("em", EM)
