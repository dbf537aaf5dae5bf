"""The distribution of impostors' scores, given a trial's quality measures; and so the threshold.

An impostor's score is a baseline, plus an offset for a shared channel, plus one for a shared noise. Each
offset is linear in the quality measures. It is uncertain, so the standard deviation grows with it, up to a
limit.
"""

import math
from dataclasses import astuple, dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import scipy

FALSE_ACCEPT = 0.05
# How one clip's scores for the people on a roster depend on each other. Chosen on the development speakers.
INTRACLASS_CORRELATION = 0.15  # in quiet
OWN_NOISE_SHARE = 0.25  # of the deviation that a noise adds; the rest moves every score alike
PRIOR_DEGREES_OF_FREEDOM = 20  # of the predicted variance, against that of the scores
# Few of the trials that it is fitted on are longer than this. In longer ones, impostors' scores vary by
# their voices more than by chance, and so in proportion to the reliability.
FITTED_RELIABILITY = 0.58


class Quality(NamedTuple):
    """The quality measures of some trials, in arrays of one shape. ``quality.py`` explains them.

    Attributes:
        reliability: the share of any similarity that the two sides' durations leave in the score.
        channel, steady_noise, transients: the signs that the two sides share each of these.
        embedded_session: an embedder's sign that they share a session; 0 without one.
    """

    reliability: np.ndarray
    channel: np.ndarray
    steady_noise: np.ndarray
    transients: np.ndarray
    embedded_session: np.ndarray


class Impostors(NamedTuple):
    """The distribution of an impostor's score in some trials, in arrays of one shape.

    Attributes:
        mean, std: as predicted.
        noise_std: the part of ``std`` that comes from a shared noise.
    """

    mean: np.ndarray
    std: np.ndarray
    noise_std: np.ndarray


