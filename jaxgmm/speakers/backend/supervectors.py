r"""Mean supervectors, and nuisance attribute projection (NAP; Solomonoff, Campbell and Boardman, 2005).

With counts :math:`N_k` and centred first-order statistics :math:`F_k` under a UBM whose standard deviations
are :math:`\sigma_k`, a stream's supervector stacks

.. math:: \frac{F_k}{(N_k + 2)^{3/4} \sigma_k},

as the ``cosine`` scorer does. The streams' supervectors are scaled to one length, and joined.
"""

from dataclasses import dataclass

import numpy as np

from jaxgmm import Stats
from jaxgmm.speakers.backend.quantisation import Quantised

DAMPING, FEW_FRAMES = 0.75, 2  # so that a component's offset is about as noisy at any count
KNEE = 0.7  # of the components' typical offset; a longer one is shortened, as it may be a bark or a beep
RANK = 150  # from 60 to 300, errors on the development speakers are much the same
# Whitening would raise a variance ratio to the power 0.5. That makes a third more errors.
WHITENING_POWER = 0.2
# Speakers' own main directions, such as sex, count this much too, or half of all people would be alike.
# Among fewer than so many speakers they count less, since they are then those of individuals.
BETWEEN_SPEAKER_WEIGHT, MANY_SPEAKERS = 0.25, 1000


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + 1e-20)


def _scales(stats: Stats) -> np.ndarray:
    """(V, K, D) what the first-order statistics are divided by."""
    return (np.asarray(stats.counts)[..., None] + FEW_FRAMES) ** DAMPING * np.sqrt(stats.model.variances)


def supervector(stats: Stats) -> np.ndarray:
    """(V * K * D,) of length 1, in which every stream weighs the same."""
    offsets = np.asarray(stats.first) / _scales(stats)
    squares = np.vecdot(offsets, offsets)[..., None]
    offsets /= np.sqrt(1 + squares / (KNEE**2 * squares.mean(-2, keepdims=True) + 1e-30))
    return unit(offsets.reshape(len(offsets), -1)).ravel() * len(offsets) ** -0.5


def with_supervector(stats: Stats, vector: np.ndarray) -> Stats:
    """Statistics with the same counts, whose offsets point this way and are as long as before."""
    scales = _scales(stats)
    length = np.linalg.norm(stats.first / scales)
    return stats.replace(first=length * vector.reshape(scales.shape) * scales)


@dataclass(frozen=True, eq=False)
class NAP:
    """A soft projection, which shrinks the directions that channels, noise and the words spoken vary in.

    Attributes:
        mean: (E,) of the training supervectors.
        directions: (B, rank, E / B) for each of B blocks of the supervector, orthogonal rows. Each one's
            squared length is the share to take out along it.
    """

    mean: np.ndarray
    directions: Quantised

    def compensate(self, supervectors: np.ndarray) -> np.ndarray:
        """(N, E) centred and compensated.

        They are not scaled to length 1 again, since one that is mostly nuisance should count for less.
        """
        directions = self.directions.values
        blocks = (supervectors - self.mean).reshape(len(supervectors), len(directions), -1)
        for block, rows in enumerate(directions):
            blocks[:, block] -= (blocks[:, block] @ rows.T) @ rows
        return blocks.reshape(len(supervectors), -1)

    def principal_components(self, supervectors: np.ndarray) -> np.ndarray:
        """(N, rank) along its directions. Speakers differ most in those too, so PLDA is fitted there."""
        return (supervectors - self.mean) @ self.directions.values[0].T


class NAPTrainer:
    """Incremental principal component analysis of the variation within speakers, and some between them.

    It takes one speaker at a time, and holds only a few hundred rows.
    """

    def __init__(self, size: int, speakers: int) -> None:
        self._between_speaker_weight = BETWEEN_SPEAKER_WEIGHT * min(speakers / MANY_SPEAKERS, 1)
        self._rows = list[np.ndarray]()  # whose scatter is about that of all the rows so far
        self._count, self._sum, self._sum_of_squares = 0, np.zeros(size), 0.0

    def add(self, supervectors: np.ndarray) -> None:
        """(N, E) of one speaker's segments."""
        rows = supervectors - (1 - self._between_speaker_weight**0.5) * supervectors.mean(0)
        self._count += len(rows)
        self._sum += supervectors.sum(0)
        self._sum_of_squares += float(np.vecdot(rows, rows).sum())
        self._rows.append(rows)
        if sum(map(len, self._rows)) > 5 * RANK:
            self._rows = [self._scaled_axes(4 * RANK // 3)]  # the spare ones keep the last from drifting

    def _scaled_axes(self, rank: int) -> np.ndarray:
        """The principal axes, each times its singular value, the largest last."""
        rows = np.concatenate(self._rows)
        return np.linalg.eigh(rows @ rows.T).eigenvectors[:, -rank:].T @ rows

    def fit(self) -> NAP:
        size = len(self._sum)
        rows = self._scaled_axes(max(1, min(RANK, self._count // 4, size // 4)))
        variances = np.vecdot(rows, rows)
        residual_variance = max(self._sum_of_squares - variances.sum(), 0) / (size - len(rows))
        kept = np.minimum(residual_variance / np.maximum(variances, 1e-30), 1) ** WHITENING_POWER
        directions = unit(rows) * np.sqrt(1 - kept)[:, None]
        return NAP((self._sum / self._count).astype(np.float32), Quantised.of(directions[None]))
