r"""Probabilistic linear discriminant analysis (PLDA; Prince and Elder, 2007), with a term for the session.

The vector of :math:`n` seconds of speech is

.. math:: x = y_\text{speaker} + z_\text{session} + \epsilon / \sqrt{n},

where the three terms are independent and normal. A session is one microphone, room and noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # which loads a submodule only when it is used

SEGMENT_FRAMES = 100  # it is trained on segments of a second
SPEAKERS_A_DIMENSION = 3  # with fewer, the speakers' variance is mostly chance
RIDGE = 1e-3  # of the mean variance, since an embedder may have outputs that never change
LEAST_VARIANCE = 0.01  # moment estimates of variance components can be negative
# Real sessions differ in more ways than the simulated ones that it is trained on.
SESSION_INFLATION, SESSION_RIDGE = 1.5, 0.05
TYPICAL_SECONDS = 15  # of a cluster; the residual covariance is taken as diagonal in the basis for so much


@dataclass(frozen=True, eq=False)
class PLDA:
    """A model of E-dimensional embeddings, in R coordinates in which the residual is white.

    Attributes:
        mean: (E,) of the training embeddings.
        transform: (E, R) from centred embeddings to the coordinates.
        speaker: (R,) the variances between speakers, whose covariance is diagonal there.
        session: (R, R) the covariance between one speaker's sessions.
    """

    mean: np.ndarray
    transform: np.ndarray
    speaker: np.ndarray
    session: np.ndarray

    def __post_init__(self) -> None:
        size, rank = self.transform.shape
        if (self.mean.shape, self.speaker.shape, self.session.shape) != ((size,), (rank,), (rank, rank)):
            raise ValueError("the shapes of its PLDA do not fit each other")

    def coordinates(self, embeddings: np.ndarray, seconds: np.ndarray | float) -> np.ndarray:
        """(N, R) at the length that the model expects (Garcia-Romero and Espy-Wilson, 2011)."""
        projected = (embeddings - self.mean) @ self.transform
        expected = self.speaker.sum() + np.trace(self.session) + len(self.speaker) / seconds
        return (projected * np.sqrt(expected / (np.vecdot(projected, projected) + 1e-20))[..., None]).astype(
            np.float32
        )

    def log_likelihood_ratios(self, means: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """(N, N) for one speaker in two sessions, against two speakers.

        Two speakers may share a session or not, and the likelier of those counts. Otherwise a shared noise
        would pass for a shared voice. However long the speech, the session term keeps the ratios bounded.

        Args:
            means: (N, R) the mean coordinates of some speech.
            seconds: (N,) how much there is.
        """
        basis, speaker, session, residual = self._diagonalised
        points, variances = means @ basis, speaker + session + residual / seconds[:, None]

        def row(index: int) -> np.ndarray:
            def log_density(covariance: np.ndarray | float) -> np.ndarray:
                return _paired_log_density(points[index], points, variances[index], variances, covariance)

            return log_density(speaker) - np.maximum(log_density(session), log_density(0))

        return np.array([row(index) for index in range(len(means))])

    @cached_property
    def _diagonalised(self) -> tuple[np.ndarray, ...]:
        """A basis in which all three covariances are nearly diagonal, and their diagonals."""
        residual = np.eye(len(self.speaker))
        session = SESSION_INFLATION * self.session + SESSION_RIDGE * residual
        within = session + residual / TYPICAL_SECONDS
        speaker, basis = scipy.linalg.eigh(np.diag(self.speaker), within)
        return basis, speaker, np.diag(basis.T @ session @ basis), np.diag(basis.T @ basis)

    def arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {prefix + name: getattr(self, name) for name in ("mean", "transform", "speaker", "session")}


def _paired_log_density(
    x: np.ndarray,
    y: np.ndarray,
    x_variance: np.ndarray,
    y_variance: np.ndarray,
    covariance: np.ndarray | float,
) -> np.ndarray:
    """Of bivariate normal pairs with zero mean, summed over the last axis, less a constant."""
    determinant = x_variance * y_variance - covariance**2
    quadratic = (y_variance * x**2 + x_variance * y**2 - 2 * covariance * x * y) / determinant
    return -0.5 * (np.log(determinant) + quadratic).sum(-1)


def fit_plda(speakers: Sequence[Sequence[np.ndarray]]) -> PLDA:
    """By analysis of variance, from the (segments, E) embeddings of each session of each speaker."""
    by_speaker = [np.concatenate(sessions) for sessions in speakers]
    everything = np.concatenate(by_speaker)
    total, within_speakers = _pooled_covariance([everything]), _pooled_covariance(by_speaker)
    residual = _pooled_covariance([session for sessions in speakers for session in sessions])

    ridge = (RIDGE * np.trace(total) / len(total) + 1e-12) * np.eye(len(total))
    variances, transform = scipy.linalg.eigh(total - within_speakers, residual + ridge)
    rank = max(1, len(speakers) // SPEAKERS_A_DIMENSION)
    variances, transform = variances[-rank:], transform[:, -rank:]

    session_variances, axes = np.linalg.eigh(transform.T @ (within_speakers - residual) @ transform)
    session = (axes * np.maximum(session_variances, LEAST_VARIANCE)) @ axes.T
    arrays = everything.mean(0), transform, np.maximum(variances, LEAST_VARIANCE), session
    return PLDA(*(array.astype(np.float32) for array in arrays))


def _pooled_covariance(groups: Sequence[np.ndarray]) -> np.ndarray:
    """About each group's own mean."""
    deviations = np.concatenate([rows - rows.mean(0) for rows in groups])
    return (deviations.T @ deviations).astype(np.float64) / max(len(deviations) - len(groups), 1)