@dataclass(frozen=True)
class Calibration:
    """A heteroscedastic linear regression of impostors' scores, with a correction for the upper tail.

    Attributes:
        baseline: their mean when the two sides share nothing.
        channel, steady_noise, transients, embedded_session: the slope on each of those measures.
        std: their standard deviation with no offset.
        channel_std, noise_std: the most that each offset adds to it.
        saturation: the offset that adds three quarters of that; the growth is a hyperbolic tangent.
        skew: a quantile lies ``z + skew * z**2`` standard deviations above the mean, for a normal deviate z.
    """

    baseline: float = 0.0
    channel: float = 0.0
    steady_noise: float = 0.0
    transients: float = 0.0
    embedded_session: float = 0.0
    std: float = 1.0
    channel_std: float = 0.0
    noise_std: float = 0.0
    saturation: float = 1.0
    skew: float = 0.0

    def __post_init__(self) -> None:
        if not np.isfinite(astuple(self)).all() or min(self.std, self.saturation) <= 0:
            raise ValueError("its calibration is not finite, or has no spread")

    @classmethod
    def fit(cls, scores: np.ndarray, quality: Quality, baseline: float) -> "Calibration":
        """From flat impostor trials, by least squares: of the scores, and then of the residuals' sizes."""
        slopes = _regression(np.stack(quality[1:], axis=-1), scores - baseline)
        fitted = replace(cls(baseline, *slopes), saturation=float(scores.std()))
        residuals = scores - fitted.predict(quality).mean

        sizes = np.abs(residuals) * math.sqrt(math.pi / 2)  # whose mean is the standard deviation
        design, stds = fitted._std_regressors(quality), np.ones(len(scores))
        for _ in range(3):  # reweighted, since a larger size is a noisier one
            std, channel_std, noise_std = _regression(design / stds[:, None], sizes / stds)
            std = max(std, float(sizes.mean()) / 4)  # a steep line could pass through zero
            stds = design @ [std, channel_std, noise_std]

        deviate = NormalDist().inv_cdf(0.99)
        skew = max(float(np.quantile(residuals / stds, 0.99)) - deviate, 0) / deviate**2
        return replace(fitted, std=std, channel_std=channel_std, noise_std=noise_std, skew=skew)

    def widened(self, factor: float) -> "Calibration":
        """With every standard deviation multiplied by this."""
        return replace(
            self,
            std=factor * self.std,
            channel_std=factor * self.channel_std,
            noise_std=factor * self.noise_std,
        )

    def predict(self, quality: Quality) -> Impostors:
        mean = self.baseline + self._channel_offsets(quality) + self._noise_offsets(quality)
        parts = self._std_regressors(quality) * [self.std, self.channel_std, self.noise_std]
        parts *= np.maximum(quality.reliability / FITTED_RELIABILITY, 1)[..., None]
        return Impostors(mean, parts.sum(-1), parts[..., -1])

    def _channel_offsets(self, quality: Quality) -> np.ndarray:
        return self.channel * quality.channel + self.embedded_session * quality.embedded_session

    def _noise_offsets(self, quality: Quality) -> np.ndarray:
        return self.steady_noise * quality.steady_noise + self.transients * quality.transients

    def _std_regressors(self, quality: Quality) -> np.ndarray:
        channel = np.tanh(self._channel_offsets(quality) / self.saturation)
        # The channel's measure has the duration in it already, and that of a steady noise has not.
        noise = np.tanh(self._noise_offsets(quality) / self.saturation) * quality.reliability
        return np.stack([np.ones_like(noise), channel, noise], axis=-1)

    def threshold(self, mean: Any, std: Any, false_accept: float) -> Any:
        """The score that impostors reach at this rate, against one person."""
        deviate = -NormalDist().inv_cdf(min(max(false_accept, 1e-300), 1 - 1e-16))
        return mean + std * (deviate + self.skew * max(deviate, 0) ** 2)

    def roster_threshold(
        self, predicted: Impostors, others: np.ndarray, noise_levels: np.ndarray, false_accept: float
    ) -> float:
        """The score that an impostor reaches at this rate, against any of N voices.

        Args:
            predicted: (N,) for the clip and each voice, the closest first.
            others: (N - 1,) the clip's scores for the other voices.
            noise_levels: (N,) of the voices' enrolments, from 0 to 1.
            false_accept: for all the voices together.
        """
        if not len(others):
            return float(self.threshold(predicted.mean[0], predicted.std[0], false_accept))
        mean, std = self._posterior(Impostors(*(own.mean() for own in predicted)), others)
        together = self.threshold(mean, std, _rate_of_any(1 / len(predicted.mean), false_accept))
        # The others say nothing of a noise that only the closest person was enrolled in. So that person's
        # own threshold is a floor: at twice the rate after a quiet enrolment, and down to the rate itself as
        # theirs is noisy, and noisier than the others'.
        excess_noise = noise_levels[0] - noise_levels[1:].mean()
        multiple = np.clip(2 - noise_levels[0] - excess_noise, 1, 2)
        floor = self.threshold(predicted.mean[0], predicted.std[0], _rate_of_any(multiple, false_accept))
        return float(max(together, floor))

    def _posterior(self, prior: Impostors, others: np.ndarray) -> tuple[Any, Any]:
        """The mean and standard deviation of one more impostor score, given the clip's ``others``.

        It is T-norm with a prior, by a one-way random-effects model: a score is an effect of the clip, which
        is the same for everyone, plus a residual.
        """
        own_std = prior.std - (1 - OWN_NOISE_SHARE) * prior.noise_std
        residual_variance = (1 - INTRACLASS_CORRELATION) * own_std**2
        effect_variance = prior.std**2 - residual_variance
        shrinkage = residual_variance / (residual_variance + len(others) * effect_variance)
        mean = shrinkage * prior.mean + (1 - shrinkage) * others.mean()

        # The spread beyond `self.std` comes with the offset, so it goes as far as the offset proves absent.
        offset_share = np.clip((mean - self.baseline) / max(prior.mean - self.baseline, 1e-30), 0, 1)
        residual_variance *= (offset_share + (1 - offset_share) * self.std / own_std) ** 2
        squares = PRIOR_DEGREES_OF_FREEDOM * residual_variance + len(others) * others.var()
        residual_variance = squares / (PRIOR_DEGREES_OF_FREEDOM + len(others) - 1)
        return mean, np.sqrt(residual_variance + shrinkage * effect_variance)


def _regression(design: np.ndarray, targets: np.ndarray) -> list[float]:
    """Non-negative least-squares coefficients."""
    return list(map(float, scipy.optimize.nnls(design, targets)[0]))


def _rate_of_any(trials: float, rate: float) -> float:
    """That of any false accept in so many independent trials, which need not be a whole number."""
    return -math.expm1(trials * math.log1p(-rate))


def check_rate(false_accept: float) -> None:
    if not 0 < false_accept < 1:
        raise ValueError(f"the false-accept rate must be between 0 and 1, such as 0.05; got {false_accept}")
