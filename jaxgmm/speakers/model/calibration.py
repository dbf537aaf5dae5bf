"""The threshold between a name and "unknown".

Scores are measured from the cohort's, but a real stranger scores higher, by whatever room, microphone or
accent they share with the people enrolled. Three things tell how much that is.

- The same clip's scores for the others on the roster, who are strangers to it.
- For want of others, how unlike the background the enrolled speech is.
- For someone enrolled in noise, how well the clip's pauses score as them: that is the noise, heard again.

``scripts/fit_threshold.py`` fits the constants.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.speakers.frontend.spectra import FRAME_RATE
from jaxgmm.speakers.model.background import Band
from jaxgmm.speakers.model.likeness import clarity, monotony, strangeness
from jaxgmm.speakers.model.speech import Speech

FALSE_ACCEPT = 0.05

CLIP_NOISE_SECONDS = 2.0  # a stranger's score stops rising with a clip's length after about this much speech
PER_MONOTONY = 6.0  # the cohort is no yardstick for such speech, so the threshold keeps well clear
PAUSE_SCATTER = 5.0  # by how much one noise may lift one person above the rest, by chance


class Constants(NamedTuple):
    """In deviations of the cohort's scores, unless named otherwise.

    Attributes:
        usual, per_strangeness: the guess at a stranger's lift over the cohort, for perfectly clear speech.
        others_worth_the_guess: with so many others enrolled, their scores and the guess count the same.
        quiet_db: an enrolment whose pauses are this far below its speech has no noise to share.
        per_pause: what a stranger gains from each unit of the pauses' score, for each 10 dB more noise.
        spread, spread_per_lift, widest_lift: the deviation of strangers' scores, which grows with their lift.
        others_worth_the_spread, per_others_spread: how the others' own deviation takes over from that.
        tail: times the squared deviate, since some people do sound alike.
    """

    usual: float = 1.52
    per_strangeness: float = 7.5
    others_worth_the_guess: float = 2.29
    quiet_db: float = 36.0
    per_pause: float = 0.45
    spread: float = 1.12
    spread_per_lift: float = 0.61
    widest_lift: float = 1.82
    others_worth_the_spread: float = 16.5
    per_others_spread: float = 0.76
    tail: float = 0.16


class Evidence(NamedTuple):
    """On one clip, with a last axis for each distinct voice enrolled. The closest comes first."""

    scores: Any
    pause_scores: Any
    clarity: Any
    strangeness: Any
    noise_db: Any


def check_rate(false_accept: float) -> None:
    if not 0 < false_accept < 1:
        raise ValueError(f"the false-accept rate must be between 0 and 1, such as 0.05; got {false_accept}")


def traits(band: Band, name: str, people: Sequence[Speech]) -> np.ndarray:
    """(3, people) their clarity, their strangeness, which is 0 for the cohort, and their noise."""
    counts = np.stack([person.sums[name][..., 0] for person in people])
    seconds, noises = counts[:, 0].sum(1) / FRAME_RATE, [person.noise_db for person in people]
    return np.array([clarity(seconds), strangeness(band, counts), noises])


def clip_clarity(seconds: Any) -> Any:
    return np.sqrt(seconds / (seconds + CLIP_NOISE_SECONDS))


def deviations(false_accept: float, voices: int) -> float:
    """The normal deviate at which a stranger passes for any of so many voices at this rate."""
    return -NormalDist().inv_cdf(max(-math.expm1(math.log1p(-false_accept) / voices), 1e-300))


def threshold(evidence: Evidence, false_accept: float, fitted: Constants = Constants()) -> Any:  # noqa: B008
    """The score that about ``false_accept`` of strangers' clips reach, for the closest voice."""
    voices = evidence.scores.shape[-1]
    trust = (voices - 1) / (voices - 1 + fitted.others_worth_the_guess)
    guess = np.maximum(fitted.usual + fitted.per_strangeness * evidence.strangeness.mean(-1), 0)
    others = evidence.scores[..., 1:].sum(-1) / max(voices - 1, 1)
    lift = (1 - trust) * guess * evidence.clarity[..., 0] + trust * others

    noisiness = np.maximum(evidence.noise_db + fitted.quiet_db, 0) / 10
    noise = fitted.per_pause * noisiness * np.maximum(evidence.pause_scores, 0)
    # The others' scores hold the noise that they share, but not that of the closest person's alone.
    shared = noise.mean(-1)
    own = np.maximum(noise[..., 0] - shared - np.minimum(shared, PAUSE_SCATTER), 0)

    spread = fitted.spread + fitted.spread_per_lift * np.clip(lift, 0, fitted.widest_lift)
    if voices > 2:
        belief = (voices - 2) / (voices - 2 + fitted.others_worth_the_spread)
        spread += belief * (fitted.per_others_spread * evidence.scores[..., 1:].std(-1, ddof=1) - spread)
    deviate = deviations(false_accept, voices)
    margin = spread * deviate + fitted.tail * max(deviate, 0) ** 2
    return lift + (1 - trust) * shared + own + margin + PER_MONOTONY * monotony(evidence.strangeness[..., 0])
