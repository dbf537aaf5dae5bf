"""Training a background model on many people's speech."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import jaxgmm
from jaxgmm import GMM
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio.corpus import speakers_of
from jaxgmm.speakers.audio.simulation import rerecord
from jaxgmm.speakers.frontend.views import TELEPHONE, WIDE, FrontEnd
from jaxgmm.speakers.listening import blocks
from jaxgmm.speakers.model.background import Background, Band
from jaxgmm.speakers.model.channels import learn_channels
from jaxgmm.speakers.work import Progress, quiet, require_each

# Bounds on the audio used, and so on time and memory. More speakers help more than more of each.
MOST_SECONDS, MOST_SPEAKERS = 3600, 600
TRAINER, COMPONENTS = "common-axes", 128
COPIES = 3
RANK = 40
MIXTURE_FRAMES = 2**18
FRAMES_PER_COMPONENT = 20
RELATIVE_FLOOR = 0.01

Voice = list[np.ndarray]  # one speaker's blocks of samples


def train_background(
    speech: Any,
    trainer: str | jaxgmm.Trainer = TRAINER,
    components: int = COMPONENTS,
    *,
    rate: float | None = None,
    seed: int = 0,
    progress: Progress = quiet,
) -> Background:
    """A background model from a folder with a sub-folder or a file for each speaker, or ``{name: [audio]}``.

    It uses at most an hour, shared equally among at most 600 speakers, and three copies of that with
    simulated microphones, rooms and noise.
    """
    trainer = jaxgmm.trainer(trainer)
    speakers = list(speakers_of(speech, rate, loose_files=True).values())
    speakers = speakers[:: -(-len(speakers) // MOST_SPEAKERS)]
    share = MOST_SECONDS * WIDE.rate // len(speakers)
    voices = require_each(lambda sources: _beginning(sources, share), speakers, "Reading", progress)
    wide = [[block for block in voice if not _is_narrow(block)] for voice in voices]

    def train(front_end: FrontEnd, voices: list[Voice]) -> Band:
        return _train_band(front_end, voices, trainer, components, seed, progress)

    mostly_wide = 2 * sum(map(len, wide)) > sum(map(len, voices))
    return Background(train(TELEPHONE, voices), train(WIDE, wide) if mostly_wide else None)


def _beginning(sources: Sequence[Any], samples: int) -> Voice:
    voice: Voice = []
    for source in sources:
        if (left := samples - sum(map(len, voice))) > 0:
            voice += blocks(WIDE, [audio.read(source, WIDE.rate, left)])
    return [block for block in voice if len(WIDE.find_speech(WIDE.spectra(block)))]


def _is_narrow(block: np.ndarray) -> bool:
    return WIDE.lacks_treble(WIDE.spectra(block))


def _train_band(
    front_end: FrontEnd, voices: list[Voice], trainer: jaxgmm.Trainer, k: int, seed: int, progress: Progress
) -> Band:
    label, random = f"{front_end.bandwidth_rate // 1000} kHz", np.random.default_rng(seed)
    heard = require_each(
        lambda index: _stretches(front_end, voices[index], np.random.default_rng([seed, index])),
        range(len(voices)),
        f"Simulating rooms at {label}",
        progress,
    )
    frames = _mixture_frames([copies for voice in heard for copies in voice], k, front_end, random)
    models = require_each(lambda x: _fit(x, k, trainer, seed), list(frames), f"Fitting at {label}", progress)
    axes, mixtures = zip(*map(_as_diagonal, models), strict=True)
    band = Band(front_end, np.stack(axes), jaxgmm.stack(mixtures), directions=np.zeros(0))

    labelled = [
        (index, s) for index, voice in enumerate(heard) for copies in voice for c in copies for s in c
    ]
    sums = np.stack(require_each(lambda item: band.raw_sums(item[1]), labelled, "Finding channels", progress))
    speakers = np.array([index for index, _ in labelled])
    channels = [learn_channels(s[..., 0], s[..., 1:], speakers, RANK, random) for s in sums.swapaxes(0, 1)]
    return replace(band, directions=np.stack([each.directions for each in channels]).astype(np.float16))


def _stretches(
    front_end: FrontEnd, voice: Voice, random: np.random.Generator
) -> list[list[list[np.ndarray]]]:
    """For each block, for the original and then each copy, the stretches."""

    def analyse(samples: np.ndarray) -> list[np.ndarray]:
        spectra = front_end.spectra(samples)
        return list(front_end.stretches(spectra, front_end.find_speech(spectra)))

    return [
        [analyse(block), *(analyse(rerecord(block, front_end.rate, random)) for _ in range(COPIES))]
        for block in voice
    ]


def _mixture_frames(
    heard: list[list[list[np.ndarray]]], k: int, front_end: FrontEnd, random: np.random.Generator
) -> np.ndarray:
    """(V, N, D) a sample that is half original speech and half copies."""
    originals = [stretch for copies in heard for stretch in copies[0]]
    found, needed = sum(stretch.shape[1] for stretch in originals), max(k, 1) * FRAMES_PER_COMPONENT
    if found < needed:
        raise ValueError(
            f"a background of {k} components needs at least {needed / front_end.frame_rate:.1f} s of speech, "
            f"and there is {found / front_end.frame_rate:.1f} s; give more, or fewer components"
        )
    copied = [stretch for copies in heard for copy in copies[1:] for stretch in copy]
    share = min(1, MIXTURE_FRAMES / 2 / found)
    thinned = [s[:, random.random(s.shape[1]) < share] for s in originals]
    thinned += [s[:, random.random(s.shape[1]) < share / COPIES] for s in copied]
    return np.concatenate(thinned, axis=1)


def _fit(frames: np.ndarray, k: int, trainer: jaxgmm.Trainer, seed: int) -> GMM:
    floor = RELATIVE_FLOOR * float(frames.var(0).min())
    return jaxgmm.fit(frames, k, trainer, floor=floor, tolerance=2e-3, key=seed).model


def _as_diagonal(model: GMM) -> tuple[np.ndarray, GMM]:
    """The shared axes, and the diagonal model of frames that were multiplied by them."""
    if model.family.own_axes:
        raise ValueError("a background needs diagonal components or shared axes; this trainer gave full ones")
    axes = np.eye(model.num_dimensions, dtype=np.float32) if model.axes is None else np.asarray(model.axes)
    return axes, GMM(model.weights, np.asarray(model.means) @ axes, model.variances)
