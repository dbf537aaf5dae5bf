"""The distribution of impostors' scores, given a trial's quality measures; and so the threshold.

An impostor's score is a baseline, plus an offset that is linear in the quality measures, plus noise whose
standard deviation grows with that offset. The clip's scores for the others on the roster, who are impostors
to it, then update that mean and variance, as in T-norm.
"""

import math
from dataclasses import astuple, dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

FALSE_ACCEPT = 0.05
PRIOR_SCORES = 5  # the predicted mean and variance count as much as so many scores for others on the roster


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

    @property
    def regressors(self) -> np.ndarray:
        """(..., 4) what the offset is linear in."""
        signs = np.stack([self.channel, self.steady_noise, self.transients], axis=-1)
        return np.concatenate(
            [self.reliability[..., None] * signs, self.embedded_session[..., None]], axis=-1
        )


@dataclass(frozen=True)
class Calibration:
    """A heteroscedastic linear regression of impostors' scores, with a correction for the upper tail.

    Attributes:
        baseline: their mean when the two sides share nothing.
        channel, steady_noise, transients, embedded_session: the slope on each of those measures.
        std, std_slope: their standard deviation with no offset, and its growth with the offset.
        saturation: the offset at which that growth stops, for sides of unlimited length.
        skew: a quantile lies ``z + skew * z**2`` standard deviations above the mean, for a normal deviate z.
    """

    baseline: float = 0.0
    channel: float = 0.0
    steady_noise: float = 0.0
    transients: float = 0.0
    std: float = 1.0
    std_slope: float = 0.0
    saturation: float = 0.0
    skew: float = 0.0
    embedded_session: float = 0.0

    def __post_init__(self) -> None:
        if not np.isfinite(astuple(self)).all() or self.std <= 0:
            raise ValueError("its calibration is not finite, or has no spread")

    @classmethod
    def fit(cls, scores: np.ndarray, quality: Quality, baseline: float) -> "Calibration":
        """From flat impostor trials, by iteratively reweighted least squares."""
        regressors, roots = quality.regressors, np.sqrt(quality.reliability)
        stds = np.ones(len(scores))
        for _ in range(3):
            slopes = _regression(regressors, scores - baseline, stds)
            offsets = regressors @ slopes
            residuals = scores - baseline - offsets

            saturation = np.median(offsets / roots)
            design = np.column_stack([np.ones(len(scores)), np.minimum(offsets, saturation * roots)])
            sizes = np.abs(residuals) * math.sqrt(math.pi / 2)  # whose mean is the standard deviation
            std, std_slope = _regression(design, sizes, stds)
            std = max(std, sizes.mean() / 4)  # a steep line could pass through zero
            stds = design @ [std, std_slope]

        deviate = NormalDist().inv_cdf(0.99)
        skew = max(np.quantile(residuals / stds, 0.99) - deviate, 0) / deviate**2
        *of_mixtures, of_embedder = slopes
        return cls(*map(float, (baseline, *of_mixtures, std, std_slope, saturation, skew, of_embedder)))

    def widened(self, factor: float) -> "Calibration":
        return replace(self, std=factor * self.std, std_slope=factor * self.std_slope)

    def impostor_means(self, quality: Quality) -> np.ndarray:
        slopes = [self.channel, self.steady_noise, self.transients, self.embedded_session]
        return self.baseline + quality.regressors @ slopes

    def z_scores(self, scores: np.ndarray, means: np.ndarray, reliabilities: np.ndarray) -> np.ndarray:
        """How many standard deviations of impostors of these means the scores lie above them."""
        return (scores - means) / self._std(means, reliabilities)

    def threshold(self, mean: Any, reliability: Any, false_accept: float) -> Any:
        """The score that impostors of this mean reach at this rate, against one person."""
        return self._quantile(mean, self._std(mean, reliability), false_accept)

    def roster_threshold(
        self, means: np.ndarray, reliability: float, false_accept: float, others: np.ndarray
    ) -> float:
        """The score that an impostor reaches at this rate, against any of N voices.

        Args:
            means: (N,) the impostors' predicted means, that for the closest voice first.
            reliability: of the trial with the closest voice.
            false_accept: for all the voices together.
            others: (N - 1,) the clip's scores for the other voices.
        """
        mean = (PRIOR_SCORES * means.mean() + others.sum()) / (PRIOR_SCORES + len(others))
        std = self._std(mean, reliability)
        if len(others) > 1:
            squares = PRIOR_SCORES * std**2 + len(others) * others.var()
            std = math.sqrt(squares / (PRIOR_SCORES + len(others) - 1))
        rate_per_voice = -math.expm1(math.log1p(-false_accept) / len(means))

        # The others say nothing of a noise that only the closest person was enrolled in.
        alone = self.threshold(means[0], reliability, false_accept * (2 - false_accept))
        return float(max(self._quantile(mean, std, rate_per_voice), alone))

    def _std(self, mean: Any, reliability: Any) -> Any:
        offset = np.clip(mean - self.baseline, 0, self.saturation * np.sqrt(reliability))
        return self.std + self.std_slope * offset

    def _quantile(self, mean: Any, std: Any, rate: float) -> Any:
        deviate = -NormalDist().inv_cdf(min(max(rate, 1e-300), 1 - 1e-16))
        return mean + std * (deviate + self.skew * max(deviate, 0) ** 2)


def _regression(design: np.ndarray, targets: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Weighted least-squares coefficients, with any negative one set to 0."""
    return np.maximum(np.linalg.lstsq(design / stds[:, None], targets / stds)[0], 0)


def check_rate(false_accept: float) -> None:
    if not 0 < false_accept < 1:
        raise ValueError(f"the false-accept rate must be between 0 and 1, such as 0.05; got {false_accept}")
