"""Synthetic voices, and ways to save them, so that the tests need no recordings."""

import wave
from functools import cache

import av
import numpy as np

from jaxgmm.speakers import audio
from jaxgmm.speakers.roster import enrolment_set

RATE = 16_000
VOWELS = [(730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410)]
# Pitch, the scale of the formants, and two resonances of the speaker's own.
VOICES = {
    "ann": (215, 1.18, (3300, 5200)),
    "bob": (105, 0.92, (3000, 4400)),
    "cy": (150, 1.04, (3700, 6200)),
    "dee": (260, 1.32, (4300, 6900)),
    "stranger": (80, 0.78, (2600, 5700)),
}
ENROLLED = ["ann", "bob", "cy"]


def _syllable(voice, random):
    pitch, scale, resonances = VOICES[voice]
    length = int(random.uniform(0.15, 0.3) * RATE)
    phase = np.cumsum(pitch * np.linspace(*random.uniform(0.9, 1.1, 2), length)) / RATE
    source = np.diff(np.floor(phase), prepend=0) + random.normal(0, 0.01, length)
    hertz = np.fft.rfftfreq(length, 1 / RATE)
    formants = np.array(VOWELS[random.integers(len(VOWELS))]) * scale * random.uniform(0.96, 1.04, 3)
    response = sum(
        1 / (1 + 1j * (hertz - f) / (50 + f / 40)) / (1 + f / 500) for f in (*formants, *resonances)
    )
    sound = np.fft.irfft(np.fft.rfft(source) * response, length) * np.hanning(length) ** 0.5
    return np.concatenate([sound / np.abs(sound).max(), np.zeros(int(random.uniform(0.02, 0.1) * RATE))])


@cache
def speak(voice, seconds, take=0):
    random, length = np.random.default_rng([list(VOICES).index(voice), take]), int(seconds * RATE)
    samples = np.concatenate([_syllable(voice, random) for _ in range(int(seconds / 0.17) + 1)])[:length]
    samples = (0.5 * samples + random.normal(0, 5e-4, length)).astype(np.float32)
    samples.flags.writeable = False
    return samples


def write_wav(path, samples, rate=RATE):
    """16-bit, from (samples,) or (samples, channels)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((1 if samples.ndim == 1 else samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).round().astype("<i2").tobytes())
    return path


def encode(path, samples, codec, rate=RATE, video=False):
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", rate=1, width=32, height=32) if video else None
        layout = "stereo" if codec == "vorbis" else "mono"  # FFmpeg's own Vorbis encoder writes no mono
        stream = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout, bit_rate=96_000)
        if picture:
            container.mux(picture.encode(av.VideoFrame(32, 32, "yuv420p")) + picture.encode(None))
        frame = av.AudioFrame.from_ndarray(samples[None].copy(), format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def write_sphere(path, samples):
    fields = f"sample_count -i {len(samples)}\nsample_n_bytes -i 2\nchannel_count -i 1\n"
    header = f"NIST_1A\n   1024\n{fields}sample_byte_format -s2 01\nsample_rate -i {RATE}\nend_head\n"
    path.write_bytes(header.encode().ljust(1024) + (samples * 32767).astype("<i2").tobytes())
    return path


def write_corpus(root):
    for name in ENROLLED:
        for take in range(2):
            write_wav(root / "train" / name / f"{take}.wav", speak(name, 8, take))
            write_wav(root / "test" / name / f"{take}.wav", speak(name, 3, 10 + take))
    write_wav(root / "strangers" / "stranger" / "0.wav", speak("stranger", 3))
    return root


def extracted(roster, recording):
    """A path or samples, as the roster would reduce it."""
    return enrolment_set(roster).extractor.of_source(audio.as_source(recording, RATE))


def answers(roster, speech):
    return enrolment_set(roster).identify(list(speech), 0.05)
