"""The threshold between a name and "unknown", from the enrolment speech alone.

A fixed one does not carry over, since strangers in the same room score far above strangers elsewhere. The
threshold is the stricter of two: a point between the scores of an average voice and of the enrolled people
themselves, which serves even one person, and what the enrolled people score as each other's impostors.

No one person's slip may move it for the rest. So a voice counts once, whatever its names; a stretch is held
out with all its copies; the people's own score ignores the extremes; and two who seem to share speech are not
each other's impostors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

import jaxgmm
from jaxgmm.speakers.listening import Speech
from jaxgmm.speakers.model.background import Band
from jaxgmm.speakers.model.scoring import Matcher
from jaxgmm.speakers.voices import held_out, representatives
from jaxgmm.speakers.work import Progress

FALSE_ACCEPT = 0.05
MOST_PEOPLE = 100  # a larger roster is calibrated on a sample
TAIL = 0.2  # the share of impostor scores that an exponential tail is fitted to

# Shares of the span from an average voice's score to the enrolled people's own.
STRANGER_MEAN, STRANGER_DEVIATION = 0.18, 0.25
FEW_IMPOSTORS_MARGIN = 0.55
SHORT_CLIP_MARGIN = 0.1
RESEMBLANCE = 0.75
# The most that a true impostor scores: more among many people, and where even the easy impostors score well.
IMPOSTOR_LIMIT, LIMIT_PER_LOG_SIZE, LIMIT_PER_QUARTILE = 0.46, 0.06, 0.55


@dataclass(frozen=True)
class Calibration:
    """Attributes:
    own: the typical score of an enrolled person's speech that their model has not heard.
    average: the typical score of a voice at the background's means.
    impostors: for each probe, the best score with its own speaker taken off the roster.
    seconds: the typical length of a probe.
    people, sampled: how many voices are enrolled, and how many of them were measured.
    voices: for each name, the position of the name that stands for its voice.
    """

    own: float
    average: float
    impostors: Sequence[float]
    seconds: float
    people: int
    sampled: int
    voices: Sequence[int]

    @property
    def resemblance(self) -> float:
        """The score at which two people are hard to tell apart."""
        return self.average + RESEMBLANCE * abs(self.own - self.average)

    def share(self, score: float) -> float:
        """A score on the scale from an average voice's, at 0, to the enrolled people's own, at 1."""
        return (score - self.average) / (abs(self.own - self.average) or 1)

    def threshold(self, false_accept: float, seconds: float) -> float:
        """The score that about this share of strangers reach with a clip of this much speech."""
        span = abs(self.own - self.average)
        deviations = -NormalDist().inv_cdf(false_accept)
        threshold = self.average + span * (STRANGER_MEAN + STRANGER_DEVIATION * deviations)
        if self.impostors:
            sampled_rate = -math.expm1(math.log1p(-false_accept) * self.sampled / self.people)
            exceeded = _exceeded_by(np.array(self.impostors), sampled_rate)
            threshold = max(threshold, exceeded + span * FEW_IMPOSTORS_MARGIN / self.sampled)
        # The score of a clip shorter than the probes is noisier than theirs.
        return threshold + span * SHORT_CLIP_MARGIN * max(0, math.log(self.seconds / seconds))


def check_rate(false_accept: float) -> None:
    if not 0 < false_accept < 1:
        raise ValueError(f"the false-accept rate must be between 0 and 1, such as 0.05; got {false_accept}")


def _exceeded_by(scores: np.ndarray, share: float) -> float:
    """An upper quantile, which may lie beyond the highest score."""
    start = float(np.quantile(scores, 1 - max(share, TAIL)))
    return start + float((scores[scores >= start] - start).mean()) * math.log(max(TAIL / share, 1))


def calibrate(band: Band, scorer: jaxgmm.Scorer, people: Sequence[Speech], progress: Progress) -> Calibration:
    voices = representatives(band, people)
    distinct = sorted(set(voices))
    chosen = np.linspace(0, len(distinct) - 1, min(len(distinct), MOST_PEOPLE)).round().astype(int)
    sample = [people[distinct[index]] for index in chosen]
    means = [band.adapted_means(person.sums) for person in sample]

    def replacing(index: int, replacement: np.ndarray) -> Matcher:
        return Matcher(band, scorer, [*means[:index], replacement, *means[index + 1 :]])

    own_scores, trials, clips = [], [], sum(len(person.probes) + 1 for person in sample)
    for index, person in enumerate(sample):
        progress("Calibrating", index, len(sample))
        probes = list(person.probes.values())
        unheard = [
            replacing(index, band.adapted_means(held_out(person, probe))).scores(probe, clips)[index]
            for probe in probes[: -(-MOST_PEOPLE // len(sample))]
        ]
        own_scores.append(np.mean(unheard))
        if len(sample) > 1:
            # A copy of someone else fills the place, so that the scorer sees a roster of the usual size.
            without = replacing(index, means[index - 1])
            trials.append(np.stack([without.scores(probe, clips) for probe in probes]))
            trials[index][:, index] = -np.inf
    progress("Calibrating", len(sample), len(sample))

    seconds = float(np.median([band.seconds(probe) for person in sample for probe in person.probes.values()]))
    average = float(Matcher(band, scorer, means).scores(_average_voice(band, seconds), clips).mean())
    own = float(np.quantile(own_scores, [0.25, 0.5, 0.75]).mean())
    impostors = _impostors(trials, average, abs(own - average)) if trials else []
    return Calibration(own, average, impostors, seconds, len(distinct), len(sample), voices)


def _impostors(trials: Sequence[np.ndarray], average: float, span: float) -> list[float]:
    """Each probe's best score, from each person's (probes, people), without the pairs that score too well.

    Such a pair may be one person on two days, or a folder that holds them both.
    """
    quartile = np.quantile(np.concatenate(trials).max(1), 0.25)
    limit = average + span * (IMPOSTOR_LIMIT + LIMIT_PER_LOG_SIZE * math.log(len(trials)))
    limit += LIMIT_PER_QUARTILE * (quartile - average)
    suspect = np.stack([scores.max(0) for scores in trials]) >= limit
    kept = [np.where(pairs, -np.inf, own) for pairs, own in zip(suspect | suspect.T, trials, strict=True)]
    best = np.concatenate(kept).max(1)
    return sorted(best[np.isfinite(best)].tolist())


def _average_voice(band: Band, seconds: float) -> np.ndarray:
    sums = np.zeros(band.sums_shape, np.float32)
    sums[..., 0] = np.asarray(band.mixtures.weights) * seconds * band.front_end.frame_rate
    return sums
