"""Scoring by likelihood."""

from dataclasses import dataclass

from jax import Array

import jaxgmm


@dataclass(frozen=True)
class Likelihood(jaxgmm.Scorer):
    r"""The mean log-likelihood of the frames under each model.

    With frame weights :math:`w_n`, model :math:`s` scores

    .. math:: \frac{\sum_n w_n \log p_s(x_n)}{\sum_n w_n}.

    Each model is evaluated along its own axes. No background model is needed.

    Attributes:
        missing: whether NaN cells are missing values, to be marginalised out.

    Example:
        >>> models = [jaxgmm.GMM([1.0], [[mean]], [[1.0]]) for mean in (0.0, 2.0)]
        >>> print(jaxgmm.score(models, [[-1.0], [1.0]], "likelihood").round(2))
        [-1.42 -3.42]

    References:
        Reynolds and Rose, "Robust text-independent speaker identification using Gaussian mixture speaker
        models", 1995.
    """

    missing: bool = False

    eager = True

    def score(self, models: jaxgmm.GMM, x: Array, weights: Array, background: jaxgmm.GMM | None) -> Array:
        return jaxgmm.evaluate_population(models, x, weights, missing=self.missing)


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("likelihood", Likelihood)
