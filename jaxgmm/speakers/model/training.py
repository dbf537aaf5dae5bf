"""Training a background model on many people's speech."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxgmm
from jaxgmm import GMM
from jaxgmm.display import Progress, quiet
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, simulation
from jaxgmm.speakers.audio.corpus import recordings_of, speakers_of
from jaxgmm.speakers.frontend.bandwidth import has_treble
from jaxgmm.speakers.frontend.detector import audible, find_speech
from jaxgmm.speakers.frontend.spectra import FRAME_RATE, HOP, spectra_of
from jaxgmm.speakers.frontend.views import TELEPHONE, WIDE, FrontEnd, stretches_of
from jaxgmm.speakers.model.background import COHORT_SIZE, Background, Band, borrowed_cohort
from jaxgmm.speakers.model.channels import learn_nuisances
from jaxgmm.speakers.model.statistics import Mixtures, seconds_in
from jaxgmm.speakers.work import require_each

# Bounds on the audio used, and so on time and memory. More speakers help more than more of each.
MOST_SECONDS, MOST_SPEAKERS = 3600, 600
MOST_NOISES, NOISE_SECONDS = 500, 10
TRAINER, COMPONENTS = "common-axes", 128
COPIES = 3
COHORT_STRETCHES = 4  # thresholds assume about as much speech a person as the packaged cohort has
MIXTURE_FRAMES = 2**17
FRAMES_PER_COMPONENT = 20
LEAST_FRAMES = 25  # in a stretch
RELATIVE_FLOOR = 0.01

Voice = list[np.ndarray]  # one speaker's samples, a stretch of speech at a time


def train_background(
    speech: Any,
    trainer: str | jaxgmm.Trainer = TRAINER,
    components: int = COMPONENTS,
    *,
    noise: Any = None,
    rate: float | None = None,
    seed: int = 0,
    progress: Progress = quiet,
) -> Background:
    """A background model from a folder with a sub-folder or a file for each speaker, or ``{name: [audio]}``.

    It uses at most an hour, shared equally among at most 600 speakers, and three copies of that with
    simulated microphones, rooms and lines. ``noise`` is a folder or a list of recordings to mix in.
    """
    trainer = jaxgmm.trainer(trainer)
    speakers = _at_most(list(speakers_of(speech, rate, loose_files=True).values()), MOST_SPEAKERS)
    sounds = [] if noise is None else _at_most(recordings_of(noise, rate, "noise"), MOST_NOISES)
    noises = require_each(
        lambda sound: audio.read(sound, RATE, NOISE_SECONDS * RATE), sounds, "Reading", progress
    )
    share = MOST_SECONDS * RATE // len(speakers)
    voices = require_each(lambda sources: _beginning(sources, share), speakers, "Reading", progress)
    wide = [[piece for piece in voice if has_treble(spectra_of(piece))] for voice in voices]

    def train(front_end: FrontEnd, voices: list[Voice]) -> Band:
        heard, sounds = [voice for voice in voices if voice], [noise for noise in noises if len(noise)]
        return _train_band(front_end, heard, sounds, trainer, components, seed, progress)

    mostly_wide = 2 * sum(map(len, wide)) > sum(map(len, voices))
    return Background(train(TELEPHONE, voices), train(WIDE, wide) if mostly_wide else None)


def _at_most(items: list[Any], most: int) -> list[Any]:
    return items[:: -(-len(items) // most)]


def _beginning(sources: Sequence[Any], samples: int) -> Voice:
    voice: Voice = []
    for source in sources:
        if samples <= 0:
            break
        whole = audio.read(source, RATE, samples)
        samples -= len(whole)
        for block in audio.blocks([whole]):
            stretches = stretches_of(find_speech(spectra_of(block)))
            voice += [block[rows[0] * HOP : (rows[-1] + 3) * HOP] for rows in stretches]
    return [piece for piece in voice if len(audible(spectra_of(piece))) >= LEAST_FRAMES]


def _train_band(
    front_end: FrontEnd,
    voices: list[Voice],
    noises: list[np.ndarray],
    trainer: jaxgmm.Trainer,
    k: int,
    seed: int,
    progress: Progress,
) -> Band:
    label, random = f"{front_end.bandwidth_rate // 1000} kHz", np.random.default_rng(seed)
    pieces = [(speaker, piece) for speaker, voice in enumerate(voices) for piece in voice]
    heard = require_each(
        lambda index: _copies(front_end, pieces[index][1], noises, np.random.default_rng([seed, index])),
        range(len(pieces)),
        f"Simulating rooms at {label}",
        progress,
    )
    frames = _mixture_frames(heard, k, random)
    models = require_each(lambda x: _fit(x, k, trainer, seed), list(frames), f"Fitting at {label}", progress)
    axes, diagonal = zip(*map(_as_diagonal, models), strict=True)
    mixtures = Mixtures(front_end, np.stack(axes), jaxgmm.stack(diagonal))

    stretches = [stretch for copies in heard for stretch in copies]
    sums = np.stack(
        require_each(lambda x: mixtures.sums(x @ mixtures.axes), stretches, "Finding channels", progress)
    )
    sizes = list(map(len, heard))
    speakers = np.repeat([speaker for speaker, _ in pieces], sizes)
    nuisances = np.stack([learn_nuisances(view, speakers, random) for view in sums.swapaxes(0, 1)])
    originals = np.cumsum([0, *sizes[:-1]])
    return Band.of(mixtures, nuisances, _cohort(mixtures, sums[originals], speakers[originals]))


def _copies(
    front_end: FrontEnd, samples: np.ndarray, noises: list[np.ndarray], random: np.random.Generator
) -> list[np.ndarray]:
    """The frames of a stretch, and then of each of its copies."""
    copies = [simulation.rerecord(samples, random, noises) for _ in range(COPIES)]
    if front_end is TELEPHONE:
        copies = [simulation.telephone(copy, random) if random.random() < 0.6 else copy for copy in copies]
    spectra = [spectra_of(copy) for copy in (samples, *copies)]
    return [front_end.frames(own, rows) for own in spectra if len(rows := audible(own))]


def _mixture_frames(heard: list[list[np.ndarray]], k: int, random: np.random.Generator) -> np.ndarray:
    """(V, N, D) a sample that is half original speech and half copies."""
    originals = [stretch for copies in heard for stretch in copies[:1]]
    found, needed = sum(stretch.shape[1] for stretch in originals), max(k, 1) * FRAMES_PER_COMPONENT
    if found < needed:
        raise ValueError(
            f"a background of {k} components needs at least {needed / FRAME_RATE:.1f} s of speech, "
            f"and there is {found / FRAME_RATE:.1f} s; give more, or fewer components"
        )
    share = min(1, MIXTURE_FRAMES / 2 / found)
    thinned = [s[:, random.random(s.shape[1]) < share] for s in originals]
    thinned += [s[:, random.random(s.shape[1]) < share / COPIES] for copies in heard for s in copies[1:]]
    return np.concatenate(thinned, axis=1)


def _fit(frames: np.ndarray, k: int, trainer: jaxgmm.Trainer, seed: int) -> GMM:
    floor = RELATIVE_FLOOR * float(frames.var(0).min())
    return jaxgmm.fit(frames, k, trainer, floor=floor, tolerance=5e-3, key=seed).model


def _as_diagonal(model: GMM) -> tuple[np.ndarray, GMM]:
    """The shared axes, and the diagonal model of frames that were multiplied by them."""
    if model.family.own_axes:
        raise ValueError("a background needs diagonal components or shared axes; this trainer gave full ones")
    axes = np.eye(model.num_dimensions, dtype=np.float32) if model.axes is None else np.asarray(model.axes)
    return axes, GMM(model.weights, np.asarray(model.means) @ axes, model.variances)


def _cohort(mixtures: Mixtures, sums: np.ndarray, speakers: np.ndarray) -> np.ndarray:
    """The sums of the people with most speech. Too few would be a poor yardstick."""
    people = [sums[speakers == speaker][:COHORT_STRETCHES].sum(0) for speaker in np.unique(speakers)]
    if len(people) < COHORT_SIZE:
        return borrowed_cohort(mixtures)
    return np.stack(sorted(people, key=seconds_in)[-COHORT_SIZE:])
