"""Clustering a few minutes of segments: agglomerative clustering makes too many, and VBx refines them."""

import numpy as np
import scipy

from jaxgmm.speakers.backend.supervectors import unit
from jaxgmm.speakers.diarization.vbx import PRIOR_SCALE, vbx

SECONDS_AN_INITIAL_CLUSTER, MOST_INITIAL_CLUSTERS = 4, 30
LOOP_PROBABILITY, LOOP_PROBABILITY_AFTER_A_PAUSE = 0.97, 0.5


def cluster_segments(
    x: np.ndarray, seconds: np.ndarray, variances: np.ndarray, follows_a_pause: np.ndarray, fewest: int
) -> np.ndarray:
    """A label from 0 for each of the (T, R) segments, with ``fewest`` clusters or more if T allows.

    ``variances`` are those between speakers, in coordinates where a second of speech has unit variance.
    """
    if len(x) == 1:
        return np.zeros(1, int)
    centred = x - np.average(x, axis=0, weights=seconds).astype(np.float32)  # what they share is no one's
    prior = PRIOR_SCALE * variances
    # Under these scales a product is the part of two segments' PLDA score that depends on both.
    tree = scipy.cluster.hierarchy.ward(unit(centred * np.sqrt(prior / (1 + 2 * prior))))
    count = int(np.clip(seconds.sum() / SECONDS_AN_INITIAL_CLUSTER, 2, MOST_INITIAL_CLUSTERS))
    initial = scipy.cluster.hierarchy.cut_tree(tree, min(max(count, fewest), len(x)))[:, 0]

    loop_probabilities = np.where(follows_a_pause, LOOP_PROBABILITY_AFTER_A_PAUSE, LOOP_PROBABILITY)
    return vbx(centred, seconds, variances, loop_probabilities, initial, fewest)
