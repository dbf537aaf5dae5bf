"""From the predicted distribution of impostors' scores to a threshold, for one person or for a roster."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

FALSE_ACCEPT = 0.05
# How one clip's scores for the people on a roster depend on each other. These are not estimates: they were
# tuned so that rosters of real speakers keep the rate.
INTRACLASS_CORRELATION = 0.54  # in quiet
INDIVIDUAL_NOISE_SHARE = 0.3  # of the deviation that a noise adds; the rest moves every score alike
PRIOR_DEGREES_OF_FREEDOM = 20  # of the predicted variance, against that of the scores


class ImpostorDistribution(NamedTuple):
    """That of an impostor's score in some trials, in arrays of one shape.

    Attributes:
        mean, std: as a calibration predicts them.
        base_mean, base_std: what they would be if the two sides shared no channel and no noise.
        noise_std: the part of ``std`` that comes from a shared steady noise.
        skew: a quantile lies ``z + skew * z**2`` standard deviations above the mean, for a deviate z > 0.
    """

    mean: Any
    std: Any
    base_mean: Any
    base_std: Any
    noise_std: Any
    skew: Any

    def threshold(self, false_accept: float, degrees_of_freedom: float = math.inf) -> Any:
        """The score that impostors reach at this rate, in each trial by itself.

        If ``std`` is an estimate with so many degrees of freedom, the quantile is about Student's.
        """
        deviate = -NormalDist().inv_cdf(min(max(false_accept, 1e-300), 1 - 1e-16))
        # Fisher's expansion of Student's quantile, since SciPy's would add 0.2 s to every command.
        deviate += (deviate**3 + deviate) / (4 * degrees_of_freedom)
        return self.mean + self.std * (deviate + self.skew * max(deviate, 0) ** 2)

    def select(self, index: Any) -> "ImpostorDistribution":
        return ImpostorDistribution(*(array[index] for array in self))


def roster_threshold(
    predicted: ImpostorDistribution, others: np.ndarray, noise_levels: np.ndarray, false_accept: float
) -> float:
    """The score that an impostor reaches at this rate, against any of N voices.

    Args:
        predicted: (N,) for the clip and each voice, the closest first.
        others: (N - 1,) the clip's scores for the other voices.
        noise_levels: (N,) of the voices' enrolments, from 0 to 1.
        false_accept: for all the voices together.
    """
    closest = predicted.select(0)
    if not len(others):
        return float(closest.threshold(false_accept))
    prior = ImpostorDistribution(*(array.mean() for array in predicted))
    rate_for_each = _rate_of_any(1 / (1 + len(others)), false_accept)  # the Sidak correction
    posterior, degrees_of_freedom = _posterior(prior, others)
    together = posterior.threshold(rate_for_each, degrees_of_freedom)

    # The others say nothing of a channel or a noise that only the closest person has. So that person's own
    # threshold is a floor, at twice the rate in quiet. Noise raises impostors' scores most, so it takes that
    # down towards the rate itself; and faster if the others, being quieter, cannot share it.
    excess_noise = noise_levels[0] - noise_levels[1:].mean()
    multiple = np.clip(2 - noise_levels[0] - excess_noise, 1, 2)
    floor = closest.threshold(_rate_of_any(multiple, false_accept))
    return float(max(together, floor))


def _posterior(prior: ImpostorDistribution, others: np.ndarray) -> tuple[ImpostorDistribution, int]:
    """One more impostor score's distribution, given the same clip's ``others``, and its degrees of freedom.

    It is T-norm with a prior, by a one-way random-effects model: a score is an effect of the clip, which is
    the same for everyone, plus a residual.
    """
    individual_std = prior.std - (1 - INDIVIDUAL_NOISE_SHARE) * prior.noise_std
    residual_variance = (1 - INTRACLASS_CORRELATION) * individual_std**2
    effect_variance = prior.std**2 - residual_variance
    shrinkage = residual_variance / (residual_variance + len(others) * effect_variance)
    mean = shrinkage * prior.mean + (1 - shrinkage) * others.mean()

    # The deviation beyond the base is caused by the offset, so it is scaled by how much of that is seen.
    observed_offset, predicted_offset = mean - prior.base_mean, prior.mean - prior.base_mean
    offset_ratio = np.clip(observed_offset / max(predicted_offset, 1e-30), 0, 1)
    individual_std = prior.base_std + offset_ratio * (individual_std - prior.base_std)
    prior_squares = PRIOR_DEGREES_OF_FREEDOM * (1 - INTRACLASS_CORRELATION) * individual_std**2
    degrees_of_freedom = PRIOR_DEGREES_OF_FREEDOM + len(others) - 1
    residual_variance = (prior_squares + len(others) * others.var()) / degrees_of_freedom
    std = np.sqrt(residual_variance + shrinkage * effect_variance)
    return prior._replace(mean=mean, std=std), degrees_of_freedom


def _rate_of_any(trials: float, rate: float) -> float:
    """That of any false accept in so many independent trials, which need not be a whole number."""
    return -math.expm1(trials * math.log1p(-rate))


def check_rate(false_accept: float) -> None:
    if not 0 < false_accept < 1:
        raise ValueError(f"the false-accept rate must be between 0 and 1, such as 0.05; got {false_accept}")
