"""A third-party trainer and scorer: the result of the tutorial in docs/plugins.md."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

import jaxgmm
from jaxgmm import GMM, Stats


@dataclass(frozen=True)
class DampedEM(jaxgmm.Trainer):
    """Move part of the way to the M-step's model; ``rate=1`` is plain EM."""

    rate: float = 0.5

    def update(self, key: Array, stats: Stats) -> GMM:
        return jax.tree.map(lambda old, new: old + self.rate * (new - old), stats.model, jaxgmm.m_step(stats))


@dataclass(frozen=True)
class Capped(jaxgmm.Scorer):
    """The mean log-likelihood, except that no frame costs a model more than ``cap`` beside the best one."""

    cap: float = 5.0

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        densities = jaxgmm.log_prob(models, x)
        capped = jnp.maximum(densities, densities.max(0, keepdims=True) - self.cap)
        return jnp.average(capped, axis=1, weights=weights)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("damped-em", DampedEM)


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("capped", Capped)
