"""Test normalisation (T-norm) of likelihood ratios, shrunk for small cohorts."""

import math
from dataclasses import dataclass

from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._options import at_least
from jaxgmm_plugins.ratio import Ratio

MIN_STD = 0.01  # the scores of copies of one model have a standard deviation of zero


@dataclass(frozen=True)
class Cohort(Ratio):
    r"""T-norm: each model's log-likelihood ratio, standardised by those of the other models.

    This cancels what a recording does to every model's score. Let :math:`\Lambda_s` be the ``ratio`` score of
    model :math:`s`, and :math:`m_s` and :math:`\sigma_s` the mean and standard deviation of the other models'
    scores. A small cohort estimates these poorly, so with :math:`S` models the score is

    .. math:: \frac{\Lambda_s - t m_s}{\sigma_s^t}, \quad
        t = \sqrt{\frac{S - \text{few}}{\text{many} - \text{few}}},

    where the strength of the normalisation, :math:`t`, is held between 0 and 1.

    Attributes:
        top: how many background components are evaluated for each frame, as for ``ratio``.
        few: with this many models or fewer, the score is the plain ratio.
        many: with this many or more, it is the full T-norm.

    Example:
        >>> ubm = jaxgmm.GMM([0.5, 0.5], [[-5.0], [5.0]], [[1.0], [1.0]])
        >>> models = [ubm.replace(means=ubm.means + shift) for shift in (-1.0, 0.0, 1.0, 2.0)]
        >>> scores = jaxgmm.score(models, [[-4.0], [6.0]], "cohort", background=ubm)
        >>> int(scores.argmax())
        2

    References:
        Auckenthaler, Carey and Lloyd-Thomas, "Score normalization for text-independent speaker verification
        systems", 2000.
    """

    few: int = 3
    many: int = 50

    eager = True

    def __post_init__(self) -> None:
        at_least(self, top=1, few=2, many=self.few + 1)

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        ratios = super().score(models, x, weights, background)
        num_models = len(ratios)
        if num_models <= self.few:
            return ratios
        strength = min(1, math.sqrt((num_models - self.few) / (self.many - self.few)))
        cohort_means, cohort_stds = _leave_one_out_moments(ratios)
        return (ratios - strength * cohort_means) / cohort_stds**strength


def _leave_one_out_moments(scores: Array) -> tuple[Array, Array]:
    """For each of the (S,) scores, the mean and the standard deviation of the others."""
    xp = backend.namespace(scores)
    num_others = len(scores) - 1
    residuals = scores - scores.mean()
    mean_shifts = -residuals / num_others
    sums_of_squares = (residuals**2).sum() - residuals**2
    variances = sums_of_squares / num_others - mean_shifts**2
    stds = xp.sqrt(xp.maximum(variances, MIN_STD**2))
    return scores.mean() + mean_shifts, stds


@jaxgmm.hookimpl
def register_scorers(register: jaxgmm.Register) -> None:
    register("cohort", Cohort)
