"""Which segments share a voice, from the cosine similarities of their embeddings.

Average linkage first makes too many clusters. Then two steps alternate: Viterbi resegmentation, with a
penalty for each change of speaker, and merging the two most similar clusters. That ends when no two are about
as similar to each other as each is to itself, a measure that needs no scale, and so holds in noise too.
"""

from typing import NamedTuple

import numpy as np

NOISE_SECONDS = 18.0  # in this much speech, the voice and the accidents of what was said weigh the same
SECONDS_A_FIRST_CLUSTER, MOST_FIRST_CLUSTERS = 5, 24
CENTRING = 0.3  # the share of the recording's mean that is taken out; all of it would split a lone voice
SWITCH, SWITCH_AT_A_PAUSE = 0.1, 0.025  # in cosines
MOST_MOVES = 4
SAME_VOICE = 0.7  # the least similarity of two clusters of one voice, against their own
SMALL_CLUSTERS = (
    2.2  # a bonus over their seconds: small clusters were chosen for being alike within, and so seem apart
)
CLEAREST_VOICE = 2  # speech more like itself than this is monotonous, and leaves less to chance
TYPICAL_SECONDS = 4  # a cluster with less speech is taken to be as like itself as the others are


def reliability(seconds: np.ndarray) -> np.ndarray:
    """The cosine of so much speech with the voice itself. That of two segments is the product of theirs."""
    return np.sqrt(seconds / (seconds + NOISE_SECONDS))


class Clusters(NamedTuple):
    """Sums over segments, each weighted by its reliability.

    Attributes:
        products: (G, G) of the cosines between two clusters' segments, leaving out each segment's with
            itself.
        pairs: (G, G) what those would be for one voice.
    """

    products: np.ndarray
    pairs: np.ndarray

    @classmethod
    def of(cls, cosines: np.ndarray, seconds: np.ndarray) -> "Clusters":
        """A cluster for each segment."""
        weights = np.outer(reliability(seconds), reliability(seconds)) * (1 - np.eye(len(seconds)))
        return cls(cosines * weights, weights**2)

    def pooled(self, labels: np.ndarray) -> "Clusters":
        order = labels.argsort()
        starts = np.unique(labels[order], return_index=True)[1]
        return Clusters(
            *(np.add.reduceat(np.add.reduceat(own[order], starts)[:, order], starts, 1) for own in self)
        )

    def similarity(self) -> np.ndarray:
        """(G, G) against each cluster's similarity to itself; -inf on the diagonal."""
        prior, pairs = (TYPICAL_SECONDS / NOISE_SECONDS) ** 2, self.pairs + 1e-9
        typical = (np.trace(self.products) + prior) / (np.trace(self.pairs) + prior)
        own = np.maximum((np.diag(self.products) + prior * typical) / (np.diag(self.pairs) + prior), 1e-3)
        scales = np.sqrt(np.outer(own, own))
        bonus = SMALL_CLUSTERS / NOISE_SECONDS / np.sqrt(pairs) / np.maximum(scales / CLEAREST_VOICE, 1)
        found = self.products / pairs / scales + bonus
        return np.where(np.eye(len(found)), -np.inf, found)


def label_segments(
    cosines: np.ndarray, seconds: np.ndarray, after_pause: np.ndarray, count: int | None
) -> np.ndarray:
    """A label from 0 for each segment, in order of time. With a ``count``, so many if the segments allow."""
    segments, centred = Clusters.of(cosines, seconds), _centred(cosines, seconds)
    first = max(count or 1, min(int(seconds.sum() / SECONDS_A_FIRST_CLUSTER), MOST_FIRST_CLUSTERS))
    labels, costs = (
        _first_clusters(Clusters.of(centred, seconds), first),
        np.where(after_pause, SWITCH_AT_A_PAUSE, SWITCH),
    )
    while True:
        labels = _resegmented(labels, centred, reliability(seconds), costs, count or 1)
        if (joined := _merge_closest(labels, segments.pooled(labels).similarity(), count)) is None:
            return labels
        labels = joined


def link_clusters(clusters: Clusters, apart: np.ndarray, count: int | None) -> np.ndarray:
    """A label for each cluster, from any parts of a recording. ``apart`` (G, G) counts against each pair."""
    labels, penalties = np.arange(len(apart)), apart * clusters.pairs
    while True:
        pooled, penalty = clusters.pooled(labels), Clusters(penalties, clusters.pairs).pooled(labels).products
        similarity = pooled.similarity() - penalty / (pooled.pairs + 1e-9)
        if (joined := _merge_closest(labels, similarity, count)) is None:
            return labels
        labels = joined


def _merge_closest(labels: np.ndarray, similarity: np.ndarray, count: int | None) -> np.ndarray | None:
    if len(similarity) <= count if count else similarity.max() < SAME_VOICE:
        return None
    one, other = np.unravel_index(similarity.argmax(), similarity.shape)
    return _renumbered(np.where(labels == other, one, labels))


def _renumbered(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def _centred(cosines: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The products between distinct segments, once each has lost part of what they all share."""
    weights, others = reliability(seconds), cosines - np.diag(np.diag(cosines))
    centring = np.eye(len(seconds)) - CENTRING * np.outer(weights, weights) / (weights @ weights)
    return centring @ others @ centring * (1 - np.eye(len(seconds)))


def _first_clusters(segments: Clusters, count: int) -> np.ndarray:
    """Average linkage. A segment alone is too noisy to start from, so its neighbours have a say."""
    labels, size = np.arange(len(segments.pairs)), len(segments.pairs)
    blur = np.eye(size) + 0.5 * (np.eye(size, k=1) + np.eye(size, k=-1))
    products, pairs = blur @ segments.products @ blur, blur @ segments.pairs @ blur + 1e-9
    np.fill_diagonal(products, -np.inf)
    for _ in range(size - count):
        one, other = np.unravel_index((products / pairs).argmax(), pairs.shape)
        for sums in (products, pairs):
            sums[one] = sums[:, one] = sums[one] + sums[other]
        products[other] = products[:, other] = -np.inf
        labels[labels == other] = one
    return _renumbered(labels)


def _resegmented(
    labels: np.ndarray, cosines: np.ndarray, weights: np.ndarray, costs: np.ndarray, fewest: int
) -> np.ndarray:
    """Each segment is compared with each cluster's other segments, so that its own has no advantage."""
    for _ in range(MOST_MOVES):
        members = np.eye(labels.max() + 1)[labels] * weights[:, None]
        products = cosines @ members
        own_parts = members * (2 * products + members)
        lengths = np.sqrt(np.maximum((members * (products + members)).sum(0) - own_parts, 0) + 1e-3)
        moved = _renumbered(_viterbi(products / lengths, costs))
        if moved.max() + 1 < fewest or np.array_equal(moved, labels):
            break
        labels = moved
    return labels


def _viterbi(scores: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Viterbi's algorithm, where ``costs`` are of changing label just before each row."""
    totals, previous, labels = scores[0], np.zeros(scores.shape, int), np.arange(scores.shape[1])
    for row in range(1, len(scores)):
        switching = totals.max() - costs[row]
        previous[row] = np.where(totals >= switching, labels, totals.argmax())
        totals = np.maximum(totals, switching) + scores[row]
    path = np.full(len(scores), totals.argmax())
    for row in range(len(scores) - 1, 0, -1):
        path[row - 1] = previous[row, path[row]]
    return path
