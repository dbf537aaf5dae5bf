"""Quality measures: signs that two recordings share something besides a voice.

An impostor scores higher by whatever microphone, vocabulary or noise they share with the person enrolled, as
far as NAP has not removed it. Each measure here is about in proportion to one kind of such offset.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgmm.speakers.backend.background import Band
from jaxgmm.speakers.backend.calibration import Quality
from jaxgmm.speakers.backend.sessions import occupancy_vector
from jaxgmm.speakers.backend.speech import Speech, seconds_in

# These were tuned on real speakers. What each measure is worth is fitted with the background.
HALF_RELIABLE_SECONDS = 5.0  # in this much speech, the voice is half of a supervector's variance
HALF_NOVEL_SECONDS = 12.0  # the distance of this much speech from the background counts half
SESSION_SLOPE = 2.0  # of the log odds that two recordings share a session
NOVELTY_POWER = 1.5  # the farther from the background a session lies, the less of it NAP removes
MOST_NOVELTY = 0.3  # far above a real session's; synthesisers' voices lie farther, yet share no more
# NAP takes a familiar noise out of the pauses, but it still masks the speech alike on both sides. So a low
# score of the pauses counts for more than its size, and a faint noise for less.
PAUSE_POWER, NOISE_POWER = 0.8, 1.5
OUTLYING_COSINE = 0.3  # above the trial's mean over the components: twice what chance moves one by
OUTLYING_BY_CHANCE = 0.0015  # the part of a score that then lies beyond it, with unlimited speech
MOST_PAIRS = 4096  # whose components are compared at once


def reliability(seconds: np.ndarray) -> np.ndarray:
    """The correlation of a supervector of this much speech with that of unlimited speech."""
    return np.sqrt(seconds / (seconds + HALF_RELIABLE_SECONDS))


class Side(NamedTuple):
    """What the measures need of N enrolments, or of N clips, in one band.

    Attributes:
        supervectors: (N, components, D), with the components of every stream.
        seconds: (N,) of speech.
        occupancies: (N, O) the occupancy vectors.
        noise_levels: (N,) from 0 in quiet, to 1 at a signal-to-noise ratio of 0 dB.
    """

    supervectors: np.ndarray
    seconds: np.ndarray
    occupancies: np.ndarray
    noise_levels: np.ndarray

    @classmethod
    def of(cls, band: Band, speech: Sequence[Speech]) -> "Side":
        stats = [own.stats[band.name] for own in speech]
        return cls(
            supervectors=band.supervectors(stats).reshape(len(stats), stats[0].counts.size, -1),
            seconds=np.array([seconds_in(own) for own in stats]),
            occupancies=np.stack([occupancy_vector(own) for own in stats]),
            noise_levels=np.array([own.noise_level for own in speech]),
        )

    @property
    def vectors(self) -> np.ndarray:
        """(N, E) the supervectors, flat."""
        return self.supervectors.reshape(len(self.supervectors), -1)


def quality_of(band: Band, clips: Side, pauses: np.ndarray, people: Side) -> Quality:
    """(clips, people) measures. ``pauses`` are the (clips, E) supervectors of the clips' pauses."""
    reliabilities = np.outer(reliability(clips.seconds), reliability(people.seconds))
    return Quality(
        reliability=reliabilities,
        channel=reliabilities * _shared_channel(band, clips, people),
        steady_noise=_shared_steady_noise(pauses, people),
        transients=shared_transients(clips.supervectors, people.supervectors, reliabilities),
        embedded_session=np.zeros_like(reliabilities),
    )


def _shared_channel(band: Band, clips: Side, people: Side) -> np.ndarray:
    """How novel the enrolment is to the background, times the probability that the clip is from its session.

    NAP removes a microphone or a vocabulary only as far as the background has heard its like.
    """
    sessions = band.sessions
    # A short enrolment lies far off by chance, so its distance is shrunk.
    shrinkage = people.seconds / (people.seconds + HALF_NOVEL_SECONDS)
    novelties = np.minimum(shrinkage * sessions.distances(people.occupancies), MOST_NOVELTY) ** NOVELTY_POWER
    novelties *= 1 - people.noise_levels  # the rest is the noise's, which has measures of its own
    products = sessions.vectors(clips.occupancies) @ sessions.vectors(people.occupancies).T
    # Any two quiet recordings may share a session. In noise, it takes more evidence.
    quietness = 1 - clips.noise_levels[:, None] - people.noise_levels
    log_odds = SESSION_SLOPE * (products + quietness)
    return novelties * (1 + np.tanh(log_odds / 2)) / 2


def _shared_steady_noise(pauses: np.ndarray, people: Side) -> np.ndarray:
    """It grows with the score of the clip's pauses, and with the enrolment's noise.

    Pauses hold faint speech too, so their score alone would be high for a target in quiet.
    """
    return np.maximum(pauses @ people.vectors.T, 0) ** PAUSE_POWER * people.noise_levels**NOISE_POWER


def shared_transients(clips: np.ndarray, people: np.ndarray, reliabilities: np.ndarray) -> np.ndarray:
    """The part of the score that comes from outlying components, beyond what chance gives.

    A voice moves every component. A tick or a bark falls in a few, and makes those match closely, however
    little speech there is.
    """
    batches = np.array_split(people, min(len(people), 1 + len(clips) * len(people) // MOST_PAIRS))
    parts = np.hstack([_outlying_part(clips, batch) for batch in batches])
    return np.maximum(parts - OUTLYING_BY_CHANCE / reliabilities, 0)


def _outlying_part(clips: np.ndarray, people: np.ndarray) -> np.ndarray:
    clip_lengths, people_lengths = _lengths(clips), _lengths(people)
    # These two are (components, clips, people). They are changed in place, which is a third quicker.
    products = clips.transpose(1, 0, 2) @ people.transpose(1, 2, 0)
    outlier_bounds = np.einsum("ck,pk->kcp", clip_lengths, people_lengths, order="C")
    mean_cosines = products.sum(0) / (clip_lengths @ people_lengths.T + 1e-30)
    outlier_bounds *= mean_cosines + OUTLYING_COSINE
    products -= outlier_bounds
    return np.maximum(products, 0, out=products).sum(0)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors))
