"""Scoring by a vote of the frames."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

import jaxgmm


@dataclass(frozen=True)
class Vote(jaxgmm.Scorer):
    """The share of frames that each model wins, so that a few wild ones cannot decide. Ties are shared."""

    def score(self, models: jaxgmm.GMM, x: Array, weights: Array, background: jaxgmm.GMM | None) -> Array:
        densities = jaxgmm.log_prob(models, x)
        wins = densities == densities.max(0, keepdims=True)
        ballots = jnp.where(weights != 0, weights / wins.sum(0), 0)
        return jnp.where(wins, ballots[None], 0).sum(1) / weights.sum()


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("vote", Vote)
