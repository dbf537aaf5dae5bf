"""Which of a recording's clusters are one speaker.

VBx tells sessions apart as well as speakers, and sees only a few minutes. So its clusters are linked by
average linkage, on a fusion of two scores: PLDA's, and the calibrated one that a roster would verify them by.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np
import scipy

from jaxgmm.speakers.backend.quality import reliability
from jaxgmm.speakers.diarization.clusters import Cluster
from jaxgmm.speakers.diarization.space import SpeakerSpace
from jaxgmm.speakers.enrolment_set import EnrolmentSet

# Logistic regressions for one speaker on the ``regressors``, near what ``benchmarks/speakers_linking.py``
# fits. The more speech two clusters have, the higher one speaker would score, so the more it takes.
WEIGHTS, FUSED_WEIGHTS = (6.7, -0.4, 0.083, 1.73, -14.2), (4.6, -0.33, 0.047, 1.88, -12.1)
DIFFERENT_NAMES = -20.0  # the most log odds for two clusters that a roster identifies as different people
MOST_CLUSTERS = 120  # beyond it the closest are merged until half are left, which bounds the memory

Naming = Callable[[list[Cluster]], list[str | None]]  # by a roster, which gives None for a stranger


def speakers_of(
    clusters: Iterable[Cluster], space: SpeakerSpace, names_of: Naming, count: int | None
) -> list[Cluster]:
    """Each speaker's clusters as one, in the order in which they first speak."""
    held: list[Cluster] = []
    for cluster in clusters:
        held.append(cluster)
        if len(held) > MOST_CLUSTERS:
            held = _linked(held, space, names_of, MOST_CLUSTERS // 2)
    return sorted(
        _linked(held, space, names_of, count), key=lambda speaker: min(span.start for span in speaker.spans)
    )


def _linked(
    clusters: list[Cluster], space: SpeakerSpace, names_of: Naming, count: int | None
) -> list[Cluster]:
    if len(clusters) < 2:
        return clusters
    log_odds, names = same_speaker_log_odds(clusters, space), names_of(clusters)
    are_others = np.array([[None not in (one, other) and one != other for other in names] for one in names])
    labels = average_linkage(np.where(are_others, np.minimum(log_odds, DIFFERENT_NAMES), log_odds), count)
    groups = [[clusters[index] for index in np.flatnonzero(labels == label)] for label in np.unique(labels)]
    return [reduce(operator.add, group) for group in groups]


def same_speaker_log_odds(clusters: list[Cluster], space: SpeakerSpace) -> np.ndarray:
    """(N, N) for each pair."""
    return regressors(clusters, space) @ (FUSED_WEIGHTS if space.background.fusion else WEIGHTS)


def regressors(clusters: list[Cluster], space: SpeakerSpace) -> np.ndarray:
    """(N, N, 5) for each pair.

    They are 1, whether the band is the telephone's, PLDA's log-likelihood ratio, the calibrated z-score and
    the reliability.
    """
    seconds = np.array([cluster.seconds for cluster in clusters])
    band = space.best_band(sum(cluster.wide_seconds for cluster in clusters) / seconds.sum())
    means = np.stack([cluster.sums[band] for cluster in clusters]) / seconds[:, None]
    # An embedder's coordinates are left out, since they take a shared microphone for a shared voice.
    plda = space.pldas[band]
    ratios = plda.log_likelihood_ratios(means[:, : len(plda.speaker)], seconds)

    people = {str(index): cluster.speech for index, cluster in enumerate(clusters)}
    trials = EnrolmentSet(space.background, people).compare(list(people.values()))
    z_scores = np.nan_to_num((trials.scores - trials.impostors.mean) / trials.impostors.std)
    reliabilities = reliability(np.array([cluster.speech.seconds for cluster in clusters]))
    measures = ratios, (z_scores + z_scores.T) / 2, np.outer(reliabilities, reliabilities)
    return np.stack(np.broadcast_arrays(1, band == "telephone", *measures), axis=-1)


def average_linkage(log_odds: np.ndarray, count: int | None) -> np.ndarray:
    """(N,) labels, of ``count`` groups; or of those between which the mean log odds are negative."""
    pairs = log_odds[np.triu_indices(len(log_odds), 1)]
    tree = scipy.cluster.hierarchy.average(pairs.max() - pairs)
    if count is None:
        return scipy.cluster.hierarchy.fcluster(tree, pairs.max(), "distance")
    return scipy.cluster.hierarchy.cut_tree(tree, min(count, len(log_odds)))[:, 0]
