"""Third-party trainers and a scorer: the result of the tutorial in docs/plugins.md."""

from dataclasses import dataclass

import jax
from jax import Array

import jaxgmm
from jaxgmm import GMM, Stats


@dataclass(frozen=True)
class DampedEM(jaxgmm.Trainer):
    """Move part of the way to the M-step's model; ``rate=1`` is plain EM."""

    rate: float = 0.5

    eager = True

    def update(self, key: Array, stats: Stats) -> GMM:
        return jax.tree.map(lambda old, new: old + self.rate * (new - old), stats.model, jaxgmm.m_step(stats))


@dataclass(frozen=True)
class Shrunk(jaxgmm.Trainer):
    """EM with a prior on the variances, as if each component had ``rows`` more rows of this ``variance``."""

    rows: float = 20.0
    variance: float = 1.0

    eager = True
    families = ("diag",)

    def update(self, key: Array, stats: Stats) -> GMM:
        model, counts = jaxgmm.m_step(stats), stats.counts[:, None]
        return model.replace(
            variances=(counts * model.variances + self.rows * self.variance) / (counts + self.rows)
        )

    def objective(self, state: GMM, stats: Stats) -> Array:
        variances = stats.model.variances
        log_prior = -self.rows / 2 * (stats.model.xp.log(variances) + self.variance / variances).sum((1, 2))
        return stats.log_likelihood + log_prior / stats.total_weight


@dataclass(frozen=True)
class Capped(jaxgmm.Scorer):
    """The mean log-likelihood, except that no frame costs a model more than ``cap`` beside the best one."""

    cap: float = 5.0

    eager = True

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        densities = jaxgmm.log_prob(models, x)
        capped = models.xp.maximum(densities, densities.max(0, keepdims=True) - self.cap)
        return models.xp.average(capped, axis=1, weights=weights)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("damped-em", DampedEM)
    register("shrunk", Shrunk)


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("capped", Capped)
