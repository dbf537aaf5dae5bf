"""Trains the packaged VAD, from folders of speech and a folder of other sounds.

python scripts/train_vad.py jaxgmm/speakers/data/vad.safetensors SPEECH... --sounds SOUNDS

Two mixtures are fitted by EM, and then they and their projection are tuned to tell the classes apart.
"""

from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import jaxgmm
from jaxgmm.display import progress_bar
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, augmentation
from jaxgmm.speakers.audio.corpus import files_in, speakers_of
from jaxgmm.speakers.features.spectra import FRAME_RATE, HOP, moving_average, spectra_of
from jaxgmm.speakers.features.vad import Detector, energy_gate
from jaxgmm.speakers.features.vad_features import STEP, vad_features
from jaxgmm.speakers.work import require_each

WIDTH, COMPONENTS = 32, 32
SCENES = 18_000  # two thirds are of speech, since many of those are short
STEPS, BATCH = 10_000, 1024
JITTER = 0.25  # noise on the standardised features, so that none decides alone


def excerpt(recordings, random, speeds, seconds):
    samples = recordings[random.integers(len(recordings))]
    length = min(len(samples), round(seconds * RATE))
    begin = random.integers(len(samples) - length + 1)
    return augmentation.at_speed(samples[begin : begin + length], random, speeds)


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
    return augmentation.coloured_noise(3 * RATE, random) * envelope.astype(np.float32)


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
    return augmentation.add_noise(
        samples, augmentation.coloured_noise(RATE, random), random.uniform(30, 60), random
    )


def other_sound(sounds, random):
    kind = random.random()
    if kind < 0.25:
        return notes(random) if kind < 0.17 else bursts(random)
    return excerpt(sounds, random, (0.7, 1.6), 3)[:: random.choice([1, 1, 1, -1])].copy()


def recorded(samples, sounds, random):
    if random.random() < 0.75:
        samples = augmentation.augment(samples, random, sounds)
    return augmentation.band_pass(samples, 300, 3400) if random.random() < 0.2 else samples


def other_scene(sounds, random):
    samples = other_sound(sounds, random)
    if random.random() < 0.15:
        samples = samples[: random.integers(RATE // 3, RATE)]
    spectra = spectra_of(recorded(samples, sounds, random))
    tempo = random.uniform(0.55, 1) if random.random() < 0.2 else 1  # or slowness would mean speech
    features = vad_features(spectra[np.arange(0, len(spectra) - 0.5, tempo).astype(int)])
    return features, np.zeros(len(features))


def word(speech, random):
    """About a syllable between faint noises. A word alone falls away as a sentence's last syllable does."""
    samples = speech[random.integers(len(speech))]
    energy = np.square(samples[: len(samples) // 800 * 800].reshape(-1, 800), dtype=float).sum(1)
    loud = np.flatnonzero(energy >= 0.15 * energy.max())
    middle = 800 * (loud[-1] if random.random() < 0.6 else random.choice(loud))
    before, after = (RATE * random.uniform([0.05, 0.12], [0.25, 0.35])).astype(int)
    samples = augmentation.at_speed(samples[max(0, middle - before) : middle + after], random, (0.7, 1.2))
    times = np.linspace(0, 1, len(samples), dtype=np.float32)
    samples = (
        samples * np.minimum(times / random.uniform(0.01, 0.3), 1) * (1 - times) ** random.uniform(0.2, 1.5)
    )
    samples = np.pad(samples, random.integers(RATE // 50, RATE // 2, size=2))
    noise = augmentation.coloured_noise(RATE, random)
    return augmentation.add_noise(samples, noise, random.uniform(25, 60), random)


def speech_scene(speech, sounds, random):
    """A sentence or a word, perhaps between silences, and a label for each step that is clearly either."""
    kind, tempo = random.random(), 1
    if kind < 0.04:
        samples = babble(random)
    elif kind < 0.6:
        samples, tempo = word(speech, random), random.uniform(0.55, 1)  # a word alone is said slowly
    else:
        samples = excerpt(speech, random, (0.75, 1.35), 3 if kind < 0.92 else random.uniform(0.25, 0.8))
    if random.random() < 0.3:
        samples = np.pad(samples, random.integers(RATE, size=2))
    clean = spectra_of(samples)
    frames = np.arange(0, len(clean) - 0.5, tempo).astype(int)
    spoken = np.isin(frames, energy_gate(clean))[::STEP].astype(float)
    if random.random() < 0.3:
        samples = augmentation.add_noise(samples, other_sound(sounds, random), random.uniform(3, 20), random)
    is_clear = (spoken > 0) | (moving_average(spoken, 5) == 0)
    return vad_features(spectra_of(recorded(samples, sounds, random))[frames])[is_clear], spoken[is_clear]


def sentences(folder):
    """Of one recording a speaker, without the silence and clicks around them."""
    for files in speakers_of(folder, loose_files=True).values():
        samples = audio.read(files[0], RATE, 12 * RATE)
        energy = moving_average(spectra_of(samples).sum(1), 15)
        (loud,) = np.nonzero(energy > 0.05 * energy.max())
        if len(loud) > FRAME_RATE / 2:
            yield samples[loud[0] * HOP : (loud[-1] + 15) * HOP]


def scenes(speech, sounds, seed):
    def scene(index):
        random = np.random.default_rng([seed, index])
        return speech_scene(speech, sounds, random) if index % 3 else other_scene(sounds, random)

    with progress_bar() as progress:
        made = require_each(scene, range(SCENES), "Making scenes", progress)
    return tuple(np.concatenate(part).astype(np.float32) for part in zip(*made, strict=True))


def fit(features, labels, random):
    centre, scale = features.mean(0), features.std(0)
    rows = (features - centre) / scale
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


def main(out: Path, folders: list[Path], sounds: Annotated[Path, typer.Option()], seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    speech = [sentence for folder in folders for sentence in sentences(folder)]
    others = [audio.read(file, RATE) for file in files_in(sounds)]
    fit(*scenes(speech, others, seed), random).save(out)


if __name__ == "__main__":
    typer.run(main)
