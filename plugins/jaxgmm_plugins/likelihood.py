"""Scoring by likelihood."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class Likelihood(jaxgmm.Scorer):
    """The mean log-likelihood of the frames, with each model in its own axes."""

    missing: bool = False

    eager = True

    def score(self, models: jaxgmm.GMM, x: Array, weights: Array, background: jaxgmm.GMM | None) -> Array:
        return jaxgmm.evaluate_population(models, x, weights, missing=self.missing)


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("likelihood", Likelihood)
