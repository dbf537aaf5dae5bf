"""Scoring by a vote of the frames."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class Vote(jaxgmm.Scorer):
    """The share of frames that each model wins, so that a few wild ones cannot decide. Ties are shared."""

    missing: bool = False

    eager = True

    def score(self, models: jaxgmm.GMM, x: Array, weights: Array, background: jaxgmm.GMM | None) -> Array:
        xp, densities = models.xp, jaxgmm.log_prob(models, x, missing=self.missing)
        wins = densities == densities.max(0, keepdims=True)
        ballots = xp.where(weights != 0, weights / wins.sum(0, dtype=weights.dtype), 0)
        return xp.where(wins, ballots[None], 0).sum(1) / weights.sum()


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("vote", Vote)
