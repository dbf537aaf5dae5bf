"""Training a background: its UBMs, then NAP and the session model, then PLDA, and then the calibration.

Each stage reads the recordings afresh, a few speakers at a time. Memory is bounded by the limit on hours.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM, Stats
from jaxgmm.display import Progress, quiet
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.backend.background import Background, Band, packaged_background
from jaxgmm.speakers.backend.calibration import Calibration
from jaxgmm.speakers.backend.choices import DEFAULT_SCORER, EmbedderChoice, ScorerChoice
from jaxgmm.speakers.backend.fusion_training import fit_fusion
from jaxgmm.speakers.backend.impostor_trials import calibrated
from jaxgmm.speakers.backend.plda import SEGMENT_FRAMES, fit_plda
from jaxgmm.speakers.backend.sessions import fit_session_model, occupancy_vector
from jaxgmm.speakers.backend.supervectors import NAPTrainer, supervector
from jaxgmm.speakers.backend.training_corpus import COPIES, Recording, TrainingCorpus
from jaxgmm.speakers.backend.ubm import UBM
from jaxgmm.speakers.embedders import Embedder
from jaxgmm.speakers.features.spectra import FRAME_RATE
from jaxgmm.speakers.features.streams import FRONT_ENDS, FrontEnd, segments_of
from jaxgmm.speakers.work import attempt_each, require_each

TRAINER, COMPONENTS = "common-axes", 128
MOST_HELD_OUT = 200  # speakers, for the calibration
FEWEST_PLDA_SPEAKERS = 450  # three for each dimension; with fewer, the packaged background's PLDA serves
UBM_FRAMES = 2**18
FRAMES_PER_COMPONENT = 20
RELATIVE_FLOOR = 0.01


def train_background(
    speech: Any,
    trainer: str | jaxgmm.Trainer | None = None,
    components: int | None = None,
    *,
    noise: Any = None,
    scorer: str | jaxgmm.Scorer | None = None,
    embedder: str | Embedder | None = None,
    rate: float | None = None,
    seed: int = 0,
    progress: Progress = quiet,
) -> Background:
    """Train and calibrate a background on the speech of many people, who will not be enrolled.

    It uses at most 6,000 speakers and 16 hours, shared equally, and five minutes of anyone. Each recording
    is also used in two simulated sessions. A quarter of the speakers, from 2 to 200, are held out of NAP, the
    session model and PLDA, to calibrate on. With fewer than four, nobody is, and few clips get a name.

    Args:
        speech: a folder with a sub-folder or a file for each speaker, a list of such folders, or
            ``{name: [recordings]}``.
        trainer: for the UBMs; by default ``common-axes``. Its models must be diagonal, or have shared axes.
        components: the size of each UBM; by default 128.
        noise: a folder or a list of other sounds, to mix into the speech.
        scorer: the one to calibrate, which then decides whether a clip gets a name. By default ``cosine``.
        embedder: one to fuse with the scorer. Unless a ``trainer`` or ``components`` is given too, the
            packaged background's mixtures are kept, and only the fusion and the calibration are fitted.
        rate: the sample rate of any arrays.
        seed: the same seed gives the same result.
        progress: called with the task, how much of it is done, and how much there is.

    Returns:
        A background with a telephone band, and a wide one if most of the speech is wideband.

    Raises:
        BadRecordings: if any recording cannot be read.
        ValueError: if there is too little speech for so many components.

    Example:
        >>> background = jaxgmm.speakers.train_background("many-people", noise="sounds")  # doctest: +SKIP
        >>> roster = jaxgmm.speakers.Roster(background)  # doctest: +SKIP
    """
    keeps_mixtures = embedder is not None and trainer is None and components is None
    trainer, components = jaxgmm.trainer(trainer or TRAINER), COMPONENTS if components is None else components
    calibrated_scorer = ScorerChoice.of(scorer) if scorer else DEFAULT_SCORER
    fused_embedder = None if embedder is None else EmbedderChoice.of(embedder)

    corpus = TrainingCorpus.of(speech, noise, rate, seed, progress)
    seconds = corpus.speech_seconds()
    held_out = _held_out(seconds.get("wide", seconds["telephone"]))  # they must have every band
    training = [index for index in np.flatnonzero(seconds["telephone"]).tolist() if index not in held_out]
    if keeps_mixtures:
        bands: dict[str, Any] = {name: packaged_background().bands[name] for name in seconds}
    else:
        _check_enough(seconds["telephone"].sum(), components)
        bands = train_bands(corpus, training, _train_ubms(corpus, list(seconds), trainer, components))
        if len(training) >= FEWEST_PLDA_SPEAKERS:
            bands = _with_plda(bands, corpus, training)

    background = Background(**bands, scorer=calibrated_scorer)
    if fused_embedder:
        fusion = fit_fusion(background, fused_embedder, corpus, training, held_out)
        background = replace(background, fusion=fusion)
    return calibrated(background, corpus, held_out or training)


def _check_enough(seconds: float, components: int) -> None:
    if seconds < (needed := max(components, 1) * FRAMES_PER_COMPONENT / FRAME_RATE):
        raise ValueError(
            f"a background of {components} components needs at least {needed:.1f} s of speech, "
            f"and there is {seconds:.1f} s; give more, or fewer components"
        )


def _held_out(seconds: np.ndarray) -> list[int]:
    """Every other one of the speakers with most speech, since calibration needs long enrolments."""
    speakers = int(np.count_nonzero(seconds))
    count = np.clip(speakers // 4, 2, MOST_HELD_OUT) if speakers >= 4 else 0  # an impostor trial takes two
    return np.argsort(-seconds, stable=True)[1 : 2 * count : 2].tolist()


def _train_ubms(corpus: TrainingCorpus, bands: list[str], trainer: jaxgmm.Trainer, k: int) -> dict[str, UBM]:
    """On up to an equal quota of frames from each speaker, of which half are augmented."""
    quota = math.ceil(UBM_FRAMES / len(corpus.speakers))

    def sample(speaker: int) -> dict[str, np.ndarray]:
        random, sampled = np.random.default_rng([corpus.seed, speaker]), {}
        for band, recordings in corpus.by_band(speaker, copies=1).items():
            frames = np.hstack([FRONT_ENDS[band].frames(*segment) for segment in _segments(recordings)])
            sampled[band] = frames[:, random.permutation(frames.shape[1])[:quota]]
        return sampled

    samples = require_each(sample, range(len(corpus.speakers)), "Sampling frames", corpus.progress)

    def train(band: str) -> UBM:
        frames = np.hstack([own.pop(band) for own in samples if band in own])
        return _fit_ubm(FRONT_ENDS[band], frames, trainer, k, corpus)

    return {band: train(band) for band in bands}


def _segments(recordings: Sequence[Recording]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each, its recording's spectra and the indices of its frames."""
    return [(own.spectra, rows) for own in recordings for rows in segments_of(own.speech)]


