"""Trains the packaged speech detector, from a folder of speech and a folder of other sounds.

python scripts/train_detector.py SPEECH SOUNDS jaxgmm/speakers/data/detector.safetensors

Two mixtures are fitted by EM, and then they and their projection are tuned to tell the classes apart.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import jaxgmm
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, simulation
from jaxgmm.speakers.audio.corpus import files_in
from jaxgmm.speakers.frontend.cues import STEP, cues_of
from jaxgmm.speakers.frontend.detector import Detector, audible
from jaxgmm.speakers.frontend.spectra import around, spectra_of

WIDTH, COMPONENTS = 32, 32
SCENES = 6000  # of each class, about 3 s long
STEPS, BATCH = 10_000, 1024
JITTER = 0.25  # noise on the standardised cues, so that none decides alone


def excerpt(recordings, random, speeds, seconds):
    """A random piece at a random speed, which makes a new voice or a new machine of it."""
    samples, speed = recordings[random.integers(len(recordings))], np.exp(random.uniform(*np.log(speeds)))
    length = min(len(samples), round(seconds * speed * RATE))
    begin = random.integers(len(samples) - length + 1)
    return audio.read(audio.Samples(samples[begin : begin + length], round(speed * 40) * RATE / 40), RATE)


def notes(random):
    """A tune, an alarm or a hum: few recordings of these are free to use, and they are easy to make."""
    sound, root = np.zeros(3 * RATE, np.float32), np.exp(random.uniform(np.log(50), np.log(900)))
    for _ in range(random.integers(1, 4)):
        beat, decay = np.exp(random.uniform(np.log(0.1), np.log(1.5))), random.choice([0, 3, 10])
        strengths = random.uniform(0, 1, random.integers(1, 20)) ** 2
        strengths /= np.arange(1, len(strengths) + 1) ** random.uniform(0, 1.5)
        wave = (
            np.sin(2 * np.pi * np.outer(np.arange(1024) / 1024, np.arange(1, len(strengths) + 1))) @ strengths
        )
        vibrato, held = random.choice([0, 0, 0.01]), random.uniform(0.5, 1)
        for begin in np.arange(random.uniform(0, 0.1), 3, beat):
            note = sound[int(begin * RATE) : int((begin + held * beat) * RATE)]
            times = np.arange(len(note)) / RATE
            cycles = root * 2 ** (random.integers(13) / 12) * (times + vibrato * np.sin(36 * times) / 36)
            note += (
                wave[(cycles * 1024).astype(int) % 1024] * np.exp(-decay * times) * np.minimum(times * 100, 1)
            )
    return sound


def bursts(random):
    """Coloured noise that is steady, swells, or knocks."""
    levels = random.uniform(0, 1, round(np.exp(random.uniform(1, 5)))) ** random.choice([0, 1, 3, 10])
    envelope = np.interp(np.linspace(0, len(levels) - 1, 3 * RATE), np.arange(len(levels)), levels)
    return simulation.hiss(3 * RATE, random) * envelope.astype(np.float32)


def babble(random):
    """Vowels from a buzz and a few resonances, since a synthesiser's voice is speech too."""
    pitch, size, syllables = np.exp(random.uniform(np.log(75), np.log(280))), random.uniform(0.75, 1.35), []
    while sum(map(len, syllables)) < 3 * RATE:
        length = int(random.uniform(0.1, 0.35) * RATE)
        cycles = np.cumsum(pitch * np.linspace(*random.uniform(0.85, 1.15, 2), length)) / RATE
        buzz = np.fft.rfft(np.diff(np.floor(cycles), prepend=0) + random.normal(0, 0.01, length))
        hertz = np.fft.rfftfreq(length, 1 / RATE)[:, None]
        formants = size * random.uniform([250, 800, 2200, 3200], [800, 2300, 3000, 4000])
        response = (
            1 / (1 + 1j * (hertz - formants) / random.uniform(40, 140, 4)) / (1 + formants / 500)
        ).sum(1)
        vowel = np.fft.irfft(buzz * response, length) * np.hanning(length) ** random.uniform(0.2, 1)
        syllables += [vowel / vowel.std() * random.uniform(0.4, 1), np.zeros(random.integers(RATE // 8))]
    samples = np.concatenate(syllables).astype(np.float32)
    return simulation.add_noise(samples, simulation.hiss(RATE, random), random.uniform(30, 60), random)


def other_sound(sounds, random):
    kind = random.random()
    if kind < 0.25:
        return notes(random) if kind < 0.17 else bursts(random)
    return excerpt(sounds, random, (0.55, 1.6), 3)[:: random.choice([1, 1, 1, -1])].copy()


def recorded(samples, sounds, random):
    if random.random() < 0.75:
        samples = simulation.rerecord(samples, random, sounds)
    return simulation.band_pass(samples, 300, 3400) if random.random() < 0.2 else samples


def other_scene(sounds, random):
    samples = other_sound(sounds, random)
    if random.random() < 0.15:
        samples = samples[: random.integers(RATE // 3, RATE)]
    cues = cues_of(spectra_of(recorded(samples, sounds, random)))
    return cues, np.zeros(len(cues))


def speech_scene(speech, sounds, random):
    """A sentence or a word, perhaps between silences, and a label for each step that is clearly either."""
    seconds = 3 if random.random() < 0.55 else random.uniform(0.25, 0.8)
    samples = babble(random) if random.random() < 0.04 else excerpt(speech, random, (0.75, 1.35), seconds)
    if random.random() < 0.4:
        samples = np.pad(samples, random.integers(RATE, size=2))
    spectra = spectra_of(samples)
    spoken = np.isin(np.arange(len(spectra)), audible(spectra))[::STEP].astype(float)
    if random.random() < 0.3:
        samples = simulation.add_noise(samples, other_sound(sounds, random), random.uniform(3, 20), random)
    near = around(spoken, 5)
    clear = (spoken > 0) | (near == 0)
    return cues_of(spectra_of(recorded(samples, sounds, random)))[clear], spoken[clear]


def scenes(speech, sounds, random):
    made = [other_scene(sounds, random) for _ in range(SCENES)]
    made += [speech_scene(speech, sounds, random) for _ in range(SCENES)]
    return tuple(np.concatenate(part).astype(np.float32) for part in zip(*made, strict=True))


def fit(cues, labels, random):
    centre, scale = cues.mean(0), cues.std(0)
    rows = (cues - centre) / scale
    spreads, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    projection = (axes / np.sqrt(np.abs(spreads) + 0.01))[:, -WIDTH:].astype(np.float32)
    start = jaxgmm.stack(
        [
            jaxgmm.fit(rows[labels == label][::8] @ projection, COMPONENTS, max_steps=20).model
            for label in (0, 1)
        ]
    )
    free = (projection, jnp.log(start.weights), start.means, jnp.log(start.variances))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))

    def mixtures(free):
        return jaxgmm.GMM(jax.nn.softmax(free[1]), free[2], jnp.exp(free[3]))

    def loss(free, x, labels):
        # The square is expanded, which makes the gradient ten times quicker than log_prob's.
        model, y = mixtures(free), x @ free[0]
        constants = jnp.log(model.weights) - 0.5 * (free[3] + model.means**2 / model.variances).sum(-1)
        factors = jnp.concatenate([model.means, jnp.full_like(model.means, -0.5)], -1) / jnp.tile(
            model.variances, 2
        )
        other, speech = jax.nn.logsumexp(jnp.hstack([y, y**2]) @ factors.mT + constants[:, None], axis=-1)
        return optax.sigmoid_binary_cross_entropy(speech - other, labels).mean()

    @jax.jit
    def step(free, state, x, labels):
        updates, state = optimiser.update(jax.grad(loss)(free, x, labels), state)
        return optax.apply_updates(free, updates), state

    state = optimiser.init(free)
    for _ in range(STEPS):
        batch = random.integers(len(rows), size=BATCH)
        jitter = JITTER * random.standard_normal((BATCH, rows.shape[1]), np.float32)
        free, state = step(free, state, rows[batch] + jitter, labels[batch])
    projection, tuned = np.asarray(free[0]) / scale[:, None], jax.device_get(mixtures(free))
    return Detector(projection, tuned.replace(means=tuned.means + centre @ projection))


def main(speech: Path, sounds: Path, out: Path, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    recordings = [[audio.read(file, RATE) for file in files_in(folder)] for folder in (speech, sounds)]
    fit(*scenes(*recordings, random), random).save(out)


if __name__ == "__main__":
    typer.run(main)
