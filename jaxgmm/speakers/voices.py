"""The slips that show in people's sums: speech that is in them twice, and names that share a voice."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from jaxgmm.speakers.listening import Speech
from jaxgmm.speakers.model.background import Band

VOICE_FRAMES = 4  # in a component with this many frames, the voice and the stretch's own noise weigh the same
USUAL_NOISE_SECONDS = 10  # and so they do over all components, in about this much speech
SEVERAL_COPIES = 1.3  # an estimate below this is one copy, and noise
# The least cosine of one voice under two names, once corrected for the usual noise, and for their own.
USUAL_LIKENESS, OWN_LIKENESS = 0.6, 0.85


def held_out(speech: Speech, probe: np.ndarray) -> np.ndarray:
    """The person's sums without this probe, however many copies of it were enrolled."""
    probe = probe.astype(np.float32)
    copies = _copies(probe, speech.sums)
    return speech.sums - (copies if copies >= SEVERAL_COPIES else 1) * probe


def _copies(probe: np.ndarray, sums: np.ndarray) -> float:
    """Regresses the sums on the probe itself, and on the voice that it shows.

    The voice's part grows with each component's count, and the copies' part does not.
    """
    own, counts = probe[..., 0].ravel(), np.maximum(sums[..., 0].ravel(), 0)
    if not (used := own > 0.5).any():
        return 1.0
    squares, products = ((probe * other)[..., 1:].sum(-1).ravel() for other in (probe, sums))
    parts = np.stack([np.ones_like(own), counts / (own + VOICE_FRAMES)])
    weighted = parts / (counts + 1) ** 2  # rare components tell the most
    estimate = np.linalg.lstsq((weighted * squares) @ parts.T, weighted @ products)[0][0]
    return float(min(estimate, np.quantile(counts[used] / own[used], 0.02)))  # the counts must have room


def representatives(band: Band, people: Sequence[Speech]) -> list[int]:
    """For each person, who stands for their voice: of the names that share it, the one with most speech."""
    directions = np.stack([_direction(person.sums) for person in people])
    seconds = np.array([max(band.seconds(person.sums), 1) for person in people])
    cosines, usual = directions @ directions.T, _clarity(seconds, USUAL_NOISE_SECONDS)
    likeness = cosines / np.outer(usual, usual)

    @cache
    def clarity(index: int) -> float:
        return _clarity(seconds[index], _noise_seconds(band, people[index]))

    chosen, leaders = list(range(len(people))), np.zeros(len(people), bool)
    for index in np.argsort(-seconds, kind="stable"):
        closest = int(np.where(leaders, likeness[index], -np.inf).argmax())
        alike = leaders[closest] and likeness[index, closest] >= USUAL_LIKENESS
        # People who share a room or a script are all alike, but each is still more like themselves.
        if alike and cosines[index, closest] >= OWN_LIKENESS * clarity(index) * clarity(closest):
            chosen[index] = closest
        else:
            leaders[index] = True
    return chosen


def _direction(sums: np.ndarray) -> np.ndarray:
    """A unit vector from the background towards this speech, in which every view weighs the same."""
    offsets = (sums[..., 1:] / (np.maximum(sums[..., :1], 0) + VOICE_FRAMES) ** 0.75).reshape(len(sums), -1)
    return (offsets / (np.linalg.norm(offsets, axis=1, keepdims=True) * len(sums) ** 0.5 + 1e-30)).ravel()


def _clarity(seconds: Any, noise_seconds: float) -> Any:
    """The cosine of so much speech with the voice itself. That of two pieces is the product of theirs."""
    return (seconds / (seconds + noise_seconds)) ** 0.5


def _noise_seconds(band: Band, person: Speech) -> float:
    """The noise that explains the cosine of this person's probes with the rest of their speech."""
    probes = [probe.astype(np.float32) for probe in person.probes.values()]
    cosine = np.mean([_direction(probe) @ _direction(held_out(person, probe)) for probe in probes])
    part = float(np.mean([band.seconds(probe) for probe in probes]))
    rest = max(band.seconds(person.sums) - part, part)
    return float(np.roots([1, part + rest, part * rest * (1 - max(float(cosine), 0.01) ** -2)]).real.max())
