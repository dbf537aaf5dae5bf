"""Which short pieces of speech share a voice, from the cosines between their voiceprints.

Pieces are first put in too many groups. Then two steps alternate: each piece moves to the likest group,
with a cost for each change of speaker, and the two likest groups are joined. That ends when no two groups are
about as like each other as each is like itself, a measure that needs no scale, and so holds in noise too.
"""

from typing import NamedTuple

import numpy as np

from jaxgmm.speakers.model.likeness import NOISE_SECONDS, clarity

SECONDS_A_FIRST_GROUP, MOST_FIRST_GROUPS = 5, 24
CENTRING = 0.3  # the share of the recording's mean that is taken out; all of it would split a lone voice
SWITCH, SWITCH_AT_A_PAUSE = 0.1, 0.025  # in cosines
MOST_MOVES = 4
SAME_VOICE = 0.7  # the least likeness of two groups of one voice, against their own
SMALL_GROUPS = (
    2.2  # a bonus over their seconds: small groups were chosen for being alike within, and so seem apart
)
CLEAREST_VOICE = 2  # speech more like itself than this is monotonous, and leaves less to chance
TYPICAL_SECONDS = 4  # a group with less speech is taken to be as like itself as the others are


class Groups(NamedTuple):
    """Sums over pieces, each weighted by its clarity.

    Attributes:
        products: (G, G) of the cosines between two groups' pieces, leaving out each piece's with itself.
        pairs: (G, G) what those would be for one voice.
    """

    products: np.ndarray
    pairs: np.ndarray

    @classmethod
    def of(cls, cosines: np.ndarray, seconds: np.ndarray) -> "Groups":
        """A group for each piece."""
        weights = np.outer(clarity(seconds), clarity(seconds)) * (1 - np.eye(len(seconds)))
        return cls(cosines * weights, weights**2)

    def pooled(self, labels: np.ndarray) -> "Groups":
        order = labels.argsort()
        starts = np.unique(labels[order], return_index=True)[1]
        return Groups(
            *(np.add.reduceat(np.add.reduceat(own[order], starts)[:, order], starts, 1) for own in self)
        )

    def likeness(self) -> np.ndarray:
        """(G, G) against each group's likeness to itself; -inf on the diagonal."""
        prior, pairs = (TYPICAL_SECONDS / NOISE_SECONDS) ** 2, self.pairs + 1e-9
        typical = (np.trace(self.products) + prior) / (np.trace(self.pairs) + prior)
        own = np.maximum((np.diag(self.products) + prior * typical) / (np.diag(self.pairs) + prior), 1e-3)
        scales = np.sqrt(np.outer(own, own))
        bonus = SMALL_GROUPS / NOISE_SECONDS / np.sqrt(pairs) / np.maximum(scales / CLEAREST_VOICE, 1)
        found = self.products / pairs / scales + bonus
        return np.where(np.eye(len(found)), -np.inf, found)


def label_pieces(
    cosines: np.ndarray, seconds: np.ndarray, after_pause: np.ndarray, count: int | None
) -> np.ndarray:
    """A label from 0 for each piece, in order of time. With a ``count``, so many if the pieces allow."""
    pieces, centred = Groups.of(cosines, seconds), _centred(cosines, seconds)
    first = max(count or 1, min(int(seconds.sum() / SECONDS_A_FIRST_GROUP), MOST_FIRST_GROUPS))
    labels, costs = (
        _first_groups(Groups.of(centred, seconds), first),
        np.where(after_pause, SWITCH_AT_A_PAUSE, SWITCH),
    )
    while True:
        labels = _moved(labels, centred, clarity(seconds), costs, count or 1)
        if (joined := _join_likest(labels, pieces.pooled(labels).likeness(), count)) is None:
            return labels
        labels = joined


def link_groups(groups: Groups, apart: np.ndarray, count: int | None) -> np.ndarray:
    """A label for each group, from any parts of a recording. ``apart`` (G, G) counts against each pair."""
    labels, penalties = np.arange(len(apart)), apart * groups.pairs
    while True:
        pooled, penalty = groups.pooled(labels), Groups(penalties, groups.pairs).pooled(labels).products
        likeness = pooled.likeness() - penalty / (pooled.pairs + 1e-9)
        if (joined := _join_likest(labels, likeness, count)) is None:
            return labels
        labels = joined


def _join_likest(labels: np.ndarray, likeness: np.ndarray, count: int | None) -> np.ndarray | None:
    if len(likeness) <= count if count else likeness.max() < SAME_VOICE:
        return None
    one, other = np.unravel_index(likeness.argmax(), likeness.shape)
    return _renumbered(np.where(labels == other, one, labels))


def _renumbered(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def _centred(cosines: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The products between distinct pieces, once each has lost part of what they all share."""
    weights, others = clarity(seconds), cosines - np.diag(np.diag(cosines))
    centring = np.eye(len(seconds)) - CENTRING * np.outer(weights, weights) / (weights @ weights)
    return centring @ others @ centring * (1 - np.eye(len(seconds)))


def _first_groups(pieces: Groups, count: int) -> np.ndarray:
    """Average linkage. A piece alone is too noisy to start from, so its neighbours have a say."""
    labels, size = np.arange(len(pieces.pairs)), len(pieces.pairs)
    blur = np.eye(size) + 0.5 * (np.eye(size, k=1) + np.eye(size, k=-1))
    products, pairs = blur @ pieces.products @ blur, blur @ pieces.pairs @ blur + 1e-9
    np.fill_diagonal(products, -np.inf)
    for _ in range(size - count):
        one, other = np.unravel_index((products / pairs).argmax(), pairs.shape)
        for sums in (products, pairs):
            sums[one] = sums[:, one] = sums[one] + sums[other]
        products[other] = products[:, other] = -np.inf
        labels[labels == other] = one
    return _renumbered(labels)


def _moved(
    labels: np.ndarray, cosines: np.ndarray, weights: np.ndarray, costs: np.ndarray, fewest: int
) -> np.ndarray:
    """Each piece is compared with each group's other pieces, so that its own group has no advantage."""
    for _ in range(MOST_MOVES):
        members = np.eye(labels.max() + 1)[labels] * weights[:, None]
        products = cosines @ members
        own_parts = members * (2 * products + members)
        lengths = np.sqrt(np.maximum((members * (products + members)).sum(0) - own_parts, 0) + 1e-3)
        moved = _renumbered(_best_path(products / lengths, costs))
        if moved.max() + 1 < fewest or np.array_equal(moved, labels):
            break
        labels = moved
    return labels


def _best_path(scores: np.ndarray, costs: np.ndarray) -> np.ndarray:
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
