r"""Mean supervectors, and nuisance attribute projection (NAP; Solomonoff, Campbell and Boardman, 2005).

With counts :math:`N_k` and centred first-order statistics :math:`F_k` under a UBM whose standard deviations
are :math:`\sigma_k`, a stream's supervector stacks

.. math:: \frac{F_k}{(N_k + 2)^{3/4} \sigma_k},

as the ``cosine`` scorer does. The streams' supervectors are scaled to one length, and joined.
"""

from collections.abc import Iterable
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


def nuisance_rows(supervectors: np.ndarray, speakers: int) -> np.ndarray:
    """From one speaker's, rows whose scatter is that within speakers plus some of that between them."""
    weight = BETWEEN_SPEAKER_WEIGHT * min(speakers / MANY_SPEAKERS, 1)
    return supervectors - (1 - weight**0.5) * supervectors.mean(0)


def fit_nap(blocks: Iterable[np.ndarray], mean: np.ndarray, count: int, random: np.random.Generator) -> NAP:
    """By the randomised power method, in four passes over ``count`` ``nuisance_rows`` that come in blocks."""
    rank = max(1, min(RANK, count // 4, len(mean) // 4))
    basis = random.standard_normal((len(mean), 4 * rank // 3), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(sum(rows.T @ (rows @ basis) for rows in blocks)).Q

    scatter, total = np.zeros((basis.shape[1],) * 2), 0.0
    for rows in blocks:
        coordinates = rows @ basis
        scatter += coordinates.T @ coordinates
        total += float(np.vecdot(rows, rows).sum())
    variances, axes = np.linalg.eigh(scatter)
    residual_variance = max(total - variances.sum(), 0) / (len(mean) - len(variances))
    kept = np.minimum(residual_variance / np.maximum(variances[-rank:], 1e-30), 1) ** WHITENING_POWER
    directions = basis @ (axes[:, -rank:] * np.sqrt(1 - kept)).astype(np.float32)
    return NAP(mean, Quantised.of(directions.T[None]))
