"""The distribution of impostors' scores, given a trial's quality measures.

An impostor's score is a baseline, plus offsets for a shared channel, a shared steady noise and shared
transients. Each offset is linear in a quality measure. The first two are uncertain, so the standard deviation
grows with them, up to a limit. That of transients is measured in the score itself, and adds none.
"""

import math
from dataclasses import astuple, dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import scipy

from jaxgmm.speakers.backend.threshold import ImpostorDistribution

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


@dataclass(frozen=True)
class Calibration:
    """A heteroscedastic linear regression of impostors' scores, with a correction for the upper tail.

    Attributes:
        baseline: their mean when the two sides share nothing.
        channel, steady_noise, transients, embedded_session: the slope on each of those measures.
        std: their standard deviation with no offset.
        channel_std, noise_std: the most that the offsets of a channel and of a steady noise add to it.
        saturation: the offset that adds three quarters of that; the growth is a hyperbolic tangent.
        skew: of the upper tail, as ``ImpostorDistribution`` defines it.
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

    def predict(self, quality: Quality) -> ImpostorDistribution:
        noise_offsets = self.steady_noise * quality.steady_noise + self.transients * quality.transients
        mean = self.baseline + self._channel_offsets(quality) + noise_offsets
        stds = self._std_regressors(quality) * [self.std, self.channel_std, self.noise_std]
        return ImpostorDistribution(
            mean=mean,
            std=stds.sum(-1),
            base_mean=np.full_like(mean, self.baseline),
            base_std=stds[..., 0],
            noise_std=stds[..., -1],
            skew=np.full_like(mean, self.skew),
        )

    def _channel_offsets(self, quality: Quality) -> np.ndarray:
        return self.channel * quality.channel + self.embedded_session * quality.embedded_session

    def _std_regressors(self, quality: Quality) -> np.ndarray:
        channel = np.tanh(self._channel_offsets(quality) / self.saturation)
        # The channel's measure has the duration in it already, and that of a steady noise has not.
        noise = np.tanh(self.steady_noise * quality.steady_noise / self.saturation) * quality.reliability
        extrapolation = np.maximum(quality.reliability / FITTED_RELIABILITY, 1)
        return np.stack([np.ones_like(noise), channel, noise], axis=-1) * extrapolation[..., None]


def _regression(design: np.ndarray, targets: np.ndarray) -> list[float]:
    """Non-negative least-squares coefficients."""
    return list(map(float, scipy.optimize.nnls(design, targets)[0]))
