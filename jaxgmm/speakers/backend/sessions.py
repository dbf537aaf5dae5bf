"""A model of how sessions differ in their occupancies of the UBM: which components their frames fall in."""

from collections.abc import Iterable, Sequence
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
        axes: (R, O) rows under which the product of two random vectors has unit variance.
    """

    mean: np.ndarray
    whitening: Quantised
    axes: np.ndarray

    def distances(self, occupancies: np.ndarray) -> np.ndarray:
        """(N,) the squared distance of each from the training speech."""
        whitened = (occupancies - self.mean) @ self.whitening.values.T
        return np.vecdot(whitened, whitened)

    def vectors(self, occupancies: np.ndarray) -> np.ndarray:
        """(N, R) whose products are positive for like sessions, and negative for unlike ones."""
        return (occupancies - self.mean) @ self.axes.T


def fit_session_model(speakers: Sequence[np.ndarray]) -> SessionModel:
    """From each speaker's (N, O) occupancy vectors, of segments in several sessions."""
    count, size = sum(map(len, speakers)), speakers[0].shape[1]
    mean = np.sum([own.sum(0) for own in speakers], axis=0) / count
    covariance = _scatter(own - mean for own in speakers) / count
    within = _scatter(own - own.mean(0) for own in speakers) / max(count - len(speakers), 1)

    # As in linear discriminant analysis: each direction's share of its variance that is within speakers.
    root = np.linalg.cholesky(covariance + (RIDGE * np.trace(covariance) / size + 1e-12) * np.eye(size))
    whitening = np.linalg.inv(root)
    shares, rotation = np.linalg.eigh(whitening @ within @ whitening.T)
    shares, directions = np.clip(shares, 0, 1)[:, None], rotation.T @ whitening

    # The session's part of a vector, in the original coordinates, and then its principal components.
    filtering = root @ rotation @ (shares**3 * directions)
    variances, axes = np.linalg.eigh(filtering @ covariance @ filtering.T)
    scale = (np.square(variances[-SESSION_RANK:]).sum() + 1e-30) ** -0.25
    return SessionModel(
        mean=mean.astype(np.float32),
        whitening=Quantised.of(shares**2 * directions / np.sqrt(size)),
        axes=(scale * axes[:, -SESSION_RANK:].T @ filtering).astype(np.float32),
    )


def _scatter(blocks: Iterable[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(list(blocks))
    return (rows.T @ rows).astype(np.float64)
