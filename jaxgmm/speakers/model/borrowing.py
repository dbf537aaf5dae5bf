"""A cohort for a background that has too few people of its own, or that is of format 1 and has none."""

import numpy as np

import jaxgmm
from jaxgmm.speakers.model import channels
from jaxgmm.speakers.model.statistics import Mixtures

OVERLAP_SAMPLES = 2**14
VOICE_DIRECTIONS = 12
TAKEN_OUT = 0.75  # of each direction


def carried_over(sums: np.ndarray, source: Mixtures, target: Mixtures) -> np.ndarray:
    """Sums (C, V, K, 1 + D) under other mixtures of the same views, as far as the components' overlap tells."""
    carried = np.zeros((len(sums), *target.sums_shape), np.float32)
    for index, view in enumerate(target.front_end.views):
        own = source.front_end.views.index(view)
        turn = np.linalg.solve(source.axes[own], target.axes[index])
        frames, labels = map(np.asarray, jaxgmm.sample(0, source.models[own], OVERLAP_SAMPLES, labels=True))
        members = np.eye(source.sums_shape[1], dtype=np.float32)[labels]
        overlap = np.asarray(jaxgmm.responsibilities(target.models[index], frames @ turn)).T @ members
        overlap /= np.maximum(members.sum(0), 1)
        carried[:, index, :, :1] = overlap @ sums[:, own, :, :1]
        offsets = (sums[:, own, :, 1:] * source.deviations[own]) @ turn
        carried[:, index, :, 1:] = overlap @ offsets / target.deviations[index]
    return carried


def nuisances(mixtures: Mixtures, eigenchannels: np.ndarray, cohort: np.ndarray) -> np.ndarray:
    """From format 1's directions (V, K, D, rank), and the main ones among the cohort's voices."""
    emphasis = np.asarray(mixtures.stack.weights)[..., None, None] ** (1 - channels.DAMPING)
    directions = (eigenchannels * emphasis).reshape(len(eigenchannels), -1, eigenchannels.shape[-1])
    voices = channels.unit(channels.offsets_of(cohort)).swapaxes(0, 1)
    main = np.linalg.eigh(voices @ voices.mT).eigenvectors[..., -VOICE_DIRECTIONS:]
    return TAKEN_OUT**0.5 * np.linalg.qr(np.concatenate([directions, voices.mT @ main], axis=-1)).Q.mT
