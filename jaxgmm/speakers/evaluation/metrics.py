"""The results of one configuration on a corpus."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgmm.speakers.audio import BadRecording

SETTINGS = ("recipe", "trainer", "components", "train_seconds", "test_seconds")  # of a configuration
TARGET_PRIOR = 0.01


def detection_errors(targets: np.ndarray, impostors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of impostors accepted and of targets rejected, at each threshold from lowest to highest."""
    thresholds = np.unique(np.concatenate([targets, impostors]))
    accepted = 1 - np.searchsorted(np.sort(impostors), thresholds) / len(impostors)
    rejected = np.searchsorted(np.sort(targets), thresholds) / len(targets)
    return np.append(accepted, 0), np.append(rejected, 1)


def equal_error_rate(targets: np.ndarray, impostors: np.ndarray) -> float:
    """Where the two errors cross, on the line between the thresholds on either side."""
    accepted, rejected = detection_errors(targets, impostors)
    return float(np.interp(0, rejected - accepted, rejected))


def least_detection_cost(targets: np.ndarray, impostors: np.ndarray) -> float:
    """minDCF: the two errors cost the same, 1% of trials are targets, and rejecting every trial costs 1."""
    accepted, rejected = detection_errors(targets, impostors)
    return float((rejected + accepted * (1 - TARGET_PRIOR) / TARGET_PRIOR).min())


def comparable(recipe: str, scores: np.ndarray) -> np.ndarray:
    """Likelihoods of different clips share no scale until they are standardised."""
    if recipe != "classic":
        return scores
    return (scores - scores.mean(1, keepdims=True)) / (scores.std(1, keepdims=True) + 1e-12)


def _percent(flags: Any) -> float | None:
    return None if flags is None or not len(flags) else 100 * float(np.mean(flags))


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One configuration's results on a corpus, of S enrolled speakers and C test clips.

    Attributes:
        recipe, trainer, components, train_seconds, test_seconds: the configuration.
        names: the enrolled speakers.
        truth: (C,) the speaker of each test clip, as an index into ``names``.
        scores: (C, S); a clip that could not be scored has a row of -inf, and counts as an error.
        train_log_likelihood: the mean over speakers of the mean over their training frames; classic only.
        named, strangers_named: whether each clip, and each impostor's, got a name. The classic recipe
            has them only if there are impostors.
        histories: each speaker's likelihood by step; classic only.
        skipped: recordings that held too little to use, and are in no figure.
        clips, stranger_clips: the speaker and the name of each test clip, and of each impostor's.
        stranger_scores: as ``scores``, for the impostors' clips.
    """

    recipe: str
    trainer: str
    components: int
    train_seconds: float | None
    test_seconds: float | None
    names: list[str] = field(repr=False)
    truth: np.ndarray = field(repr=False)
    scores: np.ndarray = field(repr=False)
    train_log_likelihood: float | None = None
    named: np.ndarray | None = field(default=None, repr=False)
    strangers_named: np.ndarray | None = field(default=None, repr=False)
    histories: list[np.ndarray] = field(default_factory=list, repr=False)
    skipped: list[BadRecording] = field(default_factory=list)
    clips: list[tuple[str, str]] = field(default_factory=list, repr=False)
    stranger_clips: list[tuple[str, str]] = field(default_factory=list, repr=False)
    stranger_scores: np.ndarray | None = field(default=None, repr=False)

    @property
    def guesses(self) -> np.ndarray:
        """(C,) each clip's closest speaker, or -1."""
        return np.where(np.isfinite(self.scores).any(1), self.scores.argmax(1), -1)

    @property
    def error_percent(self) -> float:
        """The closed-set error: clips whose closest speaker is wrong, or that could not be scored."""
        return 100 * float(np.mean(self.guesses != self.truth))

    @property
    def comparable_scores(self) -> np.ndarray:
        """(C, S) scores that one threshold can serve."""
        return comparable(self.recipe, self.scores)

    @property
    def trials(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores of each clip for its own speaker, and for every other."""
        own = self.truth[:, None] == np.arange(len(self.names))
        return self.comparable_scores[own], self.comparable_scores[~own]

    @property
    def eer_percent(self) -> float | None:
        """The equal error rate (EER) over every pair of clip and speaker."""
        return 100 * equal_error_rate(*self.trials) if len(self.names) > 1 else None

    @property
    def min_dcf(self) -> float | None:
        """The minimum detection cost over those pairs, with equal costs and 1% of targets."""
        return least_detection_cost(*self.trials) if len(self.names) > 1 else None

    @property
    def enrolled_named_percent(self) -> float | None:
        """Target clips that get the right name at the threshold, if there is one."""
        return None if self.named is None else _percent(self.named & (self.guesses == self.truth))

    @property
    def strangers_accepted_percent(self) -> float | None:
        """Impostors' clips that get a name."""
        return _percent(self.strangers_named)

    def most_confused(self, count: int = 3) -> list[tuple[str, str, int]]:
        """The commonest errors.

        Args:
            count: how many to give.

        Returns:
            For each: the speaker, who they were taken for, and how many times.
        """
        pairs = zip(self.truth, self.guesses, strict=True)
        mistakes = Counter((own, guess) for own, guess in pairs if guess not in (own, -1))
        return [
            (self.names[own], self.names[guess], times) for (own, guess), times in mistakes.most_common(count)
        ]

    def summary(self) -> dict[str, Any]:
        """The figures, ready for JSON.

        Returns:
            The keys that ``jaxgmm evaluate --json`` prints.
        """
        keys = [*SETTINGS, "error_percent", "eer_percent", "min_dcf", "train_log_likelihood"]
        keys += ["enrolled_named_percent", "strangers_accepted_percent"]
        confused = [{"speaker": a, "taken_for": b, "clips": n} for a, b, n in self.most_confused()]
        return {key: getattr(self, key) for key in keys} | {
            "speakers": len(self.names),
            "clips": len(self.truth),
            "unscored_clips": int(np.sum(self.guesses == -1)),
            "skipped": [{"file": error.name, "error": error.reason} for error in self.skipped],
            "most_confused": confused,
        }
