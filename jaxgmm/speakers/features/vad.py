"""Voice activity detection (VAD), by a two-state hidden Markov model and an energy gate.

One mixture models speech and another all other sound. ``scripts/train_vad.py`` fits them.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM, storage
from jaxgmm.speakers.features.spectra import EMPHASIS_GAIN, FRAME_RATE, HERTZ, LOUD, quantile
from jaxgmm.speakers.features.vad_features import STEP, vad_features

VAD_FORMAT = 1
PACKAGED = Path(__file__).parents[1] / "data" / "vad.safetensors"

MOST_LOG_ODDS = 4.0  # of one step, since neighbouring steps are far from independent
SWITCH_PENALTY = 7.0  # in log odds, for a change of state
# A lone word is much like a sneeze or a rustle. It is the likelier in a recording only as long as a word, and
# the less likely in a long one.
PRIOR_SECONDS, PRIOR_LOG_ODDS = (1, 3, 10), (2, 0, -1)
GATE_DB, ABOVE_NOISE_DB = 35.0, 3.0  # a pause is this far below the loud frames, or this near the quiet ones
ENERGY_WEIGHTS = (HERTZ > 150) / EMPHASIS_GAIN
SILENCE = 1e-9  # of the greatest energy


@dataclass(frozen=True, eq=False)
class Detector:
    """The two states' densities.

    Attributes:
        projection: (features, D) a discriminant projection of the VAD's features.
        mixtures: a stack of two diagonal models: non-speech, and speech.
    """

    projection: np.ndarray
    mixtures: GMM

    def log_odds(self, spectra: np.ndarray) -> np.ndarray:
        """Of speech, for each step by itself."""
        non_speech, speech = np.asarray(
            jaxgmm.log_prob(self.mixtures, vad_features(spectra) @ self.projection)
        )
        prior = np.interp(len(spectra) / FRAME_RATE, PRIOR_SECONDS, PRIOR_LOG_ODDS)
        return np.clip(speech - non_speech + prior, -MOST_LOG_ODDS, MOST_LOG_ODDS)

    def save(self, path: storage.PathLike) -> None:
        arrays = {"projection": self.projection, **storage.model_to_arrays(self.mixtures)}
        storage.write_file(path, "detector", VAD_FORMAT, arrays, {})


def viterbi(log_odds: np.ndarray) -> np.ndarray:
    """The likeliest path through two states, by max-product messages in each direction."""

    def message(previous: float, own: float) -> float:
        return own + max(-SWITCH_PENALTY, min(previous, SWITCH_PENALTY))

    def messages(values: np.ndarray) -> np.ndarray:
        # A recording more likely begins and ends without speech.
        return np.array(list(accumulate(values.tolist(), message, initial=-SWITCH_PENALTY / 2))[1:])

    return messages(log_odds) + messages(log_odds[::-1])[::-1] - log_odds > 0


@cache
def packaged_detector() -> Detector:
    arrays, _ = storage.read_file(PACKAGED, "detector", VAD_FORMAT)
    return Detector(arrays["projection"], jax.device_get(storage.model_from_arrays(arrays, "diag")))


def speech_frames(spectra: np.ndarray) -> np.ndarray:
    """The indices of the frames that hold speech."""
    return voice_activity(spectra)[0] if len(spectra) else np.zeros(0, int)


def voice_activity(spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the frames that hold speech, and every frame's log odds. There must be a frame."""
    log_odds, steps = packaged_detector().log_odds(spectra), np.arange(len(spectra)) // STEP
    return energy_gate(spectra, viterbi(log_odds)[steps]), log_odds[steps]


def energy_gate(spectra: np.ndarray, is_speech: np.ndarray | bool = True) -> np.ndarray:
    """The indices of those frames that are loud enough to be no pause."""
    energy = spectra @ ENERGY_WEIGHTS
    # Digital silence says nothing of the noise, and neither do the frames that overlap it.
    has_sound = np.convolve(energy <= SILENCE * energy.max(), np.ones(7))[3:-3] == 0
    if not len(rows := np.flatnonzero(has_sound & is_speech)):
        return rows
    gate = quantile(energy[rows], LOUD) * 10 ** (-GATE_DB / 10)
    noise = quantile(energy[has_sound], 1 - LOUD) * 10 ** (ABOVE_NOISE_DB / 10)
    return rows[energy[rows] > max(gate, noise)]
