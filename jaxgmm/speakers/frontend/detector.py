"""Finding speech: a mixture for it and one for other sound, which ``scripts/train_detector.py`` fits."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM, storage
from jaxgmm.speakers.frontend.cues import STEP, cues_of
from jaxgmm.speakers.frontend.spectra import EMPHASIS_GAIN, HERTZ, rank_value

DETECTOR_FORMAT = 1
PACKAGED = Path(__file__).parents[1] / "data" / "detector.safetensors"

# In log odds, summed over steps.
MOST_EVIDENCE = 4.0  # from one step
SWITCH = 6.0  # the cost of passing from speech to other sound, or back; more would lose lone words
GATE_DB, ABOVE_NOISE_DB = 35.0, 3.0  # a pause is this far below the loud frames, or this near the quiet ones
LOUD, QUIET = 0.95, 0.05  # the ranks of those frames
ENERGY_WEIGHTS = (HERTZ > 150) / EMPHASIS_GAIN
SILENCE = 1e-9  # of the greatest energy


@dataclass(frozen=True, eq=False)
class Detector:
    """Attributes:
    projection: (cues, D) what the mixtures see of the cues.
    mixtures: a stack of two diagonal models: other sound, and speech.
    """

    projection: np.ndarray
    mixtures: GMM

    def log_odds(self, cues: np.ndarray) -> np.ndarray:
        other, speech = np.asarray(jaxgmm.log_prob(self.mixtures, cues @ self.projection))
        return speech - other

    def is_speaking(self, spectra: np.ndarray) -> np.ndarray:
        """Whether each frame lies in a run of speech, on the likeliest path through the two states."""
        evidence = np.clip(self.log_odds(cues_of(spectra)), -MOST_EVIDENCE, MOST_EVIDENCE)
        leads = _lead(evidence) + _lead(evidence[::-1])[::-1] - evidence
        return np.repeat(leads > 0, STEP)[: len(spectra)]

    def save(self, path: storage.PathLike) -> None:
        arrays = {"projection": self.projection, **storage.model_to_arrays(self.mixtures)}
        storage.write_file(path, "detector", DETECTOR_FORMAT, arrays, {})


def _lead(evidence: np.ndarray) -> np.ndarray:
    """How far the best path that ends in speech is ahead at each step. The sound before counts against it."""
    leads = accumulate(
        evidence.tolist(), lambda lead, own: own + max(-SWITCH, min(lead, SWITCH)), initial=-SWITCH / 2
    )
    return np.array(list(leads)[1:])


@cache
def packaged_detector() -> Detector:
    arrays, _ = storage.read_file(PACKAGED, "detector", DETECTOR_FORMAT)
    return Detector(arrays["projection"], jax.device_get(storage.model_from_arrays(arrays, "diag")))


def find_speech(spectra: np.ndarray) -> np.ndarray:
    """The indices of the frames that hold speech."""
    if not len(spectra):
        return np.zeros(0, int)
    return audible(spectra, packaged_detector().is_speaking(spectra))


def audible(spectra: np.ndarray, speaking: np.ndarray | bool = True) -> np.ndarray:
    """The indices of those frames that are no pause."""
    energy = spectra @ ENERGY_WEIGHTS
    # Digital silence says nothing of the noise, and neither do the frames that overlap it.
    live = np.convolve(energy <= SILENCE * energy.max(), np.ones(7))[3:-3] == 0
    if not len(rows := np.flatnonzero(live & speaking)):
        return rows
    gate = rank_value(energy[rows], LOUD) * 10 ** (-GATE_DB / 10)
    noise = rank_value(energy[live], QUIET) * 10 ** (ABOVE_NOISE_DB / 10)
    return rows[energy[rows] > max(gate, noise)]
