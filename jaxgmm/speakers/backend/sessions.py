"""Quality measures from the UBM's occupancies, which say how much two recordings share besides a voice.

An impostor scores higher by whatever microphone, noise or vocabulary they share with the person enrolled.
NAP removes such an offset only as far as the background has seen its like. So two things predict it: how
novel the enrolment is to the background, and whether the clip seems to come from the same session.
"""

from dataclasses import dataclass

import numpy as np

from jaxgmm import Stats
from jaxgmm.speakers.backend.quantisation import Quantised

MOST_OCCUPANCIES = 1024  # a large UBM uses fewer streams, since their covariance matrix is decomposed
SESSION_RANK = 32
RIDGE = 0.02  # of the mean variance


def occupancy_vector(stats: Stats) -> np.ndarray:
    """(O,) the square roots of the components' shares of the frames, less their part along the weights'."""
    streams = max(1, MOST_OCCUPANCIES // stats.model.num_components)
    counts, expected = np.asarray(stats.counts[:streams]), np.sqrt(stats.model.weights[:streams])
    roots = np.sqrt(counts / counts.sum(-1, keepdims=True))
    return (roots - np.vecdot(roots, expected)[:, None] * expected).ravel() * len(counts) ** -0.5


@dataclass(frozen=True, eq=False)
class SessionModel:
    """Two projections of occupancy vectors, which both play down the directions that speakers differ in.

    Attributes:
        mean: (O,) of the training segments.
        whitening: (O, O) rows under which a vector's squared length is a weighted Mahalanobis distance.
        sampling_noise: that distance by chance alone, in one second of speech.
        session_axes: (R, O) rows under which the product of two random vectors has unit variance.
        typical: the distance, beyond chance, at which novelty begins.
    """

    mean: np.ndarray
    whitening: Quantised
    sampling_noise: float
    session_axes: np.ndarray
    typical: float = 0.0

    def novelties(self, occupancies: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """(N,) how far each lies from the training speech, beyond chance."""
        whitened = (occupancies - self.mean) @ self.whitening.values.T
        return np.maximum(np.vecdot(whitened, whitened) - self.sampling_noise / seconds - self.typical, 0)

    def session_vectors(self, occupancies: np.ndarray) -> np.ndarray:
        """(N, R) whose products are positive for like sessions, and negative for unlike ones."""
        return (occupancies - self.mean) @ self.session_axes.T


class OccupancyScatter:
    """The sufficient statistics of a ``SessionModel``, accumulated a speaker at a time."""

    def __init__(self, size: int) -> None:
        self._sum = np.zeros(size)
        self._total, self._within_speakers, self._within_recordings = np.zeros((3, size, size))
        self._count = self._speakers = self._recordings = 0
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, occupancies: np.ndarray, seconds: np.ndarray, recordings: np.ndarray) -> None:
        """One speaker's (N, O) segments, with the seconds of each and a label for its recording."""
        is_same = recordings[:, None] == recordings[None]
        residuals = occupancies - is_same @ occupancies / is_same.sum(1, keepdims=True)
        within_recordings = np.sqrt(seconds)[:, None] * residuals
        self._pending.append((occupancies, occupancies - occupancies.mean(0), within_recordings))
        self._sum += occupancies.sum(0)
        self._count += len(occupancies)
        self._speakers += 1
        self._recordings += len(set(recordings))
        if len(self._pending) == 100:  # one large product is far quicker than many small ones
            self._flush()

    def _flush(self) -> None:
        scatters = self._total, self._within_speakers, self._within_recordings
        for scatter, parts in zip(scatters, zip(*self._pending, strict=True), strict=False):
            rows = np.concatenate(parts)
            scatter += rows.T @ rows
        self._pending = []

    def fit(self) -> SessionModel:
        self._flush()
        mean, size = self._sum / self._count, len(self._sum)
        covariance = self._total / self._count - np.outer(mean, mean)
        root = np.linalg.cholesky(covariance + (RIDGE * np.trace(covariance) / size + 1e-12) * np.eye(size))
        whitening = np.linalg.inv(root)

        # As in linear discriminant analysis: each direction's share of its variance that is within speakers.
        within = self._within_speakers / max(self._count - self._speakers, 1)
        shares, rotation = np.linalg.eigh(whitening @ within @ whitening.T)
        shares, directions = np.clip(shares, 0, 1)[:, None], rotation.T @ whitening

        weighted = shares**2 * directions / np.sqrt(size)
        chance = self._within_recordings / max(self._count - self._recordings, 1)
        sampling_noise = float(np.vecdot(weighted @ chance, weighted).sum())

        # The session's part of a vector, in the original coordinates, and then its principal components.
        filtering = root @ rotation @ (shares**3 * directions)
        variances, axes = np.linalg.eigh(filtering @ covariance @ filtering.T)
        scale = (np.square(variances[-SESSION_RANK:]).sum() + 1e-30) ** -0.25
        session_axes = scale * axes[:, -SESSION_RANK:].T @ filtering
        return SessionModel(
            mean.astype(np.float32), Quantised.of(weighted), sampling_noise, session_axes.astype(np.float32)
        )