def _fit_ubm(
    front_end: FrontEnd, frames: np.ndarray, trainer: jaxgmm.Trainer, k: int, corpus: TrainingCorpus
) -> UBM:
    def fit(x: np.ndarray) -> tuple[np.ndarray, GMM]:
        """The shared axes, and the diagonal model of frames that were multiplied by them."""
        floor = RELATIVE_FLOOR * float(x.var(0).min())
        # Binary splitting, since seeds drawn by distance would spend components on single clicks.
        model = jaxgmm.fit(x, k, trainer, start="lbg", floor=floor, tolerance=5e-3, key=corpus.seed).model
        if model.family.own_axes or model.loadings is not None:
            raise ValueError(
                "a background needs diagonal components or shared axes; this trainer gave others"
            )
        axes = np.eye(x.shape[1], dtype=np.float32) if model.axes is None else np.asarray(model.axes)
        return axes, GMM(model.weights, np.asarray(model.means) @ axes, model.variances)

    task = f"Fitting the UBM at {front_end.bandwidth_rate // 1000} kHz"
    transforms, mixtures = zip(*require_each(fit, list(frames), task, corpus.progress), strict=True)
    return UBM(front_end, np.stack(transforms), jax.device_get(jaxgmm.stack(mixtures)))


def train_bands(corpus: TrainingCorpus, speakers: list[int], ubms: Mapping[str, UBM]) -> dict[str, Any]:
    """Each UBM with NAP and a session model, fitted on these speakers. They are not yet calibrated."""

    def statistics(speaker: int) -> dict[str, list[Stats]]:
        """Of each of their segments, by band."""
        return {
            band: [ubms[band].e_step(ubms[band].frames(*segment)) for segment in _segments(recordings)]
            for band, recordings in corpus.by_band(speaker, COPIES).items()
            if band in ubms
        }

    naps = {band: NAPTrainer(ubm.mixtures.means.size, len(speakers)) for band, ubm in ubms.items()}
    occupancies = {band: list[np.ndarray]() for band in ubms}
    # In short rounds, since one speaker's statistics can take 80 MB.
    for by_band in attempt_each(statistics, speakers, "Simulating sessions", corpus.progress, round_length=3):
        if isinstance(by_band, BadRecording):
            raise by_band
        for band, segments in by_band.items():
            naps[band].add(np.stack([supervector(own) for own in segments]))
            occupancies[band].append(np.stack([occupancy_vector(own) for own in segments]))
    return {
        band: Band(ubm, naps[band].fit(), fit_session_model(occupancies[band]), Calibration())
        for band, ubm in ubms.items()
    }


def _with_plda(bands: dict[str, Band], corpus: TrainingCorpus, speakers: list[int]) -> dict[str, Band]:
    unheard = replace(corpus, seed=corpus.seed + 1)  # NAP's directions fit its own sessions too well

    def sessions_by_band(speaker: int) -> dict[str, list[np.ndarray]]:
        return {
            name: [
                bands[name].principal_components(own.spectra, segments_of(own.speech, SEGMENT_FRAMES))
                for own in recordings
            ]
            for name, recordings in unheard.by_band(speaker, COPIES).items()
            if name in bands
        }

    sessions = require_each(sessions_by_band, speakers, "Fitting PLDA", corpus.progress)
    return {
        name: replace(band, plda=fit_plda([own[name] for own in sessions if name in own]))
        for name, band in bands.items()
    }
