"""Scoring against the other speakers: test normalisation, shrunk for small cohorts."""

import math
from dataclasses import dataclass

from jax import Array

import jaxgmm
from jaxgmm import GMM
from jaxgmm_plugins._options import at_least
from jaxgmm_plugins.ratio import Ratio

LEAST_DEVIATION = 0.01  # copies of one model have none


@dataclass(frozen=True)
class Cohort(Ratio):
    """Each model's ratio, less the mean and over the deviation of the other models' ratios.

    This cancels what a recording does to everyone's score. A few models give a poor mean and deviation, so
    the score is ``(ratio - trust * mean) / deviation ** trust``, with a trust that grows from 0 to 1.

    Attributes:
        few: with this many models or fewer, the score is the plain ratio.
        many: with this many or more, it is fully normalised.
    """

    few: int = 3
    many: int = 50

    eager = True

    def __post_init__(self) -> None:
        at_least(self, top=1, few=2, many=self.few + 1)

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        ratios = super().score(models, x, weights, background)
        if len(ratios) <= self.few:
            return ratios
        trust = min(1, math.sqrt((len(ratios) - self.few) / (self.many - self.few)))
        others, centred = len(ratios) - 1, ratios - ratios.mean()
        shifts = -centred / others  # of the mean, on leaving each model out
        variances = ((centred**2).sum() - centred**2) / others - shifts**2
        deviations = models.xp.sqrt(models.xp.maximum(variances, LEAST_DEVIATION**2))
        return (ratios - trust * (ratios.mean() + shifts)) / deviations**trust


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("cohort", Cohort)
