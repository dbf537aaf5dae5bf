"""Scoring by a vote of the frames."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class Vote(jaxgmm.Scorer):
    r"""The proportion of frames for which each model is the likeliest.

    With frame weights :math:`w_n`, model :math:`s` scores

    .. math:: \frac{\sum_n w_n [s = \arg\max_j p_j(x_n)]}{\sum_n w_n}.

    Models that tie on a frame divide its vote equally. A frame has one vote however unlikely it is, so a few
    outliers cannot decide the result.

    Attributes:
        missing: whether NaN cells are missing values, to be marginalised out.

    Example:
        >>> models = [jaxgmm.GMM([1.0], [[mean]], [[1.0]]) for mean in (0.0, 2.0)]
        >>> print(jaxgmm.score(models, [[-0.5], [0.0], [0.5], [50.0]], "vote"))
        [0.75 0.25]
    """

    missing: bool = False

    eager = True

    def score(self, models: jaxgmm.GMM, x: Array, weights: Array, background: jaxgmm.GMM | None) -> Array:
        xp = models.xp
        log_densities = jaxgmm.log_prob(models, x, missing=self.missing)
        wins = log_densities == log_densities.max(0, keepdims=True)
        num_winners = wins.sum(0, dtype=weights.dtype)
        votes = xp.where(weights != 0, weights / num_winners, 0)
        return xp.where(wins, votes[None], 0).sum(1) / weights.sum()


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("vote", Vote)
