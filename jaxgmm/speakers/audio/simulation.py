"""Random microphones, rooms and noise, from which a background model learns what to ignore."""

import numpy as np

from jaxgmm.speakers.frontend.spectra import MEL_KNEE

ECHO_SECONDS = 0.5


def rerecord(samples: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
    """The same speech as another microphone in another room might have caught it."""
    size = 1 << (len(samples) + int(ECHO_SECONDS * rate)).bit_length()
    hertz = np.fft.rfftfreq(size, 1 / rate)
    response = _colouring(hertz, 5, random)
    if random.random() < 0.5:
        response /= np.sqrt(1 + (random.uniform(40, 200) / (hertz + 1)) ** 4)
    if random.random() < 0.6:
        response = response * np.fft.rfft(_room(rate, random), size)
    heard = np.fft.irfft(np.fft.rfft(samples, size) * response)[: len(samples)]
    if random.random() < 0.6:
        shape = _colouring(hertz, 6, random) / (1 + hertz / 200) ** random.uniform(0, 1)
        noise = np.fft.irfft(np.fft.rfft(random.normal(size=size)) * shape)[: len(samples)]
        heard += noise * heard.std() / noise.std() * _amplitude(-random.uniform(15, 40))
    return heard.astype(np.float32)


def _amplitude(decibels: float | np.ndarray) -> np.ndarray:
    return np.power(10, decibels / 20)


def _colouring(hertz: np.ndarray, decibels: float, random: np.random.Generator) -> np.ndarray:
    """A smooth response: ripples along the mel scale, the finer the weaker."""
    grid, orders = np.linspace(0, 1, 200), np.arange(1, 13)
    curve = np.cos(np.pi * np.outer(grid, orders)) @ (random.normal(size=len(orders)) * decibels / orders)
    mels = np.log1p(hertz / MEL_KNEE)
    return np.interp(mels / mels[-1], grid, _amplitude(curve))


def _room(rate: int, random: np.random.Generator) -> np.ndarray:
    """The direct sound, then from 2 ms on a tail that loses 60 dB in 0.1 to 0.6 s."""
    seconds = np.arange(int(ECHO_SECONDS * rate)) / rate
    tail = random.normal(size=len(seconds)) * _amplitude(-60 * seconds / random.uniform(0.1, 0.6))
    tail[seconds < 0.002] = 0
    tail *= _amplitude(-random.uniform(3, 20)) / np.linalg.norm(tail)
    tail[0] = 1
    return tail
