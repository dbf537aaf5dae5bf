"""A cohort for a background that has too few people of its own, or that is of format 1 and has none."""

import numpy as np

import jaxgmm
from jaxgmm import GMM
from jaxgmm.speakers.model import channels
from jaxgmm.speakers.model.statistics import Mixtures

OVERLAP_SAMPLES = 2**14
DETAIL = 0.25  # so much makes strangers score as they do against a cohort of the background's own
VOICE_DIRECTIONS = 2
TAKEN_OUT = 0.85  # of each direction


def carried_over(sums: np.ndarray, source: Mixtures, target: Mixtures) -> np.ndarray:
    """Sums (C, V, K, 1 + D) under other mixtures of the same views, by the overlap of their components."""
    carried = np.zeros((len(sums), *target.sums_shape), np.float32)
    random = np.random.default_rng(0)
    for index, view in enumerate(target.front_end.views):
        own = source.front_end.views.index(view)
        turn = np.linalg.solve(source.axes[own], target.axes[index])
        frames, labels = map(np.asarray, jaxgmm.sample(0, source.models[own], OVERLAP_SAMPLES, labels=True))
        members = np.eye(source.sums_shape[1], dtype=np.float32)[labels]
        overlap = np.asarray(jaxgmm.responsibilities(target.models[index], frames @ turn)).T @ members
        overlap /= np.maximum(members.sum(0), 1)
        blurred = overlap @ sums[:, own, :, :1]
        counts = _sharpened(blurred, sums[:, own, :, :1], source.models[own], target.models[index])
        offsets = overlap @ ((sums[:, own, :, 1:] * source.deviations[own]) @ turn) / target.deviations[index]
        # Overlap averages away the detail that sets one person's sums apart. Noise stands in for it.
        detail = DETAIL * (counts + 1) ** channels.DAMPING * random.standard_normal(offsets.shape, np.float32)
        carried[:, index] = np.concatenate([counts, offsets * counts / (blurred + 1e-6) + detail], axis=-1)
    return carried


def _sharpened(counts: np.ndarray, original: np.ndarray, source: GMM, target: GMM) -> np.ndarray:
    """Overlap evens out counts (C, K, 1) too. They should stray from the weights as much as before."""
    totals, centre = counts.sum(1, keepdims=True), np.sqrt(target.weights)[:, None]
    now, before = (
        np.sqrt(counts / totals) - centre,
        np.sqrt(original / totals) - np.sqrt(source.weights)[:, None],
    )
    fewer = min(target.num_components / source.num_components, 1) ** 0.5  # coarser components stray less
    gain = max(fewer * np.square(before).sum() / (np.square(now).sum() + 1e-9), 1) ** 0.5
    shares = np.square(centre + gain * now)
    return shares / shares.sum(1, keepdims=True) * totals


def nuisances(mixtures: Mixtures, eigenchannels: np.ndarray, cohort: np.ndarray) -> np.ndarray:
    """From format 1's directions (V, K, D, rank), and the main ones among the cohort's voices."""
    emphasis = np.asarray(mixtures.stack.weights)[..., None, None] ** (1 - channels.DAMPING)
    directions = (eigenchannels * emphasis).reshape(len(eigenchannels), -1, eigenchannels.shape[-1])
    voices = channels.unit(channels.offsets_of(cohort)).swapaxes(0, 1)
    main = np.linalg.eigh(voices @ voices.mT).eigenvectors[..., -VOICE_DIRECTIONS:]
    return TAKEN_OUT**0.5 * np.linalg.qr(np.concatenate([directions, voices.mT @ main], axis=-1)).Q.mT
