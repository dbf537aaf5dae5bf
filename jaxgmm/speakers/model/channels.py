"""Eigenchannels: the few directions in which microphones, rooms and noise move all the means at once.

A stretch's statistics are ``counts`` (K,) and ``first`` (K, D), the sums of its frames' offsets from each
mean in units of that component's deviations. The model is ``first ~ counts * (directions @ factors)`` with
unit noise on each frame, and a standard normal prior on the factors.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

EM_STEPS = 4


@dataclass(frozen=True, eq=False)
class Channels:
    directions: np.ndarray  # (K, D, rank)

    @cached_property
    def _grams(self) -> np.ndarray:
        return (self.directions.mT @ self.directions).reshape(len(self.directions), -1)

    def _posterior(
        self, counts: np.ndarray, first: np.ndarray, prior: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The factors' precisions (N, rank, rank), and those times their means (N, rank, 1)."""
        rank = self.directions.shape[-1]
        precisions = (counts @ self._grams).reshape(-1, rank, rank) + prior * np.eye(rank, dtype=np.float32)
        return precisions, (first.reshape(len(first), -1) @ self.directions.reshape(-1, rank))[..., None]

    def remove(self, counts: np.ndarray, first: np.ndarray, prior: float) -> np.ndarray:
        """``first`` (N, K, D) without each stretch's likeliest channel. A higher ``prior`` removes less."""
        factors = np.linalg.solve(*self._posterior(counts, first, prior))[..., 0]
        offsets = factors @ self.directions.reshape(-1, factors.shape[1]).T
        return first - counts[..., None] * offsets.reshape(first.shape)

    def improved(self, counts: np.ndarray, first: np.ndarray) -> "Channels":
        """One EM step, rescaled so that the factors keep unit covariance."""
        components, _, rank = self.directions.shape
        precisions, projections = self._posterior(counts, first, 1.0)
        covariances = np.linalg.inv(precisions)
        factors = covariances @ projections
        moments = covariances + factors * factors.mT
        normal = (counts.T @ moments.reshape(len(moments), -1)).reshape(components, rank, rank)
        cross = (first.reshape(len(first), -1).T @ factors[..., 0]).reshape(self.directions.shape)
        directions = np.linalg.solve(normal + 1e-3 * np.eye(rank), cross.mT).mT
        return Channels((directions @ np.linalg.cholesky(moments.mean(0))).astype(np.float32))


def learn_channels(
    counts: np.ndarray, first: np.ndarray, speakers: np.ndarray, rank: int, random: np.random.Generator
) -> Channels:
    """The main directions in which the stretches of one speaker differ from each other."""
    residuals = first.copy()
    for speaker in np.unique(speakers):
        own = speakers == speaker
        # The 4 shrinks the mean of a component that the speaker hardly used.
        residuals[own] -= counts[own, :, None] * first[own].sum(0) / (counts[own].sum(0)[:, None] + 4)
    channels = Channels(random.normal(0, 0.02, (*first.shape[1:], rank)).astype(np.float32))
    for _ in range(EM_STEPS):
        channels = channels.improved(counts, residuals)
    return channels
