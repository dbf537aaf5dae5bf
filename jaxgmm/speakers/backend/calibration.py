r"""The distribution of impostors' scores, given a trial's quality measures; and so the threshold.

An impostor's score is a baseline, plus an offset from the session that they share with the person enrolled,
plus noise whose standard deviation grows with that offset. Both are predicted from the quality
measures, and then updated by the clip's scores for the others on the roster, who are impostors to it.
"""

import math
from dataclasses import astuple, dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

FALSE_ACCEPT = 0.05

# These were chosen on the development speakers. The rest is fitted with each background.
HALF_RELIABLE_SECONDS = 5.0  # in this much speech, the voice is half of a supervector's variance
# The probability that two sides share a session is logistic in their session vectors' product, with a floor.
SESSION_SLOPE, SESSION_MIDPOINT, LEAST_PROBABILITY = 1.5, 0.5, 0.15
MOST_SHARED = 0.065  # few simulated households share more, so the regression is not extrapolated beyond it
MOST_NOVELTY = 0.3  # it saturates here, as a cosine must
# The predicted mean and variance count as much as the clip's scores for so many others on the roster.
MEAN_PRIOR, VARIANCE_PRIOR = 3, 10


class Trials(NamedTuple):
    """Scores and their quality measure, in arrays of one shape, such as (clips, people).

    Attributes:
        scores: those of the scorer that the background was calibrated with.
        shared_session: in proportion to the offset that is to be expected of an impostor.
    """

    scores: np.ndarray
    shared_session: np.ndarray


def reliability(seconds: np.ndarray) -> np.ndarray:
    """The share of a similarity that sampling noise leaves, for one side of a trial."""
    return np.sqrt(seconds / (seconds + HALF_RELIABLE_SECONDS))


def shared_session(reliabilities: np.ndarray, products: np.ndarray, novelties: np.ndarray) -> np.ndarray:
    """From trials' reliabilities, the products of their session vectors, and their enrolments' novelties."""
    logistic = (1 + np.tanh(SESSION_SLOPE * (products - SESSION_MIDPOINT) / 2)) / 2
    probabilities = LEAST_PROBABILITY + (1 - LEAST_PROBABILITY) * logistic
    return reliabilities * probabilities * novelties / (1 + novelties / MOST_NOVELTY)


@dataclass(frozen=True)
class Calibration:
    """Two linear regressions, and a correction for the upper tail.

    Attributes:
        baseline: the impostors' mean score with no offset.
        offset_slope: their offset for a unit of ``shared_session``.
        std, std_slope: their standard deviation with no offset, and its growth with the offset.
        skew: a quantile lies ``z + skew * z**2`` standard deviations above the mean, for a normal deviate z.
    """

    baseline: float = 0.0
    offset_slope: float = 0.0
    std: float = 1.0
    std_slope: float = 0.0
    skew: float = 0.0

    def __post_init__(self) -> None:
        if not np.isfinite(astuple(self)).all() or self.std <= 0:
            raise ValueError("its calibration is not finite, or has no spread")

    @classmethod
    def fit(cls, trials: Trials, sessions: np.ndarray) -> "Calibration":
        """From flat impostor trials, and the index of each one's session, counting from 0.

        The regressions are of the sessions' means. A single trial's quality measure is noisy, and would
        dilute the slopes.
        """

        def means(values: np.ndarray) -> np.ndarray:
            return np.bincount(sessions, values) / np.bincount(sessions)

        shared, scores = means(trials.shared_session), means(trials.scores)
        baseline = float(np.quantile(scores, 1 / 8))  # a typical session among those that share nothing
        offset_slope = max(float(shared @ (scores - baseline) / (shared @ shared + 1e-30)), 0)
        offsets = offset_slope * trials.shared_session
        residuals = trials.scores - offsets
        residuals -= means(residuals)[sessions]

        session_stds = np.sqrt(means(residuals**2))
        std, std_slope = _rising_line(means(offsets), session_stds)
        std = max(std, float(session_stds.min()))  # a steep line could pass through zero

        deviate = NormalDist().inv_cdf(0.99)
        quantile = float(np.quantile(residuals / (std + std_slope * offsets), 0.99))
        return cls(baseline, offset_slope, std, std_slope, max(quantile - deviate, 0) / deviate**2)

    def residuals(self, trials: Trials) -> np.ndarray:
        """How far each score lies above an impostor's mean."""
        return trials.scores - self.baseline - self._offsets(trials.shared_session)

    def threshold(self, shared_session: Any, false_accept: float, others: np.ndarray) -> Any:
        """The score that an impostor reaches at this rate, for any of ``1 + len(others)`` voices.

        ``others`` are the clip's ``residuals`` for the other voices.
        """
        offset = self._offsets(shared_session) + others.sum() / (len(others) + MEAN_PRIOR)
        std = self.std + self.std_slope * np.maximum(offset, 0)
        if len(others) > 1:
            squares = VARIANCE_PRIOR * std**2 + len(others) * others.var()
            std = np.sqrt(squares / (VARIANCE_PRIOR + len(others) - 1))

        rate_per_voice = -math.expm1(math.log1p(-false_accept) / (1 + len(others)))
        deviate = -NormalDist().inv_cdf(max(rate_per_voice, 1e-300))
        return self.baseline + offset + std * (deviate + self.skew * max(deviate, 0) ** 2)

    def _offsets(self, shared_session: Any) -> Any:
        return self.offset_slope * np.minimum(shared_session, MOST_SHARED)


def _rising_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The intercept and slope by least squares, with a slope of at least 0."""
    centred = x - x.mean()
    slope = max(float(centred @ y / (centred @ centred + 1e-30)), 0)
    return float(y.mean() - slope * x.mean()), slope


def check_rate(false_accept: float) -> None:
    if not 0 < false_accept < 1:
        raise ValueError(f"the false-accept rate must be between 0 and 1, such as 0.05; got {false_accept}")
