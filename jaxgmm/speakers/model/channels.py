"""Taking out of sums what microphones, rooms, noise and the words themselves put in.

This is nuisance attribute projection (Solomonoff and others, 2005), made soft: each of the directions in
which sums vary most is shrunk until it varies no more than the rest.
"""

import numpy as np

RANK = 64
DAMPING, FEW_FRAMES = 0.75, 2  # a sum over this power of its count is about as noisy in every component
KNEE = 0.7  # of the components' typical offset; a longer one is shortened, as it may be a bark or a beep
# Voices' own main directions, such as sex, count this much too, or half of all people would be alike.
VOICES_WEIGHT = 0.15
POWER_STEPS, SPARE_RANK = 3, 20


def _scales(sums: np.ndarray) -> np.ndarray:
    return (np.maximum(sums[..., :1], 0) + FEW_FRAMES) ** DAMPING


def offsets_of(sums: np.ndarray) -> np.ndarray:
    """(..., K * D) from sums (..., K, 1 + D)."""
    offsets = sums[..., 1:] / _scales(sums)
    squares = np.einsum("...d,...d->...", offsets, offsets)[..., None]
    offsets *= (1 + squares / (KNEE**2 * squares.mean(-2, keepdims=True) + 1e-30)) ** -0.5
    return offsets.reshape(*offsets.shape[:-2], -1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-30)


def voice_offsets(sums: np.ndarray, nuisances: np.ndarray) -> np.ndarray:
    """(N, V, K * D) from sums (N, V, K, 1 + D), with ``nuisances`` (V, rank, K * D) shrunk."""
    offsets = offsets_of(sums)
    for view, rows in enumerate(nuisances):
        offsets[:, view] -= (offsets[:, view] @ rows.T) @ rows
    return offsets


def cleaned(sums: np.ndarray, nuisances: np.ndarray) -> np.ndarray:
    """The sums that have those offsets."""
    offsets = voice_offsets(sums, nuisances).reshape(*sums.shape[:-1], -1)
    return np.concatenate([sums[..., :1], offsets * _scales(sums)], axis=-1)


def learn_nuisances(sums: np.ndarray, speakers: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(rank, K * D) from one view's sums (N, K, 1 + D) of many stretches, and the speaker of each."""
    offsets, voices = unit(offsets_of(sums)), []
    for speaker in np.unique(speakers):
        voices.append(offsets[speakers == speaker].mean(0))
        offsets[speakers == speaker] -= voices[-1]
    weight = (VOICES_WEIGHT * len(offsets) / len(voices)) ** 0.5
    return shrinking(np.concatenate([offsets, weight * np.array(voices)]), random)


def shrinking(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The main directions of the rows, each as long as the root of the share to take out of it."""
    rank = min(RANK, min(rows.shape) // 4)
    basis = random.standard_normal((rows.shape[1], rank + SPARE_RANK), np.float32)
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(rows.T @ (rows @ basis)).Q
    _, lengths, turn = np.linalg.svd(rows @ basis, full_matrices=False)
    spreads = np.square(lengths[:rank]) + 1e-30
    rest = max(float(np.square(rows).sum() - spreads.sum()), 0) / (rows.shape[1] - rank)
    return np.sqrt(1 - np.sqrt(np.minimum(rest / spreads, 1)))[:, None] * (turn[:rank] @ basis.T)
