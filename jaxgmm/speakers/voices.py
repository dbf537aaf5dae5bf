"""The slips that show in people's sums: speech that is in them twice, and names that share a voice."""

from collections.abc import Sequence

import numpy as np

from jaxgmm.speakers.background import Band
from jaxgmm.speakers.listening import Speech

VOICE_FRAMES = 4  # in a component with this many frames, the voice and the stretch's own noise weigh the same
VOICE_SECONDS = 10  # and so they do over all components, in this much speech
SEVERAL_COPIES = 1.3  # an estimate below this is one copy, and noise
ONE_VOICE = 0.6  # the least likeness of two names for one voice,
AS_LIKE_AS_ITSELF = 0.9  # and the least share of each one's likeness to itself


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
    directions = np.stack([_direction(band, person.sums) for person in people])
    likeness, leaders = directions @ directions.T, np.zeros(len(people), bool)
    chosen = list(range(len(people)))
    for index in sorted(chosen, key=lambda index: -band.seconds(people[index].sums)):
        closest = int(np.where(leaders, likeness[index], -np.inf).argmax())
        pair = (people[index], people[closest])
        if leaders[closest] and _one_voice(band, pair, likeness[index, closest]):
            chosen[index] = closest
        else:
            leaders[index] = True
    return chosen


def _one_voice(band: Band, pair: Sequence[Speech], likeness: float) -> bool:
    """People who share a room or a script are all alike, but each is still more like themselves."""
    return likeness >= ONE_VOICE and likeness >= AS_LIKE_AS_ITSELF * np.mean(
        [
            _direction(band, probe.astype(np.float32)) @ _direction(band, held_out(person, probe))
            for person in pair
            for probe in person.probes.values()
        ]
    )


def _direction(band: Band, sums: np.ndarray) -> np.ndarray:
    """The product of two is their voices' cosine, corrected for the noise in so little speech."""
    offsets = (sums[..., 1:] / (np.maximum(sums[..., :1], 0) + VOICE_FRAMES) ** 0.75).reshape(len(sums), -1)
    offsets /= np.linalg.norm(offsets, axis=1, keepdims=True) + 1e-30
    return offsets.ravel() * ((1 + VOICE_SECONDS / max(band.seconds(sums), 1)) / len(sums)) ** 0.5
