"""Expectation-maximisation."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class EM(jaxgmm.Trainer):
    """Plain maximum likelihood, for every covariance family.

    Attributes:
        accelerate: let the loop extrapolate along EM's path, keeping only what raises the likelihood.
            A fit with ``tolerance=0`` is never accelerated.
    """

    accelerate: bool = True

    eager = True
    any_columns = True

    def update(self, key: Array, stats: jaxgmm.Stats) -> jaxgmm.GMM:
        return jaxgmm.m_step(stats)

    def objective(self, state: jaxgmm.GMM, stats: jaxgmm.Stats) -> Array | None:
        plain = (type(self).update, type(self).step) == (EM.update, EM.step)  # a subclass may have a prior
        return stats.log_likelihood if plain else None

    def finish(self, key: Array, state: jaxgmm.GMM, stats: jaxgmm.Stats) -> jaxgmm.GMM:
        return self.update(key, stats)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("em", EM)
