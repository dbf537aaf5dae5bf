"""Data augmentation: random microphones, rooms, noise and telephone channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgmm.speakers.audio import RATE, Samples, read

Random = np.random.Generator
LONGEST_ECHO = 0.8  # seconds
RESPONSE_HERTZ = np.geomspace(1000, 1000 + RATE / 2, 400) - 1000  # about evenly spaced in mels
LINE_RATE = 8_000
# The lowest and highest bit rates of each codec that a line may use.
LINE_CODECS = {"pcm_mulaw": (64_000, 64_000), "libopus": (6_000, 12_000), "libmp3lame": (16_000, 16_000)}


def augment(samples: np.ndarray, random: Random, noises: Sequence[np.ndarray] = ()) -> np.ndarray:
    """The same sound in a session of its own."""
    return Session.drawn(random, noises).record(samples, random)


@dataclass(frozen=True, eq=False)
class Session:
    """A room, a noise and a microphone.

    Attributes:
        reverberation: the seconds and the direct sound's level for ``reverberate``, if there is any.
        noise: a recording to repeat under the speech, if there is any.
        snr_db: the speech's level over that of the noise.
        response: the microphone's gain at each of ``RESPONSE_HERTZ``.
    """

    reverberation: tuple[float, float] | None
    noise: np.ndarray | None
    snr_db: float
    response: np.ndarray

    @classmethod
    def drawn(cls, random: Random, noises: Sequence[np.ndarray] = ()) -> "Session":
        room = random.uniform(0.15, LONGEST_ECHO), random.uniform(-6, 15)
        noise, snr_db, kind = None, np.inf, random.random()
        if kind < 0.45 and len(noises):
            noise, snr_db = noises[int(random.integers(len(noises)))], random.uniform(5, 25)
        elif kind < 0.65:
            noise, snr_db = coloured_noise(RATE, random), random.uniform(10, 35)
        return cls(room if random.random() < 0.55 else None, noise, snr_db, _microphone(random))

    def record(self, samples: np.ndarray, random: Random) -> np.ndarray:
        if self.reverberation:
            samples = reverberate(samples, random, *self.reverberation)
        if self.noise is not None:
            samples = add_noise(samples, self.noise, self.snr_db, random)
        return _filtered(samples, np.interp(_hertz(len(samples)), RESPONSE_HERTZ, self.response))


def reverberate(samples: np.ndarray, random: Random, seconds: float, direct_db: float) -> np.ndarray:
    """A tail that loses 60 dB in ``seconds``, and is ``direct_db`` weaker in all than the direct sound."""
    times = np.arange(int(seconds * RATE)) / RATE
    tail = random.normal(size=len(times)) * _amplitude(-60 * times / seconds) * (times >= 0.002)
    tail *= _amplitude(-direct_db) / np.linalg.norm(tail)
    tail[0] = 1
    return _filtered(samples, np.fft.rfft(tail.astype(np.float32), _size(len(samples))))


def early_reflections(random: Random) -> np.ndarray:
    """An impulse response of a few milliseconds, as from a desk or a microphone's housing."""
    length = round(random.uniform(0.002, 0.012) * RATE)
    response = random.normal(size=length) * np.exp(-3 * np.arange(length) / length)
    response *= random.uniform(0.3, 1.2) / np.linalg.norm(response)
    response[0] = 1
    return response.astype(np.float32)


def at_speed(samples: np.ndarray, random: Random, speeds: tuple[float, float]) -> np.ndarray:
    """A random speed in this range, which makes a new voice or a new machine."""
    speed = np.exp(random.uniform(*np.log(speeds)))
    return read(Samples(samples, round(speed * 40) * RATE / 40), RATE)


def add_noise(samples: np.ndarray, noise: np.ndarray, below_db: float, random: Random) -> np.ndarray:
    """``noise`` repeats, from a random point."""
    piece = np.resize(np.roll(noise, random.integers(len(noise))), len(samples))
    return samples + piece * np.float32(samples.std() * _amplitude(-below_db) / (piece.std() or 1))


def coloured_noise(length: int, random: Random) -> np.ndarray:
    """Steady noise, from white to a rumble."""
    slope = (1 + _hertz(length) / 200) ** -random.uniform(0, 1.2)
    return _filtered(random.standard_normal(length, np.float32), slope)


def telephone(samples: np.ndarray, random: Random) -> np.ndarray:
    """The same sound over a random telephone channel, most of which lose the bass too."""
    if random.random() < 0.7:
        samples = band_pass(samples, random.uniform(100, 350), random.uniform(3300, 3900))
    codec = str(random.choice(list(LINE_CODECS), p=[0.6, 0.25, 0.15]))
    low, high = LINE_CODECS[codec]
    return transmit(samples, codec, LINE_RATE, round(random.uniform(low, high)))


def band_pass(samples: np.ndarray, low: float, high: float) -> np.ndarray:
    hertz = _hertz(len(samples))
    return _filtered(samples, ((1 + (low / (hertz + 1)) ** 8) * (1 + (hertz / high) ** 32)) ** -0.5)


def transmit(samples: np.ndarray, codec: str, rate: int, bit_rate: int) -> np.ndarray:
    """The samples after one of FFmpeg's codecs has encoded them at ``rate``, and decoded them."""
    import av  # late, as in the rest of this package

    encoder: Any = av.CodecContext.create(codec, "w")
    encoder.sample_rate, encoder.layout, encoder.bit_rate = rate, "mono", bit_rate
    encoder.format = encoder.codec.audio_formats[0]
    encoder.options = {"compression_level": "3"}
    scaled = (0.7 * samples / (np.abs(samples).max() or 1)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(scaled[None], format="flt", layout="mono")
    frame.sample_rate, frame.pts = RATE, 0
    packets = encoder.encode(frame) + encoder.encode(None)
    decoder: Any = av.CodecContext.create(encoder.codec.canonical_name, "r")
    decoder.sample_rate, decoder.layout, decoder.extradata = rate, "mono", encoder.extradata
    frames = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
    return read(Samples(np.concatenate([f.to_ndarray()[0] for f in frames]), frames[0].sample_rate), RATE)


def _size(length: int) -> int:
    """Room for the longest echo, at a length that the transform is quick for."""
    needed = length + int(LONGEST_ECHO * RATE)
    step = 1 << (needed.bit_length() - 3)
    return -(-needed // step) * step


def _hertz(length: int) -> np.ndarray:
    return np.fft.rfftfreq(_size(length), 1 / RATE)


def _filtered(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    spectrum = np.fft.rfft(samples.astype(np.float32), _size(len(samples)), norm="ortho")
    spectrum *= response
    return np.fft.irfft(spectrum, norm="ortho")[: len(samples)]


def _amplitude(decibels: float | np.ndarray) -> np.ndarray:
    return np.power(10, decibels / 20)


def _microphone(random: Random) -> np.ndarray:
    """Ripples of 5 dB over their order, which is about how one reader's recordings differ between days."""
    orders = np.arange(1, 49)
    cosines = np.cos(np.pi * np.outer(np.linspace(0, 1, len(RESPONSE_HERTZ)), orders))
    response = _amplitude(cosines @ (random.normal(size=len(orders)) * 5 / orders))
    if random.random() < 0.5:
        response /= np.sqrt(1 + (random.uniform(40, 250) / (RESPONSE_HERTZ + 1)) ** 4)
    if random.random() < 0.15:
        response /= np.sqrt(1 + (RESPONSE_HERTZ / random.uniform(6500, 8000)) ** 40)
    return response
