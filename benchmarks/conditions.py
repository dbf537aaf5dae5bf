"""Speech as the speaker benchmarks degrade it. Each condition takes samples at 16 kHz and a generator."""

import numpy as np

from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, augmentation
from jaxgmm.speakers.audio.corpus import files_in

NOISE_DB, ECHO_SECONDS = 10, 0.5


def read_all(folder):
    return [audio.read(file, RATE) for file in files_in(folder)]


def clean(samples, random):
    return samples


def noisy(noises):
    """One of these recordings, drawn afresh for each clip."""
    return lambda x, random: augmentation.add_noise(x, noises[random.integers(len(noises))], NOISE_DB, random)


def echo(samples, random):
    """The direct sound is from 8 dB weaker than the echo to 3 dB stronger: across a room."""
    return augmentation.reverberate(samples, random, ECHO_SECONDS, random.uniform(-8, 3))


def line(samples, random):
    """300 to 3,400 Hz, in 8-bit mu-law at 8 kHz."""
    return augmentation.transmit(augmentation.band_pass(samples, 300, 3400), "pcm_mulaw", 8000, 64_000)


def opus(samples, random):
    return augmentation.transmit(samples, "libopus", 48_000, 8000)


def loudest(seconds):
    """The loudest piece of this length."""
    length = round(seconds * RATE)

    def cut(samples, random):
        totals = np.cumsum(np.square(samples, dtype=np.float64))
        begin = int((totals[length:] - totals[:-length]).argmax()) if len(samples) > length else 0
        return samples[begin : begin + length]

    return cut
