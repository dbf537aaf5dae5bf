"""The results of one configuration on a corpus."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgmm.speakers.audio import BadRecording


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


def _percent(flags: Any) -> float | None:
    return None if flags is None or not len(flags) else 100 * float(np.mean(flags))


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Attributes:
    names: the S enrolled speakers.
    truth: (C,) the speaker of each test clip, as an index into ``names``.
    scores: (C, S); a clip that could not be scored has a row of -inf, and counts as an error.
    train_log_likelihood: the mean over speakers of the mean over their training frames; classic only.
    named, strangers_named: whether each clip, and each stranger's, got a name; adapted only.
    histories: each speaker's likelihood by step; classic only.
    skipped: recordings that held too little to use, and are in no figure.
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

    @property
    def guesses(self) -> np.ndarray:
        """(C,) each clip's closest speaker, or -1."""
        return np.where(np.isfinite(self.scores).any(1), self.scores.argmax(1), -1)

    @property
    def error_percent(self) -> float:
        return 100 * float(np.mean(self.guesses != self.truth))

    @property
    def trials(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores of each clip for its own speaker, and for every other."""
        scores = self.scores
        if self.recipe == "classic":  # likelihoods of different clips share no scale until standardised
            scores = (scores - scores.mean(1, keepdims=True)) / (scores.std(1, keepdims=True) + 1e-12)
        own = self.truth[:, None] == np.arange(len(self.names))
        return scores[own], scores[~own]

    @property
    def eer_percent(self) -> float | None:
        return 100 * equal_error_rate(*self.trials) if len(self.names) > 1 else None

    @property
    def enrolled_named_percent(self) -> float | None:
        return None if self.named is None else _percent(self.named & (self.guesses == self.truth))

    @property
    def strangers_accepted_percent(self) -> float | None:
        return _percent(self.strangers_named)

    def most_confused(self, count: int = 3) -> list[tuple[str, str, int]]:
        """The speaker, who they were taken for, and how many times."""
        pairs = zip(self.truth, self.guesses, strict=True)
        mistakes = Counter((own, guess) for own, guess in pairs if guess not in (own, -1))
        return [
            (self.names[own], self.names[guess], times) for (own, guess), times in mistakes.most_common(count)
        ]

    def summary(self) -> dict[str, Any]:
        """The figures, ready for JSON."""
        keys = [
            "recipe",
            "trainer",
            "components",
            "train_seconds",
            "test_seconds",
            "error_percent",
            "eer_percent",
        ]
        keys += ["train_log_likelihood", "enrolled_named_percent", "strangers_accepted_percent"]
        confused = [{"speaker": a, "taken_for": b, "clips": n} for a, b, n in self.most_confused()]
        return {key: getattr(self, key) for key in keys} | {
            "speakers": len(self.names),
            "clips": len(self.truth),
            "unscored_clips": int(np.sum(self.guesses == -1)),
            "skipped": [{"file": error.name, "error": error.reason} for error in self.skipped],
            "most_confused": confused,
        }
